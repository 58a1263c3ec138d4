//! Orders the allocations on a device by how little their absence would cost.
//!
//! An allocation's *coldness* is the distance from the present to the time that it is due, ahead or
//! overdue, over the cost of its trip. With each due at its last use, the order is least recently used.

use alloc::collections::{BTreeMap, BTreeSet};
use core::ops::Range;

use crate::allocation::Key;
use crate::cost::{Cost, Lane};
use crate::key_map::KeyMap;
use crate::rules::Guide;

/// When an allocation is missed, those last used just after it are spared: those within this fraction
/// of its idle time. Otherwise a model that is partly on the device would evict its own later layers.
const FOLLOWER_FRACTION: u64 = 16;

/// When an allocation is due.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Due {
    pub(crate) time: u64,
    /// The time that takes the place of `time` once that has passed.
    pub(crate) otherwise: Option<u64>,
}

impl Due {
    pub(crate) fn at(time: u64) -> Self {
        Self { time, otherwise: None }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub(crate) due: Due,
    pub(crate) cost: Cost,
    pub(crate) size: u64,
    pub(crate) is_dirty: bool,
}

impl Entry {
    /// The entry of an allocation that can only go to the host as it is.
    pub(crate) fn plain(due: Due, size: u64, is_dirty: bool, guide: Guide) -> Self {
        Self { due, cost: Cost::of_sending(size, is_dirty, guide), size, is_dirty }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Ranking {
    entries: KeyMap<Entry>,
    /// The costs by due time, in classes of like cost. So the coldest is at one end of one class.
    classes: BTreeMap<(Lane, u32), BTreeMap<(u64, Key), f32>>,
    /// The entries that have a second due time, by their first.
    lapsing: BTreeSet<(u64, Key)>,
    /// The due times of the allocations that are spared.
    followers: Range<u64>,
    /// The sum of the entries' sizes.
    bytes: u128,
}

impl Ranking {
    pub(crate) fn bytes(&self) -> u128 {
        self.bytes
    }

    /// Adds an allocation that is not in the ranking.
    pub(crate) fn insert(&mut self, key: Key, entry: Entry) {
        self.entries.insert(key, entry);
        self.class_of(entry).insert((entry.due.time, key), entry.cost.per_byte);
        self.lapsing.extend(entry.due.otherwise.map(|_| (entry.due.time, key)));
        self.bytes += u128::from(entry.size);
    }

    pub(crate) fn remove(&mut self, key: Key) -> Option<Entry> {
        let entry = self.entries.remove(key)?;
        self.class_of(entry).remove(&(entry.due.time, key));
        if entry.due.otherwise.is_some() {
            self.lapsing.remove(&(entry.due.time, key));
        }
        self.bytes -= u128::from(entry.size);
        Some(entry)
    }

    fn class_of(&mut self, entry: Entry) -> &mut BTreeMap<(u64, Key), f32> {
        self.classes.entry(entry.cost.class()).or_default()
    }

    /// Spares the allocations that were used just after `last_use`, which is that of an allocation
    /// that is needed again `now`. It suits a ranking by last use.
    pub(crate) fn spare_followers(&mut self, last_use: u64, now: u64) {
        self.followers = last_use..last_use + (now - last_use) / FOLLOWER_FRACTION;
    }

    /// Gives the entries whose first due time has passed their second. Calling it at each use keeps them
    /// from piling up for one eviction.
    pub(crate) fn advance(&mut self, now: u64) {
        while let Some(&(time, key)) = self.lapsing.first()
            && time < now
            && let Some(entry) = self.remove(key)
        {
            self.insert(key, Entry { due: Due::at(entry.due.otherwise.unwrap_or(time)), ..entry });
        }
    }

    /// Removes the coldest allocation.
    pub(crate) fn take_coldest(&mut self, now: u64) -> Option<(Key, Entry)> {
        self.advance(now);
        let past_followers = (self.followers.end, Key(0));
        let ends = self.classes.values().filter(|class| !class.is_empty()).flat_map(|class| {
            [class.first_key_value(), class.range(past_followers..).next(), class.last_key_value()]
        });
        let coldness = ends.flatten().map(|(&(time, key), cost)| {
            let distance = if self.followers.contains(&time) { 1 } else { now.abs_diff(time) };
            (key, distance as f32 / cost)
        });
        let (key, _) = coldness.max_by(|a, b| a.1.total_cmp(&b.1))?;
        Some((key, self.remove(key)?))
    }
}
