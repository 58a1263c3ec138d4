//! Every change to the index's blocks and pages. Each leaves its invariants whole.

use super::{Bin, Block, Class, FreeRanges, NONE, Page, State};
use restow_storage::PageId;

impl FreeRanges {
    pub(crate) fn insert_page(&mut self, id: PageId, size: u64, home: Class) -> u32 {
        let record = Page {
            id,
            size: 0,
            free: 0,
            first: NONE,
            last: NONE,
            pinned: 0,
            guards: 0,
            home,
            class: home,
            draining: false,
            packed: false,
            unused_since: 0,
            exists: true,
        };
        let page = self.spare_pages.pop().unwrap_or_else(|| next_index(self.pages.len()));
        match self.pages.get_mut(page as usize) {
            Some(spare) => *spare = record,
            None => self.pages.push(record),
        }
        self.extend_page(page, size);
        page
    }

    /// Adds free bytes at the end of a page.
    pub(crate) fn extend_page(&mut self, page: u32, bytes: u64) {
        if bytes > 0 {
            let record = &mut self.pages[page as usize];
            let (offset, prev) = (record.size, record.last);
            record.size += bytes;
            let block = self.insert(page, offset, bytes, prev, NONE);
            self.vacate(block);
        }
    }

    /// Cuts a page to `size`. The bytes past that must be free.
    pub(crate) fn truncate_page(&mut self, page: u32, size: u64) {
        let Page { last, size: old, .. } = *self.page(page);
        let tail = self.take(last, size, old - size);
        self.unlink(tail);
        self.pages[page as usize].size = size;
    }

    /// Changes a page's guards or draining, and so whether its holes are on offer.
    pub(crate) fn update_page(&mut self, page: u32, change: impl FnOnce(&mut Page)) {
        let record = &mut self.pages[page as usize];
        change(record);
        let class = if record.draining || record.guards > 0 { Class::Closed } else { record.home };
        if core::mem::replace(&mut record.class, class) == class {
            return;
        }
        let mut at = record.first;
        while let Some(&Block { next, size, state, .. }) = self.blocks.get(at as usize) {
            if state == State::Hole {
                self.unbin(at);
                self.rebin(at, Bin::of(class, size));
            }
            at = next;
        }
    }

    /// Allocates the first `size` bytes of a hole.
    #[inline]
    pub(crate) fn take_front(&mut self, hole: u32, size: u64) -> u32 {
        let Block { offset, size: whole, page, prev, bin, .. } = *self.block(hole);
        self.pages[page as usize].free -= size;
        if whole == size {
            self.unbin(hole);
            let block = &mut self.blocks[hole as usize];
            (block.state, block.links, block.align_log2) = (State::Used, [0, 0], 0);
            return hole;
        }
        let block = &mut self.blocks[hole as usize];
        (block.offset, block.size) = (offset + size, whole - size);
        let smaller = bin.resized(whole - size);
        if smaller != bin {
            self.unbin(hole);
            self.rebin(hole, smaller);
        }
        self.insert(page, offset, size, prev, hole)
    }

    /// Allocates any part of a hole.
    pub(crate) fn take(&mut self, hole: u32, offset: u64, size: u64) -> u32 {
        let whole = self.block(hole);
        assert!(
            whole.is_hole() && whole.offset <= offset && offset + size <= whole.end(),
            "not free"
        );
        let gap = (offset > whole.offset).then_some(offset - whole.offset);
        let gap = gap.map(|gap| self.take_front(hole, gap));
        let block = self.take_front(hole, size);
        if let Some(gap) = gap {
            self.vacate(gap);
        }
        block
    }

    /// Allocates `size` bytes at the first multiple of `align` in a hole that holds them.
    #[inline]
    pub(crate) fn take_aligned(&mut self, hole: u32, size: u64, align: u64) -> u32 {
        if align <= self.alignment {
            return self.take_front(hole, size);
        }
        let block = self.take(hole, self.block(hole).offset.next_multiple_of(align), size);
        self.blocks[block as usize].align_log2 = align.ilog2() as u8;
        block
    }

    #[inline]
    pub(crate) fn set_owner(&mut self, block: u32, owner: u32) {
        self.blocks[block as usize].links[1] = owner;
    }

    /// Makes a block that was just taken nobody's, until [`unpin`](Self::unpin) frees it.
    pub(crate) fn hold(&mut self, block: u32) -> u32 {
        self.pin(block);
        self.blocks[block as usize].state = State::Held;
        block
    }

    pub(crate) fn pin(&mut self, block: u32) {
        let block = &mut self.blocks[block as usize];
        self.pages[block.page as usize].pinned += u32::from(block.links[0] == 0);
        block.links[0] =
            block.links[0].checked_add(1).expect("each pin is held by something in memory");
    }

    /// Takes one pin away. Returns whether that made the block a hole.
    pub(crate) fn unpin(&mut self, index: u32) -> bool {
        let block = &mut self.blocks[index as usize];
        assert!(block.state != State::Spare && block.is_pinned(), "the block is not pinned");
        block.links[0] -= 1;
        self.pages[block.page as usize].pinned -= u32::from(block.links[0] == 0);
        let freed = block.links[0] == 0 && block.state != State::Used;
        if freed {
            self.vacate(index);
        }
        freed
    }

