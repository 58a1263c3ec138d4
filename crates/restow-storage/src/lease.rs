//! The table of mapped ranges, which keeps the slices that a back end hands out from aliasing.
//!
//! Invariant: a range leased for writing overlaps no other lease. A lease that is leaked excludes
//! others for good, which is safe.

use alloc::sync::Arc;
use alloc::vec::Vec;

use crate::lock::Lock;
use crate::touch::Touch;
use crate::{CopyList, StorageError, StorageRange};

/// The ranges that are mapped now. A back end keeps one, and puts a [`Lease`] in each mapping.
///
/// Clones are the same table. Each call takes a short lock, and is linear in the leases that are out.
#[derive(Clone, Debug, Default)]
pub struct Leases(Arc<Lock<Vec<Touch>>>);

fn check_beside(wanted: Touch, held: &[Touch]) -> Result<(), StorageError> {
    let conflicts = held.iter().any(|other| other.conflicts_with(&wanted));
    if conflicts { Err(StorageError::Mapped) } else { Ok(()) }
}

impl Leases {
    /// A table with no leases.
    pub fn new() -> Self {
        Self::default()
    }

    /// Leases a range for reading.
    ///
    /// # Errors
    /// [`StorageError::Mapped`] if it overlaps a lease for writing.
    pub fn read(&self, range: StorageRange) -> Result<Lease, StorageError> {
        self.take(Touch { range, writes: false })
    }

    /// Leases a range for writing.
    ///
    /// # Errors
    /// [`StorageError::Mapped`] if it overlaps any lease.
    pub fn write(&self, range: StorageRange) -> Result<Lease, StorageError> {
        self.take(Touch { range, writes: true })
    }

    /// Checks that `list` can run beside the leases that are out. Constant time if there are none.
    ///
    /// # Errors
    /// [`StorageError::Mapped`] if a copy writes a leased byte, or reads one leased for writing.
    pub fn check(&self, list: &CopyList) -> Result<(), StorageError> {
        self.check_touches(list.copies().iter().flat_map(Touch::of_copy))
    }

    /// As [`check`](Self::check), for any reads and writes.
    ///
    /// # Errors
    /// As [`check`](Self::check).
    pub fn check_touches(
        &self,
        mut touches: impl Iterator<Item = Touch>,
    ) -> Result<(), StorageError> {
        let held = self.0.lock();
        if held.is_empty() {
            return Ok(());
        }
        touches.try_for_each(|touch| check_beside(touch, &held))
    }

    fn take(&self, wanted: Touch) -> Result<Lease, StorageError> {
        let mut held = self.0.lock();
        check_beside(wanted, &held)?;
        held.push(wanted);
        Ok(Lease { table: self.clone(), held: wanted })
    }
}

/// One entry of [`Leases`], until it is dropped, on any thread.
#[derive(Debug)]
#[must_use = "the range is free again once the lease is dropped"]
pub struct Lease {
    table: Leases,
    held: Touch,
}

impl Lease {
    /// The range leased.
    pub fn range(&self) -> StorageRange {
        self.held.range
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut held = self.table.0.lock();
        // Equal entries are interchangeable, so any one of them may go.
        if let Some(index) = held.iter().rposition(|other| *other == self.held) {
            held.swap_remove(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Leases;
    use crate::{PageId, StorageError, StorageRange};

    #[test]
    fn a_range_is_free_only_once_its_last_reader_is_gone() {
        let leases = Leases::new();
        let range = StorageRange::new(PageId(1), 8, 8);
        let [first, second] = [(); 2].map(|()| leases.read(range).unwrap());
        drop(first);
        assert_eq!(leases.write(range).err(), Some(StorageError::Mapped));
        assert!(leases.write(StorageRange { page: PageId(2), ..range }).is_ok());
        assert!(leases.write(StorageRange { offset: 16, ..range }).is_ok());
        drop(second);
        assert!(leases.write(range).is_ok());
    }
}
