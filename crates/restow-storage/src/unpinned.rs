//! The host memory of a pager on one of this crate's simulated devices. Those write only fingerprints
//! and sizes there, so the rest of it costs addresses alone.

use alloc::vec::Vec;
use core::ops::Range;
use core::ptr::with_exposed_provenance_mut;

use crate::StorageError;

const PAGE: u64 = 4096;

/// Ordinary memory that serves a simulated device as a slab of pinned memory.
#[derive(Debug)]
pub struct UnpinnedSlab {
    addresses: Range<u64>,
    _memory: Vec<u8>,
}

impl UnpinnedSlab {
    /// Takes `size` bytes, rounded up to whole pages of 4 KiB.
    ///
    /// # Errors
    /// [`StorageError::OutOfMemory`].
    pub fn new(size: u64) -> Result<Self, StorageError> {
        let (mut memory, pages) = (Vec::<u8>::new(), size.div_ceil(PAGE));
        let bytes = usize::try_from((pages + 1).saturating_mul(PAGE)).unwrap_or(usize::MAX);
        memory.try_reserve_exact(bytes).map_err(|_| StorageError::OutOfMemory)?;
        let start = (memory.as_mut_ptr().expose_provenance() as u64).next_multiple_of(PAGE);
        Ok(Self { addresses: start..start + pages * PAGE, _memory: memory })
    }

    /// Its addresses.
    pub fn addresses(&self) -> Range<u64> {
        self.addresses.clone()
    }
}

/// Writes what [`examine`](crate::paging::Paging::examine) has found. The packed size comes after its address.
///
/// # Safety
/// The addresses are of host memory that nothing else uses, with room for all that is written.
pub(crate) unsafe fn write_findings(
    prints_at: u64,
    prints: impl Iterator<Item = u128>,
    packed_size: Option<(u64, u64)>,
) {
    let first = with_exposed_provenance_mut::<u128>(prints_at as usize);
    // SAFETY: the caller vouches for the memory.
    unsafe {
        prints.enumerate().for_each(|(index, print)| first.add(index).write_unaligned(print));
        if let Some((at, size)) = packed_size {
            with_exposed_provenance_mut::<u64>(at as usize).write_unaligned(size);
        }
    }
}
