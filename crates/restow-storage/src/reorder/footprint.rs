//! The bytes that one submission reads and writes.
//!
//! Invariant: each list is sorted, and its ranges are disjoint and not empty.

use alloc::vec::Vec;

use crate::StorageRange;

#[derive(Debug)]
pub(super) struct Footprint {
    pub(super) reads: Vec<StorageRange>,
    pub(super) writes: Vec<StorageRange>,
}

impl Footprint {
    pub(super) fn new(reads: Vec<StorageRange>, writes: Vec<StorageRange>) -> Self {
        Self { reads: merged(reads), writes: merged(writes) }
    }

    /// Some bytes on which this conflicts with a read or a write of `range`.
    pub(super) fn conflict(&self, range: StorageRange, writes: bool) -> Option<StorageRange> {
        common(&self.writes, range).or_else(|| common(&self.reads, range).filter(|_| writes))
    }

    pub(super) fn accesses(&self) -> impl Iterator<Item = (StorageRange, bool)> {
        let reads = self.reads.iter().map(|&range| (range, false));
        reads.chain(self.writes.iter().map(|&range| (range, true)))
    }
}

fn merged(mut ranges: Vec<StorageRange>) -> Vec<StorageRange> {
    ranges.retain(|range| range.size > 0);
    ranges.sort_unstable_by_key(|range| (range.page, range.offset));
    ranges.dedup_by(|next, kept| {
        let joins = next.page == kept.page && next.offset <= kept.end();
        if joins {
            kept.size = kept.end().max(next.end()) - kept.offset;
        }
        joins
    });
    ranges
}

fn common(ranges: &[StorageRange], range: StorageRange) -> Option<StorageRange> {
    let first =
        ranges.partition_point(|held| (held.page, held.end()) <= (range.page, range.offset));
    let held = ranges.get(first).filter(|held| held.overlaps(&range))?;
    let offset = held.offset.max(range.offset);
    Some(StorageRange::new(range.page, offset, held.end().min(range.end()) - offset))
}
