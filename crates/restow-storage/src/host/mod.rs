//! A back end in host memory, for machines with no GPU, examples and tests.
//!
//! Every page can be mapped, and copies run before `submit` returns. Safe code cannot make it
//! unsound: a mapping keeps its page's memory, and a mapping or copy that would alias one is refused.

mod block;
mod timeline;

use alloc::sync::Arc;
use core::ops::{Deref, DerefMut};
use core::time::Duration;

use block::Block;
pub use timeline::HostTimeline;

use crate::ledger::{Ledger, NO_PAGE, check_mapping};
use crate::lock::Lock;
use crate::packing::{PackJob, PackSubmission};
use crate::{
    CopyList, CopyQueue, Lease, Leases, Limits, MappingMut, Page, PageId, PageRequest, Probe,
    QueueLock, Storage, StorageError, StorageRange, Wait,
};

/// Pages from the global allocator. A large page costs nothing until it is touched, and one that the
/// allocator refuses gives [`StorageError::OutOfMemory`]. It has no arena or span.
#[derive(Debug)]
pub struct HostStorage {
    ledger: Ledger<Arc<Block>>,
    leases: Leases,
    /// Held while copying, since queues on several threads may share one storage.
    copying: Lock<()>,
}

impl HostStorage {
    /// Host memory with [`default_limits`](Self::default_limits).
    pub fn new() -> Self {
        Self::with_limits(Self::default_limits())
    }

    /// Host memory that holds at most `capacity` bytes, of all kinds together.
    pub fn with_capacity(capacity: u64) -> Self {
        Self::with_limits(Limits { capacity: Some(capacity), ..Self::default_limits() })
    }

    /// Host memory that enforces `limits`, less any arena or span.
    pub fn with_limits(limits: Limits) -> Self {
        let ledger = Ledger::new(Limits { arena: None, span: None, ..limits });
        Self { ledger, leases: Leases::new(), copying: Lock::new(()) }
    }

    /// The alignment and largest page of [`sim`](crate::sim), so that both give the same placements.
    pub fn default_limits() -> Limits {
        let limits = crate::sim::SimStorage::default_limits();
        Limits { maps_device_memory: true, arena: None, span: None, ..limits }
    }

    /// A new queue, with a timeline of its own.
    pub fn queue(&self) -> HostQueue {
        HostQueue { timeline: HostTimeline::new() }
    }

    /// A view of what this storage holds.
    pub fn probe(&self) -> Probe {
        self.ledger.probe.clone()
    }

    fn block(&self, page: PageId) -> &Block {
        &self.ledger.get(page).expect("the list was checked").data
    }

    fn mapping(
        &self,
        range: StorageRange,
        lease: fn(&Leases, StorageRange) -> Result<Lease, StorageError>,
    ) -> Result<HostMapping, StorageError> {
        let page = self.ledger.get(range.page).ok_or(NO_PAGE)?;
        check_mapping(&self.ledger.limits, range, page.size, page.memory)?;
        Ok(HostMapping { lease: lease(&self.leases, range)?, block: page.data.clone() })
    }
}

impl Default for HostStorage {
    fn default() -> Self {
        Self::new()
    }
}

impl Storage for HostStorage {
    type Buffer = PageId;
    type Timeline = HostTimeline;
    type Mapping = HostMapping;
    type MappingMut = HostMappingMut;

    fn limits(&self) -> &Limits {
        &self.ledger.limits
    }

    fn allocate(&mut self, request: &PageRequest) -> Result<Page, StorageError> {
        let alignment = self.ledger.limits.alignment;
        self.ledger.allocate(request, || Block::new(request.size, alignment).map(Arc::new))
    }

    fn release(&mut self, page: PageId) {
        self.ledger.release(page);
    }

    fn buffer(&self, page: PageId) -> Option<PageId> {
        self.ledger.get(page).map(|_| page)
    }

    fn headroom(&self) -> Option<u64> {
        self.ledger.headroom()
    }

    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>> {
        None
    }

    fn set_timeout(&mut self, _: Duration) {}

    fn map(&mut self, range: StorageRange) -> Result<HostMapping, StorageError> {
        self.mapping(range, Leases::read)
    }

    fn map_mut(&mut self, range: StorageRange) -> Result<HostMappingMut, StorageError> {
        self.mapping(range, Leases::write).map(HostMappingMut)
    }
}

/// Runs copies on the calling thread. It refuses a wait that has not passed with
/// [`StorageError::Invalid`], and a copy that conflicts with a mapping with [`StorageError::Mapped`].
#[derive(Debug)]
pub struct HostQueue {
    timeline: HostTimeline,
}

impl CopyQueue<HostStorage> for HostQueue {
    fn timeline(&self) -> &HostTimeline {
        &self.timeline
    }

    fn submit(
        &mut self,
        storage: &HostStorage,
        list: &CopyList,
        waits: &[Wait<HostTimeline>],
    ) -> Result<u64, StorageError> {
        storage.ledger.check(list)?;
        storage.leases.check(list)?;
        HostTimeline::check_passed(waits)?;
        let _copying = storage.copying.lock();
        for copy in list.copies() {
            let source = storage.block(copy.source.page).bytes(copy.source);
            let target = storage.block(copy.target.page).bytes(copy.target);
            // SAFETY: the check found the ranges of equal size and disjoint. No mapping conflicts
            // with them, none can be made while `storage` is borrowed, and the lock keeps out
            // other copies.
            unsafe { target.cast::<u8>().copy_from_nonoverlapping(source.cast(), source.len()) }
        }
        storage.ledger.count(list);
        Ok(self.timeline.advance())
    }

    fn start_packing(&mut self) -> Result<bool, StorageError> {
        Ok(true)
    }

    fn submit_packing(
        &mut self,
        storage: &HostStorage,
        jobs: &[PackJob],
        waits: &[Wait<HostTimeline>],
    ) -> Result<PackSubmission, StorageError> {
        storage.ledger.check_jobs(jobs)?;
        storage.leases.check_touches(jobs.iter().flat_map(PackJob::touches))?;
        HostTimeline::check_passed(waits)?;
        let _copying = storage.copying.lock();
        let bytes = |range: StorageRange| storage.block(range.page).bytes(range);
        let sizes = jobs.iter().filter_map(|job| {
            let (source, target) = job.source_and_target();
            // SAFETY: the check found the ranges disjoint. No mapping conflicts with them, none can
            // be made while `storage` is borrowed, and the lock keeps out other queues.
            unsafe { job.run_on(&*bytes(source), target.map_or(&mut [], |it| &mut *bytes(it))) }
        });
        storage.ledger.count_jobs(jobs);
        Ok(self.timeline.finished_packing(sizes.collect()))
    }
}

/// Bytes of a page, in place, for reading.
#[derive(Debug)]
pub struct HostMapping {
    lease: Lease,
    block: Arc<Block>,
}

impl Deref for HostMapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `self` keeps the block alive, and its lease keeps out every other writer.
        unsafe { &*self.block.bytes(self.lease.range()) }
    }
}

/// Bytes of a page, in place, for writing.
#[derive(Debug)]
pub struct HostMappingMut(HostMapping);

impl Deref for HostMappingMut {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for HostMappingMut {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: `self` keeps the block alive, and its lease is for writing, so the only one.
        unsafe { &mut *self.0.block.bytes(self.0.lease.range()) }
    }
}

impl MappingMut for HostMappingMut {
    fn finish(self) -> Result<(), StorageError> {
        Ok(())
    }
}
