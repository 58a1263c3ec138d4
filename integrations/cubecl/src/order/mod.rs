//! The order between the stock runtime's queue and the two *lanes*, which copy to and from the host.
//!
//! The manager orders work by timelines. The stock queue has none, and making it signal one costs as much
//! as several launches. So its work is only counted, and it signals now and then, or when somebody must
//! wait for it. There are two modes:
//!
//! - While nothing crosses, work counts as finished once it is handed over, since nothing can overtake it.
//!   Launches then need no batches.
//! - From a crossing on, the order is *tracking*: each launch is a batch, and counts as finished only after
//!   a signal. A crossing waits for the work that the manager names, and for all work that was not tracked.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use restow::storage::{StorageError, Timeline, Wait};

use crate::stock_server::{StockServer, storage_error};

type Result<T = ()> = std::result::Result<T, StorageError>;

/// Tracking stops after this many launches with no crossing, which is a few steps of a large model.
const QUIET_LAUNCHES: u32 = 4096;
/// Signals that have passed are looked for at the latest when this many are pending.
const MOST_PENDING: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    ToHost,
    ToDevice,
}

/// The kinds of work on the stock queue, each with its own count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// The batches of the program's launches, writes and reads.
    Launch,
    /// The manager's copies on the device.
    Move,
    /// Work of which the manager has no stamp.
    Untracked,
}

/// A number for each [`Kind`].
type Counts = [u64; 3];

/// What a lane's copy runs after. 0 is no wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct After {
    pub(crate) signal: u64,
    /// By [`Lane`].
    pub(crate) lanes: [u64; 2],
}

/// The stock runtime's queue and the lanes, as one graphics API has them.
pub(crate) trait Queues: Send {
    /// How many launches share one signal while tracking.
    fn launches_per_signal(&self) -> u32;

    /// Makes the stock queue signal `value` after all that it has been handed.
    fn signal(&mut self, value: u64) -> Result;

    /// Makes the stock queue's later work wait for a lane's `value`.
    fn hold_back(&mut self, lane: Lane, value: u64) -> Result;

    /// The timeline of a lane, or with `None` that of the stock queue's signals.
    fn timeline(&self, lane: Option<Lane>) -> &dyn AnyTimeline;
}

/// A [`Timeline`] of any back end.
pub(crate) trait AnyTimeline {
    fn value(&self) -> Result<u64>;

    fn wait_for(&self, value: u64, timeout: Duration) -> Result;
}

impl<T: Timeline> AnyTimeline for T {
    fn value(&self) -> Result<u64> {
        self.reached()
    }

    fn wait_for(&self, value: u64, timeout: Duration) -> Result {
        self.wait(value, timeout)
    }
}

