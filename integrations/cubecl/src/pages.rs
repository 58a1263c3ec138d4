//! The manager's storage. Device pages and arenas are allocations of the stock runtime's, and all other
//! pages are the [back end](crate::back_end)'s host memory.

use std::cell::Cell;
use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cubecl_runtime::server::BufferBinding;
use restow::Memory;
use restow::storage::packing::{PackJob, PackSubmission};
use restow::storage::{
    CopyList, Limits, Page, PageId, PageRequest, QueueLock, Storage, StorageCopy, StorageError,
    StorageRange,
};

use crate::back_end::SharedBackEnd;
use crate::kernels::UNIT_BYTES;
use crate::mapped::{Mapped, MappedMut};
use crate::order::{After, Clock, Lane};
use crate::stock::Stock;
use crate::stock_server::{slice, storage_error};

/// Device pages are numbered from here, so that host pages can keep the back end's own numbers.
const FIRST_DEVICE_PAGE: u64 = 1 << 63;
/// This fraction of the device is left to the stock runtime, for its kernels, uniforms and staging.
const STOCK_FRACTION: u64 = 128;
/// The manager asks for the free memory at each miss and fetch, and the driver takes several launches' time
/// to answer. So an answer serves for this long, unless restow's own pages change.
const HEADROOM_LIFE: Duration = Duration::from_millis(50);

/// The back end of the [`Manager`](restow::Manager) that serves a CubeCL device. The buffer of a device
/// page is a binding of the stock runtime's. A page in host memory has none.
pub struct Pages {
    back_end: SharedBackEnd,
    stock: Stock,
    limits: Limits,
    on_device: HashMap<PageId, DevicePage>,
    /// Released arenas, which have no memory. They are used again, since the stock runtime must not free them.
    spare_arenas: Vec<DevicePage>,
    next_page: u64,
    timeout: Duration,
    /// The driver's last answer, and when it was given.
    headroom: Cell<Option<(Instant, Option<u64>)>>,
}

struct DevicePage {
    binding: BufferBinding,
    /// The back end's name for it, if it has one.
    inner: Option<PageId>,
    is_arena: bool,
}

impl Pages {
    pub(crate) fn new(stock: Stock, back_end: SharedBackEnd) -> Self {
        let (memory, inner) = (&stock.client.properties().memory, back_end.lock().limits().clone());
        let alignment = memory.alignment.max(UNIT_BYTES).max(inner.alignment);
        let mut limits = Limits::new(alignment, memory.max_page_size / alignment * alignment);
        limits.round_pages(inner.small_page_granularity, inner.page_granularity);
        // A copy binds its ranges, as any kernel does.
        limits.copy_alignment = alignment;
        limits.plain_readback = true;
        limits.capacity = memory.max_memory().or(inner.capacity);
        limits.max_driver_allocations = inner.max_driver_allocations;
        (limits.arena, limits.prefers_arena) = (inner.arena, inner.prefers_arena);
        Self {
            back_end,
            stock,
            limits,
            on_device: HashMap::new(),
            spare_arenas: Vec::new(),
            next_page: FIRST_DEVICE_PAGE,
            timeout: Duration::MAX,
            headroom: Cell::new(None),
        }
    }

    fn add(&mut self, page: DevicePage, driver_size: u64) -> Page {
        let id = PageId(self.next_page);
        self.next_page += 1;
        self.on_device.insert(id, page);
        Page::new(id, driver_size)
    }

    /// The back end's name for an arena.
    fn arena(&self, page: PageId) -> Result<PageId, StorageError> {
        let arena = self.on_device.get(&page).filter(|it| it.is_arena);
        arena.and_then(|it| it.inner).ok_or(StorageError::Invalid("no such arena"))
    }

    pub(crate) fn is_on_device(range: StorageRange) -> bool {
        range.page.0 >= FIRST_DEVICE_PAGE
    }

    /// A range as the stock runtime knows it, unless it is in host memory.
    pub(crate) fn place(&self, range: StorageRange) -> Option<BufferBinding> {
        self.on_device.get(&range.page).map(|page| slice(&page.binding, range.offset..range.end()))
    }

    /// A range as the back end knows it.
    fn inner(&self, range: StorageRange) -> StorageRange {
        let page = self.on_device.get(&range.page).and_then(|it| it.inner);
        StorageRange { page: page.unwrap_or(range.page), ..range }
    }

    /// A list as the back end knows it.
    fn translated(&self, list: &CopyList) -> CopyList {
        let inner = |range| self.inner(range);
        let mut translated = CopyList::new();
        for wave in list.waves() {
            for copy in wave {
                translated
                    .push(StorageCopy { source: inner(copy.source), target: inner(copy.target) });
            }
            translated.barrier();
        }
        translated
    }

    /// Submits copies to a lane, and returns their value.
    pub(crate) fn cross(
        &self,
        lane: Lane,
        list: &CopyList,
        after: After,
    ) -> Result<u64, StorageError> {
        self.back_end.lock().cross(lane, &self.translated(list), after)
    }

    /// Has the back end run copies between device pages, or returns `None` to leave them to kernels.
    pub(crate) fn run_moves(&self, list: &CopyList) -> Option<Result<(), StorageError>> {
        let back_end = &mut *self.back_end.lock();
        back_end
            .wants_moves(list.copies().len())
            .then(|| back_end.run_moves(&self.translated(list)))
    }

