//! What the readers refuse. Each limit lies far above real files, and bounds the time and memory
//! that a damaged or hostile one can cost.

/// The most bytes in a file, after gzip. Ten million events take about 200 MB.
pub const CONTENT_BYTES: u64 = 4 << 30;

/// The most bytes in a line, a table's row or a snapshot's string. A record takes under 100.
pub const LINE_BYTES: usize = 1 << 20;

/// The most events in a workload, records in a journal, or lists and dicts in a snapshot. A step of
/// training has a few thousand.
pub const EVENTS: usize = 100_000_000;

/// How deep a snapshot's lists and dicts may nest. PyTorch's go 7 deep.
pub const NESTING: usize = 100;

/// How many times a file may have been gzipped. A download sometimes adds a second layer.
pub const GZIP_LAYERS: usize = 4;

/// The most lines of title above the first record or the header.
pub const TITLE_LINES: usize = 100;

/// The most bytes of a label that are written. Even if all are escaped, the line stays readable.
pub const LABEL_BYTES: usize = 4096;
