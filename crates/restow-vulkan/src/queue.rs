//! The caller's queue behind the caller's lock. Every submission of this crate goes through here.

use std::fmt;
use std::sync::Arc;

use ash::vk;
use restow_storage::{StorageError, Wait};

use crate::{QueueLock, VulkanDevice, VulkanTimeline, queue_lock, require};

/// A device queue that restow shares with the runtime. Clones are cheap, and are the same queue.
///
/// A manager takes the queue's lock before its own, in every call that may submit or bind. So a thread
/// may call the manager while it holds that lock:
///
/// - Within [`with`](Self::with), which is re-entrant, it may make any call.
/// - If it took the lock directly, it may make only calls that cannot reach this queue, such as
///   `resolve`. Any other would wait for the lock that its own thread holds.
///
/// A manager takes a copy queue's lock before the sparse queue's, and so must a thread that holds
/// both. A debug build panics once the locks of two queues have been taken in both orders.
#[derive(Clone)]
pub struct SharedQueue {
    lock: Arc<dyn QueueLock>,
    family: u32,
    device: VulkanDevice,
}

impl SharedQueue {
    /// Borrows a queue.
    ///
    /// # Safety
    /// `lock` gives a queue of `device` in `family`, always the same, and every other user of that
    /// queue takes the same lock.
    pub unsafe fn new(device: &VulkanDevice, family: u32, lock: Arc<dyn QueueLock>) -> Self {
        Self { lock, family, device: device.clone() }
    }

    /// The queue's device.
    pub fn device(&self) -> &VulkanDevice {
        &self.device
    }

    /// The queue's family.
    pub fn family(&self) -> u32 {
        self.family
    }

    /// Runs `use_queue` under the lock. Calls may nest on one thread.
    ///
    /// # Errors
    /// [`StorageError::Invalid`] if the [`QueueLock`] did not call it.
    pub fn with<T>(&self, use_queue: impl FnOnce(vk::Queue) -> T) -> Result<T, StorageError> {
        let (mut pending, mut result) = (Some(use_queue), None);
        self.with_queue(&mut |queue| {
            if let Some(use_queue) = pending.take() {
                result = Some(use_queue(queue));
            }
        });
        result.ok_or(StorageError::Invalid("the queue lock did not give its queue"))
    }

    pub(crate) fn flags(&self) -> vk::QueueFlags {
        let flags = self.device.facts().family_flags.get(self.family as usize);
        flags.copied().unwrap_or_default()
    }

    /// Submits `commands` as one batch. After an error, nothing was submitted.
    ///
    /// # Safety
    /// The command buffers can be submitted to this queue. They and the timelines stay alive until
    /// `signal` has passed.
    pub(crate) unsafe fn submit(
        &self,
        commands: &[vk::CommandBuffer],
        waits: &[Wait<VulkanTimeline>],
        signal: &Wait<VulkanTimeline>,
    ) -> Result<(), StorageError> {
        self.device.alive()?;
        for point in waits.iter().chain([signal]) {
            self.device.same_as(point.timeline.device())?;
            point.timeline.check_range(point.value)?;
        }
        let own = |wait: &Wait<_>| wait.timeline == signal.timeline && wait.value >= signal.value;
        require(!waits.iter().any(own), "a submission waits for its own signal")?;

        let semaphores: Vec<_> = waits.iter().map(|wait| wait.timeline.raw()).collect();
        let values: Vec<_> = waits.iter().map(|wait| wait.value).collect();
        let stages = vec![vk::PipelineStageFlags::ALL_COMMANDS; waits.len()];
        let (signalled, signal_values) = ([signal.timeline.raw()], [signal.value]);
        let mut timelines = vk::TimelineSemaphoreSubmitInfo::default()
            .wait_semaphore_values(&values)
            .signal_semaphore_values(&signal_values);
        let batch = vk::SubmitInfo::default()
            .wait_semaphores(&semaphores)
            .wait_dst_stage_mask(&stages)
            .command_buffers(commands)
            .signal_semaphores(&signalled)
            .push_next(&mut timelines);
        self.signalling(signal, |queue| {
            // SAFETY: the lock is held, the signal rises, and the caller vouches for the rest.
            unsafe { self.device.raw().queue_submit(queue, &[batch], vk::Fence::null()) }
        })
    }

    /// Makes a call that signals `signal`. Its value is checked and noted under the lock, so that
    /// signals reach the queue in rising order.
    pub(crate) fn signalling(
        &self,
        Wait { timeline, value }: &Wait<VulkanTimeline>,
        call: impl FnOnce(vk::Queue) -> Result<(), vk::Result>,
    ) -> Result<(), StorageError> {
        self.device.alive()?;
        self.with(|queue| {
            timeline.check_signal(*value)?;
            self.device.check(call(queue))?;
            timeline.note_submitted(*value, queue);
            Ok(())
        })?
    }
}

impl QueueLock for SharedQueue {
    fn with_queue(&self, use_queue: &mut dyn FnMut(vk::Queue)) {
        let (device, order) = (self.device.raw().handle(), &self.device.0.lock_order);
        queue_lock::with_queue(device, order, &self.lock, use_queue);
    }
}

impl restow_storage::QueueLock for SharedQueue {
    fn hold(&self, work: &mut dyn FnMut()) {
        // If the lock gives no queue, it is the submission within `work` that reports it.
        if self.with(|_| work()).is_err() {
            work();
        }
    }
}

impl fmt::Debug for SharedQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedQueue").field("family", &self.family).finish_non_exhaustive()
    }
}
