//! The copy queue, which runs each list at once as a submission of its own.

use restow_storage::packing::{PackJob, PackSubmission};
use restow_storage::{CopyList, CopyQueue, StorageError, Wait};

use super::plan::Plan;
use crate::packing::JobRunner;
use crate::{CudaDevice, CudaStorage, CudaStream, CudaTimeline};

/// Submits restow's copies to a stream, in order with all other work on it.
///
/// CUDA cannot take a launch back. So if the driver accepts the start of a list and refuses the rest,
/// the device counts as lost.
#[derive(Debug)]
pub struct CudaQueue {
    stream: CudaStream,
    packing: Option<JobRunner>,
}

impl CudaDevice {
    /// A copy queue on a new stream. [`CudaQueue::new`] puts one on the runtime's stream.
    ///
    /// # Errors
    /// The driver's.
    pub fn copy_queue(&self) -> Result<CudaQueue, StorageError> {
        Ok(CudaQueue::new(self.stream()?))
    }

    /// Two copy queues on new streams, to fetch and to copy out on. A manager that spills takes such a pair
    /// from its storage by itself.
    ///
    /// # Errors
    /// The driver's.
    pub fn spill_queues(&self) -> Result<[CudaQueue; 2], StorageError> {
        Ok([self.copy_queue()?, self.copy_queue()?])
    }
}

impl CudaQueue {
    /// A queue on `stream`. To share the runtime's stream, [borrow](CudaStream::borrow) it again.
    pub fn new(stream: CudaStream) -> Self {
        Self { stream, packing: None }
    }

    /// The `CUstream` that it submits to.
    pub fn raw(&self) -> *mut std::ffi::c_void {
        self.stream.raw()
    }
}

impl CopyQueue<CudaStorage> for CudaQueue {
    fn timeline(&self) -> &CudaTimeline {
        self.stream.timeline()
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
        let end = self.stream.submit_own(waits, plan.is_empty(), |entered, stream, launcher| {
            launcher.run(entered, stream, &plan)
        })?;
        storage.host_copies.note(plan.on_host, &end);
        Ok(end.value)
    }

    fn start_packing(&mut self) -> Result<bool, StorageError> {
        if self.packing.is_none() {
            self.packing = Some(JobRunner::new(self.timeline().device())?);
        }
        Ok(true)
    }

    fn submit_packing(
        &mut self,
        storage: &CudaStorage,
        jobs: &[PackJob],
        waits: &[Wait<CudaTimeline>],
    ) -> Result<PackSubmission, StorageError> {
        self.timeline().device().works_with(&storage.device)?;
        self.start_packing()?;
        let runner = self.packing.as_ref().expect("packing has started");
        runner.submit(&mut self.stream, storage, jobs, waits)
    }
}
