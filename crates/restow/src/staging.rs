//! What transfers on different threads share: the staging memory, and turns at one allocation.

use alloc::vec::Vec;
use core::time::Duration;

use restow_handle::Handle;

use crate::Error;
use crate::error::Result;
use crate::records::Slot;
use crate::sync::{Mutex, keep_trying};

#[derive(Default)]
pub(crate) struct Transfers(Mutex<Claims>);

#[derive(Default)]
struct Claims {
    /// How many pieces of staging are held or being asked for, and how many were ever freed.
    open: u64,
    freed: u64,
    /// The chunks of staging that are promised to transfers which do not hold their queue's lock.
    promised: u64,
    /// The allocations that a transfer has to itself, to map one or to complete a word of it.
    turns: Vec<Slot>,
}

/// The staging of one chunk. Its handle is dropped before the claim ends.
pub(crate) struct Staging<'a> {
    pub(crate) handle: Handle,
    _claim: Claim<'a>,
}

/// A transfer's turn at an allocation, or else its piece of staging. It ends when this is dropped.
pub(crate) struct Claim<'a>(&'a Transfers, Option<Slot>);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut claims = self.0.0.lock();
        match self.1 {
            Some(slot) => claims.turns.retain(|&other| other != slot),
            None => (claims.open, claims.freed) = (claims.open - 1, claims.freed + 1),
        }
    }
}

impl Transfers {
    /// Runs `work`, and tells it whether it was promised its `chunks`, of the `most` that may be promised.
    pub(crate) fn promising<R>(&self, chunks: u64, most: u64, work: impl FnOnce(bool) -> R) -> R {
        let mut claims = self.0.lock();
        let promised = if chunks <= most - claims.promised { chunks } else { 0 };
        claims.promised += promised;
        drop(claims);
        let result = work(promised == chunks);
        self.0.lock().promised -= promised;
        result
    }

    /// Staging from `reserve`. A transfer that holds none waits for other threads' transfers to free
    /// theirs, and one that holds some never does, so one of them can always go on.
    pub(crate) fn staging(
        &self,
        holds_none: bool,
        timeout: Duration,
        reserve: impl Fn() -> Result<Handle>,
    ) -> Result<Staging<'_>> {
        loop {
            let freed = self.0.lock().freed;
            self.0.lock().open += 1;
            let error = match reserve() {
                Ok(handle) => return Ok(Staging { handle, _claim: Claim(self, None) }),
                Err(error) => error,
            };
            self.0.lock().open -= 1;
            let was_freed = || {
                let claims = self.0.lock();
                (claims.freed > freed || claims.open == 0).then_some(claims.freed > freed)
            };
            let may_wait = holds_none && matches!(error, Error::Full(_));
            if !(may_wait && keep_trying(timeout, was_freed).ok_or(Error::TimedOut)?) {
                return Err(error);
            }
        }
    }

    /// Waits until no other transfer has its turn at the allocation, and keeps others waiting meanwhile.
    pub(crate) fn take_turn(&self, slot: Slot, timeout: Duration) -> Result<Claim<'_>> {
        let free = || Some(self.0.lock()).filter(|claims| !claims.turns.contains(&slot));
        keep_trying(timeout, free).ok_or(Error::TimedOut)?.turns.push(slot);
        Ok(Claim(self, Some(slot)))
    }
}
