//! A device's pager. One thread moves pieces while the program runs on, and another pins host memory
//! ahead of need. A caller that has to wait moves pieces itself, if no other thread is doing so.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use restow::Bytes;
use restow::storage::StorageError;
use restow_cuda::{CudaDevice, CudaPaging, PinnedSlab};
use restow_pager::{AllocationId, Contents, Launch, Pager, Purpose, Tag};

use super::slabs::{Slabs, spare_on_the_machine};
use super::threads::{Pace, Worker};
use crate::failure::{Failure, Result, Status, say};
use crate::forks;
use crate::stream_name::MOST_DEVICES;

/// The device memory that is left to cuBLAS, NCCL and the driver, and the most of a device that this is.
const LEFT_TO_OTHERS: u64 = 512 << 20;
const LEFT_FRACTION: u64 = 16;
/// How often the limit follows the device's free memory.
const REFRESH: Duration = Duration::from_millis(200);
/// The pauses between polls. The mover's are longer, since each poll may hold up a launch in the driver.
const WAITER_PAUSE: Duration = Duration::from_micros(4);
const MOVER_PAUSE: Duration = Duration::from_micros(25);

static PAGERS: [OnceLock<&Paged>; MOST_DEVICES] = [const { OnceLock::new() }; MOST_DEVICES];

pub(crate) struct Paged {
    pub(super) index: usize,
    cuda: CudaDevice,
    pub(crate) pager: Pager<CudaPaging>,
    limit: Mutex<Limit>,
    slabs: Mutex<Slabs>,
    mover: Worker,
    pinner: Worker,
    /// The nanoseconds that the device has stood idle for the link, and the policy has not been told of.
    waited: AtomicU64,
    has_told_of_paging: AtomicBool,
    has_told_of_a_fault: AtomicBool,
}

struct Limit {
    budget: u64,
    set_at: Instant,
}

/// `struct restow_paging`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Figures {
    pub(crate) host_bytes: u64,
    pinned_bytes: u64,
    pub(crate) spilled_bytes: u64,
    fetched_bytes: u64,
    crossed_bytes: u64,
    packed_bytes: u64,
}

/// The pager of a device, once the device has been full or asleep.
#[inline]
pub(crate) fn of(index: usize) -> Option<&'static Paged> {
    PAGERS[index].get().copied().filter(|_| !forks::is_child())
}

pub(crate) fn all() -> impl Iterator<Item = &'static Paged> {
    (0..MOST_DEVICES).filter_map(of)
}

