//! The pager: it is told of allocations and launches, asks the policy what should be on the device, and
//! marks the pieces behind those allocations for the [mover](crate::mover).

use alloc::vec::Vec;
use core::fmt;
use core::ops::Range;

use restow_residency::{Hold, Key, Operand, Residency, Room, Standing, Status, Victims};
use restow_storage::StorageError;
use restow_storage::paging::Paging;

use crate::allocations::{AllocationId, Allocations};
use crate::mover::Mover;
use crate::pieces::{Pieces, Queue};
use crate::stamps::Stamp;

type Result<T = ()> = core::result::Result<T, StorageError>;

/// Allocations of up to this size never leave. They share their pieces with many others, so evicting one
/// would free nothing, and tables of pointers are mostly among them.
const LARGEST_KEPT: u64 = 1 << 20;
/// Operands return from host frames only for a launch that leaves this fraction of the limit unused.
const RETURN_MARGIN_FRACTION: u64 = 8;

/// Why allocations are needed on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Work on the device uses them, and the policy should learn from that.
    Work,
    /// They only have to be mapped for a moment.
    Mapping,
}

/// One call that needs some allocations on the device. They stay there until [`Pager::finish`].
#[derive(Debug)]
#[must_use = "the allocations stay on the device until this is finished"]
pub struct Launch {
    operands: Vec<AllocationId>,
    purpose: Purpose,
    is_ready: bool,
}

/// A pager's figures, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Figures {
    /// The device memory that is held.
    pub on_device: u64,
    /// The pieces with allocations in them that are on the host, or on their way there.
    pub on_host: u64,
    /// The pieces with allocations in them, wherever they are.
    pub live: u64,
    /// All that has been copied to the host.
    pub saved: u64,
    /// All that has been copied back.
    pub fetched: u64,
}

/// Keeps the allocations of one device's spans and views within a limit of device memory.
///
/// No method waits. Call [`advance`](Self::advance) while [`is_busy`](Self::is_busy).
pub struct Pager<P: Paging> {
    mover: Mover<P>,
    allocations: Allocations<P::Event>,
    residency: Residency,
    /// Allocations that were fetched ahead, and are to be opened when they have arrived.
    early: Vec<AllocationId>,
    kept_bytes: u64,
    launches: u64,
    /// The launches that are ready and not finished.
    running: u32,
    is_started: bool,
    evicts_all: bool,
}

impl<P: Paging> fmt::Debug for Pager<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pager").field(&self.figures()).finish()
    }
}

impl<P: Paging> Pager<P> {
    /// Takes over a back end's pieces, with no limit yet. [Add](Self::add) the allocations that exist,
    /// oldest first, and then call [`start`](Self::start).
    pub fn new(back_end: P) -> Self {
        Self {
            mover: Mover::new(back_end),
            allocations: Allocations::new(),
            residency: Residency::new(),
            early: Vec::new(),
            kept_bytes: 0,
            launches: 0,
            running: 0,
            is_started: false,
            evicts_all: false,
        }
    }

    /// Says that all work that the pager was not told of has finished. Nothing moves before this.
    pub fn start(&mut self) {
        self.is_started = true;
    }

    /// The back end.
    pub fn back_end(&mut self) -> &mut P {
        &mut self.mover.back_end
    }

    /// The most device memory that the pager holds. It falls by itself if the driver has less.
    pub fn limit(&self) -> u64 {
        self.mover.limit
    }

    /// Changes the limit. A lower one is met as the pager advances.
    pub fn set_limit(&mut self, bytes: u64) {
        self.mover.limit = bytes;
        self.make_room();
    }

    /// For tests of a program: before each launch, evicts every allocation that the launch does not name
    /// and that is not [kept](Self::keep). An access that the pager is not told of then faults.
    pub fn evict_all_at_each_launch(&mut self) {
        self.evicts_all = true;
    }

    /// Follows a new allocation, and starts to put memory behind it.
    pub fn add(&mut self, addresses: Range<u64>) -> AllocationId {
        let Mover { back_end, pieces, .. } = &mut self.mover;
        let behind = back_end.pieces_behind(addresses.clone());
        let rows: Vec<_> = behind.into_iter().map(|id| pieces.row_of(id)).collect();
        rows.iter().for_each(|&row| pieces.change(row, |piece| piece.owners += 1));
        let id = self.allocations.add(addresses, rows);
        let size = self.allocations[id].size();
        self.want(id);
        if size <= LARGEST_KEPT && !self.evicts_all {
            self.keep(id);
        } else {
            self.residency.add(id.key(), size, Standing::Dirty);
        }
        id
    }

