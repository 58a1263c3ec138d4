//! What the watcher tells its user.

use std::ffi::c_void;
use std::ops::Range;

/// The driver's `CUresult`. Zero is success.
pub type Status = u32;

/// Hears of the program's calls to the driver, on the threads that make them. The driver calls that its
/// methods make are not reported. A panic in a method aborts the process.
pub trait Observer: Sync {
    /// Stands in for one call. It must call `run` at most once and return its status, or return an error
    /// without calling it.
    fn around(&self, work: &Work<'_>, run: &mut dyn FnMut() -> Status) -> Status;

    /// Called before each copy of at most 64 KiB from host memory to the device, also a captured one, and
    /// again before each launch of a graph that holds the copy. `entries` are the copy's aligned 8-byte words
    /// that could be addresses, as pairs of the address that is written and the word. It is not called if
    /// there are none.
    fn note_upload(&self, entries: &[(u64, u64)]);

    /// Called before each linear copy whose source may be on a device, also a captured one. Such a copy
    /// may carry pointers that were uploaded earlier.
    fn note_copy(&self, _source: Range<u64>, _target: u64) {}

    /// An allocation, a module's loading or a launch failed for lack of device memory. `bytes` is the size
    /// that it asked for, if the call gives one. Returning true has the call tried again.
    fn make_room(&self, bytes: Option<u64>) -> bool;
}

/// One call of the driver.
#[derive(Clone, Copy, Debug)]
pub struct Work<'a> {
    /// Every word of the call that could be a device address, in a stable order. A word may be repeated.
    pub words: &'a [u64],
    /// What the call does with those addresses.
    pub kind: Kind,
}

/// What a call does with the addresses that it names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// It puts work on a stream.
    Queued {
        /// Valid during [`Observer::around`]. Null is the legacy default stream, and 2 is the calling
        /// thread's default stream. A call with no stream argument gives its default stream.
        stream: *mut c_void,
    },
    /// Its stream is capturing, so it does not run now. This kind is reported even before
    /// [`report_work`](crate::report_work) is on.
    Captured,
    /// It does no work on the device, but the driver needs the addresses mapped during the call.
    Query,
    /// It hands the addresses on for later uses that cannot be seen. This kind is reported even before
    /// [`report_work`](crate::report_work) is on.
    Exported,
    /// The watcher does not know the function, or cannot read its kernel or graph. It may touch anything,
    /// on any stream.
    Unknown,
}
