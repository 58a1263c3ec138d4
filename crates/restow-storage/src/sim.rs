//! A back end that holds no bytes and only counts, for measuring a workload of any size.
//!
//! It enforces its [`Limits`] and checks every copy list, so what runs here is legal on a device with
//! those limits. Every call takes constant time, but for that check.

pub use crate::NoMapping;
use alloc::sync::Arc;
use core::time::Duration;

use crate::host::HostTimeline;
use crate::ledger::Ledger;
use crate::lock::Lock;
use crate::packing::{Contents, PackJob, PackSubmission};
use crate::paging::standard_piece;
pub use crate::sim_paging::{SimFrame, SimPaging};
use crate::{
    ArenaLimits, CopyList, CopyQueue, Limits, Page, PageId, PageRequest, Probe, QueueLock, Storage,
    StorageError, StorageRange, Wait,
};

/// Pages, arenas and spans with nothing behind them. None can be mapped.
#[derive(Debug)]
pub struct SimStorage {
    limits: Limits,
    /// Shared with a pager.
    ledger: Arc<Lock<Ledger<()>>>,
    tells_headroom: bool,
    contents: Contents,
}

impl SimStorage {
    /// A device with [`default_limits`](Self::default_limits).
    pub fn new() -> Self {
        Self::with_limits(Self::default_limits())
    }

    /// A device that answers [`StorageError::OutOfMemory`] past `capacity` bytes, of all kinds together.
    pub fn with_capacity(capacity: u64) -> Self {
        Self::with_limits(Limits { capacity: Some(capacity), ..Self::default_limits() })
    }

    /// A device that enforces `limits`, capacity included.
    pub fn with_limits(limits: Limits) -> Self {
        let limits = Limits { maps_device_memory: false, plain_readback: true, ..limits };
        let ledger = Arc::new(Lock::new(Ledger::new(limits.clone())));
        Self { limits, ledger, tells_headroom: false, contents: Contents::default() }
    }

    /// Makes [`Storage::headroom`] tell what is left of the capacity, as a driver with a budget does.
    #[must_use]
    pub fn with_headroom(self) -> Self {
        Self { tells_headroom: true, ..self }
    }

    /// Makes every range pack as such contents do. By default nothing packs.
    #[must_use]
    pub fn with_contents(self, contents: Contents) -> Self {
        Self { contents, ..self }
    }

    /// Alignment 256, pages of up to 4,292,870,144 bytes and arena blocks of 64 KiB, as on an H100.
    /// There is no capacity, and an arena may reach 1 TiB. A span has 4 TiB, in blocks of 2 MiB.
    pub fn default_limits() -> Limits {
        let arena = Some(ArenaLimits::new(64 << 10, 1 << 40));
        let span = Some(ArenaLimits::new(2 << 20, 1 << 42));
        Limits { arena, span, plain_readback: true, ..Limits::new(256, 4_292_870_144) }
    }

    /// A new queue, with a timeline of its own.
    pub fn queue(&self) -> SimQueue {
        SimQueue { timeline: HostTimeline::new() }
    }

    /// Gives it the [pieces](standard_piece) that suit a pager which will hold up to `limit` bytes.
    #[must_use]
    pub fn for_paging(mut self, limit: u64) -> Self {
        self.limits.standard_piece = Some(standard_piece(limit));
        self
    }

    /// A pager's back end for the spans of this storage.
    pub fn paging(&self) -> SimPaging {
        SimPaging { ledger: self.ledger.clone(), contents: self.contents }
    }

    /// A view of what this storage holds.
    pub fn probe(&self) -> Probe {
        self.ledger.lock().probe.clone()
    }
}

impl Default for SimStorage {
    fn default() -> Self {
        Self::new()
    }
}

const NO_BYTES: StorageError =
    StorageError::Unsupported("mapping simulated memory, which has no bytes");

impl Storage for SimStorage {
    type Buffer = PageId;
    type Timeline = HostTimeline;
    type Mapping = NoMapping;
    type MappingMut = NoMapping;

    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn allocate(&mut self, request: &PageRequest) -> Result<Page, StorageError> {
        self.ledger.lock().allocate(request, || Ok(()))
    }

    fn release(&mut self, page: PageId) {
        self.ledger.lock().release(page);
    }

    fn buffer(&self, page: PageId) -> Option<PageId> {
        self.ledger.lock().get(page).map(|_| page)
    }

    fn device_address(&self, page: PageId) -> Option<u64> {
        self.ledger.lock().spans.address(page)
    }

    fn headroom(&self) -> Option<u64> {
        self.ledger.lock().headroom().filter(|_| self.tells_headroom)
    }

    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>> {
        None
    }

    fn set_timeout(&mut self, _: Duration) {}

    fn map(&mut self, _range: StorageRange) -> Result<NoMapping, StorageError> {
        Err(NO_BYTES)
    }

    fn map_mut(&mut self, _range: StorageRange) -> Result<NoMapping, StorageError> {
        Err(NO_BYTES)
    }

    fn create_arena(&mut self) -> Result<Page, StorageError> {
        self.ledger.lock().create_arena(())
    }

    fn grow(&mut self, arena: PageId, pieces: &[u64]) -> Result<(), StorageError> {
        self.ledger.lock().grow(arena, pieces)
    }

    fn shrink(&mut self, arena: PageId, size: u64) -> Result<(), StorageError> {
        self.ledger.lock().shrink(arena, size)
    }

    fn create_span(&mut self) -> Result<Page, StorageError> {
        self.ledger.lock().create_span(())
    }

    fn add_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        self.ledger.lock().add_piece(piece)
    }

    fn remove_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        self.ledger.lock().remove_piece(piece)
    }

    fn create_view(&mut self, pieces: &[StorageRange]) -> Result<Page, StorageError> {
        self.ledger.lock().create_view(pieces, ())
    }
}

/// Checks and counts copies, which finish at once. It refuses a wait that has not passed with
/// [`StorageError::Invalid`].
#[derive(Debug)]
pub struct SimQueue {
    timeline: HostTimeline,
}

impl CopyQueue<SimStorage> for SimQueue {
    fn timeline(&self) -> &HostTimeline {
        &self.timeline
    }

    fn submit(
        &mut self,
        storage: &SimStorage,
        list: &CopyList,
        waits: &[Wait<HostTimeline>],
    ) -> Result<u64, StorageError> {
        storage.ledger.lock().check(list)?;
        HostTimeline::check_passed(waits)?;
        storage.ledger.lock().count(list);
        Ok(self.timeline.advance())
    }

    fn start_packing(&mut self) -> Result<bool, StorageError> {
        Ok(true)
    }

    fn submit_packing(
        &mut self,
        storage: &SimStorage,
        jobs: &[PackJob],
        waits: &[Wait<HostTimeline>],
    ) -> Result<PackSubmission, StorageError> {
        storage.ledger.lock().check_jobs(jobs)?;
        HostTimeline::check_passed(waits)?;
        storage.ledger.lock().count_jobs(jobs);
        let sized = jobs.iter().filter(|job| job.finds_size());
        let sizes = sized.map(|job| storage.contents.packed_size(job.plain().size));
        Ok(self.timeline.finished_packing(sizes.collect()))
    }
}
