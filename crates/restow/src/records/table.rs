//! The table of live allocations. A handle's slot is a row of it.
//!
//! A row is kept small. Data that few allocations have lives in side tables, behind a flag. A side
//! table that every allocation could be in is a tree, since a hash table stalls one call each time it doubles.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::iter::successors;
use core::ops::Range;

use hashbrown::HashMap;
use restow_handle::{Handle, HandleId};
use restow_pools::BlockId;
use restow_storage::Memory;

use super::stamps::{Point, Stamps};
use super::tallies::TallyId;
use crate::PoolKind;
use crate::marks::Marks;

/// Bits of [`Record::flags`].
pub(crate) mod flag {
    /// The allocation may have stamps, or count for a stream.
    pub(crate) const ORDERED: u32 = 1;
    /// The allocation has [`Extras`](super::Extras).
    pub(crate) const EXTRAS: u32 = 2;
    /// The allocation has a failure mark or a mapping, which a use must check.
    pub(crate) const RESTRICTED: u32 = 4;
    /// A batch that is still open has recorded a move of the allocation.
    pub(crate) const MOVING: u32 = 8;
    /// That move must not take effect.
    pub(crate) const CANCELLED: u32 = 16;
    /// The allocation has no owner. With `MOVING`, its range and row are freed when that batch closes.
    pub(crate) const FREED: u32 = 32;
    /// The allocation's page is guarded.
    pub(crate) const GUARDED: u32 = 64;
    /// Nobody has had write access, so there are no bytes to keep. Set only with spilling.
    pub(crate) const BLANK: u32 = 1 << 7;
    /// The address was given out to keep, so the bytes may be written at any time.
    pub(crate) const EXPOSED: u32 = 1 << 8;
    /// The allocation has a host copy, which may be stale.
    pub(crate) const HOST_COPY: u32 = 1 << 9;
    /// Nobody has had write access since the host copy was made.
    pub(crate) const SAVED: u32 = 1 << 10;
    /// The policy of spilling follows the allocation.
    pub(crate) const TRACKED: u32 = 1 << 11;
    /// The request was for size 0, and the one byte only gives the allocation an address.
    pub(crate) const EMPTY: u32 = 1 << 12;
    /// The allocation has a block, but its bytes are still only in its host copy.
    pub(crate) const UNFILLED: u32 = 1 << 13;
    /// Nobody has had write access since the allocation's bytes were measured or packed.
    pub(crate) const MEASURED: u32 = 1 << 14;
    /// The row is no allocation, but a [packed copy](crate::records::packed) of one.
    pub(crate) const PACKED_COPY: u32 = 1 << 15;
    /// The allocation has been made larger, and so is likely to be again.
    pub(crate) const GROWS: u32 = 1 << 16;

    /// The flags with which freeing it takes more than freeing its row and its block.
    pub(crate) const PARTICULARS: u32 = ORDERED | EXTRAS | MOVING | GUARDED | HOST_COPY | TRACKED;
}

/// A row of the table. Handles and pools carry it as a plain number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Slot(pub(crate) u32);

