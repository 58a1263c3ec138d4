//! The manager itself: making one, its lock, and shutting it down.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::fmt;
use core::sync::atomic::AtomicU64;

use restow_handle::{Handle, Inbox};
use restow_storage::{CopyQueue, Limits, QueueLock, Storage, StorageError, Timeline};

use crate::error::Result;
use crate::pool_kind::Cap;
use crate::staging::Transfers;
use crate::state::{Loan, Mover, Patience, Role, Slot, State};
use crate::sync::{Guard, Mutex, Signal, Thread};
use crate::{Config, Error, Event, Layout, Leaks, Lifetime, PoolKind, Scope};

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
    /// `None` only while it is being shut down.
    state: Mutex<Option<State<S>>>,
    pub(crate) inbox: Inbox,
    pub(crate) generation: Arc<AtomicU64>,
    pub(crate) config: Config,
    limits: Limits,
    /// The lock that growing and shrinking an arena take.
    pub(crate) arena_lock: Option<Arc<dyn QueueLock>>,
    /// Those of the queues that spilling has to itself.
    pub(crate) spill_locks: [Option<Arc<dyn QueueLock>>; 2],
    pub(crate) transfers: Signal<Transfers>,
}

/// The manager's state, locked.
pub(crate) struct Locked<'a, S: Storage>(Guard<'a, Option<State<S>>>);

impl<S: Storage> core::ops::Deref for Locked<'_, S> {
    type Target = State<S>;

    #[inline]
    fn deref(&self) -> &State<S> {
        self.0.as_ref().expect("the manager is running")
    }
}

impl<S: Storage> core::ops::DerefMut for Locked<'_, S> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State<S> {
        self.0.as_mut().expect("the manager is running")
    }
}

impl<S: Storage> Manager<S> {
    /// A manager that holds nothing yet.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a slack that is negative or not a number, a staging cap under the
    /// device's alignment, a lazy stable layout, or spilling in a layout that cannot.
    /// [`Error::Storage`] if the device cannot have the layout.
    pub fn new(mut storage: S, config: Config) -> Result<Self> {
        let limits = storage.limits().clone();
        let config =
            if config.wants_best_layout { config.layout(Layout::best(&limits)) } else { config };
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
        let state = State::new(storage, config.clone())?;
        let generation = state.core.generations.shared.clone();
        Ok(Self {
            state: Mutex::new(Some(state)),
            inbox: Inbox::new(),
            generation,
            config,
            limits,
            arena_lock,
            spill_locks: [None, None],
            transfers: Signal::default(),
        })
    }

    /// The device's limits.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Changes the budget, or lifts it. If more than that is reserved, empty pages are released now
    /// and nothing grows until the rest fits; a [cleanup](Self::cleanup) gets there soonest. A manager that
    /// [spills](Config::spill) gets there in its next `reserve_moving`, `make_resident` or `cleanup`, as
    /// far as pins and the host's cap allow.
    ///
    /// # Errors
    /// The back end's, from releasing. The budget has changed all the same.
    pub fn set_budget(&self, budget: Option<u64>) -> Result<()> {
        self.blocking(None, |state, _| {
            let account = state.core.pages.account_mut(PoolKind::Device);
            account.cap = budget;
            if budget.is_some_and(|budget| account.reserved > budget) {
                state.spill.has_chores |= state.core.config.spill.is_some();
                state.catch_up()?;
                for kind in state.pools.kinds().filter(|kind| kind.cap() == Cap::Budget) {
                    state.trim(kind, Patience::Overlap)?;
                }
            }
            Ok(())
        })
    }

    /// Gives `lifetime` to this thread's requests that name none, until the scope is dropped. The
    /// newest scope wins. Without the `std` feature a scope covers every thread.
    pub fn scope(&self, lifetime: Lifetime) -> Scope {
        let mut state = self.current();
        let ticket = state.lend(&self.inbox, Loan::Scope);
        state.scopes.push((ticket.key(), Thread::current(), lifetime));
        Scope { _ticket: ticket }
    }