    pub(crate) fn run_packing(&self, jobs: &[PackJob]) -> Result<PackSubmission, StorageError> {
        let inner = |range| self.inner(range);
        let translated = jobs.iter().map(|job| match *job {
            PackJob::Measure { plain } => PackJob::Measure { plain: inner(plain) },
            PackJob::Pack { plain, packed } => {
                PackJob::Pack { plain: inner(plain), packed: inner(packed) }
            }
            PackJob::Unpack { packed, plain } => {
                PackJob::Unpack { packed: inner(packed), plain: inner(plain) }
            }
        });
        self.back_end.lock().run_packing(&translated.collect::<Vec<_>>())
    }

    pub(crate) fn read(&self, range: StorageRange) -> Result<Mapped, StorageError> {
        self.back_end.lock().map(on_host(range)?)
    }

    pub(crate) fn write(&self, range: StorageRange) -> Result<MappedMut, StorageError> {
        self.back_end.lock().map_mut(on_host(range)?)
    }
}

fn on_host(range: StorageRange) -> Result<StorageRange, StorageError> {
    let refusal = StorageError::Unsupported("mapping device memory");
    if Pages::is_on_device(range) { Err(refusal) } else { Ok(range) }
}

impl Storage for Pages {
    type Buffer = Option<BufferBinding>;
    type Timeline = Clock;
    type Mapping = Mapped;
    type MappingMut = MappedMut;

    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn allocate(&mut self, request: &PageRequest) -> Result<Page, StorageError> {
        request.check(&self.limits)?;
        self.headroom.take();
        if request.memory != Memory::Device {
            return self.back_end.lock().allocate_on_host(request);
        }
        let driver_size = self.limits.driver_size(request.size);
        if driver_size > request.room {
            return Err(StorageError::OutOfMemory);
        }
        let (binding, inner) =
            self.back_end.lock().allocate_on_device(&self.stock, request.size)?;
        Ok(self.add(DevicePage { binding, inner, is_arena: false }, driver_size))
    }

    fn release(&mut self, page: PageId) {
        self.headroom.take();
        if self.arena(page).is_ok() {
            // If that fails the device is lost, and the arena stays here, unused.
            if self.shrink(page, 0).is_ok() {
                self.spare_arenas.extend(self.on_device.remove(&page));
            }
        } else if let Some(DevicePage { binding: _kept, inner, .. }) = self.on_device.remove(&page)
        {
            inner.into_iter().for_each(|inner| self.back_end.lock().release(inner));
            self.stock.note_dropped_page();
        } else if self.stock.order.finish_lanes(self.timeout) != Err(StorageError::TimedOut) {
            // The manager may have seen a copy end only through later work that was counted early.
            self.back_end.lock().release(page);
        }
    }

    fn buffer(&self, page: PageId) -> Option<Self::Buffer> {
        match self.on_device.get(&page) {
            Some(page) => Some(Some(page.binding.clone())),
            None => self.back_end.lock().has(page).then_some(None),
        }
    }

    fn headroom(&self) -> Option<u64> {
        let fresh = self.headroom.get().filter(|(asked, _)| asked.elapsed() < HEADROOM_LIFE);
        let (_, free) = fresh.unwrap_or_else(|| {
            // A released page counts as free only once the driver has it. A failure shows at the next call.
            _ = self.stock.wait_for_dropped_pages();
            let answer = (Instant::now(), self.back_end.lock().headroom());
            self.headroom.set(Some(answer));
            answer
        });
        Some(free?.saturating_sub(self.limits.capacity.unwrap_or(0) / STOCK_FRACTION))
    }

    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>> {
        None
    }

    fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
        self.back_end.lock().set_timeout(timeout);
    }

    fn map(&mut self, range: StorageRange) -> Result<Mapped, StorageError> {
        self.read(range)
    }

    fn map_mut(&mut self, range: StorageRange) -> Result<MappedMut, StorageError> {
        self.write(range)
    }

    fn create_arena(&mut self) -> Result<Page, StorageError> {
        let arena = match self.spare_arenas.pop() {
            Some(arena) => arena,
            None => {
                let (binding, inner) = self.back_end.lock().create_arena(&self.stock)?;
                DevicePage { binding, inner: Some(inner), is_arena: true }
            }
        };
        Ok(self.add(arena, 0))
    }

    fn grow(&mut self, arena: PageId, pieces: &[u64]) -> Result<(), StorageError> {
        let arena = self.arena(arena)?;
        self.headroom.take();
        self.stock.wait_for_dropped_pages().map_err(storage_error)?;
        self.back_end.lock().grow(arena, pieces)
    }

    fn shrink(&mut self, arena: PageId, size: u64) -> Result<(), StorageError> {
        let arena = self.arena(arena)?;
        self.headroom.take();
        // Work may have been counted early, and nothing else keeps these bytes alive for it.
        self.stock.order.drain(&self.stock, self.timeout)?;
        self.back_end.lock().shrink(arena, size)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        let mut arenas = std::mem::take(&mut self.spare_arenas);
        arenas.extend(self.on_device.extract_if(|_, page| page.is_arena).map(|(_, page)| page));
        let pages: Vec<_> = self.on_device.keys().copied().collect();
        pages.into_iter().for_each(|page| self.release(page));
        if !arenas.is_empty() {
            // Both the stock runtime and the back end would free them.
            std::mem::forget((arenas, self.back_end.clone()));
        }
    }
}

impl fmt::Debug for Pages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pages").field("limits", &self.limits).finish_non_exhaustive()
    }
}
