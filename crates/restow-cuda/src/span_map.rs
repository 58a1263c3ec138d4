//! Questions about the memory behind a storage's spans and views.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use crate::spans::SharedSpans;

/// Tells which pieces lie behind a [storage's](crate::CudaStorage::span_map) spans and views. It
/// names a piece by the addresses that the piece has in its own span.
#[derive(Clone, Debug)]
pub struct SpanMap(pub(crate) SharedSpans);

/// A piece, as a span or a view shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShownPiece {
    /// The addresses of the piece in its own span.
    pub piece: Range<u64>,
    /// The address at which the piece starts in the span or view that was asked about.
    pub shown_at: u64,
}

impl SpanMap {
    /// Every piece, in rising order.
    pub fn pieces(&self) -> Vec<Range<u64>> {
        self.0.read().all_pieces().map(|(_, addresses)| addresses).collect()
    }

    /// The pieces behind a range of one span or view, in order. Any other range has none.
    pub fn behind(&self, range: Range<u64>) -> Vec<ShownPiece> {
        let shown = |(shown_at, (_, piece))| ShownPiece { piece, shown_at };
        self.0.read().pieces_behind(range).map(shown).collect()
    }

    /// A count that rises whenever a piece is added or removed.
    pub fn changes(&self) -> u64 {
        self.0.read().changes
    }

    /// The bytes of memory that the pieces and a pager's frames have now.
    pub fn bytes(&self) -> u64 {
        self.0.read().bytes.now()
    }

    /// Refuses any memory that would take [`bytes`](Self::bytes) past a limit, as a full device would.
    /// Unlike a manager's budget, this leaves out the pieces that are vacant.
    pub fn set_limit(&self, bytes: u64) {
        self.0.read().bytes.limit.store(bytes, Relaxed);
    }

    /// The most that [`bytes`](Self::bytes) has been since the last call.
    pub fn take_peak_bytes(&self) -> u64 {
        self.0.read().bytes.take_peak()
    }
}
