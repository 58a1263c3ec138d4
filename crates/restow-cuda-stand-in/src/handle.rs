//! The driver's names for what it has made.

/// A stream, event, piece, module, function or graph.
pub(crate) type Handle = usize;
