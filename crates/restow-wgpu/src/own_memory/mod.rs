//! Buffers on memory that restow takes from the driver itself.
//!
//! On Vulkan and Direct3D 12, wgpu carves buffers from blocks of up to 256 MiB, and keeps a block while
//! any buffer is in it. restow could neither count nor free that memory. So it makes its buffers through
//! the graphics API, and hands them to wgpu. On other APIs each buffer has its own memory already.

#![allow(unsafe_code)]

#[cfg(windows)]
mod dx12;
#[cfg(any(windows, target_os = "linux", target_os = "android", target_os = "freebsd"))]
mod vulkan;

use std::fmt::Debug;

use restow_storage::{Backing, Limits, PageId, PageRequest, StorageError};
use wgpu::{BufferDescriptor, BufferUsages, Features};

/// Makes the buffers of one storage, on one graphics API.
pub(crate) trait OwnMemory: Debug + Send + Sync {
    /// Makes the buffer of the page `id`. The descriptor has the request's size, and a usage that
    /// [`can_have`] accepts.
    fn create_buffer(
        &mut self,
        id: PageId,
        request: &PageRequest,
        descriptor: &BufferDescriptor<'_>,
    ) -> Result<(wgpu::Buffer, Backing), StorageError>;

    /// Forgets a page. Its memory is freed once wgpu has destroyed its buffer.
    fn release(&mut self, id: PageId);
}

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

/// The size of the API's buffer. wgpu puts an empty binding of vertices or indices past the end of its
/// own buffer, and expects a word to be there.
#[allow(dead_code, reason = "some platforms have neither API")]
fn padded_size(descriptor: &BufferDescriptor<'_>) -> u64 {
    let is_padded = descriptor.usage.intersects(BufferUsages::VERTEX | BufferUsages::INDEX);
    descriptor.size + if is_padded { wgpu::COPY_BUFFER_ALIGNMENT } else { 0 }
}
