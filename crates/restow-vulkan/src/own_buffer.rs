//! A buffer that a queue keeps for itself, with a driver allocation of its own.

use ash::vk;
use restow_storage::StorageError;

use crate::VulkanDevice;
use crate::buffer::Buffer;
use crate::memory::DriverMemory;

#[derive(Debug)]
pub(crate) struct OwnBuffer {
    pub(crate) buffer: Buffer,
    pub(crate) memory: DriverMemory,
}

impl OwnBuffer {
    /// `choose` picks the best of some memory types. If that type is full, it is asked for the next best.
    pub(crate) fn new(
        device: &VulkanDevice,
        size: u64,
        usage: vk::BufferUsageFlags,
        choose: impl Fn(u32) -> Option<u32>,
    ) -> Result<Self, StorageError> {
        if size > device.facts().max_buffer_size {
            return Err(StorageError::OutOfMemory);
        }
        let mut buffer = Buffer::new(device, size, usage, Default::default())?;
        let mut allowed = buffer.needs.memory_type_bits;
        let memory = loop {
            let index = choose(allowed).ok_or(StorageError::OutOfMemory)?;
            match DriverMemory::new(device, buffer.needs.size, index, buffer.raw) {
                Err(StorageError::OutOfMemory) => allowed &= !(1 << index),
                other => break other?,
            }
        };
        buffer.bind(&memory, 0)?;
        Ok(Self { buffer, memory })
    }
}
