//! A runtime's own command buffers as a stream: in order, and on a timeline.

use ash::vk;
use restow_storage::{StorageError, Wait};

use crate::commands::{CommandPool, Scope, barrier};
use crate::waited::Waited;
use crate::{SharedQueue, VulkanTimeline, require};

/// Submits the runtime's command buffers so that each submission runs after all earlier work on
/// the queue, which Vulkan does not promise by itself, and its writes reach the host's mappings.
///
/// Dropping it waits for its submissions, and may wait for the rest of the queue's work. If that has
/// not ended after 10 s, it leaks what is in use.
#[derive(Debug)]
pub struct VulkanStream {
    queue: SharedQueue,
    timeline: VulkanTimeline,
    /// One full barrier, submitted before and after the runtime's commands.
    barrier: vk::CommandBuffer,
    waited: Waited,
    pool: Option<CommandPool>,
}

impl VulkanStream {
    /// A stream on `queue`, with a timeline of its own. Several may share a queue.
    ///
    /// # Errors
    /// [`StorageError::Invalid`] if the queue's family is not in the
    /// [`DeviceDesc`](crate::DeviceDesc), or the driver's failure.
    pub fn new(queue: &SharedQueue) -> Result<Self, StorageError> {
        let timeline = VulkanTimeline::new(queue.device())?;
        let mut pool = CommandPool::new(queue)?;
        let barrier = pool.record(vk::CommandBufferUsageFlags::SIMULTANEOUS_USE, |commands| {
            let after = Scope::DEVICE.and(Scope::HOST);
            // SAFETY: it is recording, and every queue has these stages.
            unsafe { barrier(queue.device().raw(), commands, Scope::DEVICE, after) }
        })?;
        let (queue, waited) = (queue.clone(), Waited::default());
        Ok(Self { queue, timeline, barrier, waited, pool: Some(pool) })
    }

    /// The timeline that its submissions signal.
    pub fn timeline(&self) -> &VulkanTimeline {
        &self.timeline
    }

    /// The point after that of the last submission, for a caller that keeps no count of its own.
    pub fn next_signal(&self) -> Wait<VulkanTimeline> {
        Wait { timeline: self.timeline.clone(), value: self.timeline.submitted().saturating_add(1) }
    }

    /// Submits `commands` to run once every one of `waits` has passed, and then to signal `signal`.
    /// Takes the queue's lock, and does not wait for the device.
    ///
    /// # Safety
    /// `commands` are valid to submit to this queue, and they and all that they use stay valid
    /// until `signal` has passed. They write no byte that is mapped meanwhile.
    ///
    /// # Errors
    /// Nothing was submitted. [`StorageError::Invalid`] if `signal` is not a later point on this
    /// stream's timeline or a wait is of another device, or the driver's failure.
    pub unsafe fn submit(
        &mut self,
        commands: &[vk::CommandBuffer],
        waits: &[Wait<VulkanTimeline>],
        signal: &Wait<VulkanTimeline>,
    ) -> Result<(), StorageError> {
        require(signal.timeline == self.timeline, "the signal is for another stream")?;
        let all = [&[self.barrier], commands, &[self.barrier]].concat();
        // SAFETY: the barrier may be pending many times over, and the timelines are held below.
        unsafe { self.queue.submit(&all, waits, signal) }?;
        self.waited.hold(waits, signal);
        Ok(())
    }
}

impl Drop for VulkanStream {
    fn drop(&mut self) {
        if self.timeline.drain() {
            self.waited.settle(&self.queue);
        } else {
            let waited = std::mem::take(&mut self.waited);
            std::mem::forget((self.pool.take(), waited, self.timeline.clone()));
        }
    }
}
