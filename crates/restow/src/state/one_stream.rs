//! A short cut for a stable pool that one stream has to itself, as it mostly has under PyTorch.
//!
//! That stream may take whatever it has freed, so noting each freed range only costs time: as much as
//! all the rest of an allocation. Instead, one stamp stands on all of the pool's holes. It is spread
//! over them, as ordinary freed ranges, when anybody else asks for memory.

use restow_storage::Storage;

use super::stamps::{Point, Stamps, StreamId};
use super::{Core, State, Status};
use crate::PoolKind;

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

impl<S: Storage> State<S> {
    /// Comes before each request to a stable pool.
    #[inline]
    pub(crate) fn note_requester(&mut self, stream: Option<StreamId>) {
        if stream != self.core.one_stream.stream {
            self.change_requester(stream);
        }
        self.core.one_stream.run += 1;
    }

    #[cold]
    fn change_requester(&mut self, stream: Option<StreamId>) {
        let Core { one_stream: one, busy, streams, .. } = &mut self.core;
        (one.stream, one.run) = (stream, 0);
        let Some(point) = one.on_all_holes.take() else { return };
        one.run_needed = one.run_needed.saturating_mul(RUN_GROWTH).max(FIRST_RUN);
        if streams.status(point) != Status::Passed {
            for hole in self.pools.of(PoolKind::Device).holes() {
                let mut stamps = busy.take(hole);
                stamps.add(point, true);
                busy.insert(hole, stamps, false);
            }
        }
    }

    /// The bytes that the one stamp holds, if it is this stream's or no stream is named.
    pub(crate) fn pending_in_holes(&self, stream: Option<StreamId>) -> Option<u64> {
        let point = self.core.one_stream.on_all_holes?;
        let holds = stream.is_none_or(|it| it == point.stream)
            && self.core.streams.status(point) != Status::Passed;
        let usage = self.pools.get(PoolKind::Device).filter(|_| holds)?.usage();
        Some(usage.reserved_bytes - usage.used_bytes)
    }
}
