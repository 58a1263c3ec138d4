//! Pages in host memory, and the mappings through which the host reaches their bytes.

use std::any::Any;
use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use restow::storage::{Lease, Leases, MappingMut, PageId, StorageError, StorageRange};

/// Bytes that stay in place, and whatever keeps them alive.
#[derive(Debug)]
pub(crate) struct HostPage {
    bytes: NonNull<[u8]>,
    owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: the owner may go to any thread, and the bytes are reached only under a lease.
unsafe impl Send for HostPage {}
// SAFETY: as for `Send`.
unsafe impl Sync for HostPage {}

impl HostPage {
    /// # Safety
    /// `bytes` are initialised and valid while `owner` lives, and the host has no other way to them.
    pub(crate) unsafe fn new(bytes: NonNull<[u8]>, owner: Box<dyn Any + Send + Sync>) -> Self {
        Self { bytes, owner }
    }

    pub(crate) fn owner(&self) -> &dyn Any {
        &*self.owner
    }
}

#[derive(Debug, Default)]
pub(crate) struct HostPages {
    pub(crate) all: HashMap<PageId, Arc<HostPage>>,
    /// What is mapped, which no copy may race with.
    pub(crate) leases: Leases,
}

impl HostPages {
    /// The page that has all of `range`.
    pub(crate) fn holding(&self, range: StorageRange) -> Result<&Arc<HostPage>, StorageError> {
        let page = self.all.get(&range.page).ok_or(StorageError::Invalid("no such page"))?;
        let is_within = range.end() <= page.bytes.len() as u64;
        is_within.then_some(page).ok_or(StorageError::Invalid("a range leaves its page"))
    }

    /// # Safety
    /// No copy that touches the range is running.
    pub(crate) unsafe fn map(&self, range: StorageRange) -> Result<Mapped, StorageError> {
        Ok(Mapped { page: self.holding(range)?.clone(), lease: self.leases.read(range)? })
    }

    /// # Safety
    /// As [`map`](Self::map).
    pub(crate) unsafe fn map_mut(&self, range: StorageRange) -> Result<MappedMut, StorageError> {
        Ok(MappedMut(Mapped {
            page: self.holding(range)?.clone(),
            lease: self.leases.write(range)?,
        }))
    }
}

/// Bytes of a page in host memory, for reading.
#[derive(Debug)]
pub struct Mapped {
    page: Arc<HostPage>,
    lease: Lease,
}

impl Mapped {
    fn bytes(&self) -> *mut [u8] {
        let StorageRange { offset, size, .. } = self.lease.range();
        let start = self.page.bytes.cast::<u8>().as_ptr().wrapping_add(offset as usize);
        std::ptr::slice_from_raw_parts_mut(start, size as usize)
    }
}

impl Deref for Mapped {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies in the page, which `self` keeps alive. Its lease keeps writers out.
        unsafe { &*self.bytes() }
    }
}

/// Bytes of a page in host memory, for writing.
#[derive(Debug)]
pub struct MappedMut(Mapped);

impl Deref for MappedMut {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for MappedMut {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and a lease for writing is the only one.
        unsafe { &mut *self.0.bytes() }
    }
}

impl MappingMut for MappedMut {
    fn finish(self) -> Result<(), StorageError> {
        Ok(())
    }
}
