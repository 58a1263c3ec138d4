//! The host memory that is pinned for one pager.

use restow_cuda::{CudaPaging, PinnedSlab};
use restow_pager::Pager;
use sysinfo::System;

/// Pinning a slab of this size takes about 50 ms. A small cap gets smaller slabs.
const LARGEST_SLAB: u64 = 128 << 20;
const SMALLEST_SLAB: u64 = 4 << 20;
const CAP_FRACTION: u64 = 8;
/// So many slabs are kept pinned ahead of need, once the device has been full.
const SPARE_SLABS: u64 = 3;
/// This fraction of the machine's memory is left to the program and to others.
const MACHINE_FRACTION: u64 = 8;

/// How many more bytes the machine, and the container that the process is in, can spare.
pub(super) fn spare_on_the_machine() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    let (total, available) = (system.total_memory(), system.available_memory());
    let (total, available) = system.cgroup_limits().map_or((total, available), |group| {
        (group.total_memory, available.min(group.total_memory.saturating_sub(group.rss)))
    });
    available.saturating_sub(total / MACHINE_FRACTION)
}

#[derive(Default)]
pub(super) struct Slabs {
    slabs: Vec<PinnedSlab>,
    pub(super) pinned_bytes: u64,
    /// The most that may lie on the host.
    pub(super) cap: u64,
    /// What is allowed over the cap, so that pieces can change places while the host is full.
    room_to_swap: u64,
    /// Whether the last attempt to pin failed.
    has_failed: bool,
}

impl Slabs {
    pub(super) fn set_cap(&mut self, cap: u64, pager: &Pager<CudaPaging>) {
        self.cap = cap;
        pager.set_host_capped(self.is_capped());
    }

    fn slab_size(&self) -> u64 {
        (self.cap / CAP_FRACTION).clamp(SMALLEST_SLAB, LARGEST_SLAB)
    }

    /// The free bytes below which another slab is pinned. A slab gives a little less than its size.
    fn bytes_ahead(&self, pager: &Pager<CudaPaging>) -> u64 {
        let size = self.slab_size();
        if pager.has_evicted() { SPARE_SLABS * size - size / 2 } else { 0 }
    }

    fn is_capped(&self) -> bool {
        self.has_failed || self.pinned_bytes >= self.cap.saturating_add(self.room_to_swap)
    }

    /// The size of the slab to pin next, if one is wanted and allowed.
    pub(super) fn next(&self, pager: &Pager<CudaPaging>) -> Option<u64> {
        pager.set_host_capped(self.is_capped());
        let is_wanted = pager.host_bytes_wanted(self.bytes_ahead(pager)) > 0;
        (is_wanted && !self.is_capped()).then(|| self.slab_size())
    }

    /// Takes in the outcome of an attempt to pin.
    pub(super) fn add(&mut self, slab: Option<PinnedSlab>, pager: &Pager<CudaPaging>) {
        self.has_failed = slab.is_none();
        if let Some(slab) = slab {
            let addresses = slab.addresses();
            // SAFETY: the slab is whole pinned pages, and is dropped only once the pager has given it up.
            unsafe { pager.add_host_slab(&addresses) };
            self.pinned_bytes += addresses.end - addresses.start;
            self.slabs.push(slab);
        }
    }

    /// Allows one more slab to a pager that is stuck. False if the machine has refused the last one, unless
    /// the caller `may_ask_again`, which this uses up. That refusal may have been long ago.
    pub(super) fn allow_one_more(
        &mut self,
        pager: &Pager<CudaPaging>,
        may_ask_again: &mut bool,
    ) -> bool {
        self.room_to_swap = (self.pinned_bytes + 1).saturating_sub(self.cap);
        let is_allowed = !std::mem::take(&mut self.has_failed) || std::mem::take(may_ask_again);
        if is_allowed {
            pager.set_host_capped(false);
        }
        is_allowed
    }

    /// Takes out the slabs that hold nothing, but for those that are kept ahead of need.
    pub(super) fn take_unused(&mut self, pager: &Pager<CudaPaging>) -> Vec<PinnedSlab> {
        let spare = self.bytes_ahead(pager) + self.slab_size() / 2;
        let is_unused = |slab: &mut PinnedSlab| {
            pager.host_bytes_wanted(spare) == 0 && pager.remove_host_slab(&slab.addresses())
        };
        let unused: Vec<_> = self.slabs.extract_if(.., is_unused).collect();
        let sizes = unused.iter().map(PinnedSlab::addresses).map(|it| it.end - it.start);
        self.pinned_bytes -= sizes.sum::<u64>();
        (self.room_to_swap, self.has_failed) = (0, false);
        unused
    }
}
