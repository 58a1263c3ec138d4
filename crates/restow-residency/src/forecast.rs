//! Follows each allocation, and keeps it in the one queue that its standing calls for: to leave the
//! device, or to come back.

use alloc::collections::BTreeSet;

use crate::ahead::{Ahead, Fetch};
use crate::allocation::{Key, Standing};
use crate::contest::{Contest, Guide, Use};
use crate::history::{History, Prediction, Role, Trail};
use crate::key_map::KeyMap;
use crate::ranking::{Due, Entry, Ranking};

/// An urgent allocation that is on the host counts as due in this many uses: a few operations.
const SOON: u64 = 16;
/// A new leader ranks up to this many allocations afresh at once, which takes some milliseconds. Among
/// more, each keeps its rank until its next use.
const RANKED_AT_ONCE: usize = 1 << 16;
/// A use was foreseen if the prediction was off by no more than this fraction of the gap. That is about
/// how far ahead a fetch begins, so a looser prediction is of no use for one.
const TOLERANCE_FRACTION: u64 = 64;

/// The reason why an allocation is not ranked by its uses. Each lasts until its next use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Override {
    /// It is due at this time.
    Due(u64),
    /// It was hinted at this time to be needed before any other.
    Urgent(u64),
}

#[derive(Clone, Copy, Debug)]
struct Track {
    trail: Trail,
    prediction: Prediction,
    size: u64,
    /// `None` while it is in no queue.
    standing: Option<Standing>,
    overridden: Option<Override>,
    /// Whether it has been on the host since its last use.
    was_away: bool,
    /// Whether it was fetched ahead, and has since been neither used nor evicted.
    is_early: bool,
}

impl Track {
    fn predicted_time(&self) -> u64 {
        self.trail.last + self.prediction.gap.uses
    }

    fn due(&self, guide: Guide) -> Due {
        let last = self.trail.last;
        match (self.overridden, guide, self.prediction.grace) {
            (Some(Override::Due(time) | Override::Urgent(time)), ..) => Due::at(time),
            (None, Guide::Recency, _) => Due::at(last),
            (None, Guide::Forecast, None) => Due::at(self.predicted_time()),
            (None, Guide::Forecast, Some(grace)) => {
                Due { time: last + grace.uses, otherwise: Some(last + grace.otherwise.uses) }
            }
        }
    }

    fn entry(&self, guide: Guide) -> Entry {
        let is_dirty = self.standing == Some(Standing::Dirty);
        Entry { due: self.due(guide), size: self.size, is_dirty }
    }
}

/// The allocations in the order in which they would leave or come back.
#[derive(Debug, Default)]
struct Queues {
    /// The guide that `on_device` is ranked by.
    guide: Guide,
    on_device: Ranking,
    /// By predicted time. An allocation is fetched ahead only once for each use, and never on a guess.
    to_fetch: BTreeSet<(u64, Key)>,
    /// The urgent allocations are apart, since they are never overdue.
    urgent_on_device: BTreeSet<(u64, Key)>,
    urgent_to_fetch: BTreeSet<(u64, Key)>,
    /// The sizes of the early allocations.
    early_bytes: u128,
}

impl Queues {
    fn insert(&mut self, key: Key, track: &Track) {
        self.early_bytes += if track.is_early { track.size.into() } else { 0 };
        if let Some((queue, time)) = self.by_time(track) {
            queue.insert((time, key));
        } else if track.standing.is_some_and(|it| it != Standing::OnHost) {
            self.on_device.insert(key, track.entry(self.guide));
        }
    }

    fn remove(&mut self, key: Key, track: &Track) {
        self.early_bytes -= if track.is_early { track.size.into() } else { 0 };
        match self.by_time(track) {
            Some((queue, time)) => _ = queue.remove(&(time, key)),
            None => _ = self.on_device.remove(key),
        }
    }

