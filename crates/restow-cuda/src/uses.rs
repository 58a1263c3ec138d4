//! The host memory that submitted copies still touch.
//!
//! A caller is meant to map only what no unfinished work touches. Mapping is a safe function, though,
//! so one that comes too early waits here rather than hand out a slice that changes.

use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use restow_storage::{StorageError, Timeline, Wait};

use crate::{CudaTimeline, lock};

/// Addresses that somebody reads or writes.
#[derive(Clone, Debug)]
pub(crate) struct Touch {
    pub(crate) addresses: Range<u64>,
    pub(crate) writes: bool,
}

impl Touch {
    fn excludes(&self, other: &Self) -> bool {
        let (a, b) = (&self.addresses, &other.addresses);
        (self.writes || other.writes) && a.start.max(b.start) < a.end.min(b.end)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Uses(Mutex<Vec<(Wait<CudaTimeline>, Vec<Touch>)>>);

impl Uses {
    /// Notes a submission, and forgets those that are known to have passed.
    pub(crate) fn note(&self, until: Wait<CudaTimeline>, touches: Vec<Touch>) {
        if !touches.is_empty() {
            let mut uses = lock(&self.0);
            uses.retain(|(until, _)| until.timeline.seen() < until.value);
            uses.push((until, touches));
        }
    }

    /// Waits for the copies that `touch` would race with.
    pub(crate) fn wait_for(&self, touch: &Touch, timeout: Duration) -> Result<(), StorageError> {
        lock(&self.0)
            .iter()
            .filter(|(until, _)| until.timeline.seen() < until.value)
            .filter(|(_, touches)| touches.iter().any(|other| other.excludes(touch)))
            .try_for_each(|(until, _)| until.timeline.wait(until.value, timeout))
    }
}
