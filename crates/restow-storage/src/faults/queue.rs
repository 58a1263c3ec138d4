//! The wrappers of queues and recorders.

use alloc::sync::Arc;
use alloc::vec::Vec;

use super::{Call, Faults, FaultyStorage, FaultyTimeline};
use crate::lock::Lock;
use crate::packing::{PackJob, PackSubmission};
use crate::transfer::{PATIENCE, download, upload};
use crate::{
    CopyList, CopyQueue, CopyRecorder, QueueLock, Storage, StorageError, StorageRange, Timeline,
    Wait,
};

impl Faults {
    /// Wraps a queue and its timeline.
    pub fn queue<S: Storage, Q: CopyQueue<S>>(&self, queue: Q) -> FaultyQueue<S, Q> {
        let (timeline, submitted) = (queue.timeline().clone(), Arc::new(Lock::new(0)));
        let (watched, last) = (timeline.clone(), submitted.clone());
        // The device beneath is not really lost, so its copies must end before pages are released.
        // If the wait fails, then it is lost after all, or nothing more can be done.
        self.on_loss(move || drop(watched.wait(*last.lock(), PATIENCE)));
        FaultyQueue { inner: queue, timeline: self.timeline(timeline), submitted }
    }

    /// Wraps a recorder for a while.
    pub fn recorder<'a, R>(&self, recorder: &'a mut R) -> FaultyRecorder<'a, R> {
        FaultyRecorder { inner: recorder, faults: self.clone() }
    }
}

/// A queue whose submissions may fail, or corrupt a byte, on cue.
#[derive(Debug)]
pub struct FaultyQueue<S: Storage, Q> {
    inner: Q,
    timeline: FaultyTimeline<S::Timeline>,
    submitted: Arc<Lock<u64>>,
}

impl<S: Storage, Q> FaultyQueue<S, Q> {
    /// The queue within, for a test's own submissions.
    pub fn inner(&self) -> &Q {
        &self.inner
    }

    /// Fails a submission on cue. After a reset, which swallows work, returns the value to pretend with.
    fn pass_submission(&self) -> Result<Option<u64>, StorageError> {
        self.timeline.faults.pass(Call::Submit)?;
        Ok(self.timeline.faults.was_reset().then(|| {
            let mut submitted = self.submitted.lock();
            *submitted += 1;
            *submitted
        }))
    }
}

impl<S: Storage, Q: CopyQueue<S>> CopyQueue<FaultyStorage<S>> for FaultyQueue<S, Q> {
    fn timeline(&self) -> &FaultyTimeline<S::Timeline> {
        &self.timeline
    }

    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>> {
        self.inner.queue_lock()
    }

    fn submit(
        &mut self,
        storage: &FaultyStorage<S>,
        list: &CopyList,
        waits: &[Wait<FaultyTimeline<S::Timeline>>],
    ) -> Result<u64, StorageError> {
        if let Some(value) = self.pass_submission()? {
            return Ok(value);
        }
        let storage = &mut *storage.inner.borrow_mut();
        let waits: Vec<_> = waits.iter().map(FaultyTimeline::inner_wait).collect();
        let mut value = self.inner.submit(storage, list, &waits)?;
        if let Some(last) = list.copies().last()
            && self.timeline.faults.corrupts()
        {
            let word = StorageRange { size: storage.limits().copy_alignment, ..last.target };
            let mut bytes = download(storage, &mut self.inner, word)?;
            bytes[0] = !bytes[0];
            value = upload(storage, &mut self.inner, word, &bytes)?;
        }
        *self.submitted.lock() = value;
        Ok(value)
    }

    fn start_packing(&mut self) -> Result<bool, StorageError> {
        self.inner.start_packing()
    }

    fn submit_packing(
        &mut self,
        storage: &FaultyStorage<S>,
        jobs: &[PackJob],
        waits: &[Wait<FaultyTimeline<S::Timeline>>],
    ) -> Result<PackSubmission, StorageError> {
        if let Some(value) = self.pass_submission()? {
            let end = Wait { timeline: self.timeline.clone(), value };
            return Ok(PackSubmission::new(end, || Err(StorageError::DeviceLost)));
        }
        let waits: Vec<_> = waits.iter().map(FaultyTimeline::inner_wait).collect();
        let PackSubmission { value, sizes } =
            self.inner.submit_packing(&storage.inner.borrow(), jobs, &waits)?;
        *self.submitted.lock() = value;
        // The sizes are asked for through the wrapped timeline, so that this poll can fail too.
        let end = Wait { timeline: self.timeline.clone(), value };
        Ok(PackSubmission::new(end, move || sizes.get()?.ok_or(StorageError::DeviceLost)))
    }
}

/// A recorder that may fail on cue.
#[derive(Debug)]
pub struct FaultyRecorder<'a, R> {
    inner: &'a mut R,
    faults: Faults,
}

impl<S: Storage, R: CopyRecorder<S>> CopyRecorder<FaultyStorage<S>> for FaultyRecorder<'_, R> {
    fn record(
        &mut self,
        storage: &FaultyStorage<S>,
        list: &CopyList,
        until: &Wait<FaultyTimeline<S::Timeline>>,
    ) -> Result<(), StorageError> {
        self.faults.pass(Call::Record)?;
        self.inner.record(&storage.inner.borrow(), list, &FaultyTimeline::inner_wait(until))
    }
}
