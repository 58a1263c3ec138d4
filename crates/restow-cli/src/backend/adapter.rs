//! A back end as the command hands it to the manager: its limits can be lowered, and work that the
//! verifier has put off runs before anything copies, maps or releases memory.
//!
//! The manager sees none of that work. It makes the same decisions, and so the same figures, with
//! `--verify` as without.

use std::sync::Arc;
use std::time::Duration;

use restow::storage::packing::{PackJob, PackSubmission};
use restow::storage::{
    CopyList, CopyQueue, Limits, Page, PageId, PageRequest, QueueLock, Storage, StorageError,
    StorageRange, Wait,
};

/// Returns once no work of the verifier's is waiting or running.
pub(crate) type Settle = Arc<dyn Fn() + Send + Sync>;

pub(crate) struct Adapted<S> {
    inner: S,
    pub(crate) limits: Limits,
    pub(crate) settle: Settle,
}

impl<S: Storage> Adapted<S> {
    pub(crate) fn new(inner: S) -> Self {
        Self { limits: inner.limits().clone(), inner, settle: Arc::new(|| {}) }
    }

    pub(crate) fn settle_with(&mut self, settle: impl Fn() + Send + Sync + 'static) {
        self.settle = Arc::new(settle);
    }

    fn settled(&mut self) -> &mut S {
        (self.settle)();
        &mut self.inner
    }
}

impl<S> Drop for Adapted<S> {
    /// The pages that are left go with the back end.
    fn drop(&mut self) {
        (self.settle)();
    }
}

impl<S: Storage> Storage for Adapted<S> {
    type Buffer = S::Buffer;
    type Timeline = S::Timeline;
    type Mapping = S::Mapping;
    type MappingMut = S::MappingMut;

    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn allocate(&mut self, request: &PageRequest) -> Result<Page, StorageError> {
        self.inner.allocate(request)
    }

    fn release(&mut self, page: PageId) {
        self.settled().release(page);
    }

    fn buffer(&self, page: PageId) -> Option<S::Buffer> {
        self.inner.buffer(page)
    }

    fn device_address(&self, page: PageId) -> Option<u64> {
        self.inner.device_address(page)
    }

    fn headroom(&self) -> Option<u64> {
        self.inner.headroom()
    }

    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>> {
        self.inner.queue_lock()
    }

    fn binds_after(&self, timeline: &S::Timeline) -> bool {
        self.inner.binds_after(timeline)
    }

    fn set_timeout(&mut self, timeout: Duration) {
        self.inner.set_timeout(timeout);
    }

    fn map(&mut self, range: StorageRange) -> Result<S::Mapping, StorageError> {
        self.settled().map(range)
    }

    fn map_mut(&mut self, range: StorageRange) -> Result<S::MappingMut, StorageError> {
        self.settled().map_mut(range)
    }

    fn create_arena(&mut self) -> Result<Page, StorageError> {
        self.inner.create_arena()
    }

    fn grow(&mut self, arena: PageId, pieces: &[u64]) -> Result<(), StorageError> {
        self.inner.grow(arena, pieces)
    }

    fn shrink(&mut self, arena: PageId, size: u64) -> Result<(), StorageError> {
        self.settled().shrink(arena, size)
    }

    fn create_span(&mut self) -> Result<Page, StorageError> {
        self.inner.create_span()
    }

    fn add_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        self.inner.add_piece(piece)
    }

    fn remove_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        self.settled().remove_piece(piece)
    }

    fn create_view(&mut self, pieces: &[StorageRange]) -> Result<Page, StorageError> {
        self.inner.create_view(pieces)
    }
}

pub(crate) struct AdaptedQueue<Q>(pub(crate) Q);

impl<S: Storage, Q: CopyQueue<S>> CopyQueue<Adapted<S>> for AdaptedQueue<Q> {
    fn timeline(&self) -> &S::Timeline {
        self.0.timeline()
    }

    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>> {
        self.0.queue_lock()
    }

    fn submit(
        &mut self,
        storage: &Adapted<S>,
        list: &CopyList,
        waits: &[Wait<S::Timeline>],
    ) -> Result<u64, StorageError> {
        (storage.settle)();
        self.0.submit(&storage.inner, list, waits)
    }

    fn start_packing(&mut self) -> Result<bool, StorageError> {
        self.0.start_packing()
    }

    fn submit_packing(
        &mut self,
        storage: &Adapted<S>,
        jobs: &[PackJob],
        waits: &[Wait<S::Timeline>],
    ) -> Result<PackSubmission, StorageError> {
        (storage.settle)();
        self.0.submit_packing(&storage.inner, jobs, waits)
    }
}
