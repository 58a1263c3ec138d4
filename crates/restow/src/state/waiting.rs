//! What a call has to wait for once it has released the lock. See [`blocking`](crate::blocking).

use alloc::vec::Vec;

use restow_storage::{Storage, StorageError, Wait};

use super::stamps::{Stamps, StreamId};
use super::{ArenaLock, Core, Status};

/// Other threads may keep making more to wait for. So after this many tries, a call no longer waits for
/// what would only perhaps help.
const MOST_RETRIES: u32 = 256;
/// A short cut that each try takes anew can itself make more to wait for. It is given up after this many.
const RETRIES_WITH_SHORT_CUTS: u32 = 4;

impl<S: Storage> Core<S> {
    /// Ends the attempt, unless it has the lock that a bind takes and no work is ahead of the bind.
    pub(super) fn need_arena_lock(&mut self) -> Result<(), StorageError> {
        let outcome = match self.arena_lock {
            ArenaLock::Held if self.is_patient() => self.await_now(&self.work_before_binds()),
            ArenaLock::Held => Ok(()),
            ArenaLock::NotHeld | ArenaLock::Wanted => Err(StorageError::WouldBlock),
        };
        outcome.inspect_err(|_| self.arena_lock = ArenaLock::Wanted)
    }

    fn work_before_binds(&self) -> Stamps {
        let mut work = self.streams.all_submitted();
        work.retain(|end| self.storage.binds_after(&self.streams.wait_at(end).timeline));
        work
    }

    pub(super) fn is_patient(&self) -> bool {
        self.retries < MOST_RETRIES
    }

    pub(super) fn takes_short_cuts(&self) -> bool {
        self.retries < RETRIES_WITH_SHORT_CUTS
    }

    /// Ends the attempt, unless the submitted work among `stamps` is known to have passed.
    pub(crate) fn await_now(&mut self, stamps: &Stamps) -> Result<(), StorageError> {
        let is_running = |point| matches!(self.streams.status(point), Status::Submitted(_));
        if !stamps.uses().any(is_running) {
            return Ok(());
        }
        self.await_later(stamps);
        Err(StorageError::WouldBlock)
    }

    /// Makes the call wait for the submitted work among `stamps`, before it returns or tries again.
    pub(crate) fn await_later(&mut self, stamps: &Stamps) {
        for point in stamps.uses() {
            if let Status::Submitted(_) = self.streams.status(point) {
                self.awaited.add(point, true);
            }
        }
    }

    /// The same for the moves that a copy queue has submitted, if no call has waited for them.
    pub(crate) fn await_copies(&mut self, copies: StreamId) {
        if core::mem::take(&mut self.copies_unawaited) {
            self.await_later(&Stamps::written_at(self.streams.end(copies)));
        }
    }

    pub(crate) fn has_waits(&self) -> bool {
        !self.awaited.is_empty()
    }

    pub(crate) fn take_waits(&mut self) -> Vec<Wait<S::Timeline>> {
        let awaited = core::mem::take(&mut self.awaited);
        self.streams.waits(awaited.uses(), None).expect("only submitted work is awaited")
    }
}
