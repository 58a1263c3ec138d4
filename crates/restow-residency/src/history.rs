//! Predicts an allocation's next use from the uses of all allocations so far.
//!
//! Time counts uses, and making an allocation is its first use. Steps repeat, so each use has a
//! *counterpart* one *lag* ago: the same allocation in the same role, or a temporary that stood in its
//! place. The gap that followed the counterpart is expected to follow this use too. When a use does not
//! match its counterpart, a new lag is chosen from that allocation's own earlier uses.
//!
//! Steps seldom repeat exactly: a launch may name a stale pointer in one step and not in the next. So a lag
//! earns *credit* from its *anchors*: the uses of allocations that are older than the lag, which must match
//! themselves. Until that is spent it only slips by a few uses, and is not replaced.
//!
//! A runtime that works in place passes its buffers from one tensor to another, so an old allocation may have
//! another part in each step. One that is *reused* so also matches any use that came after a like gap.
//!
//! A *run* is a series of uses of one allocation whose gaps are far shorter than the *pause* before
//! them. A run counts once among those earlier uses, so that a long run cannot hide the period.
//!
//! A long gap is costly to get wrong, since it makes the allocation the first to leave. So where a short
//! gap is plausible too, the allocation has a *grace*: it stays until the short gap has passed.
//!
//! A program also changes what it does, and the past then misleads. An allocation that came much sooner
//! or later than predicted is *in doubt* for a few uses: it is expected early, and so stays.

use alloc::collections::VecDeque;
use core::cmp::Reverse;
use core::iter::successors;

/// How many uses are remembered: 16 MiB of them. A longer step is not recognised.
pub(crate) const REMEMBERED: usize = 1 << 19;
/// How many of an allocation's earlier uses are tried for a new lag.
const CANDIDATES: usize = 16;
/// How many uses before each candidate are compared, to tell the candidates apart.
const CONTEXT: u64 = 256;
/// A lag gains one credit for each anchor that matches, up to this many. It loses this many for an anchor
/// that does not, and one for any other use that does not.
const MOST_CREDIT: u64 = 64;
const ANCHOR_COST: u64 = 8;
/// Its credit is also at most this fraction of itself, so that an inner loop does not hide the outer one.
const CREDIT_FRACTION: u64 = 32;
/// A lag slips by at most this many uses to match an anchor, and by at most this fraction of itself.
const ANCHOR_SLIP: u64 = 64;
const SLIP_FRACTION: u64 = 16;
/// For any other use it slips by at most this many, to where this many uses in a row match.
const SLIP: u64 = 8;
const SLIP_CONTEXT: u64 = 8;
/// A use with no counterpart is expected again after this many times the gap before it. So in a first
/// scan over weights, those just used seem colder than those that have waited as long and are next.
const GAP_WITHOUT_LAG: u64 = 2;
/// A gap that is this many times longer or shorter than predicted is a surprise.
const SURPRISE: u64 = 2;
/// How many uses an allocation is in doubt for after a surprise.
const DOUBTED_USES: u8 = 2;
/// The gaps within a run are at least this many times shorter than the pause before the run.
const PAUSE_OVER_GAP: u64 = 8;
/// A run has a grace from this many uses after its first. Two uses close together seldom mean a third.
const LEAST_REPEATS: u8 = 2;
/// Two gaps that differ by no more than this fraction are alike. Two such pauses are taken to be a period.
const REGULAR_FRACTION: u64 = 8;
/// A grace lasts this many times the short gap that it allows for.
const GRACE: u64 = 2;
/// A new allocation that is a result is expected to be read within this many uses: a few operations.
const NEW_USES: u64 = 24;
/// The first time. It leaves room for a time that is further in the past than any use.
const START: u64 = 1 << 40;

/// How an allocation was used. A use and its counterpart have the same role.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Made,
    /// It was used outside any operation.
    Alone,
    /// Its place among an operation's operands, and how many those are. Both numbers wrap.
    Operand {
        index: u8,
        count: u8,
        is_written: bool,
    },
}

