//! Finds the pieces of a [host copy](super::copies) in the host pool, and frees them again.

use alloc::vec::Vec;
use core::ops::Range;

use restow_pools::{BlockId, Fit, Reach};
use restow_storage::{Storage, StorageRange};

use super::copies::HostCopy;
use crate::PoolKind;
use crate::error::Result;
use crate::state::{Mover, Patience, Placed, Slot, Stamps, State, flag};

/// A piece of this size crosses the link at its full rate.
const LARGEST_PIECE: u64 = 16 << 20;
/// A piece that finds no room is halved, down to this.
const SMALLEST_PIECE: u64 = 64 << 10;

/// How much a copy to the host is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Need {
    /// The allocation is about to leave.
    Now,
    /// It may leave soon. Nothing is dropped or waited for to make room.
    Later,
}

impl<S: Storage> State<S> {
    /// The pieces of an allocation's host copy, in order. None if it has no copy.
    pub(crate) fn host_pieces(&self, slot: Slot) -> impl Iterator<Item = StorageRange> {
        let pieces = self.spill.copies.all.get(&slot).into_iter().flat_map(|copy| &copy.pieces);
        pieces.filter_map(|&(block, size)| {
            Some(StorageRange { size, ..self.pools.get(PoolKind::Host)?.range(block) })
        })
    }

    /// The ranges that hold some bytes of an allocation, on the device or parked, in order.
    pub(crate) fn ranges_of(&self, slot: Slot, bytes: &Range<u64>) -> Vec<StorageRange> {
        let on_device = self.range(slot).ok();
        let pieces = on_device.into_iter().chain(self.host_pieces(slot));
        let mut piece_end = 0;
        let parts = pieces.map_while(|piece| {
            let piece_start = piece_end;
            piece_end += piece.size;
            let (start, end) = (bytes.start.max(piece_start), bytes.end.min(piece_end));
            let offset = piece.offset + (start - piece_start);
            (piece_start < bytes.end)
                .then(|| StorageRange::new(piece.page, offset, end.saturating_sub(start)))
        });
        parts.filter(|part| part.size > 0).collect()
    }

    /// Gives an allocation on the device host memory for its bytes. Says whether it has some now.
    pub(super) fn add_host_copy(&mut self, slot: Slot, need: Need) -> Result<bool> {
        if self.core.table.record(slot).has(flag::HOST_COPY) {
            return Ok(true);
        }
        if self.pools.get(PoolKind::Host).is_none() {
            self.make_pool(PoolKind::Host)?;
        }
        let mut copy = HostCopy::default();
        let is_whole =
            self.add_pieces(&mut copy, self.padded(self.core.table.record(slot).size), need);
        if is_whole == Ok(true) {
            self.spill.copies.all.insert(slot, copy);
            self.core.table.record_mut(slot).flags |= flag::HOST_COPY;
        } else {
            self.free_pieces(copy);
        }
        is_whole
    }

    fn add_pieces(&mut self, copy: &mut HostCopy, mut bytes: u64, need: Need) -> Result<bool> {
        let alignment = self.core.storage.limits().alignment;
        let largest = LARGEST_PIECE.max(alignment).min(self.pools.of(PoolKind::Host).max_size());
        let mut most = largest;
        while bytes > 0 {
            let size = bytes.min(most);
            if let Some(piece) = self.take_piece(size)? {
                let range = self.pools.of(PoolKind::Host).range(piece);
                copy.stamps.inherit(&self.core.busy.take(range));
                copy.pieces.push((piece, size));
                bytes -= size;
            } else if size > SMALLEST_PIECE.max(alignment) {
                most = (size / 2).next_multiple_of(alignment);
            } else if need == Need::Now && self.drop_spare_copies(bytes)? {
                most = largest;
            } else {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn take_piece(&mut self, size: u64) -> Result<Option<BlockId>> {
        let piece =
            self.with_host(PoolKind::Host, &mut Mover::None, Patience::Overlap, |pool, host| {
                pool.reserve(Fit::new(size), Reach::Limit, host)
            });
        piece.map(Option::flatten)
    }

    /// Drops about `bytes` of the copies that nothing depends on. Says whether there were any.
    fn drop_spare_copies(&mut self, bytes: u64) -> Result<bool> {
        if self.core.is_patient() {
            let mut retiring = Stamps::default();
            let pages = self.core.pages.retiring_beside(PoolKind::Host);
            pages.for_each(|(_, stamps)| retiring.inherit(stamps));
            self.core.await_now(&retiring)?;
        }
        let mut dropped = 0;
        while dropped < bytes
            && let Some(slot) = self.spill.copies.spare.pop_first()
        {
            dropped += self.core.table.record(slot).size;
            self.drop_host_copy(slot);
        }
        Ok(dropped > 0)
    }

    /// Frees the host copies of what has been written since it was saved.
    pub(crate) fn drop_stale_copies(&mut self) {
        let spare = self.spill.copies.spare.iter().copied();
        let stale: Vec<_> = spare.filter(|&it| !self.core.table.record(it).is_clean()).collect();
        stale.into_iter().for_each(|slot| self.drop_host_copy(slot));
    }

    /// Frees the host copy of an allocation that is not parked, if it has one.
    pub(super) fn drop_host_copy(&mut self, slot: Slot) {
        if let Some(copy) = self.spill.copies.all.remove(&slot) {
            self.spill.copies.spare.remove(&slot);
            self.core.table.record_mut(slot).flags &= !(flag::HOST_COPY | flag::SAVED);
            self.free_pieces(copy);
        }
    }

    fn free_pieces(&mut self, HostCopy { pieces, stamps }: HostCopy) {
        for (block, _) in pieces {
            self.unplace(Placed { pool: PoolKind::Host, block, stamps: stamps.clone() });
        }
    }
}
