//! Pages: on the device or pinned on the host, alone, in a shared block, or as an arena.
//!
//! Nothing is cached. Memory goes back to the driver with the last page or mapping that holds it.

use std::collections::BTreeMap;
use std::sync::{Arc, RwLockWriteGuard};
use std::time::Duration;

use restow_storage::packing::PackJob;
use restow_storage::parts::{Allocated, SharedBlocks, Touch, UnfinishedCopies};
use restow_storage::{
    ArenaLimits, CopyList, Leases, Limits, Memory, Page, PageId, PageRequest, QueueLock,
    SpillQueues, Storage, StorageError, StorageRange, Timeline,
};

use crate::arena::Arena;
use crate::mapping::{Place, address_of};
use crate::memory::DriverMemory;
use crate::pieces::Pieces;
use crate::side::Side;
use crate::spans::{SharedSpans, Spans};
use crate::timeline::PATIENCE;
use crate::{CudaDevice, CudaMapping, CudaMappingMut, CudaTimeline, PeerAccess, SpanMap, require};

/// What `cudaMalloc` promises, and so what kernels and libraries expect.
const ALIGNMENT: u64 = 256;
const NO_PAGE: StorageError = StorageError::Invalid("no such page");
const NO_ARENAS: StorageError = StorageError::Unsupported("an arena without virtual memory");
const NO_SPANS: StorageError = StorageError::Unsupported("a span without virtual memory");
/// A span has this many times the device's memory in addresses, so that trimming leaves it long gaps.
const SPAN_TIMES: u64 = 4;

/// restow's [`Storage`] on a CUDA device. A page's buffer is its `CUdeviceptr`.
///
/// [`Memory::Device`] cannot be mapped. Every other kind is pinned host memory, which kernels can
/// also reach at its address.
///
/// Releasing and shrinking never wait for the device, and work that still touches the memory faults.
/// Where the driver has no virtual memory, it can free only by waiting for all running work. A page
/// that is released while a stream is busy then stays until a later release finds them all idle, or
/// until the next such page is made, which waits.
///
/// Dropping the storage waits for all that was submitted through the device's streams. If that has not
/// ended within the timeout, the pages are leaked instead.
#[derive(Debug)]
pub struct CudaStorage {
    pages: BTreeMap<PageId, Entry>,
    blocks: SharedBlocks<DriverMemory>,
    spans: Option<SharedSpans>,
    /// Where the pieces of spans lie.
    span_side: Side,
    leases: Leases,
    /// The submitted copies to and from host memory, each noted as a [`host_touch`].
    pub(crate) host_copies: UnfinishedCopies<CudaTimeline>,
    last_id: u64,
    limits: Limits,
    timeout: Duration,
    pub(crate) device: CudaDevice,
}

#[derive(Debug)]
enum Entry {
    Plain { size: u64, memory: Memory, place: Arc<Place> },
    Arena(Box<Arena>),
    SpanOrView { address: u64, size: u64 },
    Adopted { address: u64, size: u64 },
}

impl Entry {
    fn size(&self) -> u64 {
        match self {
            Self::Plain { size, .. }
            | Self::SpanOrView { size, .. }
            | Self::Adopted { size, .. } => *size,
            Self::Arena(arena) => arena.size(),
        }
    }

    fn start(&self) -> (u64, Side) {
        match self {
            Self::Plain { memory, place, .. } => (address_of(place), side(*memory)),
            Self::Arena(arena) => (arena.address(), Side::Device),
            Self::SpanOrView { address, .. } | Self::Adopted { address, .. } => {
                (*address, Side::Device)
            }
        }
    }
}

fn side(memory: Memory) -> Side {
    if memory == Memory::Device { Side::Device } else { Side::Host }
}

/// A read or write of host memory. It is named by address, as if all addresses were one page, because a
/// release does not wait for copies, and a new page may then get the same bytes.
pub(crate) fn host_touch(address: u64, size: u64, writes: bool) -> Touch {
    Touch { range: StorageRange::new(PageId(0), address, size), writes }
}

impl CudaDevice {
    /// A storage with no pages. Allocates no memory.
    pub fn storage(&self) -> CudaStorage {
        CudaStorage::new(self, Side::Device)
    }

    /// A storage whose pieces suit a [pager](crate::CudaPaging) that will hold up to `limit` bytes.
    pub fn storage_for_paging(&self, limit: u64) -> CudaStorage {
        let mut storage = self.storage();
        storage.limits.standard_piece = Some(restow_storage::paging::standard_piece(limit));
        storage.spans.iter().for_each(|spans| spans.write().lies_high = true);
        storage
    }

    /// A storage whose spans and pages all lie in host memory, which kernels reach over the link. It has
    /// no arenas, and no [spans](restow_storage::Limits::span) if the driver cannot put those on the host.
    pub fn storage_on_host(&self) -> CudaStorage {
        CudaStorage::new(self, Side::Host)
    }
}

