//! Mappings, as bytes on the host.
//!
//! wgpu moves whole words, so a mapping leases, reads and writes the words around its range.
//!
//! The runtime's own commands can write any page unseen, so reading always asks the device. Writing
//! must not destroy such bytes either, yet should not wait for them. So `write` sends only the words
//! that it touches, and a mapping fetches the others only if someone looks at them.

use std::ops::{Deref, DerefMut, Range};
use std::sync::{OnceLock, Weak};
use std::time::Duration;

use restow_storage::host::HostMappingMut;
use restow_storage::{Lease, MappingMut, StorageError, StorageRange};

use crate::WgpuDevice;
use crate::read_back::read_back;

const WORD: usize = wgpu::COPY_BUFFER_ALIGNMENT as usize;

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

/// Bytes of a page, for reading.
#[derive(Debug)]
pub struct WgpuMapping {
    bytes: Vec<u8>,
    words: Words,
    _lease: Lease,
}

impl WgpuMapping {
    pub(crate) fn new(bytes: Vec<u8>, words: Words, lease: Lease) -> Self {
        Self { bytes, words, _lease: lease }
    }
}

impl Deref for WgpuMapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.words.shown.clone()]
    }
}

/// The host's copy of a mapping's words.
#[derive(Debug)]
pub(crate) enum View {
    Shadow(HostMappingMut),
    Fetched(Vec<u8>),
}

impl View {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Shadow(mapping) => mapping,
            Self::Fetched(bytes) => bytes,
        }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Shadow(mapping) => mapping,
            Self::Fetched(bytes) => bytes,
        }
    }
}

/// Bytes of a page, which are with the device's queue by the time that the mapping ends.
///
/// [`write`](MappingMut::write) of whole words never waits. In uniform memory, any other access first
/// waits for the queue, to fetch the present bytes. If that fails they read as 0, nothing more is sent,
/// and [`finish`](MappingMut::finish) gives the error.
#[derive(Debug)]
pub struct WgpuMappingMut {
    /// Empty until the bytes are needed.
    view: OnceLock<View>,
    /// Whether the view was lent as a slice, so that any of it may have changed.
    is_dirty: bool,
    /// The first failure to fetch or send.
    failure: OnceLock<StorageError>,
    words: Words,
    device: WgpuDevice,
    /// Empty once the page is released.
    buffer: Weak<wgpu::Buffer>,
    timeout: Duration,
    _lease: Lease,
}

impl WgpuMappingMut {
    pub(crate) fn new(
        view: Option<View>,
        words: Words,
        lease: Lease,
        device: &WgpuDevice,
        buffer: Weak<wgpu::Buffer>,
        timeout: Duration,
    ) -> Self {
        Self {
            view: view.map(OnceLock::from).unwrap_or_default(),
            is_dirty: false,
            failure: OnceLock::new(),
            words,
            device: device.clone(),
            buffer,
            timeout,
            _lease: lease,
        }
    }

    fn fail(&self, error: StorageError) {
        self.failure.get_or_init(|| error);
    }

    fn view(&self) -> &View {
        self.view.get_or_init(|| {
            let range = self.words.range;
            let fetched = self.buffer.upgrade().and_then(|buffer| {
                let bytes = read_back(&self.device, &buffer, range, self.timeout);
                bytes.map_err(|error| self.fail(error)).ok()
            });
            View::Fetched(fetched.unwrap_or_else(|| vec![0; range.size as usize]))
        })
    }

    fn view_mut(&mut self) -> &mut [u8] {
        self.view();
        self.view.get_mut().expect("it was just fetched").bytes_mut()
    }

    /// Sends whole words, from `offset` in the mapping's words.
    fn send(&self, offset: usize, words: &[u8]) {
        let Some(buffer) = self.buffer.upgrade() else { return };
        if words.is_empty() || self.failure.get().is_some() {
            return;
        }
        let (queue, offset) = (self.device.raw_queue(), self.words.range.offset + offset as u64);
        if let Err(error) = self.device.scoped(|| queue.write_buffer(&buffer, offset, words)) {
            self.fail(error);
        }
    }

    fn send_if_dirty(&mut self) {
        if std::mem::take(&mut self.is_dirty) {
            self.send(0, self.view().bytes());
        }
    }
}

impl Deref for WgpuMappingMut {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.view().bytes()[self.words.shown.clone()]
    }
}

impl DerefMut for WgpuMappingMut {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.is_dirty = true;
        let shown = self.words.shown.clone();
        &mut self.view_mut()[shown]
    }
}

impl MappingMut for WgpuMappingMut {
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        let size = self.words.shown.len();
        assert!(offset <= size && bytes.len() <= size - offset, "a write leaves its mapping");
        if bytes.is_empty() {
            return;
        }
        let start = self.words.shown.start + offset;
        let end = start + bytes.len();
        let around = start - start % WORD..end.next_multiple_of(WORD);
        if self.view.get().is_none() && around == (start..end) {
            return self.send(start, bytes);
        }
        self.view_mut()[start..end].copy_from_slice(bytes);
        if !self.is_dirty {
            self.send(around.start, &self.view().bytes()[around]);
        }
    }

    fn finish(mut self) -> Result<(), StorageError> {
        self.send_if_dirty();
        self.device.check_alive()?;
        self.failure.take().map_or(Ok(()), Err)
    }
}

impl Drop for WgpuMappingMut {
    fn drop(&mut self) {
        // Only `finish` can report a failure.
        self.send_if_dirty();
    }
}
