//! The short way to use a manager: one call for each operation, which also opens and submits the batches.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;

use restow_handle::Handle;
use restow_storage::{CopyQueue, Storage, StorageError, Wait};

use crate::error::Result;
use crate::{
    Access, Batch, Capture, Error, Manager, NewPages, Recording, Request, Resolved, Stream,
};

/// A runtime's commands for one stream. Each command must see the writes of those before it, within a
/// submission and from one to the next.
pub trait Submit<S: Storage> {
    /// The timeline that only these submissions signal.
    fn timeline(&self) -> &S::Timeline;

    /// Hands the device what was recorded since the last call, to run after `waits` and then signal `signal`.
    ///
    /// # Errors
    /// The device's. Nothing may then have been submitted, and what was recorded must never run.
    fn submit(
        &mut self,
        waits: &[Wait<S::Timeline>],
        signal: &Wait<S::Timeline>,
    ) -> Result<(), StorageError>;
}

/// An operation that is ready to be recorded.
#[derive(Debug)]
#[non_exhaustive]
pub struct Operation<B> {
    /// The new allocations, in the order of their requests.
    pub results: Vec<Handle>,
    /// Where the operands lie, and then the results.
    pub places: Vec<Resolved<B>>,
}

/// The streams that one thread records on, each with the runtime's commands `C` and its open batch. A *lane*
/// is named by its place in the list that [`new`](Self::new) was given, and an unknown one is [`Error::Invalid`].
///
/// It submits a lane when memory must move, grow or be fetched, and when another lane or the host needs what
/// that lane has recorded. Dropping it gives up what has not been submitted.
pub struct Lanes<S: Storage, C> {
    lanes: Vec<Lane<C>>,
    recording: Option<Recording>,
    queue: Box<dyn CopyQueue<S> + Send>,
    manager: Arc<Manager<S>>,
}

struct Lane<C> {
    batch: Option<Batch>,
    stream: Stream,
    commands: C,
}

impl<C> Lane<C> {
    fn batch<S: Storage>(&mut self, manager: &Manager<S>) -> Result<&mut Batch> {
        let batch = self.batch.take().map_or_else(|| manager.begin(&self.stream), Ok)?;
        Ok(self.batch.insert(batch))
    }
}

fn submit_all<S: Storage, C: Submit<S>>(lanes: &mut [Lane<C>], manager: &Manager<S>) -> Result<()> {
    lanes.iter_mut().try_for_each(|Lane { batch, commands, .. }| match batch.take() {
        Some(batch) => manager.submit(batch, |waits, signal| commands.submit(waits, signal)),
        None => Ok(()),
    })
}

const NO_LANE: Error = Error::Invalid("there is no lane of that number");

impl<S: Storage, C: Submit<S>> Lanes<S, C> {
    /// A lane for each of `commands`. restow's own copies go through `queue`. For several threads, give each
    /// its own lanes and a clone of one `Arc<Manager>`.
    ///
    /// # Errors
    /// As [`Manager::stream`].
    pub fn new(
        manager: impl Into<Arc<Manager<S>>>,
        queue: impl CopyQueue<S> + Send + 'static,
        commands: impl IntoIterator<Item = C>,
    ) -> Result<Self> {
        let manager = manager.into();
        let lane = |commands: C| {
            Ok(Lane { batch: None, stream: manager.stream(commands.timeline().clone())?, commands })
        };
        let lanes = commands.into_iter().map(lane).collect::<Result<_>>()?;
        Ok(Self { lanes, recording: None, queue: Box::new(queue), manager })
    }

    /// The manager, for reports, scopes and budgets.
    pub fn manager(&self) -> &Arc<Manager<S>> {
        &self.manager
    }

    /// The commands of a lane, to record into.
    ///
    /// # Panics
    /// If there is no such lane.
    pub fn commands(&mut self, lane: usize) -> &mut C {
        &mut self.lanes[lane].commands
    }

    /// The stream of a lane, for requests that go to the manager itself.
    ///
    /// # Errors
    /// [`Error::Invalid`] if there is no such lane.
    pub fn stream(&self, lane: usize) -> Result<Stream> {
        self.lanes.get(lane).map(|lane| lane.stream.clone()).ok_or(NO_LANE)
    }

