//! A few small blocks that the program has freed and the manager still takes for live.
//!
//! Where the host limits small kernels, each frees a tensor and the next asks for one of that size.
//! Handing the block straight back takes a fraction of the manager's time. Only the block's own lane
//! gets it, so the stream keeps the two owners' work in order.

use crate::heap::Block;
use crate::lanes::LaneId;

const MOST_BLOCKS: usize = 8;
/// The smallest piece of memory.
const MOST_BYTES: u64 = 2 << 20;
/// Keeping larger blocks from the manager would often cost a piece more than PyTorch's allocator needs.
const LARGEST_UNMISSED: u64 = 64 << 10;

#[derive(Default)]
pub(crate) struct Spares {
    /// Oldest first.
    blocks: Vec<Block>,
    bytes: u64,
    /// How many of the blocks are over [`LARGEST_UNMISSED`].
    large: usize,
}

impl Spares {
    #[inline]
    pub(crate) fn suits(size: u64) -> bool {
        size <= MOST_BYTES / 2
    }

    #[inline]
    pub(crate) fn add(&mut self, block: Block) {
        self.bytes += block.size;
        self.large += usize::from(block.size > LARGEST_UNMISSED);
        self.blocks.push(block);
    }

    #[inline]
    pub(crate) fn take(&mut self, lane: LaneId, size: u64) -> Option<Block> {
        let fits = |block: &Block| block.size == size && block.lane == lane;
        let newest = Self::suits(size).then(|| self.blocks.iter().rposition(fits))??;
        Some(self.remove(newest))
    }

    /// The oldest block, if there are too many.
    #[inline]
    pub(crate) fn take_excess(&mut self) -> Option<Block> {
        (self.blocks.len() > MOST_BLOCKS || self.bytes > MOST_BYTES).then(|| self.remove(0))
    }

    /// A block that is large enough for the manager to miss when it looks for a hole.
    #[inline]
    pub(crate) fn take_large(&mut self) -> Option<Block> {
        let is_large = |block: &Block| block.size > LARGEST_UNMISSED;
        let oldest = (self.large > 0).then(|| self.blocks.iter().position(is_large))??;
        Some(self.remove(oldest))
    }

    pub(crate) fn take_oldest(&mut self) -> Option<Block> {
        (!self.blocks.is_empty()).then(|| self.remove(0))
    }

    #[inline]
    fn remove(&mut self, index: usize) -> Block {
        let block = self.blocks.remove(index);
        self.bytes -= block.size;
        self.large -= usize::from(block.size > LARGEST_UNMISSED);
        block
    }
}
