//! From a handle to its address, and keeping that address good.

use alloc::vec::Vec;
use core::ops::RangeBounds;
use core::sync::atomic::Ordering;

use restow_handle::{Binding, Handle, HandleId, Inbox, Location, Ticket};
use restow_storage::{PageId, Storage};

use crate::error::{Result, span_of};
use crate::manager::Locked;
use crate::marks::WHOLE;
use crate::state::{Core, Loan, Slot, State, Status, flag};
use crate::{Access, Error, Event, Layout, Manager};

/// Where an allocation lies. It holds until the allocation is moved or freed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resolved<B> {
    /// The buffer of its page.
    pub buffer: B,
    /// Its offset in the buffer.
    pub offset: u64,
    /// The size that was asked for.
    pub size: u64,
    /// The device address of its first byte, where the device has addresses.
    pub address: Option<u64>,
    /// Changes whenever it moves. With the handle's id, it is a key for caches of descriptor sets.
    pub generation: u64,
    /// The back end's name for its page.
    pub page: PageId,
}

impl<B: Clone> Resolved<B> {
    /// Where some of its bytes lie. Aligning them as a binding needs is up to the caller.
    ///
    /// # Errors
    /// [`Error::OutOfRange`], or [`Error::Invalid`] for a range that ends before it starts.
    pub fn slice(&self, bytes: impl RangeBounds<u64>) -> Result<Self> {
        let span = span_of(&bytes, self.size)?;
        Ok(Self {
            offset: self.offset + span.start,
            size: span.end - span.start,
            address: self.address.map(|first| first + span.start),
            ..self.clone()
        })
    }
}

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
            let resolved = state.resolved(slot)?;
            state.note_resolved_without_stream(slot);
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
            state.check_use(&self.inbox, slot, write, &WHOLE)?;
            let resolved = state.resolved(slot)?;
            state.note_access_without_stream(slot, access);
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
                let (slot, write) = (self.slot(handle)?, access != Access::Read);
                if state.is_idle(slot, write) {
                    state.check_use(&self.inbox, slot, write, &WHOLE)?;
                    places.push(state.resolved(slot)?);
                } else {
                    // The earlier operands may move while the lock is released.
                    places.clear();
                    drop(state);
                    state = self.wait_until_idle(slot, write)?;
                }
            }
            for &(handle, access) in operands {
                state.note_access_without_stream(self.slot(handle)?, access);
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
        self.current().bind(&self.inbox, handle, Access::Write)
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
        let (page, record) = (state.range_on_device(slot)?.page, *state.core.table.record(slot));
        record.block.map(|block| state.pools.of(record.pool).guard(block));
        state.count_guards(page, |guards| guards + 1);
        Ok(PageGuard { _ticket: state.lend(&self.inbox, Loan::Guard(page)) })
    }

    /// Where an allocation lies now. This only looks: it grants no access, and backs no lazy page.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`], [`Error::NoMemory`], [`Error::Empty`] or [`Error::Parked`].
    pub fn location(&self, handle: &Handle) -> Result<Location> {
        let (slot, state) = (self.slot(handle)?, self.lock());
        let (page, offset) = state.core.position(state.range_on_device(slot)?);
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
        if state.is_idle(slot, write) {
            return Ok(state);
        }
        drop(state);
        self.wait_until_idle(slot, write)
    }

    #[cold]
    fn wait_until_idle(&self, slot: Slot, write: bool) -> Result<Locked<'_, S>> {
        loop {
            let state = self.current();
            state.check_device()?;
            let waits =
                state.core.streams.waits(state.core.table.stamps(slot).before(write), None)?;
            if waits.is_empty() {
                return Ok(state);
            }
            drop(state);
            self.wait_unlocked(&waits)?;
        }
    }
}

impl<S: Storage> State<S> {
    #[inline]
    pub(crate) fn resolved(&mut self, slot: Slot) -> Result<Resolved<S::Buffer>> {
        let range = self.range_on_device(slot)?;
        loop {
            if let Some(page) = self.core.pages.backed(range.page) {
                let record = self.core.table.record(slot);
                return Ok(Resolved {
                    buffer: page.buffer.clone(),
                    offset: range.offset,
                    size: record.asked(),
                    address: page.address.map(|base| base + range.offset),
                    generation: record.generation,
                    page: page.id,
                });
            }
            self.core.back(range.page)?;
        }
    }

    #[inline]
    fn is_idle(&self, slot: Slot, write: bool) -> bool {
        let Core { table, streams, .. } = &self.core;
        let has_passed = |point| streams.status(point) == Status::Passed;
        !streams.lost
            && (!table.record(slot).has(flag::ORDERED)
                || table.stamps(slot).before(write).all(has_passed))
    }

    #[inline]
    fn note_resolved_without_stream(&mut self, slot: Slot) {
        self.spill.is_past_fence = true;
        self.note_resolved(slot);
    }

    #[inline]
    fn note_access_without_stream(&mut self, slot: Slot, access: Access) {
        self.note_resolved_without_stream(slot);
        let table = &mut self.core.table;
        match access {
            Access::Read => table.record_mut(slot).cancel_move(),
            Access::Write | Access::Overwrite => table.record_mut(slot).note_write(),
        }
        if access == Access::Overwrite {
            table.clear_marks(slot, &WHOLE);
        }
    }

    /// Changes the count of a page's guards, and marks its allocations if that starts or ends them.
    pub(crate) fn count_guards(&mut self, page: PageId, change: impl FnOnce(u32) -> u32) {
        let record = self.core.pages.get_mut(page);
        let (before, pool) = (record.guards, record.pool);
        record.guards = change(before);
        if (before == 0) != (record.guards == 0) {
            let flag = if before == 0 { flag::GUARDED } else { 0 };
            for slot in self.pools.of(pool).owners_in(page).map(Slot) {
                if !self.core.table.record(slot).has(flag::FREED) {
                    self.core.set_fixed(slot, |it| it.flags = it.flags & !flag::GUARDED | flag);
                    self.core.table.record_mut(slot).expose();
                }
            }
        }
    }

    /// Whoever holds the binding may write the allocation, unless the access is to read.
    pub(crate) fn bind(
        &mut self,
        inbox: &Inbox,
        handle: &Handle,
        access: Access,
    ) -> Result<Binding> {
        let slot = Slot(inbox.slot(handle).map_err(Error::of_handle)?);
        let record = *self.core.table.record(slot);
        if record.is_parked() {
            return Err(Error::Parked);
        }
        // Moves pin it too, so the count stops well short of its type's limit.
        if record.bindings >= u32::MAX / 2 {
            return Err(Error::Invalid("an allocation has too many bindings"));
        }
        let binding = inbox.bind(handle).map_err(Error::of_handle)?;
        self.core.set_fixed(slot, |record| record.bindings += 1);
        match access {
            Access::Read => self.core.table.record_mut(slot).cancel_move(),
            Access::Write | Access::Overwrite => self.core.table.record_mut(slot).expose(),
        }
        if let Some(block) = record.block {
            self.pools.of(record.pool).pin(block);
        }
        self.core.events.emit(record.kind, || Event::Bound { id: record.id });
        Ok(binding)
    }
}
