//! The three steps of every trip to the host: saving, evicting and fetching.

use alloc::vec::Vec;

use restow_storage::{Storage, StorageCopy, StorageRange};

use super::link::{Direction, Shipment};
use super::swap::{Parked, Reason, Swap};
use crate::call::{Call, Step};
use crate::error::Result;
use crate::records::{Core, Placed, Record, Slot, flag};
use crate::{Event, PoolKind};

/// Whether an allocation that comes back needs its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Contents {
    Wanted,
    /// It is about to be overwritten, and stays unfilled until then.
    Unwanted,
}

/// The device's records, the host's, and a call. Its own methods need a call that has a queue.
pub(crate) struct Swapper<'a, 'q, S: Storage> {
    pub(crate) core: &'a mut Core<S>,
    pub(crate) swap: &'a mut Swap<S>,
    pub(crate) call: &'a mut Call<'q, S>,
}

impl<S: Storage> Swapper<'_, '_, S> {
    /// Starts copying allocations to the host, unless the host has their bytes. A parked allocation is copied
    /// from its packed copy. Returns the allocations that the host had room for. If they `are_leaving`, spare
    /// host copies are dropped, and retiring pages waited for, to make that room.
    pub(crate) fn save(&mut self, slots: &[Slot], are_leaving: bool) -> Step<Vec<Slot>> {
        // Their copies must not be dropped to make room for each other.
        slots.iter().for_each(|slot| _ = self.swap.copies.spare.remove(slot));
        let mut saved = Vec::new();
        let added: Step = slots.iter().try_for_each(|&slot| {
            let source = self.source_of(slot);
            if source == slot && are_leaving {
                self.core.drop_packed_copy(slot);
            }
            let packed = (source != slot).then(|| self.core.table.record(source).size);
            let has_copy =
                self.swap.copies.add(self.core, self.call, (slot, packed), are_leaving)?;
            self.call.host_is_full |= are_leaving && !has_copy;
            saved.extend(has_copy.then_some(slot));
            Ok(())
        });
        let has_copy = |slot: &&Slot| self.core.table.record(**slot).has(flag::HOST_COPY);
        self.swap.copies.spare.extend(slots.iter().filter(has_copy));
        added?;
        self.copy_out(&saved)?;
        saved.iter().for_each(|&slot| self.note_saved(slot));
        Ok(saved)
    }

    /// The row whose block has an allocation's bytes: its own, or that of its packed copy if it is parked.
    fn source_of(&self, slot: Slot) -> Slot {
        let is_parked = self.core.table.record(slot).is_parked();
        self.core.packed.form(slot).copy.filter(|_| is_parked).unwrap_or(slot)
    }

    fn copy_out(&mut self, slots: &[Slot]) -> Result<()> {
        let (mut dirty, mut shipment) = (Vec::new(), Shipment::default());
        for &slot in slots {
            let record = self.core.table.record(slot);
            // Whoever has its address may have submitted work on it at any time.
            self.swap.link.is_fence_stale |= record.has(flag::EXPOSED);
            if !record.is_clean() {
                let source = self.source_of(slot);
                dirty.push((slot, source));
                shipment.copies.extend(self.copies_to_host(slot, self.core.range(source)?));
                shipment.after.inherit_writes(self.core.table.stamps(source));
                shipment.after.inherit(self.swap.copies.stamps_mut(slot));
            }
        }
        let shipped = self.swap.link.ship(self.core, self.call, &mut shipment, Direction::ToHost);
        for (slot, source) in dirty {
            self.core.table.stamps_mut(source).add_reads(&shipment.end);
            self.swap.copies.stamps_mut(slot).inherit(&shipment.end);
        }
        shipped
    }

    fn note_saved(&mut self, slot: Slot) {
        let Core { table, tallies, events, packed, .. } = self.core;
        let record = table.record_mut(slot);
        if !record.is_clean() {
            tallies.spilled_bytes = tallies.spilled_bytes.saturating_add(record.size);
            let crossed = packed.form(slot).on_host.unwrap_or(record.size);
            tallies.crossed_bytes = tallies.crossed_bytes.saturating_add(crossed);
        }
        if !(record.is_clean() && record.has(flag::SAVED)) {
            record.flags |= flag::SAVED;
            events.emit(record.kind, || Event::CopiedToHost { id: record.id });
            self.core.tell_standing(slot);
        }
    }

    /// The copies from a block to an allocation's host copy.
    fn copies_to_host(&self, slot: Slot, block: StorageRange) -> impl Iterator<Item = StorageCopy> {
        self.swap.copies.pieces(self.core, slot).scan(block.offset, move |offset, target| {
            let source = StorageRange::new(block.page, *offset, target.size);
            *offset += target.size;
            Some(StorageCopy { source, target })
        })
    }

    /// Parks an allocation that was saved or packed under the same hold of the lock. Its block is freed, unless the
    /// allocation is bound: the block then stays as its anchor.
    pub(crate) fn evict(&mut self, slot: Slot, reason: Reason) {
        let (left, record) = (self.core.position_of(slot), self.core.table.record_mut(slot));
        let pool = core::mem::replace(&mut record.pool, PoolKind::Host);
        let block = record.block.take().expect("only an allocation with bytes leaves");
        record.flags &= !(flag::EXPOSED | flag::UNFILLED);
        let Record { id, kind, bindings, size, .. } = *record;

        let (fit, anchor) =
            (self.core.pools.of(pool).fit_of(block).resized(size), (bindings > 0).then_some(block));
        let mut stamps =
            self.swap.park(self.core, slot, Parked { pool, fit, reason, left, anchor });
        stamps.inherit(&self.swap.link.fence);
        if anchor.is_some() {
            self.core.table.stamps_mut(slot).inherit(&stamps);
        } else {
            self.core.free_block(Placed { pool, block, stamps });
        }
        self.note_new_place(slot);
        (0..bindings).for_each(|_| self.core.events.emit(kind, || Event::Unbound { id }));
        self.core.events.emit(kind, || Event::Evicted { id });
    }

