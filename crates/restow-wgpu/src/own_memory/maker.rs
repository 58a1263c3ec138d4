//! What the code for each graphics API provides.

use std::fmt::Debug;

use restow_storage::{Backing, PageId, PageRequest, StorageError};
use wgpu::{BufferDescriptor, BufferUsages};

/// Makes the buffers of one storage, on one graphics API.
pub(crate) trait OwnMemory: Debug + Send + Sync {
    /// Makes the buffer of the page `id`. The descriptor has the request's size, and a usage that
    /// [`can_have`](super::can_have) accepts.
    fn create_buffer(
        &mut self,
        id: PageId,
        request: &PageRequest,
        descriptor: &BufferDescriptor<'_>,
    ) -> Result<(wgpu::Buffer, Backing), StorageError>;

    /// Forgets a page. Its memory is freed once wgpu has destroyed its buffer.
    fn release(&mut self, id: PageId);
}

/// The size of the API's buffer. wgpu puts an empty binding of vertices or indices past the end of its
/// own buffer, and expects a word to be there.
#[allow(dead_code, reason = "some platforms have neither API")]
pub(super) fn padded_size(descriptor: &BufferDescriptor<'_>) -> u64 {
    let is_padded = descriptor.usage.intersects(BufferUsages::VERTEX | BufferUsages::INDEX);
    descriptor.size + if is_padded { wgpu::COPY_BUFFER_ALIGNMENT } else { 0 }
}
