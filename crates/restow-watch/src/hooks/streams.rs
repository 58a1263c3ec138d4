//! Hears when the program begins or ends a capture, or destroys a stream.
//!
//! If any of these functions cannot be hooked, a capture may always be under way.

use std::ffi::c_void;
use std::sync::Once;

use super::call::{Call, Handler};
use super::driver::{self, PER_THREAD_STREAM};
use super::patch;
use crate::captures;
use crate::observer::Status;
use crate::reporting::{is_unwatched, unwatched};

/// Each takes the stream first, and has a `_ptsz` variant. An older driver lacks some of them.
pub(crate) const CAPTURING: [&str; 6] = [
    "cuStreamBeginCapture",
    "cuStreamBeginCapture_v2",
    "cuStreamBeginCaptureToGraph",
    "cuStreamBeginCaptureToCig",
    "cuStreamEndCapture",
    "cuStreamEndCaptureToCig",
];
pub(crate) const DESTROYING: [&str; 2] = ["cuStreamDestroy", "cuStreamDestroy_v2"];

pub(crate) fn follow_captures(on_destroy: fn(*mut c_void)) {
    static FOLLOWING: Once = Once::new();
    FOLLOWING.call_once(|| {
        let destroy = move |call: &Call| {
            // This crate's user may hold its own locks while it destroys a stream of its own.
            if !is_unwatched() {
                unwatched(|| on_destroy(call.argument(0) as *mut c_void));
            }
            call.run()
        };
        let capturing =
            CAPTURING.iter().flat_map(|name| [name.to_string(), format!("{name}_ptsz")]);
        let capturing = capturing.map(|name| (name, Box::new(count_capture) as Handler));
        let destroying = DESTROYING.map(|name| (name.to_string(), Box::new(destroy) as Handler));
        let mut functions: Vec<_> = (capturing.chain(destroying))
            .filter_map(|(name, handler)| Some((driver::address_of(&name)?, handler)))
            .collect();
        // Two names may share one function.
        functions.sort_by_key(|&(address, _)| address);
        functions.dedup_by_key(|&mut (address, _)| address);
        // SAFETY: these are distinct functions of the driver, and only this module hooks them.
        if unsafe { patch::hook_all(functions) }.is_some() {
            captures::start_counting();
        }
    });
}

fn count_capture(call: &Call) -> Status {
    // The legacy default stream cannot capture, so null can only mean the per-thread one.
    let stream = Some(call.argument(0)).filter(|&it| it != 0).unwrap_or(PER_THREAD_STREAM);
    // SAFETY: the program is handing this stream to the driver.
    captures::count(|| unsafe { driver::is_capturing(stream) }, || call.run())
}
