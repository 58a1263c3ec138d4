//! Catching up with the world: drops that were posted, and work that the device has finished.

use core::hint::select_unpredictable;

use restow_handle::{Inbox, Notice};
use restow_pools::Pool;
use restow_storage::{Memory, Storage, StorageError};

use super::busy::Entry;
use super::{Core, Lending, Loan, Record, Role, Slot, State, Tally, flag};
use crate::{Event, PoolKind, Request};

/// The notices that the manager keeps room for between calls.
const KEPT_NOTICES: usize = 1024;

/// With this many live allocations the manager's tables outgrow a core's own cache.
const MANY_ALLOCATIONS: u64 = 8192;
/// How many requests may then go by between two intakes, and so how many misses overlap.
const BATCH: usize = 32;

impl<S: Storage> State<S> {
    /// Whether a request may be tried before the drops so far are taken in. Among many allocations
    /// each drop costs several cache misses, which are far cheaper in a batch. It is done only when
    /// no figure and no event could show it.
    #[inline]
    pub(crate) fn puts_off_intake(&mut self, request: &Request<'_>) -> bool {
        let core = &self.core;
        if core.tallies.live().count < MANY_ALLOCATIONS {
            return false;
        }
        let plain = request.memory == Memory::Device
            && request.lifetime.is_none()
            && request.stream.is_none();
        let below = |tally: &Tally| tally.peak - tally.bytes;
        let pool = self.pools.get(PoolKind::Device).map_or(0, Pool::below_peak);
        let below_peaks = below(core.tallies.live()).min(below(&core.tallies.by_pool[0])).min(pool);
        self.put_off += 1;
        plain
            && request.size < below_peaks
            && self.put_off < BATCH
            && core.events.0.is_none()
            && self.scopes.is_empty()
    }

    /// Loads what freeing a batch of notices will touch.
    fn prefetch(&self, notices: &[Notice]) {
        let mut blocks = [None; BATCH];
        for (notice, block) in notices.iter().zip(&mut blocks) {
            if let &Notice::Freed(slot) = notice {
                let record = self.core.table.record(Slot(slot));
                *block = select_unpredictable(record.pool == PoolKind::Device, record.block, None);
            }
        }
        if let Some(pool) = self.pools.get(PoolKind::Device) {
            pool.prefetch(blocks.iter().flatten().copied());
        }
    }
    /// Acts on every drop since the last call. Never calls the driver.
    #[inline]
    pub(crate) fn take_in(&mut self, inbox: &Inbox) {
        inbox.drain(&mut self.notices);
        self.put_off = 0;
        for index in 0..self.notices.len() {
            if index % BATCH == 0
                && self.notices.len() - index > 2
                && self.core.tallies.live().count >= MANY_ALLOCATIONS
            {
                self.prefetch(&self.notices[index..]);
            }
            match self.notices[index] {
                Notice::Freed(slot) => self.free(Slot(slot)),
                Notice::Unbound(slot) => self.unbind(Slot(slot)),
                Notice::Returned(key) => self.end_loan(key),
            }
        }
        if self.notices.len() > KEPT_NOTICES {
            self.notices = alloc::vec::Vec::new();
        }
    }

    #[inline]
    fn free(&mut self, slot: Slot) {
        let core = &mut self.core;
        let Record { id, size, kind, flags, .. } = *core.table.record(slot);
        core.tallies.remove(kind, size);
        if flags & (flag::ORDERED | flag::EXTRAS | flag::GUARDED) != 0 {
            core.forget_particulars(slot);
        }
        core.events.emit(kind, || Event::Freed { id });
        if flags & flag::MOVING == 0 {
            self.discard(slot);
        } else {
            core.table.record_mut(slot).flags |= flag::FREED | flag::CANCELLED;
        }
    }

