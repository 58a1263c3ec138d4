//! A lock that a back end shares with the runtime.

/// The lock of a device queue that the runtime also submits to.
///
/// A runtime may call the manager while it holds that lock. So the manager takes it *before* its own,
/// in every call that may reach the queue, and the two are always taken in one order.
pub trait QueueLock: Send + Sync {
    /// Runs `work` once, with the lock held. The thread may hold it already, and the back end's own
    /// calls within `work` take it again without blocking.
    fn hold(&self, work: &mut dyn FnMut());
}
