//! A pool: the one public face of a space, its backing and its policy.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::RangeInclusive;

use restow_relocation::{Landed, PassLimits};
use restow_storage::{Limits, PageId, StorageError, StorageRange};

use crate::backing::{Backing, normalized};
use crate::fit::{Fit, Reach};
use crate::host::{Host, Moves, PoolWatch};
use crate::job::Job;
use crate::layout::Layout;
use crate::pass::{Allowance, Pass, Progress};
use crate::plan::{merge, retreat, trade};
use crate::policy::{Adaptive, Compact, Exclusive, Policy, Stable};
use crate::space::{BlockId, BlockRow, Class, Space};

/// Blocks of up to this fraction of the device's smallest page have pages of their own, in the compact
/// and adaptive layouts. A higher limit leaves large pages with nothing small enough to fill their gaps.
const SMALL_FRACTION: u64 = 64;

/// Blocks within pages, under one [`Layout`]. The same calls give the same placements.
///
/// Only calls that are handed a [`Host`] can reach the driver or block, and only through it. A pool
/// that is dropped leaves its pages to its host: a [`StorageHost`](crate::StorageHost) releases them.
///
/// # Panics
/// Every method that takes a [`BlockId`] panics if the block has been freed, or is not in the state that it needs.
#[derive(Debug)]
pub struct Pool {
    pub(crate) space: Space,
    pub(crate) backing: Backing,
    pub(crate) policy: Policy,
    /// The count of allocations at which `maintain` next has work.
    next_maintenance: u64,
    max_size: u64,
    /// Dropped with the pool, which is how its host finds out.
    _life: Arc<()>,
    watch: PoolWatch,
}

impl Pool {
    /// An empty pool for a device with these limits.
    ///
    /// # Errors
    /// [`StorageError::Unsupported`] if the device cannot have the layout, and
    /// [`StorageError::Invalid`] if the limits contradict themselves.
    pub fn new(layout: Layout, limits: &Limits) -> Result<Self, StorageError> {
        if !layout.is_supported(limits) {
            return Err(StorageError::Unsupported(if layout == Layout::Stable {
                "the stable layout needs virtual memory, which this device or back end lacks"
            } else {
                "the arena layout needs sparse residency, which this device lacks; use the compact layout"
            }));
        }
        let mut limits = limits.clone();
        limits.span = limits.span.filter(|_| layout == Layout::Stable);
        let limits = normalized(&limits)?;
        let (small, arena) = (limits.min_page_size / SMALL_FRACTION, limits.arena);
        let (policy, small_size, arena) = match layout {
            Layout::Compact => (Policy::Compact(Compact::on_pages()), small, None),
            Layout::Arena => (Policy::Compact(Compact::on_arenas()), 0, arena),
            Layout::Adaptive => (Policy::Adaptive(Adaptive::new(&limits)), small, None),
            Layout::Exclusive => (Policy::Exclusive(Exclusive::with_buckets(&limits)), 0, None),
            Layout::Stable => {
                (Policy::Stable(Stable::new(&limits)), Stable::small_size(&limits), None)
            }
        };
        let space = Space::new(limits.alignment, small_size);
        let mut limits = limits;
        limits.arena = arena;
        let backing = Backing::new(limits);
        let (max_size, life) = (backing.largest_block(), Arc::new(()));
        let watch = PoolWatch::of(&life);
        Ok(Self { max_size, space, backing, policy, next_maintenance: 0, _life: life, watch })
    }

    /// A pool that gives each block a page of just its size, and releases it with the block.
    ///
    /// # Errors
    /// As [`new`](Self::new).
    pub fn dedicated(limits: &Limits) -> Result<Self, StorageError> {
        let policy = Policy::Exclusive(Exclusive::dedicated());
        Ok(Self { policy, ..Self::new(Layout::Exclusive, limits)? })
    }

    /// A pool for memory that the host maps. It is [`Layout::Exclusive`], but for blocks of up to
    /// 16 KiB, which share pages.
    ///
    /// # Errors
    /// As [`new`](Self::new).
    pub fn for_mapping(limits: &Limits) -> Result<Self, StorageError> {
        let pool = Self::new(Layout::Exclusive, limits)?;
        Ok(Self { space: Space::new(limits.alignment, Exclusive::SHARED_SIZE), ..pool })
    }

    /// Sets how much the compact, arena and stable layouts aim to hold over the peak of live bytes, as a
    /// fraction of it. Anything below 0, or not a number, is 0.
    pub fn set_slack(&mut self, slack: f64) {
        match &mut self.policy {
            Policy::Compact(compact) => compact.slack = slack.max(0.0),
            Policy::Stable(stable) => stable.slack.fraction = slack.max(0.0),
            Policy::Adaptive(_) | Policy::Exclusive(_) => {}
        }
    }

