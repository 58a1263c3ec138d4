//! A short cut for a stable pool that one stream has to itself, as it mostly has under PyTorch.
//!
//! That stream may take whatever it has freed, so noting each freed range only costs time: as much as
//! all the rest of an allocation. Instead, one stamp stands on all of the pool's holes. It is spread
//! over them, as ordinary freed ranges, when anybody else asks for memory.

use super::stamps::{Point, Stamps, StreamId};

/// After a spreading, a stream must make this many requests in a row to have the pool to itself, and
/// this many times more after each further one. A spread stamp is later than it need be, so the pool
/// may grow for it, and that must not happen at every step.
const FIRST_RUN: u64 = 4096;
const RUN_GROWTH: u64 = 8;

#[derive(Debug, Default)]
pub(crate) struct OneStream {
    /// The stream of the last requests, and how many it has made in a row.
    stream: Option<StreamId>,
    run: u64,
    run_needed: u64,
    /// The last use of any hole that no freed range tells of. It is on `stream`.
    pub(crate) on_all_holes: Option<Point>,
}

impl OneStream {
    /// Whether the last request was this stream's too.
    #[inline]
    pub(super) fn is_requester(&self, stream: Option<StreamId>) -> bool {
        stream == self.stream
    }

    #[inline]
    pub(super) fn count_request(&mut self) {
        self.run += 1;
    }

    /// Starts to count another stream's requests. Returns the stamp that must now be spread.
    pub(super) fn start_run(&mut self, stream: Option<StreamId>) -> Option<Point> {
        (self.stream, self.run) = (stream, 0);
        let point = self.on_all_holes.take()?;
        self.run_needed = self.run_needed.saturating_mul(RUN_GROWTH).max(FIRST_RUN);
        Some(point)
    }

    /// Takes over the stamps of a freed range, if they are that stream's alone.
    #[inline]
    pub(super) fn absorbs(&mut self, stamps: &Stamps) -> bool {
        let mut points = stamps.uses();
        let (Some(point), None) = (points.next(), points.next()) else { return false };
        let is_its_own = self.stream == Some(point.stream) && self.run > self.run_needed;
        if is_its_own && self.on_all_holes.is_none_or(|last| last.value < point.value) {
            self.on_all_holes = Some(point);
        }
        is_its_own
    }
}
