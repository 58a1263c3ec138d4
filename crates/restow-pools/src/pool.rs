//! A pool: an index, the policy that feeds it pages, and the calls that every layout shares.

use alloc::vec::Vec;

use restow_relocation::PassLimits;
use restow_storage::{Limits, StorageError, StorageRange};

use crate::adaptive::Adaptive;
use crate::compact::Compact;
use crate::exclusive::Buckets;
use crate::index::{Block, BlockId, Class, FreeRanges, State};
use crate::moves::{Allowance, Outstanding};
use crate::{Host, Layout, Pass};

/// What a block must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fit {
    pub(crate) size: u64,
    pub(crate) align: u64,
    owner: u32,
}

impl Fit {
    /// At least `size` bytes, and at least one.
    #[inline]
    pub const fn new(size: u64) -> Self {
        Self { size, align: 1, owner: 0 }
    }

    /// At an offset that is, through every move, a multiple of `align` rounded up to a power of two.
    #[inline]
    pub fn align(self, align: u64) -> Self {
        Self { align: align.checked_next_power_of_two().unwrap_or(1 << 63), ..self }
    }

    /// With a number of the caller's, which its [`Move`](restow_relocation::Move)s carry.
    #[inline]
    pub const fn owner(self, owner: u32) -> Self {
        Self { owner, ..self }
    }
}

/// How far [`Pool::reserve`] may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reach {
    /// It adds a page only if the layout would do so before anything else. It moves nothing.
    Slack,
    /// It moves, if the host allows, and grows as far as the host's limit.
    Limit,
}

#[derive(Debug)]
pub(crate) enum Policy {
    Compact,
    Adaptive(Adaptive),
    Exclusive(Buckets),
    Dedicated,
}

/// Blocks within pages, under one [`Layout`]. The same calls give the same placements.
///
/// Only calls that are handed a [`Host`] can reach the driver or block, and only through it. A pool
/// that is dropped releases nothing: its pages go with the back end.
///
/// # Panics
/// Every method that takes a [`BlockId`] panics if the block is not in the state that it needs.
#[derive(Debug)]
pub struct Pool {
    pub(crate) ranges: FreeRanges,
    pub(crate) limits: Limits,
    pub(crate) policy: Policy,
    /// Used by the compact and arena layouts, but for its scratch page.
    pub(crate) compact: Compact,
    pub(crate) outstanding: Vec<Outstanding>,
    /// The sizes of all used blocks.
    pub(crate) live: u64,
    /// The peak of `live` in the present stretch of allocations.
    pub(crate) recent_peak: u64,
    /// The sizes of all pages, scratch included.
    pub(crate) reserved: u64,
    pub(crate) allocations: u64,
    pub(crate) allocated_bytes: u64,
    /// The count of allocations at which `maintain` next has work.
    pub(crate) next_maintenance: u64,
    /// Blocks of at most this size are of the small class.
    small_size: u64,
    max_size: u64,
}

impl Pool {
    /// An empty pool for a device with these limits.
    ///
    /// # Errors
    /// [`StorageError::Unsupported`] if the device cannot have the layout, and
    /// [`StorageError::Invalid`] if the limits contradict themselves.
    pub fn new(layout: Layout, limits: &Limits) -> Result<Self, StorageError> {
        if !layout.is_supported(limits) {
            return Err(StorageError::Unsupported(
                "the arena layout needs sparse residency, which this device lacks; use the compact layout",
            ));
        }
        let limits = normalized(limits)?;
        let policy = match layout {
            Layout::Compact | Layout::Arena => Policy::Compact,
            Layout::Adaptive => Policy::Adaptive(Adaptive::new(&limits)),
            Layout::Exclusive => Policy::Exclusive(Buckets::new(&limits)),
        };
        let arena = limits.arena.filter(|_| layout == Layout::Arena);
        let has_classes = matches!(layout, Layout::Compact | Layout::Adaptive);
        Ok(Self {
            ranges: FreeRanges::new(limits.alignment),
            policy,
            compact: Compact::new(arena),
            outstanding: Vec::new(),
            live: 0,
            recent_peak: 0,
            reserved: 0,
            allocations: 0,
            allocated_bytes: 0,
            next_maintenance: 0,
            // Low, so that large pages get blocks small enough to fill their gaps.
            small_size: if has_classes { limits.min_page_size / 64 } else { 0 },
            max_size: arena.map_or(0, |arena| arena.max_size).max(limits.max_page_size),
            limits,
        })
    }

