//! The manager itself: making one, its locks, and how a call waits.
//!
//! Locks are taken in this order: the copy queue's, the back end's, the spill queues', the manager's. A
//! runtime that calls the manager while it holds its queue's lock keeps that order too.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::sync::atomic::AtomicU64;

use restow_handle::{Handle, Inbox};
use restow_storage::{CopyQueue, Limits, QueueLock, SpillQueues, Storage, Wait, holding};

use crate::call::{Call, Drops, Mover, Step, Stop};
use crate::error::Result;
use crate::pooling::{driver, poison};
use crate::records::{self, Core, Role, Slot};
use crate::staging::Transfers;
use crate::state::shortage::full;
use crate::state::uses::Use;
use crate::state::{State, intake};
use crate::sync::{Guard, Mutex};
use crate::{Access, Config, Error, Layout};

/// Manages the memory of one device.
///
/// Threads may share it: each call takes one lock. Only a call that is handed a copy queue or a
/// recorder moves an allocation, and only one whose docs say so blocks on the device.
///
/// A call waits for the device with the lock released, so other threads carry on. It keeps the lock
/// during the driver's own calls, during [parking](Config::park), and while wgpu maps memory. On
/// Vulkan, any call that grows or shrinks an arena blocks until the driver has bound it.
///
/// A thread may call the manager while it holds its [queue's lock](restow_storage::QueueLock), if the
/// back end offers that lock. If it does not, the manager's lock comes first: never call the manager
/// under the queue's. A debug build turns that deadlock into a panic, once twice the
/// [timeout](Config::timeout) has passed.
///
/// # Ordering device work
/// With [streams](Self::stream), the manager orders everything: a handle may be dropped, and its
/// allocation moved, while work on it is in flight. Without them, submit the work that uses a
/// [resolved](Self::resolve) range before the next call that may move, on the same device queue as
/// the copies, and keep a handle until that work has finished.
pub struct Manager<S: Storage> {
    /// Shared with nobody, but for the clone that leaks it when running work cannot be waited for.
    state: Arc<Mutex<State<S>>>,
    pub(crate) inbox: Inbox,
    pub(crate) generation: Arc<AtomicU64>,
    pub(crate) config: Config,
    limits: Limits,
    /// The lock that growing and shrinking an arena take.
    arena_lock: Option<Arc<dyn QueueLock>>,
    /// The locks of the queues that spilling has to itself.
    spill_locks: [Option<Arc<dyn QueueLock>>; 2],
    pub(crate) transfers: Transfers,
}

/// The manager's state, locked.
pub(crate) type Locked<'a, S> = Guard<'a, State<S>>;

impl<S: Storage> Manager<S> {
    /// A manager that holds nothing yet.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a slack that is negative or not a number, a staging cap under the
    /// device's alignment, a lazy stable layout, or spilling in a layout that cannot.
    /// [`Error::Storage`] if the device cannot have the layout, or its spill queues cannot be made.
    pub fn new(mut storage: S, config: Config) -> Result<Self> {
        let limits = storage.limits().clone();
        let config = config.on_device(&limits);
        if config.slack.is_some_and(|slack| !(0.0..).contains(&slack)) {
            return Err(Error::Invalid("the slack must be a fraction of 0 or more"));
        }
        if config.staging_cap < limits.alignment {
            return Err(Error::Invalid("the staging cap must be at least the device's alignment"));
        }
        if config.lazy && config.layout == Layout::Stable {
            return Err(Error::Invalid("the stable layout cannot be lazy"));
        }
        if config.spill.is_some() && !matches!(config.layout, Layout::Compact | Layout::Arena) {
            return Err(Error::Invalid("spilling needs the compact or the arena layout"));
        }
        storage.set_timeout(config.timeout);
        let arena_lock = storage.queue_lock().filter(|_| config.layout == Layout::Arena);
        let spill_queues = if config.spill.is_some() { storage.spill_queues()? } else { None };
        let state = State::new(storage, config.clone())?;
        let generation = state.core.generations.shared.clone();
        let mut manager = Self {
            state: Arc::new(Mutex::new(state)),
            inbox: Inbox::new(),
            generation,
            config,
            limits,
            arena_lock,
            spill_locks: [None, None],
            transfers: Transfers::default(),
        };
        spill_queues.map_or(Ok(()), |queues| manager.set_spill_queues(queues)).map(|()| manager)
    }

