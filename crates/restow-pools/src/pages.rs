//! Getting, guarding and releasing a pool's pages, whatever its layout.

use alloc::vec::Vec;

use restow_storage::{PageId, StorageError, StorageRange};

use crate::index::{BlockId, Class, Page};
use crate::{Host, Pool};

impl Page {
    /// The count of allocations at which an unused page has waited long enough to be released. A
    /// large page costs more to get back, so it waits longer.
    pub(crate) fn expiry(&self) -> u64 {
        const GIB: u64 = 1 << 30;
        self.unused_since + 5000 * (1 + (self.size + GIB / 2) / GIB)
    }
}

/// Turns a refusal into `None`.
pub(crate) fn granted<T>(answer: Result<T, StorageError>) -> Result<Option<T>, StorageError> {
    match answer {
        Err(StorageError::OutOfMemory) => Ok(None),
        answer => answer.map(Some),
    }
}

impl Pool {
    /// Freezes the page of a block until as many calls to [`unguard`](Self::unguard): nothing in it
    /// moves or is reused, and it is not released. Takes time in proportion to its blocks.
    pub fn guard(&mut self, block: BlockId) -> PageId {
        let page = self.allocated(block).page;
        self.ranges.update_page(page, |page| page.guards += 1);
        self.ranges.page(page).id
    }

    /// Undoes one [`guard`](Self::guard). Ignores a page that has none.
    pub fn unguard(&mut self, page: PageId) {
        if let Some(page) = self.find_page(page).filter(|&page| self.ranges.page(page).guards > 0) {
            self.ranges.update_page(page, |page| page.guards -= 1);
            self.note_vacancy(page);
        }
    }

    /// Takes free ranges out of use, because unfinished work still touches them. Each stays pinned
    /// until it is [unpinned](Self::unpin). The answer for a range that is not free is `None`.
    ///
    /// The ranges are aligned and in rising order. It walks each of their pages once.
    pub fn hold(&mut self, ranges: &[StorageRange]) -> Vec<Option<BlockId>> {
        let mut held = Vec::with_capacity(ranges.len());
        for ranges in ranges.chunk_by(|a, b| a.page == b.page) {
            let first = self.find_page(ranges[0].page).map(|page| self.ranges.page(page).first);
            match first {
                Some(first) => self.hold_from(first, ranges, &mut held),
                None => held.extend(ranges.iter().map(|_| None)),
            }
        }
        held
    }

    /// Undoes the reservation of a block that has not been used, and [holds](Self::hold) ranges
    /// that lie in the hole that it leaves. Walks no page.
    pub fn exchange(&mut self, block: BlockId, ranges: &[StorageRange]) -> Vec<Option<BlockId>> {
        let &crate::index::Block { size, page, .. } = self.allocated(block);
        assert!(!self.allocated(block).is_pinned(), "the block is in use");
        self.live -= size;
        let hole = self.ranges.vacate(block.0);
        let mut held = Vec::with_capacity(ranges.len());
        self.hold_from(hole, ranges, &mut held);
        self.note_vacancy(page);
        held
    }

    fn hold_from(&mut self, first: u32, ranges: &[StorageRange], held: &mut Vec<Option<BlockId>>) {
        let mut at = first;
        for range in ranges {
            let aligned =
                range.size > 0 && (range.offset | range.size) % self.limits.alignment == 0;
            let around = self.ranges.onward(at).find(|(_, block)| block.end() > range.offset);
            let hole = around.filter(|(_, hole)| {
                let whole = self.range_of(hole);
                let inside = whole.page == range.page && whole.offset <= range.offset;
                aligned && hole.is_hole() && inside && range.end() <= whole.end()
            });
            let hole = hole.map(|(hole, _)| hole);
            held.push(hole.map(|hole| {
                at = self.ranges.take(hole, range.offset, range.size);
                BlockId(self.ranges.hold(at))
            }));
        }
    }

    fn find_page(&self, id: PageId) -> Option<u32> {
        self.ranges.all_pages().find(|(_, page)| page.id == id).map(|(number, _)| number)
    }

    pub(crate) fn pages_where(&self, chosen: impl Fn(&Page) -> bool) -> Vec<u32> {
        self.ranges.all_pages().filter(|(_, page)| chosen(page)).map(|(number, _)| number).collect()
    }

    /// A new page, or `None` if the host refuses it.
    pub(crate) fn add_page(
        &mut self,
        size: u64,
        class: Class,
        host: &mut dyn Host,
    ) -> Result<Option<u32>, StorageError> {
        if self.reserved.checked_add(size).is_none_or(|total| total > 1 << 62) {
            return Ok(None);
        }
        Ok(granted(host.allocate(size))?.map(|id| {
            self.reserved += size;
            self.ranges.insert_page(id, size, class)
        }))
    }

    pub(crate) fn release_page(&mut self, page: u32, host: &mut dyn Host) {
        let Page { id, size, guards, .. } = *self.ranges.page(page);
        assert!(guards == 0 && self.ranges.remove_page(page), "only an empty page is released");
        self.reserved -= size;
        self.compact.last_released = size;
        host.release(id, size);
    }

    /// Releases the empty pages that `chosen` picks. An arena shrinks instead.
    pub(crate) fn release_pages(&mut self, host: &mut dyn Host, chosen: impl Fn(&Page) -> bool) {
        for page in self.pages_where(|page| page.is_releasable() && chosen(page)) {
            if !self.is_arena(page) {
                self.release_page(page, host);
            }
        }
    }

    pub(crate) fn release_empty_pages(&mut self, host: &mut dyn Host) {
        self.release_pages(host, |_| true);
    }

    /// Releases the pages that have long been unused, and notes when the next will have been.
    pub(crate) fn release_expired_pages(&mut self, host: &mut dyn Host) {
        let now = self.allocations;
        self.release_pages(host, |page| page.expiry() <= now);
        let unused = self.ranges.all_pages().filter(|(_, page)| page.is_releasable());
        // A walk of all pages, at most once in a sixteenth as many allocations, is constant time each.
        let soonest = now + self.ranges.page_count() as u64 / 16;
        self.next_maintenance =
            unused.map(|(_, page)| page.expiry().max(soonest)).min().unwrap_or(u64::MAX);
    }
}
