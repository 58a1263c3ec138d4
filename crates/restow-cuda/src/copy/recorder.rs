//! The recorder, which keeps lists until the runtime submits the batch that they belong to.

use restow_storage::{CopyList, CopyRecorder, StorageError, Wait};

use super::plan::Plan;
use crate::{CudaDevice, CudaStorage, CudaTimeline};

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
