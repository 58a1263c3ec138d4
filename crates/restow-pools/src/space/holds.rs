//! The three ways to keep bytes as they are: pinning a block, guarding a page, and holding a free
//! range out of use.

use alloc::vec::Vec;

use restow_storage::{PageId, StorageRange};

use super::{BlockRow, PageRow, Space};

impl Space {
    pub(crate) fn pin(&mut self, block: BlockRow) {
        self.index.pin(block);
    }

    /// Undoes one pin, or frees a range that was held.
    pub(crate) fn unpin(&mut self, block: BlockRow) {
        let page = self.block(block).page;
        self.index.unpin(block);
        self.note_vacancy(page);
    }

    pub(crate) fn guard(&mut self, page: PageRow) -> PageId {
        self.index.update_page(page, |page| page.guards += 1);
        self.page(page).id
    }

    /// Ignores a page that has no guard.
    pub(crate) fn unguard(&mut self, page: PageId) {
        if let Some(page) = self.row_of(page).filter(|&page| self.page(page).guards > 0) {
            self.index.update_page(page, |page| page.guards -= 1);
            self.note_vacancy(page);
        }
    }

    /// Makes a block that was just taken nobody's, until it is unpinned.
    pub(crate) fn hold(&mut self, block: BlockRow) -> BlockRow {
        self.index.pin(block);
        self.index.disown(block);
        block
    }

    /// Holds the first `size` bytes of a hole.
    pub(crate) fn hold_front(&mut self, hole: BlockRow, size: u64) -> BlockRow {
        let block = self.index.take_front(hole, size);
        self.hold(block)
    }

    /// Holds those of `ranges` that are free. They are in rising order, so each page is walked once.
    pub(crate) fn hold_ranges(&mut self, ranges: &[StorageRange]) -> Vec<Option<BlockRow>> {
        let mut held = Vec::with_capacity(ranges.len());
        for ranges in ranges.chunk_by(|a, b| a.page == b.page) {
            let page = self.row_of(ranges[0].page);
            let first = page.map_or(BlockRow::NONE, |page| self.page(page).first);
            self.hold_from(first, ranges, &mut held);
        }
        held
    }

    /// Frees an owned block, and holds ranges that lie in the hole that it leaves.
    pub(crate) fn exchange(
        &mut self,
        block: BlockRow,
        ranges: &[StorageRange],
    ) -> Vec<Option<BlockRow>> {
        assert!(!self.allocated(block).is_pinned(), "the block is in use");
        self.free(block);
        let mut held = Vec::with_capacity(ranges.len());
        self.hold_from(block, ranges, &mut held);
        held
    }

    fn hold_from(
        &mut self,
        first: BlockRow,
        ranges: &[StorageRange],
        held: &mut Vec<Option<BlockRow>>,
    ) {
        let mut at = first;
        for range in ranges {
            let aligned = range.size > 0 && self.index.is_aligned(range.offset | range.size);
            let around = self.index.onward(at).find(|(_, block)| block.end() > range.offset);
            let hole = around.filter(|(_, hole)| {
                let whole = self.range_of(hole);
                let inside = whole.page == range.page && whole.offset <= range.offset;
                aligned && hole.is_hole() && inside && range.end() <= whole.end()
            });
            held.push(hole.map(|(hole, _)| hole).map(|hole| {
                at = self.index.take(hole, range.offset, range.size);
                self.hold(at)
            }));
        }
    }
}
