//! What the readers refuse. Each limit lies far above real files, and bounds the time and memory
//! that a damaged or hostile file can cost.
//!
//! A plain file costs in proportion to its size. A gzipped file can swell a thousandfold, so each
//! [`Limit`] has a second, lower value for it, which keeps reading within 2 GB of memory.

/// The most bytes in a file, after gzip. Ten million events take about 200 MB.
pub const CONTENT_BYTES: u64 = 4 << 30;

/// A gzip may unzip to this many bytes, however small it is.
pub const FREE_SWELLING_BYTES: u64 = 256 << 20;

/// Beyond those bytes, a gzip may unzip to this many times its size. Traces unzip to 4 times their
/// size and profiler traces to 15, and the format allows 1,032.
pub const SWELLING: u64 = 100;

/// The most bytes in a line, a title, a table's row or a snapshot's string. A record takes under 100.
pub const LINE_BYTES: usize = 1 << 20;

/// The most bytes in one event of a profiler trace, or before or after its list of events. An event
/// takes a few hundred.
pub const JSON_EVENT_BYTES: u64 = 16 << 20;

/// The most events in a workload, or records in a journal. A step of training has a few thousand.
pub const EVENTS: usize = 100_000_000;

/// How deep a snapshot's lists and dicts may nest. PyTorch's go 7 deep.
pub const NESTING: usize = 100;

/// How many times a file may have been gzipped. A download sometimes adds a second layer.
pub const GZIP_LAYERS: usize = 4;

/// The most lines of title above the first record or the header.
pub const TITLE_LINES: usize = 100;

/// The most bytes of a label that are written. Even if all are escaped, the line stays readable.
pub const LABEL_BYTES: usize = 4096;

/// A count that is limited more tightly in a gzipped file than in a plain one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limit {
    /// The most in a file that is not gzipped.
    pub plain: u64,
    /// The most in a gzipped file.
    pub gzipped: u64,
    /// What is counted, as a refusal names it.
    pub what: &'static str,
}

impl Limit {
    /// The events of any workload, and the records of a journal.
    pub const EVENTS: Self = Self::new(EVENTS as u64, 25_000_000, "events");

    /// The ids in all `o` records together.
    pub const OPERANDS: Self = Self::new(EVENTS as u64, 16_000_000, "operands");

    /// A large model has some tens of thousands of allocations live at once.
    pub const LIVE: Self = Self::new(EVENTS as u64, 1_500_000, "allocations live at once");

    /// The separate ranges of driver memory that a journal holds at once.
    pub const RANGES: Self = Self::new(EVENTS as u64, 1_500_000, "ranges of memory at once");

    /// Lines of any kind, which includes blank lines and comments.
    pub const LINES: Self = Self::new(500_000_000, 50_000_000, "lines");

    /// The lines of a table that are not blank. Each gap in a buffer's life counts as a further row.
    pub const ROWS: Self = Self::new(50_000_000, 4_000_000, "rows");

    /// A snapshot's history entries, segments and blocks, or a profiler trace's memory events and
    /// outermost operators. PyTorch's guide suggests recording 100,000.
    pub const ENTRIES: Self = Self::new(EVENTS as u64, 6_000_000, "entries");

    /// The memory that a snapshot's values take once they are read: about 200 bytes an entry, and 4
    /// more for each frame of its stack.
    pub const SNAPSHOT_BYTES: Self = Self::new(32 << 30, 800 << 20, "bytes of values");

    /// The memory that the distinct labels take: the text of each, and 64 bytes more.
    pub const DISTINCT_LABEL_BYTES: Self =
        Self::new(16 << 30, 192 << 20, "bytes of distinct labels");

    /// The length of each allocation's label, summed. A table or a PyTorch file states a label
    /// once for many allocations, and a trace that is written from it repeats the label.
    pub const ALL_LABEL_BYTES: Self = Self::new(16 << 30, 2 << 30, "bytes of labels");

    const fn new(plain: u64, gzipped: u64, what: &'static str) -> Self {
        Self { plain, gzipped, what }
    }
}
