//! The key by which restow knows one of the program's streams.

use std::ffi::c_void;
use std::thread::{self, ThreadId};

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

    #[inline]
    pub(crate) fn handle(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.handle)
    }
}
