//! The timeline of work that is done by the time its submission returns.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicU64, Ordering};
use core::time::Duration;

use crate::packing::PackSubmission;
use crate::{StorageError, Timeline, Wait};

/// A counter that the host signals, for [`host`](crate::host) and [`sim`](crate::sim).
///
/// There a stream does its work and then calls [`signal`](Self::signal), both within its submission.
/// A value that is not reached has therefore not been submitted, and a wait for it times out at once.
#[derive(Clone, Debug, Default)]
pub struct HostTimeline(Arc<AtomicU64>);

impl HostTimeline {
    /// A new counter, at 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// Raises the counter to `value`, unless it is higher already. Never blocks.
    pub fn signal(&self, value: u64) {
        self.0.fetch_max(value, Ordering::Release);
    }

    /// Raises the counter by one, and returns its new value. Never blocks.
    pub fn advance(&self) -> u64 {
        self.0.fetch_add(1, Ordering::Release) + 1
    }

    /// Counts a submission of packing that has run already, and found these sizes.
    pub(crate) fn finished_packing(&self, sizes: Vec<u64>) -> PackSubmission {
        let end = Wait { timeline: self.clone(), value: self.advance() };
        PackSubmission::new(end, move || Ok(sizes.clone()))
    }

    pub(crate) fn check_passed(waits: &[Wait<Self>]) -> Result<(), StorageError> {
        if waits.iter().all(|wait| wait.timeline.value() >= wait.value) {
            Ok(())
        } else {
            Err(StorageError::Invalid("a wait on a value that was never submitted"))
        }
    }

    fn value(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }
}

impl PartialEq for HostTimeline {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for HostTimeline {}

impl Timeline for HostTimeline {
    fn reached(&self) -> Result<u64, StorageError> {
        Ok(self.value())
    }

    fn wait(&self, value: u64, _timeout: Duration) -> Result<(), StorageError> {
        if self.value() >= value { Ok(()) } else { Err(StorageError::TimedOut) }
    }
}