impl Role {
    pub(crate) fn is_written(self) -> bool {
        matches!(self, Self::Operand { is_written: true, .. })
    }
}

/// The predicted time from a use to the allocation's next.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Gap {
    pub(crate) uses: u64,
    /// Whether the counterpart was followed by a gap of this length. If not, the length is a guess.
    pub(crate) is_foreseen: bool,
}

impl Gap {
    fn guessed(uses: u64) -> Self {
        Self { uses, is_foreseen: false }
    }

    fn is_surprised_by(self, actual: u64) -> bool {
        self.is_foreseen && self.uses.max(actual) > SURPRISE * self.uses.min(actual)
    }
}

/// When an allocation is expected to be used again, counted from its last use.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Prediction {
    pub(crate) gap: Gap,
    pub(crate) grace: Option<Grace>,
}

/// A time in which an allocation may well be used again, whatever the gap says.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grace {
    pub(crate) uses: u64,
    /// The gap to expect if the allocation goes unused for that long.
    pub(crate) otherwise: Gap,
}

/// The part of the history that is kept with each allocation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Trail {
    /// The time of its first use, which also identifies the allocation.
    born: u64,
    pub(crate) last: u64,
    run: Run,
    /// The gap that followed the counterpart of its last use.
    predicted: Gap,
    doubted_uses: u8,
    /// Whether it has only been made and filled so far.
    pub(crate) is_new: bool,
    /// Whether it has been written since then.
    is_reused: bool,
}

impl Trail {
    /// The time from its first use to its last.
    pub(crate) fn age(self) -> u64 {
        self.last - self.born
    }

    /// The gap that followed the counterpart of its last use, whatever the doubts.
    pub(crate) fn predicted(self) -> Gap {
        self.predicted
    }
}

/// An allocation's latest run.
#[derive(Clone, Copy, Debug, Default)]
struct Run {
    /// The time of its first use, and the gap before that use.
    start: u64,
    pause: u64,
    /// How many uses have followed the first. It saturates.
    repeats: u8,
    /// Whether the run before it followed a pause of about the same length.
    is_regular: bool,
    /// Whether the end of the run before it was foreseen.
    was_foreseen: bool,
}

impl Run {
    /// Notes a use at `time`, after a gap of `since` where `predicted` was expected.
    fn note_use(&mut self, time: u64, since: u64, predicted: Gap) {
        if self.goes_on_after(since) {
            self.repeats = self.repeats.saturating_add(1);
        } else {
            let is_regular = since.abs_diff(self.pause) <= since / REGULAR_FRACTION;
            let was_foreseen = predicted.is_foreseen && !predicted.is_surprised_by(since);
            *self = Self { start: time, pause: since, repeats: 0, is_regular, was_foreseen };
        }
    }

    fn goes_on_after(self, gap: u64) -> bool {
        gap * PAUSE_OVER_GAP <= self.pause
    }

    /// The grace of a use in this run, so that a run of any length ends in a pause like the last one.
    /// `None` if the predicted `gap` can be relied on to end the run.
    fn grace(self, since: u64, gap: Gap) -> Option<Grace> {
        if !self.goes_on_after(gap.uses) {
            return (!self.was_foreseen).then_some(Grace { uses: GRACE * since, otherwise: gap });
        }
        // A longer guess would make a cache that was just used seem colder than one that never was.
        let otherwise = Gap { uses: self.pause, is_foreseen: self.is_regular };
        Some(Grace { uses: GRACE * since.max(gap.uses), otherwise })
    }
}

#[derive(Clone, Copy, Debug)]
struct Use {
    born: u64,
    role: Role,
    is_reused: bool,
    /// The time since the allocation's previous use; 0 for its first.
    since: u32,
    /// The time since the first use of the run that the previous use was part of.
    since_run_start: u32,
    next: Next,
}

#[derive(Clone, Copy, Debug)]
enum Next {
    NotYet,
    After(u32),
    Freed,
}

