//! The back end: device pages are the stock runtime's dedicated allocations, and all others are plain
//! host memory.

use std::cell::{RefCell, RefMut};
use std::collections::HashMap;
use std::fmt;

use cubecl_runtime::server::{BufferBinding, IoError, ServerError};
use restow::Memory;
use restow::storage::host::{HostMapping, HostMappingMut, HostStorage};
use restow::storage::{
    InOrderTimeline, Limits, Page, PageId, PageRequest, Storage, StorageError, StorageRange,
};

use crate::kernels::UNIT_BYTES;
use crate::stock::{Stock, slice};

/// The ids of host pages count up from 0, and those of device pages from here.
const FIRST_DEVICE_PAGE: u64 = 1 << 62;

/// The back end of the [`Manager`](restow::Manager) that serves a CubeCL device. The buffer of a device
/// page is a binding of the stock runtime's. A page in host memory has none.
pub struct Pages {
    stock: Stock,
    limits: Limits,
    on_device: HashMap<PageId, BufferBinding>,
    next_page: u64,
    /// A copy queue maps these while it only borrows the back end.
    on_host: RefCell<HostStorage>,
}

impl Pages {
    pub(crate) fn new(stock: Stock) -> Self {
        let memory = &stock.client.properties().memory;
        let alignment = memory.alignment.max(UNIT_BYTES);
        let mut limits = Limits::new(alignment, memory.max_page_size / alignment * alignment);
        // A copy binds its ranges, as any kernel does.
        limits.copy_alignment = alignment;
        limits.plain_readback = true;
        let on_host = RefCell::new(HostStorage::with_limits(limits.clone()));
        limits.capacity = memory.max_memory();
        Self { stock, limits, on_device: HashMap::new(), next_page: FIRST_DEVICE_PAGE, on_host }
    }

    /// A range as the stock runtime knows it, unless it is in host memory.
    pub(crate) fn place(&self, range: StorageRange) -> Option<BufferBinding> {
        self.on_device.get(&range.page).map(|page| slice(page, range.offset..range.end()))
    }

    pub(crate) fn host(&self) -> RefMut<'_, HostStorage> {
        self.on_host.borrow_mut()
    }

    fn host_of(&self, range: StorageRange) -> Result<RefMut<'_, HostStorage>, StorageError> {
        if self.on_device.contains_key(&range.page) {
            return Err(StorageError::Unsupported("mapping device memory"));
        }
        Ok(self.host())
    }
}

impl Storage for Pages {
    type Buffer = Option<BufferBinding>;
    type Timeline = InOrderTimeline;
    type Mapping = HostMapping;
    type MappingMut = HostMappingMut;

    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn allocate(&mut self, request: &PageRequest) -> Result<Page, StorageError> {
        if request.memory != Memory::Device {
            return self.host().allocate(request);
        }
        request.check(&self.limits)?;
        if request.size > request.room {
            return Err(StorageError::OutOfMemory);
        }
        let page = self.stock.allocate_page(request.size).map_err(storage_error)?;
        let id = PageId(self.next_page);
        self.next_page += 1;
        self.on_device.insert(id, page);
        Ok(Page::new(id, request.size))
    }

    fn release(&mut self, page: PageId) {
        match self.on_device.remove(&page) {
            Some(_) => self.stock.note_dropped_page(),
            None => self.host().release(page),
        }
    }

    fn buffer(&self, page: PageId) -> Option<Self::Buffer> {
        let on_host = || self.host().buffer(page).map(|_| None);
        self.on_device.get(&page).cloned().map(Some).or_else(on_host)
    }

    fn map(&mut self, range: StorageRange) -> Result<HostMapping, StorageError> {
        self.host_of(range)?.map(range)
    }

    fn map_mut(&mut self, range: StorageRange) -> Result<HostMappingMut, StorageError> {
        self.host_of(range)?.map_mut(range)
    }
}

impl fmt::Debug for Pages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pages").field("limits", &self.limits).finish_non_exhaustive()
    }
}

pub(crate) fn storage_error(error: ServerError) -> StorageError {
    match error {
        _ if error.is_device_poisoned() => StorageError::DeviceLost,
        // No page is over the runtime's limit, so one that is called too big found no room.
        ServerError::Io(IoError::OutOfMemory { .. } | IoError::BufferTooBig { .. }) => {
            StorageError::OutOfMemory
        }
        other => StorageError::Driver(other.to_string()),
    }
}
