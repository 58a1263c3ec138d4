//! The driver holds what restow reports, whatever memory hints the device was opened with.
//!
//! A driver counts memory for the whole process, so this file has one test.

#![cfg(target_os = "linux")]

use ash::vk;
use pollster::block_on;
use restow::{Config, Layout, Manager};
use restow_wgpu::WgpuDevice;
use wgpu::MemoryHints;

const MIB: u64 = 1 << 20;

fn open(memory_hints: MemoryHints) -> WgpuDevice {
    let mut instance = wgpu::InstanceDescriptor::new_without_display_handle();
    (instance.backends, instance.flags) = (wgpu::Backends::VULKAN, wgpu::InstanceFlags::empty());
    let adapter = block_on(wgpu::Instance::new(instance).request_adapter(&Default::default()));
    let descriptor = wgpu::DeviceDescriptor { memory_hints, ..Default::default() };
    let (device, queue) = block_on(adapter.unwrap().request_device(&descriptor)).unwrap();
    WgpuDevice::new(&device, &queue).unwrap()
}

/// The bytes in the blocks of wgpu's own allocator, and in the buffers that it has carved from them.
fn in_wgpus_allocator(device: &WgpuDevice) -> (u64, u64) {
    let report = device.raw().generate_allocator_report().unwrap();
    (report.total_reserved_bytes, report.total_allocated_bytes)
}

/// The driver's count of this process's memory. A software driver counts the whole machine's instead,
/// unless it plays a vendor's profile.
fn in_the_driver(device: &WgpuDevice) -> Option<u64> {
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut memory = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
    // SAFETY: the handles are only borrowed, for two queries.
    unsafe {
        let hal = device.raw().as_hal::<wgpu::hal::api::Vulkan>().unwrap();
        let (instance, physical) =
            (hal.shared_instance().raw_instance(), hal.raw_physical_device());
        if instance.get_physical_device_properties(physical).device_type
            == vk::PhysicalDeviceType::CPU
        {
            return None;
        }
        instance.get_physical_device_memory_properties2(physical, &mut memory);
    }
    Some(budget.heap_usage.iter().sum())
}

#[test]
#[ignore = "needs a Vulkan device"]
fn no_page_comes_from_wgpus_blocks_and_the_driver_holds_what_is_reported() {
    // A real driver has small needs of its own.
    let tolerance = if std::env::var_os("RESTOW_PROFILE").is_some() { 0 } else { 4 * MIB };
    for hints in [MemoryHints::Performance, MemoryHints::MemoryUsage, WgpuDevice::MEMORY_HINTS] {
        for layout in [Layout::Compact, Layout::Exclusive] {
            let device = open(hints.clone());
            let before = (in_wgpus_allocator(&device), in_the_driver(&device));
            let manager = Manager::new(device.storage(), Config::new().layout(layout)).unwrap();
            let check = || {
                let reported = manager.report().reserved_bytes;
                assert_eq!(in_wgpus_allocator(&device), before.0, "{hints:?}, {layout}");
                if let Some((now, before)) = in_the_driver(&device).zip(before.1) {
                    let error = now.abs_diff(before + reported);
                    assert!(error <= tolerance, "{hints:?}, {layout}: {error} of {reported}");
                }
            };
            let sizes = (1..=24).map(|step: u64| step.pow(3) * 777);
            let mut handles: Vec<_> = sizes.map(|size| manager.reserve(size).unwrap()).collect();
            check();
            handles.truncate(12);
            manager.trim().unwrap();
            check();
            assert!(manager.report().reserved_bytes < 16 * MIB);
        }
    }
}
