//! The table of live allocations. A handle's slot is a row of it.
//!
//! A row is kept small. What few allocations have lives beside it, behind a flag.

use alloc::sync::Arc;
use alloc::vec::Vec;

use hashbrown::HashMap;
use restow_handle::HandleId;
use restow_pools::BlockId;

use super::stamps::{Point, Stamps, StreamId};
use crate::PoolKind;

/// Bits of [`Record::flags`].
pub(crate) mod flag {
    /// Its row of the stamps may not be empty.
    pub(crate) const STAMPED: u8 = 1;
    /// It has [`Extras`](super::Extras).
    pub(crate) const EXTRAS: u8 = 2;
    /// Its extras have a failure or a mapping, which a use must check.
    pub(crate) const GUARDED: u8 = 4;
    /// A batch that is still open has recorded a move of it.
    pub(crate) const MOVING: u8 = 8;
    /// That move must not take effect.
    pub(crate) const CANCELLED: u8 = 16;
    /// Nobody owns it. With `MOVING`, its range and row are freed when that batch closes.
    pub(crate) const FREED: u8 = 32;
    /// It is the staging of a read or write that is under way, and so will soon be freed.
    pub(crate) const TRANSFER: u8 = 64;
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Record {
    pub(crate) id: HandleId,
    pub(crate) size: u64,
    pub(crate) generation: u64,
    /// `None` for size 0.
    pub(crate) block: Option<BlockId>,
    pub(crate) bindings: u32,
    /// The stream that it was requested for.
    pub(crate) stream: Option<StreamId>,
    pub(crate) pool: PoolKind,
    pub(crate) flags: u8,
}

impl Record {
    #[inline]
    pub(crate) fn has(&self, flags: u8) -> bool {
        self.flags & flags != 0
    }

    /// Call before anyone may write it or keep its address: a copy already recorded would be stale.
    #[inline]
    pub(crate) fn cancel_move(&mut self) {
        if self.has(flag::MOVING) {
            self.flags |= flag::CANCELLED;
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Extras {
    pub(crate) label: Option<Arc<str>>,
    pub(crate) failure: Option<Arc<str>>,
    /// The end of the open batch that will clear the failure.
    pub(crate) overwritten_at: Option<Point>,
    /// How many mappings it has, and whether that is one for writing.
    pub(crate) mappings: u32,
    pub(crate) mapped_mut: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Table {
    records: Vec<Record>,
    /// Grows only when something is stamped.
    stamps: Vec<Stamps>,
    no_stamps: Stamps,
    extras: HashMap<u32, Extras>,
    spare: Vec<u32>,
}

/// Doubling would waste up to as much host memory as the rows use.
fn make_room<T>(rows: &mut Vec<T>, len: usize) {
    if len > rows.capacity() {
        rows.reserve_exact(len - rows.len() + len / 8 + 64);
    }
}

impl Table {
    /// The slot that the next `insert` fills.
    #[inline]
    pub(crate) fn next_slot(&self) -> u32 {
        // Four billion allocations take over 600 GiB of host memory, so that runs out first.
        let end = || u32::try_from(self.records.len()).expect("too many live allocations");
        self.spare.last().copied().unwrap_or_else(end)
    }

    #[inline]
    pub(crate) fn insert(&mut self, record: Record) {
        match self.spare.pop() {
            Some(slot) => self.records[slot as usize] = record,
            None => {
                let len = self.records.len() + 1;
                make_room(&mut self.records, len);
                self.records.push(record);
            }
        }
    }

    /// Empties a row, and returns its stamps if it had any.
    #[inline]
    pub(crate) fn remove(&mut self, slot: u32) -> Option<Stamps> {
        let flags = core::mem::replace(&mut self.records[slot as usize].flags, flag::FREED);
        self.spare.push(slot);
        if flags & flag::EXTRAS != 0 {
            self.extras.remove(&slot);
        }
        (flags & flag::STAMPED != 0).then(|| core::mem::take(&mut self.stamps[slot as usize]))
    }

    #[inline]
    pub(crate) fn record(&self, slot: u32) -> &Record {
        &self.records[slot as usize]
    }

    #[inline]
    pub(crate) fn record_mut(&mut self, slot: u32) -> &mut Record {
        &mut self.records[slot as usize]
    }

    pub(crate) fn live(&self) -> impl Iterator<Item = (u32, &Record)> {
        (0..).zip(&self.records).filter(|(_, record)| !record.has(flag::FREED))
    }

    #[inline]
    pub(crate) fn stamps(&self, slot: u32) -> &Stamps {
        self.stamps.get(slot as usize).unwrap_or(&self.no_stamps)
    }

    #[inline]
    pub(crate) fn stamps_mut(&mut self, slot: u32) -> &mut Stamps {
        if slot as usize >= self.stamps.len() {
            make_room(&mut self.stamps, self.records.len());
            self.stamps.resize_with(self.records.len(), Stamps::default);
        }
        self.record_mut(slot).flags |= flag::STAMPED;
        &mut self.stamps[slot as usize]
    }

    pub(crate) fn replace_stamps(&mut self, slot: u32, stamps: Stamps) -> Stamps {
        if stamps.is_empty() && !self.record(slot).has(flag::STAMPED) {
            return stamps;
        }
        core::mem::replace(self.stamps_mut(slot), stamps)
    }

    pub(crate) fn extras(&self, slot: u32) -> Option<&Extras> {
        self.record(slot).has(flag::EXTRAS).then(|| self.extras.get(&slot))?
    }

    pub(crate) fn label(&self, slot: u32) -> Option<Arc<str>> {
        self.extras(slot)?.label.clone()
    }

    pub(crate) fn update_extras(&mut self, slot: u32, change: impl FnOnce(&mut Extras)) {
        let extras = self.extras.entry(slot).or_default();
        change(extras);
        let guarded =
            if extras.failure.is_some() || extras.mappings > 0 { flag::GUARDED } else { 0 };
        let record = self.record_mut(slot);
        record.flags = record.flags & !flag::GUARDED | flag::EXTRAS | guarded;
    }
}
