//! Pinned host memory for a pager.

use std::ops::Range;

use restow_storage::StorageError;

use crate::CudaDevice;
use crate::memory::DriverMemory;
use crate::side::Side;

/// Pinned host memory, which the host and the device reach at the same addresses. Dropping it never waits.
#[derive(Debug)]
pub struct PinnedSlab(DriverMemory);

impl PinnedSlab {
    /// Pins at least `size` bytes, which takes about half a second a GiB.
    ///
    /// # Errors
    /// [`StorageError::OutOfMemory`], or the driver's.
    pub fn new(device: &CudaDevice, size: u64) -> Result<Self, StorageError> {
        DriverMemory::new(device, Side::Host, size, u64::MAX).map(Self)
    }

    /// Its addresses.
    pub fn addresses(&self) -> Range<u64> {
        self.0.address()..self.0.address() + self.0.size()
    }
}
