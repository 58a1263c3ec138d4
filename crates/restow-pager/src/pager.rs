//! The pager's methods. Those for the program's threads take only the ledger's lock, so they do not wait
//! for a thread that is moving pieces.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Duration;

use restow_storage::StorageError;
use restow_storage::paging::Paging;

use crate::allocations::{AllocationId, Allocations, Stay, Tag};
use crate::ledger::{Contents, Figures, Launch, Ledger, Purpose};
use crate::mover::{Arrival, Mover};
use crate::piece::{Queue, Sum};
use crate::shared::{Result, Shared};
use crate::stamps::Stamp;

/// Keeps the allocations of one device's spans and views within a limit of device memory, and puts them
/// to sleep.
///
/// Any thread may call any method, and none waits for the device. Call [`advance`](Self::advance) while
/// [`is_busy`](Self::is_busy).
pub struct Pager<P: Paging> {
    mover: Mutex<Mover<P>>,
    shared: Shared<P>,
    launches: AtomicU64,
}

impl<P: Paging> fmt::Debug for Pager<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pager").field(&self.figures()).finish()
    }
}

impl<P: Paging> Pager<P> {
    /// A pager that evicts only what is put to [sleep](Self::sleep), until it is [started](Self::start).
    /// [Add](Self::add) the allocations that exist, oldest first.
    pub fn new(back_end: P) -> Self {
        Self { mover: Mutex::new(Mover::new()), shared: Shared::new(back_end), launches: 0.into() }
    }

    /// Lets the pager evict to meet a limit. From now on it must be told of every launch, and all work
    /// that it was not told of must have finished.
    pub fn start(&self, limit: u64) {
        let mut ledger = self.shared.ledger();
        ledger.start(&self.shared.back_end);
        ledger.limit = limit;
        ledger.make_room();
    }

    /// Whether it has been [started](Self::start).
    pub fn is_started(&self) -> bool {
        self.shared.ledger().is_started
    }

    /// Lets the policy pack what it evicts, if the back end can. If `is_timed`, it packs only while the
    /// program waits for the link, which it learns from [`note_time`](Self::note_time).
    pub fn allow_packing(&self, is_timed: bool) {
        if self.shared.back_end.can_pack() {
            self.shared.ledger().chooser.allow_packing(is_timed);
        }
    }

    /// Notes the time since the last call. The device `waited` while a launch was not ready, and it was
    /// [waiting for the link](Self::waits_for_the_link).
    pub fn note_time(&self, worked: Duration, waited: Duration) {
        self.shared.ledger().chooser.note_time(worked, waited);
    }

    /// Whether the work of the last launch has finished, and bytes are crossing the link unhindered.
    pub fn waits_for_the_link(&self) -> bool {
        let ledger = self.shared.ledger();
        let is_crossing = ledger.is_crossing && ledger.lacking_host_bytes == 0;
        let last = ledger.last_work.clone().filter(|_| is_crossing);
        drop(ledger);
        last.is_some_and(|event| self.shared.back_end.has_passed(&event) == Ok(true))
    }

    /// The back end.
    pub fn back_end(&self) -> &P {
        &self.shared.back_end
    }

    /// The most device memory that the pager holds. It falls by itself if the driver has less.
    pub fn limit(&self) -> u64 {
        self.shared.ledger().limit
    }

    /// Changes the limit of a started pager. A lower one is met as the pager advances.
    pub fn set_limit(&self, bytes: u64) {
        let mut ledger = self.shared.ledger();
        ledger.limit = bytes;
        ledger.make_room();
    }

    /// For tests of a program: before each launch, evicts every allocation that the launch does not name
    /// and that is not [kept](Self::keep). An access that the pager is not told of then faults.
    pub fn evict_all_at_each_launch(&self) {
        self.shared.ledger().evicts_all = true;
    }

    /// Whether a new allocation at these addresses would share a piece with allocations that are away, and so
    /// have their bytes fetched, or lie in host memory with them.
    pub(crate) fn would_fetch(&self, addresses: Range<u64>) -> bool {
        let (behind, ledger) =
            (self.shared.back_end.pieces_behind(addresses), self.shared.ledger());
        let mut pieces = behind.into_iter().filter_map(|id| ledger.table.pieces.get(id));
        pieces.any(|piece| piece.keepers > 0 && (!piece.is_wanted() || piece.is_served_from_host()))
    }

