//! Calls that concern the manager as a whole: its budget, scopes, polling and shutting down.

use restow_storage::{Storage, Timeline};

use crate::error::Result;
use crate::pool_kind::Cap;
use crate::pooling::host::{self, Terms};
use crate::pooling::{driver, headroom};
use crate::state::Loan;
use crate::sync::Thread;
use crate::{Leaks, Lifetime, Manager, PoolKind, Scope};

impl<S: Storage> Manager<S> {
    /// Changes the budget, or lifts it. If more than that is reserved, empty pages are released now
    /// and nothing grows until the rest fits; a [cleanup](Self::cleanup) gets there soonest. A manager that
    /// [spills](crate::Config::spill) gets there in its next `reserve_moving`, [`prepare`](Self::prepare),
    /// `make_resident` or `cleanup`, as far as pins and the host's cap allow, and tries again when a pin that
    /// was in the way ends. To give back all device memory for a while, use [`sleep`](Self::sleep) and
    /// [`wake`](Self::wake).
    ///
    /// # Errors
    /// The back end's, from releasing. The budget has changed all the same.
    pub fn set_budget(&self, budget: Option<u64>) -> Result<()> {
        self.blocking(None, |state, call| {
            let core = &mut state.core;
            let account = core.pages.account_mut(PoolKind::Device);
            let old = core::mem::replace(&mut account.cap, budget);
            if budget.is_some_and(|budget| account.reserved > budget) {
                state.cut.is_due |= core.spills();
                headroom::give_up(core);
                driver::catch_up(core)?;
                for kind in core.pools.kinds().filter(|kind| kind.cap() == Cap::Budget) {
                    host::trim(core, call, kind, Terms::STILL)?;
                }
            } else if old.is_some_and(|old| budget.is_none_or(|budget| budget > old)) {
                core.stop_tracking();
            }
            Ok(())
        })
    }

    /// Gives `lifetime` to this thread's requests that name none, until the scope is dropped. The
    /// newest scope wins. Without the `std` feature a scope covers every thread.
    pub fn scope(&self, lifetime: Lifetime) -> Scope {
        let mut state = self.current();
        let ticket = state.lend(&self.inbox, Loan::Scope);
        state.scopes.push((ticket.key(), Thread::current(), lifetime));
        Scope { _ticket: ticket }
    }

    /// Takes in dropped handles, asks the streams how far they have got, and releases the pages that
    /// are due. Never waits for their work.
    ///
    /// # Errors
    /// The back end's.
    pub fn poll(&self) -> Result<()> {
        self.blocking(None, |state, call| {
            driver::catch_up(&mut state.core)?;
            host::maintain(&mut state.core, call, PoolKind::Device)?;
            Ok(state.core.check_device()?)
        })
    }

    /// Blocks until all that has been submitted is finished, and then [polls](Self::poll).
    ///
    /// # Errors
    /// [`TimedOut`](crate::Error::TimedOut) or [`DeviceLost`](crate::Error::DeviceLost).
    pub fn synchronize(&self) -> Result<()> {
        let (waits, timelines) = {
            let streams = &self.lock().core.streams;
            (streams.waits(streams.all_submitted().uses(), None)?, streams.timelines())
        };
        self.wait_unlocked(&waits)?;
        let drained = timelines.iter().try_for_each(|it| it.drain(self.config.timeout));
        self.lock().core.streams.note(drained)?;
        self.poll()
    }

    /// Waits for submitted work, frees everything, and says what was still live. Dropping the
    /// manager does the same. Handles may outlive it, and are then only names.
    ///
    /// # Errors
    /// [`TimedOut`](crate::Error::TimedOut), or another failure of the wait. The memory is then leaked rather than
    /// freed under running work; to be able to retry, [`synchronize`](Self::synchronize) first.
    /// A lost device is no error here.
    pub fn shutdown(mut self) -> Result<Leaks> {
        let holders = self.holders();
        self.release_all().map(|()| Leaks { holders })
    }

    /// Walks every allocation and page. For tests.
    ///
    /// # Panics
    /// If one of the manager's invariants is broken.
    pub fn check_invariants(&self) {
        let mut state = self.current();
        state.core.check_invariants();
        state.swap.check_invariants(&state.core);
    }
}