#[derive(Debug)]
pub(crate) struct History {
    uses: VecDeque<Use>,
    /// The time of the next use.
    now: u64,
    /// 0 while there is none.
    lag: u64,
    credit: u64,
}

impl Default for History {
    fn default() -> Self {
        Self { uses: VecDeque::new(), now: START, lag: 0, credit: 0 }
    }
}

impl History {
    pub(crate) fn now(&self) -> u64 {
        self.now
    }

    /// The time from the last use's counterpart to that use, if it has one.
    pub(crate) fn lag(&self) -> Option<u64> {
        self.matches(self.now - 1, self.lag).then_some(self.lag)
    }

    /// The trail of an allocation that is about to have its first use.
    pub(crate) fn new_trail(&self) -> Trail {
        let (now, predicted) = (self.now, Gap::default());
        let run = Run { start: now, ..Run::default() };
        Trail {
            born: now,
            last: now,
            run,
            predicted,
            doubted_uses: 0,
            is_new: true,
            is_reused: false,
        }
    }

    /// Whether no other allocation has been used since this one.
    pub(crate) fn is_latest(&self, trail: Trail) -> bool {
        trail.last + 1 == self.now
    }

    /// Notes a use, and predicts the allocation's next. With nothing to go by, the gap is 0, so that the
    /// allocation seems colder the longer it goes unused.
    pub(crate) fn add(&mut self, trail: &mut Trail, role: Role) -> Prediction {
        let time = self.now;
        let [since, since_run_start] =
            [trail.last, trail.run.start].map(|it| u32::try_from(time - it).unwrap_or(u32::MAX));
        self.set_next(trail.last, Next::After(since));
        if self.uses.len() == REMEMBERED {
            self.uses.pop_front();
        }
        self.uses.push_back(Use {
            born: trail.born,
            role,
            is_reused: trail.is_reused,
            since,
            since_run_start,
            next: Next::NotYet,
        });
        self.now += 1;

        let (since, before) = (u64::from(since), trail.predicted);
        trail.last = time;
        trail.run.note_use(time, since, before);
        trail.is_new &= (role == Role::Made || role.is_written()) && since <= NEW_USES;
        trail.is_reused |= role.is_written() && !trail.is_new;
        trail.predicted = self.predict(time, since);
        trail.doubted_uses = match before.is_surprised_by(since) {
            true => DOUBTED_USES,
            false => trail.doubted_uses.saturating_sub(1),
        };
        let gap = match trail.doubted_uses {
            0 => trail.predicted,
            _ => Gap::guessed(trail.predicted.uses.min(before.uses).min(since)),
        };
        Prediction { gap, grace: self.grace(trail, since, gap) }
    }

    fn grace(&self, trail: &Trail, since: u64, gap: Gap) -> Option<Grace> {
        if trail.is_new && !gap.is_foreseen {
            // A result is read at once. If this one is not, it is being loaded, and a program tends to
            // use what it loads in the order of loading. So the newest is needed last.
            let otherwise = Gap::guessed(GAP_WITHOUT_LAG * (trail.last - START));
            return Some(Grace { uses: NEW_USES, otherwise });
        }
        let in_run = trail.run.repeats >= LEAST_REPEATS;
        in_run.then(|| trail.run.grace(since, gap)).flatten().or_else(|| {
            // It may have just joined the loop that is running, as the cache of a new request does.
            let may_join = !gap.is_foreseen && self.lag * PAUSE_OVER_GAP < gap.uses;
            may_join.then_some(Grace { uses: GRACE * self.lag, otherwise: gap })
        })
    }

    fn predict(&mut self, time: u64, since: u64) -> Gap {
        let Some(lag) = self.find_lag(time) else { return Gap::guessed(GAP_WITHOUT_LAG * since) };
        match self.at(time - lag).map(|counterpart| counterpart.next) {
            Some(Next::After(gap)) => Gap { uses: gap.into(), is_foreseen: true },
            Some(Next::NotYet) => Gap::guessed(lag),
            Some(Next::Freed) | None => Gap::guessed(0),
        }
    }

