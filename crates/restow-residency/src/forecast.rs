//! Ranks allocations by when they are next due: which should leave the device, and which come back.

use alloc::collections::{BTreeSet, BinaryHeap};
use core::cmp::Reverse;

use hashbrown::HashMap;

use crate::allocation::{Key, Standing};
use crate::history::{History, Role, Trail};

/// What a transfer costs besides its bytes, in the bytes that would cross the link meanwhile.
const TRANSFER_COST: u64 = 256 << 10;
/// Sizes are ranked in this many classes, each a quarter of the one before, from 1 MiB down.
const SIZE_CLASSES: usize = 6;
/// An urgent allocation that is parked counts as due in this many uses: a few operations.
const SOON: u64 = 16;

#[derive(Clone, Copy, Debug)]
struct Track {
    trail: Trail,
    size: u64,
    due: u64,
    /// `None` while it is in no ranking.
    standing: Option<Standing>,
    /// Whether it may be fetched ahead: not on a guess, and only once for each use.
    is_expected: bool,
    /// Whether it was hinted to be needed soon. Its due time is then that of the hint.
    is_urgent: bool,
}

impl Track {
    /// What sending it away and back costs for each byte of room.
    fn cost(&self) -> f64 {
        let trips = if self.standing == Some(Standing::Dirty) { 2.0 } else { 1.0 };
        trips * (1.0 + TRANSFER_COST as f64 / self.size as f64)
    }
}

type Ranking = BTreeSet<(u64, Key)>;

#[derive(Debug, Default)]
pub(crate) struct Forecast {
    history: History,
    tracks: HashMap<Key, Track>,
    /// By due time, in classes of like cost. So the coldest is at one end of one of them.
    on_device: [[Ranking; SIZE_CLASSES]; 2],
    parked: Ranking,
    /// The urgent ones are apart, since they are never overdue.
    urgent_on_device: Ranking,
    urgent_parked: Ranking,
    /// The due times and sizes of what was fetched ahead and is not due yet, and their sum.
    ahead: BinaryHeap<Reverse<(u64, u64)>>,
    ahead_bytes: u64,
    /// Fetching ahead has found no room, and rests until this time.
    rests_until: u64,
}

/// An allocation, and how far from the present it is due.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ranked {
    pub(crate) key: Key,
    pub(crate) size: u64,
    pub(crate) distance: u64,
    pub(crate) standing: Standing,
}

impl Forecast {
    /// Starts to follow an allocation that is not empty.
    pub(crate) fn add(&mut self, key: Key, size: u64, standing: Standing) {
        let trail = self.history.new_trail();
        let standing = Some(standing);
        let track = Track { trail, size, due: 0, standing, is_expected: false, is_urgent: false };
        self.tracks.insert(key, track);
        self.note_use(key, Role::Made);
    }

    pub(crate) fn remove(&mut self, key: Key) {
        self.change(key, |track, _| track.standing = None);
        if let Some(track) = self.tracks.remove(&key) {
            self.history.end(track.trail);
        }
    }

    pub(crate) fn note_use(&mut self, key: Key, role: Role) {
        self.change(key, |track, history| {
            if role != Role::Alone || !history.is_latest(track.trail) {
                let (time, gap) = (history.now(), history.add(&mut track.trail, role));
                (track.due, track.is_expected) = (time + gap.uses, gap.is_foreseen);
            }
            track.is_urgent = false;
            if matches!(role, Role::Operand { is_written: true, .. }) {
                track.standing = Some(Standing::Dirty);
            }
        });
        while let Some(&Reverse((due, size))) = self.ahead.peek()
            && due < self.history.now()
        {
            self.ahead.pop();
            self.ahead_bytes -= size;
        }
    }

    pub(crate) fn set_standing(&mut self, key: Key, standing: Standing) {
        self.change(key, |track, _| track.standing = Some(standing));
    }