    /// Makes an unpinned block a hole, merged with any beside it. Returns that hole.
    #[inline]
    pub(crate) fn vacate(&mut self, index: u32) -> u32 {
        let Block { mut offset, mut size, page, prev, next, .. } = *self.block(index);
        let record = &mut self.pages[page as usize];
        record.free += size;
        let class = record.class;
        for side in [prev, next] {
            if let Some(hole) = self.blocks.get(side as usize).filter(|block| block.is_hole()) {
                (offset, size) = (offset.min(hole.offset), size + hole.size);
                self.unbin(side);
                self.unlink(side);
            }
        }
        let block = &mut self.blocks[index as usize];
        (block.offset, block.size, block.state) = (offset, size, State::Hole);
        self.rebin(index, Bin::of(class, size));
        index
    }

    /// Puts `block` where `target` is, and `target` where `block` was. They keep their numbers.
    pub(crate) fn swap_places(&mut self, block: u32, target: u32) {
        let spare = self.new_block(*self.block(block));
        self.transplant(block, spare);
        self.transplant(target, block);
        self.transplant(spare, target);
        self.recycle(spare);
    }

    /// Moves an unpinned block down to `offset`, into the hole before it.
    pub(crate) fn slide_down(&mut self, index: u32, offset: u64) {
        let Block { prev, size, page, offset: old, .. } = *self.block(index);
        let gap = self.take(prev, offset, old - offset);
        self.unlink(gap);
        self.blocks[index as usize].offset = offset;
        let gap = self.insert(page, offset + size, old - offset, index, self.block(index).next);
        self.vacate(gap);
    }

    /// Gives `to` the place of `from` in its page.
    fn transplant(&mut self, from: u32, to: u32) {
        let Block { offset, page, prev, next, .. } = *self.block(from);
        let block = &mut self.blocks[to as usize];
        (block.offset, block.page, block.prev, block.next) = (offset, page, prev, next);
        self.join(page, prev, to);
        self.join(page, to, next);
    }

    /// A new used block between two neighbours.
    #[inline]
    fn insert(&mut self, page: u32, offset: u64, size: u64, prev: u32, next: u32) -> u32 {
        let (links, bin, state) = ([0, 0], Bin::of(Class::Large, 0), State::Used);
        let index = self.new_block(Block {
            offset,
            size,
            page,
            prev,
            next,
            links,
            bin,
            state,
            align_log2: 0,
        });
        *self.link_after(page, prev) = index;
        *self.link_before(page, next) = index;
        index
    }

    #[inline]
    fn unlink(&mut self, index: u32) {
        let Block { page, prev, next, .. } = *self.block(index);
        self.join(page, prev, next);
        self.recycle(index);
    }

    #[inline]
    fn join(&mut self, page: u32, left: u32, right: u32) {
        *self.link_after(page, left) = right;
        *self.link_before(page, right) = left;
    }

    #[inline]
    fn link_after(&mut self, page: u32, block: u32) -> &mut u32 {
        match self.blocks.get_mut(block as usize) {
            Some(block) => &mut block.next,
            None => &mut self.pages[page as usize].first,
        }
    }

    #[inline]
    fn link_before(&mut self, page: u32, block: u32) -> &mut u32 {
        match self.blocks.get_mut(block as usize) {
            Some(block) => &mut block.prev,
            None => &mut self.pages[page as usize].last,
        }
    }

    #[inline]
    fn new_block(&mut self, block: Block) -> u32 {
        let index = self.spare;
        match self.blocks.get_mut(index as usize) {
            Some(spare) => {
                self.spare = core::mem::replace(spare, block).next;
                index
            }
            None => self.append(block),
        }
    }

    #[cold]
    fn append(&mut self, block: Block) -> u32 {
        // Doubling would waste up to as much host memory as the blocks use.
        if self.blocks.len() == self.blocks.capacity() {
            self.blocks.reserve_exact(self.blocks.len() / 8 + 64);
        }
        self.blocks.push(block);
        next_index(self.blocks.len() - 1)
    }

    #[inline]
    pub(super) fn recycle(&mut self, index: u32) {
        let block = &mut self.blocks[index as usize];
        (block.state, block.next) = (State::Spare, self.spare);
        self.spare = index;
    }

    #[inline]
    fn rebin(&mut self, hole: u32, bin: Bin) {
        let next = self.bins.push(bin, hole);
        let block = &mut self.blocks[hole as usize];
        (block.bin, block.links) = (bin, [NONE, next]);
        if let Some(next) = self.blocks.get_mut(next as usize) {
            next.links[0] = hole;
        }
    }

    #[inline]
    pub(super) fn unbin(&mut self, hole: u32) {
        let Block { links: [prev, next], bin, .. } = *self.block(hole);
        if let Some(next) = self.blocks.get_mut(next as usize) {
            next.links[0] = prev;
        }
        match self.blocks.get_mut(prev as usize) {
            Some(prev) => prev.links[1] = next,
            None => self.bins.pop(bin, next),
        }
    }
}

/// Four billion blocks take 160 GiB of host memory, so this fails only where allocating would.
fn next_index(len: usize) -> u32 {
    u32::try_from(len).ok().filter(|&index| index != NONE).expect("too many blocks for one pool")
}