    /// Forgets an allocation. The work that is known to use it may still be running.
    pub fn remove(&mut self, id: AllocationId) {
        self.allocations.unlist(id);
        self.residency.remove(id.key());
        self.early.retain(|&early| early != id);
        self.unwant(id);
        let allocation = &mut self.allocations[id];
        self.kept_bytes -= if allocation.is_kept { allocation.size() } else { 0 };
        // Another thread's launch may still name it, through a stale pointer that it will not follow.
        (allocation.is_freed, allocation.is_open) = (true, true);
        for row in core::mem::take(&mut allocation.pieces) {
            if self.mover.pieces[row].owners == 1 {
                self.mover.drop_copy(row);
            }
            self.mover.pieces.change(row, |piece| piece.owners -= 1);
        }
        self.drop_if_unused(id);
    }

    /// Keeps an allocation from leaving, for as long as it exists.
    pub fn keep(&mut self, id: AllocationId) {
        if !core::mem::replace(&mut self.allocations[id].is_kept, true) {
            self.kept_bytes += self.allocations[id].size();
            self.residency.remove(id.key());
            self.want(id);
        }
    }

    /// Keeps an allocation that the program has freed, but that work unknown to the pager goes on using.
    /// It is no longer found by its address, so see [`kept_and_away`](Self::kept_and_away).
    pub fn keep_freed(&mut self, id: AllocationId) {
        self.allocations.unlist(id);
        self.keep(id);
        self.early.push(id);
    }

    /// The [kept, freed](Self::keep_freed) allocations that are not back yet. Any launch may use them
    /// unseen, so each launch must name them.
    pub fn kept_and_away(&self) -> impl Iterator<Item = AllocationId> {
        let is_due = |&id: &_| self.allocations[id].is_kept && !self.allocations[id].is_open;
        self.early.iter().copied().filter(is_due)
    }

    /// The allocation that an address lies in.
    #[inline]
    pub fn allocation_at(&self, address: u64) -> Option<AllocationId> {
        self.allocations.at(address)
    }

    /// The addresses of an allocation.
    pub fn addresses(&self, id: AllocationId) -> Range<u64> {
        self.allocations[id].addresses.clone()
    }

    /// Every allocation that can be found by its address.
    pub fn all_allocations(&self) -> Vec<AllocationId> {
        self.allocations.ids()
    }

    /// Starts to bring the operands of one call to the device. Name each operand once, in the same order
    /// each time that the call is made.
    pub fn begin(&mut self, operands: Vec<AllocationId>, purpose: Purpose) -> Launch {
        operands.iter().for_each(|&id| self.allocations[id].launches += 1);
        if self.evicts_all && purpose == Purpose::Work {
            self.evict_all_others();
        }
        let bytes: u64 = operands.iter().map(|&id| self.allocations[id].size()).sum();
        let fits = bytes + self.kept_bytes <= self.limit() - self.limit() / RETURN_MARGIN_FRACTION;
        let mut needs_room = false;
        for &id in &operands {
            if fits && purpose == Purpose::Work {
                self.return_from_host_frames(id);
            }
            if !self.allocations[id].is_open {
                self.want(id);
                for &row in &self.allocations[id].pieces {
                    self.mover.pieces.change(row, |piece| piece.is_urgent = true);
                }
                needs_room = true;
            }
        }
        if purpose == Purpose::Work {
            let ranked = operands.iter().filter(|&&id| !self.allocations[id].is_kept);
            self.residency
                .note_operation(ranked.map(|id| Operand { key: id.key(), is_written: false }));
        }
        if needs_room {
            self.make_room();
        }
        Launch { operands, purpose, is_ready: false }
    }

    /// Whether a call may go ahead now.
    ///
    /// # Errors
    /// The back end's. The launch must still be [finished](Self::finish).
    pub fn is_ready(&mut self, launch: &mut Launch) -> Result<bool> {
        if !launch.is_ready {
            let mut is_ready = !(self.evicts_all && self.mover.is_moving());
            for &id in &launch.operands {
                is_ready &= self.open_if_settled(id)?;
            }
            launch.is_ready = is_ready;
            self.running += u32::from(is_ready);
        }
        Ok(launch.is_ready)
    }

