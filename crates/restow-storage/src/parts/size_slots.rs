//! Which words of a queue's readback memory hold the packed sizes that are still wanted.
//!
//! A slot is free again once its [`PackedSizes`](crate::packing::PackedSizes) is dropped, even if its job
//! has not run. The queue runs jobs in order, so the slot's next job writes it last.

use alloc::sync::Arc;
use alloc::vec::Vec;

use crate::StorageError;
use crate::lock::Lock;
use crate::packing::PackJob;

/// The slots of one queue.
#[derive(Debug)]
pub struct SizeSlots(Arc<Lock<Vec<u32>>>);

/// The slots of one submission, until this is dropped.
#[derive(Debug)]
pub struct TakenSlots {
    free: Arc<Lock<Vec<u32>>>,
    slots: Vec<u32>,
}

impl SizeSlots {
    /// How many slots there are.
    pub const COUNT: u32 = 8192;

    /// Takes a slot for each job that finds a size.
    ///
    /// # Errors
    /// [`StorageError::OutOfMemory`] if too few are free.
    pub fn take(&self, jobs: &[PackJob]) -> Result<TakenSlots, StorageError> {
        let (count, mut free) = (jobs.iter().filter(|job| job.finds_size()).count(), self.0.lock());
        let left = free.len().checked_sub(count).ok_or(StorageError::OutOfMemory)?;
        Ok(TakenSlots { free: self.0.clone(), slots: free.split_off(left) })
    }
}

impl Default for SizeSlots {
    fn default() -> Self {
        Self(Arc::new(Lock::new((0..Self::COUNT).collect())))
    }
}

impl TakenSlots {
    /// The numbers of the slots, in the order of their jobs.
    pub fn iter(&self) -> impl Iterator<Item = u64> {
        self.slots.iter().map(|&slot| slot.into())
    }
}

impl Drop for TakenSlots {
    fn drop(&mut self) {
        self.free.lock().append(&mut self.slots);
    }
}
