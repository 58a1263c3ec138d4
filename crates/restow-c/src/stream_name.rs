//! The key by which restow knows one of the program's streams.

use std::ffi::c_void;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::thread::{self, ThreadId};

/// More devices than any machine has.
pub(crate) const MOST_DEVICES: usize = 64;
/// `CU_STREAM_LEGACY`, which is the default stream under another name.
const LEGACY: usize = 1;
/// `CU_STREAM_PER_THREAD`, which names a different stream on each thread.
const PER_THREAD: usize = 2;

/// A stream of a device. The stream may have been destroyed since.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StreamName {
    pub(crate) device: usize,
    handle: usize,
    /// The thread that named the stream, if it is the per-thread default stream.
    thread: Option<ThreadId>,
}

impl StreamName {
    #[inline]
    pub(crate) fn new(device: usize, stream: *mut c_void) -> Self {
        let handle = if stream.addr() == LEGACY { 0 } else { stream.expose_provenance() };
        Self { device, handle, thread: (handle == PER_THREAD).then(|| thread::current().id()) }
    }

    /// A number that differs between the streams of a process.
    pub(crate) fn key(self) -> u64 {
        let hash = |thread| BuildHasherDefault::<DefaultHasher>::new().hash_one(thread);
        self.thread.map_or(self.handle as u64, hash)
    }

    #[inline]
    pub(crate) fn handle(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.handle)
    }
}
