//! A driver that really runs out of memory gives a typed error, and the device lives on.
//!
//! The only test in its binary, since it limits the process's address space.

#![cfg(target_os = "linux")]

use restow_storage::conformance::Suite;
use restow_storage::{Memory, PageRequest, Storage, StorageError};
use restow_wgpu::WgpuDevice;

const PAGE: u64 = 256 << 20;

/// A software device takes its memory from the host, which promises more than it has. Leaving room for
/// four and a half pages makes the fifth fail, while small allocations still succeed.
fn limit_the_address_space() {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let size = status.lines().find_map(|line| line.strip_prefix("VmSize:")).unwrap();
    let kib: u64 = size.trim_end_matches("kB").trim().parse().unwrap();
    let bytes = (kib << 10) + 4 * PAGE + PAGE / 2;
    // SAFETY: the pointer is to a live `rlimit`.
    let result = unsafe {
        libc::setrlimit(libc::RLIMIT_AS, &libc::rlimit { rlim_cur: bytes, rlim_max: bytes })
    };
    assert_eq!(result, 0);
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_full_device_refuses_a_page_and_works_on() {
    let device = WgpuDevice::open().unwrap();
    let (mut storage, mut queue, mut other) =
        (device.storage(), device.copy_queue(), device.copy_queue());
    Suite::new().run(&mut storage, &mut queue, &mut other).unwrap();
    if device.raw().adapter_info().device_type == wgpu::DeviceType::Cpu {
        limit_the_address_space();
    }
    let request = PageRequest::new(PAGE, Memory::Device);
    let mut pages = Vec::new();
    let refusal =
        (0..4096).try_for_each(|_| storage.allocate(&request).map(|page| pages.push(page.id)));
    assert_eq!(refusal, Err(StorageError::OutOfMemory), "after {} pages", pages.len());

    pages.into_iter().for_each(|page| storage.release(page));
    storage.allocate(&request).unwrap();
    Suite::new().run(&mut storage, &mut queue, &mut other).unwrap();
}
