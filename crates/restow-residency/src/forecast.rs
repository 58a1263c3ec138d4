//! Follows each allocation, and keeps it in the queues that its standing calls for.

use core::time::Duration;

use crate::ahead::{Ahead, Fetch};
use crate::allocation::{Key, Standing};
use crate::contest::{Contest, Use};
use crate::cost::{Lane, Step};
use crate::exposure::{Exposure, Miss};
use crate::history::{History, Role};
use crate::key_map::KeyMap;
use crate::outlook::Outlook;
use crate::packing::{Packing, Packs, Tries};
use crate::queues::{Queue, Queues};
use crate::ranking::{Due, Entry};
use crate::rules::{Guide, Rules};
use crate::sizes::Sizes;
use crate::track::{Early, Override, Track};

/// An urgent allocation that is on the host counts as due in this many uses: a few operations.
const SOON: u64 = 16;
/// New rules rank this many allocations afresh at once, which takes about a millisecond.
const RANKED_AT_ONCE: usize = 4096;
/// Each later use ranks this many more, until all follow the new rules.
const RANKED_AT_EACH_USE: usize = 8;
/// An allocation's third use is the first that can be foreseen, so this many of its misses are excused.
const MISSES_TO_LEARN: u8 = 2;
/// A miss may come when the excess is at its lowest in the step, so at least this fraction of the device is assumed.
const LEAST_EXCESS_FRACTION: u64 = 12;
/// A use was foreseen if the prediction was off by no more than this fraction of the gap. That is about
/// how far ahead a fetch begins, so a looser prediction is of no use for one. With an outlook fetches begin
/// far sooner, which suits steps that each leave out other parts, as a mixture of experts does.
const TOLERANCE_FRACTION: u64 = 64;
const TOLERANCE_FRACTION_WITH_AN_OUTLOOK: u64 = 8;
/// An allocation is unpacked ahead only in this last fraction of its gap, or once it is due soon.
const UNPACKED_FRACTION: u64 = 8;

#[derive(Debug, Default)]
pub(crate) struct Forecast {
    history: History,
    tracks: KeyMap<Track>,
    pub(crate) sizes: Sizes,
    queues: Queues,
    contest: Contest,
    ahead: Ahead,
    /// `None` unless the caller plans ahead.
    pub(crate) outlook: Option<Outlook>,
    /// `None` if the caller cannot pack.
    pub(crate) packing: Option<Packing>,
    exposure: Exposure,
    tries: Tries,
    /// How many allocations have been given a lane. It wraps.
    lanes_given: u32,
    /// The gap of the allocation that was last packed. A plain copy that lasts as long has room to stay.
    packed_gap: u64,
    /// The bytes that were saved on a guess and then written, less those that have been paid for.
    pub(crate) saved_in_vain: u64,
    /// The first key that may still be ranked by earlier rules.
    first_outdated: Option<Key>,
}

/// A step that could free memory, and how far from the present its allocation is due.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    pub(crate) key: Key,
    pub(crate) standing: Standing,
    pub(crate) distance: u64,
    pub(crate) step: Step,
    /// The device memory that the step frees.
    pub(crate) bytes: u64,
}

impl Forecast {
    /// Starts to follow an allocation that is not empty.
    pub(crate) fn add(&mut self, key: Key, size: u64, standing: Standing) {
        let mut trail = self.history.new_trail();
        let prediction = self.history.add(&mut trail, Role::Made);
        let (track, time) = (Track::new(trail, prediction, size, standing), trail.last);
        self.sizes.add(size);
        self.note_live_bytes(size);
        self.tracks.insert(key, track);
        self.queues.insert(key, &track);
        let due = track.due(Guide::Forecast);
        let (previous, is_written) = (time, false);
        self.contest.add(Use { key, size, time, previous, due, is_written }, standing);
        self.follow_rules();
    }

    pub(crate) fn remove(&mut self, key: Key) {
        if let Some(track) = self.tracks.remove(key) {
            self.sizes.remove(track.size);
            self.queues.remove(key, &track);
            self.contest.remove(key);
            self.history.end(track.trail);
        }
    }