impl CudaStorage {
    fn new(device: &CudaDevice, span_side: Side) -> Self {
        let capacity = device.0.capacity;
        let mut limits = Limits::new(ALIGNMENT, capacity - capacity % ALIGNMENT);
        limits.capacity = Some(capacity);
        limits.plain_readback = true;
        if let Some(Pieces { unit, .. }) = device.pieces(Side::Device) {
            (limits.min_page_size, limits.page_granularity) = (unit, unit);
            let arena = ArenaLimits::new(unit, capacity.next_multiple_of(unit));
            limits.arena = (span_side == Side::Device).then_some(arena);
            limits.prefers_arena = limits.arena.is_some();
        }
        let pieces = device.pieces(span_side);
        limits.span = pieces.map(|Pieces { unit, .. }| {
            ArenaLimits::new(unit, capacity.next_multiple_of(unit) * SPAN_TIMES)
        });
        Self {
            spans: pieces.map(|pieces| SharedSpans::new(Spans::new(device, pieces))),
            span_side,
            pages: BTreeMap::new(),
            blocks: SharedBlocks::new(limits.min_page_size),
            leases: Leases::new(),
            host_copies: UnfinishedCopies::default(),
            last_id: 0,
            limits,
            timeout: PATIENCE,
            device: device.clone(),
        }
    }

    /// The way to open its spans to other devices, once a manager has taken it. `None` if it has none.
    pub fn peer_access(&self) -> Option<PeerAccess> {
        self.spans.clone().map(PeerAccess)
    }

    /// The way to learn what lies behind its spans and views, once a manager has taken the storage.
    /// `None` if it has none.
    pub fn span_map(&self) -> Option<SpanMap> {
        self.spans.clone().map(SpanMap)
    }

    /// Makes a page of device memory that another runtime owns, so that copies can name it. Releasing the
    /// page frees nothing.
    ///
    /// # Safety
    /// `size` bytes from `address` are device memory of this context. They stay allocated until the page
    /// is released and its copies have finished.
    pub unsafe fn adopt(&mut self, address: u64, size: u64) -> PageId {
        let id = PageId(self.new_id());
        self.pages.insert(id, Entry::Adopted { address, size });
        id
    }

    fn spans(&self) -> Result<RwLockWriteGuard<'_, Spans>, StorageError> {
        self.device.context().alive()?;
        Ok(self.spans.as_ref().ok_or(NO_SPANS)?.write())
    }

    /// Checks every rule that `list` must keep.
    pub(crate) fn check(&self, list: &CopyList) -> Result<(), StorageError> {
        self.device.context().alive()?;
        list.check(&self.limits, |page| self.pages.get(&page).map(Entry::size))?;
        self.check_touches(|| list.copies().iter().flat_map(Touch::of_copy))
    }

    pub(crate) fn check_jobs(&self, jobs: &[PackJob]) -> Result<(), StorageError> {
        self.device.context().alive()?;
        let on_device = |page| self.pages.get(&page).filter(|it| it.start().1 == Side::Device);
        jobs.iter().try_for_each(|job| job.check(|page| on_device(page).map(Entry::size)))?;
        self.check_touches(|| jobs.iter().flat_map(PackJob::touches))
    }

    /// Checks that ranges within their pages have memory behind them, and that no mapping forbids them.
    fn check_touches<I: Iterator<Item = Touch>>(
        &self,
        touches: impl Fn() -> I,
    ) -> Result<(), StorageError> {
        if let Some(spans) =
            self.spans.as_ref().map(SharedSpans::read).filter(|spans| !spans.is_empty())
        {
            let is_backed = touches().all(|touch| spans.is_usable(touch.range));
            require(is_backed, "a range has no memory behind it")?;
        }
        self.leases.check_touches(touches())
    }

    /// The address of a checked range, and the side that it is on.
    pub(crate) fn locate(&self, range: StorageRange) -> (u64, Side) {
        let (start, side) = self.pages[&range.page].start();
        (start + range.offset, side)
    }

    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// The place of a range on the host, once no copy would race with the mapping.
    fn quiet_place(&self, range: StorageRange, writes: bool) -> Result<Arc<Place>, StorageError> {
        self.device.context().alive()?;
        let entry = self.pages.get(&range.page).ok_or(NO_PAGE)?;
        require(range.end() <= entry.size(), "a mapping leaves its page")?;
        let (Entry::Plain { place, .. }, (start, Side::Host)) = (entry, entry.start()) else {
            return Err(StorageError::Unsupported("mapping device memory"));
        };
        let touch = host_touch(start + range.offset, range.size, writes);
        for point in self.host_copies.points_before(touch) {
            point.timeline.wait(point.value, self.timeout)?;
        }
        Ok(place.clone())
    }

    fn arena(&mut self, page: PageId) -> Result<&mut Arena, StorageError> {
        self.device.context().alive()?;
        self.limits.arena.ok_or(NO_ARENAS)?;
        match self.pages.get_mut(&page).ok_or(NO_PAGE)? {
            Entry::Arena(arena) => Ok(arena),
            _ => Err(StorageError::Invalid("the page is not an arena")),
        }
    }
}

