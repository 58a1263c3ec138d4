//! Lets restow hear when the program begins or ends a capture, or destroys a stream.
//!
//! Libraries keep pointers to the driver's functions, and CUDA's only official callbacks belong to the
//! profiler. So the first instructions of those few functions are replaced, in this process's memory,
//! with a jump to a hook. Each hook calls the driver's function with the same arguments, and returns its
//! result. If any cannot be hooked, restow assumes that a capture may always be under way.

use std::ffi::{c_uint, c_void};
use std::sync::{Once, OnceLock};

use libloading::Library;
use retour::RawDetour;

use crate::stream_name::PER_THREAD;
use crate::{captures, devices};

/// Every hooked function takes a stream and at most five more integers or pointers. On x86-64 those all
/// lie in registers, so one type serves them all.
type Function = unsafe extern "C" fn(*mut c_void, usize, usize, usize, usize, usize) -> c_uint;
type IsCapturing = unsafe extern "C" fn(*mut c_void, *mut c_uint) -> c_uint;

/// Makes the table of hooks. Each hook is given its row, by which it finds the driver's function.
macro_rules! hooks {
    ($($row:literal $name:literal $hook:ident,)+) => { [$(($name, $hook::<$row> as Function)),+] };
}

/// An older driver lacks some of these functions.
const HOOKS: [(&str, Function); 14] = hooks![
    0 "cuStreamBeginCapture" count_capture,
    1 "cuStreamBeginCapture_ptsz" count_capture,
    2 "cuStreamBeginCapture_v2" count_capture,
    3 "cuStreamBeginCapture_v2_ptsz" count_capture,
    4 "cuStreamBeginCaptureToGraph" count_capture,
    5 "cuStreamBeginCaptureToGraph_ptsz" count_capture,
    6 "cuStreamBeginCaptureToCig" count_capture,
    7 "cuStreamBeginCaptureToCig_ptsz" count_capture,
    8 "cuStreamEndCapture" count_capture,
    9 "cuStreamEndCapture_ptsz" count_capture,
    10 "cuStreamEndCaptureToCig" count_capture,
    11 "cuStreamEndCaptureToCig_ptsz" count_capture,
    12 "cuStreamDestroy" forget_stream,
    13 "cuStreamDestroy_v2" forget_stream,
];

/// What each row's function did before it was hooked.
static ORIGINALS: [OnceLock<Function>; HOOKS.len()] = [const { OnceLock::new() }; HOOKS.len()];
static IS_CAPTURING: OnceLock<IsCapturing> = OnceLock::new();

/// Hooks the driver's functions, once. It loads the driver's library, but does not start CUDA.
pub(crate) fn install() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        if hook_all().is_some() {
            captures::start_counting();
        }
    });
}

fn hook_all() -> Option<()> {
    // SAFETY: the driver's library may be loaded at any time. It is never unloaded.
    let driver = &*Box::leak(Box::new(unsafe { Library::new("libcuda.so.1") }.ok()?));
    // SAFETY: this is the function's type in cuda.h.
    IS_CAPTURING.set(*unsafe { driver.get(b"cuStreamIsCapturing") }.ok()?).ok()?;
    let mut hooked = Vec::new();
    for ((name, hook), original) in HOOKS.into_iter().zip(&ORIGINALS) {
        // SAFETY: only the symbol's address is taken.
        let Ok(target) = unsafe { driver.get::<*const ()>(name.as_bytes()) }.map(|it| *it) else {
            continue;
        };
        // Two names may share one function.
        if !hooked.contains(&target) {
            hooked.push(target);
            // SAFETY: the hook and the trampoline are called as the target is (see `Function`). The
            // original is stored before the hook can run, and the detour is leaked so that it stays.
            unsafe {
                let detour = Box::leak(Box::new(RawDetour::new(target, hook as *const ()).ok()?));
                original.set(std::mem::transmute::<&(), Function>(detour.trampoline())).ok()?;
                detour.enable().ok()?;
            }
        }
    }
    Some(())
}

unsafe extern "C" fn count_capture<const ROW: usize>(
    stream: *mut c_void,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
) -> c_uint {
    // The legacy default stream cannot capture, so null can only mean the per-thread one.
    let asked =
        if stream.is_null() { std::ptr::without_provenance_mut(PER_THREAD) } else { stream };
    let is_capturing = || {
        let mut status = 0;
        // SAFETY: the program is handing this stream to the driver, and it writes one integer.
        unsafe { IS_CAPTURING.wait()(asked, &mut status) };
        status != 0
    };
    // SAFETY: this is the call that the program made.
    captures::count(is_capturing, || unsafe { ORIGINALS[ROW].wait()(stream, a, b, c, d, e) })
}

/// The driver gives a destroyed stream's handle to the next new stream, even while the old stream's work
/// is still running. The new stream must not take over the memory that the old one freed.
unsafe extern "C" fn forget_stream<const ROW: usize>(
    stream: *mut c_void,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
) -> c_uint {
    devices::all_open().flatten().for_each(|mut device| device.forget_stream(stream));
    // SAFETY: this is the call that the program made.
    unsafe { ORIGINALS[ROW].wait()(stream, a, b, c, d, e) }
}
