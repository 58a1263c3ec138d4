//! The caller's queue behind the caller's lock. Every submission of this crate goes through here.

use std::fmt;
use std::sync::{Arc, Mutex};

use ash::vk;
use restow_storage::{StorageError, Wait};

use crate::device::{lock, require};
use crate::{VulkanDevice, VulkanTimeline};

/// The lock that a runtime keeps around a `VkQueue`. `Mutex<vk::Queue>` is one.
pub trait QueueLock: Send + Sync + 'static {
    /// Calls `use_queue` once, while nobody else can use the queue.
    fn with_queue(&self, use_queue: &mut dyn FnMut(vk::Queue));
}

impl QueueLock for Mutex<vk::Queue> {
    fn with_queue(&self, use_queue: &mut dyn FnMut(vk::Queue)) {
        use_queue(*lock(self));
    }
}

/// A device queue that restow shares with the runtime. Clones are cheap, and are the same queue.
#[derive(Clone)]
pub struct SharedQueue {
    lock: Arc<dyn QueueLock>,
    family: u32,
    device: VulkanDevice,
}

impl SharedQueue {
    /// Borrows a queue. restow holds the lock only for the length of one submission.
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

    /// Runs `use_queue` under the lock.
    ///
    /// # Errors
    /// [`StorageError::Invalid`] if the [`QueueLock`] did not call it.
    pub fn with<T>(&self, use_queue: impl FnOnce(vk::Queue) -> T) -> Result<T, StorageError> {
        let (mut pending, mut result) = (Some(use_queue), None);
        self.lock.with_queue(&mut |queue| {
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
            let rises = *value > timeline.submitted().max(timeline.seen());
            require(rises, "a signal does not raise its timeline")?;
            self.device.check(call(queue))?;
            timeline.note_submitted(*value);
            Ok(())
        })?
    }
}

impl QueueLock for SharedQueue {
    fn with_queue(&self, use_queue: &mut dyn FnMut(vk::Queue)) {
        self.lock.with_queue(use_queue);
    }
}

impl fmt::Debug for SharedQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedQueue").field("family", &self.family).finish_non_exhaustive()
    }
}
