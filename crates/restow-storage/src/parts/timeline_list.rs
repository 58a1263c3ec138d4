//! A device's list of its timelines, through which a storage waits for all submitted work.
//!
//! Each timeline keeps its device alive, so the device's list holds the timelines only weakly.

use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::time::Duration;

use crate::lock::Lock;

/// What a [`TimelineList`] needs of a timeline.
pub trait Drain: Send + Sync + 'static {
    /// Waits for all the work that was submitted with a signal of this timeline. Returns false if some
    /// of that work may still be running after `timeout`.
    fn drain(self: Arc<Self>, timeout: Duration) -> bool;
}

/// Every live timeline of one device.
#[derive(Debug, Default)]
pub struct TimelineList(Lock<Vec<Weak<dyn Drain>>>);

impl TimelineList {
    /// Adds a new timeline, and forgets the timelines that have been dropped.
    pub fn add<T: Drain>(&self, timeline: &Arc<T>) {
        let mut all = self.0.lock();
        all.retain(|timeline| timeline.strong_count() > 0);
        all.push(Arc::<T>::downgrade(timeline));
    }

    /// Drains each timeline, for up to `timeout` each. Returns false if any work may still be running.
    pub fn drain(&self, timeout: Duration) -> bool {
        let all: Vec<_> = self.0.lock().iter().filter_map(Weak::upgrade).collect();
        all.into_iter().all(|timeline| timeline.drain(timeout))
    }
}