    pub(crate) fn note_use(&mut self, key: Key, role: Role) {
        let Some(&before) = self.tracks.get(key) else { return };
        if role == Role::Alone && self.history.is_latest(before.trail) {
            return self.change(key, |track| track.overridden = None);
        }
        let (mut trail, is_written) = (before.trail, role.is_written());
        let prediction = self.history.add(&mut trail, role);
        self.note_live_bytes(0);
        let (size, time, previous) = (before.size, trail.last, before.trail.last);
        let (overridden, was_away, early) = (None, false, Early::default());
        let mut after = Track { trail, prediction, overridden, was_away, early, ..before };
        if is_written && before.standing.is_plain() {
            after.standing = Standing::Dirty;
        }
        if is_written && core::mem::take(&mut after.is_saved_on_a_guess) {
            self.saved_in_vain = self.saved_in_vain.saturating_add(size);
        }
        after.stays_plain |= before.unpacked_at <= previous
            && time - before.unpacked_at >= self.packed_gap - self.packed_gap / UNPACKED_FRACTION;

        after.is_rewritten |= is_written && !trail.is_new;
        // A lag in which few of the allocations can have been used is that of an inner loop.
        let period = self.history.lag().filter(|&lag| 2 * lag >= self.tracks.len() as u64);
        after.is_lasting |= period.is_some_and(|period| trail.age() >= period);

        let due = after.due(Guide::Forecast);
        let used = Use { key, size, time, previous, due, is_written };
        let was_missed = self.contest.note_use(used);
        after.misses = after.misses.saturating_add(was_missed.into());
        self.change(key, |track| *track = after);

        // Only the contest's misses earn trust. The real device also misses for the room that fetching
        // ahead takes, and a loop that fits without that room would keep it busy for ever.
        let tolerance = match self.outlook {
            Some(_) => TOLERANCE_FRACTION_WITH_AN_OUTLOOK,
            None => TOLERANCE_FRACTION,
        };
        let earns_trust = was_missed && before.is_foreseen_at(time, tolerance);
        if was_missed {
            let is_learning =
                before.misses < MISSES_TO_LEARN && !(earns_trust && self.is_trusted());
            let excess = self.sizes.sum().saturating_sub(self.capacity());
            let excess = excess.max(self.capacity() / LEAST_EXCESS_FRACTION);
            let is_first = before.misses == 0;
            let (constants, capacity) = (self.queues.constant_bytes as u64, self.capacity());
            self.exposure.note_miss(Miss {
                bytes: size,
                excess,
                is_learning,
                is_first,
                constants,
                capacity,
            });
        }
        if earns_trust || before.was_away {
            self.ahead.score(size, earns_trust, self.capacity());
        }
        if before.was_away && self.queues.rules.guide == Guide::Recency {
            self.queues.on_device.spare_followers(previous, time);
        }
        self.follow_rules();
    }

    /// Follows each use, with the bytes that it allocated.
    fn note_live_bytes(&mut self, made: u64) {
        if let Some(outlook) = &mut self.outlook {
            outlook.note_allocation(made);
            outlook.note_use(self.history.now(), self.sizes.sum(), self.history.lag());
        }
    }

    /// The most that the live bytes are expected to grow within so many uses, if that is foreseen.
    pub(crate) fn growth_within(&self, uses: u64) -> Option<u64> {
        let outlook = self.outlook.as_ref().filter(|_| self.is_trusted())?;
        Some(outlook.peak_before(self.history.now() + uses)?.saturating_sub(self.sizes.sum()))
    }

    /// In how many uses the live bytes are expected to have grown by `bytes`, or by as much of that as they
    /// will, and that growth. `None` while the program hides the link.
    pub(crate) fn growth_by(&self, bytes: u64) -> Option<(u64, u64)> {
        let is_worth_a_guess = self.is_trusted() && self.exposure.is_exposed();
        let (outlook, now) =
            (self.outlook.as_ref().filter(|_| is_worth_a_guess)?, self.sizes.sum());
        let (time, live) = outlook.rise_to(now.saturating_add(bytes))?;
        Some((time.checked_sub(self.history.now())?, live.checked_sub(now)?))
    }

    pub(crate) fn note_time(&mut self, worked: Duration, waited: Duration) {
        self.exposure.note_time(worked, waited);
        self.follow_rules();
    }