    /// Follows a new allocation, and starts to put memory behind it.
    pub fn add(&self, addresses: Range<u64>, tag: Option<Tag>) -> AllocationId {
        let mut ledger = self.shared.ledger();
        let id = ledger.add(&self.shared.back_end, addresses);
        ledger.table.allocations.get_mut(id).tag = tag;
        id
    }

    /// Forgets an allocation. The work that is known to use it may still be running.
    pub fn remove(&self, id: AllocationId) {
        self.shared.ledger().remove(id);
    }

    /// Makes an allocation stay on the device at least as firmly as this.
    pub fn keep(&self, id: AllocationId, stay: Stay) {
        let mut ledger = self.shared.ledger();
        // Leaving a host frame needs an unmapping, which a kept allocation never gets.
        ledger.return_from_host_frames(id, &[]);
        ledger.keep(id, stay);
    }

    /// Keeps an allocation that the program has freed, but that work unknown to the pager goes on using.
    /// It is no longer found by its address.
    pub fn keep_freed(&self, id: AllocationId) {
        let mut ledger = self.shared.ledger();
        ledger.table.allocations.unlist(id);
        ledger.keep(id, Stay::ForEveryLaunch);
    }

    /// Starts to bring the operands of one call to the device. Name each operand once, in the same order
    /// each time that the call is made.
    pub fn begin(&self, operands: Vec<AllocationId>, purpose: Purpose) -> Launch {
        self.shared.ledger().begin(operands, purpose)
    }

    /// As [`begin`](Self::begin), for operands that `find` looks up, while no other thread can free them.
    /// It is also given the allocations that work on the device must name [whatever it
    /// shows](Stay::ForEveryLaunch). `None` if it finds no operand.
    pub fn begin_finding(
        &self,
        purpose: Purpose,
        find: impl FnOnce(&Allocations<P::Event>, &[AllocationId]) -> Vec<AllocationId>,
    ) -> Option<Launch> {
        let mut ledger = self.shared.ledger();
        let due = ledger.due_at_next_launch().to_vec();
        let operands = find(&ledger.table.allocations, &due);
        (!operands.is_empty()).then(|| ledger.begin(operands, purpose))
    }

    /// Whether a call may go ahead now.
    ///
    /// # Errors
    /// The back end's. The launch must still be [finished](Self::finish).
    pub fn is_ready(&self, launch: &mut Launch) -> Result<bool> {
        if !launch.is_ready {
            let (mut ledger, mut opened) = (self.shared.ledger(), Ok(()));
            while opened.is_ok()
                && let Some(id) = ledger.next_to_open(launch)
                && ledger.table.can_open(id)
            {
                (ledger, opened) = self.shared.open(ledger, id);
            }
            opened?;
        }
        Ok(launch.is_ready)
    }

    /// Ends a call. If it put work on a stream, `record_end` gives a name for that stream and an event
    /// after all its work so far. No two streams may have the same name.
    pub fn finish(&self, launch: Launch, record_end: impl FnOnce() -> Option<(u64, P::Event)>) {
        // The number is taken first, so an event covers every launch on its stream with a lower number.
        let number = self.launches.fetch_add(1, Ordering::SeqCst);
        let end = record_end().map(|(stream, event)| Stamp { stream, launch: number, event });
        self.shared.ledger().finish(&self.shared.back_end, launch, end);
    }

    /// How many allocations have been removed.
    pub fn frees(&self) -> u64 {
        self.shared.ledger().frees
    }

    /// Evicts the allocations with a tag, or all of them, until they are woken or a launch names them.
    /// Those that [always stay](Stay::Always) are left out. Returns false if a call was using one of them,
    /// and must then be repeated.
    ///
    /// Unless the pager is started, no work may be using them. All work that was launched before the
    /// count of [`frees`](Self::frees) was `frees` must have finished too.
    pub fn sleep(&self, tag: Option<Tag>, contents: Contents, frees: u64) -> bool {
        let mut ledger = self.shared.ledger();
        ledger.note_finished(frees);
        ledger.tagged(tag).into_iter().filter(|&id| !ledger.sleep(id, contents)).count() == 0
    }

