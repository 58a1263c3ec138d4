//! The timelines that submissions wait on, kept alive until the driver has let go of them.
//!
//! Vulkan allows a semaphore to be destroyed once the batch that waited on it has signalled. Mesa's
//! emulated timelines (seen on lavapipe 22.3) write to it a moment later, on their own thread. So
//! each is held until a later batch on the same queue has signalled too.

use std::collections::VecDeque;

use restow_storage::Wait;

use crate::{SharedQueue, VulkanTimeline};

/// The waits of one timeline's submissions, by the value that ends each.
#[derive(Debug, Default)]
pub(crate) struct Waited(VecDeque<(u64, Vec<Wait<VulkanTimeline>>)>);

impl Waited {
    /// Holds the waits of a submission that was just made, and lets go of old ones.
    pub(crate) fn hold(&mut self, waits: &[Wait<VulkanTimeline>], signal: &Wait<VulkanTimeline>) {
        while self.0.pop_front_if(|(end, _)| signal.timeline.passed(*end + 1)).is_some() {}
        if !waits.is_empty() {
            self.0.push_back((signal.value, waits.to_vec()));
        }
    }

    /// Waits until the rest may be dropped. Their submissions have ended.
    pub(crate) fn settle(&self, queue: &SharedQueue) {
        if self.0.is_empty() {
            return;
        }
        let later = VulkanTimeline::new(queue.device()).and_then(|timeline| {
            let signal = Wait { timeline, value: 1 };
            // SAFETY: there are no commands, and the timeline is drained or leaked below.
            unsafe { queue.submit(&[], &[], &signal) }.map(|()| signal.timeline)
        });
        match later {
            Ok(timeline) if timeline.drain() => {}
            Ok(timeline) => std::mem::forget(timeline),
            // The last resort, since this wait has no timeout. On a lost device it always ends.
            // SAFETY: the queue's lock is held.
            Err(_) => drop(queue.with(|raw| unsafe { queue.device().raw().queue_wait_idle(raw) })),
        }
    }
}
