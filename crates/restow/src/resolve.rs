//! From a handle to its address, and keeping that address good.

use alloc::vec::Vec;
use core::sync::atomic::Ordering;

use restow_handle::{Binding, Handle, HandleId, Location, Ticket};
use restow_storage::Storage;

use crate::error::Result;
use crate::manager::Locked;
use crate::records::Slot;
use crate::state::{Loan, intake, uses};
use crate::{Access, Error, Layout, Manager, Resolved};

/// Freezes a page: nothing in it moves, no byte of it is handed out again, and it is not released,
/// even if every allocation in it is freed. In an arena that is the whole arena, and new
/// allocations go to another meanwhile. Dropping it never blocks.
#[derive(Debug)]
#[must_use = "the page is guarded only until this is dropped"]
pub struct PageGuard {
    _ticket: Ticket,
}

impl<S: Storage> Manager<S> {
    /// Where an allocation lies, for work that uses no [stream](Self::stream). The work may write.
    ///
    /// It takes constant time. It blocks only if submitted work that the manager knows of still uses
    /// the allocation: a batch, a [`write`](Self::write), or a move that did not block.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`], [`Error::NoMemory`], [`Error::Empty`], [`Error::Unsubmitted`],
    /// [`Error::Parked`], or the back end's.
    #[inline]
    pub fn resolve(&self, handle: &Handle) -> Result<Resolved<S::Buffer>> {
        let slot = self.slot(handle)?;
        self.backing(|| {
            let state = &mut *self.idle(slot, true)?;
            self.use_of(slot, Access::Write).check_filled(state)?;
            let resolved = uses::resolved(&mut state.core, slot)?;
            uses::note_without_stream(state, slot, Access::Write);
            state.core.table.record_mut(slot).expose();
            Ok(resolved)
        })
    }

    /// The same for one piece of work, which does only what `access` says. Where the manager
    /// [spills](crate::Config::spill), what has only been read then leaves the device without a copy.
    ///
    /// # Errors
    /// As [`resolve`](Self::resolve), and [`Error::Mapped`] or [`Error::FailedWith`].
    pub fn resolve_for(&self, handle: &Handle, access: Access) -> Result<Resolved<S::Buffer>> {
        let (slot, write) = (self.slot(handle)?, access != Access::Read);
        self.backing(|| {
            let state = &mut *self.idle(slot, write)?;
            let resolved = self.use_of(slot, access).resolve(state)?;
            uses::note_without_stream(state, slot, access);
            Ok(resolved)
        })
    }

    /// The same for all the operands of one piece of work, in their order, under one lock.
    ///
    /// # Errors
    /// As [`resolve_for`](Self::resolve_for). No operand then counts as written.
    pub fn resolve_all(&self, operands: &[(&Handle, Access)]) -> Result<Vec<Resolved<S::Buffer>>> {
        self.backing(|| {
            let mut places = Vec::with_capacity(operands.len());
            let mut state = self.lock();
            while let Some(&(handle, access)) = operands.get(places.len()) {
                let slot = self.slot(handle)?;
                if uses::is_idle(&state.core, slot, access != Access::Read) {
                    places.push(self.use_of(slot, access).resolve(&mut state)?);
                    continue;
                }
                // The earlier operands may move while the lock is released, so the loop starts again.
                // It waits for all operands at once, and so starts again only once.
                places.clear();
                drop(state);
                let wanted =
                    operands.iter().map(|&(it, how)| Ok((self.slot(it)?, how != Access::Read)));
                state = self.wait_until_idle(&wanted.collect::<Result<Vec<_>>>()?)?;
            }
            for &(handle, access) in operands {
                uses::note_without_stream(&mut state, self.slot(handle)?, access);
            }
            Ok(places)
        })
    }

    /// Blocks until no submitted work uses the allocation.
    ///
    /// # Errors
    /// [`Error::Unsubmitted`] if an open batch uses it, an error of the handle, or the wait's.
    pub fn wait(&self, handle: &Handle) -> Result<()> {
        self.idle(self.slot(handle)?, true).map(drop)
    }

    /// Keeps an allocation alive and in place until the binding is dropped. Never blocks, so a move
    /// that was already submitted may still be filling that place: resolve as usual before using it.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`], [`Error::NoMemory`] or [`Error::Parked`].
    pub fn bind(&self, handle: &Handle) -> Result<Binding> {
        uses::bind(&mut self.current().core, &self.inbox, handle, Access::Write)
    }

    /// Freezes the page that an allocation lies in. Takes time in proportion to its allocations.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`], [`Error::NoMemory`], [`Error::Empty`] or [`Error::Parked`].
    /// [`Error::Invalid`] in the stable layout, whose pages share their memory.
    pub fn guard_page(&self, handle: &Handle) -> Result<PageGuard> {
        if self.config.layout == Layout::Stable {
            return Err(Error::Invalid("the stable layout guards no page: bind the allocation"));
        }
        let slot = self.slot(handle)?;
        let state = &mut *self.current();
        let (page, record) = (state.core.range(slot)?.page, *state.core.table.record(slot));
        record.block.map(|block| state.core.pools.of(record.pool).guard(block));
        intake::count_guards(&mut state.core, page, 1);
        Ok(PageGuard { _ticket: state.lend(&self.inbox, Loan::Guard(page)) })
    }

    /// Where an allocation lies now. This only looks: it grants no access, and backs no lazy page.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`], [`Error::NoMemory`], [`Error::Empty`] or [`Error::Parked`].
    pub fn location(&self, handle: &Handle) -> Result<Location> {
        let (slot, state) = (self.slot(handle)?, self.lock());
        let (page, offset) = state.core.position(state.core.range(slot)?);
        Ok(Location { pool: state.core.table.record(slot).kind as usize, page, offset })
    }

    /// The size that was asked for.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`] or [`Error::NoMemory`].
    pub fn size(&self, handle: &Handle) -> Result<u64> {
        Ok(self.lock().core.table.record(self.slot(handle)?).asked())
    }

    /// A counter that rises whenever an allocation moves or a buffer is destroyed. While it stays the
    /// same, every live allocation is where it was. It is one atomic load, and takes no lock.
    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    /// The allocations that have moved since the manager's [generation](Self::generation) was
    /// `generation`, in order of id. `None` if that is over 16,384 moves ago.
    pub fn moved_since(&self, generation: u64) -> Option<Vec<HandleId>> {
        self.lock().core.generations.moved_since(generation)
    }

    /// The state, locked at a moment when the host or unstamped work may read or write the slot.
    #[inline]
    pub(crate) fn idle(&self, slot: Slot, write: bool) -> Result<Locked<'_, S>> {
        let state = self.lock();
        if uses::is_idle(&state.core, slot, write) {
            return Ok(state);
        }
        drop(state);
        self.wait_until_idle(&[(slot, write)])
    }

    /// The same for several slots at once, each with whether it will be written.
    #[cold]
    fn wait_until_idle(&self, wanted: &[(Slot, bool)]) -> Result<Locked<'_, S>> {
        loop {
            let state = self.current();
            state.core.check_device()?;
            let before =
                |&(slot, write): &(Slot, bool)| state.core.table.stamps(slot).before(write);
            let waits = state.core.streams.waits(wanted.iter().flat_map(before), None)?;
            if waits.is_empty() {
                return Ok(state);
            }
            drop(state);
            self.wait_unlocked(&waits)?;
        }
    }
}
