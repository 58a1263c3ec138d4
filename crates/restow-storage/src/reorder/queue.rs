//! Submission to the simulated device, where races are found.

use alloc::sync::Arc;
use core::borrow::Borrow;

use super::device::State;
use super::footprint::Footprint;
use super::{Commands, ReorderDevice, ReorderTimeline, Violation};
use crate::{StorageError, Wait};

/// A queue of the simulated device, which runs restow's copies and a test's own work in the order of
/// their submission. Clones are the same queue.
///
/// It holds back at most 1,024 submissions, and past that runs the oldest.
#[derive(Clone, Debug)]
pub struct ReorderQueue {
    lane: usize,
    _open: Arc<()>,
    pub(super) timeline: ReorderTimeline,
}

impl ReorderDevice {
    /// A new queue, which is ordered against no other.
    pub fn queue(&self) -> ReorderQueue {
        let (lane, open) = self.state().schedule.open_lane();
        ReorderQueue { lane, _open: open, timeline: self.timeline() }
    }
}

impl ReorderQueue {
    /// Submits a test's own work, to run after `waits` and then signal `signal`. The timelines may be
    /// wrapped by [`faults`](crate::faults).
    ///
    /// # Errors
    /// Nothing was submitted. [`StorageError::Invalid`] and [`StorageError::Mapped`] come with a
    /// [`Violation`] that says more, unless a timeline is another device's.
    pub fn execute<T: Borrow<ReorderTimeline>>(
        &self,
        commands: Commands,
        waits: &[Wait<T>],
        signal: &Wait<T>,
    ) -> Result<(), StorageError> {
        let mut state = self.timeline.device.alive()?;
        let footprint = commands
            .footprint(&state.pages)
            .inspect_err(|error| state.report(Violation::Refused(error.clone())))?;
        for (range, writes) in footprint.accesses() {
            let lease = if writes { state.leases.write(range) } else { state.leases.read(range) };
            drop(lease.inspect_err(|_| state.report(Violation::MappedInUse { range }))?);
        }
        self.push(&mut state, commands, footprint, waits, (signal.timeline.borrow(), signal.value))
    }

    pub(super) fn push<T: Borrow<ReorderTimeline>>(
        &self,
        state: &mut State,
        commands: Commands,
        footprint: Footprint,
        waits: &[Wait<T>],
        (signalled, value): (&ReorderTimeline, u64),
    ) -> Result<(), StorageError> {
        let mut after = state.schedule.start_of(self.lane);
        for wait in waits {
            let timeline = wait.timeline.borrow();
            self.timeline.device.check_same(&timeline.device)?;
            after.join(&timeline.clock_at(wait.value).map_err(|never| {
                state.report(never);
                StorageError::Invalid("a wait on a value that was never submitted")
            })?);
        }
        self.timeline.device.check_same(&signalled.device)?;
        if !signalled.may_signal(value, &after) {
            state.report(Violation::SignalOutOfOrder { value });
            return Err(StorageError::Invalid("a signal is out of order"));
        }
        let race = footprint
            .accesses()
            .find_map(|(range, writes)| state.schedule.conflict(&after, range, writes));
        if let Some(range) = race {
            state.report(Violation::Race { range });
        }
        let end = state.schedule.push(self.lane, after, commands, footprint);
        if let Some(oldest) = state.schedule.overflow(self.lane) {
            state.run_to(&oldest);
        }
        signalled.push_signal(value, end, &state.schedule.ran);
        Ok(())
    }
}
