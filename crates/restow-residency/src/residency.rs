//! The decisions: what is packed, what leaves, what is saved ahead, and what is fetched next.

use alloc::vec::Vec;
use core::time::Duration;

use crate::ahead::Fetch;
use crate::allocation::{Key, Operand, Standing, Status};
use crate::forecast::Forecast;
use crate::history::Role;
use crate::outlook::Outlook;
use crate::packing::Packing;
use crate::room::Room;
use crate::victims::{Rival, Victims, choose};

/// A request that fits by the figures and still finds no hole evicts this fraction of the bytes on the
/// device, or half its own size if that is more.
const FURTHER_FRACTION: u64 = 64;
/// The unusable bytes shrink by this fraction of the bytes that leave, until a request shows them again.
const FORGETTING_FRACTION: u64 = 256;
/// Each byte that leaves pays for this many moved, since a move is about thirty times as fast and room
/// to spare adds 4% of traffic each way. While fetching ahead it pays for one, since moves stall fetches.
const MOVED_PER_EVICTED: u64 = 3;
/// The unpaid moves may come to this many times the device, so that a burst within a step costs no room.
const TOLERATED_DEBT: u64 = 4;
/// This fraction of the window is saved ahead. More is too often written or freed before it leaves.
const SAVED_FRACTION: u64 = 3;
/// While uses are not foreseen, each byte that is saved ahead and then written again takes one from that, until
/// this many have left. So such saves come to under 1% of the traffic out.
const LEFT_PER_SAVED_IN_VAIN: u64 = 128;
/// The search for what to save runs this many times while as many bytes leave, so its cost for each
/// byte is constant.
const SEARCHES: u64 = 4;

/// The policy for one device. It is told of allocations and their uses, and returns decisions.
///
/// A decision changes no allocation's standing: report what was done with
/// [`set_standing`](Self::set_standing). So a decision may be carried out in part, or dropped. Every
/// call ignores a key that was never added.
///
/// The calls that choose victims take a function, which gives the [`Status`] of each candidate.
#[derive(Debug, Default)]
pub struct Residency {
    forecast: Forecast,
    /// The bytes that have left since the last search for allocations to save ahead.
    left_since_saving: u64,
    /// The bytes of the device that the caller has lately been unable to fill. The contest leaves them
    /// out, or least-recently-used would win it with a loop that fits there and thrashes the real device.
    unusable: u64,
    /// The bytes that had been moved at the last request.
    moved: Option<u64>,
    /// The moved bytes that evictions have not paid for.
    move_debt: u64,
}

impl Residency {
    /// A policy that follows no allocation yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets the policy choose to pack allocations. Until this is called, it only sends them away.
    pub fn allow_packing(&mut self, packing: Packing) {
        self.forecast.packing = Some(packing);
        self.forecast.follow_rules();
    }

    /// Undoes [`allow_packing`](Self::allow_packing). What is packed stays so until it is used.
    pub fn forbid_packing(&mut self) {
        self.forecast.packing = None;
        self.forecast.follow_rules();
    }

    /// Makes the policy foresee how the live bytes rise and fall within a step. It then fetches into all room
    /// that is expected to stay free. Call it before adding any allocation.
    pub fn foresee_growth(&mut self) {
        self.forecast.outlook = Some(Outlook::default());
    }

    /// Whether the policy packs at present. While it does not, drop an allocation's packed host copy once
    /// the allocation is plain, so that it crosses plain from then on.
    pub fn is_packing(&self) -> bool {
        self.forecast.is_packing()
    }

    /// Whether a plain allocation that leaves should be packed on its way, if the caller can do that.
    pub fn crosses_packed(&self) -> bool {
        self.forecast.crosses_packed()
    }

    /// Notes whether an allocation's bytes had changed at its last trip, for a caller that is not told of
    /// writes. A weight is often written several times while its model is built, and never again.
    pub fn set_rewritten(&mut self, key: Key, is_rewritten: bool) {
        self.forecast.set_rewritten(key, is_rewritten);
    }

    /// Notes the time since the last call, for [`Packing::is_timed`]. The device `waited` while it was idle
    /// only because bytes were crossing the link. All other time counts as `worked`.
    pub fn note_time(&mut self, worked: Duration, waited: Duration) {
        self.forecast.note_time(worked, waited);
    }

    /// Notes the device memory that an allocation's packed copy takes, each time that it is packed or
    /// measured. Returns whether that saves enough. If not, leave the allocation plain and ask for room
    /// again: the policy remembers, and sends it away as it is.
    pub fn set_packed_size(&mut self, key: Key, bytes: u64) -> bool {
        self.forecast.set_packed_size(key, bytes)
    }

    /// The size of an allocation's packed copy that decisions assume: the last one, or else 0.72 of the
    /// plain size. It is 0 for an unknown key.
    pub fn packed_size(&self, key: Key) -> u64 {
        self.forecast.packed_size(key).unwrap_or(0)
    }

