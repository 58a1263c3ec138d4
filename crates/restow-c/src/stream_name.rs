//! The key by which restow knows one of the program's streams.

use std::ffi::c_void;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, ThreadId};

/// More devices than any machine has.
pub(crate) const MOST_DEVICES: usize = 64;
/// `CU_STREAM_LEGACY`, which is the default stream under another name.
const LEGACY: usize = 1;
/// `CU_STREAM_PER_THREAD`, which names a different stream on each thread.
const PER_THREAD: usize = 2;

/// How many streams have been destroyed. The driver gives their handles to new streams.
static DESTROYED: AtomicU64 = AtomicU64::new(0);

pub(crate) fn note_destruction() {
    DESTROYED.fetch_add(1, Ordering::SeqCst);
}

/// A stream of a device. The stream may have been destroyed since.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StreamName {
    pub(crate) device: usize,
    handle: usize,
    /// The thread that named the stream, if it is the per-thread default stream.
    thread: Option<ThreadId>,
    /// Whether it stands for the work of every stream, on the memory that is lent to a pool.
    pub(crate) is_for_pools: bool,
}

impl StreamName {
    #[inline]
    pub(crate) fn new(device: usize, stream: *mut c_void) -> Self {
        let handle = if stream.addr() == LEGACY { 0 } else { stream.expose_provenance() };
        let thread = (handle == PER_THREAD).then(|| thread::current().id());
        Self { device, handle, thread, is_for_pools: false }
    }

    pub(crate) fn for_pools(device: usize) -> Self {
        Self { device, handle: 0, thread: None, is_for_pools: true }
    }

    /// A number that no other stream of the process has or had. A stream's number changes whenever some
    /// stream is destroyed. Each context has default streams of its own.
    pub(crate) fn key_in(self, context: *mut c_void) -> u64 {
        let identity = (context, self.handle, self.thread, DESTROYED.load(Ordering::SeqCst));
        BuildHasherDefault::<DefaultHasher>::new().hash_one(identity)
    }

    #[inline]
    pub(crate) fn handle(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.handle)
    }
}
