//! Brings a buffer's bytes to the host.

use std::sync::mpsc;
use std::time::Duration;

use restow_storage::{StorageError, StorageRange};
use wgpu::BufferUsages;

use crate::WgpuDevice;

/// The bytes of some whole words of a buffer, as all submitted work leaves them.
///
/// wgpu maps only read-back buffers. Any other is first copied to one, behind all the queue's work.
pub(crate) fn read_back(
    device: &WgpuDevice,
    buffer: &wgpu::Buffer,
    words: StorageRange,
    timeout: Duration,
) -> Result<Vec<u8>, StorageError> {
    if words.size == 0 || buffer.usage().contains(BufferUsages::MAP_READ) {
        return read_mapped(device, buffer, words, timeout);
    }
    let staging = device.scoped(|| {
        device.raw().create_buffer(&wgpu::BufferDescriptor {
            label: Some("restow read-back"),
            size: words.size,
            usage: BufferUsages::MAP_READ | BufferUsages::COPY_DST,
            mapped_at_creation: false,
        })
    })?;
    device.scoped(|| {
        let mut encoder = device.raw().create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(buffer, words.offset, &staging, 0, words.size);
        device.raw_queue().submit([encoder.finish()]);
    })?;
    read_mapped(device, &staging, StorageRange { offset: 0, ..words }, timeout)
}

/// Copies whole words out of a read-back buffer, and leaves it unmapped.
fn read_mapped(
    device: &WgpuDevice,
    buffer: &wgpu::Buffer,
    words: StorageRange,
    timeout: Duration,
) -> Result<Vec<u8>, StorageError> {
    let mut bytes = Vec::new();
    let size = usize::try_from(words.size).map_err(|_| StorageError::OutOfMemory)?;
    bytes.try_reserve_exact(size).map_err(|_| StorageError::OutOfMemory)?;
    if size == 0 {
        return Ok(bytes);
    }
    let skip = words.offset % wgpu::MAP_ALIGNMENT;
    let slice = buffer.slice(words.offset - skip..words.end());
    let mut read = || {
        let (sender, mapped) = mpsc::channel();
        slice.map_async(wgpu::MapMode::Read, move |result| drop(sender.send(result)));
        // If no work touches the buffer, a poll maps it, with no wait for unrelated work.
        device.poll()?;
        let result = mapped.try_recv().or_else(|_| {
            device.wait_for_work_so_far(timeout)?;
            mapped.recv_timeout(timeout).map_err(|_| StorageError::TimedOut)
        })?;
        result.map_err(|error| StorageError::Driver(error.to_string()))?;
        let view =
            slice.get_mapped_range().map_err(|error| StorageError::Driver(error.to_string()))?;
        bytes.extend_from_slice(&view[skip as usize..]);
        Ok(())
    };
    device.scoped(|| {
        let result = read();
        buffer.unmap();
        result
    })??;
    Ok(bytes)
}