/// A panic under a lock has ended the call that it was in with an error already.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Paged {
    /// A pager that is not started, with its threads. It lasts as long as the process.
    pub(super) fn new(
        (index, cuda): (usize, &CudaDevice),
        back_end: CudaPaging,
    ) -> Result<&'static Self> {
        let paged: &Self = Box::leak(Box::new(Self {
            index,
            cuda: cuda.clone(),
            pager: Pager::new(back_end),
            limit: Mutex::new(Limit { budget: u64::MAX, set_at: Instant::now() }),
            slabs: Mutex::default(),
            mover: Worker::default(),
            pinner: Worker::default(),
            waited: 0.into(),
            has_told_of_paging: false.into(),
            has_told_of_a_fault: false.into(),
        }));
        paged.mover.spawn("restow-pager", || paged.move_pieces())?;
        paged.pinner.spawn("restow-pinner", || paged.pin_slabs())?;
        Ok(paged)
    }

    /// Makes it the device's pager, once it knows the device's allocations.
    pub(super) fn publish(&'static self) {
        PAGERS[self.index].get_or_init(|| self);
        #[cfg(target_os = "linux")]
        {
            extern "C" fn at_exit() {
                restow_watch::unwatched(|| all().for_each(Paged::end));
            }
            // SAFETY: the handler is registered after the driver has started, so it runs before the
            // driver's own.
            unsafe { libc::atexit(at_exit) };
        }
    }

    /// The driver is about to shut down, so both threads must leave it alone. A later caller does their work.
    #[cfg(target_os = "linux")]
    fn end(&self) {
        self.mover.stop();
        self.pinner.stop();
        // A program that meets a fault in a call of the driver may not have called restow since.
        self.explain_any_fault();
    }

    /// Lets the pager evict. The watcher reports every launch by now, and all earlier work has finished.
    pub(super) fn start(&self, budget: u64) -> Result {
        let mut limit = lock(&self.limit);
        let bytes = self.within_the_cap(self.limit_for(budget)?);
        *limit = Limit { budget, set_at: Instant::now() };
        self.pager.allow_packing(true);
        self.pager.start(bytes);
        Ok(())
    }

    /// The most device memory that the pager may hold, given what the device has free now.
    fn limit_for(&self, budget: u64) -> Result<u64> {
        let left = LEFT_TO_OTHERS.min(self.cuda.capacity() / LEFT_FRACTION);
        Ok(budget
            .min((self.pager.figures().on_device + self.cuda.free_bytes()?).saturating_sub(left)))
    }

    /// The device keeps what the host may not take, whatever the limit. It gets no more memory for that.
    fn within_the_cap(&self, limit: u64) -> u64 {
        let (cap, figures) = (lock(&self.slabs).cap, self.pager.figures());
        limit.max(figures.live.saturating_sub(cap).min(figures.on_device))
    }

    /// Wakes the thread that moves pieces, if there are any to move.
    #[inline]
    pub(crate) fn stir(&self) {
        self.mover.wake_if(|| self.pager.is_busy());
    }

    /// Moves pieces until `is_done`.
    fn wait(&self, mut is_done: impl FnMut() -> std::result::Result<bool, StorageError>) -> Result {
        let (mut pace, mut was_retried, mut may_ask_again) = (None, false, true);
        while !is_done().map_err(|error| self.failure(error))? {
            let start = Instant::now();
            let is_exposed = self.pager.waits_for_the_link();
            self.stir();
            if self.pinner.has_stopped() {
                self.pin_a_slab();
            }
            let advanced = self.advance();
            // More host memory may come, or may have come just now. A second refusal in a row is final.
            let is_retried = advanced == Err(StorageError::OutOfMemory)
                && match self.pager.is_host_full() {
                    true => lock(&self.slabs).allow_one_more(&self.pager, &mut may_ask_again),
                    false => !was_retried,
                };
            if !is_retried {
                advanced.map_err(|error| self.failure(error))?;
            }
            was_retried = is_retried;
            pace.get_or_insert_with(|| Pace::new(WAITER_PAUSE)).pause(self.pager.figures());
            let waited = if is_exposed { start.elapsed().as_nanos() as u64 } else { 0 };
            self.waited.fetch_add(waited, Relaxed);
        }
        Ok(())
    }

    fn advance(&self) -> std::result::Result<(), StorageError> {
        if !self.has_told_of_paging.load(Relaxed)
            && self.pager.has_evicted()
            && !self.has_told_of_paging.swap(true, Relaxed)
        {
            let (limit, cap) = (Bytes(self.pager.limit()), Bytes(lock(&self.slabs).cap));
            say(format_args!(
                "device {} is full at {limit}, so restow now pages to host memory, up to {cap}",
                self.index
            ));
        }
        let advanced = self.pager.advance().inspect_err(|error| self.explain(error));
        self.pinner.wake_if(|| self.next_slab().is_some());
        advanced
    }

    fn failure(&self, error: StorageError) -> Failure {
        let (index, figures) = (self.index, self.pager.figures());
        let on_host = Bytes(figures.on_host);
        match error {
            StorageError::OutOfMemory if self.pager.is_started() || self.pager.is_host_full() => {
                Status::OutOfMemory.because(format_args!(
                    "the host has no room for more than {on_host} of device {index}'s memory"
                ))
            }
            StorageError::OutOfMemory => Status::OutOfMemory.because(format_args!(
                "device {index} or its budget has no room for what is asleep: {} is held, and {} \
                 is still away",
                Bytes(figures.on_device),
                Bytes(figures.vacant)
            )),
            error => {
                self.explain(&error);
                error.into()
            }
        }
    }

    /// Waits until a launch's allocations are on the device. A failure finishes the launch.
    #[inline]
    pub(crate) fn prepare(&self, mut launch: Launch) -> Result<Launch> {
        match self.wait(|| self.pager.is_ready(&mut launch)) {
            Ok(()) => Ok(launch),
            Err(failure) => {
                self.finish_at_once(launch);
                Err(failure)
            }
        }
    }

    fn finish_at_once(&self, launch: Launch) {
        self.pager.finish(launch, || None);
        self.stir();
    }

    /// Puts memory behind the allocation at an address, if the pager has one there.
    pub(crate) fn make_resident(&self, address: u64) -> Result {
        let found =
            self.pager.begin_finding(Purpose::Mapping, |all, _| Vec::from_iter(all.at(address)));
        found.map_or(Ok(()), |launch| self.prepare(launch).map(|it| self.finish_at_once(it)))
    }

    /// `frees` is as for [`Pager::sleep`]. If the host has no room, all with the tag is woken again.
    pub(crate) fn sleep(&self, tag: Option<Tag>, contents: Contents, frees: u64) -> Result {
        self.wait(|| Ok(self.pager.sleep(tag, contents, frees)))?;
        let slept = self.wait(|| match self.pager.is_host_full() {
            true => Err(StorageError::OutOfMemory),
            false => Ok(!self.pager.is_leaving()),
        });
        slept.inspect_err(|_| _ = self.wake(tag).and(self.trim()))?;
        Ok(self.pager.trim()?)
    }

    pub(crate) fn wake(&self, tag: Option<Tag>) -> Result {
        let woken = self.prepare(self.pager.wake(tag)).map(|launch| self.finish_at_once(launch));
        woken.and(self.pager.trim().map_err(Failure::from))
    }

    /// Changes the budget of a started pager, and waits until it holds no more than that.
    pub(crate) fn set_budget(&self, budget: u64) -> Result {
        lock(&self.limit).budget = budget;
        self.meet_limit(self.limit_for(budget)?)
    }

    /// Gives at least this much device memory back to the driver. False if none went back.
    pub(crate) fn give_back(&self, bytes: u64) -> bool {
        let held = self.pager.figures().on_device;
        self.meet_limit(held.saturating_sub(bytes)).is_ok() && self.pager.figures().on_device < held
    }

    fn meet_limit(&self, bytes: u64) -> Result {
        // The lock keeps the limit from being raised again meanwhile.
        let mut limit = lock(&self.limit);
        self.pager.set_limit(self.within_the_cap(bytes));
        let met = self.wait(|| Ok(self.pager.has_met_limit()));
        limit.set_at = Instant::now();
        self.stir();
        met
    }

    pub(super) fn set_cap(&self, cap: u64) {
        lock(&self.slabs).set_cap(cap, &self.pager);
    }

    /// Gives back the device memory and the host memory that hold nothing.
    pub(crate) fn trim(&self) -> Result {
        // A failed step is reported to the launch that needs it.
        _ = self.wait(|| Ok(!self.pager.is_moving_freed_pieces()));
        self.pager.trim()?;
        let unused = lock(&self.slabs).take_unused(&self.pager);
        drop(unused);
        Ok(())
    }

    /// `freed` are allocations that the program has freed, and that the pager still follows.
    pub(crate) fn figures(&self, freed: impl Iterator<Item = AllocationId>) -> Figures {
        let figures = self.pager.figures_without(freed);
        Figures {
            host_bytes: figures.on_host,
            pinned_bytes: lock(&self.slabs).pinned_bytes,
            spilled_bytes: figures.saved,
            fetched_bytes: figures.fetched,
            crossed_bytes: figures.crossed,
            packed_bytes: figures.packed,
        }
    }

    pub(super) fn is_lost(&self) -> bool {
        self.cuda.free_bytes() == Err(StorageError::DeviceLost)
    }

    /// Says once that paging may be why the device has faulted, if it has.
    pub(crate) fn explain_any_fault(&self) {
        if let Err(error) = self.cuda.free_bytes() {
            self.explain(&error);
        }
    }

    fn explain(&self, error: &StorageError) {
        let may_be_paging = *error == StorageError::DeviceLost && self.cuda.has_faulted();
        if may_be_paging && !self.has_told_of_a_fault.swap(true, Relaxed) {
            let cause = match self.pager.is_started() {
                true => {
                    "paging may be the cause. A kernel may have used memory that was on the host, \
                         through a pointer that restow cannot see"
                }
                false => "sleep may be the cause. A kernel may have used memory that was asleep",
            };
            say(format_args!(
                "device {} has faulted, and {cause}. Keep such memory on the device with \
                 restow.keep(tensor), or restow_keep in C.",
                self.index
            ));
        }
    }

    fn move_pieces(&self) {
        let (mut pace, mut told_at) = (Pace::new(MOVER_PAUSE), Instant::now());
        loop {
            self.mover.stop_if_asked();
            // A caller that needs the failed step takes it again, and reports the failure.
            let has_failed = self.advance().is_err();
            if !has_failed && self.pager.is_busy() {
                pace.pause(self.pager.figures());
            } else {
                self.mover.sleep_unless(|| !has_failed && self.pager.is_busy(), REFRESH);
                pace = Pace::new(MOVER_PAUSE);
            }
            let passed = std::mem::replace(&mut told_at, Instant::now()).elapsed();
            let waited = Duration::from_nanos(self.waited.swap(0, Relaxed));
            self.pager.note_time(passed.saturating_sub(waited), waited);
            self.refresh_limit();
        }
    }

    /// Takes back the device memory that others have let go, and meets a budget that was out of reach.
    fn refresh_limit(&self) {
        let Ok(mut limit) = self.limit.try_lock() else { return };
        let now = self.pager.limit();
        if limit.set_at.elapsed() >= REFRESH && now != limit.budget && self.pager.is_started() {
            let free = self.limit_for(limit.budget).unwrap_or(0);
            self.pager.set_limit(self.within_the_cap(free.max(now).min(limit.budget)));
            limit.set_at = Instant::now();
        }
    }

    fn pin_slabs(&self) {
        loop {
            self.pinner.stop_if_asked();
            self.pin_a_slab();
            self.pinner.sleep_unless(|| self.next_slab().is_some(), Duration::MAX);
        }
    }

    /// The size of the slab that should be pinned now, if any.
    fn next_slab(&self) -> Option<u64> {
        lock(&self.slabs).next(&self.pager)
    }

    fn pin_a_slab(&self) {
        if let Some(size) = self.next_slab() {
            let slab = (size <= spare_on_the_machine()).then(|| PinnedSlab::new(&self.cuda, size));
            lock(&self.slabs).add(slab.and_then(std::result::Result::ok), &self.pager);
        }
    }
}
