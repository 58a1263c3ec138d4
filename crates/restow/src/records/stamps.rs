//! Stamps: for each stream that touched a range, the values after which it no longer does.

use alloc::boxed::Box;
use core::num::NonZeroU16;

/// A row of the manager's table of streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StreamId(pub(super) NonZeroU16);

/// A value on one stream's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Point {
    pub(crate) stream: StreamId,
    pub(crate) value: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Stamp {
    stream: StreamId,
    /// The last use of any kind, and the last write, which is 0 if there was none.
    used: u64,
    written: u64,
}

/// At most one stamp for each stream. A write never erases another stream's stamp: the batch that
/// would have waited for it may yet be given up.
#[derive(Clone, Debug)]
pub(crate) enum Stamps {
    One(Stamp),
    Many(Box<[Stamp]>),
}

impl Default for Stamps {
    #[inline]
    fn default() -> Self {
        Self::Many(Box::default())
    }
}

impl Stamps {
    pub(crate) fn written_at(point: Point) -> Self {
        Self::One(Stamp { stream: point.stream, used: point.value, written: point.value })
    }

    /// The stamps that come after every use in `all`.
    pub(crate) fn after<'a>(all: impl IntoIterator<Item = &'a Self>) -> Self {
        Self::written_at_each(all.into_iter().flat_map(Self::uses))
    }

    pub(crate) fn written_at_each(points: impl Iterator<Item = Point>) -> Self {
        let mut stamps = Self::default();
        points.for_each(|point| _ = stamps.add(point, true));
        stamps
    }

    #[inline]
    fn all(&self) -> &[Stamp] {
        match self {
            Self::One(stamp) => core::slice::from_ref(stamp),
            Self::Many(stamps) => stamps,
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.all().is_empty()
    }

    /// The points that a use must come after: all of them for a write, the writes for a read.
    #[inline]
    pub(crate) fn before(&self, write: bool) -> impl Iterator<Item = Point> {
        let value = move |stamp: &Stamp| if write { stamp.used } else { stamp.written };
        self.all().iter().map(move |stamp| Point { stream: stamp.stream, value: value(stamp) })
    }

    /// The points after which nothing touches the range.
    #[inline]
    pub(crate) fn uses(&self) -> impl Iterator<Item = Point> {
        self.before(true)
    }

    /// Whether the last write on the point's stream is at that point.
    pub(crate) fn is_written_at(&self, point: Point) -> bool {
        self.before(false).any(|write| write == point)
    }

    /// Notes a use. Returns whether it is the first at this point.
    #[inline]
    pub(crate) fn add(&mut self, point: Point, write: bool) -> bool {
        let Point { stream, value } = point;
        self.merge(Stamp { stream, used: value, written: if write { value } else { 0 } })
    }

    /// Takes on a freed range's stamps. Whatever they were, the new owner must come after them.
    pub(crate) fn inherit(&mut self, other: &Self) {
        other.uses().for_each(|point| _ = self.add(point, true));
    }

    /// Comes after the writes among `other`, as work that reads their range must.
    pub(crate) fn inherit_writes(&mut self, other: &Self) {
        other.before(false).for_each(|write| _ = self.add(write, true));
    }

    /// Notes that the work which ends at `ends` reads the range.
    pub(crate) fn add_reads(&mut self, ends: &Self) {
        ends.uses().for_each(|end| _ = self.add(end, false));
    }

    #[inline]
    pub(crate) fn retain(&mut self, mut keep: impl FnMut(Point) -> bool) {
        if !self.uses().all(&mut keep) {
            let old = core::mem::take(self);
            let kept = old.all().iter().zip(old.uses()).filter(|&(_, point)| keep(point));
            kept.for_each(|(stamp, _)| _ = self.merge(*stamp));
        }
    }

    #[inline]
    fn merge(&mut self, new: Stamp) -> bool {
        let stamps = match self {
            Self::One(stamp) => core::slice::from_mut(stamp),
            Self::Many(stamps) => stamps,
        };
        if let Some(stamp) = stamps.iter_mut().find(|stamp| stamp.stream == new.stream) {
            let first = new.used > stamp.used;
            (stamp.used, stamp.written) =
                (stamp.used.max(new.used), stamp.written.max(new.written));
            return first;
        }
        *self = match &*stamps {
            [] => Self::One(new),
            others => Self::Many(others.iter().copied().chain([new]).collect()),
        };
        true
    }
}
