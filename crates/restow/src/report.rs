//! The figures that a manager reports, and how they print.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;

use restow_pools::{BucketUsage, Layout};
use restow_storage::Bytes;

use crate::PoolKind;

/// A manager's figures. The totals leave out staging, and count allocations at the sizes asked for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The layout of device memory.
    pub layout: Layout,
    /// The cap on the reserved bytes, if there is one.
    pub budget: Option<u64>,
    /// The cap on its host memory, if it [spills](crate::Config::spill).
    pub host_cap: Option<u64>,
    /// The bytes of all live allocations, on the device or parked.
    pub live_bytes: u64,
    /// The most that were ever live.
    pub peak_live_bytes: u64,
    /// The bytes held from the driver, scratch included.
    pub reserved_bytes: u64,
    /// The most that were ever reserved.
    pub peak_reserved_bytes: u64,
    /// The reserved bytes that are in no pool's pages: what the driver adds by rounding up, and the
    /// free room in driver allocations that small pages share. With the pools', they make up the total.
    pub overhead_bytes: u64,
    /// Freed bytes that unfinished work may still touch.
    pub pending_bytes: u64,
    /// The reserved bytes that a [lazy](crate::Config::lazy) manager has no memory behind yet.
    pub unbacked_bytes: u64,
    /// How many allocations were ever made.
    pub allocations: u64,
    /// The sum of their sizes. This and the other sums saturate.
    pub allocated_bytes: u64,
    /// How many moves were ever made.
    pub moves: u64,
    /// The sum of their sizes.
    pub moved_bytes: u64,
    /// The sizes of all allocations that were copied to the host, and of those fetched back.
    pub spilled_bytes: u64,
    /// See [`spilled_bytes`](Self::spilled_bytes).
    pub fetched_bytes: u64,
    /// What really crossed the link for those, both ways together. It is less where they were packed.
    pub crossed_bytes: u64,
    /// The live bytes that must be fetched or unpacked before a use: spilled, [packed](crate::Config::packing),
    /// asleep, or left [parked](crate::Config::park) by a failure.
    pub parked_bytes: u64,
    /// The device memory that packed copies take. It is part of the reserved bytes.
    pub packed_bytes: u64,
    /// The most that they ever took.
    pub peak_packed_bytes: u64,
    /// The host memory that is held for parking and spilling.
    pub host_bytes: u64,
    /// The most that ever was.
    pub peak_host_bytes: u64,
    /// How many driver allocations were ever made.
    pub driver_allocations: u64,
    /// The sum of their sizes.
    pub driver_bytes: u64,
    /// How often the [stable](Layout::Stable) layout has mapped a piece at an address.
    pub driver_mappings: u64,
    /// Upload and read-back memory.
    pub staging: StagingReport,
    /// Every pool, used or not, but [`PoolKind::Host`]. The first is [`PoolKind::Device`]. In the arena
    /// layout, and with spilling, persistent allocations lie in that pool's pages.
    pub pools: Vec<PoolReport>,
    /// Every stream that has not been dropped.
    pub streams: Vec<StreamReport>,
}

/// The figures of upload and read-back memory together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StagingReport {
    /// The cap on its reserved bytes.
    pub cap: u64,
    /// The bytes of its live allocations.
    pub live_bytes: u64,
    /// The bytes held from the driver.
    pub reserved_bytes: u64,
    /// The most that were ever reserved.
    pub peak_reserved_bytes: u64,
}

/// One pool's figures.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolReport {
    /// Which pool.
    pub kind: PoolKind,
    /// How many pages it has.
    pub pages: u64,
    /// How many allocations are live.
    pub live_allocations: u64,
    /// Their bytes.
    pub live_bytes: u64,
    /// The most that were ever live.
    pub peak_live_bytes: u64,
    /// What rounding up adds to the live bytes.
    pub padding_bytes: u64,
    /// The sizes of its pages and its scratch. Small pages that share a driver allocation count
    /// at their own size here.
    pub reserved_bytes: u64,
    /// The most that were ever reserved.
    pub peak_reserved_bytes: u64,
    /// The size of new large pages, in the adaptive layout.
    pub page_size: Option<u64>,
    /// How many pages are of an older size, in the adaptive layout.
    pub outdated_pages: u64,
    /// Its buckets, if it gives allocations pages of their own.
    pub buckets: Vec<BucketUsage>,
}

/// One stream's figures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StreamReport {
    /// As [`Stream::id`](crate::Stream::id).
    pub id: u64,
    /// How many live allocations were [requested for it](crate::Request::stream).
    pub live_allocations: u64,
    /// Their bytes.
    pub live_bytes: u64,
    /// The most that were ever live.
    pub peak_live_bytes: u64,
    /// Freed bytes that its unfinished work may still touch.
    pub pending_bytes: u64,
    /// The timeline value of its last submitted batch.
    pub submitted: u64,
    /// The value that its timeline was last seen at.
    pub reached: u64,
}

/// The live allocations that share a label.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// The label, or `None` for those without one.
    pub label: Option<Arc<str>>,
    /// How many there are.
    pub allocations: u64,
    /// Their bytes.
    pub bytes: u64,
}

/// The allocations that were still live when a manager was shut down.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Leaks {
    /// By label, largest first. Empty if nothing leaked.
    pub holders: Vec<Holder>,
}

