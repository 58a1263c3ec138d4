//! The three steps of every trip to the host: saving, evicting and fetching.

use alloc::vec::Vec;

use restow_storage::{Storage, StorageCopy, StorageRange};

use super::host_memory::Need;
use super::link::Shipment;
use super::queues::Direction;
use super::{Parked, Reason};
use crate::error::Result;
use crate::state::{Effort, Mover, Order, Placed, Record, Slot, Stamps, State, flag};
use crate::{Event, PoolKind};

/// Whether an allocation that comes back needs its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Contents {
    Wanted,
    Unwanted,
}

impl<S: Storage> State<S> {
    /// Starts copying allocations to the host, unless it has their bytes. Returns those that are then
    /// saved: all that it has room for.
    pub(super) fn save(
        &mut self,
        slots: &[Slot],
        need: Need,
        mover: &mut Mover<'_, '_, S>,
    ) -> Result<Vec<Slot>> {
        // Their copies must not be dropped to make room for each other.
        slots.iter().for_each(|slot| _ = self.spill.copies.spare.remove(slot));
        let saved = self.add_and_fill_copies(slots, need, mover);
        let has_copy = |slot: &&Slot| self.core.table.record(**slot).has(flag::HOST_COPY);
        self.spill.copies.spare.extend(slots.iter().filter(has_copy));
        saved
    }

    fn add_and_fill_copies(
        &mut self,
        slots: &[Slot],
        need: Need,
        mover: &mut Mover<'_, '_, S>,
    ) -> Result<Vec<Slot>> {
        let (mut saved, mut dirty, mut shipment) = (Vec::new(), Vec::new(), Shipment::default());
        for &slot in slots {
            if !self.add_host_copy(slot, need)? {
                self.spill.host_is_full |= need == Need::Now;
                continue;
            }
            saved.push(slot);
            let record = self.core.table.record(slot);
            // Whoever has its address may have submitted work on it at any time.
            self.spill.is_past_fence |= record.has(flag::EXPOSED);
            if !record.is_clean() {
                dirty.push(slot);
                shipment.copies.extend(self.copies_between(slot, self.range(slot)?));
                let writes = self.core.table.stamps(slot).before(false);
                writes.for_each(|write| _ = shipment.after.add(write, true));
                shipment.after.inherit(self.spill.copies.stamps_mut(slot));
            }
        }
        let shipped = self.ship(&mut shipment, Direction::ToHost, mover);
        for &slot in &dirty {
            shipment
                .end
                .uses()
                .for_each(|end| _ = self.core.table.stamps_mut(slot).add(end, false));
            self.spill.copies.stamps_mut(slot).inherit(&shipment.end);
        }
        shipped?;
        for &slot in &saved {
            self.note_saved(slot);
        }
        Ok(saved)
    }

    fn note_saved(&mut self, slot: Slot) {
        let core = &mut self.core;
        let record = core.table.record_mut(slot);
        if !record.is_clean() {
            core.tallies.spilled_bytes = core.tallies.spilled_bytes.saturating_add(record.size);
        }
        if !(record.is_clean() && record.has(flag::SAVED)) {
            record.flags |= flag::SAVED;
            core.events.emit(record.kind, || Event::CopiedToHost { id: record.id });
            self.refile(slot);
        }
    }

    /// The copies from a range of the device to an allocation's host copy.
    fn copies_between(&self, slot: Slot, block: StorageRange) -> impl Iterator<Item = StorageCopy> {
        self.host_pieces(slot).scan(block.offset, move |offset, target| {
            let source = StorageRange::new(block.page, *offset, target.size);
            *offset += target.size;
            Some(StorageCopy { source, target })
        })
    }

    /// Frees the block of an allocation that was saved under the same hold of the lock.
    pub(super) fn evict(&mut self, slot: Slot, reason: Reason) {
        let record = self.core.table.record_mut(slot);
        let pool = core::mem::replace(&mut record.pool, PoolKind::Host);
        let block = record.block.take().expect("only an allocation with bytes leaves");
        record.flags &= !flag::EXPOSED;
        let Record { id, size, kind, .. } = *record;

        let fit = self.pools.of(pool).fit_of(block);
        self.spill.parked.insert(slot, Parked { pool, fit, reason });
        self.spill.parked_bytes[pool as usize] += size;
        self.spill.has_chores |= self.core.config.spill.is_none();
        self.spill.copies.spare.remove(&slot);
        self.core.tallies.by_pool[PoolKind::Host as usize].add(size);

        let on_host = core::mem::take(self.spill.copies.stamps_mut(slot));
        let mut stamps = self.core.table.replace_stamps(slot, on_host);
        stamps.inherit(&self.spill.fence);
        self.unplace(Placed { pool, block, stamps });
        self.note_new_place(slot);
        self.core.events.emit(kind, || Event::Evicted { id });
    }