    /// The time from the counterpart of the use at `time` to that use.
    fn find_lag(&mut self, time: u64) -> Option<u64> {
        let (lag, born) = (self.lag, self.at(time)?.born);
        let is_anchor = born <= time - lag;
        let found = match self.matches(time, lag) {
            true => Some(lag),
            false if self.credit == 0 => None,
            false if is_anchor => near(lag, ANCHOR_SLIP)
                .find(|&it| self.at(time - it).is_some_and(|it| it.born == born)),
            false => {
                near(lag, SLIP).find(|&it| self.common(time, it, SLIP_CONTEXT) == SLIP_CONTEXT)
            }
        };
        if let Some(lag) = found {
            let most = MOST_CREDIT.min(lag / CREDIT_FRACTION);
            (self.lag, self.credit) = (lag, most.min(self.credit + u64::from(is_anchor)));
            return Some(lag);
        }
        self.credit = self.credit.saturating_sub(if is_anchor { ANCHOR_COST } else { 1 });
        let best = self.best_lag(time)?;
        if self.credit == 0 {
            self.lag = best;
        }
        Some(best)
    }

    /// Notes that an allocation was freed.
    pub(crate) fn end(&mut self, trail: Trail) {
        self.set_next(trail.last, Next::Freed);
    }

    fn index(&self, time: u64) -> Option<usize> {
        self.uses.len().checked_sub(usize::try_from(self.now - time).ok()?)
    }

    fn at(&self, time: u64) -> Option<&Use> {
        self.uses.get(self.index(time)?)
    }

    fn set_next(&mut self, time: u64, next: Next) {
        if let Some(earlier) = self.index(time).and_then(|index| self.uses.get_mut(index)) {
            earlier.next = next;
        }
    }

    /// Whether the use `lag` before `time` could be its counterpart.
    fn matches(&self, time: u64, lag: u64) -> bool {
        let (Some(later), Some(earlier), 1..) = (self.at(time), self.at(time - lag), lag) else {
            return false;
        };
        let has_a_like_gap = || {
            let (since, before) = (u64::from(later.since), u64::from(earlier.since));
            // A gap that is longer than the lag is that of an outer loop.
            since <= lag + lag / REGULAR_FRACTION
                && since.abs_diff(before) <= since / REGULAR_FRACTION
        };
        let is_temporary = later.born > time - lag;
        later.role == earlier.role
            && (later.born == earlier.born || is_temporary || (later.is_reused && has_a_like_gap()))
    }

    /// The lag to the earlier use of the same allocation that has the most in common with the use at
    /// `time`: first by the uses before each, and then by how long the allocation had been idle.
    fn best_lag(&self, time: u64) -> Option<u64> {
        let chain = |step: fn(&Use) -> u32| {
            let before = move |&time: &u64| {
                let back = self.at(time).map(step).filter(|&back| back > 0)?;
                Some(time - u64::from(back))
            };
            successors(before(&time), before).take(CANDIDATES)
        };
        let since = |time| self.at(time).map_or(0, |it| it.since);
        let oldest_use = chain(|it| it.since).last()?;
        let older_runs = chain(|it| it.since_run_start).filter(|&start| start < oldest_use);
        let lags = chain(|it| it.since).chain(older_runs).map(|earlier| time - earlier);
        lags.filter(|&lag| self.matches(time, lag)).min_by_key(|&lag| {
            (Reverse(self.common(time, lag, CONTEXT)), since(time).abs_diff(since(time - lag)))
        })
    }

    /// How many uses in a row match with this lag, from the one at `time` backwards.
    fn common(&self, time: u64, lag: u64, most: u64) -> u64 {
        (0..most).take_while(|back| self.matches(time - back, lag)).count() as u64
    }
}

/// The lags that a lag may slip to, the nearest first.
fn near(lag: u64, slip: u64) -> impl Iterator<Item = u64> {
    (0..=slip.min(lag / SLIP_FRACTION)).flat_map(move |by| [lag + by, lag - by])
}