/// What a [sleep](crate::Manager::sleep) had to leave on the device. The live bytes are given by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Asleep {
    /// The bytes that are still held from the driver: the pages of the allocations below, or an arena up
    /// to the last of them.
    pub reserved_bytes: u64,
    /// Bound, guarded or mapped.
    pub bound_bytes: u64,
    /// Used by a capture. These leave only from an arena in which nothing else must stay.
    pub captured_bytes: u64,
    /// Kept for an operation, or used by an open batch.
    pub in_use_bytes: u64,
    /// [Uniform memory](crate::Memory::Uniform).
    pub uniform_bytes: u64,
}

impl fmt::Display for Asleep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of device memory are still held", Bytes(self.reserved_bytes))?;
        let reasons = [
            (self.bound_bytes, "bound, guarded or mapped"),
            (self.captured_bytes, "captured, outside an arena that could be emptied"),
            (self.in_use_bytes, "kept for an operation or an open batch"),
            (self.uniform_bytes, "uniform memory"),
        ];
        let mut reasons = reasons.into_iter().filter(|&(bytes, _)| bytes > 0);
        reasons.try_for_each(|(bytes, reason)| write!(f, "; {} are {reason}", Bytes(bytes)))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [live, reserved] = [self.live_bytes, self.reserved_bytes].map(Bytes);
        write!(f, "{} layout: {live} live, {reserved} reserved", self.layout)?;
        if let Some(budget) = self.budget {
            write!(f, " of a budget of {}", Bytes(budget))?;
        }
        write!(f, "\n{:<11}{:>7}", "pool", "pages")?;
        for title in ["live", "padding", "reserved", "peak live", "peak reserved"] {
            write!(f, "{title:>15}")?;
        }
        let was_used = |pool: &&PoolReport| {
            pool.kind == PoolKind::Device
                || pool.peak_reserved_bytes > 0
                || pool.peak_live_bytes > 0
        };
        let (staging, budgeted): (Vec<_>, Vec<_>) =
            self.pools.iter().filter(was_used).partition(|pool| pool.kind.is_staging());
        budgeted.iter().try_for_each(|pool| write!(f, "\n{pool}"))?;
        if self.overhead_bytes > 0 {
            write!(f, "\n{:<48}{:>15}", "overhead", Bytes(self.overhead_bytes))?;
        }
        write!(f, "\n{:<11}{:>7}", "total", budgeted.iter().map(|it| it.pages).sum::<u64>())?;
        let now = [live.0, budgeted.iter().map(|it| it.padding_bytes).sum(), reserved.0];
        for bytes in now.into_iter().chain([self.peak_live_bytes, self.peak_reserved_bytes]) {
            write!(f, "{:>15}", Bytes(bytes))?;
        }
        if !staging.is_empty() {
            write!(f, "\nstaging, under its own cap of {}:", Bytes(self.staging.cap))?;
        }
        staging.iter().try_for_each(|pool| write!(f, "\n{pool}"))?;
        let [moved, driver] = [self.moved_bytes, self.driver_bytes].map(Bytes);
        write!(f, "\n{moved} moved in {} moves; ", self.moves)?;
        write!(f, "{driver} from the driver in {} allocations", self.driver_allocations)?;
        if self.spilled_bytes > 0 {
            let [spilled, fetched] = [self.spilled_bytes, self.fetched_bytes].map(Bytes);
            let [parked, held] = [self.parked_bytes, self.host_bytes].map(Bytes);
            write!(f, "\n{spilled} copied to the host and {fetched} fetched; ")?;
            write!(f, "{parked} parked there, in {held}")?;
        }
        if self.peak_packed_bytes > 0 {
            let [packed, peak, crossed] =
                [self.packed_bytes, self.peak_packed_bytes, self.crossed_bytes].map(Bytes);
            write!(f, "\n{packed} packed on the device (peak {peak}); {crossed} crossed the link")?;
        }
        self.streams.iter().try_for_each(|stream| write!(f, "\n{stream}"))
    }
}

impl fmt::Display for PoolReport {
    /// A row of the table that a [`Report`] prints, and a line for each bucket that has pages.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<11}{:>7}", self.kind, self.pages)?;
        let now = [self.live_bytes, self.padding_bytes, self.reserved_bytes];
        for bytes in now.into_iter().chain([self.peak_live_bytes, self.peak_reserved_bytes]) {
            write!(f, "{:>15}", Bytes(bytes))?;
        }
        if let Some(size) = self.page_size {
            write!(f, "\n  page size {}, {} outdated", Bytes(size), self.outdated_pages)?;
        }
        let mut held = self.buckets.iter().filter(|bucket| bucket.pages > 0);
        held.try_for_each(|bucket| write!(f, "\n  {bucket}"))
    }
}

impl fmt::Display for StreamReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [live, pending] = [self.live_bytes, self.pending_bytes].map(Bytes);
        let Self { id, reached, submitted, .. } = self;
        write!(f, "stream {id}: {live} live, {pending} pending, at {reached} of {submitted}")
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.label {
            Some(label) => write!(f, "{label:?}")?,
            None => f.write_str("unlabelled")?,
        }
        write!(f, " {} in {}", Bytes(self.bytes), self.allocations)
    }
}

impl fmt::Display for Leaks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.holders.is_empty() {
            "nothing leaked"
        } else {
            "still live at shutdown:"
        })?;
        self.holders.iter().try_for_each(|holder| write!(f, "\n  {holder}"))
    }
}
