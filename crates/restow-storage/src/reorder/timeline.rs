//! The simulated device's timelines.
//!
//! Invariant: the signals rise in value, and each comes after the one before it.

use alloc::collections::VecDeque;
use alloc::sync::Arc;
use core::time::Duration;

use super::device::State;
use super::schedule::{Clock, DEPTH};
use super::{ReorderDevice, Violation};
use crate::lock::Lock;
use crate::{StorageError, Timeline};

#[derive(Debug, Default)]
struct Signals {
    /// The highest value that the host has seen.
    seen: u64,
    /// The later values, each with the clock at which it is signalled.
    ahead: VecDeque<(u64, Clock)>,
}

impl Signals {
    fn submitted(&self) -> u64 {
        self.ahead.back().map_or(self.seen, |(value, _)| *value)
    }

    /// Shows the host every signal up to `limit` that has run.
    fn observe(&mut self, state: &mut State, limit: u64) -> u64 {
        while self.seen < limit
            && let Some((value, clock)) =
                self.ahead.pop_front_if(|(_, clock)| state.schedule.ran.covers(clock))
        {
            state.schedule.observe(&clock);
            self.seen = value;
        }
        self.seen
    }
}

/// A timeline of the simulated device.
///
/// A host wait runs the work that it needs and returns at once. On a value that was never submitted it
/// gives [`StorageError::TimedOut`] and [`Violation::NeverSubmitted`]. With a timeout of 0 it is a poll.
#[derive(Clone, Debug)]
pub struct ReorderTimeline {
    pub(super) device: ReorderDevice,
    signals: Arc<Lock<Signals>>,
}

impl ReorderDevice {
    /// A new timeline at 0, for a stream to signal.
    pub fn timeline(&self) -> ReorderTimeline {
        ReorderTimeline { device: self.clone(), signals: Arc::default() }
    }
}

impl ReorderTimeline {
    /// The highest value that submitted work signals.
    pub fn submitted(&self) -> u64 {
        self.signals.lock().submitted()
    }

    /// What a wait on `value` comes after, beyond what the host has seen.
    pub(super) fn clock_at(&self, value: u64) -> Result<Clock, Violation> {
        let signals = self.signals.lock();
        if value <= signals.seen {
            return Ok(Clock::default());
        }
        let first = signals.ahead.partition_point(|(signalled, _)| *signalled < value);
        let never = Violation::NeverSubmitted { value, submitted: signals.submitted() };
        signals.ahead.get(first).map(|(_, clock)| clock.clone()).ok_or(never)
    }

    /// Whether work that comes after `after` may signal `value`.
    pub(super) fn may_signal(&self, value: u64, after: &Clock) -> bool {
        let signals = self.signals.lock();
        value > signals.submitted()
            && signals.ahead.back().is_none_or(|(_, last)| after.covers(last))
    }

    pub(super) fn push_signal(&self, value: u64, clock: Clock, ran: &Clock) {
        let ahead = &mut self.signals.lock().ahead;
        ahead.push_back((value, clock));
        // The next signal then stands in for the oldest. It has run, so no wait takes longer.
        while ahead.len() > 2 * DEPTH && ran.covers(&ahead[1].1) {
            ahead.pop_front();
        }
    }
}

impl PartialEq for ReorderTimeline {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.signals, &other.signals)
    }
}

impl Eq for ReorderTimeline {}

impl Timeline for ReorderTimeline {
    fn reached(&self) -> Result<u64, StorageError> {
        let mut state = self.device.alive()?;
        for _ in 0..state.steps_per_poll {
            if !state.step() {
                break;
            }
        }
        Ok(self.signals.lock().observe(&mut state, u64::MAX))
    }

    fn wait(&self, value: u64, timeout: Duration) -> Result<(), StorageError> {
        if timeout.is_zero() {
            return if self.reached()? >= value { Ok(()) } else { Err(StorageError::TimedOut) };
        }
        let mut state = self.device.alive()?;
        let clock = self.clock_at(value).map_err(|never| {
            state.report(never);
            StorageError::TimedOut
        })?;
        state.host_waits += u64::from(!state.schedule.ran.covers(&clock));
        state.run_to(&clock);
        self.signals.lock().observe(&mut state, value);
        Ok(())
    }
}
