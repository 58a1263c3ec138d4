//! The segments of a dry run in order of their free bytes, so that a block's home is found at once.

use alloc::vec::Vec;

use super::segment::SegmentId;

/// A segment's free bytes above its number, as one integer, which compares faster than a pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Home(u128);

impl Home {
    fn new(free: u64, segment: SegmentId) -> Self {
        Self(u128::from(free) << 64 | segment.0 as u128)
    }

    fn free(self) -> u64 {
        (self.0 >> 64) as u64
    }

    fn segment(self) -> SegmentId {
        SegmentId(self.0 as usize)
    }
}

#[derive(Debug, Default)]
pub(super) struct Homes {
    sorted: Vec<Home>,
    /// Each segment's index in `sorted`.
    places: Vec<usize>,
}

/// From the free bytes of each segment in turn.
impl FromIterator<u64> for Homes {
    fn from_iter<T: IntoIterator<Item = u64>>(free: T) -> Self {
        let homes = free.into_iter().enumerate().map(|(at, free)| Home::new(free, SegmentId(at)));
        let mut sorted: Vec<_> = homes.collect();
        sorted.sort_unstable();
        let mut places = alloc::vec![0; sorted.len()];
        sorted.iter().enumerate().for_each(|(at, home)| places[home.segment().0] = at);
        Self { sorted, places }
    }
}

impl Homes {
    /// Adds the next segment. It has no place in the order until its free bytes are [set](Self::set).
    pub(super) fn add(&mut self, segment: SegmentId) {
        self.places.push(self.sorted.len());
        self.sorted.push(Home::new(u64::MAX, segment));
    }

    /// Takes time in proportion to the segments that it passes, which for a small block is seldom any.
    pub(super) fn set(&mut self, segment: SegmentId, free: u64) {
        let (homes, places) = (&mut self.sorted[..], &mut self.places[..]);
        let (home, mut at) = (Home::new(free, segment), places[segment.0]);
        while let Some(&before) = homes.get(at.wrapping_sub(1)).filter(|&&before| before > home) {
            (homes[at], places[before.segment().0], at) = (before, at, at - 1);
        }
        while let Some(&after) = homes.get(at + 1).filter(|&&after| after < home) {
            (homes[at], places[after.segment().0], at) = (after, at, at + 1);
        }
        (homes[at], places[segment.0]) = (home, at);
    }

    /// The segments with at least so many free bytes, the tightest first.
    pub(super) fn with_at_least(&self, free: u64) -> impl DoubleEndedIterator<Item = SegmentId> {
        let first = self.sorted.partition_point(|home| home.free() < free);
        self.sorted[first..].iter().map(|home| home.segment())
    }

    /// The most free bytes of any other segment.
    pub(super) fn most_free_beside(&self, segment: SegmentId) -> u64 {
        self.sorted
            .iter()
            .rev()
            .find(|home| home.segment() != segment)
            .map_or(0, |home| home.free())
    }
}
