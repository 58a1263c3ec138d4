//! Predicts an allocation's next use from the uses of all of them so far.
//!
//! Time counts uses, and making an allocation is its first. Steps repeat, so each use has a
//! *counterpart* one *lag* ago: the same allocation in the same role, or a temporary that stood in its
//! place. What came next for the counterpart is expected to come next again. When a use does not match
//! its counterpart, the lag is found afresh from that allocation's own earlier uses.

use alloc::collections::VecDeque;

/// How many uses are remembered: 12 MiB of them. A longer step is not recognised.
const REMEMBERED: usize = 1 << 19;
/// How many of an allocation's earlier uses are tried for a new lag.
const CANDIDATES: usize = 16;
/// How many uses before each of those are compared, to tell them apart.
const CONTEXT: u64 = 256;
/// A use with no counterpart is expected again after this many times the gap before it. So in a first
/// scan over weights, those just used seem colder than those that have waited as long and are next.
const GAP_WITHOUT_LAG: u64 = 2;
/// The first time. It leaves room for a time that is further in the past than any use.
const START: u64 = 1 << 40;

/// The part that a use plays. Counterparts have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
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

/// The time of an allocation's next use.
#[derive(Clone, Copy, Debug)]
pub(super) enum Due {
    /// Its counterpart was used again after just as long.
    Seen(u64),
    Guessed(u64),
}

/// What an allocation keeps of its own history.
#[derive(Clone, Copy, Debug)]
pub(super) struct Trail {
    /// The time of its first use, which also names it.
    born: u64,
    last: u64,
}

#[derive(Clone, Copy, Debug)]
struct Use {
    born: u64,
    part: Part,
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
pub(super) struct History {
    uses: VecDeque<Use>,
    /// The time of the next use.
    now: u64,
    /// 0 while there is none.
    lag: u64,
}

impl History {
    pub(super) fn new() -> Self {
        Self { uses: VecDeque::new(), now: START, lag: 0 }
    }

    pub(super) fn now(&self) -> u64 {
        self.now
    }

    /// The trail of an allocation whose first use is the next.
    pub(super) fn new_trail(&self) -> Trail {
        Trail { born: self.now, last: self.now }
    }

    pub(super) fn is_latest(&self, trail: Trail) -> bool {
        trail.last + 1 == self.now
    }

    /// Notes a use, and says when the allocation's next is due. If nothing says when, that is the
    /// present, so that it seems the colder the longer it goes unused.
    pub(super) fn add(&mut self, trail: &mut Trail, part: Part) -> Due {
        let time = self.now;
        let since = u32::try_from(time - trail.last).unwrap_or(u32::MAX);
        self.set_next(trail.last, Next::After(since));
        trail.last = time;
        if self.uses.len() == REMEMBERED {
            self.uses.pop_front();
        }
        self.uses.push_back(Use { born: trail.born, part, since, next: Next::NotYet });
        self.now += 1;

        if !self.matches(time, self.lag) {
            let Some(lag) = self.best_lag(time) else {
                return Due::Guessed(time + GAP_WITHOUT_LAG * u64::from(since));
            };
            self.lag = lag;
        }
        match self.at(time - self.lag).map(|counterpart| counterpart.next) {
            Some(Next::After(gap)) => Due::Seen(time + u64::from(gap)),
            Some(Next::NotYet) => Due::Guessed(time + self.lag),
            Some(Next::Freed) | None => Due::Guessed(time),
        }
    }

    pub(super) fn end(&mut self, trail: Trail) {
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
        later.part == earlier.part && (later.born == earlier.born || later.born > time - lag)
    }

    /// The lag to the earlier use of the same allocation that had the most in common with this one.
    fn best_lag(&self, time: u64) -> Option<u64> {
        let before = |&time: &u64| {
            let since = self.at(time).map(|it| u64::from(it.since)).filter(|&since| since > 0)?;
            Some(time - since)
        };
        let (mut best, mut longest) = (None, 0);
        for earlier in core::iter::successors(before(&time), before).take(CANDIDATES) {
            let lag = time - earlier;
            let common = (0..CONTEXT).take_while(|back| self.matches(time - back, lag)).count();
            if common > longest {
                (best, longest) = (Some(lag), common);
            }
        }
        best
    }
}