    /// A pool that gives each block a page of just its size, and releases it with the block.
    ///
    /// # Errors
    /// As [`new`](Self::new).
    pub fn dedicated(limits: &Limits) -> Result<Self, StorageError> {
        Ok(Self { policy: Policy::Dedicated, ..Self::new(Layout::Exclusive, limits)? })
    }

    /// The largest block that can ever fit.
    #[inline]
    pub fn max_size(&self) -> u64 {
        self.max_size
    }

    /// A block in the holes that the layout prefers, in constant time. This is the first thing that
    /// [`reserve`](Self::reserve) tries.
    #[inline]
    pub fn reserve_at_once(&mut self, fit: Fit) -> Option<BlockId> {
        let fit = self.padded(fit)?;
        let block = match self.policy {
            Policy::Compact if self.would_trap(fit.size) => None,
            Policy::Compact | Policy::Adaptive(_) => {
                let class = self.class_of(fit.size);
                self.take_in(class, fit).or_else(|| self.take_in_other_class(class, fit))
            }
            Policy::Exclusive(_) => self.take_unused_page(fit.size),
            Policy::Dedicated => None,
        };
        block.map(|block| self.admit(block, fit))
    }

    /// A block anywhere in the pages that are held, in constant time.
    pub fn try_reserve(&mut self, fit: Fit) -> Option<BlockId> {
        self.reserve_at_once(fit).or_else(|| {
            let shares_pages = matches!(self.policy, Policy::Compact | Policy::Adaptive(_));
            let fit = self.padded(fit).filter(|_| shares_pages)?;
            self.take_anywhere(fit).map(|block| self.admit(block, fit))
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
        self.reap();
        if let Some(block) = self.reserve_at_once(fit) {
            return Ok(Some(block));
        }
        let block = match self.policy {
            Policy::Compact => self.reserve_compact(fit, reach, host)?,
            Policy::Adaptive(_) => self.reserve_adaptive(fit, reach, host)?,
            Policy::Exclusive(_) | Policy::Dedicated => self.reserve_page(fit.size, host)?,
        };
        Ok(block.map(|block| self.admit(block, fit)))
    }

    /// Frees a block in constant time. A pinned one keeps its range until its last pin goes.
    #[inline]
    pub fn free(&mut self, block: BlockId) {
        let record = self.allocated(block);
        let (size, page, pinned) = (record.size, record.page, record.is_pinned());
        self.live -= size;
        if pinned {
            self.ranges.blocks[block.0 as usize].state = State::Dropped;
        } else {
            self.ranges.vacate(block.0);
            self.note_vacancy(page);
        }
    }

    /// Loads into the cache all that freeing these blocks will touch. In a pool of tens of thousands,
    /// the misses of many blocks then overlap, where each free alone would wait for its own.
    pub fn prefetch(&self, blocks: impl Iterator<Item = BlockId> + Clone) {
        self.ranges.prefetch(blocks);
    }

    /// How far the live bytes are below the peak that the compact layouts go by.
    #[inline]
    pub fn below_peak(&self) -> u64 {
        self.high().saturating_sub(self.live)
    }

    /// Where a block is now, padding included.
    #[inline]
    pub fn range(&self, block: BlockId) -> StorageRange {
        self.range_of(self.allocated(block))
    }

    /// Keeps a block where it is until as many calls to [`unpin`](Self::unpin).
    pub fn pin(&mut self, block: BlockId) {
        self.allocated(block);
        self.ranges.pin(block.0);
    }

    /// Undoes one [`pin`](Self::pin), or frees a range that was [held](Self::hold).
    pub fn unpin(&mut self, block: BlockId) {
        let page = self.ranges.block(block.0).page;
        if self.ranges.unpin(block.0) {
            self.note_vacancy(page);
        }
    }

    /// Whether [`maintain`](Self::maintain) has work.
    #[inline]
    pub fn wants_maintenance(&self) -> bool {
        self.allocations >= self.next_maintenance
    }

    /// The periodic cleanup: releases pages that are outdated and empty, or have long been unused.
    /// [`reserve`](Self::reserve) calls it.
    ///
    /// # Errors
    /// The host's.
    pub fn maintain(&mut self, host: &mut dyn Host) -> Result<(), StorageError> {
        if self.wants_maintenance() {
            self.next_maintenance = u64::MAX;
            self.reap();
            match self.policy {
                Policy::Compact => self.age_compact(host)?,
                Policy::Adaptive(_) => self.age_adaptive(host),
                Policy::Exclusive(_) => self.release_expired_pages(host),
                Policy::Dedicated => self.release_empty_pages(host),
            }
        }
        Ok(())
    }

    /// Releases all that holds no block, and moves nothing.
    ///
    /// # Errors
    /// The host's.
    pub fn trim(&mut self, host: &mut dyn Host) -> Result<(), StorageError> {
        self.reap();
        self.release_empty_pages(host);
        self.release_scratch(host);
        self.shrink_arena(0, host).map(drop)
    }

    /// Tries to hold `bytes` less, so that another pool can have them. Moves if the host allows.
    ///
    /// # Errors
    /// The host's.
    pub fn give_back(&mut self, bytes: u64, host: &mut dyn Host) -> Result<(), StorageError> {
        self.reap();
        let target = self.reserved.saturating_sub(bytes);
        match self.policy {
            Policy::Compact => self.shrink_compact(target, host),
            Policy::Adaptive(_) => self.relieve_adaptive(host),
            Policy::Exclusive(_) | Policy::Dedicated => self.trim(host),
        }
    }

    /// Moves blocks together, if the host allows, but keeps the pages that new blocks could use.
    /// It suits the moment before many blocks are pinned for long.
    ///
    /// # Errors
    /// The host's.
    pub fn consolidate(&mut self, host: &mut dyn Host) -> Result<(), StorageError> {
        self.reap();
        match self.policy {
            Policy::Compact => self.slide_all_pages(host),
            Policy::Adaptive(_) => self.drop_outdated(host),
            Policy::Exclusive(_) | Policy::Dedicated => Ok(()),
        }
    }

    /// One pass of an explicit cleanup: moves blocks together within `limits`, if the host allows,
    /// and then releases what is empty. Call it until a pass says that it has finished.
    ///
    /// # Errors
    /// The host's. Every block keeps its bytes, and another call carries on.
    pub fn cleanup(
        &mut self,
        limits: PassLimits,
        host: &mut dyn Host,
    ) -> Result<Pass, StorageError> {
        self.reap();
        let mut allowance = Allowance::new(limits);
        let finished = match self.policy {
            Policy::Compact => self.cleanup_compact(&mut allowance, host)?,
            Policy::Adaptive(_) => self.cleanup_adaptive(&mut allowance, host)?,
            Policy::Exclusive(_) | Policy::Dedicated => self.trim(host).map(|()| true)?,
        };
        Ok(allowance.into_pass(finished))
    }

    /// Walks every block, for tests.
    ///
    /// # Panics
    /// If an invariant is broken.
    pub fn check_invariants(&self) {
        self.ranges.check_invariants();
        let used = self.ranges.blocks.iter().filter(|block| block.state == State::Used);
        assert_eq!(self.live, used.map(|block| block.size).sum::<u64>());
        let pages: u64 = self.ranges.all_pages().map(|(_, page)| page.size).sum();
        assert_eq!(self.reserved, pages + self.scratch_size());
    }

    #[inline]
    pub(crate) fn allocated(&self, block: BlockId) -> &Block {
        let block = self.ranges.block(block.0);
        assert!(block.state == State::Used, "the block is not allocated");
        block
    }

    #[inline]
    pub(crate) fn range_of(&self, block: &Block) -> StorageRange {
        StorageRange::new(self.ranges.page(block.page).id, block.offset, block.size)
    }

    #[inline]
    pub(crate) fn class_of(&self, size: u64) -> Class {
        if size <= self.small_size { Class::Small } else { Class::Large }
    }

    #[inline]
    pub(crate) fn take_in(&mut self, class: Class, fit: Fit) -> Option<u32> {
        let hole = self.ranges.find_aligned(class, fit.size, fit.align)?;
        Some(self.ranges.take_aligned(hole, fit.size, fit.align))
    }

    /// A block in a page of its own class, or else of the other.
    pub(crate) fn take_anywhere(&mut self, fit: Fit) -> Option<u32> {
        let class = self.class_of(fit.size);
        self.take_in(class, fit).or_else(|| self.take_in(class.other(), fit))
    }

    /// A small block enters a large page only while the slack has no room for a small page.
    fn take_in_other_class(&mut self, class: Class, fit: Fit) -> Option<u32> {
        let may =
            class == Class::Large || (matches!(self.policy, Policy::Compact) && self.is_cramped());
        may.then(|| self.take_in(class.other(), fit))?
    }

    #[inline]
    fn padded(&self, fit: Fit) -> Option<Fit> {
        let mask = self.limits.alignment - 1;
        // `max_size` is aligned, so this cannot overflow.
        (fit.size <= self.max_size).then(|| Fit { size: (fit.size.max(1) + mask) & !mask, ..fit })
    }

    #[inline]
    fn admit(&mut self, block: u32, fit: Fit) -> BlockId {
        self.ranges.set_owner(block, fit.owner);
        let size = self.ranges.block(block).size;
        self.live += size;
        self.recent_peak = self.recent_peak.max(self.live);
        self.allocations += 1;
        self.allocated_bytes = self.allocated_bytes.wrapping_add(size);
        BlockId(block)
    }

    /// Tells the policy that a page has more free bytes, in case it is now empty.
    #[inline]
    pub(crate) fn note_vacancy(&mut self, page: u32) {
        if !matches!(self.policy, Policy::Compact) && self.ranges.page(page).is_releasable() {
            self.note_empty(page);
        }
    }

    fn note_empty(&mut self, page: u32) {
        let record = &mut self.ranges.pages[page as usize];
        record.unused_since = self.allocations;
        let due = match self.policy {
            Policy::Dedicated => 0,
            _ if record.draining => 0,
            _ => record.expiry(),
        };
        self.next_maintenance = self.next_maintenance.min(due);
    }
}

/// The limits with every size aligned, and small enough that sums of a few cannot overflow.
fn normalized(limits: &Limits) -> Result<Limits, StorageError> {
    const LARGEST: u64 = 1 << 56;
    let mut limits = limits.clone();
    let sound = limits.alignment.is_power_of_two()
        && limits.copy_alignment.is_power_of_two()
        && limits.copy_alignment <= limits.alignment
        && limits.max_page_size.min(LARGEST) >= limits.alignment
        && limits.arena.is_none_or(|arena| {
            arena.block_size.is_power_of_two()
                && (limits.alignment..=limits.max_page_size).contains(&arena.block_size)
        });
    if !sound {
        return Err(StorageError::Invalid("the limits contradict themselves"));
    }
    let align_down = |size: u64, unit: u64| size.min(LARGEST) & !(unit - 1);
    limits.max_page_size = align_down(limits.max_page_size, limits.alignment);
    limits.min_page_size = align_down(limits.min_page_size, limits.alignment)
        .clamp(limits.alignment, limits.max_page_size);
    if let Some(arena) = &mut limits.arena {
        arena.max_size = align_down(arena.max_size, arena.block_size);
    }
    Ok(limits)
}
