//! A device's running pager. One thread moves pieces while the program runs on, and another pins host
//! memory ahead of need. A caller that has to wait moves pieces itself.

use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use restow::Bytes;
use restow::storage::StorageError;
use restow_cuda::{CudaDevice, CudaPaging, PinnedSlab};
use restow_pager::{AllocationId, Launch, Pager, Purpose};

use super::slabs::{Slabs, spare_on_the_machine};
use crate::failure::{Result, Status, say};
use crate::forks;
use crate::stream_name::MOST_DEVICES;

/// The device memory that is left to cuBLAS, NCCL and the driver, and the most of a device that this is.
const LEFT_TO_OTHERS: u64 = 512 << 20;
const LEFT_FRACTION: u64 = 16;
/// How often the limit follows the device's free memory.
const REFRESH: Duration = Duration::from_millis(200);
/// A poller pauses this long, and spins to do so: a sleep would leave the link idle for longer. Once
/// nothing has moved for a while, it is waiting for a long kernel, and naps.
const PAUSE: Duration = Duration::from_micros(8);
const SPIN_FOR: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_micros(100);

static PAGERS: [OnceLock<Paged>; MOST_DEVICES] = [const { OnceLock::new() }; MOST_DEVICES];

pub(crate) struct Paged {
    pub(super) index: usize,
    cuda: CudaDevice,
    state: Mutex<State>,
    /// Wake the two threads.
    has_moves: Condvar,
    needs_slab: Condvar,
}

pub(crate) struct State {
    pub(crate) pager: Pager<CudaPaging>,
    slabs: Slabs,
    budget: u64,
    /// When the limit was last set.
    limited_at: Instant,
    is_mover_asleep: bool,
    is_pinner_asleep: bool,
    has_told_of_a_fault: bool,
}

impl State {
    /// The device keeps what the host may not take, whatever the limit.
    fn set_limit(&mut self, limit: u64) {
        let least = self.pager.figures().live.saturating_sub(self.slabs.cap);
        self.pager.set_limit(limit.max(least));
        self.limited_at = Instant::now();
    }
}

/// `struct restow_paging`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Figures {
    pub(crate) host_bytes: u64,
    pinned_bytes: u64,
    pub(crate) spilled_bytes: u64,
    fetched_bytes: u64,
}

/// The pager of a device, once paging has begun there.
#[inline]
pub(crate) fn of(index: usize) -> Option<&'static Paged> {
    PAGERS[index].get().filter(|_| !forks::is_child())
}

pub(crate) fn all() -> impl Iterator<Item = &'static Paged> {
    (0..MOST_DEVICES).filter_map(of)
}

/// The most device memory that a pager may hold, given what it holds now.
pub(super) fn limit_for(cuda: &CudaDevice, budget: u64, held: u64) -> Result<u64> {
    let left = LEFT_TO_OTHERS.min(cuda.capacity() / LEFT_FRACTION);
    Ok(budget.min((held + cuda.free_bytes()?).saturating_sub(left)))
}