impl Slot {
    #[inline]
    fn row(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Record {
    pub(crate) id: HandleId,
    pub(crate) size: u64,
    pub(crate) generation: u64,
    /// `None` for size 0, and while it is parked.
    pub(crate) block: Option<BlockId>,
    pub(crate) bindings: u32,
    /// How many times open operations name it.
    pub(crate) keepers: u32,
    /// The pool that has its block.
    pub(crate) pool: PoolKind,
    /// The pool that reports count it in. It differs while it is parked, and for persistent memory in
    /// an arena.
    pub(crate) kind: PoolKind,
    pub(crate) flags: u32,
}

impl Record {
    #[inline]
    pub(crate) fn has(&self, flags: u32) -> bool {
        self.flags & flags != 0
    }

    /// Whether the row is that of an allocation which has an owner.
    fn is_live(&self) -> bool {
        !self.has(flag::FREED | flag::PACKED_COPY)
    }

    /// The size that its owner sees.
    #[inline]
    pub(crate) fn asked(&self) -> u64 {
        if self.has(flag::EMPTY) { 0 } else { self.size }
    }

    /// Whether a binding or a guard keeps it where it is.
    #[inline]
    pub(crate) fn is_fixed(&self) -> bool {
        self.bindings > 0 || self.has(flag::GUARDED)
    }

    #[inline]
    pub(crate) fn is_parked(&self) -> bool {
        self.pool == PoolKind::Host
    }

    /// Whether its bytes are only in its host copy, or packed.
    #[inline]
    pub(crate) fn is_on_host(&self) -> bool {
        self.is_parked() || self.has(flag::UNFILLED)
    }

    /// Whether it is of a kind that can go to the host.
    pub(crate) fn can_leave(&self) -> bool {
        self.size > 0 && self.kind.memory() == Memory::Device
    }

    /// Whether it can leave the device with no copy.
    pub(crate) fn is_clean(&self) -> bool {
        self.has(flag::UNFILLED)
            || (self.has(flag::BLANK | flag::SAVED) && !self.has(flag::EXPOSED))
    }

    /// Call when a write to its block is submitted, after which the block has its bytes.
    #[inline]
    pub(crate) fn note_filled(&mut self) {
        self.flags &= !flag::UNFILLED;
        self.note_write();
    }

    /// Call before anyone may write it: every copy that was made or recorded would be stale.
    #[inline]
    pub(crate) fn note_write(&mut self) {
        self.flags &= !(flag::BLANK | flag::SAVED | flag::MEASURED);
        self.cancel_move();
    }

    /// Call before anyone gets its address to keep.
    #[inline]
    pub(crate) fn expose(&mut self) {
        self.flags |= flag::EXPOSED;
        self.note_write();
    }

    /// Keeps a move that was recorded from taking effect.
    #[inline]
    pub(crate) fn cancel_move(&mut self) {
        if self.has(flag::MOVING) {
            self.flags |= flag::CANCELLED;
        }
    }
}

/// An allocation's stamps, and the stream that it counts for.
#[derive(Debug, Default)]
pub(crate) struct Ordering {
    pub(crate) stamps: Stamps,
    /// The tally of the stream that it was requested for.
    pub(crate) tally: Option<TallyId>,
}

#[derive(Debug, Default)]
pub(crate) struct Extras {
    pub(crate) label: Option<Arc<str>>,
    pub(crate) marks: Marks,
    /// The end of the open batch that will clear the marks.
    pub(crate) overwritten_at: Option<Point>,
    /// How many mappings it has, and whether that is one for writing.
    pub(crate) mappings: u32,
    pub(crate) mapped_mut: bool,
    /// How many of its bindings are those of captures.
    pub(crate) captures: u32,
}

type Row = (Record, Ordering);

#[derive(Debug)]
pub(crate) struct Table {
    /// A vacant row is [`flag::FREED`], and its `generation` is the number of the next vacant row. A slab would
    /// copy each new record through the stack, which stalls the common request.
    records: Vec<Record>,
    /// The row to fill next, or the length of `records` if none is vacant.
    first_vacant: u32,
    rows_in_use: usize,
    /// Grows only when streams are used.
    orderings: Vec<Ordering>,
    /// The rows past the end of `records`. Handles keep their slots for life, so these are the few
    /// that were left up there when the table last shrank.
    strays: HashMap<Slot, Row>,
    extras: BTreeMap<Slot, Extras>,
    /// The value of a row that has no allocation.
    vacant: Row,
}

impl Table {
    pub(crate) fn new() -> Self {
        let (records, orderings, strays, extras) = Default::default();
        let vacant = Record {
            id: Handle::new().id(),
            size: 0,
            generation: 0,
            block: None,
            bindings: 0,
            keepers: 0,
            pool: PoolKind::Device,
            kind: PoolKind::Device,
            flags: flag::FREED,
        };
        let vacant = (vacant, Ordering::default());
        Self { records, first_vacant: 0, rows_in_use: 0, orderings, strays, extras, vacant }
    }

    /// The slot that the next [`insert`](Self::insert) fills.
    #[inline]
    pub(crate) fn next_slot(&mut self) -> Slot {
        if self.first_vacant as usize == self.records.len() {
            self.append_vacant_row();
        }
        Slot(self.first_vacant)
    }

    #[inline(always)]
    pub(crate) fn insert(&mut self, record: Record) {
        let row = &mut self.records[self.first_vacant as usize];
        self.first_vacant = core::mem::replace(row, record).generation as u32;
        self.rows_in_use += 1;
    }

    /// A slot with no allocation yet, which is the caller's until it [removes](Self::remove) it.
    #[inline]
    pub(crate) fn reserve(&mut self) -> Slot {
        let slot = self.next_slot();
        self.insert(self.vacant.0);
        slot
    }

    /// Adds a vacant row at the end, and takes back the strays that lie in its way.
    #[cold]
    fn append_vacant_row(&mut self) {
        loop {
            if self.records.len() == self.records.capacity() {
                // Doubling would waste up to as much host memory as the rows use.
                self.records.reserve_exact(self.records.len() / 8 + 64);
            }
            // Four billion allocations take over 600 GiB of host memory, so that runs out first.
            let next = self.first_vacant.checked_add(1).expect("too many live allocations");
            let slot = Slot(self.first_vacant);
            self.records.push(Record { generation: next.into(), ..self.vacant.0 });
            let Some((record, ordering)) = self.strays.remove(&slot) else { return };
            self.insert(record);
            *self.ordering_mut(slot) = ordering;
        }
    }

    /// Empties a row, and returns its stamps and stream if it had any.
    #[inline]
    pub(crate) fn remove(&mut self, slot: Slot) -> Option<Ordering> {
        let flags = self.record(slot).flags;
        if flags & flag::EXTRAS != 0 {
            self.extras.remove(&slot);
        }
        let Some(record) = self.records.get_mut(slot.row()) else {
            return self.strays.remove(&slot).map(|(_, ordering)| ordering);
        };
        *record = self.vacant.0;
        self.vacate(slot);
        (flags & flag::ORDERED != 0).then(|| core::mem::take(&mut self.orderings[slot.row()]))
    }

    #[inline(always)]
    fn vacate(&mut self, slot: Slot) {
        let (record, next) = (&mut self.records[slot.row()], self.first_vacant.into());
        (record.flags, record.block, record.generation) = (flag::FREED, None, next);
        self.first_vacant = slot.0;
        self.rows_in_use -= 1;
    }

    /// Empties the row of a transient device allocation whose [particular](flag::PARTICULARS) flags are just
    /// `flags`, and returns its size and block. Leaves any other row as it is.
    #[inline(always)]
    pub(crate) fn remove_if_only(&mut self, slot: Slot, flags: u32) -> Option<(u64, BlockId)> {
        let record @ Record { size, pool, kind, .. } = *self.records.get(slot.row())?;
        let applies =
            record.flags & flag::PARTICULARS == flags && [pool, kind] == [PoolKind::Device; 2];
        let block = record.block.filter(|_| applies)?;
        self.vacate(slot);
        Some((size, block))
    }

    /// The same for an allocation that has stamps or a stream, which it returns too.
    #[inline(always)]
    pub(crate) fn remove_if_only_ordered(
        &mut self,
        slot: Slot,
    ) -> Option<(u64, BlockId, Ordering)> {
        let (size, block) = self.remove_if_only(slot, flag::ORDERED)?;
        Some((size, block, core::mem::take(&mut self.orderings[slot.row()])))
    }

    fn vacant_rows(&self) -> impl Iterator<Item = usize> {
        let next = |&row: &usize| Some(self.records.get(row)?.generation as usize);
        successors(Some(self.first_vacant as usize), next).filter(|&row| row < self.records.len())
    }

    pub(super) fn check_invariants(&self) {
        let vacant = self.vacant_rows().take(self.records.len() + 1);
        let vacant = vacant.inspect(|&row| assert_eq!(self.records[row].flags, flag::FREED));
        assert_eq!(vacant.count() + self.rows_in_use, self.records.len());
    }

    /// Frees the host memory of vacant rows, if they are most of it.
    pub(crate) fn release_spare_rows(&mut self) {
        if self.records.capacity() <= 4 * self.rows_in_use + 1024 {
            return;
        }
        let mut is_vacant = vec![false; self.records.len()];
        self.vacant_rows().for_each(|row| is_vacant[row] = true);
        let kept = self.records.len().min(2 * self.rows_in_use);
        for row in (kept..self.records.len()).filter(|&row| !is_vacant[row]) {
            let ordering = self.orderings.get_mut(row).map(core::mem::take).unwrap_or_default();
            self.strays.insert(Slot(row as u32), (self.records[row], ordering));
        }
        self.records.truncate(kept);
        (self.first_vacant, self.rows_in_use) = (kept as u32, kept);
        (0..kept).rev().filter(|&row| is_vacant[row]).for_each(|row| self.vacate(Slot(row as u32)));
        self.orderings.truncate(kept);
        self.records.shrink_to_fit();
        self.orderings.shrink_to_fit();
        self.strays.shrink_to_fit();
    }

    #[inline]
    pub(crate) fn record(&self, slot: Slot) -> &Record {
        self.records.get(slot.row()).unwrap_or_else(|| &self.stray(slot).0)
    }

    /// `None` if the slot's allocation has been freed, and no other has taken it.
    pub(crate) fn live_record(&self, slot: Slot) -> Option<&Record> {
        Some(self.record(slot)).filter(|record| record.is_live())
    }

    #[inline]
    pub(crate) fn record_mut(&mut self, slot: Slot) -> &mut Record {
        match self.records.get_mut(slot.row()) {
            Some(record) => record,
            None => &mut stray_mut(&mut self.strays, slot).0,
        }
    }

    #[cold]
    fn stray(&self, slot: Slot) -> &Row {
        self.strays.get(&slot).unwrap_or(&self.vacant)
    }

    /// The live allocations, in no order.
    pub(crate) fn live(&self) -> impl Iterator<Item = (Slot, &Record)> {
        let strays = self.strays.iter().map(|(&slot, (record, _))| (slot, record));
        (0..=u32::MAX)
            .map(Slot)
            .zip(&self.records)
            .chain(strays)
            .filter(|(_, record)| record.is_live())
    }

    #[inline]
    pub(crate) fn ordering(&self, slot: Slot) -> &Ordering {
        if slot.row() >= self.records.len() {
            return &self.stray(slot).1;
        }
        self.orderings.get(slot.row()).unwrap_or(&self.vacant.1)
    }

    #[inline(always)]
    pub(crate) fn ordering_mut(&mut self, slot: Slot) -> &mut Ordering {
        self.record_mut(slot).flags |= flag::ORDERED;
        if slot.row() >= self.records.len() {
            return &mut stray_mut(&mut self.strays, slot).1;
        }
        if slot.row() >= self.orderings.len() {
            self.add_orderings(slot);
        }
        &mut self.orderings[slot.row()]
    }

    #[cold]
    fn add_orderings(&mut self, slot: Slot) {
        self.orderings.reserve_exact(self.records.capacity() - self.orderings.len());
        self.orderings
            .resize_with(self.records.capacity().min(slot.row() + 1024), Ordering::default);
    }

    #[inline]
    pub(crate) fn stamps(&self, slot: Slot) -> &Stamps {
        &self.ordering(slot).stamps
    }

    #[inline]
    pub(crate) fn stamps_mut(&mut self, slot: Slot) -> &mut Stamps {
        &mut self.ordering_mut(slot).stamps
    }

    pub(crate) fn replace_stamps(&mut self, slot: Slot, stamps: Stamps) -> Stamps {
        if stamps.is_empty() && !self.record(slot).has(flag::ORDERED) {
            return stamps;
        }
        core::mem::replace(self.stamps_mut(slot), stamps)
    }

    #[inline]
    pub(crate) fn extras(&self, slot: Slot) -> Option<&Extras> {
        self.record(slot).has(flag::EXTRAS).then(|| self.extras.get(&slot))?
    }

    #[inline]
    pub(crate) fn label(&self, slot: Slot) -> Option<&Arc<str>> {
        self.extras(slot)?.label.as_ref()
    }

    #[inline]
    pub(crate) fn clear_marks(&mut self, slot: Slot, span: &Range<u64>) {
        if self.record(slot).has(flag::RESTRICTED) {
            self.update_extras(slot, |extras| extras.marks.clear(span));
        }
    }

    pub(crate) fn update_extras(&mut self, slot: Slot, change: impl FnOnce(&mut Extras)) {
        let extras = self.extras.entry(slot).or_default();
        change(extras);
        let restricted =
            if !extras.marks.is_empty() || extras.mappings > 0 { flag::RESTRICTED } else { 0 };
        let record = self.record_mut(slot);
        record.flags = record.flags & !flag::RESTRICTED | flag::EXTRAS | restricted;
    }
}

#[cold]
fn stray_mut(strays: &mut HashMap<Slot, Row>, slot: Slot) -> &mut Row {
    strays.get_mut(&slot).expect("only a row that is in use is changed")
}
