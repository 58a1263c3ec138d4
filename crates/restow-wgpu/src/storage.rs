//! Pages as wgpu buffers, and wgpu's rules as [`Limits`].
//!
//! No buffer stays mapped, since wgpu refuses all work on a mapped one. Mappings are bytes on the host.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use restow_storage::host::HostStorage;
use restow_storage::{
    CopyList, Leases, Limits, Memory, Page, PageId, PageRequest, QueueLock, Storage, StorageError,
    StorageRange,
};
use wgpu::BufferUsages;

use crate::device::SMALLEST_BLOCK;
use crate::mapping::{View, Words};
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
/// A page counts as its buffer's size. Releasing it destroys the buffer, whoever holds a clone, but
/// wgpu may keep the memory for its next buffers: see [`WgpuDevice::MEMORY_HINTS`].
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
    limits.hidden_block_size = SMALLEST_BLOCK;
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
        let limits = limits_of(&device.raw().limits());
        Self {
            device: device.clone(),
            device_usage: BufferUsages::STORAGE | BufferUsages::UNIFORM,
            pages: HashMap::new(),
            last_id: 0,
            shadows: HostStorage::with_limits(limits.clone()),
            leases: Leases::new(),
            timeout: DEFAULT_TIMEOUT,
            limits,
        }
    }

    /// Adds to the usage of later pages of device memory, which is storage, uniform and copies. If
    /// wgpu refuses the usage, each allocation fails with [`StorageError::Driver`].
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
        let &PageRequest { size, memory, room, .. } = request;
        request.check(&self.limits)?;
        if size > room {
            return Err(StorageError::OutOfMemory);
        }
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
        let buffer = Arc::new(self.device.scoped(|| self.device.raw().create_buffer(&descriptor))?);
        let shadow = match memory {
            Memory::Upload => Some(self.shadows.allocate(request)?.id),
            _ => None,
        };
        self.last_id += 1;
        let id = PageId(self.last_id);
        self.pages
            .insert(id, PageBuffer { buffer, memory, shadow, copied_into: AtomicBool::new(false) });
        Ok(Page::new(id, size))
    }

    fn release(&mut self, page: PageId) {
        if let Some(page) = self.pages.remove(&page) {
            page.buffer.destroy();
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
