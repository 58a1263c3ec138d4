//! The allocations and their pieces together. A wish for an allocation becomes a count in each of its
//! pieces, which is all that the [mover](crate::mover) goes by.

use std::ops::Range;

use restow_storage::paging::Paging;

use crate::allocations::{AllocationId, Allocations, Wish};
use crate::piece::{Piece, Sum};
use crate::pieces::Pieces;

pub(crate) struct Table<P: Paging> {
    pub(crate) allocations: Allocations<P::Event>,
    pub(crate) pieces: Pieces<P>,
    can_pack: bool,
}

fn recount(count: &mut u32, (counted, counts): (bool, bool)) {
    *count = *count + u32::from(counts) - u32::from(counted);
}

impl<P: Paging> Table<P> {
    pub(crate) fn new(back_end: &P) -> Self {
        Self {
            allocations: Allocations::new(),
            pieces: Pieces::new(),
            can_pack: back_end.can_pack(),
        }
    }

    /// Adds an allocation that is wanted on the device.
    pub(crate) fn add(&mut self, back_end: &P, addresses: Range<u64>) -> AllocationId {
        let join = |piece: &mut Piece<P>| {
            (piece.owners, piece.keepers) = (piece.owners + 1, piece.keepers + 1);
            piece.wanted_by += 1;
        };
        let behind = back_end.pieces_behind(addresses.clone()).into_iter();
        let rows = behind.map(|id| self.pieces.change_by_id((id, back_end), join)).collect();
        let id = self.allocations.add(addresses, rows);
        let allocation = self.allocations.get_mut(id);
        (allocation.keeps_bytes, allocation.wish.plain) = (true, true);
        id
    }

    /// Takes an allocation out of its pieces. `unfinished_free` is [for those](Piece::unfinished_free).
    pub(crate) fn free(&mut self, id: AllocationId, unfinished_free: Option<u64>) {
        self.allocations.unlist(id);
        let allocation = self.allocations.get_mut(id);
        // Another thread's launch may still name it, through a stale pointer that it will not follow.
        (allocation.is_freed, allocation.is_open) = (true, true);
        for row in std::mem::take(&mut allocation.pieces) {
            self.pieces.change(row, |piece| {
                piece.stamps.add_all(&allocation.stamps);
                piece.unfinished_free = unfinished_free;
                piece.owners -= 1;
                recount(&mut piece.keepers, (allocation.keeps_bytes, false));
                recount(&mut piece.wanted_by, (allocation.wish.plain, false));
                recount(&mut piece.packed_by, (allocation.wish.packed, false));
            });
        }
        self.drop_if_unused(id);
    }

    /// Ends one call's hold on an allocation.
    pub(crate) fn release(&mut self, id: AllocationId) {
        self.allocations.get_mut(id).launches -= 1;
        self.drop_if_unused(id);
    }

    fn drop_if_unused(&mut self, id: AllocationId) {
        if self.allocations.get(id).is_freed && self.allocations.get(id).launches == 0 {
            self.allocations.remove(id);
        }
    }

    /// Changes where an allocation should be. If it is plain no longer, its pieces may leave once its
    /// known uses have finished, and they leave packed if it `packs`.
    pub(crate) fn set_wish(&mut self, id: AllocationId, wish: Wish, packs: bool) {
        let allocation = self.allocations.get_mut(id);
        let old = std::mem::replace(&mut allocation.wish, wish);
        let stamps = (old.plain && !wish.plain).then(|| std::mem::take(&mut allocation.stamps));
        allocation.is_open &= wish.plain;
        allocation.left_packed = if old.plain { wish.packed } else { allocation.left_packed };
        for &row in allocation.pieces.iter().filter(|_| old != wish) {
            self.pieces.change(row, |piece| {
                recount(&mut piece.wanted_by, (old.plain, wish.plain));
                recount(&mut piece.packed_by, (old.packed, wish.packed));
                if let Some(stamps) = &stamps {
                    piece.stamps.add_all(stamps);
                    piece.packs = packs && self.can_pack;
                }
            });
        }
    }

    /// Says whether an allocation's bytes matter. A piece in which none do leaves with no copy.
    pub(crate) fn set_keeps_bytes(&mut self, id: AllocationId, keeps: bool) {
        let kept = std::mem::replace(&mut self.allocations.get_mut(id).keeps_bytes, keeps);
        if kept != keeps {
            self.change_pieces(id, |piece| recount(&mut piece.keepers, (kept, keeps)));
        }
    }

    pub(crate) fn change_pieces(&mut self, id: AllocationId, change: impl Fn(&mut Piece<P>)) {
        self.allocations.get(id).pieces.iter().for_each(|&row| self.pieces.change(row, &change));
    }

    pub(crate) fn pieces_of(&self, id: AllocationId) -> impl Iterator<Item = &Piece<P>> {
        self.allocations.get(id).pieces.iter().map(|&row| &self.pieces[row])
    }

    /// The part of [`Sum::Away`] whose bytes only these allocations keep.
    pub(crate) fn away_only_for(&self, ids: impl IntoIterator<Item = AllocationId>) -> u64 {
        let keeping =
            ids.into_iter().map(|id| self.allocations.get(id)).filter(|it| it.keeps_bytes);
        let mut rows: Vec<_> = keeping.flat_map(|it| &it.pieces).copied().collect();
        rows.sort_unstable();
        let pieces = rows.chunk_by(usize::eq).map(|same| (&self.pieces[same[0]], same.len()));
        let alone = pieces.filter(|&(piece, keepers)| piece.keepers as usize == keepers);
        alone.map(|(piece, _)| piece.shares()[Sum::Away as usize]).sum()
    }

    /// Whether an allocation is wanted, and not open yet.
    pub(crate) fn is_awaited(&self, id: AllocationId) -> bool {
        self.allocations.get(id).wish.plain && !self.allocations.get(id).is_open
    }

    /// Whether an allocation lacks only its mappings.
    pub(crate) fn can_open(&self, id: AllocationId) -> bool {
        self.is_awaited(id) && self.pieces_of(id).all(Piece::is_settled)
    }
}
