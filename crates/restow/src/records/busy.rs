//! Freed ranges that unfinished work may still touch.
//!
//! Pools know nothing of streams: a freed range is a hole at once. This map remembers its stamps,
//! and whoever is handed any part of it either inherits them or has the range *held* out of the pool.
//!
//! Entries never overlap each other or a live allocation.
//!
//! While one stream reuses its own memory, nobody needs to know which range has which stamp. So a *lazy*
//! map only logs the ranges that are freed and taken, and drops the log as that stream's work passes.
//! Any question about a range first enters what is left of the log, so the answers are exact.

use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use alloc::vec::Vec;

use restow_pools::BlockId;
use restow_storage::{PageId, StorageRange};

use super::stamps::{Point, Stamps, StreamId};

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) range: StorageRange,
    pub(crate) stamps: Stamps,
    /// The block that keeps the range out of its pool, if it is held.
    pub(crate) held: Option<BlockId>,
    /// Whether the range has yet to be poisoned.
    pub(crate) stale: bool,
}

/// A longer log is entered into the map, which bounds the log's memory and the time of one question.
const MOST_LOGGED: usize = 1 << 14;

/// A change that has not been made to the entries yet.
#[derive(Clone, Copy, Debug)]
enum Logged {
    Freed(StorageRange, Point),
    Taken(StorageRange),
}

/// A summary of all the stamps in the map.
#[derive(Debug, Default)]
struct Users {
    latest: Option<Point>,
    /// Whether the stamps may be of several streams, in which case `latest` means nothing.
    are_mixed: bool,
}

impl Users {
    #[inline]
    fn add(&mut self, point: Point) {
        let latest = self.latest.get_or_insert(point);
        self.are_mixed |= latest.stream != point.stream;
        latest.value = latest.value.max(point.value);
    }

