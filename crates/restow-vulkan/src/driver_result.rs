//! The driver's own result for a failure of gpu-allocator, which keeps most of them only as text.
//!
//! gpu-allocator is given a copy of the device whose two fallible calls note their result on the way.

use std::cell::Cell;
use std::ffi::c_void;

use ash::vk;

thread_local! {
    /// The driver's functions, for the call of [`noting`] that is running on this thread.
    static DRIVER: Cell<Option<(vk::PFN_vkAllocateMemory, vk::PFN_vkMapMemory)>> =
        const { Cell::new(None) };
    static LAST_RESULT: Cell<vk::Result> = const { Cell::new(vk::Result::SUCCESS) };
}

/// A copy of `device` that allocates and maps memory only within [`noting`].
pub(crate) fn noting_device(device: &ash::Device) -> ash::Device {
    ash::Device::from_parts_1_3(
        device.handle(),
        ash::DeviceFnV1_0 { allocate_memory, map_memory, ..device.fp_v1_0().clone() },
        device.fp_v1_1().clone(),
        device.fp_v1_2().clone(),
        device.fp_v1_3().clone(),
    )
}

/// Runs `work`, and also returns the result of its last call to allocate or map memory.
///
/// # Safety
/// The only [`noting_device`] that `work` calls is one that was made of `device`.
pub(crate) unsafe fn noting<T>(device: &ash::Device, work: impl FnOnce() -> T) -> (T, vk::Result) {
    DRIVER.set(Some((device.fp_v1_0().allocate_memory, device.fp_v1_0().map_memory)));
    let outcome = work();
    DRIVER.set(None);
    (outcome, LAST_RESULT.replace(vk::Result::SUCCESS))
}

fn note(result: Option<vk::Result>) -> vk::Result {
    LAST_RESULT.set(result.unwrap_or(vk::Result::ERROR_UNKNOWN));
    LAST_RESULT.get()
}

unsafe extern "system" fn allocate_memory(
    device: vk::Device,
    info: *const vk::MemoryAllocateInfo<'_>,
    callbacks: *const vk::AllocationCallbacks<'_>,
    memory: *mut vk::DeviceMemory,
) -> vk::Result {
    // SAFETY: the caller's arguments go unchanged to the same function of the same device.
    note(DRIVER.get().map(|(allocate, _)| unsafe { allocate(device, info, callbacks, memory) }))
}

unsafe extern "system" fn map_memory(
    device: vk::Device,
    memory: vk::DeviceMemory,
    offset: vk::DeviceSize,
    size: vk::DeviceSize,
    flags: vk::MemoryMapFlags,
    pointer: *mut *mut c_void,
) -> vk::Result {
    // SAFETY: as in `allocate_memory`.
    note(DRIVER.get().map(|(_, map)| unsafe { map(device, memory, offset, size, flags, pointer) }))
}
