//! Making streams, and the batches through which work on them is ordered.

use alloc::vec::Vec;

use restow_handle::{Handle, Inbox, Ticket};
use restow_storage::{Storage, StorageError, Wait};

use crate::Request;
use crate::error::Result;
use crate::pooling::moves;
use crate::records::{Point, Role};
use crate::state::admission::reserve_plainly_in;
use crate::state::{Loan, intake, uses};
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
        let role = Role::Stream(state.next_loan);
        let row = state.core.streams.enrol(&timeline, role)?;
        Ok(Stream { ticket: state.lend(&self.inbox, Loan::Stream(row)).into(), row })
    }

    /// Opens a batch. A stream has one at a time. Never blocks.
    ///
    /// # Errors
    /// [`Error::BatchOpen`], [`Error::ForeignStream`] or [`Error::DeviceLost`].
    pub fn begin(&self, stream: &Stream) -> Result<Batch> {
        let row = stream.row(&self.inbox)?;
        let mut state = self.current();
        state.core.check_device()?;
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

    /// [Reserves](Self::reserve) an allocation for the stream of `batch`, and [resolves](Self::resolve_in)
    /// it there for writing. On a single stream this takes half the time of those two calls.
    ///
    /// # Errors
    /// As those two.
    #[inline]
    pub fn reserve_in<'a>(
        &self,
        batch: &mut Batch,
        request: impl Into<Request<'a>>,
    ) -> Result<(Handle, Resolved<S::Buffer>)> {
        let (request, end) = (request.into(), batch.end(&self.inbox)?);
        if request.is_plain() {
            let (state, user) = (&mut *self.current(), (batch.stream.id(), end));
            if let Some(made) = reserve_plainly_in(state, &self.inbox, request.size, user) {
                return Ok(made);
            }
        }
        let handle = self.reserve(request.stream(&batch.stream))?;
        self.resolve_in(batch, &handle, Access::Write).map(|resolved| (handle, resolved))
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
            self.use_of(slot, access).check_in(state, end)?;
            let resolved = uses::resolved(&mut state.core, slot)?;
            uses::stamp(&mut state.core, slot, end, access);
            uses::note_resolved(&mut state.core, slot);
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
                self.use_of(slot, access).check_in(state, end)?;
                places.push(uses::resolved(&mut state.core, slot)?);
            }
            for &(handle, access) in operands {
                let slot = self.slot(handle)?;
                uses::stamp(&mut state.core, slot, end, access);
                uses::note_resolved(&mut state.core, slot);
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
            core.streams.open_batch(end.stream).touched.push(slot);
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
            state.core.check_device()?;
            let (streams, after) =
                (&state.core.streams, moves::before_batch(&state.core, end.stream));
            (streams.waits(after.uses(), Some(end.stream))?, streams.wait_at(end))
        };
        let submitted = submit(&waits, &signal);
        let mut state = self.current();
        intake::close_batch(&mut state, end.stream, submitted.is_ok());
        Ok(state.core.streams.note(submitted)?)
    }
}
