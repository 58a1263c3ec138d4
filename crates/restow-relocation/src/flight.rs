//! A plan once its copies are with the device, and once they have landed.

use alloc::vec;
use alloc::vec::Vec;
use core::time::Duration;

use restow_storage::{StorageError, Timeline, Wait};

use crate::{Move, Relocation};

/// A plan whose copies may be running. If it is dropped, its sources and targets stay reserved
/// until the copies have stopped.
#[derive(Debug)]
#[must_use = "nothing moves until it is committed"]
pub struct InFlight<T> {
    landed: Landed,
    until: Wait<T>,
}

impl<T: Timeline> InFlight<T> {
    pub(crate) fn new(plan: Relocation, until: Wait<T>) -> Self {
        plan.progress.start(until.clone());
        Self { landed: Landed::new(plan), until }
    }

    /// The point at which the copies are done.
    pub fn until(&self) -> &Wait<T> {
        &self.until
    }

    /// Every move of the plan, cancelled or not.
    pub fn moves(&self) -> &[Move] {
        self.landed.plan.moves()
    }

    /// Cancels the moves that `stale` picks: their allocations stay where they are. Returns false,
    /// and cancels none, for a slide.
    pub fn cancel(&mut self, mut stale: impl FnMut(&Move) -> bool) -> bool {
        let Landed { plan, cancelled } = &mut self.landed;
        if !plan.is_slide() {
            plan.moves()
                .iter()
                .zip(cancelled)
                .for_each(|(step, cancelled)| *cancelled |= stale(step));
        }
        !plan.is_slide()
    }

    /// Blocks until the copies are done.
    ///
    /// # Errors
    /// The timeline's. The plan is then dropped.
    pub fn wait(self, timeout: Duration) -> Result<Landed, StorageError> {
        self.until.timeline.wait(self.until.value, timeout)?;
        // After a reset, some drivers let every wait succeed, with the timeline at its largest value.
        if self.until.timeline.reached()? == u64::MAX {
            return Err(StorageError::DeviceLost);
        }
        Ok(self.landed)
    }

    /// Lands the plan without waiting. The caller takes on the ordering: no use of any source,
    /// target or scratch range, and no release of their pages, may come before [`until`](Self::until).
    pub fn ordered(self) -> Landed {
        self.landed
    }
}

/// Proof that whoever next uses a target finds its allocation's bytes there. Pools commit only this.
#[derive(Debug)]
#[must_use = "nothing moves until it is committed"]
pub struct Landed {
    pub(crate) plan: Relocation,
    cancelled: Vec<bool>,
}

impl Landed {
    pub(crate) fn new(plan: Relocation) -> Self {
        Self { cancelled: vec![false; plan.moves.len()], plan }
    }

    /// The moves that take effect.
    pub fn moves(&self) -> impl Iterator<Item = &Move> {
        self.outcomes().filter_map(|(step, landed)| landed.then_some(step))
    }

    /// Every move of the plan in order, and whether it takes effect.
    pub fn outcomes(&self) -> impl Iterator<Item = (&Move, bool)> {
        self.plan.moves.iter().zip(self.cancelled.iter().map(|cancelled| !cancelled))
    }
}
