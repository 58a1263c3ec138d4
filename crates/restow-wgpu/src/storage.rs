//! Pages as wgpu buffers, and wgpu's rules as [`Limits`].
//!
//! No buffer stays mapped, since wgpu refuses all work on a mapped one. Mappings are bytes on the host.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use restow_storage::host::HostStorage;
use restow_storage::{
    Backing, CopyList, Leases, Limits, Memory, Page, PageId, PageRequest, QueueLock, Storage,
    StorageError, StorageRange,
};
use wgpu::BufferUsages;

use crate::mapping::{View, Words};
use crate::own_memory::{self, OwnMemory};
use crate::read_back::read_back;
use crate::{WgpuDevice, WgpuMapping, WgpuMappingMut, WgpuTimeline};

/// Longer than any driver's watchdog lets work run, so it ends only a wait that would never end.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(crate) struct PageBuffer {
    /// The only strong reference, so that a mapping can tell when its page is gone.
    pub(crate) buffer: Arc<wgpu::Buffer>,
    memory: Memory,
    /// What the host last wrote to an upload page, which spares each upload a wait for the device.
    shadow: Option<PageId>,
    /// Whether one of restow's copies has had it as a target. Its shadow is then no longer used.
    copied_into: AtomicBool,
}

impl PageBuffer {
    pub(crate) fn note_copied_into(&self) {
        self.copied_into.store(true, Ordering::Relaxed);
    }
}

/// A back end whose pages are wgpu buffers. It has no arena, no device addresses and no headroom.
///
/// Releasing a page destroys its buffer, whoever holds a clone, and gives its memory back to the driver.
/// Only read-back pages, which lie in host memory, come from the blocks of wgpu's own allocator.
///
/// Device memory cannot be mapped. A mapping for reading copies its range to the host. In read-back
/// memory that blocks while work touches any part of the page, and elsewhere until the queue is idle.
/// A [`WgpuMappingMut`] sends its bytes with `Queue::write_buffer`. In upload memory it starts with
/// what the host last wrote, so your own commands should only read that kind.
#[derive(Debug)]
pub struct WgpuStorage {
    device: WgpuDevice,
    limits: Limits,
    device_usage: BufferUsages,
    /// `None` on a graphics API where wgpu gives each buffer memory of its own.
    own_memory: Option<Box<dyn OwnMemory>>,
    pages: HashMap<PageId, PageBuffer>,
    last_id: u64,
    shadows: HostStorage,
    leases: Leases,
    timeout: Duration,
}

fn limits_of(device: &wgpu::Limits) -> Limits {
    let bindings =
        device.min_storage_buffer_offset_alignment.max(device.min_uniform_buffer_offset_alignment);
    let alignment = u64::from(bindings).max(wgpu::MAP_ALIGNMENT);
    let mut limits = Limits::new(alignment, device.max_buffer_size / alignment * alignment);
    limits.copy_alignment = wgpu::COPY_BUFFER_ALIGNMENT;
    limits.copies_within_page = false;
    limits.max_binding_size = device.max_storage_buffer_binding_size;
    limits.min_page_size = limits.min_page_size.min(limits.max_page_size);
    limits
}

impl WgpuDevice {
    /// A back end with no pages yet.
    pub fn storage(&self) -> WgpuStorage {
        WgpuStorage::new(self)
    }
}

impl WgpuStorage {
    fn new(device: &WgpuDevice) -> Self {
        let mut limits = limits_of(&device.raw().limits());
        let shadows = HostStorage::with_limits(limits.clone());
        Self {
            own_memory: own_memory::connect(device.raw(), &mut limits),
            device: device.clone(),
            device_usage: BufferUsages::STORAGE | BufferUsages::UNIFORM,
            pages: HashMap::new(),
            last_id: 0,
            shadows,
            leases: Leases::new(),
            timeout: DEFAULT_TIMEOUT,
            limits,
        }
    }

    /// Adds to the usage of later pages of device memory, which is storage, uniform and copies. If
    /// wgpu refuses the usage, each allocation fails with [`StorageError::Driver`].
    ///
    /// Pages with a usage for mapping or ray tracing come from the blocks of wgpu's own allocator, which
    /// restow cannot count. Request such a device with [`WgpuDevice::MEMORY_HINTS`].
    #[must_use]
    pub fn with_usage(mut self, usage: BufferUsages) -> Self {
        self.device_usage |= usage;
        self
    }

    pub(crate) fn page(&self, page: PageId) -> Result<&PageBuffer, StorageError> {
        self.pages.get(&page).ok_or(StorageError::Invalid("no such page"))
    }

    /// Checks all that wgpu would, since it reports a bad command only when its encoder is finished.
    pub(crate) fn check(&self, list: &CopyList, device: &WgpuDevice) -> Result<(), StorageError> {
        self.device.check_same(device)?;
        self.device.check_alive()?;
        list.check(&self.limits, |page| Some(self.pages.get(&page)?.buffer.size()))?;
        for copy in list.copies() {
            if self.page(copy.source.page)?.memory == Memory::Readback {
                return Err(StorageError::Unsupported("copying out of read-back memory"));
            }
        }
        self.leases.check(list)
    }