    /// The largest block that can ever fit.
    #[inline]
    pub fn max_size(&self) -> u64 {
        self.max_size
    }

    /// A block in the holes that the layout prefers. This is the first thing that
    /// [`reserve`](Self::reserve) tries.
    #[inline(always)]
    pub fn reserve_at_once(&mut self, fit: Fit) -> Option<BlockId> {
        let fit = self.padded(fit)?;
        // Most requests end here.
        if let Policy::Compact(_) = self.policy
            && (fit.align == 1 || self.space.index.always_meets(fit.align))
            && let Some(block) = self.space.allocate(fit.size, fit.owner)
        {
            return Some(block);
        }
        self.reserve_as_the_policy_prefers(fit.size, fit.align, fit.owner)
    }

    #[inline(never)]
    fn reserve_as_the_policy_prefers(
        &mut self,
        size: u64,
        align: u64,
        owner: u32,
    ) -> Option<BlockId> {
        let fit = Fit { size, align, owner };
        let block = match &mut self.policy {
            Policy::Compact(compact) => compact.take(&mut self.space, fit),
            Policy::Adaptive(_) => Adaptive::take(&mut self.space, fit),
            Policy::Exclusive(exclusive) => exclusive.take(&mut self.space, fit),
            Policy::Stable(stable) => stable.take(&mut self.space, &self.backing, fit),
        };
        block.map(|block| self.space.hand_over(block, fit.owner))
    }

    /// A block anywhere in the pages that are held.
    pub fn try_reserve(&mut self, fit: Fit) -> Option<BlockId> {
        self.reserve_at_once(fit).or_else(|| {
            let fit = self.padded(fit).filter(|_| !matches!(self.policy, Policy::Exclusive(_)))?;
            self.space.take_anywhere(fit).map(|block| self.space.hand_over(block, fit.owner))
        })
    }

    /// A block, for which the pool may add and release pages and move other blocks. `None` if
    /// there is no way within `reach`.
    ///
    /// # Errors
    /// [`StorageError::BufferTooBig`] over [`max_size`](Self::max_size), or the host's. No block has
    /// lost a byte, and the pool works as before.
    pub fn reserve(
        &mut self,
        fit: Fit,
        reach: Reach,
        host: &mut dyn Host,
    ) -> Result<Option<BlockId>, StorageError> {
        let too_big = StorageError::BufferTooBig { size: fit.size, limit: self.max_size };
        let fit = self.padded(fit).ok_or(too_big)?;
        self.maintain(host)?;
        self.space.reap();
        if let Some(block) = self.reserve_at_once(fit) {
            return Ok(Some(block));
        }
        let (policy, job) = &mut self.job(host);
        let block = match policy {
            Policy::Compact(compact) => compact.reserve(job, fit, reach)?,
            Policy::Adaptive(adaptive) => adaptive.reserve(job, fit, reach)?,
            Policy::Exclusive(exclusive) => exclusive.reserve(job, fit)?,
            Policy::Stable(stable) => stable.reserve(job, fit, reach)?,
        };
        Ok(block.map(|block| self.space.hand_over(block, fit.owner)))
    }

    /// Blocks for all of `fits` in one new page, which may be up to `spare` bytes larger than they need.
    /// Moves nothing. `None` if the host or the device's largest page has no room for that.
    ///
    /// # Errors
    /// The host's.
    pub fn reserve_together(
        &mut self,
        fits: &[Fit],
        spare: u64,
        host: &mut dyn Host,
    ) -> Result<Option<Vec<BlockId>>, StorageError> {
        self.lay_out(fits, host, |job, fits| trade::place_together(job, fits, spare))
    }

    /// Blocks for all of `fits`, one after another, at the end of an arena or else in one new page. It takes
    /// only the memory that they need, so the blocks that one page once held, in their order, fit its size
    /// again. Moves nothing. `None` if the host has no room, or the arena has enough room already.
    ///
    /// # Errors
    /// The host's.
    pub fn reserve_in_order(
        &mut self,
        fits: &[Fit],
        host: &mut dyn Host,
    ) -> Result<Option<Vec<BlockId>>, StorageError> {
        self.lay_out(fits, host, trade::place_in_order)
    }

