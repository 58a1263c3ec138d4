//! One attempt at a call into the manager: its queue, what it must wait for, and why it stopped.
//!
//! Nothing waits for the device under the manager's lock, apart from a trade and a relay. An attempt that
//! would have to ends with a [`Stop`]. The manager then waits with the lock released, and starts the call
//! again from the top with a new [`Call`].

use restow_storage::{CopyQueue, CopyRecorder, Storage, StorageError};

use crate::records::{Core, Point, Record, Slot, Stamps, Status, StreamId};
use crate::{Error, PoolKind};

/// Other threads may keep making more work to wait for. So after this many restarts, a call no longer
/// waits for work whose end would only perhaps help.
const MOST_RESTARTS: u32 = 256;

/// Why an attempt ended before it was done.
#[derive(Debug)]
pub(crate) enum Stop {
    /// The call starts again once this work has passed.
    Wait(Stamps),
    /// The call must grow or shrink an arena. It starts again once this work has passed, and holds the
    /// back end's lock meanwhile, so that no submission slips in ahead of the bind.
    Bind(Stamps),
    /// No remedy found room for this many bytes of this pool.
    Full(PoolKind, u64),
    /// The call has failed in another way.
    Failed(Error),
}

impl Stop {
    pub(crate) fn no_room_for(record: &Record) -> Self {
        Self::Full(record.kind, record.size)
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<StorageError> for Stop {
    fn from(error: StorageError) -> Self {
        Self::Failed(error.into())
    }
}

/// The result of one step of an attempt.
pub(crate) type Step<T = ()> = Result<T, Stop>;

/// What a call does about the drops that have yet to be taken in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Drops {
    TakeIn,
    /// Its first attempt leaves them, and any later one takes them in.
    LeaveAtFirst,
}

/// How a call may move allocations.
pub(crate) enum Mover<'q, S: Storage> {
    None,
    /// Through a queue, whose clock is this stream.
    Queue(&'q mut dyn CopyQueue<S>, StreamId),
    /// By recording copies into the open batch that ends at this point.
    Recorder(&'q mut dyn CopyRecorder<S>, Point),
}

pub(crate) struct Call<'q, S: Storage> {
    pub(crate) mover: Mover<'q, S>,
    /// Whether a capture is being recorded, so that the call must leave its queue alone.
    pub(crate) is_barred: bool,
    /// The packed allocation that the call is finding a plain block for.
    pub(crate) unpacking: Option<Slot>,
    /// How often the call has started again.
    pub(crate) restarts: u32,
    /// Whether this attempt began without taking in the drops.
    pub(crate) has_drops_left: bool,
    /// Whether the call holds the back end's lock, or the back end has none.
    may_bind: bool,
    /// Whether the call's request is [snug](crate::Request::snug).
    pub(crate) is_snug: bool,
    /// The work that the call waits for before it returns or starts again.
    pub(crate) awaited: Stamps,
    /// Whether an allocation that had to leave the device found no room on the host.
    pub(crate) host_is_full: bool,
    /// The padded bytes of the moves that were submitted or recorded, and their count.
    pub(crate) moved_bytes: u64,
    pub(crate) moves: u64,
}

impl<'q, S: Storage> Call<'q, S> {
    pub(crate) fn new(mover: Mover<'q, S>, restarts: u32, may_bind: bool) -> Self {
        Self {
            mover,
            is_barred: false,
            unpacking: None,
            restarts,
            has_drops_left: false,
            may_bind,
            is_snug: false,
            awaited: Stamps::default(),
            host_is_full: false,
            moved_bytes: 0,
            moves: 0,
        }
    }

    /// The same attempt, with its moves recorded into the open batch that ends at `end`.
    pub(crate) fn recording<'r>(
        &self,
        recorder: &'r mut dyn CopyRecorder<S>,
        end: Point,
    ) -> Call<'r, S> {
        Call::new(Mover::Recorder(recorder, end), self.restarts, self.may_bind)
    }

    /// The stream of the call's queue, if it may use one.
    pub(crate) fn stream(&self) -> Option<StreamId> {
        match self.mover {
            Mover::Queue(_, stream) if !self.is_barred => Some(stream),
            _ => None,
        }
    }

    pub(crate) fn has_queue(&self) -> bool {
        self.stream().is_some()
    }

    /// The queue of a call that is known to have one.
    pub(crate) fn queue(&mut self) -> (&mut dyn CopyQueue<S>, StreamId) {
        let Mover::Queue(queue, stream) = &mut self.mover else { unreachable!("there is a queue") };
        (&mut **queue, *stream)
    }

    /// Whether the call still waits for work whose end would only perhaps help.
    pub(crate) fn is_patient(&self) -> bool {
        self.restarts < MOST_RESTARTS
    }

    /// As [`wait_for`], while the call is patient.
    pub(crate) fn wait_if_patient(&self, core: &Core<S>, stamps: &Stamps) -> Step {
        if self.is_patient() { wait_for(core, stamps) } else { Ok(()) }
    }

    /// Stops the attempt, unless it holds the lock that a bind takes and no work is ahead of the bind.
    pub(crate) fn prepare_to_bind(&self, core: &Core<S>) -> Step {
        if !self.may_bind {
            return Err(Stop::Bind(Stamps::default()));
        }
        let mut ahead = running(core, &core.streams.all_submitted());
        ahead.retain(|end| core.storage.binds_after(&core.streams.wait_at(end).timeline));
        if ahead.is_empty() || !self.is_patient() { Ok(()) } else { Err(Stop::Bind(ahead)) }
    }

    /// Makes the call wait for the submitted work among `stamps` before it returns.
    pub(crate) fn await_at_end(&mut self, core: &Core<S>, stamps: &Stamps) {
        self.awaited.inherit(&running(core, stamps));
    }

    /// Makes the call wait for the copies on its queue, unless an earlier call has waited for them.
    pub(crate) fn await_copies(&mut self, core: &mut Core<S>) {
        if let Some(stream) = self.stream()
            && core::mem::take(&mut core.copies_unawaited)
        {
            self.await_at_end(core, &Stamps::written_at(core.streams.end(stream)));
        }
    }
}

/// Stops the attempt, unless the submitted work among `stamps` is known to have passed.
pub(crate) fn wait_for<S: Storage>(core: &Core<S>, stamps: &Stamps) -> Step {
    let running = running(core, stamps);
    if running.is_empty() { Ok(()) } else { Err(Stop::Wait(running)) }
}

/// The stamps whose work is submitted, and not known to have passed.
pub(crate) fn running<S: Storage>(core: &Core<S>, stamps: &Stamps) -> Stamps {
    let mut running = stamps.clone();
    running.retain(|point| matches!(core.streams.status(point), Status::Submitted(_)));
    running
}
