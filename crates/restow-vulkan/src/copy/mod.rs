//! Copies, submitted by restow or recorded into the runtime's command buffer.
//!
//! Nothing here waits for the device, except a drop. Command buffers and tables are reused once a
//! poll shows that their work has passed.

mod engine;
mod engine_kind;
mod plan;
mod shader;
mod shelves;
mod table;

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use ash::vk;
use restow_storage::{CopyList, CopyQueue, CopyRecorder, QueueLock, StorageError, Wait};

use engine::Engine;
pub use engine_kind::CopyEngine;

use crate::commands::CommandPool;
use crate::waited::Waited;
use crate::{SharedQueue, VulkanStorage, VulkanTimeline};

/// The command buffers that a new queue has ready. A pass of a cleanup submits several lists, and
/// on an H100 a command buffer's first use takes 15 µs, as long as all the rest of a submission.
const READY: usize = 8;

/// restow's [`CopyQueue`] on a queue that it shares with the runtime.
///
/// The shader engine keeps 1 MiB of host-visible memory for its tables, outside any budget, and
/// more if over 16,384 copies are in flight. If it cannot get more, it uses `vkCmdCopyBuffer`.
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
    pool: CommandPool,
    /// Each command buffer that was submitted, by the value that ends it.
    in_flight: VecDeque<(u64, vk::CommandBuffer)>,
    waited: Waited,
    timeline: VulkanTimeline,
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
        let mut held = Held {
            timeline: VulkanTimeline::new(queue.device())?,
            engine: Engine::new(queue, engine)?,
            pool: CommandPool::new(queue)?,
            in_flight: VecDeque::new(),
            waited: Waited::default(),
        };
        held.pool.warm(READY)?;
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

impl CopyQueue<VulkanStorage> for VulkanQueue {
    fn timeline(&self) -> &VulkanTimeline {
        &self.held.timeline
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
        let Held { engine, pool, in_flight, waited, timeline } = &mut *self.held;
        while let Some((_, done)) = in_flight.pop_front_if(|(end, _)| timeline.passed(*end)) {
            // SAFETY: it is of this pool, and its submission has ended.
            unsafe { pool.recycle(done) };
        }
        let signal = Wait { timeline: timeline.clone(), value: timeline.submitted() + 1 };
        let prepared = engine.prepare(storage, list, &signal)?;
        let commands = pool.record(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT, |commands| {
            // SAFETY: the pool has just begun it, for this queue's family.
            unsafe { prepared.record(commands) }
        })?;
        // SAFETY: the command buffer and the timelines are held below until the signal passes.
        if let Err(error) = unsafe { self.queue.submit(&[commands], waits, &signal) } {
            // After a loss, the submission may have begun. Nothing is submitted again then.
            if error != StorageError::DeviceLost {
                // SAFETY: it is of this pool, and was not submitted.
                unsafe { pool.recycle(commands) };
            }
            return Err(error);
        }
        let end = signal.value;
        in_flight.push_back((end, commands));
        waited.hold(waits, &signal);
        storage.note_submitted(list, &signal);
        Ok(end)
    }
}

impl Drop for VulkanQueue {
    fn drop(&mut self) {
        if self.held.timeline.drain() && self.held.engine.drain() {
            self.held.waited.settle(&self.queue);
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