    pub(crate) fn set_spill_queues(&mut self, queues: SpillQueues<S>) -> Result<()> {
        self.spill_locks = queues.each_ref().map(|queue| queue.queue_lock());
        let State { core, swap, .. } = &mut *self.lock();
        swap.link.set_queues(core, queues)
    }

    /// The device's limits.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Waits for submitted work, and frees all memory. A second call finds nothing to do.
    pub(crate) fn release_all(&mut self) -> Result<()> {
        let Some(state) = Arc::get_mut(&mut self.state) else { return Ok(()) };
        let Core { streams, pages, storage, events, .. } = &mut state.get_mut().core;
        let ends = streams.all_submitted();
        events.0 = None;
        // One failed wait may be a passing fault, and giving up leaks the device.
        match streams.wait_for(ends.uses()).or_else(|_| streams.wait_for(ends.uses())) {
            Err(error) if !streams.lost => {
                core::mem::forget(self.state.clone());
                return Err(error.into());
            }
            _ => pages.drain().for_each(|page| storage.release(page)),
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn lock(&self) -> Locked<'_, S> {
        #[cfg(feature = "std")]
        if cfg!(debug_assertions) {
            return self.state.lock_unless_stuck(self.config.timeout);
        }
        self.state.lock()
    }

    /// The state, with every drop so far taken in.
    #[inline]
    pub(crate) fn current(&self) -> Locked<'_, S> {
        let mut state = self.lock();
        intake::take_in(&mut state, &self.inbox);
        state
    }

    #[inline]
    pub(crate) fn slot(&self, handle: &Handle) -> Result<Slot> {
        self.inbox.slot(handle).map(Slot).map_err(Error::of_handle)
    }

