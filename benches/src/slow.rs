//! A device whose work ends only when it is told to, so that a thread can be kept waiting for it.

use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use restow::storage::host::{HostMapping, HostMappingMut, HostQueue, HostStorage};
use restow::storage::{
    CopyList, CopyQueue, Limits, Page, PageId, PageRequest, QueueLock, Storage, StorageError,
    StorageRange, Timeline, Wait,
};

#[derive(Debug, Default)]
struct Progress {
    submitted: u64,
    reached: u64,
    is_held: bool,
    waiters: usize,
}

/// The timeline of a [`SlowQueue`], and the control over when its work ends.
#[derive(Clone, Debug, Default)]
pub struct SlowTimeline(Arc<(Mutex<Progress>, Condvar)>);

impl SlowTimeline {
    fn change<R>(&self, change: impl FnOnce(&mut Progress) -> R) -> R {
        let mut progress = self.0.0.lock().expect("nothing panics under it");
        let result = change(&mut progress);
        if !progress.is_held {
            progress.reached = progress.submitted;
        }
        self.0.1.notify_all();
        result
    }

    /// Keeps the work that is submitted from now on from ending, or lets all of it end.
    pub fn hold(&self, is_held: bool) {
        self.change(|progress| progress.is_held = is_held);
    }

    /// Whether a thread is blocked on it.
    pub fn is_awaited(&self) -> bool {
        self.0.0.lock().expect("nothing panics under it").waiters > 0
    }
}

impl PartialEq for SlowTimeline {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Timeline for SlowTimeline {
    fn reached(&self) -> Result<u64, StorageError> {
        Ok(self.0.0.lock().expect("nothing panics under it").reached)
    }

    fn wait(&self, value: u64, timeout: Duration) -> Result<(), StorageError> {
        let mut progress = self.0.0.lock().expect("nothing panics under it");
        progress.waiters += 1;
        let waited = self.0.1.wait_timeout_while(progress, timeout, |it| it.reached < value);
        let (mut progress, waited) = waited.expect("nothing panics under it");
        progress.waiters -= 1;
        if waited.timed_out() { Err(StorageError::TimedOut) } else { Ok(()) }
    }
}

/// Host memory behind a [`SlowQueue`].
#[derive(Debug, Default)]
pub struct SlowStorage(HostStorage);

impl SlowStorage {
    /// A new queue, with a timeline of its own.
    pub fn queue(&self) -> SlowQueue {
        SlowQueue { inner: self.0.queue(), timeline: SlowTimeline::default() }
    }
}

impl Storage for SlowStorage {
    type Buffer = <HostStorage as Storage>::Buffer;
    type Timeline = SlowTimeline;
    type Mapping = HostMapping;
    type MappingMut = HostMappingMut;

    fn limits(&self) -> &Limits {
        self.0.limits()
    }

    fn allocate(&mut self, request: &PageRequest) -> Result<Page, StorageError> {
        self.0.allocate(request)
    }

    fn release(&mut self, page: PageId) {
        self.0.release(page);
    }

    fn buffer(&self, page: PageId) -> Option<Self::Buffer> {
        self.0.buffer(page)
    }

    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>> {
        None
    }

    fn set_timeout(&mut self, _: Duration) {}

    fn map(&mut self, range: StorageRange) -> Result<HostMapping, StorageError> {
        self.0.map(range)
    }

    fn map_mut(&mut self, range: StorageRange) -> Result<HostMappingMut, StorageError> {
        self.0.map_mut(range)
    }
}

/// Copies at once, and so in order, but says so only when its timeline is not held.
#[derive(Debug)]
pub struct SlowQueue {
    inner: HostQueue,
    timeline: SlowTimeline,
}

impl CopyQueue<SlowStorage> for SlowQueue {
    fn timeline(&self) -> &SlowTimeline {
        &self.timeline
    }

    fn submit(
        &mut self,
        storage: &SlowStorage,
        list: &CopyList,
        _: &[Wait<SlowTimeline>],
    ) -> Result<u64, StorageError> {
        self.inner.submit(&storage.0, list, &[])?;
        Ok(self.timeline.change(|progress| {
            progress.submitted += 1;
            progress.submitted
        }))
    }
}
