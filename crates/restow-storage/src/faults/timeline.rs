//! The wrapper of a timeline.

use core::borrow::Borrow;
use core::time::Duration;

use super::{Call, Faults};
use crate::{StorageError, Timeline, Wait};

impl Faults {
    /// Wraps a timeline, such as a stream's.
    pub fn timeline<T: Timeline>(&self, timeline: T) -> FaultyTimeline<T> {
        FaultyTimeline { inner: timeline, faults: self.clone() }
    }
}

/// A timeline whose polls and waits may fail on cue. [`Borrow`] gives the one within.
#[derive(Clone, Debug)]
pub struct FaultyTimeline<T> {
    pub(super) inner: T,
    pub(super) faults: Faults,
}

impl<T: Clone> FaultyTimeline<T> {
    /// The same point on the timeline within, for a test's own submissions.
    pub fn inner_wait(wait: &Wait<Self>) -> Wait<T> {
        Wait { timeline: wait.timeline.inner.clone(), value: wait.value }
    }
}

impl<T> Borrow<T> for FaultyTimeline<T> {
    fn borrow(&self) -> &T {
        &self.inner
    }
}

impl<T: PartialEq> PartialEq for FaultyTimeline<T> {
    fn eq(&self, other: &Self) -> bool {
        self.inner == other.inner
    }
}

impl<T: Timeline> Timeline for FaultyTimeline<T> {
    fn reached(&self) -> Result<u64, StorageError> {
        self.faults.pass(Call::Poll)?;
        if self.faults.was_reset() { Ok(u64::MAX) } else { self.inner.reached() }
    }

    fn wait(&self, value: u64, timeout: Duration) -> Result<(), StorageError> {
        self.faults.pass(Call::Wait)?;
        if self.faults.was_reset() { Ok(()) } else { self.inner.wait(value, timeout) }
    }

    fn drain(&self, timeout: Duration) -> Result<(), StorageError> {
        self.inner.drain(timeout)
    }
}