    /// Prepares one operation on a lane: brings its operands to the device, reserves its results, and gives
    /// the places of all. Record the operation before the next call. It must write every byte of its results,
    /// and of the operands that it [overwrites](Access::Overwrite).
    ///
    /// The lane's next submission waits for whatever the operands need, and keeps them even if their handles
    /// are dropped. Most calls neither submit, move nor block.
    ///
    /// # Errors
    /// As [`Manager::prepare`] and [`Manager::resolve_in`], or that of a submission.
    pub fn prepare(
        &mut self,
        lane: usize,
        operands: &[(&Handle, Access)],
        results: &[Request<'_>],
    ) -> Result<Operation<S::Buffer>> {
        let stream = self.stream(lane)?;
        let requests: Vec<_> =
            results.iter().map(|it| it.addressable().stream(&stream).wait(true)).collect();
        let Self { lanes, queue, manager, .. } = self;
        let submit = || submit_all(lanes, manager);
        let (_resident, results) = manager.prepare(operands, &requests, &mut **queue, submit)?;
        let written = results.iter().map(|result| (result, Access::Overwrite));
        let all: Vec<_> = operands.iter().copied().chain(written).collect();
        let places = self.after_submitting_if_needed(
            |Self { lanes, recording, manager, .. }| match recording {
                Some(recording) => all
                    .iter()
                    .map(|&(it, how)| manager.resolve_captured(recording, it, how))
                    .collect(),
                None => manager.resolve_all_in(lanes[lane].batch(manager)?, &all),
            },
        )?;
        Ok(Operation { results, places })
    }

    /// An allocation that no operation has written yet, such as a cache, for use on `lane` first.
    ///
    /// # Errors
    /// As [`Manager::reserve_moving`], or that of a submission.
    pub fn reserve<'a>(&mut self, lane: usize, request: impl Into<Request<'a>>) -> Result<Handle> {
        let stream = self.stream(lane)?;
        let request = request.into().addressable().stream(&stream).wait(true);
        match self.manager.try_reserve(request)? {
            Some(handle) => Ok(handle),
            None => self.with_queue(|manager, queue| manager.reserve_moving(request, queue)),
        }
    }

    /// As [`Manager::write`], after all that was recorded. Any size goes in parts.
    ///
    /// # Errors
    /// As that call, or that of a submission.
    pub fn write(&mut self, handle: &Handle, offset: u64, bytes: &[u8]) -> Result<()> {
        self.after_submitting_if_needed(|it| {
            it.manager.write(handle, offset, bytes, &mut *it.queue)
        })
    }

    /// As [`Manager::read`], after all that was recorded.
    ///
    /// # Errors
    /// As that call, or that of a submission.
    pub fn read(&mut self, handle: &Handle, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.with_queue(|manager, queue| manager.read(handle, offset, bytes, queue))
    }

    /// As [`Manager::resize`], after all that was recorded.
    ///
    /// # Errors
    /// As that call, or that of a submission.
    pub fn resize(&mut self, handle: &Handle, size: u64) -> Result<()> {
        self.after_submitting_if_needed(|it| it.manager.resize(handle, size, &mut *it.queue))
    }

    /// Hands the device what every lane has recorded.
    ///
    /// # Errors
    /// As [`Manager::submit`]. The lanes after the one that failed stay open.
    pub fn submit(&mut self) -> Result<()> {
        submit_all(&mut self.lanes, &self.manager)
    }

    /// Submits, and then makes any call that needs the copy queue, such as a cleanup or a sleep.
    ///
    /// # Errors
    /// That of a submission, or of `call`.
    pub fn with_queue<R>(
        &mut self,
        call: impl FnOnce(&Manager<S>, &mut dyn CopyQueue<S>) -> Result<R>,
    ) -> Result<R> {
        self.submit()?;
        call(&self.manager, &mut *self.queue)
    }

    /// Submits, and [begins a capture](Manager::begin_capture). Until it ends, operations are prepared for
    /// the capture and not for a batch.
    ///
    /// # Errors
    /// [`Error::Capturing`] if these lanes have begun one already, or as [`with_queue`](Self::with_queue).
    pub fn begin_capture(&mut self, new_pages: NewPages) -> Result<()> {
        if self.recording.is_some() {
            return Err(Error::Capturing);
        }
        self.recording =
            Some(self.with_queue(|manager, queue| manager.begin_capture(new_pages, queue))?);
        Ok(())
    }

    /// Ends the capture.
    ///
    /// # Errors
    /// [`Error::Invalid`] if none has begun.
    pub fn end_capture(&mut self) -> Result<Capture> {
        self.recording.take().map(Recording::finish).ok_or(Error::Invalid("no capture has begun"))
    }

    /// Prepares one run of a capture on a lane. Record the run before the next call.
    ///
    /// # Errors
    /// [`Error::Capturing`] within a capture, as [`Manager::replay`], or that of a submission.
    pub fn replay(&mut self, lane: usize, capture: &Capture) -> Result<()> {
        self.after_submitting_if_needed(|Self { lanes, recording, manager, .. }| match recording {
            Some(_) => Err(Error::Capturing),
            None => manager.replay(lanes.get_mut(lane).ok_or(NO_LANE)?.batch(manager)?, capture),
        })
    }

    /// Whether an operation may work on an allocation in place, since nobody else can see it.
    pub fn can_mut(&self, handle: &Handle) -> bool {
        self.recording.as_ref().map_or(handle.can_mut(), |recording| recording.can_mut(handle))
    }

    /// Makes a call, and once more after submitting if an open batch may have been in its way.
    fn after_submitting_if_needed<R>(
        &mut self,
        call: impl Fn(&mut Self) -> Result<R>,
    ) -> Result<R> {
        match call(self) {
            Err(Error::Unsubmitted | Error::Full(_))
                if self.lanes.iter().any(|it| it.batch.is_some()) =>
            {
                self.submit().and_then(|()| call(self))
            }
            outcome => outcome,
        }
    }
}

impl<S: Storage, C> fmt::Debug for Lanes<S, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lanes").field("manager", &self.manager).finish_non_exhaustive()
    }
}
