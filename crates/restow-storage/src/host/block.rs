//! Zeroed, aligned memory from the global allocator.
//!
//! A block hands out only pointers. Whoever follows one has a lease on the range, or excludes all
//! leases and other copies.

use alloc::alloc::{Layout, alloc_zeroed, dealloc};
use core::ptr::NonNull;

use crate::{StorageError, StorageRange};

#[derive(Debug)]
pub(super) struct Block {
    base: NonNull<u8>,
    layout: Layout,
    /// The aligned bytes are `skip..skip + size` of the allocation.
    skip: usize,
    size: u64,
}

// SAFETY: the block owns its memory, which any thread may free.
unsafe impl Send for Block {}
// SAFETY: its methods never touch the bytes; see the module's rule for those who do.
unsafe impl Sync for Block {}

impl Block {
    pub(super) fn new(size: u64, alignment: u64) -> Result<Self, StorageError> {
        // Aligned by hand: the system allocator gives untouched zero pages only at its own small
        // alignment, and otherwise writes every byte.
        let alignment = alignment.max(1);
        let layout = size
            .checked_add(alignment)
            .and_then(|padded| Layout::array::<u8>(usize::try_from(padded).ok()?).ok())
            .ok_or(StorageError::OutOfMemory)?;
        // SAFETY: the layout's size is at least `alignment`, so not 0.
        let base =
            NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or(StorageError::OutOfMemory)?;
        let skip = alignment as usize - base.addr().get() % alignment as usize;
        Ok(Self { base, layout, skip, size })
    }

    /// The bytes of `range`, all initialised, and valid while the block lives.
    pub(super) fn bytes(&self, range: StorageRange) -> *mut [u8] {
        assert!(range.end() <= self.size, "the range was checked against its page");
        let start = self.base.as_ptr().wrapping_add(self.skip + range.offset as usize);
        core::ptr::slice_from_raw_parts_mut(start, range.size as usize)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `base` came from the global allocator with this layout, and is freed only here.
        unsafe { dealloc(self.base.as_ptr(), self.layout) }
    }
}
