//! The pinned host memory that holds the bytes of evicted pieces.

use std::ops::Range;

use rangemap::RangeSet;

/// Ranges are multiples of this, which keeps copies aligned.
const GRAIN: u64 = 4096;

#[derive(Debug, Default)]
pub(crate) struct HostMemory {
    free: RangeSet<u64>,
    pub(crate) free_bytes: u64,
    pub(crate) slabs_added: u64,
    /// Whether the owner has said that it can pin no more.
    pub(crate) is_capped: bool,
}

impl HostMemory {
    /// The part of a slab that is used. No copy may cross from one slab to the next, so the end of each
    /// is left out.
    fn usable(slab: &Range<u64>) -> Range<u64> {
        slab.start..slab.end - GRAIN
    }

    pub(crate) fn add_slab(&mut self, slab: &Range<u64>) {
        self.slabs_added += 1;
        self.give([Self::usable(slab)]);
    }

    /// Takes a slab out again, unless some of it is in use.
    pub(crate) fn remove_slab(&mut self, slab: &Range<u64>) -> bool {
        let is_free = self.free.get(&slab.start) == Some(&Self::usable(slab));
        is_free.then(|| self.take_range(Self::usable(slab))).is_some()
    }

    /// Ranges that add up to at least `size`.
    pub(crate) fn take(&mut self, size: u64) -> Option<Vec<Range<u64>>> {
        let size = size.next_multiple_of(GRAIN);
        if let Some(whole) = self.take_whole(size) {
            return Some(vec![whole]);
        }
        let (mut ranges, mut wanted) = (Vec::new(), (size <= self.free_bytes).then_some(size)?);
        while wanted > 0 {
            let first = self.free.first()?.clone();
            let taken = self.take_range(first.start..first.end.min(first.start + wanted));
            wanted -= taken.end - taken.start;
            ranges.push(taken);
        }
        Some(ranges)
    }

    /// One range of at least `size` bytes.
    pub(crate) fn take_whole(&mut self, size: u64) -> Option<Range<u64>> {
        let size = size.next_multiple_of(GRAIN);
        let start = self.free.iter().find(|range| range.end - range.start >= size)?.start;
        Some(self.take_range(start..start + size))
    }

    pub(crate) fn give(&mut self, ranges: impl IntoIterator<Item = Range<u64>>) {
        for range in ranges {
            self.free_bytes += range.end - range.start;
            self.free.insert(range);
        }
    }

    fn take_range(&mut self, range: Range<u64>) -> Range<u64> {
        self.free_bytes -= range.end - range.start;
        self.free.remove(range.clone());
        range
    }
}
