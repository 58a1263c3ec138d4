//! The clocks of streams and copy queues, and what is known of each point on them.
//!
//! A row's clock is its timeline's value plus a base. When a row is used again the base jumps past
//! every value of its last timeline, so old stamps that still name the row read as passed.
//!
//! On every clock, `reached <= submitted <= issued`. A value that was issued and given up is never
//! signalled; it counts as the last submitted value before it.

use alloc::vec::Vec;
use core::num::NonZeroU16;
use core::time::Duration;

use restow_relocation::InFlight;
use restow_storage::{StorageError, StorageRange, Timeline, Wait};

use super::stamps::{Point, Stamps, StreamId};
use super::table::Slot;
use crate::error::Result;
use crate::{Error, PoolKind};

/// The outcome of asking the device how far it has got.
type Polled<T = ()> = Result<T, StorageError>;

/// Blocks, and returns the timeline's value. After a reset some drivers let every wait succeed, and only
/// the value shows the loss.
pub(crate) fn wait<T: Timeline>(wait: &Wait<T>, timeout: Duration) -> Polled<u64> {
    wait.timeline.wait(wait.value, timeout).and_then(|()| wait.timeline.reached())
}

/// What is known of a point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Passed,
    /// It may be waited for, at this value.
    Submitted(u64),
    /// It belongs to an open batch, and must not be waited for.
    Open,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// A stream of the runtime's, with its public id.
    Stream(u64),
    /// A stream that the runtime has dropped.
    Dropped,
    /// A queue that a call was handed.
    CopyQueue,
    /// A queue of the manager's own.
    SpillQueue,
}

impl Role {
    pub(crate) fn only_copies(self) -> bool {
        matches!(self, Self::CopyQueue | Self::SpillQueue)
    }
}

/// A plan whose copies were recorded into an open batch.
#[derive(Debug)]
pub(crate) struct Recorded<T> {
    pub(crate) pool: PoolKind,
    pub(crate) flight: InFlight<T>,
    /// Each target and then the scratch, with the stamps that it had when it was free.
    pub(crate) written: Vec<(StorageRange, Stamps)>,
}

/// What an open batch has gathered.
#[derive(Debug)]
pub(crate) struct OpenBatch<T> {
    pub(crate) ticket: u64,
    /// The points that it must run after.
    pub(crate) after: Stamps,
    /// The slots that it has stamped. Some may have been freed since.
    pub(crate) touched: Vec<Slot>,
    /// The slots whose failure marks it clears, or whose unfilled blocks it fills.
    pub(crate) overwritten: Vec<Slot>,
    pub(crate) recorded: Vec<Recorded<T>>,
}

#[derive(Debug)]
pub(crate) struct Clock<T> {
    timeline: T,
    pub(crate) role: Role,
    /// Wrapping: a value on the clock, less this, is the timeline's.
    base: u64,
    issued: u64,
    submitted: u64,
    reached: u64,
    pub(crate) batch: Option<OpenBatch<T>>,
}

impl<T> Clock<T> {
    /// The timeline's submitted and reached values.
    pub(crate) fn progress(&self) -> (u64, u64) {
        (self.submitted.wrapping_sub(self.base), self.reached.wrapping_sub(self.base))
    }

    /// Notes that the timeline has been seen at `value`.
    fn advance(&mut self, value: u64) {
        let (submitted, reached) = self.progress();
        self.reached += value.min(submitted).saturating_sub(reached);
    }

    fn is_vacant(&self) -> bool {
        let unowned = matches!(self.role, Role::Dropped | Role::CopyQueue);
        unowned && self.batch.is_none() && self.reached == self.submitted
    }
}

#[derive(Debug)]
pub(crate) struct Streams<T> {
    clocks: Vec<Clock<T>>,
    timeout: Duration,
    /// Once the device is lost nothing is running, so every submitted point has passed.
    pub(crate) lost: bool,
    /// Whether any point may have passed since [`take_progress`](Self::take_progress).
    progressed: bool,
}

impl<T: Timeline> Streams<T> {
    pub(crate) fn new(timeout: Duration) -> Self {
        Self { clocks: Vec::new(), timeout, lost: false, progressed: false }
    }

    #[inline]
    pub(crate) fn clock(&self, stream: StreamId) -> &Clock<T> {
        &self.clocks[usize::from(stream.0.get() - 1)]
    }

