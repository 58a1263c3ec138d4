//! restow's copies: a list becomes a [`Plan`] of launches, which a stream runs now or in a batch.

mod launch;
mod plan;
mod slide;
mod table;
mod workspace;

use restow_storage::{CopyList, CopyQueue, CopyRecorder, StorageError, Wait};

use crate::{CudaDevice, CudaStorage, CudaStream, CudaTimeline};
pub(crate) use launch::{Kernels, Launcher};
pub(crate) use plan::Plan;

/// Submits restow's copies to a stream, in order with all other work on it.
///
/// CUDA cannot take a launch back. So if the driver accepts the start of a list and refuses the rest,
/// the device counts as lost.
#[derive(Debug)]
pub struct CudaQueue(CudaStream);

impl CudaQueue {
    /// A queue on `stream`. To share the runtime's stream, [borrow](CudaStream::borrow) it again.
    pub fn new(stream: CudaStream) -> Self {
        Self(stream)
    }

    /// The `CUstream` that it submits to.
    pub fn raw(&self) -> *mut std::ffi::c_void {
        self.0.raw()
    }
}

impl CopyQueue<CudaStorage> for CudaQueue {
    fn timeline(&self) -> &CudaTimeline {
        self.0.timeline()
    }

    fn submit(
        &mut self,
        storage: &CudaStorage,
        list: &CopyList,
        waits: &[Wait<CudaTimeline>],
    ) -> Result<u64, StorageError> {
        self.timeline().device().works_with(&storage.device)?;
        let mut plan = Plan::default();
        plan.add(storage, list)?;
        let end = self.0.submit_plan(&plan, waits)?;
        let value = end.value;
        storage.uses.note(end, plan.on_host);
        Ok(value)
    }
}

/// Holds the moves that the manager records into a batch, until
/// [`Work::run_moves`](crate::Work::run_moves) launches them. CUDA has no command buffer to hold them.
#[derive(Debug, Default)]
#[must_use = "a batch's moves take effect when it is submitted, so they must be run"]
pub struct CudaRecorder {
    device: Option<CudaDevice>,
    plan: Plan,
}

impl CudaRecorder {
    /// A recorder with no moves.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn into_plan(self) -> Option<(CudaDevice, Plan)> {
        Some((self.device?, self.plan))
    }
}

impl CopyRecorder<CudaStorage> for CudaRecorder {
    fn record(
        &mut self,
        storage: &CudaStorage,
        list: &CopyList,
        _until: &Wait<CudaTimeline>,
    ) -> Result<(), StorageError> {
        self.device.get_or_insert_with(|| storage.device.clone()).works_with(&storage.device)?;
        self.plan.add(storage, list)
    }
}
