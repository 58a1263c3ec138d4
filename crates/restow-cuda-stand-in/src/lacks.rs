//! What some machines lack, though the device's attributes promise it or the stand-in usually has it.

use std::ffi::{CStr, c_char};
use std::sync::Mutex;

/// Pieces on the host, as in a container without NUMA support.
pub(crate) const HOST_PIECES: &str = "host pieces";
/// Pieces for RDMA, as on WSL2.
pub(crate) const RDMA: &str = "RDMA";
/// A true figure of free memory, as on Jetson, where the page cache counts as used.
pub(crate) const FREE_FIGURE: &str = "free figure";
/// Events for a whole context, as before CUDA 12.5.
pub(crate) const CONTEXT_EVENTS: &str = "context events";
/// A new handle for each stream. The driver gives a destroyed stream's handle to the next new one.
pub(crate) const FRESH_HANDLES: &str = "fresh handles";
/// Any more host memory to pin.
pub(crate) const HOST_MEMORY: &str = "host memory";

static LACKING: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub(crate) fn lacks(what: &str) -> bool {
    LACKING.lock().expect("nothing panics here").iter().any(|it| it == what)
}

/// Takes one of this module's constants away from the process.
#[unsafe(no_mangle)]
unsafe extern "C" fn stand_in_lack(what: *const c_char) {
    // SAFETY: the caller gives a string.
    let what = unsafe { CStr::from_ptr(what) }.to_string_lossy();
    let known = [HOST_PIECES, RDMA, FREE_FIGURE, CONTEXT_EVENTS, FRESH_HANDLES, HOST_MEMORY];
    assert!(known.contains(&&*what), "{what}");
    LACKING.lock().expect("nothing panics here").push(what.into_owned());
}
