//! Whether any stream of the process is capturing a graph.
//!
//! A wait for the whole context ruins every capture that is under way, whichever library began it, and
//! the driver has no call that tells whether there is one. So [`follow_captures`](crate::follow_captures)
//! counts them. Without its hooks a capture may be under way at any time.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

static IS_COUNTING: AtomicBool = AtomicBool::new(false);
/// The captures under way, and the calls that may be beginning one. Changes only under [`GATE`].
static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);
/// How often [`UNDER_WAY`] has fallen to zero.
static ERA: AtomicU64 = AtomicU64::new(0);
/// No capture can begin while this is held.
static GATE: Mutex<()> = Mutex::new(());

fn gate() -> MutexGuard<'static, ()> {
    GATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Says that from now on, every call that begins or ends a capture goes through [`count`].
pub(crate) fn start_counting() {
    IS_COUNTING.store(true, Ordering::Release);
}

/// Runs a call of the driver that may begin or end the capture of one stream.
pub(crate) fn count<R>(is_capturing: impl Fn() -> bool, call: impl FnOnce() -> R) -> R {
    let add = |change: isize| {
        let _gate = gate();
        let count = UNDER_WAY.load(Ordering::Relaxed).saturating_add_signed(change);
        UNDER_WAY.store(count, Ordering::Release);
        ERA.fetch_add((count == 0).into(), Ordering::Release);
    };
    add(1);
    let (before, result, after) = (is_capturing(), call(), is_capturing());
    add(isize::from(after) - isize::from(before) - 1);
    result
}

/// False only if it is certain that no stream is capturing.
#[inline]
pub fn may_be_under_way() -> bool {
    !IS_COUNTING.load(Ordering::Acquire) || UNDER_WAY.load(Ordering::Acquire) > 0
}

/// A number that changes whenever the last capture under way ends.
pub fn era() -> u64 {
    ERA.load(Ordering::Acquire)
}

/// Runs `call` if it is certain that no capture is under way, and lets none begin meanwhile.
pub fn while_none<R>(call: impl FnOnce() -> R) -> Option<R> {
    let _gate = gate();
    (!may_be_under_way()).then(call)
}

/// Runs `call` unless a capture is known to be under way, and lets no counted one begin meanwhile.
pub fn unless_known<R>(call: impl FnOnce() -> R) -> Option<R> {
    let _gate = gate();
    (UNDER_WAY.load(Ordering::Acquire) == 0).then(call)
}
