//! The ways to hand a plan's copies to the device.

use core::time::Duration;

use restow_storage::{CopyList, CopyQueue, CopyRecorder, Storage, StorageError, Timeline, Wait};

use crate::{InFlight, Landed, Relocation};

impl Relocation {
    /// Waits for the queue's earlier work, submits the copies, and waits for them. Each wait blocks
    /// for at most `timeout`.
    ///
    /// # Errors
    /// The first that the back end gave. No allocation has moved, unless this is a slide that
    /// [was started](crate::Watch::was_started). Sources and targets stay reserved until the copies are
    /// known to have stopped.
    pub fn copy<S: Storage>(
        self,
        storage: &S,
        queue: &mut dyn CopyQueue<S>,
        timeout: Duration,
    ) -> Result<Landed, StorageError> {
        let idle = queue.submit(storage, &CopyList::new(), &[])?;
        queue.timeline().wait(idle, timeout)?;
        self.submit(storage, queue, &[])?.wait(timeout)
    }

    /// Submits the copies, to run once `waits` have passed. Does not block.
    ///
    /// # Errors
    /// The back end's. Nothing was copied, and the plan is given up.
    pub fn submit<S: Storage>(
        self,
        storage: &S,
        queue: &mut dyn CopyQueue<S>,
        waits: &[Wait<S::Timeline>],
    ) -> Result<InFlight<S::Timeline>, StorageError> {
        let value = queue.submit(storage, &self.copy_list(storage.limits())?, waits)?;
        let until = Wait { timeline: queue.timeline().clone(), value };
        Ok(InFlight::new(self, until))
    }

    /// Records the copies into the caller's command buffer, whose end `until` marks. Does not block.
    ///
    /// # Errors
    /// [`StorageError::Invalid`] for a slide, which cannot be left to the caller, or the back end's.
    pub fn record<S: Storage>(
        self,
        storage: &S,
        recorder: &mut dyn CopyRecorder<S>,
        until: Wait<S::Timeline>,
    ) -> Result<InFlight<S::Timeline>, StorageError> {
        if self.is_slide() {
            return Err(StorageError::Invalid("a slide cannot be recorded by the caller"));
        }
        recorder.record(storage, &self.copy_list(storage.limits())?, &until)?;
        Ok(InFlight::new(self, until))
    }

    /// Lands a plan none of whose allocations has bytes, with no call to the device.
    ///
    /// # Errors
    /// Gives the plan back if it has anything to copy.
    pub fn skip(self) -> Result<Landed, Self> {
        if self.copies.is_empty() { Ok(Landed::new(self)) } else { Err(self) }
    }
}