    /// Keeps the device's ranking up with the time, the contest's leader, and whether packing is on.
    pub(crate) fn follow_rules(&mut self) {
        self.queues.on_device.advance(self.history.now());
        let pays = |it: Packing| it.pays_on_the_device(self.exposure.is_link_bound());
        let is_packing = self.crosses_packed() && self.packing.is_some_and(pays);
        let packs_only_constants = self.packing.is_some_and(|it| it.remaps.is_some());
        let smallest = self.packing.map_or(0, |it| it.smallest);
        let rules =
            Rules { guide: self.contest.leader, is_packing, packs_only_constants, smallest };
        if core::mem::replace(&mut self.queues.rules, rules) != rules {
            self.queues.on_device.spare_followers(0, 0);
            self.rank_afresh(Key(0), RANKED_AT_ONCE);
        } else if let Some(first) = self.first_outdated {
            self.rank_afresh(first, RANKED_AT_EACH_USE);
        }
    }

    /// Ranks `count` allocations by the present rules, from the key `first` on.
    fn rank_afresh(&mut self, first: Key, count: usize) {
        let mut tracks = self.tracks.iter_from(first);
        for (key, track) in tracks.by_ref().take(count) {
            self.queues.remove(key, track);
            self.queues.insert(key, track);
        }
        self.first_outdated = tracks.next().map(|(key, _)| key);
    }

    pub(crate) fn is_packing(&self) -> bool {
        self.queues.rules.is_packing
    }

    pub(crate) fn crosses_packed(&self) -> bool {
        self.packing.is_some_and(|it| !it.is_timed || self.exposure.is_exposed())
    }

    pub(crate) fn set_rewritten(&mut self, key: Key, is_rewritten: bool) {
        self.change(key, |track| track.is_rewritten = is_rewritten);
    }

    pub(crate) fn note_saved_on_a_guess(&mut self, key: Key) {
        self.change(key, |track| track.is_saved_on_a_guess = true);
    }

    fn capacity(&self) -> u64 {
        self.contest.capacity.unwrap_or(0)
    }

    pub(crate) fn set_capacity(&mut self, capacity: u64) {
        self.contest.capacity = Some(capacity);
    }

    pub(crate) fn set_standing(&mut self, key: Key, standing: Standing) {
        let Some(mut track) = self.tracks.get(key).copied() else { return };
        let now = self.history.now();
        if standing == Standing::Packed && track.standing.is_plain() {
            self.packed_gap = track.prediction.gap.uses.max(now - track.trail.last);
            if track.lane.is_none() {
                track.lane = Some(Lane::of(self.lanes_given));
                self.lanes_given = self.lanes_given.wrapping_add(1);
            }
        }
        if standing == Standing::OnHost && track.packs == Packs::Untried {
            self.tries.note_untried(track.size);
        }
        track.move_to(standing, now);
        self.change(key, |it| *it = track);
    }

    /// Puts an allocation that a search took back in the queues, as if it had this standing.
    pub(crate) fn put_back(&mut self, key: Key, standing: Standing) {
        self.change(key, |track| (track.standing, track.is_taken) = (standing, false));
    }

    pub(crate) fn packed_size(&self, key: Key) -> Option<u64> {
        self.tracks.get(key).map(Track::packed_size)
    }

