//! Spilling, as a runtime sees it: operations, hints, and the queues that carry the bytes.

use alloc::boxed::Box;
use alloc::vec::Vec;

use restow_handle::{Handle, Ticket};
use restow_residency::Key;
use restow_storage::{CopyQueue, Storage};

use crate::error::Result;
use crate::placing::room;
use crate::reserve::try_reserve_all;
use crate::spilling::{fetching, operands};
use crate::state::Loan;
use crate::sync::Thread;
use crate::{Access, Error, Manager, Request};

/// Keeps an operation's allocations on the device. They may still move, so resolve them once the results
/// are reserved. Dropping it never blocks.
#[derive(Debug)]
#[must_use = "the operands may be spilled once this is dropped"]
pub struct Resident {
    ticket: Ticket,
}

/// What a runtime knows of an allocation's next use. It holds until that use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Hint {
    /// Within a few operations. It is the last to leave, and the first to be
    /// [fetched ahead](Manager::with_spill_queues).
    Soon,
    /// Not for a long time. It is the first to leave.
    Cold,
}

impl<S: Storage> Manager<S> {
    /// Gives [spilling](crate::Config::spill) two queues of its own, one for each way across the link.
    /// It then fetches and copies out ahead of need, while the runtime's work runs. Without them, each
    /// copy is made when it is needed, on the queue that the call was handed.
    ///
    /// A manager takes the [back end's](Storage::spill_queues) by itself, and these replace them.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the manager does not spill, or if a timeline serves anything else.
    /// Or the back end's.
    pub fn with_spill_queues(
        mut self,
        fetch: impl CopyQueue<S> + Send + 'static,
        copy_out: impl CopyQueue<S> + Send + 'static,
    ) -> Result<Self> {
        if self.config.spill.is_none() {
            let why = "the manager may not spill: give it host memory with `Config::spill`";
            return Err(Error::Invalid(why));
        }
        self.set_spill_queues([Box::new(fetch), Box::new(copy_out)]).map(|()| self)
    }

