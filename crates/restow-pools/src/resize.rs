//! Changing the size of a block.

use core::ops::RangeInclusive;

use restow_storage::{PageId, StorageError, StorageRange};

use crate::fit::Fit;
use crate::host::{Host, Moves};
use crate::plan::grow::{grow, move_into};
use crate::plan::spread::{Need, spread};
use crate::policy::Policy;
use crate::pool::Pool;
use crate::space::{BlockId, PageRow};

impl Pool {
    /// Cuts a block to `size`, padded, and returns the range that this frees. The exclusive and stable
    /// layouts leave it as it is. No plan that moves the block may be waiting for its commit.
    pub fn shrink(&mut self, block: BlockId, size: u64) -> Option<StorageRange> {
        let block = self.space.index.row_of(block);
        let size = self.padded(Fit::new(size)).filter(|_| self.cuts_pages_freely())?.size;
        let rest =
            (size < self.space.allocated(block).size).then(|| self.space.shorten(block, size))?;
        let range = self.space.range_of(self.space.block(rest));
        self.space.unpin(rest);
        Some(range)
    }

    /// Grows a block at its end, to the largest of `sizes` that it can have, and says whether it could. For
    /// that it may extend an arena, and move up to `most_moved` bytes of this block and its neighbours.
    /// The exclusive and stable layouts never can.
    ///
    /// # Errors
    /// The host's. Every block keeps its bytes.
    pub fn grow(
        &mut self,
        block: BlockId,
        sizes: RangeInclusive<u64>,
        most_moved: u64,
        host: &mut dyn Host,
    ) -> Result<bool, StorageError> {
        let block = self.space.index.row_of(block);
        let (old, largest) = (self.space.allocated(block).size, self.max_size().min(*sizes.end()));
        let added = |size| Some(self.padded(Fit::new(size))?.size.saturating_sub(old));
        match (added(*sizes.start()), added(largest)) {
            (Some(0), _) => Ok(true),
            (Some(least), Some(most)) if self.cuts_pages_freely() => {
                let job = &mut self.job(host).1;
                job.most.moved_bytes = most_moved;
                grow(job, block, least..=most.max(least))
            }
            _ => Ok(false),
        }
    }

    /// Moves a block to the place of `larger`, a block of its alignment that was just reserved, and gives it
    /// that size. `larger` is freed either way. Returns false if the block is pinned, the host does not move
    /// at once or the layout is stable.
    ///
    /// # Errors
    /// The host's. The block keeps its bytes and its size.
    pub fn grow_into(
        &mut self,
        block: BlockId,
        larger: BlockId,
        host: &mut dyn Host,
    ) -> Result<bool, StorageError> {
        let block = self.space.index.row_of(block);
        let (id, larger) = (larger, self.space.index.row_of(larger));
        let (own, target) = (self.space.allocated(block), self.space.allocated(larger));
        let may_move = own.is_movable() && self.space.page(own.page).guards == 0;
        let suits = target.size > own.size && target.offset.is_multiple_of(own.align());
        if !(may_move && suits && host.moves() == Moves::Now)
            || matches!(self.policy, Policy::Stable(_))
        {
            self.free(id);
            return Ok(false);
        }
        move_into(&mut self.job(host).1, block, larger)
    }

    /// Slides down the blocks in the page of `block`, so that each whose [owner](Fit::owner) `grows` has an equal
    /// share of the free bytes after it. It does so only if `block` gets room for `size` bytes, and says whether it did.
    ///
    /// # Errors
    /// The host's. Every block keeps its bytes.
    pub fn spread_for(
        &mut self,
        block: BlockId,
        size: u64,
        grows: &dyn Fn(u32) -> bool,
        host: &mut dyn Host,
    ) -> Result<bool, StorageError> {
        let block = self.space.index.row_of(block);
        let own = *self.space.allocated(block);
        match self.padded(Fit::new(size)) {
            Some(fit) => {
                let need = Need::After(block, fit.size.saturating_sub(own.size));
                self.spread(own.page, need, grows, host)
            }
            None => Ok(false),
        }
    }

    /// The same for a page that is to keep room for a new block of `size` bytes at its end.
    ///
    /// # Errors
    /// The host's. Every block keeps its bytes.
    pub fn spread_before(
        &mut self,
        page: PageId,
        size: u64,
        grows: &dyn Fn(u32) -> bool,
        host: &mut dyn Host,
    ) -> Result<bool, StorageError> {
        match self.space.row_of(page).zip(self.padded(Fit::new(size))) {
            Some((page, fit)) => self.spread(page, Need::AtEnd(fit.size), grows, host),
            None => Ok(false),
        }
    }

    fn spread(
        &mut self,
        page: PageRow,
        need: Need,
        grows: &dyn Fn(u32) -> bool,
        host: &mut dyn Host,
    ) -> Result<bool, StorageError> {
        let may_slide = self.space.page(page).is_open() && host.moves() == Moves::Now;
        Ok(may_slide
            && self.cuts_pages_freely()
            && spread(&mut self.job(host).1, page, need, grows)?)
    }

    fn cuts_pages_freely(&self) -> bool {
        matches!(self.policy, Policy::Compact(_) | Policy::Adaptive(_))
    }
}
