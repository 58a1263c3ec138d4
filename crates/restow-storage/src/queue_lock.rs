//! A lock that a back end shares with the runtime.

use alloc::sync::Arc;

/// The lock of a device queue that the runtime also submits to.
///
/// A runtime may call the manager while it holds that lock. So the manager takes it *before* its own,
/// in every call that may reach the queue, and the two are always taken in one order.
pub trait QueueLock: Send + Sync {
    /// Runs `work` once, with the lock held. The thread may hold it already, and the back end's own
    /// calls within `work` take it again without blocking.
    fn hold(&self, work: &mut dyn FnMut());
}

/// Runs `work` with each of the queues' `locks` held, in their order.
pub fn holding<R>(locks: &[Option<&Arc<dyn QueueLock>>], work: impl FnOnce() -> R) -> R {
    fn nest(locks: &[Option<&Arc<dyn QueueLock>>], work: &mut dyn FnMut()) {
        match locks {
            [] => work(),
            [None, rest @ ..] => nest(rest, work),
            [Some(lock), rest @ ..] => lock.hold(&mut || nest(rest, work)),
        }
    }
    let (mut work, mut result) = (Some(work), None);
    nest(locks, &mut || result = work.take().map(|work| work()));
    result.expect("a queue's lock runs the work once")
}
