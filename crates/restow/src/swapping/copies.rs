//! Host copies: the host memory that holds an allocation's bytes.
//!
//! A copy is a list of pieces, so the host pool never has to move anything to use all of its cap.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;

use restow_pools::{BlockId, Fit, Reach};
use restow_storage::{Storage, StorageRange};

use crate::PoolKind;
use crate::call::{Call, Step};
use crate::pooling::host::{Terms, lend};
use crate::records::{Core, Placed, Slot, Stamps, flag};

/// A piece of this size crosses the link at its full rate.
const LARGEST_PIECE: u64 = 16 << 20;
/// A piece that finds no room is halved down to this, before any other copy is dropped for it. Using
/// smaller holes first would cut the host's memory ever finer, until a trip takes thousands of copies.
const FAIR_PIECE: u64 = 4 << 20;
/// The smallest piece, unless an allocation must leave and pieces share pages.
const SMALL_PIECE: u64 = 64 << 10;

#[derive(Debug, Default)]
pub(super) struct HostCopy {
    /// Each with the bytes that it holds, which may be fewer than its block has.
    pieces: Vec<(BlockId, u64)>,
    /// The transfers that touch the pieces, while the allocation is on the device.
    pub(super) stamps: Stamps,
}

impl HostCopy {
    pub(super) fn ranges<S: Storage>(&self, core: &Core<S>) -> impl Iterator<Item = StorageRange> {
        self.pieces.iter().filter_map(|&(block, size)| {
            Some(StorageRange { size, ..core.pools.get(PoolKind::Host)?.range(block) })
        })
    }

