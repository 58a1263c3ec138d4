//! What happens in the child of a fork.
//!
//! That child cannot use CUDA, and a thread that it lacks may have held any of this library's locks. So
//! the child takes no lock: its frees do nothing, and its requests are refused.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};

static IS_CHILD: AtomicBool = AtomicBool::new(false);

/// The socket on which memory is shared. A child closes it, or else receivers would wait on it for ever
/// once the parent has ended.
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(crate) static LISTENER: AtomicI32 = AtomicI32::new(-1);

/// Whether this process was forked from one that had begun to use a device.
#[inline]
pub(crate) fn is_child() -> bool {
    IS_CHILD.load(Ordering::Relaxed)
}

/// Makes [`is_child`] true in the children of later forks.
pub(crate) fn watch() {
    static WATCHING: Once = Once::new();
    WATCHING.call_once(|| {
        #[cfg(target_os = "linux")]
        // SAFETY: the handler does only what is allowed after a fork, and this library is never unloaded.
        unsafe {
            libc::pthread_atfork(None, None, Some(in_child));
        }
    });
}

#[cfg(target_os = "linux")]
extern "C" fn in_child() {
    IS_CHILD.store(true, Ordering::Relaxed);
    if let listener @ 0.. = LISTENER.swap(-1, Ordering::Relaxed) {
        // SAFETY: the thread that owns the descriptor does not exist in the child.
        unsafe { libc::close(listener) };
    }
}