    /// Follows an allocation that takes `size` bytes of the device, padding included. Adding it counts
    /// as its first use, so add existing allocations oldest first. An empty allocation is ignored.
    pub fn add(&mut self, key: Key, size: u64, standing: Standing) {
        self.remove(key);
        if size > 0 {
            self.forecast.add(key, size, standing);
        }
    }

    /// Forgets an allocation that was freed.
    pub fn remove(&mut self, key: Key) {
        self.forecast.remove(key);
    }

    /// Whether a new allocation of `size` would leave room to swap, so that each allocation can still be
    /// fetched. `host` is the most that the host can hold.
    pub fn admits(&self, room: Room, host: u64, size: u64) -> bool {
        self.forecast.sizes.admit(size, room.limit.saturating_sub(room.reserve), host)
    }

    /// The free bytes that swapping needs, if an allocation of `size` were added: those of the two largest.
    pub fn room_to_swap(&self, size: u64) -> u64 {
        self.forecast.sizes.two_largest(size)
    }

    /// Notes that an allocation was saved, packed, evicted, fetched or unpacked, or that a
    /// [`Hold::UntilReleased`](crate::Hold::UntilReleased) ended.
    pub fn set_standing(&mut self, key: Key, standing: Standing) {
        self.forecast.set_standing(key, standing);
    }

    /// Notes one operation or launch, once its operands are on the device. List them in the same order
    /// each time that the operation runs.
    pub fn note_operation(&mut self, operands: impl IntoIterator<Item = Operand, IntoIter: Clone>) {
        let operands = operands.into_iter();
        let count = operands.clone().count() as u8;
        for (index, Operand { key, is_written }) in operands.enumerate() {
            self.forecast.note_use(key, Role::Operand { index: index as u8, count, is_written });
        }
    }

    /// Notes a use that is part of no operation.
    pub fn note_use(&mut self, key: Key) {
        self.forecast.note_use(key, Role::Alone);
    }

    /// Takes an allocation to be needed before any other, until its next use.
    pub fn expect_soon(&mut self, key: Key) {
        self.forecast.expect_soon(key);
    }

    /// Takes an allocation to be colder than any other, until its next use.
    pub fn expect_never(&mut self, key: Key) {
        self.forecast.expect_never(key);
    }

    /// The victims that let `bytes` more fit the limit, with the margin that keeps placing cheap. With
    /// `bytes` at 0, they meet a limit that was lowered.
    pub fn make_room(
        &mut self,
        room: Room,
        bytes: u64,
        status: impl FnMut(Key) -> Status,
    ) -> Victims {
        let excess = self.excess(room, bytes);
        self.unusable = self.unusable.saturating_sub(excess / FORGETTING_FRACTION);
        self.forecast.set_capacity(room.capacity().saturating_sub(self.unusable));
        self.weigh_moves(room, excess);
        let needed =
            room.used.saturating_add(bytes).saturating_sub(room.limit.saturating_sub(room.reserve));
        choose(&mut self.forecast, needed.max(bytes)..=excess, None, status)
    }

    /// More victims, for a request of `bytes` that fits by the figures and still finds no hole.
    pub fn make_more_room(
        &mut self,
        room: Room,
        bytes: u64,
        status: impl FnMut(Key) -> Status,
    ) -> Victims {
        let further = (bytes / 2).max(room.used / FURTHER_FRACTION).max(1);
        let usable = room.used.saturating_add(bytes).saturating_sub(further);
        self.unusable = self.unusable.max(room.capacity().saturating_sub(usable));
        choose(&mut self.forecast, bytes / 2..=further, None, status)
    }

    /// The cheapest victims that free `bytes` of the device.
    pub fn choose_victims(&mut self, bytes: u64, status: impl FnMut(Key) -> Status) -> Victims {
        choose(&mut self.forecast, bytes..=bytes, None, status)
    }

    /// The victims that would come next, to prepare them. They free `bytes`, or are a few hundred.
    pub fn next_victims(&mut self, bytes: u64, status: impl FnMut(Key) -> Status) -> Victims {
        choose(&mut self.forecast, 0..=bytes, None, status)
    }

    /// The dirty or packed allocations that will go to the host next, coldest first. Saving them now spares
    /// a wait when their room is needed. Call it after each eviction, with the bytes that `left`.
    pub fn save_ahead(
        &mut self,
        room: Room,
        left: u64,
        mut status: impl FnMut(Key) -> Status,
    ) -> Vec<Key> {
        let most = room.window() / SAVED_FRACTION;
        let in_vain = self.forecast.saved_in_vain.saturating_sub(left / LEFT_PER_SAVED_IN_VAIN);
        self.forecast.saved_in_vain = in_vain.min(most.saturating_mul(2));
        let bytes = if self.forecast.is_trusted() { most } else { most.saturating_sub(in_vain) };
        self.left_since_saving = self.left_since_saving.saturating_add(left);
        if left == 0 || self.left_since_saving < bytes / SEARCHES {
            return Vec::new();
        }
        self.left_since_saving = 0;
        let Victims { mut keys, mut to_pack, .. } = self.next_victims(bytes, &mut status);
        to_pack.sort_unstable();
        keys.retain(|key| to_pack.binary_search(key).is_err());
        keys.retain(|&key| matches!(status(key).standing, Standing::Dirty | Standing::Packed));
        if !self.forecast.is_trusted() {
            keys.iter().for_each(|&key| self.forecast.note_saved_on_a_guess(key));
        }
        keys
    }

