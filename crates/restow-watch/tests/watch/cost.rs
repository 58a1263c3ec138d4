//! What a reported launch costs.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use crate::harness::*;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

/// Counts the allocations of the watcher and the tests. The driver has an allocator of its own.
struct Counting;

// SAFETY: it passes each call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_second_launch_allocates_nothing_and_asks_the_driver_nothing() {
    let (_turn, stream) = start();
    let table = [A; 512];
    let parameters = [at(&table)];
    let arguments = launch(kernel(&[4096]).1, stream, at(&parameters), 0);
    assert_eq!(heard_of("cuLaunchKernel", &arguments), [queued(stream, &table)]);
    let function = function("cuLaunchKernel");
    IS_DEAF.set(true);
    // The driver's second call from now would fail.
    call("stand_in_fail", &[0, 1, NOT_SUPPORTED.into()]);
    let before = ALLOCATIONS.get();
    assert_eq!((call_at(function, &arguments), ALLOCATIONS.get()), (0, before));
}
