//! The host's direct view of an allocation.

use core::fmt;
use core::ops::{Deref, DerefMut, Range};

use restow_handle::{Binding, Handle, Ticket};
use restow_storage::{MappingMut, Storage, StorageError, StorageRange};

use crate::error::{Result, overlap};
use crate::marks::WHOLE;
use crate::pooling::driver;
use crate::records::{Extras, flag};
use crate::state::{Loan, State, intake, uses};
use crate::{Access, Error, Manager};

/// A mapping, and what keeps its bytes still. The fields drop in this order: unmap, then let go.
struct View<M> {
    /// `None` for an allocation of size 0.
    mapping: Option<M>,
    _ticket: Ticket,
    _binding: Binding,
}

/// An allocation's bytes, mapped for reading. Until it is dropped the allocation stays alive and in
/// place, and batches, writes and mappings that would write it are refused.
/// [`resolve`](Manager::resolve) is not, so work with no stream must keep off it by itself.
pub struct Mapped<S: Storage>(View<S::Mapping>);

/// An allocation's bytes, mapped for writing. Until it is dropped the allocation stays alive and in
/// place, and batches, reads, writes and other mappings of it are refused. Later work sees what was
/// written, on non-coherent memory too.
pub struct MappedMut<S: Storage>(View<S::MappingMut>);

impl<S: Storage> MappedMut<S> {
    /// Unmaps it. Dropping does the same, but cannot report a failure.
    ///
    /// # Errors
    /// The back end's, if it could not flush the writes.
    pub fn finish(mut self) -> Result<()> {
        Ok(self.0.mapping.take().map_or(Ok(()), MappingMut::finish)?)
    }
}

impl<S: Storage> Manager<S> {
    /// Maps an allocation for reading. Device memory can be mapped only where
    /// [`Limits::maps_device_memory`](restow_storage::Limits::maps_device_memory) says so. It does not
    /// wait for work on the allocation: [`wait`](Self::wait) does.
    ///
    /// # Errors
    /// [`Error::Busy`] while unfinished work writes it, [`Error::Unsubmitted`], [`Error::Mapped`],
    /// [`Error::FailedWith`], an error of the handle, or the back end's.
    pub fn map(&self, handle: &Handle) -> Result<Mapped<S>> {
        let map = || self.map_locked(&mut self.lock(), handle, Access::Read, &WHOLE, S::map);
        self.backing(map).map(Mapped)
    }

    /// Maps an allocation for writing. That leaves any failure mark in place.
    ///
    /// # Errors
    /// As [`map`](Self::map), but any unfinished work makes it [`Error::Busy`], and a move of it that is
    /// [recorded](Self::record_pass) but not yet submitted makes it [`Error::Unsubmitted`].
    pub fn map_mut(&self, handle: &Handle) -> Result<MappedMut<S>> {
        let map = || self.map_locked(&mut self.lock(), handle, Access::Write, &WHOLE, S::map_mut);
        self.backing(map).map(MappedMut)
    }

    /// Waits until no work writes an allocation, and maps it. The caller checks its marks.
    pub(crate) fn map_when_idle(&self, handle: &Handle) -> Result<Mapped<S>> {
        let state = &mut *self.idle(self.slot(handle)?, false)?;
        self.map_locked(state, handle, Access::Read, &(0..0), S::map).map(Mapped)
    }

    /// Waits until no work uses an allocation that stands for the span `at`, and writes what `parts` have of it.
    pub(crate) fn write_mapped<'p>(
        &self,
        handle: &Handle,
        at: &Range<u64>,
        parts: impl IntoIterator<Item = (&'p Range<u64>, &'p [u8])>,
    ) -> Result<()> {
        let mut view = self.map_locked(
            &mut *self.idle(self.slot(handle)?, true)?,
            handle,
            Access::Write,
            at,
            S::map_mut,
        )?;
        let Some(mut mapping) = view.mapping.take() else { return Ok(()) };
        for (span, bytes) in parts {
            mapping.write(overlap(at, span).start, &bytes[overlap(span, at)]);
        }
        let finished = mapping.finish();
        Ok(self.lock().core.streams.note(finished)?)
    }

    fn map_locked<M>(
        &self,
        state: &mut State<S>,
        handle: &Handle,
        access: Access,
        span: &Range<u64>,
        map: impl FnOnce(&mut S, StorageRange) -> Result<M, StorageError>,
    ) -> Result<View<M>> {
        let (slot, write) = (self.slot(handle)?, access != Access::Read);
        intake::take_in(state, &self.inbox);
        state.core.check_device()?;
        self.use_of(slot, access).check_bytes(state, span)?;
        let core = &mut state.core;
        // Even a cancelled move's copy runs, and would read the bytes while the host writes them.
        if write && core.table.record(slot).has(flag::MOVING) {
            return Err(Error::Unsubmitted);
        }
        core.streams.poll_for(core.table.stamps(slot).before(write))?;
        if !core.streams.waits(core.table.stamps(slot).before(write), None)?.is_empty() {
            return Err(Error::Busy);
        }
        let size = core.table.record(slot).asked();
        self.use_of(slot, access).check_filled(state)?;
        let mapping = match state.core.range(slot) {
            Ok(_) if size == 0 => None,
            Ok(range) => {
                let range = driver::backed_range(&mut state.core, StorageRange { size, ..range })?;
                Some(state.core.streams.note(map(&mut state.core.storage, range))?)
            }
            Err(Error::Empty) => None,
            Err(error) => return Err(error),
        };
        let binding = uses::bind(&mut state.core, &self.inbox, handle, access)?;
        let note = |it: &mut Extras| (it.mappings, it.mapped_mut) = (it.mappings + 1, write);
        state.core.table.update_extras(slot, note);
        let _ticket = state.lend(&self.inbox, Loan::Mapping(slot));
        Ok(View { mapping, _ticket, _binding: binding })
    }
}

impl<S: Storage> Deref for Mapped<S> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.mapping.as_deref().unwrap_or_default()
    }
}

impl<S: Storage> Deref for MappedMut<S> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.mapping.as_deref().unwrap_or_default()
    }
}

impl<S: Storage> DerefMut for MappedMut<S> {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0.mapping.as_deref_mut().unwrap_or_default()
    }
}

impl<S: Storage> fmt::Debug for Mapped<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mapped({} bytes)", self.len())
    }
}

impl<S: Storage> fmt::Debug for MappedMut<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MappedMut({} bytes)", self.len())
    }
}
