//! Writes what a running manager does, as a journal.
//!
//! A write that fails never disturbs the manager: the first error is kept, and nothing more is
//! written, so the file has no gap.

use std::fmt;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use restow::storage::Storage;
use restow::{HandleId, Layout, Manager};

use crate::journal::ending::Ending;
use crate::line::{Escaped, NOTE, PACKING_VERSION, Record, STABLE_NOTE, VERSION};

/// Records all that `manager` holds and does from now on in a new file, which `restow replay`,
/// `fit` and `map` read. See [`Recorder`].
///
/// # Errors
/// If the file cannot be created.
pub fn record<S: Storage>(manager: &Manager<S>, path: impl AsRef<Path>) -> io::Result<Recorder> {
    Ok(Recorder::start(manager, File::create(path)?))
}

/// A recording in progress. It goes on if this is dropped, until the manager is dropped or given
/// another event hook. Keep it to learn whether all was written.
///
/// Each event costs a buffered write under the manager's lock. The buffer is flushed at each step
/// and cleanup, and at the end.
pub struct Recorder(Arc<Mutex<Sink>>);

impl Recorder {
    /// Starts to record into `out`, in place of the manager's event hook.
    pub fn start<S: Storage>(manager: &Manager<S>, out: impl Write + Send + 'static) -> Self {
        let recording = Self::new(Box::new(out));
        if manager.report().layout == Layout::Stable {
            // The records need not show that nothing can move, and the map's advice depends on it.
            recording.write_note(STABLE_NOTE);
        }
        let (hook, mut operands) = (recording.share(), Vec::new());
        manager.set_event_hook(move |event| {
            if let Some(record) = Record::of(event, HandleId::get, &mut operands) {
                hook.write(record);
            }
        });
        recording
    }

    pub(crate) fn new(out: Box<dyn Write + Send>) -> Self {
        let mut out = BufWriter::new(out);
        let open = writeln!(out, "# restow journal {VERSION}")
            .map(|()| Some(Open { out, has_packed: false }));
        Self(Arc::new(Mutex::new(open)))
    }

    pub(crate) fn share(&self) -> Self {
        Self(self.0.clone())
    }

    fn sink(&self) -> MutexGuard<'_, Sink> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Only a note that comes before the first record is read back.
    pub(crate) fn write_note(&self, note: &str) {
        self.attempt(|open| writeln!(open.out, "# {NOTE}{}", Escaped(note)));
    }

    pub(crate) fn write_ending(&self, ending: &Ending) {
        self.attempt(|open| write!(open.out, "{ending}"));
    }

    pub(crate) fn write(&self, record: Record<'_>) {
        let flush = matches!(record, Record::Step | Record::Cleanup);
        self.attempt(|Open { out, has_packed }| {
            if matches!(record, Record::Keep(..)) && !std::mem::replace(has_packed, true) {
                writeln!(out, "# restow journal {PACKING_VERSION}")?;
            }
            writeln!(out, "{record}")?;
            if flush { out.flush() } else { Ok(()) }
        });
    }

    fn attempt(&self, write: impl FnOnce(&mut Open) -> io::Result<()>) {
        let mut sink = self.sink();
        if let Ok(Some(open)) = &mut *sink
            && let Err(error) = write(open)
        {
            // Taking the buffer apart keeps its drop from writing once more.
            if let Ok(Some(Open { out, .. })) = std::mem::replace(&mut *sink, Err(error)) {
                drop(out.into_parts());
            }
        }
    }

    /// Records an operation that the manager knows nothing of, and that reads these live allocations.
    pub fn note_operation(&self, operands: impl IntoIterator<Item = HandleId>) {
        let reads: Vec<_> = operands.into_iter().map(HandleId::get).collect();
        self.write(Record::Operation { reads: &reads, writes: &[] });
    }

    /// Whether a write has failed. [`finish`](Self::finish) gives the error.
    pub fn has_failed(&self) -> bool {
        self.sink().is_err()
    }

    /// Stops recording, and flushes. The manager learns of a dropped handle at its next call, so
    /// call [`Manager::poll`] first to record the last frees.
    ///
    /// # Errors
    /// The first write that failed.
    pub fn finish(self) -> io::Result<()> {
        self.attempt(|open| open.out.flush());
        std::mem::replace(&mut *self.sink(), Ok(None)).map(drop)
    }
}

struct Open {
    out: BufWriter<Box<dyn Write + Send>>,
    /// Whether the journal has had a packed copy, and so turned to their version.
    has_packed: bool,
}

/// Open, finished or failed.
type Sink = io::Result<Option<Open>>;

impl fmt::Debug for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recorder").field("failed", &self.has_failed()).finish()
    }
}
