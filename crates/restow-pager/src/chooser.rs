//! Asks the policy where allocations should be, and turns its answers into wishes in the [`Table`].

use std::time::Duration;

use restow_residency::{Hold, Key, Operand, Packing, Residency, Room, Standing, Status, Victims};
use restow_storage::paging::Paging;

use crate::allocations::{AllocationId, Stay, Wish};
use crate::piece::{Piece, Place, Queue, Sum};
use crate::table::Table;

/// So many bytes are unpacked ahead, which hides the delays of the mover and of the driver's mappings.
const UNPACKED_AHEAD: u64 = 128 << 20;
/// So many bytes may be on their way out to make room for allocations to come. That keeps the link busy.
const LEAVING_AHEAD: u64 = 128 << 20;
/// The room for pieces that are packed only to cross the link, and the most of the limit that this is.
const ROOM_TO_CROSS: u64 = 64 << 20;
const ROOM_TO_CROSS_FRACTION: u64 = 16;

const AWAY: Wish = Wish { plain: false, packed: false };
const PLAIN: Wish = Wish { plain: true, packed: false };
const PACKED: Wish = Wish { plain: false, packed: true };

pub(crate) struct Chooser {
    residency: Residency,
    /// What the policy has been told of packing, if that is allowed. It follows the largest piece so far.
    packing: Option<Packing>,
    /// Allocations that are being packed. The policy is told their sizes once those are known.
    unmeasured: Vec<AllocationId>,
    /// Allocations that are wanted ahead of need, and are to be opened when they have arrived.
    pub(crate) early: Vec<AllocationId>,
    /// Whether anything has had to give up its place.
    pub(crate) has_evicted: bool,
}

impl Chooser {
    pub(crate) fn new() -> Self {
        let mut residency = Residency::new();
        residency.foresee_growth();
        let (packing, unmeasured, early, has_evicted) = Default::default();
        Self { residency, packing, unmeasured, early, has_evicted }
    }

    pub(crate) fn allow_packing(&mut self, is_timed: bool) {
        let remaps = self.packing.map_or(Some(0), |packing| packing.remaps);
        let packing = Packing { unpack_ahead: UNPACKED_AHEAD, is_timed, remaps, smallest: 0 };
        self.residency.allow_packing(*self.packing.insert(packing));
    }

    pub(crate) fn note_time(&mut self, worked: Duration, waited: Duration) {
        self.residency.note_time(worked, waited);
    }

    /// Lets the policy choose an allocation.
    pub(crate) fn follow<P: Paging>(&mut self, table: &Table<P>, id: AllocationId) {
        let piece = table.pieces_of(id).next().map(|piece| piece.id.size);
        if let Some(packing) = self.packing.as_mut().filter(|packing| piece > packing.remaps) {
            packing.remaps = piece;
            self.residency.allow_packing(*packing);
        }
        self.residency.add(id.key(), table.allocations.get(id).size(), standing(table, id));
    }

    /// Keeps the policy from choosing an allocation.
    pub(crate) fn forget(&mut self, id: AllocationId) {
        self.residency.remove(id.key());
        self.unmeasured.retain(|&it| it != id);
        self.early.retain(|&it| it != id);
    }

    pub(crate) fn note_launch<P: Paging>(&mut self, table: &Table<P>, operands: &[AllocationId]) {
        let ranked =
            operands.iter().filter(|&&it| table.allocations.get(it).stay == Stay::WhileNamed);
        self.residency
            .note_operation(ranked.map(|it| Operand { key: it.key(), is_written: false }));
    }

    /// Wants an allocation plain. Its packed copy stays too, if that is likely to remain good.
    pub(crate) fn want<P: Paging>(&mut self, table: &mut Table<P>, id: AllocationId) {
        let allocation = table.allocations.get(id);
        if !allocation.wish.plain {
            let has_changed = table.pieces_of(id).all(|piece| piece.had_changed == Some(true));
            let packed = self.residency.is_packing() && allocation.left_packed && !has_changed;
            self.wish(table, id, Wish { plain: true, packed });
            self.residency.set_rewritten(id.key(), has_changed);
        }
    }

    /// Wants an allocation on the host.
    pub(crate) fn send_away<P: Paging>(&mut self, table: &mut Table<P>, id: AllocationId) {
        self.wish(table, id, AWAY);
    }

    /// Wants an allocation on the device with no packed copy.
    pub(crate) fn keep_plain<P: Paging>(&mut self, table: &mut Table<P>, id: AllocationId) {
        self.wish(table, id, PLAIN);
    }

    fn wish<P: Paging>(&mut self, table: &mut Table<P>, id: AllocationId, wish: Wish) {
        table.set_wish(id, wish, wish.packed || self.residency.crosses_packed());
        self.residency.set_standing(id.key(), standing(table, id));
    }

