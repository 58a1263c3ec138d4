//! How far a plan's copies have got, for whoever outlives the plan.

use alloc::boxed::Box;
use core::fmt;

use restow_storage::{StorageError, Timeline, Wait};

/// Shared by a plan, in whichever state it is, and its watch.
#[derive(Default)]
pub(crate) struct Progress {
    /// Set once the copies may be running. Says whether they have stopped.
    pub(crate) stopped: spin::Once<Box<dyn Fn() -> bool + Send + Sync>>,
}

impl Progress {
    pub(crate) fn start<T: Timeline>(&self, until: Wait<T>) {
        self.stopped.call_once(|| {
            Box::new(move || match until.timeline.reached() {
                Ok(value) => value >= until.value,
                Err(error) => error == StorageError::DeviceLost,
            })
        });
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress").field("started", &self.stopped.is_completed()).finish()
    }
}
