//! How the device behaves: its heaps fill up, it objects to slow copies, and it can be lost.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;
use std::slice::from_raw_parts;
use std::sync::Mutex;

use ash::vk;

use crate::PROFILE;
use crate::queries::find;
use crate::vendors::Loss;

type Callbacks<'a> = *const vk::AllocationCallbacks<'a>;

/// The device, heap and size of each allocation.
static MEMORY: Mutex<BTreeMap<vk::DeviceMemory, (vk::Device, usize, u64)>> =
    Mutex::new(BTreeMap::new());
static LOST: Mutex<BTreeSet<vk::Device>> = Mutex::new(BTreeSet::new());

/// The bytes that all of this process's devices hold in each heap.
pub(crate) fn heap_usage() -> [u64; vk::MAX_MEMORY_HEAPS] {
    let mut usage = [0; vk::MAX_MEMORY_HEAPS];
    MEMORY.lock().unwrap().values().for_each(|&(_, heap, size)| usage[heap] += size);
    usage
}

/// Tests run side by side, so each device has the heaps to itself.
fn fits(device: vk::Device, heap: usize, size: u64) -> bool {
    let all = MEMORY.lock().unwrap();
    let held: u64 = all.values().filter(|it| (it.0, it.1) == (device, heap)).map(|it| it.2).sum();
    size <= PROFILE.max_allocation_size && held + size <= PROFILE.heaps[heap]
}

fn loss(device: vk::Device) -> Option<Loss> {
    LOST.lock().unwrap().contains(&device).then_some(PROFILE.loss)
}

/// Any type but those for attachments that never leave the chip.
fn types_for_buffers() -> u32 {
    let lazy = vk::MemoryPropertyFlags::LAZILY_ALLOCATED.as_raw();
    (0..).zip(PROFILE.types).map(|(index, (_, flags))| u32::from(flags & lazy == 0) << index).sum()
}

stand_ins! {
    b"vkCreateDevice" =>
    fn create(real, physical: vk::PhysicalDevice, info: *const vk::DeviceCreateInfo<'_>,
        callbacks: Callbacks<'_>, out: *mut vk::Device) -> vk::Result {
        // lavapipe may lack the profile's own extensions, none of which has a function.
        let asked = (0..(*info).enabled_extension_count as usize)
            .map(|index| *(*info).pp_enabled_extension_names.add(index));
        let known: Vec<_> = asked.filter(|&name| !PROFILE.has.contains(&CStr::from_ptr(name))).collect();
        real(physical, &(*info).enabled_extension_names(&known), callbacks, out)
    }

    b"vkDestroyDevice" => fn destroy(real, device: vk::Device, callbacks: Callbacks<'_>) {
        // The next device may get the same handle.
        LOST.lock().unwrap().remove(&device);
        real(device, callbacks);
    }

    b"vkGetBufferMemoryRequirements" =>
    fn needs(real, device: vk::Device, buffer: vk::Buffer, out: *mut vk::MemoryRequirements) {
        real(device, buffer, out);
        (*out).memory_type_bits = types_for_buffers();
    }

    b"vkGetBufferMemoryRequirements2" | b"vkGetBufferMemoryRequirements2KHR" =>
    fn needs2(real, device: vk::Device, info: *const vk::BufferMemoryRequirementsInfo2<'_>,
        out: *mut vk::MemoryRequirements2<'_>) {
        real(device, info, out);
        (*out).memory_requirements.memory_type_bits = types_for_buffers();
    }

    b"vkAllocateMemory" =>
    fn allocate(real, device: vk::Device, info: *const vk::MemoryAllocateInfo<'_>,
        callbacks: Callbacks<'_>, out: *mut vk::DeviceMemory) -> vk::Result {
        let (heap, flags) = PROFILE.types[(*info).memory_type_index as usize];
        let (heap, mut size) = (heap as usize, (*info).allocation_size);
        if flags & vk::MemoryPropertyFlags::DEVICE_LOCAL.as_raw() != 0 {
            let dedicated = find::<vk::MemoryDedicatedAllocateInfo<'_>>((*info).p_next.cast_mut());
            let is_dedicated = dedicated.is_some_and(|it| it.buffer != vk::Buffer::null());
            let is_large = is_dedicated && size > PROFILE.large_page;
            size = size.next_multiple_of(if is_large { PROFILE.large_page } else { PROFILE.small_page });
        }
        if !fits(device, heap, size) {
            return vk::Result::ERROR_OUT_OF_DEVICE_MEMORY;
        }
        // lavapipe has one type, which serves for all.
        let result = real(device, &(*info).memory_type_index(0), callbacks, out);
        if result == vk::Result::SUCCESS {
            MEMORY.lock().unwrap().insert(*out, (device, heap, size));
        }
        result
    }

    b"vkFreeMemory" =>
    fn free(real, device: vk::Device, memory: vk::DeviceMemory, callbacks: Callbacks<'_>) {
        MEMORY.lock().unwrap().remove(&memory);
        real(device, memory, callbacks);
    }

    b"vkCmdCopyBuffer" =>
    fn copy(real, commands: vk::CommandBuffer, source: vk::Buffer, target: vk::Buffer, count: u32,
        regions: *const vk::BufferCopy) {
        for region in from_raw_parts(regions, count as usize) {
            let bits = region.src_offset | region.dst_offset | region.size;
            assert!(bits.is_multiple_of(PROFILE.copy_alignment), "a copy would run on one GPU thread");
        }
        real(commands, source, target, count, regions);
    }

    b"vkSignalSemaphore" | b"vkSignalSemaphoreKHR" =>
    fn signal(real, device: vk::Device, info: *const vk::SemaphoreSignalInfo<'_>) -> vk::Result {
        if (*info).value != u64::MAX {
            return real(device, info);
        }
        LOST.lock().unwrap().insert(device);
        vk::Result::SUCCESS
    }

    b"vkGetSemaphoreCounterValue" | b"vkGetSemaphoreCounterValueKHR" =>
    fn counter(real, device: vk::Device, semaphore: vk::Semaphore, out: *mut u64) -> vk::Result {
        match loss(device) {
            None => real(device, semaphore, out),
            Some(Loss::Error) => vk::Result::ERROR_DEVICE_LOST,
            Some(Loss::Silent) => {
                *out = u64::MAX;
                vk::Result::SUCCESS
            }
        }
    }

    b"vkWaitSemaphores" | b"vkWaitSemaphoresKHR" =>
    fn wait(real, device: vk::Device, info: *const vk::SemaphoreWaitInfo<'_>, timeout: u64) -> vk::Result {
        // lavapipe's work goes on, and must end before the caller frees its memory.
        let result = real(device, info, timeout);
        match loss(device) {
            None => result,
            Some(Loss::Error) => vk::Result::ERROR_DEVICE_LOST,
            Some(Loss::Silent) => vk::Result::SUCCESS,
        }
    }
}
