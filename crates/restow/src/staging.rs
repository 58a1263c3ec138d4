//! What transfers on different threads share: the staging memory, and turns at one allocation.

use alloc::vec::Vec;
use core::ops::Deref;
use core::time::Duration;

use restow_handle::Handle;

use crate::Error;
use crate::error::Result;
use crate::records::Slot;
use crate::sync::Signal;

#[derive(Default)]
pub(crate) struct Transfers(Signal<Claims>);

#[derive(Default)]
struct Claims {
    /// How many pieces of staging were ever asked for, given up as refused, and used and freed.
    asked: u64,
    refused: u64,
    freed: u64,
    /// The allocations that a transfer has to itself, to map one or to complete a word of it.
    turns: Vec<Slot>,
}

/// The staging of one chunk. Dropping it wakes the transfers that wait for some.
pub(crate) struct Staging<'a> {
    /// Dropped before they wake.
    handle: Handle,
    _freed: Finally<'a>,
}

impl Deref for Staging<'_> {
    type Target = Handle;

    fn deref(&self) -> &Handle {
        &self.handle
    }
}

/// Ends a transfer's claim when it is dropped.
pub(crate) struct Finally<'a>(&'a Signal<Claims>, Claim);

enum Claim {
    Staging,
    Turn(Slot),
}

impl Drop for Finally<'_> {
    fn drop(&mut self) {
        self.0.change(|transfers| match self.1 {
            Claim::Staging => transfers.freed += 1,
            Claim::Turn(slot) => transfers.turns.retain(|&other| other != slot),
        });
    }
}

impl Transfers {
    /// Staging from `reserve`. A transfer that holds none waits for other threads' transfers to free
    /// theirs, and one that holds some never does, so one of them can always go on.
    pub(crate) fn staging(
        &self,
        holds_none: bool,
        timeout: Duration,
        reserve: impl Fn() -> Result<Handle>,
    ) -> Result<Staging<'_>> {
        loop {
            let freed = self.0.change(|transfers| {
                transfers.asked += 1;
                transfers.freed
            });
            let error = match reserve() {
                Ok(handle) => {
                    return Ok(Staging { handle, _freed: Finally(&self.0, Claim::Staging) });
                }
                Err(error) => error,
            };
            self.0.change(|transfers| transfers.refused += 1);
            if !(holds_none && matches!(error, Error::Full(_))) {
                return Err(error);
            }
            let mut some_was_freed = false;
            let waited = self.0.wait_until(timeout, |transfers| {
                some_was_freed = transfers.freed > freed;
                some_was_freed || transfers.asked == transfers.refused + transfers.freed
            });
            waited.ok_or(Error::TimedOut)?;
            if !some_was_freed {
                return Err(error);
            }
        }
    }

    /// Waits until no other transfer has its turn at the allocation, and keeps others waiting meanwhile.
    pub(crate) fn take_turn(&self, slot: Slot, timeout: Duration) -> Result<Finally<'_>> {
        let claimed = self.0.wait_until(timeout, |transfers| {
            let is_free = !transfers.turns.contains(&slot);
            transfers.turns.extend(is_free.then_some(slot));
            is_free
        });
        claimed.map(|()| Finally(&self.0, Claim::Turn(slot))).ok_or(Error::TimedOut)
    }
}
