//! Mappings, as bytes on the host: a page's shadow, or a copy of a read-back range.
//!
//! wgpu moves whole words, so a mapping leases, reads and writes the words around its range.

use std::ops::{Deref, DerefMut, Range};
use std::sync::{Weak, mpsc};
use std::time::Duration;

use restow_storage::host::{HostMapping, HostMappingMut};
use restow_storage::{Lease, MappingMut, StorageError, StorageRange};

use crate::WgpuDevice;

/// Longer than any driver's watchdog lets work run, so it ends only a wait that would never end.
const MAP_TIMEOUT: Duration = Duration::from_secs(60);

/// The whole words around a range, and where the range lies in them.
#[derive(Debug)]
pub(crate) struct Words {
    pub(crate) range: StorageRange,
    shown: Range<usize>,
}

impl Words {
    /// `range` lies in its page, whose size is aligned, so the words do too.
    pub(crate) fn around(range: StorageRange) -> Self {
        let word = wgpu::COPY_BUFFER_ALIGNMENT;
        let skip = if range.size == 0 { 0 } else { range.offset % word };
        let size = (skip + range.size).next_multiple_of(word);
        Self {
            range: StorageRange::new(range.page, range.offset - skip, size),
            shown: skip as usize..(skip + range.size) as usize,
        }
    }
}

#[derive(Debug)]
pub(crate) enum View<M> {
    Shadow(M),
    Copy(Vec<u8>),
}

impl<M: Deref<Target = [u8]>> View<M> {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Shadow(mapping) => mapping,
            Self::Copy(bytes) => bytes,
        }
    }
}

/// Copies whole words out of a read-back buffer, and leaves it unmapped.
pub(crate) fn read_back(
    device: &WgpuDevice,
    buffer: &wgpu::Buffer,
    words: StorageRange,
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
            device.wait(None, MAP_TIMEOUT)?;
            mapped.recv_timeout(MAP_TIMEOUT).map_err(|_| StorageError::TimedOut)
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

/// Bytes of a page, for reading.
#[derive(Debug)]
pub struct WgpuMapping {
    view: View<HostMapping>,
    words: Words,
    _lease: Lease,
}

impl WgpuMapping {
    pub(crate) fn new(view: View<HostMapping>, words: Words, lease: Lease) -> Self {
        Self { view, words, _lease: lease }
    }
}

impl Deref for WgpuMapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.view.bytes()[self.words.shown.clone()]
    }
}

/// Bytes of a page, which are sent to the device when the mapping ends. That never waits for it.
#[derive(Debug)]
pub struct WgpuMappingMut {
    view: View<HostMappingMut>,
    words: Words,
    device: WgpuDevice,
    /// Empty once the bytes are sent, or the page is released.
    buffer: Weak<wgpu::Buffer>,
    _lease: Lease,
}

impl WgpuMappingMut {
    pub(crate) fn new(
        view: View<HostMappingMut>,
        words: Words,
        lease: Lease,
        device: &WgpuDevice,
        buffer: Weak<wgpu::Buffer>,
    ) -> Self {
        Self { view, words, device: device.clone(), buffer, _lease: lease }
    }

    fn send(&mut self) -> Result<(), StorageError> {
        let buffer = std::mem::take(&mut self.buffer).upgrade();
        let Some(buffer) = buffer.filter(|_| self.words.range.size > 0) else { return Ok(()) };
        let queue = self.device.raw_queue();
        self.device
            .scoped(|| queue.write_buffer(&buffer, self.words.range.offset, self.view.bytes()))
    }
}

impl Deref for WgpuMappingMut {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.view.bytes()[self.words.shown.clone()]
    }
}

impl DerefMut for WgpuMappingMut {
    fn deref_mut(&mut self) -> &mut [u8] {
        let bytes: &mut [u8] = match &mut self.view {
            View::Shadow(mapping) => mapping,
            View::Copy(bytes) => bytes,
        };
        &mut bytes[self.words.shown.clone()]
    }
}

impl MappingMut for WgpuMappingMut {
    fn finish(mut self) -> Result<(), StorageError> {
        self.send()
    }
}

impl Drop for WgpuMappingMut {
    fn drop(&mut self) {
        // Only `finish` can report a failure.
        let _ = self.send();
    }
}