    /// The allocation to fetch or unpack ahead now, if any. Answer with [`note_fetched_ahead`] or [`postpone`],
    /// and ask again until there is none.
    ///
    /// [`note_fetched_ahead`]: Self::note_fetched_ahead
    /// [`postpone`]: Self::postpone
    pub fn next_fetch(&self, room: Room) -> Option<Fetch> {
        let window = if self.forecast.is_trusted() { room.window() } else { 0 };
        // Without a share to spare, a small error in the growth would evict the allocation again.
        let has_room = |fetch: &Fetch| {
            let growth = self.forecast.growth_within(fetch.distance);
            let size = fetch.size.saturating_add(room.share_to_spare());
            growth.is_some_and(|growth| self.excess(room, size.saturating_add(growth)) == 0)
        };
        let into_free_room = || self.forecast.next_fetch(u64::MAX).filter(has_room);
        let fetch = self.forecast.next_fetch(window).or_else(into_free_room);
        let fetch = fetch.filter(|_| room.overlaps_copies);
        let window = self.forecast.packing.map_or(0, |it| room.window_to_unpack(it.unpack_ahead));
        let both = fetch.into_iter().chain(self.forecast.next_to_unpack(window));
        both.min_by_key(|fetch| fetch.distance)
    }

    /// The victims that make room for `fetch`, or `None` if too few allocations are cold enough to be
    /// worth displacing.
    pub fn make_room_ahead(
        &mut self,
        room: Room,
        fetch: Fetch,
        status: impl FnMut(Key) -> Status,
    ) -> Option<Victims> {
        let growth = self.forecast.growth_within(fetch.distance).unwrap_or(0);
        let excess = self.excess(room, fetch.size.saturating_add(growth));
        let victims = choose(&mut self.forecast, excess..=excess, Some(fetch.into()), status);
        let is_enough = victims.bytes >= excess;
        self.weigh_moves(room, if is_enough { excess } else { 0 });
        is_enough.then_some(victims)
    }

    /// The victims that make room, up to `most` bytes of it, for the allocations that are expected to be made.
    /// Saving them takes time, which the program would otherwise wait for. A wrong guess costs traffic, so there
    /// are none until it [has waited](Self::note_time). See [`Self::foresee_growth`].
    pub fn make_room_for_growth(
        &mut self,
        room: Room,
        most: u64,
        status: impl FnMut(Key) -> Status,
    ) -> Victims {
        let free = room.capacity().saturating_sub(room.used);
        let Some((distance, growth)) = self.forecast.growth_by(free.saturating_add(most)) else {
            return Victims::default();
        };
        let size = self.excess(room, growth).min(most);
        let rival = Rival { key: None, is_unpacking: false, distance };
        choose(&mut self.forecast, 0..=size, Some(rival), status)
    }

    /// Notes that `fetch` was begun.
    pub fn note_fetched_ahead(&mut self, fetch: Fetch) {
        self.forecast.note_fetched_ahead(fetch);
    }

    /// Notes that `fetch` found no room, or failed. Nothing is fetched ahead until it is nearer.
    pub fn postpone(&mut self, fetch: Fetch) {
        self.forecast.rest(fetch, fetch.distance / 2 + 1);
    }

    /// How many bytes must leave for `bytes` more. Room to spare costs traffic. So one share of it is
    /// kept while a move would hold up a fetch ahead, and one while the allocator moves too much. A caller that
    /// foresees growth always has the first, or its temporaries would wait for each other's memory.
    fn excess(&self, room: Room, bytes: u64) -> u64 {
        let moves_too_much = self.move_debt > room.limit.saturating_mul(TOLERATED_DEBT);
        let plans_ahead = self.forecast.is_trusted() || self.forecast.outlook.is_some();
        room.excess(bytes, u64::from(plans_ahead) + u64::from(moves_too_much))
    }

    /// Sets the moves since the last decision against the bytes that this decision evicts.
    fn weigh_moves(&mut self, room: Room, evicted: u64) {
        let moved = room.moved.saturating_sub(self.moved.replace(room.moved).unwrap_or(room.moved));
        let rate = if self.forecast.is_trusted() { 1 } else { MOVED_PER_EVICTED };
        let debt =
            self.move_debt.saturating_add(moved).saturating_sub(evicted.saturating_mul(rate));
        self.move_debt = debt.min(room.limit.saturating_mul(2 * TOLERATED_DEBT));
    }
}