    #[inline]
    pub(crate) fn clock_mut(&mut self, stream: StreamId) -> &mut Clock<T> {
        &mut self.clocks[usize::from(stream.0.get() - 1)]
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = (StreamId, &Clock<T>)> {
        (1..=u16::MAX).filter_map(NonZeroU16::new).map(StreamId).zip(&self.clocks)
    }

    pub(crate) fn timelines(&self) -> Vec<T> {
        self.clocks.iter().map(|clock| clock.timeline.clone()).collect()
    }

    /// The row of a timeline, which is made if need be. One timeline has one role at a time.
    pub(crate) fn enrol(&mut self, timeline: &T, role: Role) -> Result<StreamId> {
        if let Some((stream, clock)) = self.all().find(|(_, clock)| clock.timeline == *timeline) {
            if (clock.role, role) == (Role::CopyQueue, Role::CopyQueue) {
                return Ok(stream);
            }
            if clock.role != Role::Dropped || role.only_copies() {
                return Err(Error::Invalid("a timeline can serve only one stream or copy queue"));
            }
        }
        self.poll()?;
        let now = self.note_value(timeline.reached())?;
        let same = self.all().find(|(_, clock)| clock.timeline == *timeline);
        if let Some((stream, _)) = same {
            // Its owner may have signalled it further in the meantime.
            let clock = self.clock_mut(stream);
            let now = now.wrapping_add(clock.base);
            (clock.issued, clock.submitted) = (clock.issued.max(now), clock.submitted.max(now));
            clock.role = role;
            return Ok(stream);
        }
        let row = self.clocks.iter().position(Clock::is_vacant).unwrap_or(self.clocks.len());
        let stream = u16::try_from(row + 1).ok().and_then(NonZeroU16::new).map(StreamId);
        let stream =
            stream.ok_or(Error::Invalid("a manager has at most 65,535 streams at once"))?;
        let start = self.clocks.get(row).map_or(0, |old| old.issued);
        let (timeline, base) = (timeline.clone(), start.wrapping_sub(now));
        let [issued, submitted, reached] = [start; 3];
        let clock = Clock { timeline, role, base, issued, submitted, reached, batch: None };
        match self.clocks.get_mut(row) {
            Some(vacant) => *vacant = clock,
            None => self.clocks.push(clock),
        }
        Ok(stream)
    }

    /// Opens a batch on the next value of a stream that has none open.
    pub(crate) fn open(&mut self, stream: StreamId, ticket: u64) -> Point {
        let clock = self.clock_mut(stream);
        let (after, touched, overwritten, recorded) = Default::default();
        clock.batch = Some(OpenBatch { ticket, after, touched, overwritten, recorded });
        clock.issued += 1;
        Point { stream, value: clock.issued }
    }

    /// The batch of a stream that is known to have one open.
    #[inline]
    pub(crate) fn open_batch(&mut self, stream: StreamId) -> &mut OpenBatch<T> {
        self.clock_mut(stream).batch.as_mut().expect("the stream has an open batch")
    }

    /// The slots that open batches have stamped. Some may have been freed since, or come twice.
    pub(crate) fn touched_by_open_batches(&self) -> impl Iterator<Item = Slot> {
        self.clocks.iter().flat_map(|clock| &clock.batch).flat_map(|batch| &batch.touched).copied()
    }

    /// Whether any open batch has recorded moves.
    pub(crate) fn has_recorded_moves(&self) -> bool {
        self.clocks.iter().flat_map(|clock| &clock.batch).any(|batch| !batch.recorded.is_empty())
    }

    /// Whether the batch with this ticket is the stream's open one.
    pub(crate) fn is_open(&self, stream: StreamId, ticket: u64) -> bool {
        self.clock(stream).batch.as_ref().is_some_and(|batch| batch.ticket == ticket)
    }

    /// Closes a stream's open batch. Returns it with its end.
    pub(crate) fn close(&mut self, id: StreamId, submitted: bool) -> Option<(OpenBatch<T>, Point)> {
        self.progressed |= !submitted;
        let clock = self.clock_mut(id);
        let batch = clock.batch.take()?;
        clock.submitted = if submitted { clock.issued } else { clock.submitted };
        Some((batch, Point { stream: id, value: clock.issued }))
    }

    /// Notes that a copy queue has submitted work that ends at this value of its timeline.
    pub(crate) fn copied(&mut self, stream: StreamId, value: u64) -> Point {
        let clock = self.clock_mut(stream);
        clock.issued = value.wrapping_add(clock.base);
        clock.submitted = clock.issued;
        Point { stream, value: clock.issued }
    }

    #[inline]
    pub(crate) fn status(&self, point: Point) -> Status {
        let clock = self.clock(point.stream);
        if point.value <= clock.reached {
            Status::Passed
        } else if point.value == clock.issued && clock.batch.is_some() {
            Status::Open
        } else if clock.submitted == clock.reached || self.lost {
            Status::Passed
        } else {
            Status::Submitted(point.value.min(clock.submitted))
        }
    }

    pub(crate) fn have_passed(&self, stamps: &Stamps) -> bool {
        stamps.uses().all(|point| self.status(point) == Status::Passed)
    }

    pub(crate) fn any_open(&self, stamps: &Stamps) -> bool {
        stamps.uses().any(|point| self.status(point) == Status::Open)
    }

    /// A point as the back end knows it.
    pub(crate) fn wait_at(&self, point: Point) -> Wait<T> {
        let clock = self.clock(point.stream);
        Wait { timeline: clock.timeline.clone(), value: point.value.wrapping_sub(clock.base) }
    }

    /// The waits that put work on `stream` after `points`. The stream's own points need none.
    pub(crate) fn waits(
        &self,
        points: impl Iterator<Item = Point>,
        stream: Option<StreamId>,
    ) -> Result<Vec<Wait<T>>> {
        let mut waits = Vec::new();
        for point in points.filter(|point| Some(point.stream) != stream) {
            match self.status(point) {
                Status::Passed => {}
                Status::Submitted(value) => waits.push(self.wait_at(Point { value, ..point })),
                Status::Open => return Err(Error::Unsubmitted),
            }
        }
        Ok(waits)
    }

    /// Passes on a back end's answer, and remembers it for good if the device is lost.
    pub(crate) fn note<R>(&mut self, answer: Result<R, StorageError>) -> Result<R, StorageError> {
        answer.inspect_err(|error| self.lost |= *error == StorageError::DeviceLost)
    }

    /// The same for a timeline's value. After a reset, Windows shows every timeline at the largest one.
    fn note_value(&mut self, value: Polled<u64>) -> Polled<u64> {
        self.note(if value == Ok(u64::MAX) { Err(StorageError::DeviceLost) } else { value })
    }

    pub(crate) fn take_progress(&mut self) -> bool {
        core::mem::take(&mut self.progressed) || self.lost
    }

    /// Asks every timeline with unfinished work how far it has got.
    pub(crate) fn poll(&mut self) -> Polled {
        (0..self.clocks.len()).try_for_each(|row| self.poll_row(row))
    }

    pub(crate) fn poll_for(&mut self, mut points: impl Iterator<Item = Point>) -> Polled {
        points.try_for_each(|point| match self.status(point) {
            Status::Submitted(_) => self.poll_row(usize::from(point.stream.0.get() - 1)),
            _ => Ok(()),
        })
    }

    fn poll_row(&mut self, row: usize) -> Polled {
        let clock = &self.clocks[row];
        if clock.reached < clock.submitted {
            let (before, value) = (clock.reached, self.note_value(clock.timeline.reached())?);
            self.clocks[row].advance(value);
            self.progressed |= self.clocks[row].reached > before;
        }
        Ok(())
    }

    /// Blocks until those of `points` that are submitted have passed, with the manager's lock held.
    pub(crate) fn wait_for(&mut self, points: impl Iterator<Item = Point>) -> Polled {
        for point in points {
            if let Status::Submitted(value) = self.status(point) {
                let wait = self.wait_at(Point { value, ..point });
                self.note_wait(&wait, self::wait(&wait, self.timeout))?;
            }
        }
        Ok(())
    }

    /// Notes how a wait ended, given the timeline's value afterwards. The clock goes only as far as
    /// the wait, so that what is known does not depend on timing.
    pub(crate) fn note_wait(&mut self, wait: &Wait<T>, reached: Polled<u64>) -> Polled {
        self.note_value(reached)?;
        if let Some(clock) = self.clocks.iter_mut().find(|clock| clock.timeline == wait.timeline) {
            clock.advance(wait.value);
            self.progressed = true;
        }
        Ok(())
    }

    /// The last submitted point of a stream.
    pub(crate) fn end(&self, stream: StreamId) -> Point {
        Point { stream, value: self.clock(stream).submitted }
    }

    /// The last submitted point of every stream that has unfinished work.
    pub(crate) fn all_submitted(&self) -> Stamps {
        let unfinished = self.all().filter(|(_, clock)| clock.reached < clock.submitted);
        Stamps::written_at_each(unfinished.map(|(stream, _)| self.end(stream)))
    }
}
