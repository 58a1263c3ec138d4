//! Buffers on restow's own `VkDeviceMemory`: one allocation each, or a part of a block for small pages.
//!
//! wgpu calls back when it has finished with a buffer, and the callback holds the buffer's place. So
//! memory is neither freed nor given to another page while the device may use it.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use ash::vk::{self, BufferUsageFlags as Usage};
use restow_storage::parts::{Allocated, Place, SharedBlocks};
use restow_storage::{Backing, Limits, PageId, PageRequest, StorageError};
use wgpu::hal::{self, api};

use super::maker::{OwnMemory, padded_size};

/// NVIDIA's PCI vendor id. Its driver rounds allocations up, and no query says so.
const NVIDIA: u32 = 0x10de;
/// One in this many of the driver's allocations is left to wgpu.
const SHARE_LEFT_TO_WGPU: u64 = 8;

struct Vulkan {
    blocks: SharedBlocks<DeviceMemory>,
    places: HashMap<PageId, Arc<Place<DeviceMemory>>>,
    driver: Driver,
    /// Last, so that the device outlives the memory above.
    device: wgpu::Device,
}

struct Driver {
    /// Each [`DeviceMemory`] holds a clone, so the count of clones is the count of allocations.
    raw: Arc<ash::Device>,
    memory: vk::PhysicalDeviceMemoryProperties,
    /// Whether memory can be dedicated to a buffer, which makes NVIDIA's driver far faster.
    can_dedicate: bool,
    limits: Limits,
}

/// One driver allocation, which is freed when dropped.
struct DeviceMemory {
    raw: vk::DeviceMemory,
    device: Arc<ash::Device>,
}

pub(super) fn connect(device: &wgpu::Device, limits: &mut Limits) -> Option<Box<dyn OwnMemory>> {
    // SAFETY: the device is only borrowed, and these are plain queries of its physical device.
    let (raw, properties, memory, instance_version) = unsafe {
        let hal = device.as_hal::<api::Vulkan>()?;
        let (instance, physical) = (hal.shared_instance(), hal.raw_physical_device());
        (
            Arc::new(hal.raw_device().clone()),
            instance.raw_instance().get_physical_device_properties(physical),
            instance.raw_instance().get_physical_device_memory_properties(physical),
            instance.instance_api_version(),
        )
    };
    let count = u64::from(properties.limits.max_memory_allocation_count);
    limits.max_driver_allocations = count - count / SHARE_LEFT_TO_WGPU;
    if properties.vendor_id == NVIDIA {
        limits.round_pages(64 << 10, 2 << 20);
    }
    let can_dedicate = instance_version.min(properties.api_version) >= vk::API_VERSION_1_1;
    Some(Box::new(Vulkan {
        blocks: SharedBlocks::new(limits.min_page_size),
        places: HashMap::new(),
        driver: Driver { raw, memory, can_dedicate, limits: limits.clone() },
        device: device.clone(),
    }))
}

impl OwnMemory for Vulkan {
    fn create_buffer(
        &mut self,
        id: PageId,
        request: &PageRequest,
        descriptor: &wgpu::BufferDescriptor<'_>,
    ) -> Result<(wgpu::Buffer, Backing), StorageError> {
        // One usage for all, so that all buffers have the same alignment and memory types.
        let usage = Usage::TRANSFER_SRC
            | Usage::TRANSFER_DST
            | Usage::STORAGE_BUFFER
            | Usage::UNIFORM_BUFFER
            | Usage::VERTEX_BUFFER
            | Usage::INDEX_BUFFER
            | Usage::INDIRECT_BUFFER;
        let info = vk::BufferCreateInfo::default().size(padded_size(descriptor)).usage(usage);
        let device = ash::Device::clone(&self.driver.raw);
        // SAFETY: the size is within wgpu's limit for this device, and the usage needs no feature.
        let raw = unsafe { device.create_buffer(&info, None) }.map_err(translate)?;
        // SAFETY: it runs once, when nothing uses the buffer: here after a failure, or else from wgpu.
        let destroy = move || unsafe { device.destroy_buffer(raw, None) };
        let place = match self.bind(id, request, raw) {
            Ok(place) => place,
            Err(error) => {
                destroy();
                return Err(error);
            }
        };
        let backing = place.backing();
        self.places.insert(id, place.clone());
        let when_finished = Box::new(move || {
            destroy();
            drop(place);
        });
        // SAFETY: the buffer is this device's, is bound, and has at least the descriptor's size and
        // usage. It lives until the callback. wgpu will not clear it, which is sound because Vulkan
        // lets fresh memory be read, and a page's bytes are unspecified.
        let buffer = unsafe {
            let buffer = hal::vulkan::Buffer::from_raw_externally_owned(raw, when_finished);
            self.device.create_buffer_from_hal::<api::Vulkan>(buffer, descriptor)
        };
        Ok((buffer, backing))
    }

