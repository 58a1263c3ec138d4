#![doc = include_str!("../README.md")]
#![cfg_attr(not(all(target_os = "linux", target_arch = "x86_64")), allow(dead_code))]

pub mod captures;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod hooks;
mod observer;
mod reporting;

/// Other targets have no hooks.
#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
mod hooks {
    pub(crate) fn follow_captures(_: fn(*mut std::ffi::c_void)) {}

    pub(crate) fn watch(_: &'static dyn crate::observer::Observer) -> bool {
        false
    }

    pub(crate) fn stream_used_by(_: impl FnOnce()) -> Option<*mut std::ffi::c_void> {
        None
    }

    pub(crate) fn lend(_: u64, _: u64, _: impl FnOnce()) -> bool {
        false
    }

    pub(crate) fn unknown_functions() -> Vec<String> {
        Vec::new()
    }
}

use std::ffi::c_void;

pub use observer::{Kind, Observer, Status, Work};
pub use reporting::{report_work, unwatched};

/// Starts counting [`captures`], and has `on_destroy` called before a stream is destroyed, unless that
/// happens in [`unwatched`]. Only the first call does anything. It loads the driver's library, but does not
/// start CUDA.
pub fn follow_captures(on_destroy: fn(stream: *mut c_void)) {
    hooks::follow_captures(on_destroy);
}

/// Hooks every driver function that may touch device memory. It does not start CUDA.
///
/// Returns false if any could not be hooked, and then the observer is never called. A process has one
/// observer: later calls ignore theirs, and return the first call's answer.
pub fn watch(observer: &'static dyn Observer) -> bool {
    hooks::watch(observer)
}

/// The driver's functions that this crate does not know, whose calls are [`Kind::Unknown`].
pub fn unknown_functions() -> Vec<String> {
    hooks::unknown_functions()
}

/// Finds the `CUstream` of a runtime that hides it. `record_event` makes the runtime call `cuEventRecord`
/// on this thread, and the stream of the last such call is returned.
///
/// Returns `None` if there was no such call, or if the driver cannot be hooked.
pub fn stream_used_by(record_event: impl FnOnce()) -> Option<*mut c_void> {
    hooks::stream_used_by(record_event)
}

/// Gives memory to a runtime that takes only its own. Within `allocate`, this thread's first `cuMemAlloc`
/// or `cuMemAllocAsync` of exactly `size` bytes allocates nothing, and returns `address`.
///
/// Returns whether there was such a call. If the driver cannot be hooked, `allocate` does not run.
///
/// # Safety
/// The runtime never frees that allocation, and uses only those of its bytes that have memory behind them.
pub unsafe fn lend(address: u64, size: u64, allocate: impl FnOnce()) -> bool {
    hooks::lend(address, size, allocate)
}
