//! Injected errors. Each thread has its own plan, and a call that fails does nothing else.

use std::cell::RefCell;
use std::ffi::{CStr, c_char};

use crate::status::{Outcome, Status};

/// A failure of these can only leak, so they are struck by name alone.
const GIVING_BACK: [&str; 5] = ["Free", "Destroy", "Release", "Unmap", "Unload"];

struct Fault {
    function: Option<String>,
    after: u32,
    error: Status,
}

thread_local!(static PLAN: RefCell<Option<Fault>> = const { RefCell::new(None) });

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

/// Drops this thread's plan, and says whether it had struck.
#[unsafe(no_mangle)]
extern "C" fn stand_in_heal() -> bool {
    PLAN.take().is_none()
}
