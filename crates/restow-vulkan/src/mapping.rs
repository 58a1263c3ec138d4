//! Mapped ranges.
//!
//! A mapping holds its page's [`Place`], so its bytes are neither freed nor given to another page
//! while it lives, and a lease, so no mapping for writing overlaps another. On non-coherent memory
//! the lease covers whole atoms, because invalidating one range discards its neighbour's writes.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use restow_storage::{Lease, Leases, MappingMut, StorageError, StorageRange};

use crate::memory::DriverMemory;

/// Where a page's bytes are.
#[derive(Debug)]
pub(crate) struct Place {
    pub(crate) memory: Arc<DriverMemory>,
    pub(crate) offset: u64,
}

/// A range mapped for reading. It keeps its driver allocation alive.
#[derive(Debug)]
pub struct VulkanMapping {
    bytes: NonNull<[u8]>,
    /// Where the bytes start in the driver allocation.
    offset: u64,
    place: Arc<Place>,
    _lease: Lease,
}

// SAFETY: mapped memory belongs to no thread, and the lease gives it the aliasing rules of a slice.
unsafe impl Send for VulkanMapping {}
// SAFETY: as above; a shared reference only reads.
unsafe impl Sync for VulkanMapping {}

impl VulkanMapping {
    /// `range` lies in the page at `place`.
    pub(crate) fn new(
        place: &Arc<Place>,
        range: StorageRange,
        lease: impl FnOnce(StorageRange) -> Result<Lease, StorageError>,
    ) -> Result<Self, StorageError> {
        let memory = &place.memory;
        let base = memory.pointer().ok_or(NOT_MAPPABLE)?;
        let offset = place.offset + range.offset;
        let _lease = lease(match memory.atoms(offset, range.size) {
            // A page starts on an atom, so its atoms do not start before it.
            Some(atoms) => StorageRange::new(range.page, atoms.offset - place.offset, atoms.size),
            None => range,
        })?;
        memory.invalidate(offset, range.size)?;
        // SAFETY: the range lies in an allocation that is mapped whole, so its figures fit `usize`.
        let start = unsafe { base.add(offset as usize) };
        let bytes = NonNull::slice_from_raw_parts(start, range.size as usize);
        Ok(Self { bytes, offset, place: place.clone(), _lease })
    }
}

pub(crate) const NOT_MAPPABLE: StorageError =
    StorageError::Unsupported("mapping memory that the host cannot see");

impl Deref for VulkanMapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `place` keeps the bytes mapped, and the lease keeps other writers away.
        unsafe { self.bytes.as_ref() }
    }
}

/// A range mapped for writing. It keeps its driver allocation alive, and on non-coherent memory
/// it flushes when finished or dropped.
#[derive(Debug)]
pub struct VulkanMappingMut {
    mapping: VulkanMapping,
    flushed: bool,
}

impl VulkanMappingMut {
    pub(crate) fn new(
        place: &Arc<Place>,
        range: StorageRange,
        leases: &Leases,
    ) -> Result<Self, StorageError> {
        let mapping = VulkanMapping::new(place, range, |range| leases.write(range))?;
        Ok(Self { mapping, flushed: false })
    }

    fn flush(&mut self) -> Result<(), StorageError> {
        if std::mem::replace(&mut self.flushed, true) {
            return Ok(());
        }
        self.mapping.place.memory.flush(self.mapping.offset, self.len() as u64)
    }
}

impl Deref for VulkanMappingMut {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.mapping
    }
}

impl DerefMut for VulkanMappingMut {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: `place` keeps the bytes mapped, and a lease for writing excludes every other.
        unsafe { self.mapping.bytes.as_mut() }
    }
}

impl MappingMut for VulkanMappingMut {
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        crate::streaming::copy(&mut self[offset..][..bytes.len()], bytes);
    }

    fn finish(mut self) -> Result<(), StorageError> {
        self.flush()?;
        self.mapping.place.memory.device().alive()
    }
}

impl Drop for VulkanMappingMut {
    fn drop(&mut self) {
        // `finish` is the way to hear of a failure.
        let _ = self.flush();
    }
}
