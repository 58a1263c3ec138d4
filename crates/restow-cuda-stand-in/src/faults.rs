//! Injected errors. Each thread has its own plan, and one more is for all threads. A call that fails does nothing else.

use std::cell::RefCell;
use std::ffi::{CStr, c_char};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::status::{Outcome, Status};

/// A failure of a function with one of these words can only leak, so such a function fails only in a plan that
/// names it.
const GIVING_BACK: [&str; 5] = ["Free", "Destroy", "Release", "Unmap", "Unload"];

struct Fault {
    function: Option<String>,
    after: u32,
    error: Status,
}

thread_local!(static PLAN: RefCell<Option<Fault>> = const { RefCell::new(None) });
static SHARED_PLAN: Mutex<Option<Fault>> = Mutex::new(None);
/// Without a shared plan no call takes its lock, which the child of a fork could find held for ever.
static HAS_SHARED_PLAN: AtomicBool = AtomicBool::new(false);

pub(crate) fn strike(name: &str) -> Outcome {
    let strike = |plan: &mut Option<Fault>| {
        let Some(fault) = plan else { return Ok(()) };
        let counts = match &fault.function {
            Some(function) => function == name,
            None => !GIVING_BACK.iter().any(|word| name.contains(word)),
        };
        match fault.after.checked_sub(counts.into()) {
            Some(after) => fault.after = after,
            None => return plan.take().map_or(Ok(()), |fault| Err(fault.error)),
        }
        Ok(())
    };
    if HAS_SHARED_PLAN.load(Ordering::Relaxed) {
        strike(&mut SHARED_PLAN.lock().expect("no panic under the lock"))?;
    }
    // A thread that is ending has no plan any more.
    PLAN.try_with(|plan| strike(&mut plan.borrow_mut())).unwrap_or(Ok(()))
}

/// Lets `after` calls of `function`, or of any if that is null, pass on this thread, and fails the
/// next one with `error`.
#[unsafe(no_mangle)]
unsafe extern "C" fn stand_in_fail(function: *const c_char, after: u32, error: Status) {
    // SAFETY: the caller gives a string, or null.
    let function = (!function.is_null()).then(|| unsafe { CStr::from_ptr(function) });
    let function = function.map(|name| name.to_string_lossy().into_owned());
    PLAN.set(Some(Fault { function, after, error }));
}

/// Moves this thread's plan to all threads, and says whether their last plan had struck.
#[unsafe(no_mangle)]
extern "C" fn stand_in_share_plan() -> bool {
    HAS_SHARED_PLAN.store(true, Ordering::Relaxed);
    let mut shared = SHARED_PLAN.lock().expect("no panic under the lock");
    std::mem::replace(&mut *shared, PLAN.take()).is_none()
}

/// Drops this thread's plan, and says whether it had struck.
#[unsafe(no_mangle)]
extern "C" fn stand_in_heal() -> bool {
    PLAN.take().is_none()
}
