//! A device's allocator, with the count of its allocations and of its sparse address space.

use std::sync::Mutex;

use ash::vk;
use gpu_allocator::vulkan::{Allocation, AllocationCreateDesc, Allocator, AllocatorCreateDesc};
use restow_storage::StorageError;

use crate::driver_result::{noting, noting_device};
use crate::lock;

/// What is held of a device's countable resources.
pub(crate) struct Ledger {
    /// The allocator, and how many allocations it has out.
    allocator: Mutex<(Allocator, u64)>,
    /// The bytes of `sparseAddressSpaceSize` that arenas hold.
    pub(crate) sparse_space: Mutex<u64>,
}

impl Ledger {
    pub(crate) fn new(
        instance: &ash::Instance,
        physical_device: vk::PhysicalDevice,
        device: &ash::Device,
        buffer_device_address: bool,
    ) -> Result<Self, StorageError> {
        let allocator = Allocator::new(&AllocatorCreateDesc {
            instance: instance.clone(),
            device: noting_device(device),
            physical_device,
            debug_settings: Default::default(),
            buffer_device_address,
            allocation_sizes: Default::default(),
        })
        .map_err(|error| StorageError::Driver(error.to_string()))?;
        Ok(Self { allocator: Mutex::new((allocator, 0)), sparse_space: Mutex::new(0) })
    }

    /// Makes one allocation, unless `max_allocations` are out. `failed` translates the driver's failure.
    ///
    /// # Safety
    /// The ledger was made of `device`.
    pub(crate) unsafe fn allocate(
        &self,
        device: &ash::Device,
        request: &AllocationCreateDesc<'_>,
        max_allocations: u64,
        failed: impl FnOnce(vk::Result) -> StorageError,
    ) -> Result<Allocation, StorageError> {
        let (allocator, count) = &mut *lock(&self.allocator);
        if *count >= max_allocations {
            return Err(StorageError::OutOfMemory);
        }
        // SAFETY: the allocator calls a noting copy of the device that the ledger was made of.
        let (outcome, result) = unsafe { noting(device, || allocator.allocate(request)) };
        let allocation = outcome.map_err(|error| match result {
            vk::Result::SUCCESS => StorageError::Driver(error.to_string()),
            failure => failed(failure),
        })?;
        *count += 1;
        Ok(allocation)
    }

    /// Counts an allocation that another runtime makes, unless `max_allocations` are out.
    pub(crate) fn count_foreign(&self, max_allocations: u64) -> Result<(), StorageError> {
        let (_, count) = &mut *lock(&self.allocator);
        if *count >= max_allocations {
            return Err(StorageError::OutOfMemory);
        }
        *count += 1;
        Ok(())
    }

    pub(crate) fn forget_foreign(&self) {
        lock(&self.allocator).1 -= 1;
    }

    pub(crate) fn free(&self, allocation: Allocation) {
        let (allocator, count) = &mut *lock(&self.allocator);
        // It fails only for an allocation of another allocator.
        if allocator.free(allocation).is_ok() {
            *count -= 1;
        }
    }
}
