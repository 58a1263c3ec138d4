//! How restow's own copies reach the simulated device: through a queue, or among a test's commands.

use super::{Commands, ReorderQueue, ReorderStorage, ReorderTimeline};
use crate::{CopyList, CopyQueue, CopyRecorder, StorageError, Wait};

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
        let footprint = commands.footprint(&state.pages)?;
        let value = self.timeline.submitted().saturating_add(1);
        self.push(&mut state, commands, footprint, waits, (&self.timeline, value))?;
        state.pages.ledger.count(list);
        Ok(value)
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