impl Storage for CudaStorage {
    type Buffer = u64;
    type Timeline = CudaTimeline;
    type Mapping = CudaMapping;
    type MappingMut = CudaMappingMut;

    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn allocate(&mut self, request: &PageRequest) -> Result<Page, StorageError> {
        self.device.context().alive()?;
        request.check(&self.limits)?;
        let mut request = *request;
        if self.span_side == Side::Host && request.memory == Memory::Device {
            request.memory = Memory::Readback;
        }
        let id = PageId(self.new_id());
        let place = self.blocks.place(id, &request, |size| {
            let memory = DriverMemory::new(&self.device, side(request.memory), size, request.room)?;
            Ok(Allocated { size: memory.size(), memory, is_dedicated: false })
        })?;
        let page = Page::shared(id, place.backing());
        self.pages.insert(id, Entry::Plain { size: request.size, memory: request.memory, place });
        Ok(page)
    }

    fn release(&mut self, page: PageId) {
        if let Some(Entry::Plain { place, .. }) = self.pages.remove(&page) {
            self.blocks.release(place);
        }
        self.spans.iter().for_each(|spans| spans.write().release(page));
        let shared = &self.device.0;
        if !shared.deferred.is_empty() && shared.timelines.drain(Duration::ZERO) {
            shared.deferred.run_unless_postponed();
        }
    }

    fn buffer(&self, page: PageId) -> Option<u64> {
        Some(self.pages.get(&page)?.start().0)
    }

    fn device_address(&self, page: PageId) -> Option<u64> {
        self.buffer(page)
    }

    fn headroom(&self) -> Option<u64> {
        // The device's free memory does not limit pieces that lie on the host, or that start vacant.
        let spans = self.spans.as_ref().map(SharedSpans::read);
        let (is_paged, room) = spans.map_or((false, u64::MAX), |it| (it.is_paged, it.bytes.room()));
        let is_limited = self.span_side == Side::Device && !is_paged;
        Some(is_limited.then(|| self.device.free_bytes().ok())??.min(room))
    }

    fn spill_queues(&self) -> Result<Option<SpillQueues<Self>>, StorageError> {
        Ok(Some(self.device.spill_queues()?.map(|queue| Box::new(queue) as _)))
    }

    fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>> {
        None
    }

    fn map(&mut self, range: StorageRange) -> Result<CudaMapping, StorageError> {
        let (place, lease) = (self.quiet_place(range, false)?, self.leases.read(range)?);
        // SAFETY: `quiet_place` has checked the range, and waited for the copies that write it.
        Ok(unsafe { CudaMapping::new(place, lease) })
    }

    fn map_mut(&mut self, range: StorageRange) -> Result<CudaMappingMut, StorageError> {
        let (place, lease) = (self.quiet_place(range, true)?, self.leases.write(range)?);
        // SAFETY: `quiet_place` has checked the range, and waited for the copies that touch it.
        Ok(unsafe { CudaMappingMut::new(CudaMapping::new(place, lease)) })
    }

    fn create_arena(&mut self) -> Result<Page, StorageError> {
        self.device.context().alive()?;
        let (pieces, limits) =
            self.device.pieces(Side::Device).zip(self.limits.arena).ok_or(NO_ARENAS)?;
        let arena = Arena::new(&self.device, pieces, limits.max_size)?;
        let id = PageId(self.new_id());
        self.pages.insert(id, Entry::Arena(Box::new(arena)));
        Ok(Page::new(id, 0))
    }

    fn grow(&mut self, arena: PageId, pieces: &[u64]) -> Result<(), StorageError> {
        self.arena(arena)?.grow(pieces)
    }

    fn shrink(&mut self, arena: PageId, size: u64) -> Result<(), StorageError> {
        self.arena(arena)?.shrink(size)
    }

    fn create_span(&mut self) -> Result<Page, StorageError> {
        let (id, size) = (PageId(self.new_id()), self.limits.span.ok_or(NO_SPANS)?.max_size);
        let address = self.spans()?.add_span(id, size)?;
        self.pages.insert(id, Entry::SpanOrView { address, size });
        Ok(Page::new(id, 0))
    }

    fn add_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        self.spans()?.add_piece(&self.device.context().enter()?, piece)
    }

    fn remove_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        self.spans()?.remove_piece(&self.device.context().enter()?, piece)
    }

    fn create_view(&mut self, pieces: &[StorageRange]) -> Result<Page, StorageError> {
        let id = PageId(self.new_id());
        let (address, size) = self.spans()?.add_view(id, pieces)?;
        self.pages.insert(id, Entry::SpanOrView { address, size });
        Ok(Page::new(id, 0))
    }
}

impl Drop for CudaStorage {
    fn drop(&mut self) {
        if !self.pages.is_empty() && !self.device.0.timelines.drain(self.timeout) {
            std::mem::forget(std::mem::take(&mut self.pages));
        }
        if let Some(spans) = &self.spans {
            self.pages.keys().for_each(|&page| spans.write().release(page));
        }
    }
}