    fn room<P: Paging>(&self, table: &Table<P>, limit: u64) -> Room {
        let [plain, packed, on_host] =
            [Sum::Plain, Sum::Packed, Sum::AwayAsStored].map(|sum| table.pieces.sum(sum));
        let reserve = ROOM_TO_CROSS.min(limit / ROOM_TO_CROSS_FRACTION);
        let reserve = if self.residency.crosses_packed() { reserve } else { 0 };
        let used = plain + packed;
        Room { limit, reserve, used, packed, on_host, overlaps_copies: true, ..Room::default() }
    }

    /// Evicts until all that is wanted fits a limit.
    pub(crate) fn make_room<P: Paging>(&mut self, table: &mut Table<P>, limit: u64) {
        let victims = self.residency.make_room(self.room(table, limit), 0, status_in(table));
        self.evict(table, victims);
    }

    /// Evicts about so many bytes. False if nothing may leave.
    pub(crate) fn evict_bytes<P: Paging>(&mut self, table: &mut Table<P>, bytes: u64) -> bool {
        let victims = self.residency.choose_victims(bytes, status_in(table));
        let has_any = victims.bytes > 0;
        self.evict(table, victims);
        has_any
    }

    pub(crate) fn can_evict<P: Paging>(&mut self, table: &Table<P>) -> bool {
        self.residency.choose_victims(1, status_in(table)).bytes > 0
    }

    /// Fetches what will be used soon, and makes room for what will be allocated soon.
    pub(crate) fn plan_ahead<P: Paging>(&mut self, table: &mut Table<P>, limit: u64) {
        while let Some(fetch) = self.residency.next_fetch(self.room(table, limit)) {
            let (room, id) = (self.room(table, limit), AllocationId::of(fetch.key));
            let Some(victims) = self.residency.make_room_ahead(room, fetch, status_in(table))
            else {
                self.residency.postpone(fetch);
                continue;
            };
            self.evict(table, victims);
            self.residency.note_fetched_ahead(fetch);
            if fetch.standing == Standing::Packed {
                self.wish(table, id, PACKED);
            } else {
                self.want(table, id);
                self.early.push(id);
            }
        }
        let most = LEAVING_AHEAD.saturating_sub(table.pieces.sum(Sum::Leaving));
        let victims =
            self.residency.make_room_for_growth(self.room(table, limit), most, status_in(table));
        self.evict(table, victims);
    }

    fn evict<P: Paging>(&mut self, table: &mut Table<P>, victims: Victims) {
        self.has_evicted |= victims.bytes > 0;
        for id in victims.to_keep_plain.into_iter().map(AllocationId::of) {
            self.wish(table, id, PLAIN);
        }
        for id in victims.to_pack.into_iter().map(AllocationId::of) {
            self.wish(table, id, PACKED);
            self.unmeasured.push(id);
        }
        for id in victims.keys.into_iter().map(AllocationId::of) {
            self.wish(table, id, AWAY);
        }
    }

    /// Tells the policy the sizes that have been measured, and makes room if they are more than it expected.
    pub(crate) fn note_measures<P: Paging>(&mut self, table: &mut Table<P>, limit: u64) {
        let is_pending =
            |it: &Piece<P>| it.place == Place::Travelling || it.queue() == Some(Queue::Leaving);
        let is_measured = |&mut id: &mut _| !table.pieces_of(id).any(is_pending);
        let measured: Vec<_> = self.unmeasured.extract_if(.., is_measured).collect();
        let mut needs_room = false;
        for id in measured {
            let (allocation, expected) =
                (table.allocations.get(id), self.residency.packed_size(id.key()));
            // Its first and last pieces may reach past it.
            let saved: u64 = table.pieces_of(id).map(|it| it.id.size - it.stored_size()).sum();
            let size = allocation.size().saturating_sub(saved);
            needs_room |= size > expected;
            if !self.residency.set_packed_size(id.key(), size) && allocation.wish == PACKED {
                self.wish(table, id, PLAIN);
            }
        }
        if needs_room {
            self.make_room(table, limit);
        }
    }
}

fn standing<P: Paging>(table: &Table<P>, id: AllocationId) -> Standing {
    match table.allocations.get(id).wish {
        AWAY if table.allocations.get(id).left_packed => Standing::PackedOnHost,
        AWAY => Standing::OnHost,
        PLAIN if seems_dirty(table, id) => Standing::Dirty,
        PLAIN => Standing::Clean,
        PACKED => Standing::Packed,
        _ => Standing::Unpacked,
    }
}

/// Goes by most of its pieces, since those at its ends may change through its neighbours.
fn seems_dirty<P: Paging>(table: &Table<P>, id: AllocationId) -> bool {
    let dirty = table.pieces_of(id).filter(|piece| piece.seems_dirty()).count();
    2 * dirty > table.pieces_of(id).count()
}

/// Answers the policy's questions about an allocation.
fn status_in<P: Paging>(table: &Table<P>) -> impl Fn(Key) -> Status {
    |key| {
        let id = AllocationId::of(key);
        let hold = if table.allocations.get(id).launches > 0 { Hold::Brief } else { Hold::None };
        Status { standing: standing(table, id), hold }
    }
}
