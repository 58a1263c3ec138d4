//! A manager on the reordering device, which must stay clean.

use std::sync::Arc;
use std::time::Duration;

use restow::storage::reorder::{
    Commands, Options, ReorderDevice, ReorderQueue, ReorderStorage, ReorderTimeline,
};
use restow::storage::sim::SimStorage;
use restow::storage::{
    Limits, NoMapping, Page, PageId, PageRequest, QueueLock, Storage, StorageError, StorageRange,
};
use restow::{Access, Batch, Config, Handle, Manager, Request, Stream};
use restow_tests::{Journal, pattern};

pub(crate) const KIB: u64 = 1 << 10;
pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;

pub(crate) struct Rig {
    pub(crate) manager: Manager<ReorderStorage>,
    pub(crate) queue: ReorderQueue,
    pub(crate) device: ReorderDevice,
    pub(crate) journal: Journal,
}

/// A stream on a device queue of its own.
pub(crate) struct Lane {
    pub(crate) stream: Stream,
    pub(crate) timeline: ReorderTimeline,
    queue: ReorderQueue,
}

/// The bytes that [`Rig::filled`] gives an allocation.
pub(crate) fn own_bytes(handle: &Handle, size: u64) -> Vec<u8> {
    pattern(handle.id().get(), size)
}

impl Rig {
    pub(crate) fn new(config: Config) -> Self {
        Self::on(Options::new(), config)
    }

    pub(crate) fn on(options: Options, config: Config) -> Self {
        Self::with(options, config, false)
    }

    /// With queues for spilling, if it `works_ahead`.
    pub(crate) fn with(options: Options, config: Config, works_ahead: bool) -> Self {
        let storage = ReorderStorage::with_options(options);
        let (queue, device) = (storage.queue(), storage.device());
        let mut manager = Manager::new(storage, config).unwrap();
        if works_ahead {
            manager = manager.with_spill_queues(device.queue(), device.queue()).unwrap();
        }
        Self { journal: Journal::of(&manager), manager, queue, device }
    }

    pub(crate) fn lane(&self) -> Lane {
        let timeline = self.device.timeline();
        let stream = self.manager.stream(timeline.clone()).unwrap();
        Lane { stream, timeline, queue: self.device.queue() }
    }

    pub(crate) fn filled<'a>(&self, request: impl Into<Request<'a>>) -> Handle {
        let handle = self.manager.reserve(request).unwrap();
        self.fill(handle)
    }

    pub(crate) fn fill(&self, handle: Handle) -> Handle {
        let bytes = own_bytes(&handle, self.manager.size(&handle).unwrap());
        self.manager.write(&handle, 0, &bytes, &mut self.queue.clone()).unwrap();
        handle
    }

    #[track_caller]
    pub(crate) fn assert_intact(&self, handle: &Handle) {
        let mut bytes = vec![0; self.manager.size(handle).unwrap() as usize];
        self.manager.read(handle, 0, &mut bytes, &mut self.queue.clone()).unwrap();
        assert!(bytes == own_bytes(handle, bytes.len() as u64), "{handle:?} has lost bytes");
    }

    /// Work in `batch` that checks an allocation's own bytes, or writes them.
    pub(crate) fn work(&self, batch: &mut Batch, handle: &Handle, access: Access) -> Commands {
        let at = self.manager.resolve_in(batch, handle, access).unwrap();
        let (mut commands, bytes) = (Commands::new(), own_bytes(handle, at.size));
        match access {
            Access::Read => commands.expect(at.page, at.offset, bytes),
            _ => commands.write(at.page, at.offset, bytes),
        }
        commands
    }

    pub(crate) fn submit(&self, lane: &Lane, batch: Batch, commands: Commands) {
        let execute = |waits: &[_], signal: &_| lane.queue.execute(commands, waits, signal);
        self.manager.submit(batch, execute).unwrap();
    }

    /// Submits a batch with one piece of [work](Self::work).
    pub(crate) fn run(&self, lane: &Lane, handle: &Handle, access: Access) {
        let mut batch = self.manager.begin(&lane.stream).unwrap();
        let commands = self.work(&mut batch, handle, access);
        self.submit(lane, batch, commands);
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.manager.check_invariants();
            self.journal.assert_valid();
            self.device.finish();
            self.device.assert_clean();
        }
    }
}

/// A simulated device whose estimate of its free memory is lower than what it gives.
pub(crate) struct Understating {
    inner: SimStorage,
    estimate: u64,
}

impl Understating {
    pub(crate) fn new(estimate: u64) -> Self {
        Self { inner: SimStorage::new(), estimate }
    }
}

impl Storage for Understating {
    type Buffer = PageId;
    type Timeline = <SimStorage as Storage>::Timeline;
    type Mapping = NoMapping;
    type MappingMut = NoMapping;

    fn limits(&self) -> &Limits {
        self.inner.limits()
    }

    fn headroom(&self) -> Option<u64> {
        Some(self.estimate.saturating_sub(self.inner.probe().usage().held_bytes))
    }

    fn allocate(&mut self, request: &PageRequest) -> Result<Page, StorageError> {
        self.inner.allocate(request)
    }

    fn release(&mut self, page: PageId) {
        self.inner.release(page);
    }

    fn buffer(&self, page: PageId) -> Option<PageId> {
        self.inner.buffer(page)
    }

    fn create_span(&mut self) -> Result<Page, StorageError> {
        self.inner.create_span()
    }

    fn add_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        self.inner.add_piece(piece)
    }

    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>> {
        None
    }

    fn set_timeout(&mut self, _: Duration) {}

    fn map(&mut self, range: StorageRange) -> Result<NoMapping, StorageError> {
        self.inner.map(range)
    }

    fn map_mut(&mut self, range: StorageRange) -> Result<NoMapping, StorageError> {
        self.inner.map_mut(range)
    }

    fn create_arena(&mut self) -> Result<Page, StorageError> {
        self.inner.create_arena()
    }

    fn grow(&mut self, arena: PageId, pieces: &[u64]) -> Result<(), StorageError> {
        self.inner.grow(arena, pieces)
    }
}
