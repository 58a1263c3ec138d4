//! Ways through the index that change nothing.

use core::hint::black_box;
use core::iter::{from_fn, successors};
use core::mem::replace;

use super::FreeRanges;
use super::bins::{Bin, Class};
use super::block::{Block, Page};
use super::ids::{BlockId, BlockRow, PageRow};

impl FreeRanges {
    pub(crate) fn all_pages(&self) -> impl Iterator<Item = (PageRow, &Page)> {
        self.pages.iter().map(|(row, page)| (PageRow(row as u32), page))
    }

    pub(crate) fn page_count(&self) -> usize {
        self.pages.len()
    }

    /// More than the highest row of a page.
    pub(crate) fn page_rows(&self) -> usize {
        self.pages.capacity()
    }

    /// How many blocks and holes there are.
    pub(crate) fn block_count(&self) -> usize {
        self.blocks.in_use()
    }

    /// How many blocks and holes there is host memory for.
    pub(crate) fn block_rows(&self) -> usize {
        self.blocks.all.capacity()
    }

    /// A block and those after it in its page.
    pub(crate) fn onward(&self, first: BlockRow) -> impl Iterator<Item = (BlockRow, &Block)> {
        self.follow(first, |block| block.next)
    }

    /// A block and those before it in its page.
    pub(crate) fn backward(&self, last: BlockRow) -> impl Iterator<Item = (BlockRow, &Block)> {
        self.follow(last, |block| block.prev)
    }

    #[inline]
    fn follow(
        &self,
        mut at: BlockRow,
        link: impl Fn(&Block) -> BlockRow,
    ) -> impl Iterator<Item = (BlockRow, &Block)> {
        let rows = &self.blocks.all[..];
        from_fn(move || {
            #[cfg(test)]
            self.reads.update(|reads| reads + 1);
            rows.get(at.row()).map(|block| (replace(&mut at, link(block)), block))
        })
    }

    pub(crate) fn blocks_of(&self, page: PageRow) -> impl Iterator<Item = (BlockRow, &Block)> {
        self.onward(self.page(page).first)
    }

    /// The block of a page that holds the byte at `offset`. The walk starts from `hint` if that
    /// still names a block of the page, and else from the page's start.
    pub(crate) fn block_at(&self, page: PageRow, offset: u64, hint: BlockRow) -> Option<BlockRow> {
        let near = self.get(hint).filter(|block| block.page == page);
        let found = match near {
            Some(block) if block.offset > offset => {
                self.backward(hint).find(|(_, block)| block.offset <= offset)
            }
            Some(_) => self.onward(hint).find(|(_, block)| block.end() > offset),
            None => self.blocks_of(page).find(|(_, block)| block.end() > offset),
        };
        found.map(|(id, _)| id)
    }

    /// A hole and those after it in its bin.
    pub(super) fn chain(&self, first: BlockRow) -> impl Iterator<Item = BlockRow> {
        self.follow(first, Block::bin_next).map(|(hole, _)| hole)
    }

    /// The holes of a class, from the largest bin down.
    pub(crate) fn holes_by_size(&self, class: Class) -> impl Iterator<Item = BlockRow> {
        successors(self.bins.top(class), |&bin| self.bins.below(bin))
            .flat_map(|bin| self.chain(self.bins.head(bin)))
    }

    /// One hole from each bin of a class, from the largest bin down.
    pub(crate) fn holes_of_each_size(&self, class: Class) -> impl Iterator<Item = BlockRow> {
        successors(self.bins.top(class), |&bin| self.bins.below(bin)).map(|bin| self.bins.head(bin))
    }

    /// The holes of a class in the bin of `size`, the most recently freed first.
    pub(crate) fn holes_near(&self, class: Class, size: u64) -> impl Iterator<Item = BlockRow> {
        self.chain(self.bins.head(Bin::of(class, size)))
    }

    /// Reads each block, its neighbours, and the neighbours in their bins of those that are holes.
    /// No read of one round depends on another, so their cache misses overlap.
    pub(crate) fn prefetch(&self, blocks: impl Iterator<Item = BlockId> + Clone) {
        let own = blocks.filter_map(|block| self.get(block.row));
        let around = |ids: [BlockRow; 2]| ids.into_iter().filter_map(|id| self.get(id));
        let beside = own.clone().flat_map(|block| around([block.prev, block.next]));
        let binned = beside.clone().flat_map(|block| around([block.bin_prev(), block.bin_next()]));
        // A block may lie across two cache lines, so both its ends are read.
        let read = |sum: u64, block: &Block| {
            sum ^ block.offset ^ u64::from(block.next.0) ^ u64::from(block.is_hole())
        };
        black_box(own.fold(0, read));
        black_box(beside.fold(0, read));
        black_box(binned.fold(0, read));
    }

    /// The free bytes at the end of a page.
    pub(crate) fn tail(&self, page: PageRow) -> u64 {
        self.get(self.page(page).last).filter(|block| block.is_hole()).map_or(0, |hole| hole.size)
    }
}
