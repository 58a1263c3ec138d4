//! The model's copy queue, which can let other threads into the middle of a call.

use std::sync::Arc;
use std::time::Duration;

use restow::storage::faults::{FaultyQueue, FaultyTimeline};
use restow::storage::packing::{PackJob, PackSubmission};
use restow::storage::reorder::{ReorderQueue, ReorderStorage, ReorderTimeline};
use restow::storage::{CopyList, CopyQueue, QueueLock, StorageError, Wait};

use super::setup::Device;

/// A copy queue that can offer [`Pause`] as its lock.
#[derive(Debug)]
pub(super) struct Copies {
    queue: FaultyQueue<ReorderStorage, ReorderQueue>,
    pub(super) pauses: bool,
}

impl Copies {
    pub(super) fn new(queue: FaultyQueue<ReorderStorage, ReorderQueue>) -> Self {
        Self { queue, pauses: false }
    }
}

impl CopyQueue<Device> for Copies {
    fn timeline(&self) -> &FaultyTimeline<ReorderTimeline> {
        self.queue.timeline()
    }

    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>> {
        self.pauses.then(|| Arc::new(Pause) as _)
    }

    fn submit(
        &mut self,
        storage: &Device,
        list: &CopyList,
        waits: &[Wait<FaultyTimeline<ReorderTimeline>>],
    ) -> Result<u64, StorageError> {
        self.queue.submit(storage, list, waits)
    }

    fn start_packing(&mut self) -> Result<bool, StorageError> {
        self.queue.start_packing()
    }

    fn submit_packing(
        &mut self,
        storage: &Device,
        jobs: &[PackJob],
        waits: &[Wait<FaultyTimeline<ReorderTimeline>>],
    ) -> Result<PackSubmission, StorageError> {
        self.queue.submit_packing(storage, jobs, waits)
    }
}

/// A call takes and leaves its queue's lock while it does not hold the manager's. Sleeping there lets
/// other threads into the middle of the call, on however few cores.
struct Pause;

impl QueueLock for Pause {
    fn hold(&self, work: &mut dyn FnMut()) {
        std::thread::sleep(Duration::from_micros(20));
        work();
        std::thread::sleep(Duration::from_micros(20));
    }
}
