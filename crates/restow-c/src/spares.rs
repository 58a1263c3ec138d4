//! A few small blocks that the program has freed and the manager still takes for live.
//!
//! Where the host limits small kernels, each frees a tensor and the next asks for one of that size.
//! Handing it straight back takes a fraction of the manager's time. Its own stream keeps the two
//! owners' work in order.

use std::collections::VecDeque;

use crate::heap::{Block, StreamName};

const MOST_BLOCKS: usize = 8;
/// The smallest piece of memory.
const MOST_BYTES: u64 = 2 << 20;

/// Blocks and their addresses, oldest first.
#[derive(Default)]
pub(crate) struct Spares(VecDeque<(Block, u64)>);

impl Spares {
    #[inline]
    pub(crate) fn suits(block: &Block) -> bool {
        block.size <= MOST_BYTES / 2 && block.only_stream().is_some()
    }

    #[inline]
    pub(crate) fn add(&mut self, block: Block, address: u64) {
        self.0.push_back((block, address));
    }

    #[inline]
    pub(crate) fn take(&mut self, stream: StreamName, size: u64) -> Option<(Block, u64)> {
        let fits = |(it, _): &(Block, u64)| it.size == size && it.only_stream() == Some(stream);
        let newest = self.0.iter().rposition(fits)?;
        self.0.remove(newest)
    }

    #[inline]
    pub(crate) fn are_too_many(&self) -> bool {
        self.0.len() > MOST_BLOCKS || self.0.iter().map(|(it, _)| it.size).sum::<u64>() > MOST_BYTES
    }

    pub(crate) fn take_oldest(&mut self) -> Option<Block> {
        self.0.pop_front().map(|(block, _)| block)
    }
}
