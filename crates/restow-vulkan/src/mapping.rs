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
pub(crate) type Place = restow_storage::parts::Place<DriverMemory>;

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
    /// # Safety
    /// `range` lies in the page at `place`, and no unfinished copy writes it. `lease` takes its
    /// lease from the one table that all of that page's mappings and copies go through.
    pub(crate) unsafe fn new(
        place: &Arc<Place>,
        range: StorageRange,
        lease: impl FnOnce(StorageRange) -> Result<Lease, StorageError>,
    ) -> Result<Self, StorageError> {
        let (memory, page_start) = (place.memory(), place.backing().offset);
        let base = memory.pointer().ok_or(NOT_MAPPABLE)?;
        let offset = page_start + range.offset;
        let _lease = lease(match memory.atoms(offset, range.size) {
            // A page starts on an atom, so its atoms do not start before it.
            Some(atoms) => StorageRange::new(range.page, atoms.offset - page_start, atoms.size),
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
    /// What is lent in place of bytes that a recorded copy may read at any moment, since a `&mut [u8]`
    /// must be the only way to its bytes. It is written back when the mapping ends.
    stand_in: Option<Vec<u8>>,
    flushed: bool,
}

impl VulkanMappingMut {
    /// # Safety
    /// As [`VulkanMapping::new`], with `leases` as the table. No unfinished copy reads `range`
    /// either, unless `may_be_read`.
    pub(crate) unsafe fn new(
        place: &Arc<Place>,
        range: StorageRange,
        leases: &Leases,
        may_be_read: bool,
    ) -> Result<Self, StorageError> {
        // SAFETY: the caller's promise.
        let mapping = unsafe { VulkanMapping::new(place, range, |range| leases.write(range)) }?;
        let mut stand_in = may_be_read.then(Vec::new);
        if let Some(bytes) = &mut stand_in {
            bytes.try_reserve_exact(mapping.len()).map_err(|_| StorageError::OutOfMemory)?;
            bytes.extend_from_slice(&mapping);
        }
        Ok(Self { mapping, stand_in, flushed: false })
    }

    fn flush(&mut self) -> Result<(), StorageError> {
        if std::mem::replace(&mut self.flushed, true) {
            return Ok(());
        }
        if let Some(bytes) = &self.stand_in {
            let target = self.mapping.bytes.cast::<u8>().as_ptr();
            // SAFETY: both are as long, and the lease keeps the host's other uses away. The device may
            // be reading, so no reference is made.
            unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
        self.mapping.place.memory().flush(self.mapping.offset, self.len() as u64)
    }
}

impl Deref for VulkanMappingMut {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.stand_in.as_deref().unwrap_or_else(|| &self.mapping)
    }
}

impl DerefMut for VulkanMappingMut {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.stand_in {
            Some(bytes) => bytes,
            // SAFETY: `place` keeps the bytes mapped, no copy was using them, and a lease for writing
            // excludes every other mapping and every later copy.
            None => unsafe { self.mapping.bytes.as_mut() },
        }
    }
}

impl MappingMut for VulkanMappingMut {
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        crate::streaming::copy(&mut self[offset..][..bytes.len()], bytes);
    }

    fn finish(mut self) -> Result<(), StorageError> {
        self.flush()?;
        self.mapping.place.memory().device().alive()
    }
}

impl Drop for VulkanMappingMut {
    fn drop(&mut self) {
        // `finish` is the way to hear of a failure.
        let _ = self.flush();
    }
}
