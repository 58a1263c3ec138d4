//! Host memory that the device can both read and write, which wgpu's own buffers do not allow.

use std::ptr::NonNull;

use ash::vk;
use cubecl_wgpu::wgpu::hal::api::Vulkan;
use cubecl_wgpu::wgpu::{self, hal};
use restow::storage::StorageError;

use crate::host_pages::HostPage;

/// A page whose owner is a [`wgpu::Buffer`] of `device`, and that is mapped for life. `size` is not 0.
pub(super) fn allocate(device: &wgpu::Device, size: u64) -> Result<HostPage, StorageError> {
    let len = usize::try_from(size).map_err(|_| StorageError::OutOfMemory)?;
    // SAFETY: the device is only used to make objects, which wgpu is then given.
    let vulkan = unsafe { device.as_hal::<Vulkan>() }.expect("it was opened on Vulkan");
    let (raw, start) = make(&vulkan, size).map_err(|result| match result {
        vk::Result::ERROR_DEVICE_LOST => StorageError::DeviceLost,
        vk::Result::ERROR_OUT_OF_HOST_MEMORY
        | vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
        | vk::Result::ERROR_TOO_MANY_OBJECTS
        | vk::Result::ERROR_MEMORY_MAP_FAILED => StorageError::OutOfMemory,
        other => StorageError::Driver(other.to_string()),
    })?;
    let usage = wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST;
    let label = Some("restow's host page");
    let description = wgpu::BufferDescriptor { label, size, usage, mapped_at_creation: false };
    // SAFETY: the buffer is this device's, and was made as described. A driver's memory holds some bytes
    // from the start. wgpu never maps such a buffer, and frees its memory only once it is dropped.
    unsafe {
        let buffer = device.create_buffer_from_hal::<Vulkan>(raw, &description);
        Ok(HostPage::new(NonNull::slice_from_raw_parts(start, len), Box::new(buffer)))
    }
}

/// A buffer that owns its memory, and its first byte.
fn make(
    vulkan: &hal::vulkan::Device,
    size: u64,
) -> Result<(hal::vulkan::Buffer, NonNull<u8>), vk::Result> {
    let device = vulkan.raw_device();
    let usage = vk::BufferUsageFlags::TRANSFER_SRC | vk::BufferUsageFlags::TRANSFER_DST;
    // SAFETY: the buffer is new, and is bound once, to memory of the size and type that it asks for.
    // After a failure nothing has used either, and freeing a null handle does nothing.
    unsafe {
        let buffer =
            device.create_buffer(&vk::BufferCreateInfo::default().size(size).usage(usage), None)?;
        let needs = device.get_buffer_memory_requirements(buffer);
        let mut memory = vk::DeviceMemory::null();
        let mut back = || {
            let index = host_type(vulkan, needs).ok_or(vk::Result::ERROR_OUT_OF_HOST_MEMORY)?;
            let info = vk::MemoryAllocateInfo::default().allocation_size(needs.size);
            memory = device.allocate_memory(&info.memory_type_index(index), None)?;
            device.bind_buffer_memory(buffer, memory, 0)?;
            let start =
                device.map_memory(memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty())?;
            NonNull::new(start.cast()).ok_or(vk::Result::ERROR_MEMORY_MAP_FAILED)
        };
        let start = back().inspect_err(|_| {
            device.destroy_buffer(buffer, None);
            device.free_memory(memory, None);
        })?;
        Ok((hal::vulkan::Buffer::from_raw_managed(buffer, memory, 0, needs.size), start))
    }
}

/// A coherent type whose heap is large enough: not the device's own memory if there is other, and cached
/// if that can be had.
fn host_type(vulkan: &hal::vulkan::Device, needs: vk::MemoryRequirements) -> Option<u32> {
    use vk::MemoryPropertyFlags as Flags;
    let instance = vulkan.shared_instance().raw_instance();
    // SAFETY: the physical device is this instance's.
    let all =
        unsafe { instance.get_physical_device_memory_properties(vulkan.raw_physical_device()) };
    let usable = (0..).zip(all.memory_types_as_slice()).filter(|(index, kind)| {
        needs.memory_type_bits >> index & 1 == 1
            && kind.property_flags.contains(Flags::HOST_VISIBLE | Flags::HOST_COHERENT)
            && all.memory_heaps[kind.heap_index as usize].size >= needs.size
    });
    let drawbacks =
        |flags: Flags| (flags.contains(Flags::DEVICE_LOCAL), !flags.contains(Flags::HOST_CACHED));
    usable.min_by_key(|(_, kind)| drawbacks(kind.property_flags)).map(|(index, _)| index)
}
