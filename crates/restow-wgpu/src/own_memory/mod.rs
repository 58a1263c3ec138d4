//! Buffers on memory that restow takes from the driver itself.
//!
//! On Vulkan and Direct3D 12, wgpu carves buffers from blocks of up to 256 MiB, and keeps a block while
//! any buffer is in it. restow could neither count nor free that memory. So it makes its buffers through
//! the graphics API, and hands them to wgpu. On other APIs each buffer has its own memory already.

#![allow(unsafe_code)]

#[cfg(windows)]
mod dx12;
mod maker;
#[cfg(any(windows, target_os = "linux", target_os = "android", target_os = "freebsd"))]
mod vulkan;

use restow_storage::Limits;
use wgpu::{BufferUsages, Features};

pub(crate) use maker::OwnMemory;

/// Gives `None` for a device of another API. Otherwise adds the API's own rules to the limits.
type Connect = fn(&wgpu::Device, &mut Limits) -> Option<Box<dyn OwnMemory>>;

const APIS: &[Connect] = &[
    #[cfg(any(windows, target_os = "linux", target_os = "android", target_os = "freebsd"))]
    vulkan::connect,
    #[cfg(windows)]
    dx12::connect,
];

/// The maker of buffers for `device`, if its API needs one. Adds that API's rules to `limits`.
pub(crate) fn connect(device: &wgpu::Device, limits: &mut Limits) -> Option<Box<dyn OwnMemory>> {
    APIS.iter().find_map(|connect| connect(device, limits))
}

/// Whether a buffer on restow's own memory can have this usage. wgpu maps only its own memory, and ray
/// tracing needs memory with device addresses.
pub(crate) fn can_have(device: &wgpu::Device, usage: BufferUsages) -> bool {
    let mut plain = BufferUsages::COPY_SRC
        | BufferUsages::COPY_DST
        | BufferUsages::STORAGE
        | BufferUsages::UNIFORM
        | BufferUsages::VERTEX
        | BufferUsages::INDEX
        | BufferUsages::QUERY_RESOLVE;
    // An experimental feature may let indirect buffers launch rays.
    if !device.features().intersects(Features::all_experimental_mask()) {
        plain |= BufferUsages::INDIRECT;
    }
    plain.contains(usage)
}