impl Paged {
    /// Makes a pager the device's own, and starts its threads. The caller holds the device's lock.
    pub(super) fn publish(
        (index, cuda): (usize, &CudaDevice),
        pager: Pager<CudaPaging>,
        (budget, limit): (u64, u64),
        cap: u64,
    ) -> &'static Self {
        let mut slabs = Slabs::default();
        slabs.cap = cap;
        let (is_mover_asleep, is_pinner_asleep, has_told_of_a_fault) = Default::default();
        let limited_at = Instant::now();
        let mut state = State {
            pager,
            slabs,
            budget,
            limited_at,
            is_mover_asleep,
            is_pinner_asleep,
            has_told_of_a_fault,
        };
        state.set_limit(limit);
        let (has_moves, needs_slab) = Default::default();
        let new =
            Self { index, cuda: cuda.clone(), state: Mutex::new(state), has_moves, needs_slab };
        let paged = PAGERS[index].get_or_init(|| new);
        for (name, run) in
            [("restow-pager", Self::move_pieces as fn(_)), ("restow-pinner", Self::pin_slabs)]
        {
            let spawned = thread::Builder::new()
                .name(name.into())
                .spawn(move || restow_watch::unwatched(|| run(paged)));
            spawned.expect("a process can start two threads");
        }
        paged
    }

    /// A panic under the lock has ended the call that it was in with an error already.
    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets go of the lock, and wakes the threads that have something to do now.
    pub(crate) fn unlock(&self, mut state: MutexGuard<'_, State>) {
        let State { pager, slabs, is_mover_asleep, is_pinner_asleep, .. } = &mut *state;
        if pager.is_busy() && std::mem::take(is_mover_asleep) {
            self.has_moves.notify_one();
        }
        if slabs.next(pager).is_some() && std::mem::take(is_pinner_asleep) {
            self.needs_slab.notify_one();
        }
    }

    /// Moves pieces until `is_done`. The lock is let go between attempts, and held on return.
    pub(crate) fn wait<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        mut is_done: impl FnMut(&mut Pager<CudaPaging>) -> std::result::Result<bool, StorageError>,
    ) -> (MutexGuard<'a, State>, Result) {
        let mut pace = Pace::new();
        let mut outcome = is_done(&mut state.pager);
        while outcome == Ok(false) {
            outcome = match state.pager.advance() {
                Err(StorageError::OutOfMemory)
                    if state.pager.is_host_full() && state.slabs.allow_one_more() =>
                {
                    Ok(false)
                }
                advanced => advanced.and_then(|()| is_done(&mut state.pager)),
            };
            if outcome == Ok(false) {
                state = self.pause(state, &mut pace);
            }
        }
        let outcome = outcome.map(drop).map_err(|error| match error {
            StorageError::OutOfMemory => Status::OutOfMemory.because(format_args!(
                "device {} is full, and the host has no room for more overflow than {}",
                self.index,
                Bytes(state.pager.figures().on_host)
            )),
            error => {
                self.explain(&mut state, &error);
                error.into()
            }
        });
        (state, outcome)
    }

    /// Brings allocations to the device, where they stay until the launch is finished.
    pub(crate) fn prepare<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        operands: Vec<AllocationId>,
        purpose: Purpose,
    ) -> (MutexGuard<'a, State>, Result<Launch>) {
        let mut launch = state.pager.begin(operands, purpose);
        match self.wait(state, |pager| pager.is_ready(&mut launch)) {
            (state, Ok(())) => (state, Ok(launch)),
            (mut state, Err(failure)) => {
                state.pager.finish(launch, None);
                (state, Err(failure))
            }
        }
    }

    /// Puts memory behind the allocation at an address, if the pager has one there.
    pub(crate) fn make_resident(&self, address: u64) -> Result {
        let state = self.lock();
        let operands = state.pager.allocation_at(address).into_iter().collect();
        let (mut state, launch) = self.prepare(state, operands, Purpose::Mapping);
        let outcome = launch.map(|launch| state.pager.finish(launch, None));
        self.unlock(state);
        outcome
    }

    /// Changes the budget, and waits until the pager holds no more than that.
    pub(crate) fn set_budget(&self, budget: u64) -> Result {
        let mut state = self.lock();
        state.budget = budget;
        let limit = limit_for(&self.cuda, budget, state.pager.figures().on_device)?;
        self.meet_limit(state, limit)
    }

    /// Gives at least this much device memory back to the driver. False if none went back.
    pub(crate) fn give_back(&self, bytes: u64) -> bool {
        let state = self.lock();
        let held = state.pager.figures().on_device;
        self.meet_limit(state, held.saturating_sub(bytes)).is_ok()
            && self.lock().pager.figures().on_device < held
    }

    fn meet_limit(&self, mut state: MutexGuard<'_, State>, limit: u64) -> Result {
        state.set_limit(limit);
        let (mut state, outcome) = self.wait(state, |pager| Ok(pager.has_met_limit()));
        state.limited_at = Instant::now();
        self.unlock(state);
        outcome
    }

    pub(crate) fn set_cap(&self, cap: u64) {
        self.lock().slabs.cap = cap;
    }

    /// Gives back the device memory and the host memory that hold nothing.
    pub(crate) fn trim(&self) -> Result {
        let mut state = self.lock();
        let State { pager, slabs, .. } = &mut *state;
        pager.trim()?;
        let unused = slabs.take_unused(pager);
        drop((state, unused));
        Ok(())
    }

    pub(crate) fn figures(&self) -> Figures {
        let state = self.lock();
        let restow_pager::Figures { on_host, saved, fetched, .. } = state.pager.figures();
        let pinned_bytes = state.slabs.pinned_bytes;
        Figures { host_bytes: on_host, pinned_bytes, spilled_bytes: saved, fetched_bytes: fetched }
    }

    pub(super) fn is_lost(&self) -> bool {
        self.cuda.free_bytes() == Err(StorageError::DeviceLost)
    }

    /// Says once that paging may be why the device has faulted, if it has.
    pub(crate) fn explain_any_fault(&self) {
        if let Err(error) = self.cuda.free_bytes() {
            self.explain(&mut self.lock(), &error);
        }
    }

    fn explain(&self, state: &mut State, error: &StorageError) {
        let may_be_paging = *error == StorageError::DeviceLost && self.cuda.has_faulted();
        if may_be_paging && !std::mem::replace(&mut state.has_told_of_a_fault, true) {
            say(format_args!(
                "device {} has faulted, and paging may be the cause. A kernel may have used memory that \
                 was on the host, through a pointer that restow cannot see. Keep such memory on the device \
                 with restow.keep(tensor), or restow_keep in C.",
                self.index
            ));
        }
    }

    fn pause<'a>(&'a self, state: MutexGuard<'a, State>, pace: &mut Pace) -> MutexGuard<'a, State> {
        let figures = state.pager.figures();
        self.unlock(state);
        pace.pause(figures);
        self.lock()
    }

    fn move_pieces(&self) {
        let (mut state, mut pace) = (self.lock(), Pace::new());
        loop {
            // A caller that needs the failed step takes it again, and reports the failure.
            let advanced =
                state.pager.advance().inspect_err(|error| self.explain(&mut state, error));
            if advanced.is_ok() && state.pager.is_busy() {
                state = self.pause(state, &mut pace);
            } else {
                state.is_mover_asleep = true;
                let woken = self.has_moves.wait_timeout(state, REFRESH);
                (state, pace) = (woken.unwrap_or_else(PoisonError::into_inner).0, Pace::new());
            }
            self.refresh_limit(&mut state);
        }
    }

    /// Takes back the device memory that others have let go, and meets a budget that was out of reach.
    fn refresh_limit(&self, state: &mut State) {
        if state.pager.limit() != state.budget && state.limited_at.elapsed() >= REFRESH {
            let free = limit_for(&self.cuda, state.budget, state.pager.figures().on_device);
            state.set_limit(free.unwrap_or(0).max(state.pager.limit()).min(state.budget));
        }
    }

    fn pin_slabs(&self) {
        let mut state = self.lock();
        loop {
            let State { pager, slabs, .. } = &mut *state;
            let Some(size) = slabs.next(pager) else {
                state.is_pinner_asleep = true;
                state = self.needs_slab.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            drop(state);
            let slab = (size <= spare_on_the_machine()).then(|| PinnedSlab::new(&self.cuda, size));
            state = self.lock();
            let State { pager, slabs, .. } = &mut *state;
            slabs.add(slab.and_then(std::result::Result::ok), pager);
        }
    }
}

/// How long a poller pauses.
struct Pace {
    figures: restow_pager::Figures,
    changed_at: Instant,
}

impl Pace {
    fn new() -> Self {
        Self { figures: Default::default(), changed_at: Instant::now() }
    }

    fn pause(&mut self, figures: restow_pager::Figures) {
        let now = Instant::now();
        if std::mem::replace(&mut self.figures, figures) != figures {
            self.changed_at = now;
        }
        if now - self.changed_at >= SPIN_FOR {
            thread::sleep(NAP);
        }
        while now.elapsed() < PAUSE {
            std::hint::spin_loop();
        }
    }
}
