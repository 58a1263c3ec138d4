//! The reordering device's host memory does not grow with its work, even if nobody ever waits.
//!
//! The only test in its binary, since it counts the bytes of the global allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use restow_storage::reorder::{Commands, ReorderStorage};
use restow_storage::{Memory, PageRequest, Storage, Timeline, Wait};

static HELD: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes on to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn ten_times_the_work_holds_no_more_memory() {
    let mut storage = ReorderStorage::new();
    let device = storage.device();
    let request = PageRequest::new(256, Memory::Device);
    let kept = storage.allocate(&request).unwrap().id;
    let (neglected_queue, neglected_timeline) = (device.queue(), device.timeline());
    let mut early = 0;
    for value in 1..=50_000 {
        let page = storage.allocate(&request).unwrap().id;
        let (queue, timeline) = (device.queue(), device.timeline());
        for (page, queue, timeline) in
            [(kept, &neglected_queue, &neglected_timeline), (page, &queue, &timeline)]
        {
            let mut commands = Commands::new();
            commands.write(page, 0, [2; 16]);
            queue.execute(commands, &[], &Wait { timeline: timeline.clone(), value }).unwrap();
        }
        timeline.wait(value, Duration::MAX).unwrap();
        storage.release(page);
        if value == 5_000 {
            early = HELD.load(Relaxed);
        }
    }
    // Under a byte for each further turn; the margin is for the test harness's own thread.
    assert!(HELD.load(Relaxed) < early + 16_384, "from {early} to {HELD:?} bytes");
    device.assert_clean();
}
