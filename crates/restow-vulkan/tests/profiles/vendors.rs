//! The devices that are played, after the `vulkaninfo` reports that their users have published.
//!
//! Each has the figures that bear on memory. The rest are lavapipe's.

use std::ffi::CStr;

use ash::vk::{self, MemoryPropertyFlags as Flags};
use ash::{ext, khr};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

const LOCAL: u32 = Flags::DEVICE_LOCAL.as_raw();
const VISIBLE: u32 = Flags::HOST_VISIBLE.as_raw();
const COHERENT: u32 = VISIBLE | Flags::HOST_COHERENT.as_raw();
const CACHED: u32 = VISIBLE | Flags::HOST_CACHED.as_raw();
const LAZY: u32 = Flags::LAZILY_ALLOCATED.as_raw();

/// How a driver tells of a lost device.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Loss {
    /// Calls fail with `VK_ERROR_DEVICE_LOST`.
    Error,
    /// Calls succeed, and every timeline reads `u64::MAX`.
    Silent,
}

pub(crate) struct Profile {
    pub(crate) name: &'static str,
    pub(crate) vendor: u32,
    pub(crate) driver: vk::DriverId,
    pub(crate) kind: vk::PhysicalDeviceType,
    pub(crate) api_version: u32,
    pub(crate) heaps: &'static [u64],
    /// Each type's heap and flags.
    pub(crate) types: &'static [(u32, u32)],
    pub(crate) max_allocations: u32,
    pub(crate) max_allocation_size: u64,
    pub(crate) max_buffer_size: u64,
    pub(crate) max_storage_range: u32,
    pub(crate) atom: u64,
    /// 0 without sparse residency.
    pub(crate) sparse_space: u64,
    /// The extensions that are listed, or not, whatever lavapipe has.
    pub(crate) has: &'static [&'static CStr],
    pub(crate) lacks: &'static [&'static CStr],
    /// A copy that is not aligned to this would crawl. Here it ends the process.
    pub(crate) copy_alignment: u64,
    /// An allocation of a local type takes a multiple of this from its heap.
    pub(crate) small_page: u64,
    /// If it is dedicated to a buffer and larger than this, it takes a multiple of this.
    pub(crate) large_page: u64,
    pub(crate) loss: Loss,
}

/// A Radeon card on Linux, without a resizable BAR.
const AMD_DISCRETE: Profile = Profile {
    name: "amd-discrete-linux",
    vendor: 0x1002,
    driver: vk::DriverId::MESA_RADV,
    kind: vk::PhysicalDeviceType::DISCRETE_GPU,
    api_version: vk::API_VERSION_1_3,
    heaps: &[8 * GIB - 256 * MIB, 8 * GIB, 256 * MIB],
    types: &[(0, LOCAL), (1, COHERENT), (2, LOCAL | COHERENT), (1, COHERENT | CACHED)],
    max_allocations: u32::MAX,
    max_allocation_size: 4 * GIB - 4,
    max_buffer_size: 4 * GIB - 4,
    max_storage_range: u32::MAX,
    atom: 64,
    sparse_space: 1 << 40,
    has: &[ext::memory_budget::NAME],
    lacks: &[],
    copy_alignment: 1,
    small_page: 1,
    large_page: 1,
    loss: Loss::Error,
};

/// A Ryzen's graphics on Windows.
const AMD_INTEGRATED: Profile = Profile {
    name: "amd-integrated-windows",
    driver: vk::DriverId::AMD_PROPRIETARY,
    kind: vk::PhysicalDeviceType::INTEGRATED_GPU,
    heaps: &[256 * MIB, 14 * GIB, 256 * MIB],
    max_allocations: 4096,
    max_allocation_size: 2 * GIB,
    max_buffer_size: 2 * GIB,
    atom: 128,
    // Stricter than the real driver: with Vulkan 1.3 it need not list this, and its limit still holds.
    lacks: &[khr::maintenance4::NAME],
    loss: Loss::Silent,
    ..AMD_DISCRETE
};

/// Iris Xe on Windows.
const INTEL: Profile = Profile {
    name: "intel-integrated-windows",
    vendor: 0x8086,
    driver: vk::DriverId::INTEL_PROPRIETARY_WINDOWS,
    kind: vk::PhysicalDeviceType::INTEGRATED_GPU,
    heaps: &[8 * GIB],
    types: &[(0, LOCAL), (0, LOCAL | COHERENT), (0, LOCAL | COHERENT | CACHED)],
    max_allocation_size: 4 * GIB - (64 << 10),
    max_buffer_size: 4 * GIB - (64 << 10),
    max_storage_range: (1 << 30) - 4,
    atom: 1,
    loss: Loss::Silent,
    ..AMD_DISCRETE
};

/// An H100 on Linux, but with a heap and buffers that are small enough for lavapipe.
const NVIDIA: Profile = Profile {
    name: "nvidia-discrete-linux",
    vendor: 0x10de,
    driver: vk::DriverId::NVIDIA_PROPRIETARY,
    heaps: &[8 * GIB, 16 * GIB],
    types: &[(1, 0), (0, LOCAL), (1, COHERENT), (1, COHERENT | CACHED)],
    max_allocation_size: 4 * GIB - 2 * MIB,
    max_buffer_size: 4 * GIB - 2 * MIB,
    small_page: 64 << 10,
    large_page: 2 * MIB,
    ..AMD_DISCRETE
};

/// An M1 under MoltenVK.
const APPLE: Profile = Profile {
    name: "apple-silicon",
    vendor: 0x106b,
    driver: vk::DriverId::MOLTENVK,
    kind: vk::PhysicalDeviceType::INTEGRATED_GPU,
    api_version: vk::API_VERSION_1_2,
    heaps: &[16 * GIB],
    types: &[(0, LOCAL), (0, LOCAL | COHERENT | CACHED), (0, LOCAL | CACHED), (0, LOCAL | LAZY)],
    max_allocations: 1 << 30,
    max_allocation_size: 8 * GIB,
    max_buffer_size: 8 * GIB,
    atom: 16,
    sparse_space: 0,
    has: &[ext::memory_budget::NAME, khr::portability_subset::NAME],
    lacks: &[khr::maintenance4::NAME],
    ..AMD_DISCRETE
};

/// An Intel Mac's Radeon under MoltenVK.
const INTEL_MAC: Profile = Profile {
    name: "amd-discrete-mac",
    vendor: 0x1002,
    kind: vk::PhysicalDeviceType::DISCRETE_GPU,
    heaps: &[4 * GIB, 16 * GIB],
    types: &[(0, LOCAL), (1, COHERENT | CACHED), (0, LOCAL | CACHED)],
    max_allocation_size: 3 * GIB,
    max_buffer_size: 3 * GIB,
    atom: 256,
    copy_alignment: 4,
    ..APPLE
};

pub(crate) const PROFILES: &[Profile] =
    &[AMD_DISCRETE, AMD_INTEGRATED, INTEL, NVIDIA, APPLE, INTEL_MAC];