    fn create_buffer(
        &mut self,
        id: PageId,
        request: &PageRequest,
        descriptor: &wgpu::BufferDescriptor<'_>,
    ) -> Result<(wgpu::Buffer, Backing), StorageError> {
        let device = &self.device;
        match self
            .own_memory
            .as_mut()
            .filter(|_| own_memory::can_have(device.raw(), descriptor.usage))
        {
            Some(own) => device
                .scoped(|| own.create_buffer(id, request, descriptor))
                .and_then(|created| created)
                .inspect_err(|_| own.release(id)),
            None if request.size > request.room => Err(StorageError::OutOfMemory),
            None => {
                let buffer = device.scoped(|| device.raw().create_buffer(descriptor))?;
                Ok((buffer, Page::new(id, request.size).backing))
            }
        }
    }

    fn mappable(&self, range: StorageRange) -> Result<&PageBuffer, StorageError> {
        self.device.check_alive()?;
        let page = self.page(range.page)?;
        if page.memory == Memory::Device {
            return Err(StorageError::Unsupported("mapping device memory"));
        }
        if range.end() > page.buffer.size() {
            return Err(StorageError::Invalid("a mapping leaves its page"));
        }
        Ok(page)
    }
}

impl Storage for WgpuStorage {
    type Buffer = wgpu::Buffer;
    type Timeline = WgpuTimeline;
    type Mapping = WgpuMapping;
    type MappingMut = WgpuMappingMut;

    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn allocate(&mut self, request: &PageRequest) -> Result<Page, StorageError> {
        let &PageRequest { size, memory, .. } = request;
        request.check(&self.limits)?;
        let (label, usage) = match memory {
            Memory::Device => ("restow device page", BufferUsages::COPY_SRC | self.device_usage),
            Memory::Upload => ("restow upload page", BufferUsages::COPY_SRC),
            Memory::Uniform => {
                ("restow uniform page", BufferUsages::COPY_SRC | BufferUsages::UNIFORM)
            }
            Memory::Readback => ("restow read-back page", BufferUsages::MAP_READ),
            _ => return Err(StorageError::Unsupported("this kind of memory")),
        };
        let usage = usage | BufferUsages::COPY_DST;
        let descriptor =
            wgpu::BufferDescriptor { label: Some(label), size, usage, mapped_at_creation: false };
        self.last_id += 1;
        let id = PageId(self.last_id);
        let (buffer, backing) = self.create_buffer(id, request, &descriptor)?;
        let (buffer, copied_into) = (Arc::new(buffer), AtomicBool::new(false));
        let mut page = PageBuffer { buffer, memory, shadow: None, copied_into };
        let shadow = (memory == Memory::Upload)
            .then(|| self.shadows.allocate(&PageRequest::new(size, memory)));
        let has_shadow =
            shadow.transpose().map(|shadow| page.shadow = shadow.map(|shadow| shadow.id));
        self.pages.insert(id, page);
        has_shadow.inspect_err(|_| self.release(id))?;
        Ok(Page::shared(id, backing))
    }

    fn release(&mut self, id: PageId) {
        if let Some(page) = self.pages.remove(&id) {
            page.buffer.destroy();
            self.own_memory.iter_mut().for_each(|own| own.release(id));
            if let Some(shadow) = page.shadow {
                self.shadows.release(shadow);
            }
        }
    }

    fn buffer(&self, page: PageId) -> Option<wgpu::Buffer> {
        self.pages.get(&page).map(|page| wgpu::Buffer::clone(&page.buffer))
    }

    fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>> {
        None
    }

    fn map(&mut self, range: StorageRange) -> Result<WgpuMapping, StorageError> {
        let (page, words) = (self.mappable(range)?, Words::around(range));
        let lease = self.leases.read(words.range)?;
        let bytes = read_back(&self.device, &page.buffer, words.range, self.timeout)?;
        Ok(WgpuMapping::new(bytes, words, lease))
    }

    fn map_mut(&mut self, range: StorageRange) -> Result<WgpuMappingMut, StorageError> {
        let (page, words) = (self.mappable(range)?, Words::around(range));
        let (lease, buffer) = (self.leases.write(words.range)?, Arc::downgrade(&page.buffer));
        let view = match page.shadow.filter(|_| !page.copied_into.load(Ordering::Relaxed)) {
            Some(page) => {
                Some(View::Shadow(self.shadows.map_mut(StorageRange { page, ..words.range })?))
            }
            // It is mapped to be looked at, and here a failure can still be returned.
            None if page.memory == Memory::Readback => Some(View::Fetched(read_back(
                &self.device,
                &page.buffer,
                words.range,
                self.timeout,
            )?)),
            None => None,
        };
        Ok(WgpuMappingMut::new(view, words, lease, &self.device, buffer, self.timeout))
    }
}

impl Drop for WgpuStorage {
    fn drop(&mut self) {
        self.pages.values().for_each(|page| page.buffer.destroy());
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_default_limits_of_wgpu_become_those_of_the_planner() {
        let limits = super::limits_of(&wgpu::Limits::default());
        assert_eq!((limits.alignment, limits.copy_alignment), (256, 4));
        assert_eq!((limits.max_page_size, limits.max_binding_size), (256 << 20, 128 << 20));
        assert!(!limits.copies_within_page && !limits.maps_device_memory && limits.arena.is_none());

        let mesa = wgpu::Limits { max_buffer_size: i32::MAX as u64, ..Default::default() };
        assert_eq!(super::limits_of(&mesa).max_page_size, (2 << 30) - 256);
    }
}
