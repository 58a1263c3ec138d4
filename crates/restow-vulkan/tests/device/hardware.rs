//! What follows from a device's own figures. These hold anywhere, and bite behind the vendors' profiles.

use restow::{Config, Layout, Manager};
use restow_storage::Storage;
use restow_vulkan::Gpu;
use restow_vulkan::ash::vk;

use crate::rig::{MIB, gpu, noise};

/// `maxBufferSize`, where the device's version of Vulkan has it.
fn max_buffer_size(gpu: &Gpu) -> u64 {
    let mut limit = vk::PhysicalDeviceMaintenance4Properties::default().max_buffer_size(u64::MAX);
    if gpu.info().api_version >= vk::API_VERSION_1_3 {
        let mut chain = vk::PhysicalDeviceProperties2::default().push_next(&mut limit);
        let device = gpu.device();
        // SAFETY: the structure is core on this device.
        unsafe { device.instance().get_physical_device_properties2(device.physical(), &mut chain) };
    }
    limit.max_buffer_size
}

#[test]
#[ignore = "needs a Vulkan device"]
fn the_profile_that_was_asked_for_is_the_device() {
    let asked = std::env::var("RESTOW_PROFILE").unwrap_or_default();
    assert!(gpu().info().name.contains(&asked), "{:?}", gpu().info());
}

#[test]
#[ignore = "needs a Vulkan device"]
fn an_allocation_larger_than_a_small_device_heap_keeps_its_bytes_at_odd_offsets() {
    let gpu = gpu();
    let manager = Manager::new(gpu.storage().unwrap(), Config::new()).unwrap();
    let (mut queue, bytes) = (gpu.copy_queue().unwrap(), noise(1, MIB + 2));
    assert!(manager.limits().plain_readback);
    let handle = manager.reserve(300 * MIB).unwrap();
    manager.write(&handle, 298 * MIB + 1, &bytes, &mut queue).unwrap();
    let mut back = vec![0; bytes.len()];
    manager.read(&handle, 298 * MIB + 1, &mut back, &mut queue).unwrap();
    assert!(back == bytes);
}

#[test]
#[ignore = "needs a Vulkan device"]
fn no_page_or_sparse_arena_passes_the_largest_buffer_and_several_arenas_stand_in_for_one() {
    let gpu = gpu();
    let storage = gpu.storage().unwrap();
    let (limits, largest) = (storage.limits().clone(), max_buffer_size(&gpu));
    let arena_size = limits.arena.unwrap().max_size;
    assert!(limits.max_page_size <= largest && arena_size <= largest, "{limits:?}");

    // Two of these need two arenas, unless one is far over 4 GiB. lavapipe backs only what is touched.
    let size = (arena_size / 5 * 3).min(2560 * MIB);
    let manager = Manager::new(storage, Config::new().layout(Layout::Arena)).unwrap();
    let mut queue = gpu.copy_queue().unwrap();
    let handles = [1, 2].map(|seed| {
        let handle = manager.reserve(size).unwrap();
        manager.write(&handle, size - 256, &noise(seed, 256), &mut queue).unwrap();
        (seed, handle)
    });
    let [first, second] = handles.each_ref().map(|(_, it)| manager.resolve(it).unwrap().buffer);
    assert_eq!(first != second, 2 * size > arena_size);
    for (seed, handle) in &handles {
        let mut back = vec![0; 256];
        manager.read(handle, size - 256, &mut back, &mut queue).unwrap();
        assert_eq!(back, noise(*seed, 256));
    }
}
