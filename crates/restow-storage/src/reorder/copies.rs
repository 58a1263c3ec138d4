//! How restow's own copies reach the simulated device: through a queue, or among a test's commands.

use super::device::State;
use super::{Commands, ReorderQueue, ReorderStorage, ReorderTimeline};
use crate::packing::{PackJob, PackSubmission};
use crate::{CopyList, CopyQueue, CopyRecorder, StorageError, Wait};

impl ReorderQueue {
    /// Submits commands that signal the queue's own timeline, and returns the value.
    fn push_own(
        &self,
        state: &mut State,
        commands: Commands,
        waits: &[Wait<ReorderTimeline>],
    ) -> Result<u64, StorageError> {
        let footprint = commands.footprint(&state.pages)?;
        let value = self.timeline.submitted().saturating_add(1);
        self.push(state, commands, footprint, waits, (&self.timeline, value)).map(|()| value)
    }
}

impl CopyQueue<ReorderStorage> for ReorderQueue {
    fn timeline(&self) -> &ReorderTimeline {
        &self.timeline
    }

    fn submit(
        &mut self,
        storage: &ReorderStorage,
        list: &CopyList,
        waits: &[Wait<ReorderTimeline>],
    ) -> Result<u64, StorageError> {
        self.timeline.device.check_same(&storage.device())?;
        let mut state = self.timeline.device.alive()?;
        state.pages.check(list)?;
        state.leases.check(list)?;
        let mut commands = Commands::new();
        commands.push_list(list);
        let value = self.push_own(&mut state, commands, waits)?;
        state.pages.ledger.count(list);
        Ok(value)
    }

    fn start_packing(&mut self) -> Result<bool, StorageError> {
        Ok(true)
    }

    fn submit_packing(
        &mut self,
        storage: &ReorderStorage,
        jobs: &[PackJob],
        waits: &[Wait<ReorderTimeline>],
    ) -> Result<PackSubmission, StorageError> {
        self.timeline.device.check_same(&storage.device())?;
        let mut state = self.timeline.device.alive()?;
        state.pages.check_jobs(jobs)?;
        state.leases.check_touches(jobs.iter().flat_map(PackJob::touches))?;
        let mut commands = Commands::new();
        let sizes = commands.push_jobs(jobs);
        let value = self.push_own(&mut state, commands, waits)?;
        state.pages.ledger.count_jobs(jobs);
        let end = Wait { timeline: self.timeline.clone(), value };
        Ok(PackSubmission::new(end, move || Ok(sizes.lock().clone())))
    }
}

impl CopyRecorder<ReorderStorage> for Commands {
    fn record(
        &mut self,
        storage: &ReorderStorage,
        list: &CopyList,
        _until: &Wait<ReorderTimeline>,
    ) -> Result<(), StorageError> {
        let device = storage.device();
        let state = device.alive()?;
        state.pages.check(list)?;
        state.leases.check(list)?;
        state.pages.ledger.count(list);
        self.push_list(list);
        Ok(())
    }
}