    /// Takes an allocation to have been due just now, whatever its history says.
    pub(crate) fn expect_now(&mut self, key: Key) {
        self.change(key, |track, history| track.due = history.now());
    }

    /// Takes an allocation to be due before any other, until it is next used.
    pub(crate) fn expect_soon(&mut self, key: Key) {
        self.rests_until = 0;
        self.change(key, |track, history| {
            (track.due, track.is_expected, track.is_urgent) = (history.now(), true, true);
        });
    }

    /// Takes an allocation to be colder than any other, until it is next used.
    pub(crate) fn expect_never(&mut self, key: Key) {
        self.change(key, |track, _| (track.due, track.is_urgent) = (0, false));
    }

    /// The allocation on the device whose absence costs the least: it is due far ahead, or long overdue.
    /// It is out of the ranking until it is given a standing again.
    pub(crate) fn take_coldest(&mut self) -> Option<Ranked> {
        let now = self.history.now();
        let ends = self.on_device.iter().flatten().flat_map(|it| [it.first(), it.last()]).flatten();
        let coldness =
            |&(due, key)| (due, key, now.abs_diff(due) as f64 / self.tracks[&key].cost());
        let coldest = ends.map(coldness).max_by(|a, b| a.2.total_cmp(&b.2));
        let urgent = || self.urgent_on_device.first().map(|&(_, key)| (now, key, 0.0));
        let (due, key, _) = coldest.or_else(urgent)?;
        let standing = self.tracks[&key].standing?;
        self.change(key, |track, _| track.standing = None);
        Some(Ranked { key, size: self.tracks[&key].size, distance: now.abs_diff(due), standing })
    }

    /// The parked allocation that is due next: an urgent one, or any while less than `window` bytes are
    /// fetched ahead.
    pub(crate) fn next_to_fetch(&self, window: u64) -> Option<Ranked> {
        let now = self.history.now();
        let urgent = self.urgent_parked.first().map(|&(_, key)| (now + SOON, key));
        let foreseen = || self.parked.range((now, Key(0))..).next().copied();
        let (due, key) = urgent.or_else(|| foreseen().filter(|_| self.ahead_bytes < window))?;
        let ranked = Ranked {
            key,
            size: self.tracks[&key].size,
            distance: due - now,
            standing: Standing::OnHost,
        };
        (now >= self.rests_until).then_some(ranked)
    }

    pub(crate) fn note_fetched_ahead(&mut self, key: Key) {
        if let Some(track) = self.tracks.get_mut(&key) {
            track.is_expected = false;
            self.ahead.push(Reverse((track.due, track.size)));
            self.ahead_bytes += track.size;
        }
    }

    /// Fetches nothing ahead for so many uses.
    pub(crate) fn rest(&mut self, uses: u64) {
        self.rests_until = self.history.now() + uses;
    }

    /// Changes a track, if the key has one, and keeps it in its ranking.
    fn change(&mut self, key: Key, change: impl FnOnce(&mut Track, &mut History)) {
        let Some(track) = self.tracks.get_mut(&key) else { return };
        let before = *track;
        change(track, &mut self.history);
        let after = *track;
        self.ranking_of(&before).map(|ranking| ranking.remove(&(before.due, key)));
        self.ranking_of(&after).map(|ranking| ranking.insert((after.due, key)));
    }

    fn ranking_of(&mut self, track: &Track) -> Option<&mut Ranking> {
        let class = (21u32.saturating_sub(track.size.ilog2()) as usize / 2).min(SIZE_CLASSES - 1);
        match track.standing? {
            Standing::OnHost if !track.is_expected => None,
            Standing::OnHost if track.is_urgent => Some(&mut self.urgent_parked),
            Standing::OnHost => Some(&mut self.parked),
            _ if track.is_urgent => Some(&mut self.urgent_on_device),
            Standing::Dirty => Some(&mut self.on_device[0][class]),
            Standing::Clean => Some(&mut self.on_device[1][class]),
        }
    }
}
