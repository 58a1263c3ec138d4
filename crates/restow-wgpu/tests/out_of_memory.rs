//! A driver that is out of memory gives a typed error, and the device lives on.
//!
//! It runs on wgpu's `noop` driver, which takes its buffers from the host and reports a refusal as the
//! real ones do. lavapipe cannot stand in: it promises memory that it does not have.

use pollster::block_on;
use restow_storage::{CopyList, CopyQueue, Memory, PageRequest, Storage, StorageError};
use restow_wgpu::WgpuDevice;

/// More than a process's address space.
const HUGE: u64 = 1 << 50;

fn device_with_huge_buffers() -> WgpuDevice {
    let required_limits = wgpu::Limits { max_buffer_size: HUGE, ..Default::default() };
    let mut instance = wgpu::InstanceDescriptor::new_without_display_handle();
    (instance.backends, instance.flags) = (wgpu::Backends::NOOP, wgpu::InstanceFlags::empty());
    instance.backend_options.noop = wgpu::NoopBackendOptions::enabled();
    instance.backend_options.noop.limits = Some(required_limits.clone());
    let adapter =
        block_on(wgpu::Instance::new(instance).request_adapter(&Default::default())).unwrap();
    let descriptor = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
    let (device, queue) = block_on(adapter.request_device(&descriptor)).unwrap();
    WgpuDevice::new(&device, &queue).unwrap()
}

#[test]
fn a_refused_page_is_out_of_memory_and_the_device_works_on() {
    let device = device_with_huge_buffers();
    let mut storage = device.storage();
    for memory in [Memory::Device, Memory::Upload, Memory::Readback, Memory::Uniform] {
        assert_eq!(
            storage.allocate(&PageRequest::new(HUGE, memory)),
            Err(StorageError::OutOfMemory)
        );
        storage.allocate(&PageRequest::new(256, memory)).unwrap();
    }
    assert_eq!(device.copy_queue().submit(&storage, &CopyList::new(), &[]), Ok(1));
}
