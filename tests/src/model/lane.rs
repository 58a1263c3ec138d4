//! One of the model's streams, with the work of its open batch.

use restow::storage::faults::Faults;
use restow::storage::reorder::{Commands, ReorderQueue, ReorderTimeline};
use restow::{Batch, Error, HandleId, Manager, Stream};

use super::setup::Device;
use super::shadow::Shadow;

#[derive(Debug)]
pub(super) struct Lane {
    pub(super) stream: Stream,
    pub(super) uses_staging: bool,
    pub(super) has_moves: bool,
    pub(super) queue: ReorderQueue,
    pub(super) timeline: ReorderTimeline,
    pub(super) batch: Option<Batch>,
    pub(super) commands: Commands,
    /// What the open batch has written over.
    pub(super) undo: Vec<(HandleId, Shadow)>,
}

impl Lane {
    pub(super) fn new(
        manager: &Manager<Device>,
        faults: &Faults,
        queue: ReorderQueue,
        timeline: ReorderTimeline,
    ) -> Result<Self, Error> {
        let stream = manager.stream(faults.timeline(timeline.clone()))?;
        let (uses_staging, batch, commands, has_moves, undo) = Default::default();
        Ok(Self { stream, uses_staging, queue, timeline, batch, commands, has_moves, undo })
    }

    pub(super) fn is_open(&self) -> bool {
        self.batch.is_some()
    }
}
