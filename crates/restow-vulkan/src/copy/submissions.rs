//! A copy queue's command buffers, from their recording until its timeline shows that they have run.

use std::collections::VecDeque;

use ash::vk;
use restow_storage::{StorageError, Wait};

use crate::commands::CommandPool;
use crate::waited::Waited;
use crate::{SharedQueue, VulkanTimeline};

/// The command buffers that a new queue has ready. A pass of a cleanup submits several lists, and
/// on an H100 a command buffer's first use takes 15 µs, as long as all the rest of a submission.
const READY: usize = 8;

/// Its owner drops it only once the timeline has drained.
#[derive(Debug)]
pub(super) struct Submissions {
    pool: CommandPool,
    /// Each command buffer that was submitted, by the value that ends it.
    in_flight: VecDeque<(u64, vk::CommandBuffer)>,
    pub(super) waited: Waited,
    pub(super) timeline: VulkanTimeline,
}

impl Submissions {
    pub(super) fn new(queue: &SharedQueue) -> Result<Self, StorageError> {
        let (timeline, mut pool) = (VulkanTimeline::new(queue.device())?, CommandPool::new(queue)?);
        pool.warm(READY)?;
        Ok(Self { pool, in_flight: VecDeque::new(), waited: Waited::default(), timeline })
    }

    pub(super) fn next_signal(&self) -> Wait<VulkanTimeline> {
        Wait { timeline: self.timeline.clone(), value: self.timeline.submitted() + 1 }
    }

    /// Begins a command buffer, lets `record` fill it, and submits it to the queue that this was made for.
    pub(super) fn submit(
        &mut self,
        queue: &SharedQueue,
        waits: &[Wait<VulkanTimeline>],
        signal: &Wait<VulkanTimeline>,
        record: impl FnOnce(vk::CommandBuffer),
    ) -> Result<(), StorageError> {
        let Self { pool, in_flight, waited, timeline } = self;
        while let Some((_, done)) = in_flight.pop_front_if(|(end, _)| timeline.passed(*end)) {
            // SAFETY: it is of this pool, and its submission has ended.
            unsafe { pool.recycle(done) };
        }
        let commands = pool.record(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT, record)?;
        // SAFETY: the command buffer and the timelines are held below until the signal passes.
        if let Err(error) = unsafe { queue.submit(&[commands], waits, signal) } {
            // After a loss, the submission may have begun. Nothing is submitted again then.
            if error != StorageError::DeviceLost {
                // SAFETY: it is of this pool, and was not submitted.
                unsafe { pool.recycle(commands) };
            }
            return Err(error);
        }
        in_flight.push_back((signal.value, commands));
        waited.hold(waits, signal);
        Ok(())
    }
}