    /// The latest stamp, if every stamp is of this stream.
    #[inline]
    fn latest_if_only(&self, stream: StreamId) -> Option<Point> {
        self.latest.filter(|latest| !self.are_mixed && latest.stream == stream)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Busy {
    is_lazy: bool,
    /// Oldest first.
    log: VecDeque<Logged>,
    /// By page and end, so that one search finds the first entry that overlaps a range.
    entries: BTreeMap<(PageId, u64), Entry>,
    /// The keys of the entries that are held.
    held: BTreeSet<(PageId, u64)>,
    /// The stream that last had every entry checked for it, and the keys of the entries that are new since.
    checked: Option<(StreamId, Vec<(PageId, u64)>)>,
    /// How many entries and logged changes the last sweep left.
    swept: usize,
    users: Users,
}

impl Busy {
    /// A lazy map gives a new owner later stamps than it needs. Those would pin an allocation that could
    /// otherwise move, and poison must know each range at once.
    pub(crate) fn new(is_lazy: bool) -> Self {
        Self { is_lazy, ..Self::default() }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.log.is_empty()
    }

    /// Whether the map has doubled since the last sweep, which keeps sweeps to constant time an entry.
    #[inline]
    pub(crate) fn wants_sweep(&self) -> bool {
        self.entries.len() + self.log.len() >= 2 * self.swept + 256
    }

    /// Adds a range that overlaps no entry.
    #[inline]
    pub(crate) fn insert(&mut self, range: StorageRange, stamps: Stamps, stale: bool) {
        if self.is_empty() {
            self.users = Users::default();
        }
        stamps.uses().for_each(|point| self.users.add(point));
        let logged = stamps.uses().next().filter(|_| self.is_lazy && !self.users.are_mixed);
        match logged {
            Some(point) => self.add_to_log(Logged::Freed(range, point)),
            None => self.enter(range, stamps, stale),
        }
    }

    fn enter(&mut self, range: StorageRange, stamps: Stamps, stale: bool) {
        assert!(self.within(range).next().is_none(), "a range was freed twice");
        if stale || !stamps.is_empty() {
            self.put(Entry { range, stamps, held: None, stale });
        }
    }

    /// Whether every stamp is known to be of this stream.
    #[inline]
    pub(crate) fn has_only(&self, stream: StreamId) -> bool {
        self.users.latest_if_only(stream).is_some()
    }

    #[inline]
    fn add_to_log(&mut self, change: Logged) {
        self.log.push_back(change);
        if self.log.len() > MOST_LOGGED {
            self.enter_log();
        }
    }

    fn enter_log(&mut self) {
        if self.log.is_empty() {
            return;
        }
        for change in core::mem::take(&mut self.log) {
            match change {
                Logged::Freed(range, point) => self.enter(range, Stamps::written_at(point), false),
                Logged::Taken(range) => drop(self.take(range)),
            }
        }
    }

    fn put(&mut self, entry: Entry) {
        let key = (entry.range.page, entry.range.end());
        self.entries.insert(key, entry);
        self.checked.take_if(|(_, new)| new.len() > 2 * self.entries.len());
        self.checked.iter_mut().for_each(|(_, new)| new.push(key));
    }

    pub(crate) fn all(&mut self) -> impl Iterator<Item = &Entry> {
        self.enter_log();
        self.entries.values()
    }

    pub(crate) fn all_mut(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.enter_log();
        self.users.are_mixed = true;
        self.entries.values_mut()
    }

    /// The entries that overlap a range, in rising order.
    pub(crate) fn within(&mut self, range: StorageRange) -> impl Iterator<Item = &Entry> {
        self.enter_log();
        let onward = self.entries.range((range.page, range.offset + 1)..).map(|(_, entry)| entry);
        onward.take_while(move |entry| entry.range.overlaps(&range))
    }

    /// All the stamps on a range, as a new owner must treat them.
    pub(crate) fn stamps_on(&mut self, range: StorageRange) -> Stamps {
        Stamps::after(self.within(range).map(|entry| &entry.stamps))
    }

    /// As [`take`](Self::take), for an owner that `stream` uses first. A lazy map that has only this
    /// stream's stamps answers with the latest of them all.
    #[inline]
    pub(crate) fn take_for(&mut self, stream: Option<StreamId>, range: StorageRange) -> Stamps {
        let stream = stream.filter(|_| self.is_lazy && !self.is_empty());
        let Some(latest) = stream.and_then(|stream| self.users.latest_if_only(stream)) else {
            return self.take(range);
        };
        self.add_to_log(Logged::Taken(range));
        Stamps::written_at(latest)
    }

    /// Forgets a range that has found a new owner, and returns the stamps that it inherits.
    pub(crate) fn take(&mut self, range: StorageRange) -> Stamps {
        self.enter_log();
        let mut stamps = Stamps::default();
        let mut rest = range;
        while rest.size > 0 {
            let next = self.entries.range_mut((rest.page, rest.offset + 1)..).next();
            let Some((&key, entry)) = next.filter(|(_, it)| it.range.overlaps(&rest)) else {
                break;
            };
            assert!(entry.held.is_none(), "a held range was handed out");
            stamps.inherit(&entry.stamps);
            let (whole, end) = (entry.range, entry.range.end().min(rest.end()));
            let part = |start, end| StorageRange::new(whole.page, start, end - start);
            let before = (whole.offset < rest.offset)
                .then(|| Entry { range: part(whole.offset, rest.offset), ..entry.clone() });
            // What lies after the range keeps the entry's key.
            entry.range = part(end, whole.end());
            if entry.range.size == 0 {
                self.entries.remove(&key);
            }
            before.into_iter().for_each(|entry| self.put(entry));
            rest = part(end, rest.end());
        }
        stamps
    }

    /// Notes which block holds each of `ranges`, which are whole entries.
    pub(crate) fn set_held(&mut self, ranges: &[StorageRange], blocks: Vec<Option<BlockId>>) {
        for (range, block) in ranges.iter().zip(blocks) {
            let key = (range.page, range.end());
            self.entries.entry(key).and_modify(|entry| entry.held = block);
            match block {
                Some(_) => _ = self.held.insert(key),
                None => self.checked = None,
            }
        }
    }

    /// Ends the holds on the entries whose stamps are `chosen`. Returns the page and the block of each.
    pub(crate) fn let_go(&mut self, chosen: impl Fn(&Stamps) -> bool) -> Vec<(PageId, BlockId)> {
        let keys: Vec<_> =
            self.held.extract_if(.., |key| chosen(&self.entries[key].stamps)).collect();
        self.checked.iter_mut().for_each(|(_, new)| new.extend(&keys));
        let block = |key: (PageId, u64)| Some((key.0, self.entries.get_mut(&key)?.held.take()?));
        keys.into_iter().filter_map(block).collect()
    }

    /// The entries that are not held, in rising order. If the last call named the same stream, only those
    /// that are new since.
    pub(crate) fn unchecked_for(
        &mut self,
        stream: Option<StreamId>,
    ) -> impl Iterator<Item = &Entry> {
        self.enter_log();
        let mut keys =
            match core::mem::replace(&mut self.checked, stream.map(|it| (it, Vec::new()))) {
                Some((last, new)) if Some(last) == stream => new,
                _ => self.entries.keys().copied().collect(),
            };
        keys.sort_unstable();
        keys.dedup();
        keys.into_iter().filter_map(|key| self.entries.get(&key)).filter(|it| it.held.is_none())
    }

    /// Forgets the ranges whose work has passed, unless they have yet to be poisoned.
    pub(crate) fn sweep(&mut self, has_passed: impl Fn(Point) -> bool) {
        self.entries.retain(|_, entry| entry.stale || !entry.stamps.uses().all(&has_passed));
        if self.users.are_mixed && self.log.is_empty() {
            self.users = Users::default();
            self.entries.values().flat_map(|it| it.stamps.uses()).for_each(|it| self.users.add(it));
        }
        // A range that was taken matters only to the entries and the frees before it.
        if self.entries.is_empty() {
            let matters = |it: &Logged| matches!(*it, Logged::Freed(_, at) if !has_passed(at));
            self.log.drain(..self.log.iter().position(matters).unwrap_or(self.log.len()));
        }
        self.swept = self.entries.len() + self.log.len();
    }
}

#[cfg(test)]
mod tests {
    use core::num::NonZeroU16;

    use super::*;

    const CELLS: u64 = 64;

    fn point(stream: u16, value: u64) -> Point {
        Point { stream: StreamId(NonZeroU16::new(stream).unwrap()), value }
    }

    fn cells(start: u64, count: u64) -> StorageRange {
        StorageRange::new(PageId(1), start, count)
    }

    #[test]
    fn a_lazy_map_answers_as_an_eager_one_does() {
        for seed in 0..200 {
            let (mut lazy, mut eager) = (Busy::new(true), Busy::new(false));
            let (mut rng, mut is_free) = (fastrand::Rng::with_seed(seed), [false; CELLS as usize]);
            let (mut now, mut passed) = (1, 0);
            for _ in 0..2000 {
                let start = rng.usize(..is_free.len());
                let alike = is_free[start..].iter().take_while(|&&it| it == is_free[start]);
                let count = rng.usize(1..=alike.count());
                let range = cells(start as u64, count as u64);
                let user = point(1 + u16::from(rng.u32(..200) == 0), now);
                let unfinished = |stamps: Stamps| {
                    let mut uses: Vec<_> = stamps.uses().filter(|it| it.value > passed).collect();
                    uses.sort_by_key(|it| it.stream.0);
                    uses
                };
                if is_free[start] {
                    let inherited = unfinished(lazy.take_for(Some(user.stream), range));
                    for needed in unfinished(eager.take(range)) {
                        let covers =
                            |it: &Point| it.stream == needed.stream && it.value >= needed.value;
                        assert!(inherited.iter().any(covers), "seed {seed}");
                    }
                } else {
                    lazy.insert(range, Stamps::written_at(user), false);
                    eager.insert(range, Stamps::written_at(user), false);
                }
                is_free[start..start + count].iter_mut().for_each(|it| *it = !*it);
                match rng.u32(..100) {
                    0 => (0..CELLS).map(|cell| cells(cell, 1)).for_each(|cell| {
                        let [ours, right] = [lazy.stamps_on(cell), eager.stamps_on(cell)];
                        assert_eq!(unfinished(ours), unfinished(right), "seed {seed}");
                    }),
                    1..10 => now += 1,
                    10..20 => {
                        passed = rng.u64(passed..now);
                        lazy.sweep(|point| point.value <= passed);
                    }
                    _ => {}
                }
            }
        }
    }

    #[test]
    fn one_stream_enters_nothing_and_its_log_stays_short() {
        let mut busy = Busy::new(true);
        for value in 1..1000 {
            busy.insert(cells(0, 1), Stamps::written_at(point(1, value)), false);
            busy.take_for(Some(point(1, 0).stream), cells(0, 1));
            busy.sweep(|point| point.value + 4 <= value);
            assert!(busy.entries.is_empty() && busy.log.len() <= 8);
        }
    }

    #[test]
    #[should_panic = "a range was freed twice"]
    fn a_range_that_is_freed_twice_is_found_before_any_answer() {
        let mut busy = Busy::new(true);
        (0..2)
            .for_each(|start| busy.insert(cells(start, 2), Stamps::written_at(point(1, 1)), false));
        busy.stamps_on(cells(9, 1));
    }
}
