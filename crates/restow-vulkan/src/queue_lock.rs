//! The runtime's lock around a queue, made re-entrant.
//!
//! Each thread lists the locks that it holds through restow. Asked for one of those again, it gives
//! the queue without touching the runtime's lock, which need not be re-entrant itself.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use ash::vk;

use crate::lock;

/// The lock that a runtime keeps around a `VkQueue`. `Mutex<vk::Queue>` is one.
pub trait QueueLock: Send + Sync + 'static {
    /// Calls `use_queue` once, while nobody else can use the queue.
    fn with_queue(&self, use_queue: &mut dyn FnMut(vk::Queue));
}

impl QueueLock for Mutex<vk::Queue> {
    fn with_queue(&self, use_queue: &mut dyn FnMut(vk::Queue)) {
        use_queue(*lock(self));
    }
}

/// A lock that this thread holds. It lives on the stack of the call that took the lock.
struct Held {
    /// The lock's address, which only names it.
    lock: *const (),
    device: vk::Device,
    queue: vk::Queue,
    /// The lock that the thread took before this one, or null.
    outer: *const Held,
}

// A list through the stack has no destructor, so it also works while a thread's locals are dropped.
thread_local!(static INNERMOST: Cell<*const Held> = const { Cell::new(std::ptr::null()) });

/// Calls `visit` for each lock that this thread holds.
fn for_each_held(mut visit: impl FnMut(&Held)) {
    let mut next = INNERMOST.get();
    // SAFETY: `with_queue` unlinks each entry before it goes out of scope, even in a panic.
    while let Some(held) = unsafe { next.as_ref() } {
        visit(held);
        next = held.outer;
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        INNERMOST.set(self.outer);
    }
}

/// Calls `use_queue` under `lock`, which it takes unless this thread holds it already. `order` is
/// that of `device`.
pub(crate) fn with_queue(
    device: vk::Device,
    order: &LockOrder,
    lock: &Arc<dyn QueueLock>,
    use_queue: &mut dyn FnMut(vk::Queue),
) {
    let (name, mut already_held) = (Arc::as_ptr(lock).cast::<()>(), None);
    for_each_held(|held| {
        if held.lock == name {
            already_held = Some(held.queue);
        }
    });
    if let Some(queue) = already_held {
        return use_queue(queue);
    }
    lock.with_queue(&mut |queue| {
        if cfg!(debug_assertions) {
            order.note(device, queue);
        }
        let held = Held { lock: name, device, queue, outer: INNERMOST.get() };
        INNERMOST.set(&raw const held);
        use_queue(queue);
    });
}

/// The pairs of a device's queues whose locks some thread has held at once, the outer one first.
#[derive(Default)]
pub(crate) struct LockOrder(Mutex<BTreeSet<(vk::Queue, vk::Queue)>>);

impl LockOrder {
    /// Notes that this thread has just locked `inner`. Panics if that could deadlock with another.
    fn note(&self, device: vk::Device, inner: vk::Queue) {
        let mut outer = Vec::new();
        for_each_held(|held| outer.extend((held.device == device).then_some(held.queue)));
        // One lock may wrap another around the same queue.
        if outer.is_empty() || outer.contains(&inner) {
            return;
        }
        let mut pairs = lock(&self.0);
        for outer in outer {
            assert!(
                !pairs.contains(&(inner, outer)),
                "the locks of two queues were taken in both orders, which can deadlock. A manager \
                 takes the copy queue's lock, and then the sparse queue's"
            );
            pairs.insert((outer, inner));
        }
    }
}