    /// Frees the row and the range of an allocation that nobody owns.
    #[inline]
    pub(super) fn discard(&mut self, slot: Slot) {
        let Record { pool, block, flags, .. } = *self.core.table.record(slot);
        if flags & (flag::HOST_COPY | flag::FORECAST) != 0 {
            self.forget_spilled(slot);
        }
        let ordering = self.core.table.remove(slot);
        if let Some(block) = block {
            let pool = self.pools.of(pool);
            if ordering.is_some() || self.core.config.poison {
                self.core.note_block_freed(pool, block, ordering.unwrap_or_default().stamps);
            }
            self.core.tell_lent(pool, block, Lending::BackToSpan);
            pool.free(block);
        }
    }

    fn unbind(&mut self, slot: Slot) {
        self.core.set_fixed(slot, |record| record.bindings -= 1);
        let record = self.core.table.record(slot);
        if let Some(block) = record.block {
            self.pools.of(record.pool).unpin(block);
        }
        self.core.events.emit(record.kind, || Event::Unbound { id: record.id });
        self.note_unfixed();
    }

    #[cold]
    fn end_loan(&mut self, key: u64) {
        let core = &mut self.core;
        match self.loans.remove(&key) {
            Some(Loan::Stream(stream)) => {
                core.streams.clock_mut(stream).role = Role::Dropped;
                core.tallies.by_stream.remove(&key);
            }
            // A batch that was submitted has been closed already, and another may be open.
            Some(Loan::Batch(stream)) if core.streams.is_open(stream, key) => {
                self.close_batch(stream, false)
            }
            Some(Loan::Guard(page)) => {
                self.pools.of(core.pages.get(page).pool).unguard(page);
                self.count_guards(page, |guards| guards - 1);
                self.note_unfixed();
            }
            Some(Loan::Mapping(slot)) => {
                core.table.update_extras(slot, |extras| extras.mappings -= 1)
            }
            Some(Loan::Recording { forbids_pages }) => {
                core.recordings -= 1;
                core.pages_forbidden -= u32::from(forbids_pages);
            }
            Some(Loan::Scope) => self.scopes.retain(|&(scope, ..)| scope != key),
            Some(Loan::Operation) => self.spill.operations.close(key),
            Some(Loan::Batch(_)) | None => {}
        }
    }

    /// Polls the streams, and frees all that their finished work held. Never blocks.
    pub(crate) fn catch_up(&mut self) -> Result<(), StorageError> {
        let polled = self.core.streams.poll();
        // Unless some work has passed, no range can have become free.
        if self.core.streams.take_progress() || self.core.busy.wants_sweep() {
            self.let_go(|core, entry| core.streams.have_passed(&entry.stamps));
            let Core { busy, streams, .. } = &mut self.core;
            busy.sweep(|entry| entry.stale || !streams.have_passed(&entry.stamps));
        }
        self.core.release_retired();
        polled
    }

    /// Returns to their pools the held ranges that `chosen` picks. They keep their stamps.
    pub(super) fn let_go(&mut self, chosen: impl Fn(&Core<S>, &Entry) -> bool) {
        let mut busy = core::mem::take(&mut self.core.busy);
        for entry in
            busy.all_mut().filter(|entry| entry.held.is_some() && chosen(&self.core, entry))
        {
            let pool = self.pools.of(self.core.pages.get(entry.range.page).pool);
            entry.held.take().into_iter().for_each(|block| pool.unpin(block));
        }
        self.core.busy = busy;
    }
}

impl<S: Storage> Core<S> {
    /// Takes an allocation that was freed out of the tallies of its stream, its label and its guard.
    fn forget_particulars(&mut self, slot: Slot) {
        let Record { size, kind, .. } = *self.table.record(slot);
        let stream = self.table.ordering(slot).tally;
        if let Some(tally) = stream.and_then(|stream| self.tallies.by_stream.get_mut(&stream)) {
            tally.remove(size);
        }
        if let Some(label) = self.table.label(slot) {
            self.tallies.labels[kind.cap() as usize].remove(label, size);
        }
        self.set_fixed(slot, |record| record.flags &= !flag::GUARDED);
    }
}
