//! The back end: device pages are the stock runtime's dedicated allocations, and all others are host
//! memory.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use cubecl_runtime::server::BufferBinding;
use restow::Memory;
use restow::storage::{
    InOrderTimeline, Limits, Page, PageId, PageRequest, Storage, StorageError, StorageRange,
};

use crate::host_pages::{HostPages, Mapped, MappedMut};
use crate::kernels::UNIT_BYTES;
use crate::link::{Crossing, Direction};
use crate::stock::{Stock, slice, storage_error};

/// The back end of the [`Manager`](restow::Manager) that serves a CubeCL device. The buffer of a device
/// page is a binding of the stock runtime's. A page in host memory has none.
pub struct Pages {
    stock: Stock,
    limits: Limits,
    on_device: HashMap<PageId, BufferBinding>,
    on_host: HostPages,
    next_page: u64,
}

impl Pages {
    pub(crate) fn new(stock: Stock) -> Self {
        let memory = &stock.client.properties().memory;
        let alignment = memory.alignment.max(UNIT_BYTES);
        let mut limits = Limits::new(alignment, memory.max_page_size / alignment * alignment);
        // A copy binds its ranges, as any kernel does.
        limits.copy_alignment = alignment;
        limits.plain_readback = true;
        limits.capacity = memory.max_memory();
        let (on_device, on_host) = Default::default();
        Self { stock, limits, on_device, on_host, next_page: 0 }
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
        let id = PageId(self.next_page);
        if request.memory == Memory::Device {
            self.on_device
                .insert(id, self.stock.allocate_page(request.size).map_err(storage_error)?);
        } else {
            self.on_host.all.insert(id, Arc::new(self.stock.link.allocate(request.size)?));
        }
        self.next_page += 1;
        Ok(Page::new(id, request.size))
    }

    fn release(&mut self, page: PageId) {
        if let Some(binding) = self.on_device.remove(&page) {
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

    fn map(&mut self, range: StorageRange) -> Result<Mapped, StorageError> {
        self.read(range)
    }

    fn map_mut(&mut self, range: StorageRange) -> Result<MappedMut, StorageError> {
        self.write(range)
    }
}

impl fmt::Debug for Pages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pages").field("limits", &self.limits).finish_non_exhaustive()
    }
}