    /// Says whether packing the allocation pays.
    pub(crate) fn set_packed_size(&mut self, key: Key, bytes: u64) -> bool {
        let Some(&Track { size, packs: before, .. }) = self.tracks.get(key) else { return false };
        let packs = Packs::measured(size, bytes);
        if !matches!(before, Packs::To(_)) {
            self.tries.note_try(size, packs);
        }
        self.change(key, |track| track.packs = packs);
        packs.is_worth_trying()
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
            let due = track.due(Guide::Recency);
            self.contest
                .keep(key, Entry::plain(due, track.size, track.needs_saving(), Guide::Recency));
        }
    }

    pub(crate) fn expect_soon(&mut self, key: Key) {
        let now = self.history.now();
        self.ahead.rests_until = Early::default();
        self.change(key, |track| track.overridden = Some(Override::Urgent(now)));
    }

    pub(crate) fn expect_never(&mut self, key: Key) {
        self.change(key, |track| track.overridden = Some(Override::Due(0)));
    }

    /// The step that frees memory at the least cost. No search meets its allocation again until that is
    /// put back or given a standing.
    pub(crate) fn take_coldest(&mut self) -> Option<Candidate> {
        let (now, rules) = (self.history.now(), self.queues.rules);
        loop {
            let coldest = self.queues.on_device.take_coldest(now);
            let urgent = || Some((self.queues.urgent_on_device.pop_first()?.1, Due::at(now)));
            let (key, due) = coldest.map(|(key, entry)| (key, entry.due)).or_else(urgent)?;
            let may_try = self.tries.are_allowed(self.capacity());
            let track = self.tracks.get_mut(key)?;
            let (Track { standing, size, .. }, packed) = (*track, track.packed_size());
            let (step, _) = track.next_step(rules);
            let bytes = match (step, standing) {
                (Step::KeepPlain, _) | (Step::SendAway, Standing::Packed) => packed,
                (Step::SendAway, _) | (Step::Pack, Standing::Unpacked) => size,
                (Step::Pack, _) if track.packs == Packs::Unknown && !may_try => {
                    self.change(key, |track| track.packs = Packs::Untried);
                    continue;
                }
                (Step::Pack, _) => size - packed,
            };
            track.is_taken = true;
            return Some(Candidate {
                key,
                standing,
                distance: now.abs_diff(due.time),
                step,
                bytes,
            });
        }
    }

    pub(crate) fn is_trusted(&self) -> bool {
        self.ahead.is_trusted()
    }

    /// The allocation on the host that is due next: an urgent one, or any while fewer than `window`
    /// bytes are fetched ahead.
    pub(crate) fn next_fetch(&self, window: u64) -> Option<Fetch> {
        let now = self.history.now();
        let urgent = self.queues.urgent_to_fetch.first().map(|&(_, key)| (now + SOON, key));
        let has_room = self.queues.early.fetched < window.into();
        let (due, key) =
            urgent.or_else(|| first_due(&self.queues.to_fetch, now).filter(|_| has_room))?;
        let track = self.tracks.get(key)?;
        let (standing, size) = match track.standing {
            Standing::PackedOnHost => (Standing::Packed, track.packed_size()),
            _ => (Standing::Clean, track.size),
        };
        let fetch = Fetch { key, standing, size, distance: due.abs_diff(now) };
        (now >= self.ahead.rests_until.fetched).then_some(fetch)
    }

    /// The packed allocation that is due next, while fewer than `window` bytes are unpacked ahead.
    pub(crate) fn next_to_unpack(&self, window: u64) -> Option<Fetch> {
        let now = self.history.now();
        let may_unpack = self.queues.early.unpacked < window.into()
            && self.queues.rules.guide == Guide::Forecast
            && now >= self.ahead.rests_until.unpacked;
        let (due, key) = may_unpack.then(|| first_due(&self.queues.to_unpack, now))??;
        let (&Track { size, prediction, .. }, distance) =
            (self.tracks.get(key)?, due.abs_diff(now));
        let is_near = distance <= SOON.max(prediction.gap.uses / UNPACKED_FRACTION);
        is_near.then_some(Fetch { key, standing: Standing::Unpacked, size, distance })
    }

    pub(crate) fn note_fetched_ahead(&mut self, fetch: Fetch) {
        let now = self.history.now();
        self.change(fetch.key, |track| {
            if !track.standing.is_plain() {
                track.move_to(fetch.standing, now);
            }
            *fetch.stage_of(&mut track.early) = fetch.size;
            track.early_at = now;
            // By its last use it would be the first to leave again.
            let due = track.predicted_time();
            track.overridden.get_or_insert(Override::Due(due));
        });
    }

    /// Starts nothing ahead that is of the same kind as `fetch`, for so many uses.
    pub(crate) fn rest(&mut self, fetch: Fetch, uses: u64) {
        *fetch.stage_of(&mut self.ahead.rests_until) = self.history.now() + uses;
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

/// The first entry of a queue that is not long overdue.
fn first_due(queue: &Queue, now: u64) -> Option<(u64, Key)> {
    queue.range((now - SOON, Key(0))..).next().copied()
}