    /// Prepares one operation: reserves its `results`, and brings its `operands` to the device. The guard
    /// keeps exactly those there until it is dropped. Call it for every operation, in order, since that is
    /// also how the manager learns what comes next. [`Lanes::prepare`](crate::Lanes::prepare) also
    /// submits and resolves for you.
    ///
    /// Most calls take the lock once, and never move, grow or block. One that has anything to fetch, or a
    /// result that fits no hole, first calls `submit` without the lock. Submit your open batches there,
    /// since nothing that they use can move or leave. It may then spill and move other allocations, as
    /// [`reserve_moving`](Self::reserve_moving) does. The work that uses the operands waits for their fetches.
    ///
    /// An operand that is only [overwritten](Access::Overwrite) may come back without a fetch. It keeps its
    /// own bytes on the host until the overwrite is submitted, so an operation can always be given up.
    /// Until then, resolve it with [`Access::Overwrite`] too: any other resolve, a mapping, or a
    /// [recorded write](Self::record_write) of only a part gives [`Error::Parked`].
    ///
    /// # Errors
    /// [`Error::Full`] if these cannot fit beside what must stay, or the host has no room for what must
    /// leave. [`Error::Capturing`] if an operand is parked while a capture is being recorded. An error of a
    /// handle or a request, of `submit`, or the back end's. Every allocation keeps its bytes, and the results
    /// are dropped. A result that [names a handle](Request::handle) of yours may keep its memory, so ask
    /// [`Handle::has_memory`] before you try again.
    pub fn prepare(
        &self,
        operands: &[(&Handle, Access)],
        results: &[Request<'_>],
        queue: &mut dyn CopyQueue<S>,
        submit: impl FnOnce() -> Result<()>,
    ) -> Result<(Resident, Vec<Handle>)> {
        let (resident, reserved) = self.open_operation(operands, results, None)?;
        if let Some(reserved) = reserved {
            return Ok((resident, reserved));
        }
        submit()?;
        let reserve = |request| self.reserve_moving(resident.result(request), queue);
        let reserved = results.iter().map(reserve).collect::<Result<_>>()?;
        self.fetch_and_begin(&resident, queue).map(|()| (resident, reserved))
    }

    /// As [`prepare`](Self::prepare), for a runtime that reserves an operation's results afterwards. So
    /// this guard also keeps every allocation that its thread reserves, until it is dropped.
    ///
    /// # Errors
    /// As [`prepare`](Self::prepare).
    pub fn make_resident(
        &self,
        operands: &[(&Handle, Access)],
        queue: &mut dyn CopyQueue<S>,
    ) -> Result<Resident> {
        let (resident, begun) = self.open_operation(operands, &[], Some(Thread::current()))?;
        if begun.is_none() {
            self.fetch_and_begin(&resident, queue)?;
        }
        Ok(resident)
    }

    /// The same, or `None` if there is anything to fetch, now or ahead. It never moves, grows or blocks. On
    /// `None`, submit your open batch before you call [`make_resident`](Self::make_resident).
    ///
    /// # Errors
    /// [`Error::ForeignHandle`], [`Error::NoMemory`] or [`Error::DeviceLost`].
    pub fn try_make_resident(&self, operands: &[(&Handle, Access)]) -> Result<Option<Resident>> {
        let (resident, begun) = self.open_operation(operands, &[], Some(Thread::current()))?;
        Ok(begun.map(|_| resident))
    }

    /// Whether [`prepare`](Self::prepare) has any work for operands that are all on the device. It has none
    /// while nothing has lately had to leave and no [hook](Self::set_event_hook) listens. A runtime with one
    /// thread can then resolve its operands at once, and prepare only after [`Error::Parked`].
    pub fn follows_operations(&self) -> bool {
        let state = self.lock();
        state.core.policy.is_some() || state.core.events.0.is_some() || state.has_chores()
    }

    /// Says when an allocation will next be used, where its past would mislead. Copies nothing.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`] or [`Error::NoMemory`].
    pub fn hint(&self, handle: &Handle, hint: Hint) -> Result<()> {
        let (key, core) = (Key(self.slot(handle)?.0), &mut self.current().core);
        if core.spills() {
            core.has_hints = true;
            room::ask(core, |policy, _| match hint {
                Hint::Soon => policy.expect_soon(key),
                Hint::Cold => policy.expect_never(key),
            });
        }
        Ok(())
    }

    /// Starts to keep `operands`, and all that `thread` reserves. If nothing needs a queue, also reserves
    /// and returns the results, and begins the operation.
    fn open_operation(
        &self,
        operands: &[(&Handle, Access)],
        results: &[Request<'_>],
        thread: Option<Thread>,
    ) -> Result<(Resident, Option<Vec<Handle>>)> {
        let state = &mut *self.current();
        state.core.check_device()?;
        let resident = Resident { ticket: state.lend(&self.inbox, Loan::Operation) };
        let (key, core) = (resident.ticket.key(), &mut state.core);
        core.operations.open(key, thread, operands.len() + results.len());
        for &(handle, access) in operands {
            core.operations.keep(key, &mut core.table, self.slot(handle)?, access);
        }
        if state.has_chores() || !operands::is_ready(&state.core, &state.swap, key) {
            return Ok((resident, None));
        }
        let results: Vec<_> = results.iter().map(|request| resident.result(request)).collect();
        let reserved = try_reserve_all(state, &self.inbox, &results)?;
        Ok((resident, reserved.inspect(|_| operands::begin(&mut state.core, key))))
    }

    fn fetch_and_begin(&self, resident: &Resident, queue: &mut dyn CopyQueue<S>) -> Result<()> {
        self.blocking(Some(queue), |state, call| {
            state.do_chores(call)?;
            operands::fetch(&mut state.swapper(call), resident.ticket.key())?;
            operands::begin(&mut state.core, resident.ticket.key());
            fetching::fetch_ahead(&mut state.swapper(call));
            Ok(())
        })
    }
}

impl Resident {
    /// The request for a result that this operation keeps.
    fn result<'a>(&self, request: &Request<'a>) -> Request<'a> {
        Request { operation: Some(self.ticket.key()), ..*request }
    }
}
