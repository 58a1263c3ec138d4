//! A device's list of its timelines, through which a storage waits for all submitted work.
//!
//! A timeline holds its device, so the list holds it only weakly, and knows it only as a [`Drain`].

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::lock;

/// What the list needs of a timeline.
pub(crate) trait Drain: Send + Sync + 'static {
    /// Waits for all that was submitted. False if some of it may still be running.
    fn drain(self: Arc<Self>, timeout: Duration) -> bool;
}

/// Every timeline of one device.
#[derive(Debug, Default)]
pub(crate) struct Timelines(Mutex<Vec<Weak<dyn Drain>>>);

impl Timelines {
    /// Adds a new timeline, and forgets those that are gone.
    pub(crate) fn add<T: Drain>(&self, timeline: &Arc<T>) {
        let mut all = lock(&self.0);
        all.retain(|timeline| timeline.strong_count() > 0);
        all.push(Arc::<T>::downgrade(timeline));
    }

    /// [`Drain::drain`] on each.
    pub(crate) fn drain(&self, timeout: Duration) -> bool {
        let all: Vec<_> = lock(&self.0).iter().filter_map(Weak::upgrade).collect();
        all.into_iter().all(|timeline| timeline.drain(timeout))
    }
}