    fn release(&mut self, id: PageId) {
        if let Some(place) = self.places.remove(&id) {
            self.blocks.release(place);
        }
    }
}

impl Vulkan {
    /// Finds memory for a new buffer, and binds the buffer to it.
    fn bind(
        &mut self,
        id: PageId,
        request: &PageRequest,
        buffer: vk::Buffer,
    ) -> Result<Arc<Place<DeviceMemory>>, StorageError> {
        let driver = &self.driver;
        // SAFETY: the buffer is this device's.
        let needs = unsafe { driver.raw.get_buffer_memory_requirements(buffer) };
        let mut padded = *request;
        padded.size = needs.size.next_multiple_of(needs.alignment);
        let place = self.blocks.place(id, &padded, |size| {
            let is_dedicated = size == padded.size;
            let size = if is_dedicated { needs.size } else { size };
            let counted = if request.memory.may_lie_on_device() {
                driver.limits.driver_size(size)
            } else {
                size
            };
            if counted > request.room {
                return Err(StorageError::OutOfMemory);
            }
            let memory =
                driver.allocate(size, needs.memory_type_bits, is_dedicated.then_some(buffer))?;
            Ok(Allocated { memory, size: counted, is_dedicated })
        })?;
        // SAFETY: the buffer is unbound, and the place has the type, alignment and size that it needs.
        let bound = unsafe {
            driver.raw.bind_buffer_memory(buffer, place.memory().raw, place.backing().offset)
        };
        if let Err(result) = bound {
            self.blocks.release(place);
            return Err(translate(result));
        }
        Ok(place)
    }
}

impl Driver {
    /// Allocates from the first local memory type among `type_bits`, as wgpu would.
    fn allocate(
        &self,
        size: u64,
        type_bits: u32,
        dedicated_to: Option<vk::Buffer>,
    ) -> Result<DeviceMemory, StorageError> {
        let suits = |&(index, kind): &(u32, &vk::MemoryType)| {
            type_bits >> index & 1 == 1
                && kind.property_flags.contains(vk::MemoryPropertyFlags::DEVICE_LOCAL)
        };
        let (index, kind) = (0..)
            .zip(self.memory.memory_types_as_slice())
            .find(suits)
            .ok_or(StorageError::Unsupported("a buffer in the device's local memory"))?;
        // Past either limit a driver need not fail cleanly, so it is never asked.
        let allocations = Arc::strong_count(&self.raw) as u64 - 1;
        if size > self.memory.memory_heaps[kind.heap_index as usize].size
            || allocations >= self.limits.max_driver_allocations
        {
            return Err(StorageError::OutOfMemory);
        }
        let mut info =
            vk::MemoryAllocateInfo::default().allocation_size(size).memory_type_index(index);
        let mut dedicated = vk::MemoryDedicatedAllocateInfo::default();
        if let Some(buffer) = dedicated_to.filter(|_| self.can_dedicate) {
            dedicated.buffer = buffer;
            info = info.push_next(&mut dedicated);
        }
        // SAFETY: the type exists, the limits are kept, and dedicated memory has its buffer's size.
        let raw = unsafe { self.raw.allocate_memory(&info, None) }.map_err(translate)?;
        Ok(DeviceMemory { raw, device: self.raw.clone() })
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: each buffer in this memory held it until that buffer was destroyed. The device is
        // alive, since the last holder is wgpu's callback or a `Vulkan`, which holds the device.
        unsafe { self.device.free_memory(self.raw, None) };
    }
}

impl fmt::Debug for Vulkan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Vulkan").field("pages", &self.places.len()).finish_non_exhaustive()
    }
}

fn translate(result: vk::Result) -> StorageError {
    match result {
        vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
        | vk::Result::ERROR_OUT_OF_HOST_MEMORY
        | vk::Result::ERROR_TOO_MANY_OBJECTS => StorageError::OutOfMemory,
        other => StorageError::Driver(format!("{other:?}")),
    }
}
