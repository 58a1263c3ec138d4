//! The back end: device pages and arenas are the stock runtime's dedicated allocations, and all other
//! pages are host memory.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use cubecl_runtime::server::BufferBinding;
use restow::Memory;
use restow::storage::{
    InOrderTimeline, Limits, Page, PageId, PageRequest, QueueLock, Storage, StorageError,
    StorageRange,
};

use crate::host_pages::{HostPages, Mapped, MappedMut};
use crate::kernels::UNIT_BYTES;
use crate::link::{Arenas, Crossing, Direction};
use crate::stock::Stock;
use crate::stock_server::{slice, storage_error};

const NO_ARENAS: StorageError = StorageError::Unsupported("an arena on this runtime and device");

/// The back end of the [`Manager`](restow::Manager) that serves a CubeCL device. The buffer of a device
/// page is a binding of the stock runtime's. A page in host memory has none.
pub struct Pages {
    stock: Stock,
    limits: Limits,
    on_device: HashMap<PageId, BufferBinding>,
    on_host: HostPages,
    arenas: Option<Box<dyn Arenas>>,
    /// The pages on the device that are arenas.
    arena_pages: HashSet<PageId>,
    next_page: u64,
}

impl Pages {
    pub(crate) fn new(stock: Stock) -> Result<Self, StorageError> {
        let memory = &stock.client.properties().memory;
        let alignment = memory.alignment.max(UNIT_BYTES);
        let mut limits = Limits::new(alignment, memory.max_page_size / alignment * alignment);
        // A copy binds its ranges, as any kernel does.
        limits.copy_alignment = alignment;
        limits.plain_readback = true;
        limits.capacity = memory.max_memory();
        // The stock runtime binds no larger buffer.
        let arenas = stock.link.arenas(limits.max_page_size)?;
        limits.arena = arenas.as_ref().map(|it| it.limits());
        let (on_device, on_host, arena_pages) = Default::default();
        Ok(Self { stock, limits, on_device, on_host, arenas, arena_pages, next_page: 0 })
    }

    fn new_id(&mut self) -> PageId {
        self.next_page += 1;
        PageId(self.next_page - 1)
    }

    fn arena(&mut self, page: PageId) -> Result<(&mut dyn Arenas, &BufferBinding), StorageError> {
        let arenas = self.arenas.as_deref_mut().ok_or(NO_ARENAS)?;
        let binding = self.on_device.get(&page).filter(|_| self.arena_pages.contains(&page));
        Ok((arenas, binding.ok_or(StorageError::Invalid("no such arena"))?))
    }

    /// A range as the stock runtime knows it, unless it is in host memory.
    pub(crate) fn place(&self, range: StorageRange) -> Option<BufferBinding> {
        self.on_device.get(&range.page).map(|page| slice(page, range.offset..range.end()))
    }

    /// Hands a copy to the link.
    pub(crate) fn carry(&self, crossing: &Crossing) -> Result<(), StorageError> {
        drop(match crossing.direction {
            Direction::ToHost => self.on_host.leases.write(crossing.host)?,
            Direction::ToDevice => self.on_host.leases.read(crossing.host)?,
        });
        // SAFETY: the range could be leased, and bytes are always settled before they are mapped.
        unsafe { self.stock.link.carry(&self.stock, &self.on_host, crossing) }
    }

    pub(crate) fn read(&self, range: StorageRange) -> Result<Mapped, StorageError> {
        self.settle(range)?;
        // SAFETY: the range was just settled.
        unsafe { self.on_host.map(range) }
    }

    pub(crate) fn write(&self, range: StorageRange) -> Result<MappedMut, StorageError> {
        self.settle(range)?;
        // SAFETY: the range was just settled.
        unsafe { self.on_host.map_mut(range) }
    }

    fn settle(&self, range: StorageRange) -> Result<(), StorageError> {
        if self.on_device.contains_key(&range.page) {
            return Err(StorageError::Unsupported("mapping device memory"));
        }
        self.stock.link.settle(range)
    }
}

impl Storage for Pages {
    type Buffer = Option<BufferBinding>;
    type Timeline = InOrderTimeline;
    type Mapping = Mapped;
    type MappingMut = MappedMut;

    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn allocate(&mut self, request: &PageRequest) -> Result<Page, StorageError> {
        request.check(&self.limits)?;
        if request.size > request.room {
            return Err(StorageError::OutOfMemory);
        }
        let id = self.new_id();
        if request.memory == Memory::Device {
            self.on_device
                .insert(id, self.stock.allocate_page(request.size).map_err(storage_error)?);
        } else {
            self.on_host.all.insert(id, Arc::new(self.stock.link.allocate(request.size)?));
        }
        Ok(Page::new(id, request.size))
    }

    fn release(&mut self, page: PageId) {
        if self.arena_pages.contains(&page) {
            // If that fails the device is lost, and the arena stays here, unused.
            if self.shrink(page, 0).is_ok()
                && let Some((arenas, arena)) =
                    self.arenas.as_mut().zip(self.on_device.remove(&page))
            {
                self.arena_pages.remove(&page);
                arenas.release(arena);
            }
        } else if let Some(binding) = self.on_device.remove(&page) {
            self.stock.link.forget_on_device(&binding);
            self.stock.note_dropped_page();
        } else {
            self.stock.link.forget_on_host(page);
            self.on_host.all.remove(&page);
        }
    }

    fn buffer(&self, page: PageId) -> Option<Self::Buffer> {
        let on_host = || self.on_host.all.get(&page).map(|_| None);
        self.on_device.get(&page).cloned().map(Some).or_else(on_host)
    }

    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>> {
        None
    }

    fn set_timeout(&mut self, _: Duration) {}

    fn map(&mut self, range: StorageRange) -> Result<Mapped, StorageError> {
        self.read(range)
    }

    fn map_mut(&mut self, range: StorageRange) -> Result<MappedMut, StorageError> {
        self.write(range)
    }

    fn create_arena(&mut self) -> Result<Page, StorageError> {
        let arena = self.arenas.as_mut().ok_or(NO_ARENAS)?.create(&self.stock)?;
        let id = self.new_id();
        self.on_device.insert(id, arena);
        self.arena_pages.insert(id);
        Ok(Page::new(id, 0))
    }

    fn grow(&mut self, arena: PageId, pieces: &[u64]) -> Result<(), StorageError> {
        self.stock.wait_for_dropped_pages().map_err(storage_error)?;
        self.arena(arena).and_then(|(arenas, arena)| arenas.grow(arena, pieces))
    }

    fn shrink(&mut self, arena: PageId, size: u64) -> Result<(), StorageError> {
        // The manager takes work for done once it is handed over, but nothing keeps these bytes alive.
        self.stock.drain()?;
        let (arenas, arena) = self.arena(arena)?;
        // SAFETY: all work has finished.
        unsafe { arenas.shrink(arena, size) }
    }
}

impl fmt::Debug for Pages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pages").field("limits", &self.limits).finish_non_exhaustive()
    }
}
