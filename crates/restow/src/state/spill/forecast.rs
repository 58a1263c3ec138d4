//! Ranks allocations by when they are next due: which should leave the device, and which come back.

use alloc::collections::{BTreeSet, BinaryHeap};
use core::cmp::Reverse;

use hashbrown::HashMap;

use super::history::{History, Part, Trail};
use crate::state::Slot;

/// What a transfer costs besides its bytes, in the bytes that would cross the link meanwhile.
const TRANSFER_COST: u64 = 256 << 10;
/// Sizes are ranked in this many classes, each a quarter of the one before, from 1 MiB down.
const SIZE_CLASSES: usize = 6;
/// An urgent allocation that is parked counts as due in this many uses: a few operations.
const SOON: u64 = 16;

/// Where an allocation is, as far as its rank depends on that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    /// On the device, and must be copied to leave.
    Dirty,
    Clean,
    Parked,
}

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

type Ranking = BTreeSet<(u64, Slot)>;

#[derive(Debug, Default)]
pub(super) struct Forecast {
    history: History,
    tracks: HashMap<Slot, Track>,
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
pub(super) struct Ranked {
    pub(super) slot: Slot,
    pub(super) distance: u64,
    pub(super) standing: Standing,
}

impl Forecast {
    /// Starts to follow an allocation that is not empty.
    pub(super) fn add(&mut self, slot: Slot, size: u64, standing: Standing) {
        let trail = self.history.new_trail();
        let track =
            Track { trail, size, due: 0, standing: None, is_expected: false, is_urgent: false };
        self.tracks.insert(slot, track);
        self.note_use(slot, Part::Made, standing);
    }

    pub(super) fn forget(&mut self, slot: Slot) {
        self.change(slot, |track, _| track.standing = None);
        if let Some(track) = self.tracks.remove(&slot) {
            self.history.end(track.trail);
        }
    }

    pub(super) fn note_use(&mut self, slot: Slot, part: Part, standing: Standing) {
        self.change(slot, |track, history| {
            if part != Part::Alone || !history.is_latest(track.trail) {
                let (time, gap) = (history.now(), history.add(&mut track.trail, part));
                (track.due, track.is_expected) = (time + gap.uses, gap.is_foreseen);
            }
            track.is_urgent = false;
            track.standing = Some(standing);
        });
        while let Some(&Reverse((due, size))) = self.ahead.peek()
            && due < self.history.now()
        {
            self.ahead.pop();
            self.ahead_bytes -= size;
        }
    }

    pub(super) fn file(&mut self, slot: Slot, standing: Standing) {
        self.change(slot, |track, _| track.standing = Some(standing));
    }

    /// Takes an allocation to have been due just now, whatever its history says.
    pub(super) fn expect_now(&mut self, slot: Slot) {
        self.change(slot, |track, history| track.due = history.now());
    }

    /// Takes an allocation to be due before any other, until it is next used.
    pub(super) fn expect_soon(&mut self, slot: Slot) {
        self.rests_until = 0;
        self.change(slot, |track, history| {
            (track.due, track.is_expected, track.is_urgent) = (history.now(), true, true);
        });
    }

    /// Takes an allocation to be colder than any other, until it is next used.
    pub(super) fn expect_never(&mut self, slot: Slot) {
        self.change(slot, |track, _| (track.due, track.is_urgent) = (0, false));
    }

    /// The allocation on the device whose absence costs the least: it is due far ahead, or long overdue.
    /// It is out of the ranking until it is [filed](Self::file) again.
    pub(super) fn take_coldest(&mut self) -> Option<Ranked> {
        let now = self.history.now();
        let ends = self.on_device.iter().flatten().flat_map(|it| [it.first(), it.last()]).flatten();
        let coldness =
            |&(due, slot)| (due, slot, now.abs_diff(due) as f64 / self.tracks[&slot].cost());
        let coldest = ends.map(coldness).max_by(|a, b| a.2.total_cmp(&b.2));
        let urgent = || self.urgent_on_device.first().map(|&(_, slot)| (now, slot, 0.0));
        let (due, slot, _) = coldest.or_else(urgent)?;
        let standing = self.tracks[&slot].standing?;
        self.change(slot, |track, _| track.standing = None);
        Some(Ranked { slot, distance: now.abs_diff(due), standing })
    }

    /// The parked allocation that is due next: an urgent one, or any while less than `window` bytes are
    /// fetched ahead.
    pub(super) fn next_to_fetch(&self, window: u64) -> Option<Ranked> {
        let now = self.history.now();
        let urgent = self.urgent_parked.first().map(|&(_, slot)| (now + SOON, slot));
        let foreseen = || self.parked.range((now, Slot(0))..).next().copied();
        let (due, slot) = urgent.or_else(|| foreseen().filter(|_| self.ahead_bytes < window))?;
        let ranked = Ranked { slot, distance: due - now, standing: Standing::Parked };
        (now >= self.rests_until).then_some(ranked)
    }

    pub(super) fn note_fetched_ahead(&mut self, slot: Slot) {
        if let Some(track) = self.tracks.get_mut(&slot) {
            track.is_expected = false;
            self.ahead.push(Reverse((track.due, track.size)));
            self.ahead_bytes += track.size;
        }
    }

    /// Fetches nothing ahead for so many uses.
    pub(super) fn rest(&mut self, uses: u64) {
        self.rests_until = self.history.now() + uses;
    }

    /// Changes a track, if the slot has one, and keeps it in its ranking.
    fn change(&mut self, slot: Slot, change: impl FnOnce(&mut Track, &mut History)) {
        let Some(track) = self.tracks.get_mut(&slot) else { return };
        let before = *track;
        change(track, &mut self.history);
        let after = *track;
        self.ranking_of(&before).map(|ranking| ranking.remove(&(before.due, slot)));
        self.ranking_of(&after).map(|ranking| ranking.insert((after.due, slot)));
    }

    fn ranking_of(&mut self, track: &Track) -> Option<&mut Ranking> {
        let class = (21u32.saturating_sub(track.size.ilog2()) as usize / 2).min(SIZE_CLASSES - 1);
        match track.standing? {
            Standing::Parked if !track.is_expected => None,
            Standing::Parked if track.is_urgent => Some(&mut self.urgent_parked),
            Standing::Parked => Some(&mut self.parked),
            _ if track.is_urgent => Some(&mut self.urgent_on_device),
            Standing::Dirty => Some(&mut self.on_device[0][class]),
            Standing::Clean => Some(&mut self.on_device[1][class]),
        }
    }
}
