//! Every change to the index's blocks and pages. Each leaves its invariants whole.

use alloc::vec::Vec;

use restow_storage::PageId;

use super::FreeRanges;
use super::bins::{Bin, Bins, Class};
use super::block::{Block, Cut, Page, Role};
use super::ids::{BlockId, PageRow};

impl FreeRanges {
    pub(in crate::space) fn insert_page(&mut self, id: PageId, size: u64, class: Class) -> PageRow {
        let record = Page {
            id,
            size: 0,
            free: 0,
            first: BlockId::NONE,
            last: BlockId::NONE,
            pinned: 0,
            guards: 0,
            class,
            empty_since: 0,
            cut: Cut::Unknown,
        };
        let page = PageRow(row_number(self.pages.insert(record)));
        self.extend_page(page, size);
        page
    }

    pub(in crate::space) fn delete_page(&mut self, page: PageRow) {
        let record = self.page(page);
        assert!(record.is_releasable(), "only an empty page is removed");
        if let Some(hole) = record.first.some() {
            self.unbin(hole);
            self.recycle(hole);
        }
        self.pages.remove(page.row());
    }

    /// Adds free bytes at the end of a page.
    pub(in crate::space) fn extend_page(&mut self, page: PageRow, bytes: u64) {
        if bytes > 0 {
            let record = self.page_mut(page);
            let (offset, prev) = (record.size, record.last);
            record.size += bytes;
            let block = self.insert(page, offset, bytes, prev, BlockId::NONE);
            self.vacate(block);
        }
    }

    /// Cuts a page to `size`. The bytes past that must be free.
    pub(in crate::space) fn truncate_page(&mut self, page: PageRow, size: u64) {
        let Page { last, size: old, .. } = *self.page(page);
        let tail = self.take(last, size, old - size);
        self.unlink(tail);
        self.page_mut(page).size = size;
    }

    /// Changes a page's guards or class, and moves its holes to the bins that follow from that.
    pub(in crate::space) fn update_page(&mut self, page: PageRow, change: impl FnOnce(&mut Page)) {
        let record = self.page_mut(page);
        let before = record.offered_to();
        change(record);
        let (class, mut at) = (record.offered_to(), record.first);
        while let Some(&block) = self.get(at).filter(|_| class != before) {
            if block.is_hole() {
                self.unbin(at);
                self.rebin(at, Bin::of(class, block.size));
            }
            at = block.next;
        }
    }

    /// Allocates the first `size` bytes of a hole.
    #[inline]
    pub(in crate::space) fn take_front(&mut self, hole: BlockId, size: u64) -> BlockId {
        let Block { offset, size: whole, page, prev, role, .. } = *self.block(hole);
        let Role::Hole { bin, .. } = role else { panic!("the range is not free") };
        self.page_mut(page).free -= size;
        if whole == size {
            self.unbin(hole);
            self.block_mut(hole).role = Role::NEWLY_TAKEN;
            return hole;
        }
        let block = self.block_mut(hole);
        (block.offset, block.size) = (offset + size, whole - size);
        let smaller = bin.resized(whole - size);
        if smaller != bin {
            self.unbin(hole);
            self.rebin(hole, smaller);
        }
        self.insert(page, offset, size, prev, hole)
    }

