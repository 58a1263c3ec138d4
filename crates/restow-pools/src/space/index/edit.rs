//! Every change to the index's blocks and pages. Each leaves its invariants whole.

use alloc::vec::Vec;

use restow_storage::PageId;

use super::FreeRanges;
use super::bins::{Bin, Bins, Class};
use super::block::{Block, Cut, OWNED, Page, Role};
use super::ids::{BlockId, BlockRow, PageRow};

impl FreeRanges {
    pub(in crate::space) fn insert_page(&mut self, id: PageId, size: u64, class: Class) -> PageRow {
        let record = Page {
            id,
            size: 0,
            free: 0,
            first: BlockRow::NONE,
            last: BlockRow::NONE,
            pinned: 0,
            guards: 0,
            class,
            empty_since: 0,
            is_listed: false,
            cut: Cut::Unknown,
        };
        let page =
            PageRow(self.pages.insert(record).try_into().expect("too many pages for one pool"));
        self.extend_page(page, size);
        page
    }

    pub(in crate::space) fn delete_page(&mut self, page: PageRow) {
        let record = self.page(page);
        assert!(record.is_releasable(), "only an empty page is removed");
        if let Some(hole) = record.first.some() {
            self.unbin(hole);
            self.blocks.remove(hole);
        }
        self.pages.remove(page.row());
    }

