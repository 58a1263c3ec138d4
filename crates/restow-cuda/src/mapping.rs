//! The host's view of pinned memory. It is coherent, so nothing is flushed.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use restow_storage::{Lease, MappingMut, StorageError};

use crate::memory::DriverMemory;

/// The memory of a plain page. The page and each of its mappings keep that memory alive.
pub(crate) type Place = restow_storage::parts::Place<DriverMemory>;

/// The address of a plain page's first byte.
pub(crate) fn address_of(place: &Place) -> u64 {
    place.memory().address() + place.backing().offset
}

/// A range of host memory, mapped for reading.
#[derive(Debug)]
pub struct CudaMapping {
    place: Arc<Place>,
    lease: Lease,
}

/// A range of host memory, mapped for writing.
#[derive(Debug)]
pub struct CudaMappingMut(CudaMapping);

impl CudaMapping {
    /// # Safety
    /// The place is on the host, the lease lies within its page, and no copy is writing that range.
    pub(crate) unsafe fn new(place: Arc<Place>, lease: Lease) -> Self {
        Self { place, lease }
    }

    fn bytes(&self) -> *mut [u8] {
        let range = self.lease.range();
        let start = (address_of(&self.place) + range.offset) as usize;
        let start = std::ptr::with_exposed_provenance_mut(start);
        std::ptr::slice_from_raw_parts_mut(start, range.size as usize)
    }
}

impl CudaMappingMut {
    /// # Safety
    /// The mapping's lease is for writing, and no copy is reading its range.
    pub(crate) unsafe fn new(mapping: CudaMapping) -> Self {
        Self(mapping)
    }
}

impl Deref for CudaMapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the place keeps the bytes alive, and the lease keeps other writers away.
        unsafe { &*self.bytes() }
    }
}

impl Deref for CudaMappingMut {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for CudaMappingMut {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the place keeps the bytes alive, and the lease keeps everybody else away.
        unsafe { &mut *self.0.bytes() }
    }
}

impl MappingMut for CudaMappingMut {
    fn finish(self) -> Result<(), StorageError> {
        Ok(())
    }
}
