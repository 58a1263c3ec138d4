//! Spilling, as a runtime sees it: operations, hints, sleep, and the queues that carry the bytes.

use alloc::boxed::Box;

use restow_handle::{Handle, Ticket};
use restow_storage::{CopyQueue, Storage};

use crate::error::Result;
use crate::state::{Loan, Mover, OwnQueues, State};
use crate::{Access, Error, Manager, PoolKind};

/// Keeps an operation's operands on the device, and with them all that its thread reserves meanwhile.
/// They may still move, so resolve them once the results are reserved. Dropping it never blocks.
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
    /// # Errors
    /// [`Error::Invalid`] if the manager does not spill, has such queues already, or if a timeline
    /// serves anything else. Or the back end's.
    pub fn with_spill_queues(
        mut self,
        fetch: impl CopyQueue<S> + Send + 'static,
        copy_out: impl CopyQueue<S> + Send + 'static,
    ) -> Result<Self> {
        self.check_spills()?;
        self.spill_locks = [fetch.queue_lock(), copy_out.queue_lock()];
        {
            let state = &mut *self.lock();
            let queues =
                OwnQueues::new(&mut state.core.streams, Box::new(fetch), Box::new(copy_out))?;
            if state.spill.queues.replace(queues).is_some() {
                return Err(Error::Invalid("the manager has spill queues already"));
            }
        }
        Ok(self)
    }

    /// Brings an operation's operands to the device together, and keeps them there until the guard is
    /// dropped. Call it for every operation, in order: that is also how the manager learns what comes
    /// next. An operand that is only [overwritten](Access::Overwrite) may lose its old bytes.
    ///
    /// It may spill and move other allocations, as [`reserve_moving`](Self::reserve_moving) does. It
    /// does not wait for its copies: whatever uses the operands does.
    ///
    /// # Errors
    /// [`Error::Full`] if the operands cannot fit beside what must stay, or the host has no room for
    /// what must leave. [`Error::Capturing`] if one is parked while a capture is being recorded. An
    /// error of a handle, or the back end's. Every allocation keeps its bytes.
    pub fn make_resident(
        &self,
        operands: &[(&Handle, Access)],
        queue: &mut dyn CopyQueue<S>,
    ) -> Result<Resident> {
        let (resident, has_begun) = self.open_operation(operands)?;
        if !has_begun {
            let key = resident.ticket.key();
            let ((), waits) = self.retrying(Some(queue), |state, queue| {
                state.fetch_and_begin(key, queue.expect("it was handed one"))
            })?;
            // Only poisoning is left to wait for. If that fails the operation has begun all the same,
            // and an error would promise old bytes that an operand may no longer have.
            _ = self.wait_unlocked(&waits);
        }
        Ok(resident)
    }

    /// The same, or `None` if there is anything to fetch, now or ahead. Never moves or blocks.
    ///
    /// What an open batch uses cannot leave. So a runtime tries this first, and on `None` submits its
    /// batch before it calls [`make_resident`](Self::make_resident).
    ///
    /// # Errors
    /// [`Error::ForeignHandle`], [`Error::NoMemory`] or [`Error::DeviceLost`].
    pub fn try_make_resident(&self, operands: &[(&Handle, Access)]) -> Result<Option<Resident>> {
        let (resident, has_begun) = self.open_operation(operands)?;
        Ok(has_begun.then_some(resident))
    }

    /// Also begins it if that needs no queue, and says so.
    fn open_operation(&self, operands: &[(&Handle, Access)]) -> Result<(Resident, bool)> {
        let state = &mut *self.current();
        state.check_device()?;
        let resident = Resident { ticket: state.lend(&self.inbox, Loan::Operation) };
        let key = resident.ticket.key();
        state.spill.operations.open(key);
        for &(handle, access) in operands {
            state.spill.operations.keep(key, self.slot(handle)?, access);
        }
        let is_ready = state.is_ready(key);
        if is_ready {
            state.begin_operation(key);
        }
        Ok((resident, is_ready))
    }

    /// Says when an allocation will next be used, where its past would mislead. Copies nothing.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`] or [`Error::NoMemory`].
    pub fn hint(&self, handle: &Handle, hint: Hint) -> Result<()> {
        self.current().take_hint(self.slot(handle)?, hint);
        Ok(())
    }

    /// Sends every allocation to the host, and gives the device's memory back. Blocks until that is done.
    /// Handles stay good: they can be read, written and dropped, and an operation fetches what it needs.
    ///
    /// What is bound, guarded, kept for an operation or used by an open batch stays, as does
    /// [uniform memory](crate::Memory::Uniform).
    ///
    /// # Errors
    /// [`Error::Invalid`] if the manager does not [spill](crate::Config::spill). [`Error::Full`] if the
    /// host had room for only some, which have left. [`Error::Capturing`], or the back end's.
    pub fn sleep(&self, queue: &mut dyn CopyQueue<S>) -> Result<()> {
        let shortage = self.while_spilling(queue, |state, mover| {
            let size = state.send_all_away(mover)?;
            Ok(size.map(|size| state.shortage(PoolKind::Device, size)))
        })?;
        self.cleanup(queue)?;
        shortage.map_or(Ok(()), |shortage| Err(Error::Full(Box::new(shortage))))
    }

    /// Brings back all that [`sleep`](Self::sleep) sent away. It does not wait for its copies.
    ///
    /// # Errors
    /// [`Error::Full`] if some no longer fit. They stay on the host until an operation needs them.
    /// Otherwise as [`sleep`](Self::sleep).
    pub fn wake(&self, queue: &mut dyn CopyQueue<S>) -> Result<()> {
        self.while_spilling(queue, |state, mover| match state.bring_back(mover)? {
            Some(order) => Err(Error::Full(Box::new(state.shortage(order.kind, order.size)))),
            None => Ok(()),
        })
    }

    fn while_spilling<R>(
        &self,
        queue: &mut dyn CopyQueue<S>,
        call: impl Fn(&mut State<S>, &mut Mover<'_, '_, S>) -> Result<R>,
    ) -> Result<R> {
        self.check_spills()?;
        self.blocking(Some(queue), |state, queue| {
            state.with_queue(queue.expect("it was handed one"), |state, mover| match mover {
                Mover::None => Err(Error::Capturing),
                _ => call(state, mover),
            })
        })
    }

    fn check_spills(&self) -> Result<()> {
        let why = "the manager may not spill: give it host memory with `Config::spill`";
        self.config.spill.map(drop).ok_or(Error::Invalid(why))
    }
}