    /// Wakes the allocations with a tag, or all of them. Those with no tag always wake, since any group's
    /// work may use them. The launch is ready when they are back, or as many of them as the limit allows.
    pub fn wake(&self, tag: Option<Tag>) -> Launch {
        self.shared.ledger().begin_waking(tag)
    }

    /// Gives up the host copies of all pieces that are on the device.
    pub fn drop_host_copies(&self) {
        self.shared.ledger().table.pieces.drop_host_copies(u64::MAX);
    }

    /// Takes the steps that can be taken now, unless another thread is doing so.
    ///
    /// # Errors
    /// [`StorageError::OutOfMemory`] if more must leave the device and the host has no room for it, or if
    /// the device of a pager that is not started has no room. Otherwise the back end's failure. No byte
    /// is lost, and a later call carries on.
    pub fn advance(&self) -> Result {
        let mut mover = match self.mover.try_lock() {
            Ok(mover) => mover,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return Ok(()),
        };
        self.ask_the_driver_again_unless_started();
        mover.advance(&self.shared)?;
        self.open_early_allocations()?;
        let mut guard = self.shared.ledger();
        let ledger = &mut *guard;
        ledger.chooser.note_measures(&mut ledger.table, ledger.limit);
        let urgent = Arrival::next(ledger).filter(|arrival| !arrival.ticket.can_wait);
        let Some(shortfall) = self.shortfall(ledger) else {
            let is_at_rest = !ledger.is_started && !ledger.is_moving() && urgent.is_none();
            drop(guard);
            return if is_at_rest { self.shared.shrink_to(0) } else { Ok(()) };
        };
        if ledger.is_host_full {
            return Err(StorageError::OutOfMemory);
        }
        let has_evicted = ledger.chooser.evict_bytes(&mut ledger.table, shortfall);
        let (is_started, is_running) = (ledger.is_started, ledger.running > 0);
        drop(guard);
        match urgent.filter(|_| !has_evicted && !is_running) {
            Some(_) if mover.stage_on_host(&self.shared)? => Ok(()),
            Some(urgent) if is_started || urgent.is_packed => {
                mover.serve_from_host(&self.shared, &urgent)
            }
            Some(_) => Err(StorageError::OutOfMemory),
            None => Ok(()),
        }
    }

    /// A pager that is not started has no limit but the driver's refusals.
    fn ask_the_driver_again_unless_started(&self) {
        let mut ledger = self.shared.ledger();
        ledger.limit = if ledger.is_started { ledger.limit } else { u64::MAX };
    }

    fn open_early_allocations(&self) -> Result {
        let (mut ledger, mut opened) = (self.shared.ledger(), Ok(()));
        while opened.is_ok() {
            let Ledger { table, chooser, .. } = &mut *ledger;
            chooser.early.retain(|&id| table.is_awaited(id));
            let Some(&id) = chooser.early.iter().find(|&&id| table.can_open(id)) else { break };
            table.allocations.get_mut(id).launches += 1;
            (ledger, opened) = self.shared.open(ledger, id);
            ledger.table.release(id);
        }
        opened
    }

    /// How much more must leave before a launch can go on or the limit is met, if waiting will not help.
    fn shortfall(&self, ledger: &Ledger<P>) -> Option<u64> {
        let urgent = Arrival::next(ledger).filter(|arrival| !arrival.ticket.can_wait);
        let pieces = &ledger.table.pieces;
        let held = self.shared.back_end.device_bytes() - pieces.spares.bytes;
        let lacking =
            (held + urgent.map_or(0, |it| *it.sizes.start())).saturating_sub(ledger.limit);
        let may_wait = ledger.is_moving() || pieces.bytes_in(Queue::Idle) > 0;
        (lacking > 0 && !may_wait).then_some(lacking)
    }

