//! Counts the host memory that an allocator asks for.
//!
//! Outside [`held_by`] the count costs one load of a flag, so it does not weigh on the timings.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;

use ash::vk;

thread_local!(static HELD: Cell<Option<isize>> = const { Cell::new(None) });

/// The bytes that this thread allocated during `make` and that its result still holds.
pub(crate) fn held_by<T>(make: impl FnOnce() -> T) -> usize {
    HELD.set(Some(0));
    let _kept = make();
    HELD.take().and_then(|held| held.try_into().ok()).expect("it frees nothing that came before")
}

#[inline]
fn count(bytes: isize) {
    if let Some(held) = HELD.get() {
        HELD.set(Some(held + bytes));
    }
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged, and counting does not allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promises are the ones that this needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: as in `alloc`.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        // SAFETY: as in `alloc`.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: as in `alloc`.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Callbacks through which C++ code is counted too, if a count is running. Only for the fake
/// driver: they cannot reallocate, which VMA never does and a real driver may.
pub(crate) fn callbacks() -> Option<vk::AllocationCallbacks<'static>> {
    let callbacks = vk::AllocationCallbacks::default();
    HELD.get().map(|_| callbacks.pfn_allocation(Some(c_allocate)).pfn_free(Some(c_free)))
}

/// Vulkan frees without a size, so each block has its layout in a header, which is not counted.
const HEADER: usize = 64;

unsafe extern "system" fn c_allocate(
    _: *mut c_void,
    size: usize,
    alignment: usize,
    _: vk::SystemAllocationScope,
) -> *mut c_void {
    assert!(alignment <= HEADER, "the header would break the alignment");
    let layout = Layout::from_size_align(HEADER + size, HEADER).expect("a size that C++ asked for");
    count(size as isize);
    // SAFETY: the layout is not empty, and starts with room for a `Layout`, aligned.
    unsafe {
        let block = System.alloc(layout);
        if block.is_null() {
            return ptr::null_mut();
        }
        block.cast::<Layout>().write(layout);
        block.add(HEADER).cast()
    }
}

unsafe extern "system" fn c_free(_: *mut c_void, memory: *mut c_void) {
    if memory.is_null() {
        return;
    }
    // SAFETY: `memory` came from `c_allocate`, so its header lies before it.
    unsafe {
        let block = memory.cast::<u8>().sub(HEADER);
        let layout = block.cast::<Layout>().read();
        count(-((layout.size() - HEADER) as isize));
        System.dealloc(block, layout);
    }
}