    /// Ends a call. If it put work on a stream, `end` has a name for that stream and an event after the work.
    pub fn finish(&mut self, launch: Launch, end: Option<(u64, P::Event)>) {
        self.launches += 1;
        self.running -= u32::from(launch.is_ready);
        let stamp = end.map(|(stream, event)| Stamp { stream, launch: self.launches, event });
        for id in launch.operands {
            stamp.iter().for_each(|stamp| self.allocations[id].stamps.add(stamp));
            self.allocations[id].launches -= 1;
            self.drop_if_unused(id);
        }
        if launch.purpose == Purpose::Work && !self.evicts_all {
            self.fetch_ahead();
        }
    }

    /// Takes every step that can be taken now.
    ///
    /// # Errors
    /// [`StorageError::OutOfMemory`] if more must leave the device and the host has no room for it,
    /// or the back end's failure. No byte is lost, and a later call carries on.
    pub fn advance(&mut self) -> Result {
        if !self.is_started {
            return Ok(());
        }
        self.mover.advance()?;
        for index in (0..self.early.len()).rev() {
            let id = self.early[index];
            if !self.allocations[id].is_wanted || self.open_if_settled(id)? {
                self.early.swap_remove(index);
            }
        }
        let Some(shortfall) = self.mover.shortfall() else { return Ok(()) };
        if self.mover.is_host_full() {
            return Err(StorageError::OutOfMemory);
        }
        let status = status_in(&self.allocations, &self.mover.pieces);
        let victims = self.residency.choose_victims(shortfall, status);
        if victims.keys.is_empty() && self.running == 0 {
            return self.mover.serve_from_host();
        }
        self.evict(victims);
        Ok(())
    }

    /// Whether advancing may get something done, now or once the device has got further.
    pub fn is_busy(&self) -> bool {
        self.mover.is_moving() || self.mover.has_memory_to_move()
    }

    /// Whether pieces cannot leave because the host has no room for them.
    pub fn is_host_full(&self) -> bool {
        self.mover.is_host_full()
    }

    /// Whether the limit is met, or nothing more can be done to meet it.
    pub fn has_met_limit(&mut self) -> bool {
        let status = status_in(&self.allocations, &self.mover.pieces);
        self.mover.back_end.device_bytes() <= self.mover.limit
            || (self.mover.shortfall().is_some()
                && !self.mover.has_unused_memory()
                && !self.mover.is_host_full()
                && self.residency.choose_victims(1, status).keys.is_empty())
    }

    /// Gives back the device memory that holds no allocation and no unfinished work.
    ///
    /// # Errors
    /// The back end's.
    pub fn trim(&mut self) -> Result {
        if self.is_started { self.mover.shrink_to(0) } else { Ok(()) }
    }

    /// How much more host memory the pieces that are leaving need, to have `spare` bytes left after them.
    pub fn host_bytes_wanted(&self, spare: u64) -> u64 {
        let leaving = self.mover.lacking_host_bytes + self.mover.pieces.bytes_in(Queue::Leaving);
        let wanted = (leaving + spare).saturating_sub(self.mover.host.free_bytes);
        // Free memory may be too scattered for a fingerprint.
        wanted.max(self.mover.lacking_host_bytes.min(1))
    }

    /// Gives the pager a slab of host memory.
    ///
    /// # Safety
    /// The slab is pinned, starts and ends at multiples of 4 KiB, and is the pager's alone until
    /// [`remove_host_slab`](Self::remove_host_slab) returns true for it.
    pub unsafe fn add_host_slab(&mut self, slab: &Range<u64>) {
        self.mover.host.add_slab(slab);
    }

    /// Takes a slab back, unless some of it is in use.
    pub fn remove_host_slab(&mut self, slab: &Range<u64>) -> bool {
        self.mover.host.remove_slab(slab)
    }

    /// Says whether more slabs can be had. If not, the copies of pieces on the device make way.
    pub fn set_host_capped(&mut self, is_capped: bool) {
        self.mover.host.is_capped = is_capped;
    }

    /// The pager's figures now.
    pub fn figures(&self) -> Figures {
        Figures {
            on_device: self.mover.back_end.device_bytes(),
            on_host: self.mover.pieces.away_bytes,
            live: self.mover.pieces.away_bytes + self.mover.pieces.wanted_bytes,
            saved: self.mover.saved_bytes,
            fetched: self.mover.fetched_bytes,
        }
    }