/// Only the device's own thread uses it, so nobody waits for its lock.
pub(crate) struct Order {
    is_tracking: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` if there are no lanes. Nothing is ever tracked then.
    queues: Option<Box<dyn Queues>>,
    handed_over: Counts,
    /// What had been handed over when tracking last began. The manager takes that for finished.
    counted_early: Counts,
    /// What a signal has shown to be finished.
    finished: Counts,
    /// The signals that are not known to have passed, each with what was handed over before it.
    pending: VecDeque<(u64, Counts)>,
    last_signal: u64,
    work_since_signal: u32,
    launches_since_crossing: u32,
    /// For each lane, its last copy, and the last that the stock queue is sure to come after.
    submitted: [u64; 2],
    awaited: [u64; 2],
    /// The last move whose results the host reads, and which so must never count early.
    move_for_host: u64,
    /// Whether the program can give the stock queue work that restow never sees.
    has_unseen_work: bool,
}

impl Order {
    pub(crate) fn new(queues: Option<Box<dyn Queues>>) -> Self {
        let state = Mutex::new(State { queues, ..State::default() });
        Self { is_tracking: AtomicBool::new(false), state }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn has_lanes(&self) -> bool {
        self.state().queues.is_some()
    }

    pub(crate) fn is_tracking(&self) -> bool {
        self.is_tracking.load(Relaxed)
    }

    /// Submits a batch whose one piece of work is handed over next, before any other call here.
    pub(crate) fn before_launch(&self, waits: &[Wait<Clock>], value: u64) -> Result {
        let state = &mut *self.state();
        if state.work_since_signal >= state.queues().launches_per_signal() {
            state.signal()?;
        }
        state.hold_back(waits)?;
        state.count(Kind::Launch, value);
        state.launches_since_crossing = state.launches_since_crossing.saturating_add(1);
        if state.launches_since_crossing >= QUIET_LAUNCHES {
            state.poll()?;
            self.is_tracking
                .store(state.finished[Kind::Move as usize] < state.move_for_host, Relaxed);
        }
        Ok(())
    }

    /// Makes the stock queue's later work wait for the lanes' copies among `waits`.
    pub(crate) fn hold_back(&self, waits: &[Wait<Clock>]) -> Result {
        self.state().hold_back(waits)
    }

    /// Counts work that was just handed over, and returns its value.
    pub(crate) fn count(&self, kind: Kind) -> u64 {
        self.state().count_next(kind)
    }

    /// Counts a move that was just handed over, and whose results the host reads once it has finished.
    pub(crate) fn count_move_for_host(&self) -> u64 {
        let state = &mut *self.state();
        self.track(state);
        state.move_for_host = state.count_next(Kind::Move);
        state.move_for_host
    }

    /// Starts tracking, or makes it last longer.
    fn track(&self, state: &mut State) {
        if !self.is_tracking.swap(true, Relaxed) {
            state.counted_early = state.handed_over;
            state.count_next(Kind::Untracked);
        }
        state.launches_since_crossing = 0;
    }

    /// Says that memory which was pinned may be used at any time, by work that restow does not see.
    pub(crate) fn expect_unseen_work(&self) {
        self.state().has_unseen_work = true;
    }

    /// Starts tracking, and has `submit` put a copy on a lane. Returns the copy's value, as `submit` does.
    pub(crate) fn cross(
        &self,
        lane: Lane,
        waits: &[Wait<Clock>],
        submit: impl FnOnce(After) -> Result<u64>,
    ) -> Result<u64> {
        let state = &mut *self.state();
        self.track(state);
        if state.has_unseen_work {
            state.count_next(Kind::Untracked);
        }

        let untracked = state.handed_over[Kind::Untracked as usize];
        let signal = state.signal_after(Kind::Untracked, untracked)?;
        let mut after = After { signal, ..After::default() };
        for Wait { timeline, value } in waits {
            let (latest, value) = match timeline.source {
                Source::Stock(kind) => (&mut after.signal, state.signal_after(kind, *value)?),
                Source::Lane(lane) => (&mut after.lanes[lane as usize], *value),
            };
            *latest = value.max(*latest);
        }
        submit(after).inspect(|&value| state.submitted[lane as usize] = value)
    }

    /// Has `submit` put a copy on a lane after all other work, and blocks until that copy has run.
    pub(crate) fn cross_and_wait(
        &self,
        lane: Lane,
        submit: impl FnOnce(After) -> Result<u64>,
    ) -> Result {
        let state = &mut *self.state();
        let value = submit(After { signal: state.signal()?, lanes: state.submitted })?;
        // A timeout would report a copy as failed that is still going to run.
        state.queues().timeline(Some(lane)).wait_for(value, Duration::MAX)
    }

    /// Blocks until the lanes have run all that they were handed.
    pub(crate) fn finish_lanes(&self, timeout: Duration) -> Result {
        let State { queues, submitted, .. } = &*self.state();
        let Some(queues) = queues else { return Ok(()) };
        [Lane::ToHost, Lane::ToDevice].into_iter().try_for_each(|lane| {
            queues.timeline(Some(lane)).wait_for(submitted[lane as usize], timeout)
        })
    }

    /// Blocks until the lanes and the stock queue have run all that they were handed.
    pub(crate) fn drain(&self, stock: &StockServer, timeout: Duration) -> Result {
        self.finish_lanes(timeout).and(stock.finish().map_err(storage_error))
    }

    fn reached(&self, source: Source) -> Result<u64> {
        let state = &mut *self.state();
        match source {
            Source::Lane(lane) => state.queues().timeline(Some(lane)).value(),
            Source::Stock(kind) if !self.is_tracking() => Ok(state.handed_over[kind as usize]),
            Source::Stock(kind) => {
                state.poll()?;
                Ok(state.finished[kind as usize].max(state.counted_early[kind as usize]))
            }
        }
    }

    fn wait(&self, source: Source, value: u64, timeout: Duration) -> Result {
        if self.reached(source)? >= value {
            return Ok(());
        }
        let state = &mut *self.state();
        let (lane, value) = match source {
            Source::Lane(lane) => (Some(lane), value),
            Source::Stock(kind) if value > state.handed_over[kind as usize] => {
                return Err(StorageError::Invalid("a wait is for work that was never submitted"));
            }
            Source::Stock(kind) => (None, state.signal_after(kind, value)?),
        };
        state.queues().timeline(lane).wait_for(value, timeout)
    }
}

impl State {
    fn queues(&mut self) -> &mut dyn Queues {
        self.queues.as_deref_mut().expect("only a device with lanes crosses or tracks")
    }

    fn count(&mut self, kind: Kind, value: u64) {
        self.handed_over[kind as usize] = value;
        self.work_since_signal = self.work_since_signal.saturating_add(1);
    }

    fn count_next(&mut self, kind: Kind) -> u64 {
        let value = self.handed_over[kind as usize] + 1;
        self.count(kind, value);
        value
    }

    fn signal(&mut self) -> Result<u64> {
        if self.pending.len() >= MOST_PENDING {
            self.poll()?;
        }
        let signal = self.last_signal + 1;
        self.queues().signal(signal)?;
        self.pending.push_back((signal, self.handed_over));
        (self.last_signal, self.work_since_signal) = (signal, 0);
        Ok(signal)
    }

    /// The first signal after some work, which is made now if there is none. 0 if the work has finished.
    fn signal_after(&mut self, kind: Kind, value: u64) -> Result<u64> {
        if value <= self.finished[kind as usize] {
            return Ok(0);
        }
        let first = self.pending.partition_point(|(_, counts)| counts[kind as usize] < value);
        self.pending.get(first).map(|&(signal, _)| signal).map_or_else(|| self.signal(), Ok)
    }

    fn poll(&mut self) -> Result {
        if !self.pending.is_empty() {
            let reached = self.queues().timeline(None).value()?;
            while let Some((_, counts)) = self.pending.pop_front_if(|(at, _)| *at <= reached) {
                self.finished = counts;
            }
        }
        Ok(())
    }

    fn hold_back(&mut self, waits: &[Wait<Clock>]) -> Result {
        for Wait { timeline, value } in waits {
            let Source::Lane(lane) = timeline.source else { continue };
            let awaited = self.awaited[lane as usize];
            // A copy that was made ahead has often finished.
            if *value > awaited && *value > self.queues().timeline(Some(lane)).value()? {
                // Copies that depend only on the earlier work should not have to sit out this wait.
                if self.work_since_signal > 0 {
                    self.signal()?;
                }
                self.queues().hold_back(lane, *value)?;
            }
            self.awaited[lane as usize] = awaited.max(*value);
        }
        Ok(())
    }
}

/// The work that a [`Clock`] counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Stock(Kind),
    Lane(Lane),
}

/// The timeline of [`Pages`](crate::Pages). It counts launches, moves, or the copies to or from the host.
#[derive(Clone)]
pub struct Clock {
    pub(crate) source: Source,
    order: Arc<Order>,
    drain: Arc<dyn Fn(Duration) -> Result + Send + Sync>,
}

impl Clock {
    /// `drain` blocks until the device has run all that it was handed.
    pub(crate) fn new(
        order: &Arc<Order>,
        source: Source,
        drain: impl Fn(Duration) -> Result + Send + Sync + 'static,
    ) -> Self {
        Self { source, order: order.clone(), drain: Arc::new(drain) }
    }
}

impl Timeline for Clock {
    fn reached(&self) -> Result<u64> {
        self.order.reached(self.source)
    }

    fn wait(&self, value: u64, timeout: Duration) -> Result {
        self.order.wait(self.source, value, timeout)
    }

    fn drain(&self, timeout: Duration) -> Result {
        (self.drain)(timeout)
    }
}

impl PartialEq for Clock {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source && Arc::ptr_eq(&self.order, &other.order)
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Clock").field(&self.source).finish()
    }
}