    fn lay_out(
        &mut self,
        fits: &[Fit],
        host: &mut dyn Host,
        place: impl FnOnce(&mut Job<'_>, &[Fit]) -> Result<Option<Vec<BlockRow>>, StorageError>,
    ) -> Result<Option<Vec<BlockId>>, StorageError> {
        let Some(fits) = fits.iter().map(|&fit| self.padded(fit)).collect::<Option<Vec<_>>>()
        else {
            return Ok(None);
        };
        if matches!(self.policy, Policy::Stable(_)) {
            return Err(StorageError::Unsupported("a page of its own in the stable layout"));
        }
        let blocks = place(&mut self.job(host).1, &fits)?;
        Ok(blocks.map(|blocks| blocks.into_iter().map(|it| self.space.index.id_of(it)).collect()))
    }

    /// The blocks of the pages that fit their contents worst, for a caller that can keep their bytes
    /// elsewhere: it frees them, [trims](Self::trim) the pool and [reserves them together](Self::reserve_together).
    ///
    /// That gains `gain` bytes, or as near as one new page and the end of `bytes` allow. More pages are
    /// added to the trade until the blocks come to the start of `bytes`. Empty if nothing can be gained.
    pub fn worth_trading(&self, gain: u64, bytes: RangeInclusive<u64>) -> Vec<(BlockId, Fit)> {
        match self.policy {
            Policy::Stable(_) => Vec::new(),
            _ => trade::choose(&self.space, &self.backing, gain, bytes),
        }
    }

    /// Keeps new blocks out of a page, which is released once its last block has gone. Takes time in
    /// proportion to its blocks. Ignores an unknown page.
    pub fn close(&mut self, page: PageId) {
        if let Some(page) = self.space.row_of(page).filter(|&page| self.backing.is_whole(page)) {
            self.space.set_class(page, Class::Closed);
        }
    }

    /// Frees a block in constant time. A pinned one keeps its range until its last pin goes.
    #[inline(always)]
    pub fn free(&mut self, block: BlockId) {
        let block = self.space.index.row_of(block);
        match &mut self.policy {
            Policy::Stable(stable) => stable.free(&mut self.space, &mut self.backing, block),
            _ => self.space.free(block),
        }
    }

    /// Loads into the cache all that freeing these blocks will touch. In a pool of tens of thousands,
    /// the misses of many blocks then overlap, where each free alone would wait for its own.
    pub fn prefetch(&self, blocks: impl Iterator<Item = BlockId> + Clone) {
        self.space.index.prefetch(blocks);
    }

    /// How far the live bytes are below the peak that the compact layouts go by.
    #[inline]
    pub fn below_peak(&self) -> u64 {
        let peak = match &self.policy {
            Policy::Compact(compact) => compact.peak(&self.space),
            _ => self.space.peak,
        };
        peak.saturating_sub(self.space.live)
    }

    /// Where a block is now, padding included.
    #[inline]
    pub fn range(&self, block: BlockId) -> StorageRange {
        let block = self.space.index.row_of(block);
        let own = self.space.allocated(block);
        self.backing.views.range_of(block).unwrap_or_else(|| self.space.range_of(own))
    }

    /// If a block is [stitched](Layout::Stable), the ranges whose memory it is made of, in order. Its
    /// own [range](Self::range) is then in a view.
    #[inline]
    pub fn stitched_from(&self, block: BlockId) -> Option<Vec<StorageRange>> {
        let block = self.space.index.row_of(block);
        self.backing.views.range_of(block)?;
        let parts = [&block].into_iter().chain(self.backing.views.later_parts(block));
        Some(parts.map(|&part| self.space.range_of(self.space.allocated(part))).collect())
    }

    /// The request that would get a block like this one.
    pub fn fit_of(&self, block: BlockId) -> Fit {
        let block = self.space.index.row_of(block);
        self.space.allocated(block);
        self.space.fit_of(block)
    }

    /// Keeps a block where it is until as many calls to [`unpin`](Self::unpin). It takes up to 65,535 pins.
    pub fn pin(&mut self, block: BlockId) {
        let block = self.space.index.row_of(block);
        self.space.allocated(block);
        self.space.pin(block);
    }

    /// Undoes one [`pin`](Self::pin), or frees a range that was [held](Self::hold).
    pub fn unpin(&mut self, block: BlockId) {
        let block = self.space.index.row_of(block);
        self.space.unpin(block);
        self.backing.views.unstitch_if_vacated(&mut self.space, block);
    }

    /// Freezes the page of a block until as many calls to [`unguard`](Self::unguard): nothing in it
    /// moves or is reused, and it is not released. Takes time in proportion to its blocks.
    pub fn guard(&mut self, block: BlockId) -> PageId {
        let block = self.space.index.row_of(block);
        self.space.guard(self.space.allocated(block).page)
    }

    /// The [owners](Fit::owner) of the blocks in a page.
    pub fn owners_in(&self, page: PageId) -> impl Iterator<Item = u32> {
        let blocks =
            self.space.row_of(page).into_iter().flat_map(|page| self.space.index.blocks_of(page));
        blocks.filter(|(_, block)| block.is_owned()).map(|(_, block)| block.owner())
    }

    /// Undoes one [`guard`](Self::guard). Ignores a page that has none.
    pub fn unguard(&mut self, page: PageId) {
        self.space.unguard(page);
    }

    /// Takes free ranges out of use, because unfinished work still touches them. Each stays pinned
    /// until it is [unpinned](Self::unpin). The answer for a range that is not free is `None`.
    ///
    /// The ranges are aligned and in rising order. It walks each of their pages once.
    pub fn hold(&mut self, ranges: &[StorageRange]) -> Vec<Option<BlockId>> {
        let held = self.space.hold_ranges(ranges);
        self.ids_of(held)
    }

    /// Undoes the reservation of a block that has not been used, and [holds](Self::hold) ranges
    /// that lie in the hole that it leaves. Walks no page.
    pub fn exchange(&mut self, block: BlockId, ranges: &[StorageRange]) -> Vec<Option<BlockId>> {
        let block = self.space.index.row_of(block);
        self.backing.views.unstitch(&mut self.space, block);
        let held = self.space.exchange(block, ranges);
        self.ids_of(held)
    }

    fn ids_of(&self, held: Vec<Option<BlockRow>>) -> Vec<Option<BlockId>> {
        held.into_iter().map(|block| Some(self.space.index.id_of(block?))).collect()
    }

    /// Switches the blocks of a plan that the host kept to their targets, and frees their sources.
    /// A block stays where it is if it was freed or pinned since it was planned, or either page guarded.
    ///
    /// # Errors
    /// [`StorageError::Invalid`] if this pool did not make the plan. Nothing changes.
    pub fn commit(&mut self, landed: Landed) -> Result<(), StorageError> {
        self.space.commit(&landed)
    }

    /// Whether [`maintain`](Self::maintain) has work.
    #[inline]
    pub fn wants_maintenance(&self) -> bool {
        self.space.traffic.allocations >= self.next_maintenance || self.space.closed_page_emptied
    }

    /// The periodic cleanup: releases pages that are outdated and empty, or have long been unused.
    /// It moves at most one small pass. [`reserve`](Self::reserve) calls it.
    ///
    /// # Errors
    /// The host's.
    pub fn maintain(&mut self, host: &mut dyn Host) -> Result<(), StorageError> {
        if self.space.closed_page_emptied {
            self.job(host).1.release_closed_pages();
        }
        if self.wants_maintenance() {
            let (policy, job) = &mut self.job(host);
            self.next_maintenance = match policy {
                Policy::Compact(compact) => compact.maintain(job)?,
                Policy::Adaptive(_) => Adaptive::maintain(job),
                Policy::Exclusive(_) => Exclusive::maintain(job),
                Policy::Stable(_) => u64::MAX,
            };
        }
        Ok(())
    }

    /// Releases all that holds no block, and moves nothing.
    ///
    /// # Errors
    /// The host's.
    pub fn trim(&mut self, host: &mut dyn Host) -> Result<(), StorageError> {
        match &mut self.job(host) {
            (Policy::Stable(stable), job) => stable.trim(job),
            (_, job) => job.trim().map(drop),
        }
    }

    /// Tries to hold `bytes` less, so that another pool can have them. Moves if the host allows.
    ///
    /// # Errors
    /// The host's.
    pub fn give_back(&mut self, bytes: u64, host: &mut dyn Host) -> Result<(), StorageError> {
        let (policy, job) = &mut self.job(host);
        match policy {
            Policy::Compact(compact) => compact.give_back(job, bytes),
            Policy::Adaptive(adaptive) => adaptive.give_back(job),
            Policy::Exclusive(_) => job.trim().map(drop),
            Policy::Stable(stable) => stable.trim(job),
        }
    }

    /// The cheap part of [`give_back`](Self::give_back): in the compact and arena layouts it moves only
    /// a few times `bytes`. Returns the [owners](Fit::owner) of the blocks that found no other place. Free
    /// those and call it again, and the pool holds `bytes` less unless pinned blocks prevent it.
    ///
    /// # Errors
    /// The host's.
    pub fn retreat(&mut self, bytes: u64, host: &mut dyn Host) -> Result<Vec<u32>, StorageError> {
        let (Policy::Compact(compact), job) = &mut self.job(host) else {
            return self.give_back(bytes, host).map(|()| Vec::new());
        };
        let blocks = compact.retreat(job, bytes)?;
        Ok(blocks.into_iter().map(|block| self.space.block(block).owner()).collect())
    }

    /// Whether the pins and guards leave any memory that a [retreat](Self::retreat) could give back. It
    /// reads each page's record, and the blocks in the last piece of each arena.
    pub fn can_retreat(&self) -> bool {
        matches!(self.policy, Policy::Compact(_)) && retreat::has_ground(&self.space, &self.backing)
    }

    /// The free bytes in the pages that [`merge_pages`](Self::merge_pages) would merge into pages of `size`.
    pub fn idle_in_small_pages(&self, size: u64) -> u64 {
        merge::small_pages(&self.space, size)
            .into_iter()
            .map(|page| self.space.page(page).free)
            .sum()
    }

    /// In the compact layout, moves the blocks of small pages into new pages of about `size` bytes, whose ends
    /// waste less. The host must move at once, and its limit must have room for one such page and `spare`
    /// bytes. The pool then holds nearly all of that limit, so this suits only a pool that is short of memory.
    ///
    /// # Errors
    /// The host's. Every block keeps its bytes, and another call carries on.
    pub fn merge_pages(
        &mut self,
        size: u64,
        spare: u64,
        host: &mut dyn Host,
    ) -> Result<(), StorageError> {
        let has_pages =
            matches!(self.policy, Policy::Compact(_)) && self.backing.limits.arena.is_none();
        let size = size.min(self.max_size);
        match has_pages && host.moves() == Moves::Now {
            true => merge::merge(&mut self.job(host).1, size, spare),
            false => Ok(()),
        }
    }

    /// Moves blocks together, if the host allows, but keeps the pages that new blocks could use.
    /// It suits the moment before many blocks are pinned for long.
    ///
    /// # Errors
    /// The host's.
    pub fn consolidate(&mut self, host: &mut dyn Host) -> Result<(), StorageError> {
        let (policy, job) = &mut self.job(host);
        match policy {
            Policy::Compact(_) => Compact::consolidate(job),
            Policy::Adaptive(adaptive) => adaptive.consolidate(job),
            Policy::Exclusive(_) | Policy::Stable(_) => Ok(()),
        }
    }

    /// One pass of an explicit cleanup: moves blocks together within `limits`, if the host allows,
    /// and releases what that empties. Call it until a pass says that it has finished.
    ///
    /// # Errors
    /// The host's. Every block keeps its bytes, and another call carries on.
    pub fn cleanup(
        &mut self,
        limits: PassLimits,
        host: &mut dyn Host,
    ) -> Result<Pass, StorageError> {
        let (mut allowance, (policy, job)) = (Allowance::new(limits), &mut self.job(host));
        let progress = match policy {
            Policy::Compact(compact) => compact.cleanup(job, &mut allowance)?,
            Policy::Adaptive(adaptive) => adaptive.cleanup(job, &mut allowance)?,
            Policy::Exclusive(_) => job.trim().map(|_| Progress::Finished)?,
            Policy::Stable(stable) => stable.trim(job).map(|()| Progress::Finished)?,
        };
        if matches!(&self.policy, Policy::Compact(compact) if compact.is_shrinking()) {
            self.next_maintenance = 0;
        }
        Ok(allowance.into_pass(progress))
    }

    /// Frees the host memory that many more blocks than are left once took. To do that it may give
    /// every block a new id, and then calls `renumbered` with the [owner](Fit::owner) and the id of each.
    pub fn release_host_memory(&mut self, renumbered: impl FnMut(u32, BlockId)) {
        // Gaps and stitched blocks keep the numbers of blocks.
        if !matches!(self.policy, Policy::Stable(_)) {
            self.space.release_spare_rows(renumbered);
        }
    }

    /// Walks every block, for tests.
    ///
    /// # Panics
    /// If an invariant is broken.
    pub fn check_invariants(&self) {
        self.space.check_invariants();
        self.backing.check_invariants(&self.space);
    }

    pub(crate) fn job<'a>(&'a mut self, host: &'a mut dyn Host) -> (&'a mut Policy, Job<'a>) {
        host.serve(&self.watch);
        (&mut self.policy, Job::new(&mut self.space, &mut self.backing, host))
    }

    #[inline]
    pub(crate) fn padded(&self, fit: Fit) -> Option<Fit> {
        let mask = self.backing.limits.alignment - 1;
        // `max_size` is aligned, so this cannot overflow.
        (fit.size <= self.max_size).then(|| Fit { size: (fit.size.max(1) + mask) & !mask, ..fit })
    }
}
