//! Making streams, and the batches through which work on them is ordered.

use alloc::vec::Vec;

use restow_handle::{Handle, Inbox, Ticket};
use restow_storage::{Storage, StorageError, Wait};

use crate::error::Result;
use crate::marks::WHOLE;
use crate::state::{Loan, Point, Role, Slot, State, Status};
use crate::{Access, Error, Manager, Resolved, Stream};

/// Work that is being recorded for a stream. It owns that stream's next timeline value.
///
/// Whatever is resolved through it stays in place until it is [submitted](Manager::submit) or
/// dropped. Dropping it says that its work will never run; its value is then skipped.
#[derive(Debug)]
#[must_use = "a batch that is dropped is given up"]
pub struct Batch {
    ticket: Ticket,
    end: Point,
    value: u64,
    stream: Stream,
}

impl Batch {
    /// The timeline value that its submission signals.
    pub fn value(&self) -> u64 {
        self.value
    }

    /// Its stream.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    #[inline]
    pub(crate) fn end(&self, inbox: &Inbox) -> Result<Point> {
        if inbox.owns(&self.ticket) { Ok(self.end) } else { Err(Error::ForeignStream) }
    }
}

impl<S: Storage> Manager<S> {
    /// A stream on `timeline`, which has no signal pending, and which from now on only this stream's
    /// batches signal. All streams share the pools and the budget.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the timeline serves another stream or a copy queue, or the back end's.
    pub fn stream(&self, timeline: S::Timeline) -> Result<Stream> {
        let mut state = self.current();
        let role = Role::Stream(state.next_loan());
        let row = state.core.streams.enrol(&timeline, role)?;
        Ok(Stream::new(state.lend(&self.inbox, Loan::Stream(row)), row))
    }

    /// Opens a batch. A stream has one at a time. Never blocks.
    ///
    /// # Errors
    /// [`Error::BatchOpen`], [`Error::ForeignStream`] or [`Error::DeviceLost`].
    pub fn begin(&self, stream: &Stream) -> Result<Batch> {
        let row = stream.row(&self.inbox)?;
        let mut state = self.current();
        state.check_device()?;
        if state.core.streams.clock(row).batch.is_some() {
            return Err(Error::BatchOpen);
        }
        let ticket = state.lend(&self.inbox, Loan::Batch(row));
        let end = state.core.streams.open(row, ticket.key());
        Ok(Batch {
            ticket,
            end,
            value: state.core.streams.wait_at(end).value,
            stream: stream.clone(),
        })
    }

    /// Where an allocation lies, for work in `batch`. The batch takes on any waits that this needs,
    /// and the handle may be dropped at once. Takes constant time, and never blocks.
    ///
    /// # Errors
    /// [`Error::Unsubmitted`] if the use conflicts with another stream's open batch,
    /// [`Error::Mapped`], [`Error::FailedWith`], [`Error::Empty`], [`Error::Parked`],
    /// or an error of the handle or batch.
    #[inline]
    pub fn resolve_in(
        &self,
        batch: &mut Batch,
        handle: &Handle,
        access: Access,
    ) -> Result<Resolved<S::Buffer>> {
        let (end, slot) = (batch.end(&self.inbox)?, self.slot(handle)?);
        self.backing(|| {
            let state = &mut *self.lock();
            state.check_stamp(&self.inbox, slot, end, access)?;
            let resolved = state.resolved(slot)?;
            state.stamp(slot, end, access);
            state.note_resolved(slot);
            Ok(resolved)
        })
    }

    /// The same for all the operands of one piece of work, in their order, under one lock.
    ///
    /// # Errors
    /// As [`resolve_in`](Self::resolve_in). The batch is then as it was.
    pub fn resolve_all_in(
        &self,
        batch: &mut Batch,
        operands: &[(&Handle, Access)],
    ) -> Result<Vec<Resolved<S::Buffer>>> {
        let end = batch.end(&self.inbox)?;
        self.backing(|| {
            let (state, mut places) = (&mut *self.lock(), Vec::with_capacity(operands.len()));
            for &(handle, access) in operands {
                let slot = self.slot(handle)?;
                state.check_stamp(&self.inbox, slot, end, access)?;
                places.push(state.resolved(slot)?);
            }
            for &(handle, access) in operands {
                let slot = self.slot(handle)?;
                state.stamp(slot, end, access);
                state.note_resolved(slot);
            }
            Ok(places)
        })
    }

