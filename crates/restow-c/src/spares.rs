//! A few small blocks that the program has freed and the manager still takes for live.
//!
//! Where the host limits small kernels, each frees a tensor and the next asks for one of that size.
//! Handing the block straight back takes a fraction of the manager's time. Only the block's own lane
//! gets it, so the stream keeps the two owners' work in order.

use std::collections::VecDeque;

use crate::heap::Block;
use crate::lanes::LaneId;

const MOST_BLOCKS: usize = 8;
/// The smallest piece of memory.
const MOST_BYTES: u64 = 2 << 20;
/// Keeping larger blocks from the manager would often cost a piece more than PyTorch's allocator needs.
const LARGEST_UNMISSED: u64 = 64 << 10;

/// Oldest first.
#[derive(Default)]
pub(crate) struct Spares(VecDeque<Block>);

impl Spares {
    #[inline]
    pub(crate) fn suits(block: &Block) -> bool {
        block.size <= MOST_BYTES / 2
    }

    #[inline]
    pub(crate) fn add(&mut self, block: Block) {
        self.0.push_back(block);
    }

    #[inline]
    pub(crate) fn take(&mut self, lane: LaneId, size: u64) -> Option<Block> {
        let newest = self.0.iter().rposition(|block| block.size == size && block.lane == lane)?;
        self.0.remove(newest)
    }

    /// The oldest block, if there are too many.
    #[inline]
    pub(crate) fn take_excess(&mut self) -> Option<Block> {
        let bytes: u64 = self.0.iter().map(|block| block.size).sum();
        (self.0.len() > MOST_BLOCKS || bytes > MOST_BYTES).then(|| self.take_oldest()).flatten()
    }

    /// A block that is large enough for the manager to miss when it looks for a hole.
    #[inline]
    pub(crate) fn take_large(&mut self) -> Option<Block> {
        self.0.remove(self.0.iter().position(|block| block.size > LARGEST_UNMISSED)?)
    }

    pub(crate) fn take_oldest(&mut self) -> Option<Block> {
        self.0.pop_front()
    }
}
