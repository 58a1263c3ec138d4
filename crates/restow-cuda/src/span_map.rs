//! Questions about the memory behind a storage's spans and views.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::lock;
use crate::spans::Spans;

/// Tells which pieces lie behind a [storage's](crate::CudaStorage::span_map) spans and views. It
/// names a piece by the addresses that the piece has in its own span.
#[derive(Clone, Debug)]
pub struct SpanMap(pub(crate) Arc<Mutex<Spans>>);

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
        lock(&self.0).all_pieces().map(|(_, addresses)| addresses).collect()
    }

    /// The pieces behind a range of one span or view, in order. Any other range has none.
    pub fn behind(&self, range: Range<u64>) -> Vec<ShownPiece> {
        let shown = |(shown_at, (_, piece))| ShownPiece { piece, shown_at };
        lock(&self.0).pieces_behind(range).map(shown).collect()
    }

    /// A count that rises whenever a piece is added or removed.
    pub fn changes(&self) -> u64 {
        lock(&self.0).changes
    }

    /// The bytes of memory that the pieces and a pager's frames have now.
    pub fn bytes(&self) -> u64 {
        lock(&self.0).bytes.now()
    }

    /// The most that [`bytes`](Self::bytes) has been since the last call.
    pub fn take_peak_bytes(&self) -> u64 {
        lock(&self.0).bytes.take_peak()
    }
}