    /// Gives parked allocations their blocks, and starts copying their bytes there if those are wanted.
    /// After an error all are still parked, and the blocks are freed, apart from anchors.
    pub(crate) fn fetch(&mut self, targets: Vec<(Slot, Placed)>, contents: Contents) -> Result<()> {
        let (mut shipment, mut bytes) = (Shipment::default(), 0);
        for (slot, placed) in &targets {
            if contents == Contents::Wanted && !self.core.table.record(*slot).has(flag::BLANK) {
                let block = self.core.pools.of(placed.pool).range(placed.block);
                bytes += self.add_fetch(&mut shipment, *slot, block);
                shipment.after.inherit(&placed.stamps);
            }
        }
        let shipped = self.ship_to_device(&mut shipment, bytes, bytes);
        for (slot, mut placed) in targets {
            self.core.table.stamps_mut(slot).inherit(&shipment.end);
            placed.stamps.inherit(&shipment.end);
            if shipped.is_ok() {
                self.core.table.record_mut(slot).flags |= flag::SAVED;
                self.settle(slot, placed, contents);
            } else if self.swap.parked[&slot].anchor.is_none() {
                self.core.free_block(placed);
            }
        }
        shipped
    }

    /// Starts copying an unfilled allocation's bytes into its block.
    pub(crate) fn fill(&mut self, slot: Slot) -> Result<()> {
        let mut shipment = Shipment::default();
        let bytes = self.add_fetch(&mut shipment, slot, self.core.range(slot)?);
        let shipped = self.ship_to_device(&mut shipment, bytes, bytes);
        self.core.table.stamps_mut(slot).inherit(&shipment.end);
        self.swap.copies.stamps_mut(slot).inherit(&shipment.end);
        shipped.map(|()| self.core.table.record_mut(slot).note_filled())
    }

    /// Fills every unfilled block that no open batch overwrites.
    pub(crate) fn fill_all(&mut self) -> Result<()> {
        let mut slots = self.swap.copies.unfilled(self.core);
        slots.retain(|&slot| !self.core.streams.any_open(self.core.table.stamps(slot)));
        slots.into_iter().try_for_each(|slot| self.fill(slot))
    }

    /// Adds the copies from an allocation's host copy to `block`, and returns the allocation's size.
    pub(super) fn add_fetch(
        &self,
        shipment: &mut Shipment,
        slot: Slot,
        block: StorageRange,
    ) -> u64 {
        let reversed = |copy: StorageCopy| StorageCopy { source: copy.target, target: copy.source };
        shipment.copies.extend(self.copies_to_host(slot, block).map(reversed));
        shipment.after.inherit(self.core.table.stamps(slot));
        self.core.table.record(slot).size
    }

    /// Submits the fetch of allocations whose sizes come to `bytes`, of which `crossed` cross the link.
    pub(super) fn ship_to_device(
        &mut self,
        shipment: &mut Shipment,
        bytes: u64,
        crossed: u64,
    ) -> Result<()> {
        self.swap.link.ship(self.core, self.call, shipment, Direction::ToDevice)?;
        self.core.tallies.fetched_bytes = self.core.tallies.fetched_bytes.saturating_add(bytes);
        self.core.tallies.crossed_bytes = self.core.tallies.crossed_bytes.saturating_add(crossed);
        Ok(())
    }

    /// Records that a parked allocation is back on the device.
    pub(super) fn settle(&mut self, slot: Slot, placed: Placed, contents: Contents) {
        let Placed { pool, block, mut stamps } = placed;
        let is_unfilled =
            contents == Contents::Unwanted && !self.core.table.record(slot).has(flag::BLANK);
        if is_unfilled {
            // Reads and writes still go to its host copy, and wait for the allocation's own stamps.
            stamps.inherit(self.core.table.stamps(slot));
        }
        self.swap.unpark(self.core, slot, stamps);
        let record = self.core.table.record_mut(slot);
        (record.pool, record.block) = (pool, Some(block));
        if is_unfilled {
            // The block does not have the bytes that were measured, so it must not be packed.
            record.flags = record.flags & !flag::MEASURED | flag::UNFILLED;
        }
        let Record { id, kind, bindings, .. } = *record;
        if bindings > 0 {
            record.expose();
            self.core.follow_page_guard(slot);
        }
        if !self.core.spills() {
            self.swap.copies.remove(self.core, slot);
        } else if self.core.table.record(slot).has(flag::HOST_COPY) {
            self.swap.copies.spare.insert(slot);
        }
        self.note_new_place(slot);
        let (page, offset) = self.core.position_of(slot);
        self.core.events.emit(kind, || Event::Fetched { id, page, offset });
        (0..bindings).for_each(|_| self.core.events.emit(kind, || Event::Bound { id }));
    }

    fn note_new_place(&mut self, slot: Slot) {
        self.core.generations.advance();
        self.core.note_new_place(slot);
        self.core.tell_standing(slot);
    }
}