    #[inline]
    pub(crate) fn use_of(&self, slot: Slot, access: Access) -> Use<'_> {
        Use { inbox: &self.inbox, slot, access }
    }

    /// Runs `attempt` under the locks until it is done or has failed. Whenever it [stops](Stop) for device
    /// work, this waits with the manager's lock released, and starts it again.
    ///
    /// Also returns the waits that must pass before the call returns.
    pub(crate) fn retrying<R>(
        &self,
        mut queue: Option<&mut dyn CopyQueue<S>>,
        drops: Drops,
        mut attempt: impl FnMut(&mut State<S>, &mut Call<S>) -> Step<R>,
    ) -> Result<(R, Vec<Wait<S::Timeline>>)> {
        let queue_lock = queue.as_ref().and_then(|queue| queue.queue_lock());
        let [fetch, copy_out] =
            self.spill_locks.each_ref().map(|it| queue.as_ref().and(it.as_ref()));
        // A call with no queue takes the back end's lock only once it has found that it must bind.
        let (mut restarts, mut may_bind) = (0, queue.is_some() || self.arena_lock.is_none());
        loop {
            let arena_lock = self.arena_lock.as_ref().filter(|_| may_bind);
            let locks = [queue_lock.as_ref(), arena_lock, fetch, copy_out];
            let (outcome, waits) = holding(&locks, || {
                loop {
                    let queue = queue.as_mut().map(|queue| &mut **queue as &mut dyn CopyQueue<S>);
                    let mut call = Call::new(Mover::None, restarts, may_bind);
                    call.has_drops_left = drops == Drops::LeaveAtFirst && restarts == 0;
                    let (outcome, waits) = self.attempt(queue, call, &mut attempt);
                    restarts += 1;
                    if !(may_bind && matches!(outcome, Err(Stop::Bind(_)))) {
                        return Ok::<_, Error>((outcome, waits));
                    }
                    self.wait_unlocked(&waits)?;
                }
            })?;
            match outcome {
                Ok(value) => return Ok((value, waits)),
                Err(Stop::Failed(error)) => return Err(error),
                Err(Stop::Bind(_)) => may_bind = true,
                Err(_) => {}
            }
            self.wait_unlocked(&waits)?;
        }
    }

    /// One attempt under the manager's lock, and the waits that follow from it. The call may use its queue
    /// unless a capture is being recorded.
    fn attempt<'q, R>(
        &self,
        queue: Option<&'q mut dyn CopyQueue<S>>,
        mut call: Call<'q, S>,
        attempt: &mut impl FnMut(&mut State<S>, &mut Call<S>) -> Step<R>,
    ) -> (Step<R>, Vec<Wait<S::Timeline>>) {
        let state = &mut *if call.has_drops_left { self.lock() } else { self.current() };
        let mut outcome = (|| {
            if let Some(queue) = queue {
                state.core.check_device()?;
                let stream = state.core.streams.enrol(queue.timeline(), Role::CopyQueue)?;
                (call.mover, call.is_barred) =
                    (Mover::Queue(queue, stream), state.core.recordings > 0);
                if call.restarts == 0 {
                    state.swap.measures.begin_call(&mut state.core);
                }
            }
            poison::fill_freed(&mut state.core, &mut call)?;
            // The call can then have the ranges that were just filled.
            crate::call::wait_for(&state.core, &call.awaited)?;
            let value = attempt(state, &mut call)?;
            // The call's own work is done, and a debugging aid must not undo it. A later call tries again.
            _ = poison::fill_freed(&mut state.core, &mut call);
            Ok(value)
        })();
        match &outcome {
            Err(Stop::Wait(work) | Stop::Bind(work)) => call.awaited.inherit(work),
            &Err(Stop::Full(pool, asked)) => outcome = Err(full(state, &call, pool, asked).into()),
            _ => {}
        }
        let waits = state.core.streams.waits(call.awaited.uses(), None);
        (outcome, waits.expect("only submitted work is awaited"))
    }

    /// As [`retrying`](Self::retrying), and then waits as the call must.
    pub(crate) fn blocking<R>(
        &self,
        queue: Option<&mut dyn CopyQueue<S>>,
        attempt: impl FnMut(&mut State<S>, &mut Call<S>) -> Step<R>,
    ) -> Result<R> {
        let (value, waits) = self.retrying(queue, Drops::TakeIn, attempt)?;
        self.finish_call(&waits).map(|()| value)
    }

    /// Waits as a call must before it returns, and frees what that work held.
    pub(crate) fn finish_call(&self, waits: &[Wait<S::Timeline>]) -> Result<()> {
        if !waits.is_empty() {
            self.wait_unlocked(waits)?;
            driver::catch_up(&mut self.lock().core)?;
        }
        Ok(())
    }

    /// Runs `work`, which may put memory behind a lazy arena, with the lock that this takes.
    #[inline]
    pub(crate) fn backing<R>(&self, work: impl FnOnce() -> R) -> R {
        match self.arena_lock.as_ref().filter(|_| self.config.lazy) {
            None => work(),
            lock => holding(&[lock], work),
        }
    }

    /// Blocks with the lock released, so that other threads carry on.
    pub(crate) fn wait_unlocked(&self, waits: &[Wait<S::Timeline>]) -> Result<()> {
        for wait in waits {
            let reached = records::wait(wait, self.config.timeout);
            self.lock().core.streams.note_wait(wait, reached)?;
        }
        Ok(())
    }
}

impl<S: Storage> Drop for Manager<S> {
    fn drop(&mut self) {
        // A failure has leaked the memory, which is all that could be done about it here.
        let _ = self.release_all();
    }
}

impl<S: Storage> fmt::Debug for Manager<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Manager").field("config", &self.config).finish_non_exhaustive()
    }
}
