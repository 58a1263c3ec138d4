//! The blocks that a sweep wants to move next: those at the end of what it is emptying.

use alloc::collections::VecDeque;

use crate::pass::Allowance;
use crate::space::{Block, BlockRow, PageRow, Space};

/// How many blocks there are to choose from, for a gap that the next one does not fit.
pub(super) const CHOICE: usize = 64;

/// Reads pages from their ends, one after another. It holds while a draft is made, and no longer.
pub(super) struct Supply<'p> {
    /// The pages that have yet to be read. The next is the last.
    pages: &'p [PageRow],
    /// The page to read after those, if it is an arena whose own gaps are being filled.
    arena: Option<PageRow>,
    unread: BlockRow,
    blocks: VecDeque<BlockRow>,
}

impl<'p> Supply<'p> {
    pub(super) fn new(pages: &'p [PageRow], arena: Option<PageRow>) -> Self {
        Self { pages, arena, unread: BlockRow::NONE, blocks: VecDeque::new() }
    }

    /// The next block, which is not in `gap`'s page unless it lies above `gap`.
    pub(super) fn next(
        &mut self,
        space: &Space,
        allowance: &Allowance,
        gap: &Block,
    ) -> Option<BlockRow> {
        self.read(space, allowance, 1);
        self.blocks.front().copied().filter(|&block| may_fill(space.block(block), gap))
    }

    /// The largest of the next few blocks that fits `gap`.
    pub(super) fn best(
        &mut self,
        space: &Space,
        allowance: &Allowance,
        gap: &Block,
    ) -> Option<BlockRow> {
        self.read(space, allowance, CHOICE);
        let blocks = self.blocks.iter().map(|&id| (id, space.block(id)));
        let fitting = blocks.filter(|(_, it)| may_fill(it, gap) && gap.holds(it.size, it.align()));
        fitting.max_by_key(|(_, block)| block.size).map(|(id, _)| id)
    }

    pub(super) fn remove(&mut self, block: BlockRow) {
        let index = self.blocks.iter().position(|&other| other == block);
        index.map(|index| self.blocks.remove(index));
    }

    fn read(&mut self, space: &Space, allowance: &Allowance, count: usize) {
        while self.blocks.len() < count {
            let Some(block) = space.index.get(self.unread) else {
                let page = self.pages.split_off_last().copied().or_else(|| self.arena.take());
                let Some(page) = page else { return };
                self.unread = space.page(page).last;
                continue;
            };
            // Nothing is gained by moving what lies below a block that stays.
            let stays = !block.is_hole() && !can_move(block, allowance);
            self.blocks.extend((!block.is_hole() && !stays).then_some(self.unread));
            self.unread = if stays { BlockRow::NONE } else { block.prev };
        }
    }
}

/// Whether any pass with these limits can move a block.
pub(super) fn can_move(block: &Block, allowance: &Allowance) -> bool {
    block.is_movable() && allowance.ever_covers(block.size, 1)
}

fn may_fill(block: &Block, gap: &Block) -> bool {
    block.page != gap.page || block.offset > gap.offset
}
