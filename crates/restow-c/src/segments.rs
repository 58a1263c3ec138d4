//! A device's memory as *segments*: ranges of addresses that show each held byte exactly once.
//!
//! A stitched allocation lies at an address of its own, outside the spans. Its bytes count as a segment
//! at that address, and are left out where they lie in the span.

use std::ffi::c_void;
use std::ops::Range;

use hashbrown::HashSet;
use rangemap::RangeSet;
use restow_cuda::{ShownPiece, SpanMap};

/// A live allocation.
pub(crate) struct Placed {
    pub(crate) addresses: Range<u64>,
    pub(crate) requested: u64,
    pub(crate) stream: *mut c_void,
    /// Whether it is lent to a pool, whose owner lists that memory itself.
    pub(crate) is_lent: bool,
}

#[derive(Default)]
pub(crate) struct Segments {
    pub(crate) all: RangeSet<u64>,
    /// The part of them that lies in spans.
    in_spans: RangeSet<u64>,
    /// The [count of changes](SpanMap::changes) that they were made at.
    piece_changes: u64,
}

impl Segments {
    pub(crate) fn of(maps: &[SpanMap], allocations: impl Iterator<Item = Placed>) -> Self {
        let in_spans: RangeSet<u64> = maps.iter().flat_map(SpanMap::pieces).collect();
        let mut all = in_spans.clone();
        for Placed { addresses, is_lent, .. } in
            allocations.filter(|it| it.is_lent || !in_spans.contains(&it.addresses.start))
        {
            for ShownPiece { piece, shown_at } in
                maps.iter().flat_map(|map| map.behind(addresses.clone()))
            {
                let start = piece.start + addresses.start.saturating_sub(shown_at);
                all.remove(start..piece.end.min(piece.start + (addresses.end - shown_at)));
            }
            all.extend((!is_lent).then_some(addresses));
        }
        Self { all, in_spans, piece_changes: piece_changes(maps) }
    }

    /// Whether some piece has no part of any allocation in it.
    pub(crate) fn has_idle_piece(map: &SpanMap, allocations: impl Iterator<Item = Placed>) -> bool {
        let used = allocations.flat_map(|it| map.behind(it.addresses)).map(|it| it.piece.start);
        used.collect::<HashSet<_>>().len() < map.pieces().len()
    }

    /// The ranges that these segments have and `other` lacks.
    pub(crate) fn without<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = Range<u64>> {
        self.all.iter().flat_map(|range| other.all.gaps(range))
    }
}

fn piece_changes(maps: &[SpanMap]) -> u64 {
    maps.iter().map(SpanMap::changes).sum()
}

/// The segments that the program was last told of, if it follows their changes.
#[derive(Default)]
pub(crate) struct ListedSegments {
    segments: Option<Segments>,
    /// Whether an allocation outside the spans has come or gone since.
    is_stale: bool,
}

impl ListedSegments {
    /// Notes that an allocation was made or freed.
    #[inline]
    pub(crate) fn note_allocation_at(&mut self, address: u64) {
        if let Some(segments) = &self.segments {
            self.is_stale |= !segments.in_spans.contains(&address);
        }
    }

    /// Notes that memory was lent to a pool, or given back.
    pub(crate) fn note_loans(&mut self) {
        self.is_stale = true;
    }

    pub(crate) fn are_current(&self, maps: &[SpanMap]) -> bool {
        !self.is_stale
            && self.segments.as_ref().is_some_and(|it| it.piece_changes == piece_changes(maps))
    }

    /// Returns the ranges that were lost since the last call, and those that were gained.
    pub(crate) fn replace(&mut self, new: Segments) -> [Vec<Range<u64>>; 2] {
        let old = std::mem::take(self).segments.unwrap_or_default();
        let changes = [old.without(&new).collect(), new.without(&old).collect()];
        self.segments = Some(new);
        changes
    }
}
