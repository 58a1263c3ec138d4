//! Runs a trace through a manager's public API, as a runtime would.
//!
//! The figures are the manager's own. The journal is its own stream of events too, with the trace's
//! ids in place of the handles'.

mod checks;
mod journalling;
mod paged;
mod paged_journal;
mod pager;

use std::collections::HashMap;
use std::fmt;
use std::io::{self, Write};

use restow::storage::packing::Contents;
use restow::storage::{CopyQueue, Storage, StorageError};
use restow::{Access, Binding, Bytes, Handle, Manager, Report, Request};

use crate::journal::ending::Ending;
use crate::{
    Allocation, Event, Figures, Operation, Position, Recorder, Trace, Verifier, VerifyError,
};
use checks::Checks;
use journalling::Journalling;
use paged::Paged;
use paged_journal::PagedJournal;
pub use pager::{PagedBytes, ReplayPager};

/// Why a replay stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReplayError {
    /// The manager refused an event, or the device failed.
    #[error("{}{event}: {error}", position.map(|position| format!("{position}: ")).unwrap_or_default())]
    #[non_exhaustive]
    Manager {
        /// Where the event stood in the file.
        position: Option<Position>,
        /// The event, in words.
        event: String,
        /// What the manager said.
        error: restow::Error,
    },
    /// More had to be paged out for an event, and the host had no room for it.
    #[error("{}{event}: out of device memory, and the host has no room for more than {}", position.map(|position| format!("{position}: ")).unwrap_or_default(), Bytes(*host_bytes))]
    #[non_exhaustive]
    HostFull {
        /// Where the event stood in the file.
        position: Option<Position>,
        /// The event, in words.
        event: String,
        /// The host memory that was held or needed.
        host_bytes: u64,
    },
    /// An allocation did not hold what was written to it.
    #[error("the byte at offset {offset} of allocation {id} ({size} bytes) is wrong")]
    #[non_exhaustive]
    WrongByte {
        /// Its id in the trace.
        id: u64,
        /// Its size.
        size: u64,
        /// The first byte that differs.
        offset: u64,
    },
    /// The journal could not be written.
    #[error("cannot write the journal: {0}")]
    Journal(io::Error),
}

/// What a replay found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// What the workload cost.
    pub figures: Figures,
    /// How many bytes were checked and found right.
    pub verified_bytes: u64,
    /// The most host memory that was held for parking and spilling.
    pub peak_host_bytes: u64,
    /// What crossed the link, both ways together. It is less than what was spilled and fetched if some was packed.
    pub crossed_bytes: u64,
    /// The most device memory that packed copies took.
    pub peak_packed_bytes: u64,
    /// How often the stable layout mapped a piece at an address.
    pub driver_mappings: u64,
    /// The pager's own figures, if there was one.
    pub paged: Option<PagedBytes>,
}

/// A replay to be run. Each allocation may move others, each `o` is a
/// [`Manager::make_resident`], and each `c` is a [`Manager::cleanup`].
pub struct Replay<'a, S: Storage> {
    trace: &'a Trace,
    journal: Option<Box<dyn Write + Send>>,
    notes: Vec<String>,
    verifier: Option<&'a mut dyn Verifier<S>>,
    contents: Contents,
    pager: Option<Box<dyn ReplayPager>>,
    progress: Option<&'a mut dyn FnMut(usize)>,
}

impl<'a, S: Storage> Replay<'a, S> {
    /// A replay with no journal and no checking of bytes.
    pub fn new(trace: &'a Trace) -> Self {
        Self {
            trace,
            journal: None,
            notes: Vec::new(),
            verifier: None,
            contents: Contents::Random,
            pager: None,
            progress: None,
        }
    }

    /// Writes a journal to `out`, which it buffers. This replaces the manager's event hook. After a
    /// failure the journal holds all that came before, and the cause in a comment.
    #[must_use]
    pub fn journal(mut self, out: impl Write + Send + 'static) -> Self {
        self.journal = Some(Box::new(out));
        self
    }