    /// Calls `hook` with the events that [describe](Self::describe) the present, and then with every
    /// later one but those of shutting down. It replaces any earlier hook, and is dropped with the
    /// manager. It runs under the manager's lock, so it must not call the manager or panic.
    pub fn set_event_hook(&self, mut hook: impl FnMut(&Event<'_>) + Send + 'static) {
        let mut state = self.current();
        state.describe().replay(&mut hook);
        let old = state.core.events.0.replace(Box::new(hook));
        drop(state);
        drop(old);
    }

    /// Removes the event hook.
    pub fn clear_event_hook(&self) {
        let old = self.current().core.events.0.take();
        drop(old);
    }

    /// Tells the event hook that a step of the workload has ended. It changes nothing else.
    pub fn mark_step(&self) {
        self.current().core.events.emit(PoolKind::Device, || Event::Step);
    }

    /// Takes in dropped handles, asks the streams how far they have got, and releases the pages that
    /// are due. Never waits for their work.
    ///
    /// # Errors
    /// The back end's.
    pub fn poll(&self) -> Result<()> {
        self.blocking(None, |state, _| {
            state.catch_up()?;
            state.maintain(PoolKind::Device, &mut Mover::None)?;
            state.check_device()
        })
    }

    /// Blocks until all that has been submitted is finished, and then [polls](Self::poll).
    ///
    /// # Errors
    /// [`Error::TimedOut`] or [`Error::DeviceLost`].
    pub fn synchronize(&self) -> Result<()> {
        let (waits, timelines) = {
            let streams = &self.lock().core.streams;
            (streams.waits(streams.all_submitted().uses(), None)?, streams.timelines())
        };
        self.wait_unlocked(&waits)?;
        let drained = timelines.iter().try_for_each(|it| it.drain(self.config.timeout));
        self.lock().core.streams.note(drained)?;
        self.poll()
    }

    /// Waits for submitted work, frees everything, and says what was still live. Dropping the
    /// manager does the same. Handles may outlive it, and are then only names.
    ///
    /// # Errors
    /// [`Error::TimedOut`], or another failure of the wait. The memory is then leaked rather than
    /// freed under running work; to be able to retry, [`synchronize`](Self::synchronize) first.
    /// A lost device is no error here.
    pub fn shutdown(mut self) -> Result<Leaks> {
        let holders = self.holders();
        self.release_all().map(|()| Leaks { holders })
    }

    /// Walks every allocation and page. For tests.
    ///
    /// # Panics
    /// If one of the manager's invariants is broken.
    pub fn check_invariants(&self) {
        self.current().check_invariants();
    }

    fn release_all(&mut self) -> Result<()> {
        let Some(mut state) = self.state.get_mut().take() else { return Ok(()) };
        let streams = &mut state.core.streams;
        let ends = streams.all_submitted();
        // One failed wait may be a passing fault, and giving up leaks the device.
        let waited = streams.wait_for(ends.uses()).or_else(|_| streams.wait_for(ends.uses()));
        match waited {
            Err(error) if !streams.lost => {
                core::mem::forget(state.core.storage);
                Err(error.into())
            }
            _ => {
                state.core.pages.all_backed().for_each(|page| state.core.storage.release(page));
                Ok(())
            }
        }
    }

    #[inline]
    pub(crate) fn lock(&self) -> Locked<'_, S> {
        #[cfg(feature = "std")]
        if cfg!(debug_assertions) {
            return Locked(self.state.lock_unless_stuck(self.config.timeout));
        }
        Locked(self.state.lock())
    }

    /// The state, with every drop so far taken in.
    #[inline]
    pub(crate) fn current(&self) -> Locked<'_, S> {
        let mut state = self.lock();
        state.take_in(&self.inbox);
        state
    }

    #[inline]
    pub(crate) fn slot(&self, handle: &Handle) -> Result<Slot> {
        self.inbox.slot(handle).map(Slot).map_err(Error::of_handle)
    }
}

impl<S: Storage> State<S> {
    /// Runs `call` with the right to move through `queue`, unless a capture is being recorded.
    pub(crate) fn with_queue<R>(
        &mut self,
        queue: &mut dyn CopyQueue<S>,
        call: impl FnOnce(&mut Self, &mut Mover<'_, '_, S>) -> Result<R>,
    ) -> Result<R> {
        self.check_device()?;
        if self.core.recordings > 0 {
            return call(self, &mut Mover::None);
        }
        self.poison_if_asked(queue)?;
        if self.core.has_waits() {
            // The call can then have the ranges that were just filled.
            return Err(StorageError::WouldBlock.into());
        }
        let stream = self.core.streams.enrol(queue.timeline(), Role::CopyQueue)?;
        let outcome = call(self, &mut Mover::Queue(queue, stream))?;
        self.poison_if_asked(queue).map(|()| outcome)
    }

    fn poison_if_asked(&mut self, queue: &mut dyn CopyQueue<S>) -> Result<()> {
        if self.core.config.poison { self.core.poison(queue) } else { Ok(()) }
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
