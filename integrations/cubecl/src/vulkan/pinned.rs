//! Host memory that the device can both read and write.

use std::ptr::NonNull;

use ash::vk;
use cubecl_wgpu::wgpu::hal::api::Vulkan;
use cubecl_wgpu::wgpu::{self, hal};
use restow::storage::StorageError;

use super::result::storage_error;
use crate::host_pages::HostPage;

/// A buffer and its memory, either of which may be null.
struct Pinned {
    device: ash::Device,
    buffer: vk::Buffer,
    memory: vk::DeviceMemory,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the link has waited for the copies that use it, and a device is never closed.
        unsafe {
            self.device.destroy_buffer(self.buffer, None);
            self.device.free_memory(self.memory, None);
        }
    }
}

/// A page that is mapped for life. `size` is not 0.
pub(super) fn allocate(device: &wgpu::Device, size: u64) -> Result<HostPage, StorageError> {
    let len = usize::try_from(size).map_err(|_| StorageError::OutOfMemory)?;
    // SAFETY: the device is only used to make objects of the link's own.
    let vulkan = unsafe { device.as_hal::<Vulkan>() }.expect("it was opened on Vulkan");
    let (owner, start) = make(&vulkan, size).map_err(storage_error)?;
    // SAFETY: a driver's memory holds some bytes from the start, and stays mapped until it is freed.
    Ok(unsafe { HostPage::new(NonNull::slice_from_raw_parts(start, len), Box::new(owner)) })
}

pub(super) fn buffer_of(page: &HostPage) -> vk::Buffer {
    page.owner().downcast_ref::<Pinned>().expect("every page of this link is pinned").buffer
}

/// Also returns its first byte.
fn make(vulkan: &hal::vulkan::Device, size: u64) -> Result<(Pinned, NonNull<u8>), vk::Result> {
    let device = vulkan.raw_device();
    let usage = vk::BufferUsageFlags::TRANSFER_SRC | vk::BufferUsageFlags::TRANSFER_DST;
    // SAFETY: the buffer is new, and is bound once, to memory of the size and type that it asks for.
    unsafe {
        let buffer =
            device.create_buffer(&vk::BufferCreateInfo::default().size(size).usage(usage), None)?;
        let mut it = Pinned { device: device.clone(), buffer, memory: vk::DeviceMemory::null() };
        let needs = device.get_buffer_memory_requirements(buffer);
        let index = host_type(vulkan, needs).ok_or(vk::Result::ERROR_OUT_OF_HOST_MEMORY)?;
        let info = vk::MemoryAllocateInfo::default().allocation_size(needs.size);
        it.memory = device.allocate_memory(&info.memory_type_index(index), None)?;
        device.bind_buffer_memory(buffer, it.memory, 0)?;
        let start = device.map_memory(it.memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty())?;
        Ok((it, NonNull::new(start.cast()).ok_or(vk::Result::ERROR_MEMORY_MAP_FAILED)?))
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
