//! Copies, submitted by restow or recorded into the runtime's command buffer.
//!
//! Nothing here waits for the device, except a drop. Command buffers and tables are reused once a
//! poll shows that their work has passed.

mod engine;
mod engine_kind;
mod plan;
mod shader;
mod shelves;
mod submissions;
mod table;

use std::mem::ManuallyDrop;
use std::sync::Arc;

use ash::vk;
use restow_storage::packing::{PackJob, PackSubmission};
use restow_storage::parts::Touch;
use restow_storage::{CopyList, CopyQueue, CopyRecorder, QueueLock, StorageError, Wait};

use engine::Engine;
pub use engine_kind::CopyEngine;
use submissions::Submissions;

use crate::packing::Packer;
use crate::{SharedQueue, VulkanStorage, VulkanTimeline};

/// restow's [`CopyQueue`] on a queue that it shares with the runtime.
///
/// The shader engine keeps 1 MiB of host-visible memory for its tables, outside any budget, and
/// more if over 16,384 copies are in flight. If it cannot get more, it uses `vkCmdCopyBuffer`.
///
/// It packs, with either engine, if the device has addresses and the queue computes. That takes two
/// driver allocations of 32 KiB outside any budget.
///
/// It never waits for the device, but a driver whose queue is full may: NVIDIA's blocks with some
/// thousands of `vkCmdCopyBuffer` regions pending. So never submit behind a signal that the same
/// thread has yet to submit. The manager never does.
///
/// Dropping it waits for its submissions, and may wait for the rest of the queue's work. If that has
/// not ended after 10 s, it leaks what is in use.
#[derive(Debug)]
pub struct VulkanQueue {
    queue: Arc<SharedQueue>,
    kind: CopyEngine,
    held: ManuallyDrop<Held>,
}

/// What unfinished submissions use.
#[derive(Debug)]
struct Held {
    engine: Engine,
    packer: Option<Packer>,
    submissions: Submissions,
}

impl VulkanQueue {
    /// Copies on `queue` with the [best](CopyEngine::best) engine.
    ///
    /// # Errors
    /// As [`with_engine`](Self::with_engine).
    pub fn new(queue: &SharedQueue) -> Result<Self, StorageError> {
        Self::with_engine(queue, CopyEngine::best(queue))
    }

    /// Copies on `queue` with `engine`. The shader engine compiles a pipeline, which takes
    /// milliseconds.
    ///
    /// # Errors
    /// [`StorageError::Unsupported`] if the engine cannot run there, [`StorageError::Invalid`] if
    /// the queue's family is not in the [`DeviceDesc`](crate::DeviceDesc), or the driver's failure.
    pub fn with_engine(queue: &SharedQueue, engine: CopyEngine) -> Result<Self, StorageError> {
        let held = Held {
            engine: Engine::new(queue, engine)?,
            packer: None,
            submissions: Submissions::new(queue)?,
        };
        Ok(Self { queue: Arc::new(queue.clone()), kind: engine, held: ManuallyDrop::new(held) })
    }

    /// Its engine.
    pub fn engine(&self) -> CopyEngine {
        self.kind
    }

    /// A recorder of copies into `commands`, with this queue's engine. Recording may replace the
    /// command buffer's compute pipeline and push constants.
    ///
    /// # Safety
    /// While the recorder lives, `commands` is recording, outside a render pass, and is used by
    /// nothing else. It is of this queue's device and family. Its copies' pages outlive it, and no
    /// mapping covers their targets while it runs. It runs at most once, and has finished or been
    /// given up when each recording's `until` passes. Unless a [`VulkanStream`](crate::VulkanStream)
    /// submitted it, that is before this queue is dropped.
    pub unsafe fn recorder(&mut self, commands: vk::CommandBuffer) -> VulkanRecorder<'_> {
        VulkanRecorder { engine: &mut self.held.engine, commands }
    }
}

impl SharedQueue {
    /// Copies across the link are fastest on the transfer engine, and leave the compute units alone there.
    pub(crate) fn for_spilling(queues: &[Self; 2]) -> Result<[VulkanQueue; 2], StorageError> {
        let [fetch, copy_out] =
            queues.each_ref().map(|it| VulkanQueue::with_engine(it, CopyEngine::Transfer));
        Ok([fetch?, copy_out?])
    }
}

impl CopyQueue<VulkanStorage> for VulkanQueue {
    fn timeline(&self) -> &VulkanTimeline {
        &self.held.submissions.timeline
    }

    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>> {
        Some(self.queue.clone())
    }

    fn submit(
        &mut self,
        storage: &VulkanStorage,
        list: &CopyList,
        waits: &[Wait<VulkanTimeline>],
    ) -> Result<u64, StorageError> {
        let Held { engine, submissions, .. } = &mut *self.held;
        let signal = submissions.next_signal();
        let prepared = engine.prepare(storage, list, &signal)?;
        // SAFETY: the command buffer has just been begun, for this queue's family.
        submissions.submit(&self.queue, waits, &signal, |it| unsafe { prepared.record(it) })?;
        storage.note_submitted(list.copies().iter().flat_map(Touch::of_copy), &signal);
        Ok(signal.value)
    }

    fn start_packing(&mut self) -> Result<bool, StorageError> {
        // The shader that packs needs the same of the queue as the one that copies.
        if self.held.packer.is_none() && CopyEngine::Shader.is_supported(&self.queue) {
            self.held.packer = Some(Packer::new(self.queue.device())?);
        }
        Ok(self.held.packer.is_some())
    }

    fn submit_packing(
        &mut self,
        storage: &VulkanStorage,
        jobs: &[PackJob],
        waits: &[Wait<VulkanTimeline>],
    ) -> Result<PackSubmission, StorageError> {
        self.start_packing()?;
        let Held { packer: Some(packer), submissions, .. } = &mut *self.held else {
            return Err(StorageError::Unsupported("packing without addresses and a compute queue"));
        };
        let (signal, prepared) = (submissions.next_signal(), packer.prepare(storage, jobs)?);
        // SAFETY: the command buffer has just been begun, for this queue, which computes.
        submissions.submit(&self.queue, waits, &signal, |it| unsafe { prepared.record(it) })?;
        storage.note_submitted(jobs.iter().flat_map(PackJob::touches), &signal);
        Ok(prepared.submitted(signal))
    }
}

impl Drop for VulkanQueue {
    fn drop(&mut self) {
        if self.held.submissions.timeline.drain() && self.held.engine.drain() {
            self.held.submissions.waited.settle(&self.queue);
            // SAFETY: this is the field's last use.
            unsafe { ManuallyDrop::drop(&mut self.held) };
        }
    }
}

/// restow's [`CopyRecorder`] on one of the runtime's command buffers. See [`VulkanQueue::recorder`].
#[derive(Debug)]
pub struct VulkanRecorder<'a> {
    engine: &'a mut Engine,
    commands: vk::CommandBuffer,
}

impl CopyRecorder<VulkanStorage> for VulkanRecorder<'_> {
    fn record(
        &mut self,
        storage: &VulkanStorage,
        list: &CopyList,
        until: &Wait<VulkanTimeline>,
    ) -> Result<(), StorageError> {
        let prepared = self.engine.prepare(storage, list, until)?;
        // SAFETY: promised to `VulkanQueue::recorder`.
        unsafe { prepared.record(self.commands) };
        storage.note_recorded(list, until);
        Ok(())
    }
}
