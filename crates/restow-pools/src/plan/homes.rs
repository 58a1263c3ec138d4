//! The segments of a dry run in order of their free bytes, so that a block's home is found at once.

use alloc::vec::Vec;

use super::segment::SegmentId;

#[derive(Debug, Default)]
pub(super) struct Homes(Vec<(u64, SegmentId)>);

/// From the free bytes of each segment in turn.
impl FromIterator<u64> for Homes {
    fn from_iter<T: IntoIterator<Item = u64>>(free: T) -> Self {
        let mut homes: Vec<_> = free.into_iter().zip((0..).map(SegmentId)).collect();
        homes.sort_unstable();
        Self(homes)
    }
}

impl Homes {
    /// Adds a segment with no free bytes.
    pub(super) fn add(&mut self, segment: SegmentId) {
        self.0.insert(self.0.partition_point(|&it| it < (0, segment)), (0, segment));
    }

    /// Takes time in proportion to the segments that it passes, which for a small block is seldom any.
    pub(super) fn change(&mut self, segment: SegmentId, before: u64, after: u64) {
        if before == after {
            return;
        }
        let (homes, entry) = (&mut self.0, (after, segment));
        let mut at = homes.partition_point(|&it| it < (before, segment));
        while at > 0 && homes[at - 1] > entry {
            (homes[at], at) = (homes[at - 1], at - 1);
        }
        while homes.get(at + 1).is_some_and(|&next| next < entry) {
            (homes[at], at) = (homes[at + 1], at + 1);
        }
        homes[at] = entry;
    }

    /// The segments with at least so many free bytes, the tightest first.
    pub(super) fn with_at_least(&self, free: u64) -> impl DoubleEndedIterator<Item = SegmentId> {
        self.0[self.0.partition_point(|it| it.0 < free)..].iter().map(|it| it.1)
    }

    /// The most free bytes of any other segment.
    pub(super) fn most_free_beside(&self, segment: SegmentId) -> u64 {
        self.0.iter().rev().find(|it| it.1 != segment).map_or(0, |it| it.0)
    }
}