    pub(super) fn free<S: Storage>(self, core: &mut Core<S>) {
        for (block, _) in self.pieces {
            core.free_block(Placed { pool: PoolKind::Host, block, stamps: self.stamps.clone() });
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Copies {
    all: BTreeMap<Slot, HostCopy>,
    /// The copies of allocations that are on the device, plain or packed. These can be dropped for room, unless the
    /// allocation is unfilled.
    pub(super) spare: BTreeSet<Slot>,
}

impl Copies {
    pub(crate) fn stamps_mut(&mut self, slot: Slot) -> &mut Stamps {
        &mut self.all.get_mut(&slot).expect("the allocation has a host copy").stamps
    }

    /// The same, if the allocation has a host copy that is not packed.
    pub(super) fn plain_stamps_mut<S: Storage>(
        &mut self,
        core: &Core<S>,
        slot: Slot,
    ) -> Option<&mut Stamps> {
        let copy = self.all.get_mut(&slot).filter(|_| core.packed.form(slot).on_host.is_none());
        copy.map(|copy| &mut copy.stamps)
    }

    /// The pieces of an allocation's host copy, in order. There are none if it has no copy.
    pub(super) fn pieces<S: Storage>(
        &self,
        core: &Core<S>,
        slot: Slot,
    ) -> impl Iterator<Item = StorageRange> {
        self.all.get(&slot).into_iter().flat_map(|copy| copy.ranges(core))
    }

    /// Gives an allocation on the device host memory for its bytes, or for a `packed` size of them, and says
    /// whether there was room.
    pub(super) fn add<S: Storage>(
        &mut self,
        core: &mut Core<S>,
        call: &mut Call<S>,
        (slot, packed): (Slot, Option<u64>),
        is_leaving: bool,
    ) -> Step<bool> {
        let record = *core.table.record(slot);
        if record.has(flag::HOST_COPY) && core.packed.form(slot).on_host == packed {
            return Ok(true);
        }
        self.remove(core, slot);
        let copy = self.reserve(core, call, packed.unwrap_or(record.size), is_leaving)?;
        Ok(copy.map(|copy| self.replace(core, slot, copy, packed)).is_some())
    }

    /// Makes `copy` the host copy of an allocation, in place of any other. It may hold a `packed` size.
    pub(super) fn replace<S: Storage>(
        &mut self,
        core: &mut Core<S>,
        slot: Slot,
        copy: HostCopy,
        packed: Option<u64>,
    ) {
        self.remove(core, slot);
        self.all.insert(slot, copy);
        core.table.record_mut(slot).flags |= flag::HOST_COPY;
        core.packed.change(slot, |form| form.on_host = packed);
    }

    /// Host memory for `size` bytes, if there is room. For bytes that are leaving, spare copies are dropped to
    /// make that room.
    pub(super) fn reserve<S: Storage>(
        &mut self,
        core: &mut Core<S>,
        call: &mut Call<S>,
        size: u64,
        is_leaving: bool,
    ) -> Step<Option<HostCopy>> {
        let (mut copy, mut bytes) = (HostCopy::default(), core.padded(size));
        let alignment = core.storage.limits().alignment;
        let pool = core.pools.make(PoolKind::Host, &core.config, core.storage.limits())?;
        let largest = LARGEST_PIECE.max(alignment).min(pool.max_size());
        let uses_crumbs = is_leaving && core.storage.limits().plain_readback;
        let (smallest, mut most) =
            (if uses_crumbs { alignment } else { SMALL_PIECE.max(alignment) }, largest);
        let mut add_pieces = || -> Step<bool> {
            while bytes > 0 {
                let size = bytes.min(most);
                let piece = lend(core, call, PoolKind::Host, Terms::STILL, |pool, host| {
                    pool.reserve(Fit::new(size), Reach::Limit, host)
                })?;
                let may_drop = is_leaving && size <= FAIR_PIECE;
                if let Some(piece) = piece.flatten() {
                    let range = core.pools.of(PoolKind::Host).range(piece);
                    copy.stamps.inherit(&core.busy.take(range));
                    copy.pieces.push((piece, size));
                    bytes -= size;
                } else if may_drop && self.drop_spares(core, call, bytes)? {
                    most = largest;
                } else if size > smallest {
                    most = size.next_power_of_two() / 2;
                } else {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        match add_pieces() {
            Ok(true) => Ok(Some(copy)),
            refused => {
                copy.free(core);
                refused.map(|_| None)
            }
        }
    }

    /// Drops about `bytes` of the copies that nothing depends on, and says whether there were any.
    fn drop_spares<S: Storage>(
        &mut self,
        core: &mut Core<S>,
        call: &Call<S>,
        bytes: u64,
    ) -> Step<bool> {
        let retiring = core.pages.retiring_beside(PoolKind::Host).map(|(_, work)| work);
        call.wait_if_patient(core, &Stamps::after(retiring))?;
        let mut dropped = 0;
        while dropped < bytes
            && let Some(&slot) =
                self.spare.iter().find(|&&slot| !core.table.record(slot).has(flag::UNFILLED))
        {
            dropped += core.table.record(slot).size;
            self.remove(core, slot);
        }
        Ok(dropped > 0)
    }

    /// The allocations whose blocks are unfilled.
    pub(crate) fn unfilled<S: Storage>(&self, core: &Core<S>) -> Vec<Slot> {
        self.spare.iter().copied().filter(|&it| core.table.record(it).has(flag::UNFILLED)).collect()
    }

    /// Frees the copies of the allocations that have been written since they were saved.
    pub(crate) fn drop_stale<S: Storage>(&mut self, core: &mut Core<S>) {
        let spare = self.spare.iter().copied();
        let stale: Vec<_> = spare.filter(|&slot| !core.table.record(slot).is_clean()).collect();
        stale.into_iter().for_each(|slot| self.remove(core, slot));
    }

    /// Frees the host copy of an allocation that has its bytes on the device, if it has one.
    pub(crate) fn remove<S: Storage>(&mut self, core: &mut Core<S>, slot: Slot) {
        if let Some(copy) = self.all.remove(&slot) {
            self.spare.remove(&slot);
            core.table.record_mut(slot).flags &= !(flag::HOST_COPY | flag::SAVED);
            core.packed.change(slot, |form| form.on_host = None);
            copy.free(core);
        }
    }
}
