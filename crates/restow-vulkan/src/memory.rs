//! Driver allocations. Each [`DriverMemory`] is one `vkAllocateMemory` of exactly the size asked
//! for, and its drop is one `vkFreeMemory`.

use std::fmt;
use std::ptr::NonNull;

use ash::vk;
use gpu_allocator::MemoryLocation;
use gpu_allocator::vulkan::{Allocation, AllocationCreateDesc, AllocationScheme};
use restow_storage::StorageError;

use crate::VulkanDevice;

/// One `VkDeviceMemory`, mapped for life if the host can see it.
pub(crate) struct DriverMemory {
    allocation: Allocation,
    memory_type: u32,
    device: VulkanDevice,
}

impl DriverMemory {
    /// `dedicated_to` is the only buffer that will be bound to it, or null.
    pub(crate) fn new(
        device: &VulkanDevice,
        size: u64,
        memory_type: u32,
        dedicated_to: vk::Buffer,
    ) -> Result<Self, StorageError> {
        // Past these sizes, or `max_allocations`, a driver need not fail cleanly, so it is never asked.
        let facts = device.facts();
        let largest = facts.max_allocation_size.min(facts.heap_size(memory_type));
        if size > largest {
            return Err(StorageError::OutOfMemory);
        }
        // One type bit leaves gpu-allocator no choice of type, and the dedicated scheme keeps it
        // from carving the request out of a block that it would hold on to.
        let memory_type_bits = 1 << memory_type;
        let request = AllocationCreateDesc {
            name: "restow",
            requirements: vk::MemoryRequirements { size, alignment: 1, memory_type_bits },
            location: MemoryLocation::Unknown,
            linear: true,
            allocation_scheme: AllocationScheme::DedicatedBuffer(dedicated_to),
        };
        let failed = |result| device.failed(result);
        // SAFETY: a device's ledger is made of that device.
        let allocation = unsafe {
            device.0.ledger.allocate(device.raw(), &request, facts.max_allocations, failed)
        }?;
        Ok(Self { allocation, memory_type, device: device.clone() })
    }

    pub(crate) fn raw(&self) -> vk::DeviceMemory {
        // SAFETY: nothing in this crate frees or maps the handle.
        unsafe { self.allocation.memory() }
    }

    pub(crate) fn size(&self) -> u64 {
        self.allocation.size()
    }

    pub(crate) fn memory_type(&self) -> u32 {
        self.memory_type
    }

    pub(crate) fn device(&self) -> &VulkanDevice {
        &self.device
    }

    /// The first byte, if the host can see this memory.
    pub(crate) fn pointer(&self) -> Option<NonNull<u8>> {
        self.allocation.mapped_ptr().map(NonNull::cast)
    }

    pub(crate) fn is_coherent(&self) -> bool {
        self.allocation.memory_properties().contains(vk::MemoryPropertyFlags::HOST_COHERENT)
    }

    /// Publishes the host's writes to a range.
    pub(crate) fn flush(&self, offset: u64, size: u64) -> Result<(), StorageError> {
        let Some(range) = self.atoms(offset, size) else { return Ok(()) };
        // SAFETY: the memory is mapped whole, and `atoms` meets the rules of VkMappedMemoryRange.
        self.device.check(unsafe { self.device.raw().flush_mapped_memory_ranges(&[range]) })
    }

    /// Shows the device's finished writes to a range, and discards the host's unflushed ones.
    pub(crate) fn invalidate(&self, offset: u64, size: u64) -> Result<(), StorageError> {
        let Some(range) = self.atoms(offset, size) else { return Ok(()) };
        // SAFETY: as in `flush`.
        self.device.check(unsafe { self.device.raw().invalidate_mapped_memory_ranges(&[range]) })
    }

    /// The whole atoms that a range touches, or `None` if there is nothing to flush or invalidate.
    pub(crate) fn atoms(&self, offset: u64, size: u64) -> Option<vk::MappedMemoryRange<'static>> {
        (size > 0 && !self.is_coherent()).then(|| {
            let atom = self.device.properties().limits.non_coherent_atom_size;
            let start = offset - offset % atom;
            let end = (offset + size).next_multiple_of(atom).min(self.size());
            vk::MappedMemoryRange::default().memory(self.raw()).offset(start).size(end - start)
        })
    }
}

impl Drop for DriverMemory {
    fn drop(&mut self) {
        self.device.0.ledger.free(std::mem::take(&mut self.allocation));
    }
}

impl fmt::Debug for DriverMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DriverMemory").field("size", &self.size()).finish_non_exhaustive()
    }
}