    /// Keeps an allocation's memory from any other use until `batch` has passed, for a runtime that
    /// orders its streams itself. The batch takes on no wait. Takes constant time, and never blocks.
    ///
    /// # Errors
    /// An error of the handle or batch.
    #[inline]
    pub fn keep_for(&self, batch: &mut Batch, handle: &Handle) -> Result<()> {
        let (end, slot) = (batch.end(&self.inbox)?, self.slot(handle)?);
        let core = &mut self.lock().core;
        if core.table.stamps_mut(slot).add(end, false) {
            core.streams
                .clock_mut(end.stream)
                .batch
                .iter_mut()
                .for_each(|it| it.touched.push(slot));
        }
        Ok(())
    }

    /// Closes a batch. `submit` is given the waits that its work must run after and the point that it
    /// must signal, and hands the work to the device. It runs without the manager's lock.
    ///
    /// Moves that were [recorded](Self::record_pass) into the batch take effect now. Never blocks.
    ///
    /// # Errors
    /// [`Error::ForeignStream`], [`Error::DeviceLost`], or that of `submit`, which must then have
    /// submitted nothing. The batch is given up, with its moves.
    pub fn submit(
        &self,
        batch: Batch,
        submit: impl FnOnce(&[Wait<S::Timeline>], &Wait<S::Timeline>) -> Result<(), StorageError>,
    ) -> Result<()> {
        let end = batch.end(&self.inbox)?;
        let (waits, signal) = {
            let state = self.lock();
            state.check_device()?;
            let (streams, after) = (&state.core.streams, state.core.before_batch(end.stream));
            (streams.waits(after.uses(), Some(end.stream))?, streams.wait_at(end))
        };
        let submitted = submit(&waits, &signal);
        let mut state = self.current();
        state.close_batch(end.stream, submitted.is_ok());
        Ok(state.core.streams.note(submitted)?)
    }
}

impl<S: Storage> State<S> {
    /// Refuses a use by the open batch that ends at `end`, if it cannot be ordered.
    #[inline]
    pub(crate) fn check_stamp(
        &mut self,
        inbox: &Inbox,
        slot: Slot,
        end: Point,
        access: Access,
    ) -> Result<()> {
        self.check_device()?;
        let write = access != Access::Read;
        match self.check_use(inbox, slot, write, &WHOLE) {
            Err(Error::FailedWith(_))
                if self.core.table.extras(slot).is_some_and(|e| e.overwritten_at == Some(end)) => {}
            checked => checked?,
        }
        let is_blocked = |state: &Self| {
            let mut before = state.core.table.stamps(slot).before(write);
            before.any(|point| {
                point.stream != end.stream && state.core.streams.status(point) == Status::Open
            })
        };
        if is_blocked(self) {
            // That batch may have been dropped.
            self.take_in(inbox);
            if is_blocked(self) {
                return Err(Error::Unsubmitted);
            }
        }
        Ok(())
    }

    /// Notes a use by the open batch that ends at `end`, which then waits for the uses before it.
    #[inline]
    pub(crate) fn stamp(&mut self, slot: Slot, end: Point, access: Access) {
        let (core, write) = (&mut self.core, access != Access::Read);
        if write {
            core.table.record_mut(slot).note_write();
        }
        let clears = access == Access::Overwrite
            && core.table.extras(slot).is_some_and(|e| !e.marks.is_empty());
        if clears {
            core.table.update_extras(slot, |extras| extras.overwritten_at = Some(end));
        }
        let stamps = core.table.stamps_mut(slot);
        if stamps.uses().any(|point| point.stream != end.stream) {
            stamps.retain(|point| core.streams.status(point) != Status::Passed);
        }
        let batch = core
            .streams
            .clock_mut(end.stream)
            .batch
            .as_mut()
            .expect("a batch is open while it exists");
        for point in stamps.before(write).filter(|point| point.stream != end.stream) {
            batch.after.add(point, true);
        }
        if stamps.add(end, write) {
            batch.touched.push(slot);
        }
        if clears {
            batch.overwritten.push(slot);
        }
    }
}
