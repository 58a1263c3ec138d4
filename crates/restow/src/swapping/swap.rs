//! The record of what is on the host, and where each parked allocation belongs.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;
use core::ops::Range;

use restow_pools::{BlockId, Fit};
use restow_storage::{PageId, Storage, StorageRange};

use super::copies::Copies;
use super::link::Link;
use super::measures::Measures;
use super::scratch::Scratch;
use crate::PoolKind;
use crate::records::{Core, Placed, Slot, Stamps, flag};

/// Why an allocation left the device, which decides when it comes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    /// To make room. It comes back for an operation that needs it.
    Cold,
    /// For a sleep or a trade. It also comes back at a wake.
    Asleep,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Parked {
    /// The pool that it left, and the request that would get it a block there.
    pub(crate) pool: PoolKind,
    pub(crate) fit: Fit,
    pub(crate) reason: Reason,
    /// The [position](Core::position) that it had.
    pub(crate) left: (u64, u64),
    /// The pinned block that it must come back to, because a capture has its address.
    pub(crate) anchor: Option<BlockId>,
}

/// An arena that holds only anchors. Its pool keeps it guarded, while its memory goes back to the driver.
#[derive(Debug)]
pub(crate) struct SleepingArena {
    pub(crate) page: PageId,
    /// The work that must pass before the memory goes.
    pub(crate) work: Stamps,
    /// The sizes of the pieces that have gone.
    pub(crate) pieces: Vec<u64>,
}

/// The merging of the compact layout's small pages, whose ends waste the room that packing frees.
#[derive(Debug, Default)]
pub(crate) struct Merging {
    /// The size of the new pages, while a merge is due.
    pub(crate) page_size: Option<u64>,
    /// Whether room for the first of them has been made.
    pub(crate) has_room: bool,
    /// No further merge is due before this many bytes have crossed the link in all.
    pub(crate) not_before: u64,
}

pub(crate) struct Swap<S: Storage> {
    pub(crate) parked: BTreeMap<Slot, Parked>,
    /// The sizes of the parked allocations, by the pool that they left.
    pub(crate) parked_bytes: [u64; PoolKind::ALL.len()],
    /// Those that a trade has parked in a manager that does not spill. They come back as soon as a call has room.
    pub(crate) traded: BTreeSet<Slot>,
    /// The bytes that were parked for trades since the last cleanup.
    pub(crate) traded_bytes: u64,
    pub(crate) sleeping_arenas: Vec<SleepingArena>,
    pub(crate) copies: Copies,
    pub(crate) link: Link<S>,
    pub(crate) measures: Measures,
    pub(crate) scratch: Scratch,
    pub(crate) merging: Merging,
}

impl<S: Storage> Swap<S> {
    pub(crate) fn new() -> Self {
        Self {
            parked: BTreeMap::new(),
            parked_bytes: [0; _],
            traded: BTreeSet::new(),
            traded_bytes: 0,
            sleeping_arenas: Vec::new(),
            copies: Copies::default(),
            link: Link::new(),
            measures: Measures::default(),
            scratch: Scratch::default(),
            merging: Merging::default(),
        }
    }

    /// The ranges that hold some `bytes` of an allocation, on the device or on the host, in order.
    pub(crate) fn ranges_of(
        &self,
        core: &Core<S>,
        slot: Slot,
        bytes: &Range<u64>,
    ) -> Vec<StorageRange> {
        let block = core.range(slot).ok().filter(|_| !core.table.record(slot).is_on_host());
        let mut piece_end = 0;
        let parts = block.into_iter().chain(self.copies.pieces(core, slot)).map_while(|piece| {
            let piece_start = piece_end;
            piece_end += piece.size;
            let (start, end) = (bytes.start.max(piece_start), bytes.end.min(piece_end));
            let offset = piece.offset + (start - piece_start);
            (piece_start < bytes.end)
                .then(|| StorageRange::new(piece.page, offset, end.saturating_sub(start)))
        });
        parts.filter(|part| part.size > 0).collect()
    }