    /// Adds a sentence to the head of the journal, such as how the replay was set up. The journal's
    /// map shows it, and then the [trace's own notes](Trace::notes).
    #[must_use]
    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.notes.push(note.into());
        self
    }

    /// Has `verifier` fill each allocation, and check it when it is freed or the trace ends. An
    /// operation checks the operands that have moved, and gives those that it writes new patterns.
    #[must_use]
    pub fn verifier(mut self, verifier: &'a mut dyn Verifier<S>) -> Self {
        self.verifier = Some(verifier);
        self
    }

    /// Has the verifier fill allocations with such contents, in place of random bytes, which do not pack.
    #[must_use]
    pub fn contents(mut self, contents: Contents) -> Self {
        self.contents = contents;
        self
    }

    /// Pages behind the manager, which must have the stable layout and no budget. Each `o` is then a launch.
    /// The verifier checks all of its operands, and has an allocation fetched to check it before its free.
    #[must_use]
    pub fn pager(self, pager: Box<dyn ReplayPager>) -> Self {
        Self { pager: Some(pager), ..self }
    }

    /// Calls `progress` after each event, with the count of those done.
    #[must_use]
    pub fn progress(mut self, progress: &'a mut dyn FnMut(usize)) -> Self {
        self.progress = Some(progress);
        self
    }

    /// Runs the trace on a manager that has not been used, and then drops what is still live.
    /// Blocks as the manager and the verifier do.
    ///
    /// # Errors
    /// At the first event that fails, the first wrong byte, or the first failed write.
    pub fn run(
        self,
        manager: &Manager<S>,
        queue: &mut dyn CopyQueue<S>,
    ) -> Result<Outcome, ReplayError> {
        let recording = self.journal.map(Recorder::new);
        if let Some(recording) = &recording {
            self.notes.iter().chain(self.trace.notes()).for_each(|note| recording.write_note(note));
        }
        let shared = || recording.as_ref().map(Recorder::share);
        let paged = self.pager.map(|pager| {
            let journal = shared().map(|recording| PagedJournal::start(manager, recording));
            Paged::new(pager, journal, self.trace.allocations())
        });
        let journal =
            shared().filter(|_| paged.is_none()).map(|it| Journalling::start(manager, it));
        let mut held = Vec::new();
        held.resize_with(self.trace.allocations(), || None);
        let (trace, spills) = (self.trace, manager.report().host_cap.is_some());
        let checks = self.verifier.map(|verifier| Checks::new(verifier, trace, self.contents));
        let mut run = Run {
            trace,
            manager,
            queue,
            spills,
            checks,
            journal,
            paged,
            held,
            bindings: HashMap::new(),
        };
        let outcome = run.all(recording.as_ref(), self.progress);
        let written = recording.map_or(Ok(()), |recording| {
            recording.write_ending(&Ending {
                peak_host_bytes: Some(run.outcome().peak_host_bytes).filter(|&bytes| bytes > 0),
                failure: outcome.as_ref().err().map(ReplayError::to_string),
            });
            recording.finish()
        });
        written.map_err(ReplayError::Journal).and(outcome)
    }
}

impl<S: Storage> fmt::Debug for Replay<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replay").field("events", &self.trace.events().len()).finish_non_exhaustive()
    }
}

struct Run<'a, 'v, S: Storage> {
    trace: &'a Trace,
    manager: &'a Manager<S>,
    queue: &'a mut dyn CopyQueue<S>,
    spills: bool,
    checks: Option<Checks<'v, S>>,
    /// A paged replay has a journal of its own kind instead.
    journal: Option<Journalling>,
    paged: Option<Paged>,
    /// By the allocation's index.
    held: Vec<Option<Handle>>,
    bindings: HashMap<usize, Vec<Binding>>,
}

/// A trace only frees, binds and uses what is live.
const LIVE: &str = "a trace is consistent";

impl<S: Storage> Run<'_, '_, S> {
    fn all(
        &mut self,
        recording: Option<&Recorder>,
        mut progress: Option<&mut dyn FnMut(usize)>,
    ) -> Result<Outcome, ReplayError> {
        let trace = self.trace;
        for (number, event) in trace.events().enumerate() {
            self.one(event).map_err(|error| self.explain(Some((number, event)), error))?;
            if recording.is_some_and(Recorder::has_failed) {
                break;
            }
            if let Some(progress) = &mut progress {
                progress(number + 1);
            }
        }
        self.end().map_err(|error| self.explain(None, error))
    }

