//! Freed ranges that unfinished work may still touch.
//!
//! Pools know nothing of streams: a freed range is a hole at once. This map remembers its stamps,
//! and whoever is handed any part of it either inherits them or has the range *held* out of the pool.
//!
//! Entries never overlap each other or a live allocation.

use alloc::collections::{BTreeMap, BTreeSet};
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

#[derive(Debug, Default)]
pub(crate) struct Busy {
    /// By page and end, so that one search finds the first entry that overlaps a range.
    entries: BTreeMap<(PageId, u64), Entry>,
    /// The keys of the entries that are held.
    held: BTreeSet<(PageId, u64)>,
    /// The stream that last had every entry checked for it, and the keys of the entries that are new since.
    checked: Option<(StreamId, Vec<(PageId, u64)>)>,
    /// How many entries the last sweep left.
    swept: usize,
    /// The stream of the last stamp that came in, and whether any entry may have another's.
    last_stream: Option<StreamId>,
    is_mixed: bool,
}

impl Busy {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether the map has doubled since the last sweep, which keeps sweeps to constant time an entry.
    pub(crate) fn wants_sweep(&self) -> bool {
        self.entries.len() >= 2 * self.swept + 256
    }

    /// Adds a range that overlaps no entry.
    pub(crate) fn insert(&mut self, range: StorageRange, stamps: Stamps, stale: bool) {
        assert!(self.within(range).next().is_none(), "a range was freed twice");
        if self.entries.is_empty() {
            (self.last_stream, self.is_mixed) = (None, false);
        }
        for Point { stream, .. } in stamps.uses() {
            self.is_mixed |= self.last_stream.replace(stream).is_some_and(|last| last != stream);
        }
        if stale || !stamps.is_empty() {
            self.put(Entry { range, stamps, held: None, stale });
        }
    }

    /// Whether every stamp is known to be of this stream.
    #[inline]
    pub(crate) fn has_only(&self, stream: StreamId) -> bool {
        !self.is_mixed && self.last_stream == Some(stream)
    }

    fn put(&mut self, entry: Entry) {
        let key = (entry.range.page, entry.range.end());
        self.entries.insert(key, entry);
        self.checked.take_if(|(_, new)| new.len() > 2 * self.entries.len());
        self.checked.iter_mut().for_each(|(_, new)| new.push(key));
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    pub(crate) fn all_mut(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.is_mixed = true;
        self.entries.values_mut()
    }

    /// The entries that overlap a range, in rising order.
    pub(crate) fn within(&self, range: StorageRange) -> impl Iterator<Item = &Entry> {
        let onward = self.entries.range((range.page, range.offset + 1)..).map(|(_, entry)| entry);
        onward.take_while(move |entry| entry.range.overlaps(&range))
    }

    /// All the stamps on a range, as a new owner must treat them.
    pub(crate) fn stamps_on(&self, range: StorageRange) -> Stamps {
        Stamps::after(self.within(range).map(|entry| &entry.stamps))
    }

    /// Forgets a range that has found a new owner, and returns the stamps that it inherits.
    pub(crate) fn take(&mut self, range: StorageRange) -> Stamps {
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
        let mut keys =
            match core::mem::replace(&mut self.checked, stream.map(|it| (it, Vec::new()))) {
                Some((last, new)) if Some(last) == stream => new,
                _ => self.entries.keys().copied().collect(),
            };
        keys.sort_unstable();
        keys.dedup();
        keys.into_iter().filter_map(|key| self.entries.get(&key)).filter(|it| it.held.is_none())
    }

    pub(crate) fn sweep(&mut self, mut keep: impl FnMut(&mut Entry) -> bool) {
        self.entries.retain(|_, entry| keep(entry));
        self.swept = self.entries.len();
    }
}