    /// The allocations that a wake brings back.
    pub(crate) fn asleep(&self) -> impl Iterator<Item = (Slot, &Parked)> {
        self.parked.iter().filter(|it| it.1.reason == Reason::Asleep).map(|(&slot, it)| (slot, it))
    }

    /// Counts an allocation as parked. It takes the stamps of a plain host copy, and its old ones are returned.
    pub(super) fn park(&mut self, core: &mut Core<S>, slot: Slot, parked: Parked) -> Stamps {
        let size = core.table.record(slot).size;
        self.parked.insert(slot, parked);
        self.parked_bytes[parked.pool as usize] += size;
        if core.packed.form(slot).copy.is_none() {
            self.copies.spare.remove(&slot);
        }
        core.tallies.by_pool[PoolKind::Host as usize].add(size);
        let stamps = self.copies.plain_stamps_mut(core, slot).map(core::mem::take);
        core.table.replace_stamps(slot, stamps.unwrap_or_default())
    }

    /// Undoes [`park`](Self::park), for an allocation that was freed or has come back with `stamps`.
    pub(super) fn unpark(&mut self, core: &mut Core<S>, slot: Slot, stamps: Stamps) {
        let size = core.table.record(slot).size;
        let parked = self.parked.remove(&slot).expect("the allocation is parked");
        self.parked_bytes[parked.pool as usize] -= size;
        self.traded.remove(&slot);
        core.tallies.by_pool[PoolKind::Host as usize].remove(size);
        let old = core.table.replace_stamps(slot, stamps);
        if let Some(stamps) = self.copies.plain_stamps_mut(core, slot) {
            *stamps = old;
        }
    }

    /// Frees the anchor of a parked allocation whose last capture has been dropped.
    pub(crate) fn drop_anchor(&mut self, core: &mut Core<S>, slot: Slot) {
        if let Some(parked) = self.parked.get_mut(&slot)
            && let Some(block) = parked.anchor.take()
        {
            core.pools.of(parked.pool).unpin(block);
            let stamps = core.table.stamps(slot).clone();
            core.free_block(Placed { pool: parked.pool, block, stamps });
        }
    }

    /// Forgets an allocation that nobody owns, and frees its host copy.
    pub(crate) fn forget(&mut self, core: &mut Core<S>, slot: Slot) {
        if core.table.record(slot).is_parked() {
            self.unpark(core, slot, Stamps::default());
        }
        self.copies.remove(core, slot);
        core.packed.forget(slot);
    }

    /// Walks every allocation.
    pub(crate) fn check_invariants(&self, core: &Core<S>) {
        let mut parked_bytes = 0;
        for (slot, record) in core.table.live() {
            let parked = self.parked.get(&slot);
            assert_eq!(record.is_parked(), parked.is_some());
            assert!(parked.is_none_or(|it| it.anchor.is_some() == record.is_fixed()));
            assert!(!(record.is_parked() && record.block.is_some()));
            assert!(!(record.has(flag::UNFILLED) && record.has(flag::MEASURED)));
            let copied: u64 = self.copies.pieces(core, slot).map(|piece| piece.size).sum();
            assert_eq!(copied > 0, record.has(flag::HOST_COPY));
            let form = core.packed.form(slot);
            let needs_copy =
                (record.is_on_host() && form.copy.is_none()) || record.has(flag::SAVED);
            assert!(copied >= form.on_host.unwrap_or(record.size) || !needs_copy);
            assert!(copied > 0 || form.on_host.is_none());
            assert_eq!(
                self.copies.spare.contains(&slot),
                copied > 0 && (!record.is_parked() || form.copy.is_some())
            );
            parked_bytes += if record.is_parked() { record.size } else { 0 };
        }
        assert_eq!(parked_bytes, self.parked_bytes.iter().sum());
        assert_eq!(parked_bytes, core.tallies.parked());
    }
}