    fn one(&mut self, event: Event<'_>) -> Result<(), VerifyError> {
        match event {
            Event::Operation(operation) if self.paged.is_some() => self.launch(operation)?,
            Event::Allocate(allocation) => self.allocate(allocation)?,
            Event::Free(allocation) => {
                self.check(allocation)?;
                self.held[allocation.index] = None;
                self.paged.iter_mut().for_each(|paged| paged.remove(allocation));
            }
            Event::Bind(allocation) => {
                self.paged.iter_mut().try_for_each(|paged| paged.bind(allocation))?;
                let binding = self.bind(allocation)?;
                self.bindings.entry(allocation.index).or_default().push(binding);
            }
            Event::Unbind(allocation) => {
                self.paged.iter_mut().for_each(|paged| paged.unbind(allocation));
                drop(self.bindings.get_mut(&allocation.index).expect(LIVE).pop())
            }
            Event::Operation(operation) => self.operate(operation)?,
            Event::Step => {
                self.manager.mark_step();
                self.paged.iter_mut().for_each(|paged| paged.write(event));
            }
            Event::Cleanup => {
                self.manager.cleanup(self.queue)?;
                self.paged.iter_mut().try_for_each(Paged::clean_up)?;
            }
        }
        Ok(())
    }

    fn allocate(&mut self, allocation: Allocation<'_>) -> Result<(), VerifyError> {
        self.journal.iter().for_each(|journal| journal.name_next(allocation.id));
        let request =
            allocation.label.into_iter().fold(Request::new(allocation.size), Request::label);
        let handle = match &mut self.paged {
            Some(paged) => paged.allocate(self.manager, allocation)?,
            None => self.manager.reserve_moving(request, self.queue)?,
        };
        if self.spills && allocation.size > 0 {
            // A trace does not say what fills an allocation, so it counts as written from the start.
            self.manager.resolve_for(&handle, Access::Overwrite)?;
        }
        let handle = self.held[allocation.index].insert(handle);
        if let Some(checks) = &mut self.checks {
            checks.fill(self.manager, self.queue, handle, allocation)?;
        }
        Ok(self.paged.iter_mut().try_for_each(|paged| paged.finish([allocation]))?)
    }

    fn check(&mut self, allocation: Allocation<'_>) -> Result<(), VerifyError> {
        match (&mut self.checks, &self.held[allocation.index]) {
            (Some(checks), Some(handle)) => {
                self.paged.iter_mut().try_for_each(|paged| paged.bring([allocation], false))?;
                checks.check(self.manager, self.queue, handle, allocation)?;
                Ok(self.paged.iter_mut().try_for_each(|paged| paged.finish([]))?)
            }
            _ => Ok(()),
        }
    }

    fn bind(&mut self, allocation: Allocation<'_>) -> restow::Result<Binding> {
        let handle = self.held[allocation.index].as_ref().expect(LIVE);
        match self.manager.bind(handle) {
            Err(restow::Error::Parked) => {
                self.journal.iter().for_each(Journalling::skip_next_operation);
                let _resident =
                    self.manager.make_resident(&[(handle, Access::Read)], self.queue)?;
                self.manager.bind(handle)
            }
            bound => bound,
        }
    }

    fn operate(&mut self, operation: Operation<'_>) -> Result<(), VerifyError> {
        let handle = |allocation: Allocation<'_>| self.held[allocation.index].as_ref().expect(LIVE);
        let reads = operation.reads().map(|it| (handle(it), Access::Read));
        let writes = operation.writes().map(|it| (handle(it), Access::Write));
        let _resident =
            self.manager.make_resident(&Vec::from_iter(reads.chain(writes)), self.queue)?;
        let Some(checks) = &mut self.checks else { return Ok(()) };
        for read in operation.reads() {
            checks.check_if_moved(self.manager, self.queue, handle(read), read)?;
        }
        for written in operation.writes() {
            checks.rewrite(self.manager, self.queue, handle(written), written)?;
        }
        Ok(())
    }