    /// The request for a parked allocation's new block.
    pub(super) fn order_to_fetch(
        &self,
        slot: Slot,
        effort: Effort,
        mover: &Mover<'_, '_, S>,
    ) -> Order {
        let Parked { pool, fit, .. } = self.spill.parked[&slot];
        let Record { kind, size, .. } = *self.core.table.record(slot);
        Order { slot, pool, kind, size, fit, stream: mover.stream(), effort }
    }

    /// Starts copying parked allocations to their new blocks, and gives them those. After an error
    /// all are still parked, and the blocks are freed.
    pub(super) fn fetch(
        &mut self,
        targets: Vec<(Slot, Placed)>,
        contents: Contents,
        mover: &mut Mover<'_, '_, S>,
    ) -> Result<()> {
        let (mut shipment, mut bytes) = (Shipment::default(), 0);
        for (slot, placed) in &targets {
            let record = self.core.table.record(*slot);
            if contents == Contents::Wanted && !record.has(flag::BLANK) {
                bytes += record.size;
                let block = self.pools.of(placed.pool).range(placed.block);
                let reversed =
                    |it: StorageCopy| StorageCopy { source: it.target, target: it.source };
                shipment.copies.extend(self.copies_between(*slot, block).map(reversed));
                shipment.after.inherit(self.core.table.stamps(*slot));
                shipment.after.inherit(&placed.stamps);
            }
        }
        let shipped = self.ship(&mut shipment, Direction::ToDevice, mover);
        for (slot, mut placed) in targets {
            self.core.table.stamps_mut(slot).inherit(&shipment.end);
            placed.stamps.inherit(&shipment.end);
            if shipped.is_ok() { self.settle(slot, placed) } else { self.unplace(placed) }
        }
        let fetched = &mut self.core.tallies.fetched_bytes;
        shipped.map(|()| *fetched = fetched.saturating_add(bytes))
    }

    fn settle(&mut self, slot: Slot, Placed { pool, block, stamps }: Placed) {
        self.unpark(slot, stamps);
        let record = self.core.table.record_mut(slot);
        (record.pool, record.block) = (pool, Some(block));
        record.flags |= flag::SAVED;
        let Record { id, kind, .. } = *record;
        if self.core.config.spill.is_some() {
            self.spill.copies.spare.insert(slot);
        } else {
            self.drop_host_copy(slot);
        }
        self.note_new_place(slot);
        let (page, offset) = self.position(slot);
        self.core.events.emit(kind, || Event::Fetched { id, page, offset });
    }

    /// For an allocation that was freed or has come back. Its stamps go back to its host copy.
    pub(super) fn unpark(&mut self, slot: Slot, stamps: Stamps) {
        let size = self.core.table.record(slot).size;
        if let Some(Parked { pool, .. }) = self.spill.parked.remove(&slot) {
            self.spill.parked_bytes[pool as usize] -= size;
        }
        self.spill.has_chores &= self.core.config.spill.is_some() || !self.spill.parked.is_empty();
        self.core.tallies.by_pool[PoolKind::Host as usize].remove(size);
        *self.spill.copies.stamps_mut(slot) = self.core.table.replace_stamps(slot, stamps);
    }

    /// Forgets all that is kept here about an allocation that nobody owns.
    #[cold]
    pub(in crate::state) fn forget_spilled(&mut self, slot: Slot) {
        self.spill.forecast.iter_mut().for_each(|forecast| forecast.forget(slot));
        if self.core.table.record(slot).is_parked() {
            self.unpark(slot, Stamps::default());
        }
        self.drop_host_copy(slot);
    }

    fn note_new_place(&mut self, slot: Slot) {
        let core = &mut self.core;
        core.generations.advance();
        let record = core.table.record_mut(slot);
        record.generation = core.generations.current();
        core.generations.log(record.id);
        self.refile(slot);
    }
}
