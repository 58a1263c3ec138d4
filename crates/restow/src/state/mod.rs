//! All that lies behind the manager's lock, and the work that every call does there.
//!
//! | file | job |
//! |---|---|
//! | [`admission`] | turns a request into an order for a block, and a block into a handle |
//! | [`intake`] | acts on the handles, bindings, batches and guards that were dropped |
//! | [`uses`] | checks a use of an allocation, and notes it |
//! | [`shortage`] | gathers the figures of a refusal |
//! | [`passes`] | the progress of a cleanup |

pub(crate) mod admission;
pub(crate) mod intake;
mod passes;
pub(crate) mod shortage;
pub(crate) mod uses;

use alloc::vec::Vec;

use hashbrown::HashMap;
use restow_handle::{Inbox, Notice, Ticket};
use restow_pools::Pool;
use restow_storage::{PageId, Storage};

use crate::call::{Call, Step, Stop};
use crate::error::Result;
use crate::records::{Core, Slot, StreamId};
use crate::spilling::budget::{self, Cut};
use crate::spilling::{fetching, unpacking};
use crate::swapping::{Swap, Swapper, relay_bytes};
use crate::sync::Thread;
use crate::{Config, Lifetime, PoolKind};
use passes::Cleanup;

/// What a ticket stands for, and so what its return undoes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Loan {
    Stream(StreamId),
    Batch(StreamId),
    Guard(PageId),
    Mapping(Slot),
    Recording { forbids_pages: bool },
    Captured(Slot),
    Scope,
    Operation,
}

pub(crate) struct State<S: Storage> {
    pub(crate) core: Core<S>,
    pub(crate) swap: Swap<S>,
    pub(crate) cut: Cut,
    pub(crate) cleanup: Cleanup,
    /// By the keys of their tickets.
    loans: HashMap<u64, Loan>,
    pub(crate) next_loan: u64,
    /// The open scopes, oldest first, with their tickets' keys.
    pub(crate) scopes: Vec<(u64, Thread, Lifetime)>,
    /// How many requests have gone by since the last intake.
    put_off: usize,
    /// Kept for its capacity.
    notices: Vec<Notice>,
}

impl<S: Storage> State<S> {
    pub(crate) fn new(storage: S, config: Config) -> Result<Self> {
        let mut core = Core::new(storage, config)?;
        let host_cap = core.config.spill.map(|cap| cap.saturating_sub(relay_bytes(&core)));
        core.pages.account_mut(PoolKind::Host).cap = host_cap;
        let (cut, cleanup, loans, next_loan, scopes, put_off, notices) = Default::default();
        Ok(Self {
            core,
            swap: Swap::new(),
            cut,
            cleanup,
            loans,
            next_loan,
            scopes,
            put_off,
            notices,
        })
    }

    pub(crate) fn lend(&mut self, inbox: &Inbox, loan: Loan) -> Ticket {
        let ticket = inbox.ticket(self.next_loan);
        self.loans.insert(self.next_loan, loan);
        self.next_loan += 1;
        ticket
    }

    pub(crate) fn swapper<'a, 'q>(&'a mut self, call: &'a mut Call<'q, S>) -> Swapper<'a, 'q, S> {
        Swapper { core: &mut self.core, swap: &mut self.swap, call }
    }

    /// Whether the next call with a queue has a lowered budget to meet, allocations to bring back that a
    /// failed trade left parked, or pages to merge.
    #[inline]
    pub(crate) fn has_chores(&self) -> bool {
        self.cut.is_due || !self.swap.traded.is_empty() || self.swap.merging.page_size.is_some()
    }

    /// Whether a request for `pool` must do more than take a hole, whatever its size.
    #[inline(always)]
    pub(crate) fn needs_upkeep(&self, pool: PoolKind) -> bool {
        let is_due = |kind| self.core.pools.get(kind).is_some_and(Pool::wants_maintenance);
        is_due(pool) || is_due(PoolKind::Dedicated) || self.has_chores()
    }

    pub(crate) fn do_chores(&mut self, call: &mut Call<S>) -> Step {
        let swapper = &mut Swapper { core: &mut self.core, swap: &mut self.swap, call };
        unpacking::end_if_the_host_is_tight(swapper)?;
        if !swapper.call.has_queue() {
            return Ok(());
        }
        if self.cut.is_due {
            self.cut.meet(swapper)?;
        }
        budget::merge_small_pages(swapper)?;
        let traded: Vec<_> = swapper.swap.traded.iter().copied().collect();
        match (!traded.is_empty()).then(|| fetching::bring_back(swapper, traded)) {
            None | Some(Err(Stop::Full(..))) => Ok(()),
            Some(outcome) => outcome,
        }
    }
}