    fn room(&self) -> Room {
        let Pieces { wanted_bytes: used, away_bytes: on_host, .. } = self.mover.pieces;
        Room { limit: self.limit(), used, on_host, overlaps_copies: true, ..Room::default() }
    }

    fn make_room(&mut self) {
        let (room, status) = (self.room(), status_in(&self.allocations, &self.mover.pieces));
        let victims = self.residency.make_room(room, 0, status);
        self.evict(victims);
    }

    fn fetch_ahead(&mut self) {
        while let Some(fetch) = self.residency.next_fetch(self.room()) {
            let (room, status) = (self.room(), status_in(&self.allocations, &self.mover.pieces));
            let Some(victims) = self.residency.make_room_ahead(room, fetch, status) else {
                return self.residency.postpone(fetch);
            };
            self.evict(victims);
            self.residency.note_fetched_ahead(fetch);
            self.want(AllocationId::of(fetch.key));
            self.early.push(AllocationId::of(fetch.key));
        }
    }

    fn evict(&mut self, victims: Victims) {
        victims.keys.into_iter().for_each(|key| self.unwant(AllocationId::of(key)));
    }

    fn evict_all_others(&mut self) {
        for id in self.allocations.ids() {
            if self.allocations[id].launches == 0 && !self.allocations[id].is_kept {
                self.unwant(id);
            }
        }
    }

    fn want(&mut self, id: AllocationId) {
        if !core::mem::replace(&mut self.allocations[id].is_wanted, true) {
            for &row in &self.allocations[id].pieces {
                self.mover.pieces.change(row, |piece| piece.wanted_by += 1);
            }
            let Status { standing, .. } =
                status_in(&self.allocations, &self.mover.pieces)(id.key());
            self.residency.set_standing(id.key(), standing);
        }
    }

    /// Lets the pieces of an allocation leave once its known uses have finished.
    fn unwant(&mut self, id: AllocationId) {
        let allocation = &mut self.allocations[id];
        if core::mem::take(&mut allocation.is_wanted) {
            let stamps = core::mem::take(&mut allocation.stamps);
            allocation.is_open = false;
            for &row in &allocation.pieces {
                self.mover.pieces.change(row, |piece| {
                    piece.stamps.add_all(&stamps);
                    piece.wanted_by -= 1;
                });
            }
            self.residency.set_standing(id.key(), Standing::OnHost);
        }
    }

    /// Makes the pieces of an operand leave their host frames, unless something else relies on them.
    fn return_from_host_frames(&mut self, id: AllocationId) {
        let (allocation, pieces) = (&self.allocations[id], &self.mover.pieces);
        let is_alone = |row| pieces[row].wanted_by == u32::from(allocation.is_wanted);
        let rows = allocation.pieces.iter().copied();
        let rows: Vec<_> =
            rows.filter(|&row| pieces[row].is_served_from_host() && is_alone(row)).collect();
        if !rows.is_empty() && allocation.launches == 1 && !allocation.is_kept {
            self.unwant(id);
            for row in rows {
                self.mover.pieces.change(row, |piece| piece.must_leave = true);
            }
        }
    }

    fn open_if_settled(&mut self, id: AllocationId) -> Result<bool> {
        let (allocation, mover) = (&mut self.allocations[id], &mut self.mover);
        if !allocation.is_open
            && allocation.pieces.iter().all(|&row| mover.pieces[row].is_settled())
        {
            mover.back_end.open(allocation.addresses.clone())?;
            allocation.is_open = true;
        }
        Ok(allocation.is_open)
    }

    fn drop_if_unused(&mut self, id: AllocationId) {
        if self.allocations[id].is_freed && self.allocations[id].launches == 0 {
            self.allocations.remove(id);
        }
    }
}

/// Answers the policy's questions about an allocation.
fn status_in<E>(allocations: &Allocations<E>, pieces: &Pieces<E>) -> impl Fn(Key) -> Status {
    |key| {
        let allocation = &allocations[AllocationId::of(key)];
        let standing = match allocation.pieces.iter().any(|&row| pieces[row].seems_dirty()) {
            _ if !allocation.is_wanted => Standing::OnHost,
            true => Standing::Dirty,
            false => Standing::Clean,
        };
        Status { standing, hold: if allocation.launches > 0 { Hold::Brief } else { Hold::None } }
    }
}