    /// Allocates any part of a hole.
    pub(in crate::space) fn take(&mut self, hole: BlockId, offset: u64, size: u64) -> BlockId {
        let whole = self.block(hole);
        assert!(whole.offset <= offset && offset + size <= whole.end(), "the range is not free");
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
    pub(in crate::space) fn take_aligned(
        &mut self,
        hole: BlockId,
        size: u64,
        align: u64,
    ) -> BlockId {
        if align <= self.alignment {
            return self.take_front(hole, size);
        }
        let block = self.take(hole, self.block(hole).offset.next_multiple_of(align), size);
        if let Role::Taken { align_log2, .. } = &mut self.block_mut(block).role {
            *align_log2 = align.ilog2() as u8;
        }
        block
    }

    #[inline]
    pub(in crate::space) fn set_owner(&mut self, block: BlockId, new: u32) {
        if let Role::Taken { owner, .. } = &mut self.block_mut(block).role {
            *owner = new;
        }
    }

    /// Makes a pinned block nobody's, so that it becomes a hole with its last pin.
    pub(in crate::space) fn disown(&mut self, block: BlockId) {
        if let Role::Taken { owned, .. } = &mut self.block_mut(block).role {
            *owned = false;
        }
    }

    pub(in crate::space) fn pin(&mut self, block: BlockId) {
        let block = &mut self.blocks[block.row()];
        let Role::Taken { pins, .. } = &mut block.role else {
            panic!("the block is not allocated")
        };
        self.pages[block.page.row()].pinned += u32::from(*pins == 0);
        *pins = pins.checked_add(1).expect("each pin is held by something in memory");
    }

    /// Takes one pin away. With the last, a block that nobody owns becomes a hole.
    pub(in crate::space) fn unpin(&mut self, id: BlockId) {
        let block = &mut self.blocks[id.row()];
        let Role::Taken { pins: pins @ 1.., owned, .. } = &mut block.role else {
            panic!("the block is not pinned")
        };
        *pins -= 1;
        self.pages[block.page.row()].pinned -= u32::from(*pins == 0);
        if *pins == 0 && !*owned {
            self.vacate(id);
        }
    }

    /// Makes an unpinned block a hole, merged with any beside it. The hole keeps the block's number.
    #[inline]
    pub(in crate::space) fn vacate(&mut self, id: BlockId) {
        let Block { mut offset, mut size, page, prev, next, .. } = *self.block(id);
        let record = self.page_mut(page);
        record.free += size;
        let class = record.offered_to();
        for side in [prev, next] {
            if let Some(hole) = self.get(side).filter(|block| block.is_hole()) {
                (offset, size) = (offset.min(hole.offset), size + hole.size);
                self.unbin(side);
                self.unlink(side);
            }
        }
        let block = self.block_mut(id);
        (block.offset, block.size) = (offset, size);
        self.rebin(id, Bin::of(class, size));
    }

    /// Exchanges the places of two taken blocks of one size. They keep their numbers and their pins.
    pub(in crate::space) fn swap_places(&mut self, one: BlockId, other: BlockId) {
        let spare = self.new_block(*self.block(one));
        self.transplant(one, spare);
        self.transplant(other, one);
        self.transplant(spare, other);
        self.recycle(spare);
        for (block, came_from) in [(one, other), (other, one)] {
            let pinned = u32::from(self.block(block).is_pinned());
            self.page_mut(self.block(block).page).pinned += pinned;
            self.page_mut(self.block(came_from).page).pinned -= pinned;
        }
    }

    /// Moves an unpinned block down to `offset`, into the hole before it.
    pub(in crate::space) fn slide_down(&mut self, id: BlockId, offset: u64) {
        let Block { prev, size, page, offset: old, .. } = *self.block(id);
        let gap = self.take(prev, offset, old - offset);
        self.unlink(gap);
        self.block_mut(id).offset = offset;
        let gap = self.insert(page, offset + size, old - offset, id, self.block(id).next);
        self.vacate(gap);
    }

    /// Gives every block a new, low number, and frees the host memory of the spare rows. Calls
    /// `renumbered` with the owner and the new number of each block that has one.
    pub(in crate::space) fn renumber(&mut self, mut renumbered: impl FnMut(u32, BlockId)) {
        let old = core::mem::take(&mut self.blocks);
        self.bins = Bins::new();
        let pages: Vec<PageRow> = self.all_pages().map(|(row, _)| row).collect();
        for page in pages {
            let (mut at, mut prev) = (self.page(page).first, BlockId::NONE);
            while let Some(block) = old.get(at.row()) {
                prev = self.insert(page, block.offset, block.size, prev, BlockId::NONE);
                match block.role {
                    Role::Hole { bin, .. } => self.rebin(prev, bin),
                    role => {
                        self.block_mut(prev).role = role;
                        renumbered(block.owner(), prev);
                    }
                }
                at = block.next;
            }
        }
    }

    #[inline]
    fn block_mut(&mut self, block: BlockId) -> &mut Block {
        &mut self.blocks[block.row()]
    }

    #[inline]
    pub(in crate::space) fn page_mut(&mut self, page: PageRow) -> &mut Page {
        &mut self.pages[page.row()]
    }

    /// Gives `to` the place of `from` in its page.
    fn transplant(&mut self, from: BlockId, to: BlockId) {
        let Block { offset, page, prev, next, .. } = *self.block(from);
        let block = self.block_mut(to);
        (block.offset, block.page, block.prev, block.next) = (offset, page, prev, next);
        self.join(page, prev, to);
        self.join(page, to, next);
    }

    /// A new taken block between two neighbours.
    #[inline]
    fn insert(
        &mut self,
        page: PageRow,
        offset: u64,
        size: u64,
        prev: BlockId,
        next: BlockId,
    ) -> BlockId {
        let id = self.new_block(Block { offset, size, page, prev, next, role: Role::NEWLY_TAKEN });
        *self.link_after(page, prev) = id;
        *self.link_before(page, next) = id;
        id
    }

    #[inline]
    fn unlink(&mut self, id: BlockId) {
        let Block { page, prev, next, .. } = *self.block(id);
        self.join(page, prev, next);
        self.recycle(id);
    }

    #[inline]
    fn join(&mut self, page: PageRow, left: BlockId, right: BlockId) {
        *self.link_after(page, left) = right;
        *self.link_before(page, right) = left;
    }

    #[inline]
    fn link_after(&mut self, page: PageRow, block: BlockId) -> &mut BlockId {
        match self.blocks.get_mut(block.row()) {
            Some(block) => &mut block.next,
            None => &mut self.pages[page.row()].first,
        }
    }

    #[inline]
    fn link_before(&mut self, page: PageRow, block: BlockId) -> &mut BlockId {
        match self.blocks.get_mut(block.row()) {
            Some(block) => &mut block.prev,
            None => &mut self.pages[page.row()].last,
        }
    }

    #[inline]
    fn new_block(&mut self, block: Block) -> BlockId {
        if self.blocks.len() == self.blocks.capacity() {
            // Doubling would waste up to as much host memory as the blocks use.
            self.blocks.reserve_exact(self.blocks.len() / 8 + 64);
        }
        BlockId(row_number(self.blocks.insert(block)))
    }

    #[inline]
    fn recycle(&mut self, id: BlockId) {
        self.blocks.remove(id.row());
    }

    #[inline]
    fn rebin(&mut self, hole: BlockId, bin: Bin) {
        let bin_next = self.bins.push(bin, hole);
        self.block_mut(hole).role = Role::Hole { bin, bin_prev: BlockId::NONE, bin_next };
        if let Some(Role::Hole { bin_prev, .. }) = self.role_mut(bin_next) {
            *bin_prev = hole;
        }
    }

    #[inline]
    fn unbin(&mut self, hole: BlockId) {
        let Role::Hole { bin, bin_prev: prev, bin_next: next } = self.block(hole).role else {
            unreachable!("only holes are in bins")
        };
        if let Some(Role::Hole { bin_prev, .. }) = self.role_mut(next) {
            *bin_prev = prev;
        }
        match self.role_mut(prev) {
            Some(Role::Hole { bin_next, .. }) => *bin_next = next,
            _ => self.bins.pop(bin, next),
        }
    }

    #[inline]
    fn role_mut(&mut self, block: BlockId) -> Option<&mut Role> {
        self.blocks.get_mut(block.row()).map(|block| &mut block.role)
    }
}

/// Four billion blocks take 160 GiB of host memory, so this fails only where allocating would.
#[inline]
fn row_number(row: usize) -> u32 {
    u32::try_from(row).ok().filter(|&row| row != u32::MAX).expect("too many blocks for one pool")
}
