//! A GPU reset as Windows reports it, played by raising wgpu's fence to `u64::MAX`.
//!
//! Behind a vendor's profile, that signal loses the whole device in the vendor's way.

#![cfg(target_os = "linux")]

use std::time::Duration;

use ash::vk;
use pollster::block_on;
use restow_storage::{
    CopyList, CopyQueue, Memory, PageRequest, Storage, StorageError, StorageRange, Timeline,
};
use restow_wgpu::WgpuDevice;
use wgpu::hal::api::Vulkan;
use wgpu::hal::vulkan::Fence;

/// Without the validation layer, which does not expect a fence to jump.
fn open() -> WgpuDevice {
    let mut instance = wgpu::InstanceDescriptor::new_without_display_handle();
    (instance.backends, instance.flags) = (wgpu::Backends::VULKAN, wgpu::InstanceFlags::empty());
    let adapter = block_on(wgpu::Instance::new(instance).request_adapter(&Default::default()));
    let (device, queue) = block_on(adapter.unwrap().request_device(&Default::default())).unwrap();
    WgpuDevice::new(&device, &queue).unwrap()
}

fn reset(device: &WgpuDevice) {
    // SAFETY: the handles are only borrowed, no other thread uses the device, and once it is idle no
    // signal is pending.
    unsafe {
        let raw = device.raw().as_hal::<Vulkan>().unwrap();
        let fence = device.raw().as_core().unwrap().fence_as_hal::<Vulkan>().unwrap();
        let Fence::TimelineSemaphore(semaphore) = *fence else { panic!("it has no timelines") };
        let top = vk::SemaphoreSignalInfo::default().semaphore(semaphore).value(u64::MAX);
        raw.raw_device().device_wait_idle().unwrap();
        raw.raw_device().signal_semaphore(&top).unwrap();
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn after_a_reset_every_way_to_hear_of_work_finds_the_device_lost() {
    for way in ["poll", "wait", "map", "submit"] {
        let device = open();
        let (mut storage, mut queue) = (device.storage(), device.copy_queue());
        let page = storage.allocate(&PageRequest::new(256, Memory::Readback)).unwrap().id;
        let end = queue.submit(&storage, &CopyList::new(), &[]).unwrap();
        reset(&device);
        let error = match way {
            "poll" => queue.timeline().reached().err(),
            "wait" => queue.timeline().wait(end, Duration::MAX).err(),
            "map" => storage.map(StorageRange::new(page, 0, 256)).err(),
            _ => queue.submit(&storage, &CopyList::new(), &[]).err(),
        };
        assert_eq!(error, Some(StorageError::DeviceLost), "{way}");
    }
}