    /// An operation under a pager. The manager does not know which operands have been away, so all are checked.
    fn launch(&mut self, operation: Operation<'_>) -> Result<(), VerifyError> {
        let paged = self.paged.as_mut().expect("only a paged replay launches");
        paged.bring(operation.reads().chain(operation.writes()), true)?;
        paged.write(Event::Operation(operation));
        if let Some(checks) = &mut self.checks {
            let handle = |it: Allocation<'_>| self.held[it.index].as_ref().expect(LIVE);
            for read in operation.reads() {
                checks.check(self.manager, self.queue, handle(read), read)?;
            }
            for written in operation.writes() {
                checks.rewrite(self.manager, self.queue, handle(written), written)?;
            }
        }
        Ok(paged.finish(operation.writes())?)
    }

    fn end(&mut self) -> Result<Outcome, VerifyError> {
        // The last checks may page, which is none of the workload's traffic.
        let (trace, outcome) = (self.trace, self.outcome());
        self.paged.iter_mut().for_each(|paged| paged.journal = None);
        (0..self.held.len()).try_for_each(|index| self.check(trace.allocation(index)))?;
        let verified_bytes = self.checks.as_mut().map_or(Ok(0), Checks::finish)?;
        self.manager.poll()?;
        let outcome = if self.paged.is_some() { outcome } else { self.outcome() };
        Ok(Outcome { verified_bytes, ..outcome })
    }

    /// The figures so far, apart from the verifier's.
    fn outcome(&self) -> Outcome {
        let report = self.manager.report();
        let paged = self.paged.as_ref().map(|paged| paged.pager.bytes());
        let figures = Figures {
            allocations: report.allocations,
            allocated_bytes: report.allocated_bytes,
            peak_live_bytes: report.peak_live_bytes,
            peak_reserved_bytes: report.peak_reserved_bytes,
            final_live_bytes: report.live_bytes,
            final_reserved_bytes: report.reserved_bytes,
            moved_bytes: report.moved_bytes,
            driver_allocations: report.driver_allocations,
            driver_bytes: report.driver_bytes,
            spilled_bytes: report.spilled_bytes,
            fetched_bytes: report.fetched_bytes,
        };
        let figures = self.paged.as_ref().map_or(figures, |paged| paged.figures(figures));
        let peak_host_bytes = paged.map_or(report.peak_host_bytes, |it| it.peak_host);
        let crossed_bytes = paged.map_or(report.crossed_bytes, |it| it.crossed);
        let peak_packed_bytes = paged.map_or(report.peak_packed_bytes, |it| it.peak_packed);
        let Report { driver_mappings, .. } = report;
        Outcome {
            figures,
            verified_bytes: 0,
            peak_host_bytes,
            crossed_bytes,
            peak_packed_bytes,
            driver_mappings,
            paged,
        }
    }

    fn explain(&self, at: Option<(usize, Event<'_>)>, error: VerifyError) -> ReplayError {
        match (explain(self.trace, at, error), &self.paged) {
            (
                ReplayError::Manager {
                    position,
                    event,
                    error: restow::Error::Storage(StorageError::OutOfMemory),
                },
                Some(paged),
            ) => {
                ReplayError::HostFull { position, event, host_bytes: paged.pager.bytes().peak_host }
            }
            (error, _) => error,
        }
    }
}

fn explain(trace: &Trace, at: Option<(usize, Event<'_>)>, error: VerifyError) -> ReplayError {
    match error {
        VerifyError::WrongByte { pattern, offset } => ReplayError::WrongByte {
            id: trace.allocation(pattern.index()).id,
            size: pattern.size(),
            offset,
        },
        VerifyError::Manager(error) => ReplayError::Manager {
            position: at.and_then(|(number, _)| trace.position(number)),
            event: match at {
                Some((_, Event::Allocate(Allocation { id, size, .. }))) => {
                    format!("at `a {id} {size}`")
                }
                Some((_, event)) => format!("at `{}`", event.record()),
                None => "at the end of the trace".into(),
            },
            error,
        },
    }
}
