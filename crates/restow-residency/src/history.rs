//! Predicts an allocation's next use from the uses of all of them so far.
//!
//! Time counts uses, and making an allocation is its first. Steps repeat, so each use has a
//! *counterpart* one *lag* ago: the same allocation in the same role, or a temporary that stood in its
//! place. What came next for the counterpart is expected to come next again. When a use does not match
//! its counterpart, the lag is found afresh from that allocation's own earlier uses.
//!
//! A program also changes what it does, and the past then misleads. An allocation that came much sooner
//! or later than was foreseen is *in doubt* for a few uses: it is expected early, and so stays.

use alloc::collections::VecDeque;
use core::cmp::Reverse;

/// How many uses are remembered: 12 MiB of them. A longer step is not recognised.
const REMEMBERED: usize = 1 << 19;
/// How many of an allocation's earlier uses are tried for a new lag.
const CANDIDATES: usize = 16;
/// How many uses before each of those are compared, to tell them apart.
const CONTEXT: u64 = 256;
/// A use with no counterpart is expected again after this many times the gap before it. So in a first
/// scan over weights, those just used seem colder than those that have waited as long and are next.
const GAP_WITHOUT_LAG: u64 = 2;
/// A gap that is this many times longer or shorter than was foreseen is a surprise.
const SURPRISE: u64 = 2;
/// How many uses an allocation is in doubt for, from a surprise on.
const DOUBTED_USES: u8 = 2;
/// The first time. It leaves room for a time that is further in the past than any use.
const START: u64 = 1 << 40;

/// How an allocation was used. A use and its counterpart have the same role.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Made,
    /// It was resolved outside any operation.
    Alone,
    /// Its place among an operation's operands, and how many those are. Both wrap.
    Operand {
        index: u8,
        count: u8,
        is_written: bool,
    },
}

/// The time from a use to the allocation's next.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Gap {
    pub(crate) uses: u64,
    /// Whether its counterpart was used again after just as long. If not, it is a guess.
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

/// What an allocation keeps of its own history.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Trail {
    /// The time of its first use, which also names it.
    born: u64,
    last: u64,
    /// What the counterpart of its last use foretold.
    foretold: Gap,
    doubted_uses: u8,
}

#[derive(Clone, Copy, Debug)]
struct Use {
    born: u64,
    role: Role,
    /// The time since the allocation's use before this one; 0 for its first.
    since: u32,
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
}

impl Default for History {
    fn default() -> Self {
        Self { uses: VecDeque::new(), now: START, lag: 0 }
    }
}

impl History {
    pub(crate) fn now(&self) -> u64 {
        self.now
    }

    /// The trail of an allocation whose first use is the next.
    pub(crate) fn new_trail(&self) -> Trail {
        Trail { born: self.now, last: self.now, foretold: Gap::default(), doubted_uses: 0 }
    }

    pub(crate) fn is_latest(&self, trail: Trail) -> bool {
        trail.last + 1 == self.now
    }

    /// Notes a use, and says when the allocation's next is due. If nothing says when, that is the
    /// present, so that it seems the colder the longer it goes unused.
    pub(crate) fn add(&mut self, trail: &mut Trail, role: Role) -> Gap {
        let time = self.now;
        let since = u32::try_from(time - trail.last).unwrap_or(u32::MAX);
        self.set_next(trail.last, Next::After(since));
        trail.last = time;
        if self.uses.len() == REMEMBERED {
            self.uses.pop_front();
        }
        self.uses.push_back(Use { born: trail.born, role, since, next: Next::NotYet });
        self.now += 1;

        let (since, before) = (u64::from(since), trail.foretold);
        trail.foretold = self.foretell(time, since);
        trail.doubted_uses = match before.is_surprised_by(since) {
            true => DOUBTED_USES,
            false => trail.doubted_uses.saturating_sub(1),
        };
        match trail.doubted_uses {
            0 => trail.foretold,
            _ => Gap::guessed(trail.foretold.uses.min(before.uses).min(since)),
        }
    }

    fn foretell(&mut self, time: u64, since: u64) -> Gap {
        if !self.matches(time, self.lag) {
            let Some(lag) = self.best_lag(time) else {
                return Gap::guessed(GAP_WITHOUT_LAG * since);
            };
            self.lag = lag;
        }
        match self.at(time - self.lag).map(|counterpart| counterpart.next) {
            Some(Next::After(gap)) => Gap { uses: gap.into(), is_foreseen: true },
            Some(Next::NotYet) => Gap::guessed(self.lag),
            Some(Next::Freed) | None => Gap::guessed(0),
        }
    }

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
        later.role == earlier.role && (later.born == earlier.born || later.born > time - lag)
    }

    /// The lag to the earlier use of the same allocation that had the most in common with this one:
    /// the uses before it, and then how long the allocation had been idle.
    fn best_lag(&self, time: u64) -> Option<u64> {
        let before = |&time: &u64| {
            let since = self.at(time).map(|it| u64::from(it.since)).filter(|&since| since > 0)?;
            Some(time - since)
        };
        let since = |time| self.at(time).map_or(0, |it| it.since);
        let candidates = core::iter::successors(before(&time), before).take(CANDIDATES);
        let lags = candidates.map(|earlier| time - earlier).filter(|&lag| self.matches(time, lag));
        lags.min_by_key(|&lag| {
            let common = (0..CONTEXT).take_while(|back| self.matches(time - back, lag)).count();
            (Reverse(common), since(time).abs_diff(since(time - lag)))
        })
    }
}