    /// The queue and the time of a track, if it belongs in a queue that is ordered by time alone.
    fn by_time(&mut self, track: &Track) -> Option<(&mut BTreeSet<(u64, Key)>, u64)> {
        match (track.standing?, track.overridden) {
            (Standing::OnHost, Some(Override::Urgent(time))) => {
                Some((&mut self.urgent_to_fetch, time))
            }
            (_, Some(Override::Urgent(time))) => Some((&mut self.urgent_on_device, time)),
            (Standing::OnHost, None) if track.prediction.gap.is_foreseen => {
                Some((&mut self.to_fetch, track.predicted_time()))
            }
            _ => None,
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Forecast {
    history: History,
    tracks: KeyMap<Track>,
    queues: Queues,
    contest: Contest,
    ahead: Ahead,
}

/// An allocation that could leave, and how far from the present it is due.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    pub(crate) key: Key,
    pub(crate) size: u64,
    pub(crate) distance: u64,
    pub(crate) standing: Standing,
}

impl Forecast {
    /// Starts to follow an allocation that is not empty.
    pub(crate) fn add(&mut self, key: Key, size: u64, standing: Standing) {
        let mut trail = self.history.new_trail();
        let prediction = self.history.add(&mut trail, Role::Made);
        let (overridden, was_away, time) = (None, standing == Standing::OnHost, trail.last);
        let track = Track {
            trail,
            prediction,
            size,
            standing: Some(standing),
            overridden,
            was_away,
            is_early: false,
        };
        self.tracks.insert(key, track);
        self.queues.insert(key, &track);
        let due = track.due(Guide::Forecast);
        self.contest.add(Use { key, size, time, previous: time, due, is_written: false }, standing);
        self.follow_leader();
    }

    /// Returns the allocation's size, if it was followed.
    pub(crate) fn remove(&mut self, key: Key) -> Option<u64> {
        let track = self.tracks.remove(key)?;
        self.queues.remove(key, &track);
        self.contest.remove(key);
        self.history.end(track.trail);
        Some(track.size)
    }

    pub(crate) fn note_use(&mut self, key: Key, role: Role) {
        let Some(&before) = self.tracks.get(key) else { return };
        if role == Role::Alone && self.history.is_latest(before.trail) {
            return self.change(key, |track| track.overridden = None);
        }
        let (mut trail, is_written) = (before.trail, role.is_written());
        let prediction = self.history.add(&mut trail, role);
        let mut after = Track {
            trail,
            prediction,
            overridden: None,
            was_away: false,
            is_early: false,
            ..before
        };
        if is_written && before.standing == Some(Standing::Clean) {
            after.standing = Some(Standing::Dirty);
        }
        self.change(key, |track| *track = after);

        let (size, time, previous) = (before.size, trail.last, before.trail.last);
        let due = after.due(Guide::Forecast);
        let was_missed = self.contest.note_use(Use { key, size, time, previous, due, is_written });
        // Only the contest's misses earn trust. The real device also misses for the room that fetching
        // ahead takes, and a loop that fits without that room would keep it busy for ever.
        let earns_trust = was_missed
            && before.prediction.gap.is_foreseen
            && time.abs_diff(before.predicted_time()) <= (time - previous) / TOLERANCE_FRACTION;
        if earns_trust || before.was_away {
            self.ahead.score(size, earns_trust, self.contest.capacity.unwrap_or(0));
        }
        if before.was_away && self.queues.guide == Guide::Recency {
            self.queues.on_device.spare_followers(previous, time);
        }
        self.follow_leader();
    }

    /// Keeps the device's ranking up with the time and with the contest's leader.
    fn follow_leader(&mut self) {
        self.queues.on_device.advance(self.history.now());
        if self.queues.guide != self.contest.leader && self.tracks.len() <= RANKED_AT_ONCE {
            self.queues = Queues { guide: self.contest.leader, ..Queues::default() };
            self.tracks.iter().for_each(|(&key, track)| self.queues.insert(key, track));
        }
        self.queues.guide = self.contest.leader;
    }

    pub(crate) fn set_capacity(&mut self, capacity: u64) {
        self.contest.capacity = Some(capacity);
    }

    pub(crate) fn set_standing(&mut self, key: Key, standing: Standing) {
        let now = self.history.now();
        self.change(key, |track| {
            track.standing = Some(standing);
            track.was_away |= standing == Standing::OnHost;
            track.is_early &= standing != Standing::OnHost;
            // Its run has ended, so the use to fetch it for is the first of the next run.
            if standing == Standing::OnHost
                && track.predicted_time() < now
                && let Some(grace) = track.prediction.grace
            {
                track.prediction = Prediction { gap: grace.otherwise, grace: None };
            }
        });
    }

    /// Takes an allocation that cannot leave to have been due just now, whatever its history says.
    pub(crate) fn expect_now(&mut self, key: Key) {
        let now = self.history.now();
        self.change(key, |track| {
            if !matches!(track.overridden, Some(Override::Urgent(_))) {
                track.overridden = Some(Override::Due(now));
            }
        });
        if let Some(track) = self.tracks.get(key) {
            self.contest.keep(key, track.entry(Guide::Recency));
        }
    }

    pub(crate) fn expect_soon(&mut self, key: Key) {
        let now = self.history.now();
        self.ahead.rests_until = 0;
        self.change(key, |track| track.overridden = Some(Override::Urgent(now)));
    }

    pub(crate) fn expect_never(&mut self, key: Key) {
        self.change(key, |track| track.overridden = Some(Override::Due(0)));
    }

    /// The allocation on the device whose absence costs the least. It is in no queue until it is given
    /// a standing again.
    pub(crate) fn take_coldest(&mut self) -> Option<Candidate> {
        let (now, queues) = (self.history.now(), &mut self.queues);
        let coldest = queues.on_device.take_coldest(now).map(|(key, entry)| (entry.due.time, key));
        let (due, key) = coldest.or_else(|| Some((now, queues.urgent_on_device.pop_first()?.1)))?;
        let track = self.tracks.get_mut(key)?;
        let standing = track.standing.take()?;
        Some(Candidate { key, size: track.size, distance: now.abs_diff(due), standing })
    }

    pub(crate) fn is_trusted(&self) -> bool {
        self.ahead.is_trusted()
    }

    /// The allocation on the host that is due next: an urgent one, or any while fewer than `window`
    /// bytes are fetched ahead.
    pub(crate) fn next_fetch(&self, window: u64) -> Option<Fetch> {
        let now = self.history.now();
        let urgent = self.queues.urgent_to_fetch.first().map(|&(_, key)| (now + SOON, key));
        let foreseen = || self.queues.to_fetch.range((now, Key(0))..).next().copied();
        let (due, key) =
            urgent.or_else(|| (self.queues.early_bytes < window.into()).then(foreseen)?)?;
        let fetch = Fetch { key, size: self.tracks.get(key)?.size, distance: due - now };
        (now >= self.ahead.rests_until).then_some(fetch)
    }

    pub(crate) fn note_fetched_ahead(&mut self, key: Key) {
        let Some(&track) = self.tracks.get(key) else { return };
        let due = track.overridden.map_or(track.predicted_time(), |_| self.history.now());
        self.change(key, |track| {
            track.is_early = true;
            // By its last use it would be the first to leave again.
            track.overridden.get_or_insert(Override::Due(due));
            track.standing =
                track.standing.map(|it| if it == Standing::OnHost { Standing::Clean } else { it });
        });
    }

    /// Fetches nothing ahead for so many uses.
    pub(crate) fn rest(&mut self, uses: u64) {
        self.ahead.rests_until = self.history.now() + uses;
    }

    /// Changes the track of `key`, if there is one, and moves it to its new place in the queues.
    fn change(&mut self, key: Key, change: impl FnOnce(&mut Track)) {
        if let Some(track) = self.tracks.get_mut(key) {
            self.queues.remove(key, track);
            change(track);
            self.queues.insert(key, track);
        }
    }
}
