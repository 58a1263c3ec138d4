//! How a pool learns that a plan was given up, and that its ranges are safe to reuse.

use alloc::sync::Arc;
use core::sync::atomic::{Ordering, fence};

use crate::progress::Progress;
use crate::{Landed, Relocation};

/// The pool's view of a [`Relocation`] that it handed out. No method blocks.
#[derive(Debug)]
pub struct Watch(Arc<Progress>);

impl Relocation {
    /// A view of this plan. While two views exist, neither sees the plan as abandoned.
    pub fn watch(&self) -> Watch {
        Watch(self.progress.clone())
    }
}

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