    /// Adds free bytes at the end of a page.
    pub(in crate::space) fn extend_page(&mut self, page: PageRow, bytes: u64) {
        if bytes > 0 {
            let record = self.page_mut(page);
            let (offset, prev) = (record.size, record.last);
            record.size += bytes;
            let block = self.insert(page, offset, bytes, prev, BlockRow::NONE);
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
    pub(in crate::space) fn take_front(&mut self, hole: BlockRow, size: u64) -> BlockRow {
        self.take_front_for(0, hole, size)
    }

    /// [`take_front`](Self::take_front), for an owner that is known already.
    #[inline(always)]
    pub(in crate::space) fn take_front_for(
        &mut self,
        owner: u32,
        hole: BlockRow,
        size: u64,
    ) -> BlockRow {
        let taken = Role::newly_taken(owner, &mut self.last_serial);
        let (id, rows) = (self.blocks.next_id(), &mut self.blocks.all[..]);
        let block = &mut rows[hole.row()];
        let Block { offset, size: whole, page, prev, role, .. } = *block;
        let Role::Hole { bin, .. } = role else { panic!("the range is not free") };
        let record = &mut self.pages[page.row()];
        record.free -= size;
        if whole == size {
            block.role = taken;
            leave_bin(rows, &mut self.bins, role);
            return hole;
        }
        (block.offset, block.size, block.prev) = (offset + size, whole - size, id);
        let smaller = bin.resized(whole - size);
        if smaller != bin {
            leave_bin(rows, &mut self.bins, role);
            enter_bin(rows, &mut self.bins, hole, smaller);
        }
        set_next(rows, record, prev, id);
        self.blocks.insert(Block { offset, size, page, prev, next: hole, role: taken })
    }

    /// Allocates any part of a hole.
    pub(in crate::space) fn take(&mut self, hole: BlockRow, offset: u64, size: u64) -> BlockRow {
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
    pub(in crate::space) fn take_aligned(
        &mut self,
        hole: BlockRow,
        size: u64,
        align: u64,
    ) -> BlockRow {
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
    pub(in crate::space) fn set_owner(&mut self, block: BlockRow, new: u32) {
        if let Role::Taken { owner, .. } = &mut self.block_mut(block).role {
            *owner = new;
        }
    }

    /// Makes a pinned block nobody's, so that it becomes a hole with its last pin.
    pub(in crate::space) fn disown(&mut self, block: BlockRow) {
        if let Role::Taken { serial, .. } = &mut self.block_mut(block).role {
            *serial &= !OWNED;
        }
    }

    pub(in crate::space) fn pin(&mut self, block: BlockRow) {
        let block = &mut self.blocks.all[block.row()];
        let Role::Taken { pins, .. } = &mut block.role else {
            panic!("the block is not allocated")
        };
        self.pages[block.page.row()].pinned += u32::from(*pins == 0);
        *pins = pins.checked_add(1).expect("a block has at most 65,535 pins");
    }

    /// Takes one pin away. With the last, a block that nobody owns becomes a hole.
    pub(in crate::space) fn unpin(&mut self, id: BlockRow) {
        let block = &mut self.blocks.all[id.row()];
        let Role::Taken { pins: pins @ 1.., serial, .. } = &mut block.role else {
            panic!("the block is not pinned")
        };
        *pins -= 1;
        self.pages[block.page.row()].pinned -= u32::from(*pins == 0);
        if *pins == 0 && *serial & OWNED == 0 {
            self.vacate(id);
        }
    }

    /// Makes an unpinned block a hole, merged with any beside it. The hole keeps the block's number.
    /// Returns whether it is now the whole page.
    #[inline(always)]
    pub(in crate::space) fn vacate(&mut self, id: BlockRow) -> bool {
        let Self { blocks, pages, bins, .. } = self;
        let Block { mut offset, mut size, page, mut prev, mut next, .. } = blocks.all[id.row()];
        let record = &mut pages[page.row()];
        record.free += size;
        if let Some(&hole) = blocks.all.get(prev.row()).filter(|block| block.is_hole()) {
            blocks.remove(prev);
            (offset, size, prev) = (hole.offset, size + hole.size, hole.prev);
            let rows = &mut blocks.all[..];
            leave_bin(rows, bins, hole.role);
            set_next(rows, record, prev, id);
        }
        if let Some(&hole) = blocks.all.get(next.row()).filter(|block| block.is_hole()) {
            blocks.remove(next);
            (size, next) = (size + hole.size, hole.next);
            let rows = &mut blocks.all[..];
            leave_bin(rows, bins, hole.role);
            set_prev(rows, record, next, id);
        }
        let rows = &mut blocks.all[..];
        let block = &mut rows[id.row()];
        (block.offset, block.size, block.prev, block.next) = (offset, size, prev, next);
        enter_bin(rows, bins, id, Bin::of(record.offered_to(), size));
        size == record.size
    }

    /// Exchanges the places of two taken blocks of one size. They keep their numbers and their pins.
    pub(in crate::space) fn swap_places(&mut self, one: BlockRow, other: BlockRow) {
        // A link to either block must lead to the other from now on, also if they are neighbours.
        let swapped = |id| {
            if id == one {
                other
            } else if id == other {
                one
            } else {
                id
            }
        };
        for (id, place) in [(one, *self.block(other)), (other, *self.block(one))] {
            let block = self.block_mut(id);
            (block.offset, block.page) = (place.offset, place.page);
            (block.prev, block.next) = (swapped(place.prev), swapped(place.next));
        }
        self.link_neighbours(one);
        self.link_neighbours(other);
        for (block, came_from) in [(one, other), (other, one)] {
            let pinned = u32::from(self.block(block).is_pinned());
            self.page_mut(self.block(block).page).pinned += pinned;
            self.page_mut(self.block(came_from).page).pinned -= pinned;
        }
    }

    /// Moves an unpinned block down to `offset`, into the hole before it.
    pub(in crate::space) fn slide_down(&mut self, id: BlockRow, offset: u64) {
        let Block { prev, size, page, offset: old, .. } = *self.block(id);
        let gap = self.take(prev, offset, old - offset);
        self.unlink(gap);
        self.block_mut(id).offset = offset;
        let gap = self.insert(page, offset + size, old - offset, id, self.block(id).next);
        self.vacate(gap);
    }

    /// Cuts a taken block to `size`, and returns the rest as a taken block of its own.
    pub(in crate::space) fn split_off(&mut self, id: BlockRow, size: u64) -> BlockRow {
        let Block { page, offset, size: whole, next, .. } = *self.block(id);
        self.block_mut(id).size = size;
        self.insert(page, offset + size, whole - size, id, next)
    }

    /// Adds to a taken block the first `bytes` of the hole after it.
    pub(in crate::space) fn lengthen(&mut self, id: BlockRow, bytes: u64) {
        let added = self.take_front(self.block(id).next, bytes);
        self.unlink(added);
        self.block_mut(id).size += bytes;
    }

    /// Gives every block a new, low number, and frees the host memory of the spare rows. Calls
    /// `renumbered` with the owner and the new number of each block that has one.
    pub(in crate::space) fn renumber(&mut self, mut renumbered: impl FnMut(u32, BlockId)) {
        let old = core::mem::take(&mut self.blocks);
        self.bins = Bins::new();
        let pages: Vec<PageRow> = self.all_pages().map(|(row, _)| row).collect();
        for page in pages {
            let (mut at, mut prev) = (self.page(page).first, BlockRow::NONE);
            while let Some(block) = old.all.get(at.row()) {
                prev = self.insert(page, block.offset, block.size, prev, BlockRow::NONE);
                match block.role {
                    Role::Hole { bin, .. } => self.rebin(prev, bin),
                    role => {
                        self.block_mut(prev).role = role;
                        renumbered(block.owner(), self.id_of(prev));
                    }
                }
                at = block.next;
            }
        }
    }

    #[inline]
    fn block_mut(&mut self, block: BlockRow) -> &mut Block {
        &mut self.blocks.all[block.row()]
    }

    #[inline]
    pub(in crate::space) fn page_mut(&mut self, page: PageRow) -> &mut Page {
        &mut self.pages[page.row()]
    }

    /// A new taken block between two neighbours.
    fn insert(
        &mut self,
        page: PageRow,
        offset: u64,
        size: u64,
        prev: BlockRow,
        next: BlockRow,
    ) -> BlockRow {
        let id = self.blocks.insert(Block {
            offset,
            size,
            page,
            prev,
            next,
            role: Role::newly_taken(0, &mut self.last_serial),
        });
        self.link_neighbours(id);
        id
    }

    /// Makes the neighbours that a block names point back at it.
    fn link_neighbours(&mut self, id: BlockRow) {
        let Block { page, prev, next, .. } = *self.block(id);
        let (rows, record) = (&mut self.blocks.all[..], &mut self.pages[page.row()]);
        set_next(rows, record, prev, id);
        set_prev(rows, record, next, id);
    }

    fn unlink(&mut self, id: BlockRow) {
        let Block { page, prev, next, .. } = *self.block(id);
        let (rows, record) = (&mut self.blocks.all[..], &mut self.pages[page.row()]);
        set_next(rows, record, prev, next);
        set_prev(rows, record, next, prev);
        self.blocks.remove(id);
    }

    fn rebin(&mut self, hole: BlockRow, bin: Bin) {
        enter_bin(&mut self.blocks.all, &mut self.bins, hole, bin);
    }

    fn unbin(&mut self, hole: BlockRow) {
        let role = self.block(hole).role;
        leave_bin(&mut self.blocks.all, &mut self.bins, role);
    }
}

// These take the rows as a slice, so that a whole edit keeps its start and length in registers.

/// Makes `next` follow `block`, or start the page if `block` is none.
#[inline(always)]
fn set_next(rows: &mut [Block], page: &mut Page, block: BlockRow, next: BlockRow) {
    match rows.get_mut(block.row()) {
        Some(block) => block.next = next,
        None => set_end(&mut page.first, next),
    }
}

/// Makes `prev` come before `block`, or end the page if `block` is none.
#[inline(always)]
fn set_prev(rows: &mut [Block], page: &mut Page, block: BlockRow, prev: BlockRow) {
    match rows.get_mut(block.row()) {
        Some(block) => block.prev = prev,
        None => set_end(&mut page.last, prev),
    }
}

/// Marked as rare, so that the usual case above is a plain branch.
#[cold]
fn set_end(end: &mut BlockRow, block: BlockRow) {
    *end = block;
}

/// Makes a block the first hole of a bin.
#[inline(always)]
fn enter_bin(rows: &mut [Block], bins: &mut Bins, hole: BlockRow, bin: Bin) {
    let bin_next = bins.push(bin, hole);
    rows[hole.row()].role = Role::Hole { bin, bin_prev: BlockRow::NONE, bin_next };
    if let Some(Block { role: Role::Hole { bin_prev, .. }, .. }) = rows.get_mut(bin_next.row()) {
        *bin_prev = hole;
    }
}

/// Closes the gap in its bin that a hole with this role leaves.
#[inline(always)]
fn leave_bin(rows: &mut [Block], bins: &mut Bins, role: Role) {
    let Role::Hole { bin, bin_prev: prev, bin_next: next } = role else {
        unreachable!("only holes are in bins")
    };
    if let Some(Block { role: Role::Hole { bin_prev, .. }, .. }) = rows.get_mut(next.row()) {
        *bin_prev = prev;
    }
    match rows.get_mut(prev.row()) {
        Some(Block { role: Role::Hole { bin_next, .. }, .. }) => *bin_next = next,
        _ => bins.pop(bin, next),
    }
}
