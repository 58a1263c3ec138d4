//! How a pool learns that a plan was given up, and that its ranges are safe to reuse.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::fmt;
use core::sync::atomic::{Ordering, fence};

use restow_storage::{StorageError, Timeline, Wait};

use crate::Landed;

/// Shared by a plan, in whichever state it is, and its one watch.
#[derive(Default)]
pub(crate) struct Progress {
    /// Set once the copies may be running. Says whether they have stopped.
    stopped: spin::Once<Box<dyn Fn() -> bool + Send + Sync>>,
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

/// The pool's view of a [`Relocation`](crate::Relocation) that it handed out. No method blocks.
#[derive(Debug)]
pub struct Watch(pub(crate) Arc<Progress>);

impl Watch {
    /// Whether `landed` came from this plan.
    pub fn matches(&self, landed: &Landed) -> bool {
        Arc::ptr_eq(&self.0, &landed.plan.progress)
    }

    /// Whether its copies were handed to the device. A slide has then destroyed its sources, and
    /// must be committed even if the wait for it failed.
    pub fn was_started(&self) -> bool {
        self.0.stopped.is_completed()
    }

    /// Whether the plan was dropped and no copy of it can still be running. Polls its timeline.
    pub fn is_abandoned(&self) -> bool {
        let dropped = Arc::strong_count(&self.0) == 1;
        // Pairs with the release in the plan's drop, so that a start before it is seen.
        fence(Ordering::Acquire);
        dropped && self.0.stopped.get().is_none_or(|stopped| stopped())
    }
}
