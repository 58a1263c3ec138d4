//! Driver allocations of one memory type that small pages share.
//!
//! A block is forgotten with its last page, so the driver gets it back as soon as no mapping holds
//! it. A released page's range is reused only once no mapping holds that.

use std::collections::BTreeMap;
use std::sync::Arc;

use restow_storage::{Backing, StorageError};

use crate::buffer::Buffer;
use crate::holes::Holes;
use crate::mapping::Place;
use crate::memory::DriverMemory;

#[derive(Debug, Default)]
pub(crate) struct Blocks {
    /// Each block's memory, and its count of pages.
    blocks: BTreeMap<u64, (Arc<DriverMemory>, usize)>,
    holes: Holes,
    /// Released ranges that were still mapped.
    parked: Vec<(Slot, Arc<Place>)>,
}

/// The part of a block that one page has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    block: u64,
    size: u64,
}

impl Blocks {
    /// Whether a block that is already held has room for `size` bytes.
    pub(crate) fn has_room(&mut self, size: u64) -> bool {
        for (slot, place) in self.parked.extract_if(.., |(_, place)| Arc::get_mut(place).is_some())
        {
            self.holes.give(slot.block, place.offset, slot.size);
        }
        self.holes.find(size).is_some()
    }

    /// Binds `buffer` to `size` bytes of the tightest hole, or else to the start of the block that
    /// `new_block` makes. Sizes are multiples of the buffers' alignment, so offsets are too.
    pub(crate) fn place(
        &mut self,
        buffer: &mut Buffer,
        size: u64,
        new_block: impl FnOnce() -> Result<(u64, DriverMemory), StorageError>,
    ) -> Result<(Slot, Place, Backing), StorageError> {
        let (block, offset, memory) = match self.holes.find(size) {
            Some((block, offset)) => (block, offset, self.blocks[&block].0.clone()),
            None => new_block().map(|(id, memory)| (id, 0, Arc::new(memory)))?,
        };
        buffer.bind(&memory, offset)?;
        let (_, pages) = self.blocks.entry(block).or_insert_with(|| {
            self.holes.give(block, 0, memory.size());
            (memory.clone(), 0)
        });
        *pages += 1;
        self.holes.take(block, offset, size);
        let backing = Backing { id: block, size: memory.size(), offset };
        Ok((Slot { block, size }, Place { memory, offset }, backing))
    }

    pub(crate) fn release(&mut self, slot: Slot, mut place: Arc<Place>) {
        let Some((_, pages)) = self.blocks.get_mut(&slot.block) else { return };
        *pages -= 1;
        if *pages == 0 {
            self.blocks.remove(&slot.block);
            self.holes.forget(slot.block);
            self.parked.retain(|(parked, _)| parked.block != slot.block);
        } else if Arc::get_mut(&mut place).is_some() {
            self.holes.give(slot.block, place.offset, slot.size);
        } else {
            self.parked.push((slot, place));
        }
    }
}
