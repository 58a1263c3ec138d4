//! A pager on a CUDA device.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use restow::storage::StorageError;
use restow::storage::paging::FINGERPRINT_CHUNK;
use restow_cuda::{CudaDevice, CudaPaging, PinnedSlab, SpanMap};
use restow_trace::ReplayPager;

use crate::backend::adapter::Settle;
use crate::backend::device::host_memory;
use crate::backend::pager::{Caps, Driver, Platform};

/// Pinned memory cannot be swapped out, so this fraction of the host's free memory is left alone.
const SPARED_FRACTION: u64 = 8;

pub(super) fn open(
    gpu: CudaDevice,
    map: SpanMap,
    mut caps: Caps,
    settle: Settle,
) -> Result<Box<dyn ReplayPager>, StorageError> {
    caps.host = caps.host.min(host_memory().map_or(u64::MAX, |free| free - free / SPARED_FRACTION));
    let mut key = Box::new([0; FINGERPRINT_CHUNK as usize]);
    fastrand::Rng::with_seed(RandomState::new().hash_one(())).fill(&mut *key);
    let paging = CudaPaging::new(&map, &key)?;
    let platform = Cuda { gpu, map, settle, slabs: Vec::new(), peak_bytes: Cell::new(0) };
    Ok(Box::new(Driver::new(platform, paging, caps)))
}

struct Cuda {
    gpu: CudaDevice,
    map: SpanMap,
    settle: Settle,
    slabs: Vec<PinnedSlab>,
    peak_bytes: Cell<u64>,
}

// SAFETY: each slab is newly pinned, and lasts until the drop has waited for the device.
unsafe impl Platform for Cuda {
    type Paging = CudaPaging;

    fn pin(&mut self, size: u64) -> Result<Range<u64>, StorageError> {
        Ok(self.slabs.push_mut(PinnedSlab::new(&self.gpu, size)?).addresses())
    }

    fn peak_bytes(&self) -> u64 {
        self.peak_bytes.update(|peak| peak.max(self.map.take_peak_bytes()));
        self.peak_bytes.get()
    }

    fn settle(&self) {
        (self.settle)();
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        self.settle();
        // Only a lost device fails the wait, and nothing runs there.
        _ = self.gpu.wait_for_all_streams();
    }
}
