//! Submitted work, what orders it, and which of it runs next.
//!
//! A *lane* is a device queue, whose submissions are numbered from 1. A [`Clock`] says how many of
//! each lane's come before some event. Invariants: a submission's clock covers only work submitted
//! earlier, so nothing deadlocks; and the host's clock covers only work that has run.

use alloc::collections::VecDeque;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;

use fastrand::Rng;

use super::footprint::Footprint;
use super::{Commands, Order};
use crate::StorageRange;

/// The most submissions that a lane keeps waiting, and the most that it remembers after running them
/// unseen. It keeps host memory flat when nobody waits; drivers bound their queues in the same way.
pub(super) const DEPTH: usize = 1024;

#[derive(Clone, Debug, Default)]
pub(super) struct Clock(Vec<u64>);

impl Clock {
    fn get(&self, lane: usize) -> u64 {
        self.0.get(lane).copied().unwrap_or(0)
    }

    fn set(&mut self, lane: usize, count: u64) {
        if self.0.len() <= lane {
            self.0.resize(lane + 1, 0);
        }
        self.0[lane] = count;
    }

    pub(super) fn join(&mut self, other: &Self) {
        for (lane, &count) in other.0.iter().enumerate() {
            self.set(lane, count.max(self.get(lane)));
        }
    }

    pub(super) fn covers(&self, other: &Self) -> bool {
        other.0.iter().enumerate().all(|(lane, &count)| count <= self.get(lane))
    }
}

#[derive(Debug)]
struct Work {
    /// Its place among all submissions.
    serial: u64,
    after: Clock,
    commands: Commands,
}

#[derive(Debug, Default)]
struct Lane {
    owners: Weak<()>,
    /// The clock of the end of its last submission.
    last: Clock,
    waiting: VecDeque<Work>,
    /// The number and footprint of each submission that the host has not seen finish.
    unfinished: VecDeque<(u64, Footprint)>,
}

#[derive(Debug, Default)]
pub(super) struct Schedule {
    lanes: Vec<Lane>,
    pub(super) ran: Clock,
    pub(super) submitted: Clock,
    /// What the host has seen finish, which comes before all that it does next.
    pub(super) host: Clock,
    /// Draws the work that runs next. Without it, the newest does.
    random: Option<Rng>,
    serial: u64,
}

impl Schedule {
    pub(super) fn new(order: Order) -> Self {
        let random = match order {
            Order::NewestFirst => None,
            Order::Seeded(seed) => Some(Rng::with_seed(seed)),
        };
        Self { random, ..Self::default() }
    }

    /// A lane for as long as the token lives. One that is abandoned and finished is used again.
    pub(super) fn open_lane(&mut self) -> (usize, Arc<()>) {
        let spare = |lane: &Lane| lane.owners.strong_count() == 0 && lane.unfinished.is_empty();
        let index = self.lanes.iter().position(spare).unwrap_or_else(|| {
            self.lanes.push(Lane::default());
            self.lanes.len() - 1
        });
        let token = Arc::new(());
        self.lanes[index].owners = Arc::downgrade(&token);
        (index, token)
    }

    /// What comes before the lane's next submission even if it waits on nothing.
    pub(super) fn start_of(&self, lane: usize) -> Clock {
        let mut clock = self.host.clone();
        clock.join(&self.lanes[lane].last);
        clock
    }

    /// Bytes on which an access conflicts with work that does not come before `after`.
    pub(super) fn conflict(
        &self,
        after: &Clock,
        range: StorageRange,
        writes: bool,
    ) -> Option<StorageRange> {
        self.lanes.iter().enumerate().find_map(|(index, lane)| {
            let newest_first = lane.unfinished.iter().rev();
            newest_first
                .take_while(|(number, _)| *number > after.get(index))
                .find_map(|(_, footprint)| footprint.conflict(range, writes))
        })
    }

    /// Adds a submission, and returns the clock of its end.
    pub(super) fn push(
        &mut self,
        index: usize,
        after: Clock,
        commands: Commands,
        footprint: Footprint,
    ) -> Clock {
        let number = self.submitted.get(index) + 1;
        self.submitted.set(index, number);
        self.serial += 1;
        let lane = &mut self.lanes[index];
        lane.last.clone_from(&after);
        lane.last.set(index, number);
        lane.waiting.push_back(Work { serial: self.serial, after, commands });
        if lane.unfinished.len() == 2 * DEPTH {
            lane.unfinished.pop_front();
        }
        lane.unfinished.push_back((number, footprint));
        lane.last.clone()
    }

    /// What must run for the lane to be within [`DEPTH`] again, if it is not.
    pub(super) fn overflow(&self, index: usize) -> Option<Clock> {
        let waiting = &self.lanes[index].waiting;
        let mut clock = waiting.front().filter(|_| waiting.len() > DEPTH)?.after.clone();
        clock.set(index, self.ran.get(index) + 1);
        Some(clock)
    }

    /// Takes a submission that is ready to run, of those that `within` covers.
    pub(super) fn next(&mut self, within: &Clock) -> Option<Commands> {
        let ready = self.lanes.iter().enumerate().filter_map(|(index, lane)| {
            let work = lane.waiting.front()?;
            let may_run = self.ran.get(index) < within.get(index) && self.ran.covers(&work.after);
            may_run.then_some((index, work.serial))
        });
        let rank = |&(_, serial): &_| self.random.as_mut().map_or(serial, |random| random.u64(..));
        let (index, _) = ready.max_by_key(rank)?;
        self.ran.set(index, self.ran.get(index) + 1);
        self.lanes[index].waiting.pop_front().map(|work| work.commands)
    }

    /// Notes that the host has seen `clock` pass.
    pub(super) fn observe(&mut self, clock: &Clock) {
        self.host.join(clock);
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            let seen =
                lane.unfinished.partition_point(|(number, _)| *number <= self.host.get(index));
            lane.unfinished.drain(..seen);
        }
    }

    pub(super) fn waiting(&self) -> usize {
        self.lanes.iter().map(|lane| lane.waiting.len()).sum()
    }

    /// Forgets all work, run or not.
    pub(super) fn abandon(&mut self) {
        for lane in &mut self.lanes {
            lane.waiting.clear();
            lane.unfinished.clear();
        }
    }
}
