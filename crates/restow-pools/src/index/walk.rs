//! Ways through the index that change nothing.

use core::hint::{black_box, select_unpredictable};
use core::iter::successors;

use super::{Bin, Block, BlockId, Class, FreeRanges, NONE, Page};

fn some(block: u32) -> Option<u32> {
    (block != NONE).then_some(block)
}

impl FreeRanges {
    pub(crate) fn all_pages(&self) -> impl Iterator<Item = (u32, &Page)> {
        (0..).zip(&self.pages).filter(|(_, page)| page.exists)
    }

    pub(crate) fn page_count(&self) -> usize {
        self.pages.len() - self.spare_pages.len()
    }

    /// A block and those after it in its page.
    pub(crate) fn onward(&self, first: u32) -> impl Iterator<Item = (u32, &Block)> {
        successors(some(first), |&at| some(self.block(at).next)).map(|at| (at, self.block(at)))
    }

    /// A block and those before it in its page.
    pub(crate) fn backward(&self, last: u32) -> impl Iterator<Item = (u32, &Block)> {
        successors(some(last), |&at| some(self.block(at).prev)).map(|at| (at, self.block(at)))
    }

    pub(crate) fn blocks_of(&self, page: u32) -> impl Iterator<Item = (u32, &Block)> {
        self.onward(self.page(page).first)
    }

    /// A hole and those after it in its bin.
    pub(super) fn chain(&self, first: u32) -> impl Iterator<Item = u32> {
        successors(some(first), |&hole| some(self.block(hole).links[1]))
    }

    /// The holes of a class, from the largest bin down.
    pub(crate) fn holes_by_size(&self, class: Class) -> impl Iterator<Item = u32> {
        successors(self.bins.top(class), |&bin| self.bins.below(bin))
            .flat_map(|bin| self.chain(self.bins.head(bin)))
    }

    /// The holes of a class in the bin of `size`, the most recently freed first.
    pub(crate) fn holes_near(&self, class: Class, size: u64) -> impl Iterator<Item = u32> {
        self.chain(self.bins.head(Bin::of(class, size)))
    }

    /// Reads each block, its neighbours, and the neighbours in their bins of those that are holes.
    /// No read of one round depends on another, and none is branched on.
    pub(crate) fn prefetch(&self, blocks: impl Iterator<Item = BlockId> + Clone) {
        let last = self.blocks.len().saturating_sub(1);
        let at = |block: u32| &self.blocks[(block as usize).min(last)];
        let own = blocks.map(|block| at(block.0));
        let beside = own.clone().flat_map(|block| [at(block.prev), at(block.next)]);
        let binned = beside.clone().flat_map(|block| {
            block.links.map(|link| at(select_unpredictable(block.is_hole(), link, NONE)))
        });
        // A block may lie across two cache lines, so both its ends are read.
        let read = |sum: u64, block: &Block| sum ^ block.offset ^ u64::from(block.align_log2);
        black_box(own.fold(0, read));
        black_box(beside.fold(0, read));
        black_box(binned.fold(0, read));
    }

    /// The free bytes at the end of a page.
    pub(crate) fn tail(&self, page: u32) -> u64 {
        let last = self.blocks.get(self.page(page).last as usize);
        last.filter(|block| block.is_hole()).map_or(0, |hole| hole.size)
    }
}
