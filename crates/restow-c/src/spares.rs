//! A few small blocks that the program has freed and the manager still takes for live.
//!
//! Where the host limits small kernels, each frees a tensor and the next asks for one of that size.
//! Handing it straight back takes a fraction of the manager's time. Its own stream keeps the two
//! owners' work in order.

use std::collections::VecDeque;

use crate::heap::{Block, StreamName};

const MOST_BLOCKS: usize = 8;
/// One piece of memory, which is about the most that they add to what is held.
const MOST_BYTES: u64 = 2 << 20;

/// Blocks and their addresses, oldest first.
#[derive(Default)]
pub(crate) struct Spares {
    blocks: VecDeque<(Block, u64)>,
    bytes: u64,
}

impl Spares {
    #[inline]
    pub(crate) fn suits(block: &Block) -> bool {
        block.size <= MOST_BYTES / 2 && block.only_stream().is_some()
    }

    #[inline]
    pub(crate) fn add(&mut self, block: Block, address: u64) {
        self.bytes += block.size;
        self.blocks.push_back((block, address));
    }

    #[inline]
    pub(crate) fn take(&mut self, stream: StreamName, size: u64) -> Option<(Block, u64)> {
        let fits = |(it, _): &(Block, u64)| it.size == size && it.only_stream() == Some(stream);
        let newest = self.blocks.iter().rposition(fits)?;
        self.bytes -= size;
        self.blocks.remove(newest)
    }

    #[inline]
    pub(crate) fn are_too_many(&self) -> bool {
        self.blocks.len() > MOST_BLOCKS || self.bytes > MOST_BYTES
    }

    pub(crate) fn take_oldest(&mut self) -> Option<Block> {
        let (block, _) = self.blocks.pop_front()?;
        self.bytes -= block.size;
        Some(block)
    }
}
