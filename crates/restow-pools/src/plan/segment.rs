//! How a [dry run](super::dry_run) names a segment, and finds it in the pool.

use crate::space::{Block, BlockRow, PageRow, Space};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SegmentId(pub(super) usize);

/// Where a segment is: in a page, after a pinned block or from the start.
#[derive(Clone, Copy, Debug)]
pub(super) struct Site {
    pub(super) page: PageRow,
    pub(super) after: BlockRow,
}

impl Site {
    pub(super) fn blocks(self, space: &Space) -> impl Iterator<Item = (BlockRow, &Block)> {
        let first = space.index.get(self.after).map_or(space.page(self.page).first, |it| it.next);
        space.index.onward(first).take_while(|(_, block)| !block.is_pinned())
    }
}
