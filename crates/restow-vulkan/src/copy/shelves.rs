//! The memory that holds the shader's tables while their copies run.
//!
//! A shelf is filled from its start, and emptied only when every table on it has been used.

use ash::vk;
use restow_storage::{StorageError, Wait};

use crate::own_buffer::OwnBuffer;
use crate::{VulkanDevice, VulkanTimeline, memory_type, require};

/// Holds the tables of 16,384 regions or more, so that a submission seldom calls the allocator.
const SHELF: u64 = 1 << 20;

/// Tables start on a new atom, so flushing one never touches another that is in use.
const SPACING: u64 = 256;

#[derive(Debug)]
pub(super) struct Shelves {
    shelves: Vec<Shelf>,
    device: VulkanDevice,
}

#[derive(Debug)]
struct Shelf {
    own: OwnBuffer,
    size: u64,
    used: u64,
    /// The points after which its tables are no longer read.
    readers: Vec<Wait<VulkanTimeline>>,
}

impl Shelves {
    /// Makes the first shelf at once: copies are most needed when no memory is left for it.
    pub(super) fn new(device: &VulkanDevice) -> Result<Self, StorageError> {
        Ok(Self { shelves: vec![Shelf::new(device, SHELF)?], device: device.clone() })
    }

    /// Puts `table` where the device can read it until `until` has passed, and gives its address.
    pub(super) fn put(
        &mut self,
        table: &[u32],
        until: &Wait<VulkanTimeline>,
    ) -> Result<u64, StorageError> {
        let size = size_of_val(table) as u64;
        for shelf in &mut self.shelves {
            shelf.readers.retain(|reader| !reader.timeline.passed(reader.value));
            if shelf.readers.is_empty() {
                shelf.used = 0;
            }
        }
        let index = match self.shelves.iter().position(|shelf| shelf.size - shelf.used >= size) {
            Some(index) => index,
            None => {
                // The new shelf is larger than any empty one, and takes their place.
                let shelf = Shelf::new(&self.device, size.next_power_of_two().max(SHELF))?;
                self.shelves.retain(|shelf| shelf.used > 0);
                self.shelves.push(shelf);
                self.shelves.len() - 1
            }
        };
        self.shelves[index].put(table, until)
    }

    /// Waits for the readers that restow submitted. False if some may still be running.
    pub(super) fn drain(&self) -> bool {
        self.shelves.iter().flat_map(|shelf| &shelf.readers).all(|reader| reader.timeline.drain())
    }
}

impl Shelf {
    fn new(device: &VulkanDevice, size: u64) -> Result<Self, StorageError> {
        let choose = |allowed| memory_type::choose_for_tables(&device.facts().memory, allowed);
        let own = OwnBuffer::new(device, size, vk::BufferUsageFlags::STORAGE_BUFFER, choose)?;
        Ok(Self { own, size, used: 0, readers: Vec::new() })
    }

    fn put(&mut self, table: &[u32], until: &Wait<VulkanTimeline>) -> Result<u64, StorageError> {
        let (offset, size) = (self.used, size_of_val(table));
        let (start, address) = (self.own.memory.pointer().zip(self.own.buffer.address))
            .ok_or(StorageError::Unsupported("tables that both host and shader can reach"))?;
        require(offset + size as u64 <= self.size, "a table does not fit its shelf")?;
        // SAFETY: the table fits from `used` on, as just checked, where no unfinished work reads.
        unsafe {
            start
                .add(offset as usize)
                .as_ptr()
                .copy_from_nonoverlapping(table.as_ptr().cast(), size)
        };
        self.own.memory.flush(offset, size as u64)?;
        self.used = (offset + size as u64).next_multiple_of(SPACING);
        match self.readers.iter_mut().find(|reader| reader.timeline == until.timeline) {
            Some(reader) => reader.value = reader.value.max(until.value),
            None => self.readers.push(until.clone()),
        }
        Ok(address + offset)
    }
}
