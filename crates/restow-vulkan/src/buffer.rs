//! A `VkBuffer` that is destroyed when dropped, unless another runtime owns it.

use ash::vk;
use restow_storage::StorageError;

use crate::memory::DriverMemory;
use crate::{VulkanDevice, require};

#[derive(Debug)]
pub(crate) struct Buffer {
    pub(crate) raw: vk::Buffer,
    pub(crate) needs: vk::MemoryRequirements,
    /// Whether the driver forbids it to share its memory.
    pub(crate) needs_dedicated: bool,
    /// Known once it is bound.
    pub(crate) address: Option<u64>,
    /// Whether another runtime owns it and its memory.
    is_adopted: bool,
    device: VulkanDevice,
}

impl Buffer {
    pub(crate) fn new(
        device: &VulkanDevice,
        size: u64,
        mut usage: vk::BufferUsageFlags,
        flags: vk::BufferCreateFlags,
    ) -> Result<Self, StorageError> {
        let facts = device.facts();
        require((1..=facts.max_buffer_size).contains(&size), "a buffer has an illegal size")?;
        if facts.addresses {
            usage |= vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS;
        }
        let mut info = vk::BufferCreateInfo::default().size(size).usage(usage).flags(flags);
        if facts.families.len() > 1 {
            info = info.sharing_mode(vk::SharingMode::CONCURRENT);
            info = info.queue_family_indices(&facts.families);
        }
        // SAFETY: the size is legal, the families are distinct, and the features are enabled.
        let raw = device.check(unsafe { device.raw().create_buffer(&info, None) })?;

        let query = vk::BufferMemoryRequirementsInfo2::default().buffer(raw);
        let mut dedicated = vk::MemoryDedicatedRequirements::default();
        let mut needs = vk::MemoryRequirements2::default().push_next(&mut dedicated);
        // SAFETY: the buffer was just made.
        unsafe { device.raw().get_buffer_memory_requirements2(&query, &mut needs) };
        let needs = needs.memory_requirements;
        let needs_dedicated = dedicated.requires_dedicated_allocation == vk::TRUE;
        let device = device.clone();
        Ok(Self { raw, needs, needs_dedicated, address: None, is_adopted: false, device })
    }

    /// Counts one allocation of the device's, and has `make` give the bound buffer that lies in it.
    pub(crate) fn adopt(
        device: &VulkanDevice,
        make: impl FnOnce() -> Result<vk::Buffer, StorageError>,
    ) -> Result<Self, StorageError> {
        device.0.ledger.count_foreign(device.facts().max_allocations)?;
        let (raw, needs, device) = (vk::Buffer::null(), Default::default(), device.clone());
        let mut buffer =
            Self { raw, needs, needs_dedicated: false, address: None, is_adopted: true, device };
        buffer.raw = make()?;
        buffer.find_address();
        Ok(buffer)
    }

    /// Binds it to a range, which must meet `needs`.
    pub(crate) fn bind(&mut self, memory: &DriverMemory, offset: u64) -> Result<(), StorageError> {
        let (device, needs) = (&self.device, self.needs);
        let suits = needs.memory_type_bits >> memory.memory_type() & 1 == 1
            && offset.is_multiple_of(needs.alignment)
            && offset.saturating_add(needs.size) <= memory.size();
        require(suits, "a buffer does not suit its memory")?;
        // SAFETY: the type, alignment and size were just checked, and each buffer is bound once.
        device.check(unsafe { device.raw().bind_buffer_memory(self.raw, memory.raw(), offset) })?;
        self.find_address();
        Ok(())
    }

    /// For a buffer that is bound or sparse.
    pub(crate) fn find_address(&mut self) {
        self.address = self.device.facts().addresses.then(|| {
            let info = vk::BufferDeviceAddressInfo::default().buffer(self.raw);
            // SAFETY: the feature is enabled, and the buffer has the usage.
            unsafe { self.device.raw().get_buffer_device_address(&info) }
        });
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.is_adopted {
            return self.device.0.ledger.forget_foreign();
        }
        // SAFETY: its owners drop it only when no unfinished work uses it.
        unsafe { self.device.raw().destroy_buffer(self.raw, None) };
    }
}