    /// Whether advancing may get something done, now or once the device has got further.
    pub fn is_busy(&self) -> bool {
        let ledger = self.shared.ledger();
        let (held, pieces) = (self.shared.back_end.device_bytes(), &ledger.table.pieces);
        let (spare, idle) = (pieces.spares.bytes, pieces.bytes_in(Queue::Idle));
        let fits = |next: Arrival| held - spare + next.sizes.start() <= ledger.limit;
        ledger.is_moving()
            || ((held > ledger.limit || !ledger.is_started) && spare + idle > 0)
            || Arrival::next(&ledger).is_some_and(|next| idle > 0 || fits(next))
    }

    /// Whether a piece that should not be on the device still has memory there.
    pub fn is_leaving(&self) -> bool {
        self.shared.ledger().table.pieces.sum(Sum::Leaving) > 0
    }

    /// Whether a piece is still on a trip that began before its allocations were freed. Its memory can be
    /// [trimmed](Self::trim) only afterwards.
    pub fn is_moving_freed_pieces(&self) -> bool {
        self.shared.ledger().table.pieces.sum(Sum::Abandoned) > 0
    }

    /// Whether pieces cannot leave because the host has no room for them.
    pub fn is_host_full(&self) -> bool {
        self.shared.ledger().is_host_full
    }

    /// Whether the policy has had to evict anything.
    pub fn has_evicted(&self) -> bool {
        self.shared.ledger().chooser.has_evicted
    }

    /// Whether the limit is met, or nothing more can be done to meet it.
    pub fn has_met_limit(&self) -> bool {
        let _no_frame_is_in_hand = self.lock_mover();
        let ledger = &mut *self.shared.ledger();
        self.shared.back_end.device_bytes() <= ledger.limit
            || (self.shortfall(ledger).is_some()
                && ledger.table.pieces.spares.bytes == 0
                && !ledger.is_host_full
                && !ledger.chooser.can_evict(&ledger.table))
    }

    /// Gives back the device memory that holds no allocation and no unfinished work.
    ///
    /// # Errors
    /// The back end's.
    pub fn trim(&self) -> Result {
        let mut mover = self.lock_mover();
        mover.forget_removed_pieces(&self.shared);
        self.shared.shrink_to(0)
    }

    fn lock_mover(&self) -> MutexGuard<'_, Mover<P>> {
        self.mover.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// How much more host memory the pieces that are leaving need, to have `spare` bytes left after them.
    pub fn host_bytes_wanted(&self, spare: u64) -> u64 {
        let ledger = self.shared.ledger();
        let lacking = ledger.lacking_host_bytes;
        // Free memory may be too scattered for a fingerprint.
        (lacking + spare).saturating_sub(ledger.table.pieces.host.free_bytes).max(lacking.min(1))
    }

    /// Gives the pager a slab of host memory.
    ///
    /// # Safety
    /// The slab is pinned, starts and ends at multiples of 4 KiB, and is the pager's alone until
    /// [`remove_host_slab`](Self::remove_host_slab) returns true for it.
    pub unsafe fn add_host_slab(&self, slab: &Range<u64>) {
        let mut ledger = self.shared.ledger();
        ledger.table.pieces.host.add_slab(slab);
        (ledger.lacking_host_bytes, ledger.is_host_full) = (0, false);
    }

    /// Takes a slab back, unless some of it is in use.
    pub fn remove_host_slab(&self, slab: &Range<u64>) -> bool {
        self.shared.ledger().table.pieces.host.remove_slab(slab)
    }

    /// Says whether more slabs can be had. If not, the copies of pieces on the device make way.
    pub fn set_host_capped(&self, is_capped: bool) {
        let mut ledger = self.shared.ledger();
        ledger.table.pieces.host.is_capped = is_capped;
        ledger.is_host_full &= is_capped;
    }

    /// The pager's figures now.
    pub fn figures(&self) -> Figures {
        self.shared.ledger().figures(self.shared.back_end.device_bytes())
    }

    /// The same, but [`on_host`](Figures::on_host) leaves out the pieces that only these allocations keep.
    pub fn figures_without(&self, ids: impl IntoIterator<Item = AllocationId>) -> Figures {
        let ledger = self.shared.ledger();
        let figures = ledger.figures(self.shared.back_end.device_bytes());
        Figures { on_host: figures.on_host - ledger.table.away_only_for(ids), ..figures }
    }
}
