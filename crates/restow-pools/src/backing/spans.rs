//! Spans: pages of addresses, with pieces of memory behind some of their ranges.
//!
//! A span's pieces and *gaps* tile it. Each gap is a held block, so every hole has memory behind it.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use restow_storage::{PageId, StorageRange};

use crate::space::{BlockId, Class, PageRow, Space};

/// The addresses of one class of blocks.
#[derive(Debug)]
pub(crate) struct Span {
    pub(super) class: Class,
    pub(crate) page: PageRow,
    pub(crate) id: PageId,
    /// The size of each piece, by its offset.
    pub(super) pieces: BTreeMap<u64, u64>,
    /// By offset. No two touch.
    pub(super) gaps: BTreeMap<u64, BlockId>,
}

/// Addresses with no memory behind them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gap {
    pub(crate) offset: u64,
    pub(crate) size: u64,
    /// The sizes of the holes just before and just after it.
    pub(crate) before: u64,
    pub(crate) after: u64,
}

impl Span {
    /// Adds a page to `space` that is all one gap.
    pub(super) fn new(space: &mut Space, id: PageId, size: u64, class: Class) -> Self {
        let page = space.add_page(id, size, class);
        let mut span = Self { class, page, id, pieces: BTreeMap::new(), gaps: BTreeMap::new() };
        span.open_gap(space, space.page(page).first, 0, size);
        span
    }

    pub(crate) fn gaps(&self, space: &Space) -> impl Iterator<Item = Gap> {
        let free = |side| space.index.get(side).filter(|it| it.is_hole()).map_or(0, |it| it.size);
        self.gaps.values().map(|&gap| space.block(gap)).map(move |gap| Gap {
            offset: gap.offset,
            size: gap.size,
            before: free(gap.prev),
            after: free(gap.next),
        })
    }

    /// The last edge of a piece at or before `offset`, which lies in a piece or at its end.
    pub(crate) fn edge_before(&self, offset: u64) -> u64 {
        let piece = self.pieces.range(..=offset).next_back();
        piece.map_or(offset, |(&start, &size)| if start + size == offset { offset } else { start })
    }

    /// The first edge of a piece at or after `offset`, which lies in a piece or at its end.
    pub(crate) fn edge_after(&self, offset: u64) -> u64 {
        let piece = self.pieces.range(..offset).next_back();
        piece.map_or(offset, |(&start, &size)| offset.max(start + size))
    }

    /// The pieces that lie wholly in a range.
    pub(crate) fn pieces_in(&self, range: Range<u64>) -> impl Iterator<Item = StorageRange> {
        let pieces = self.pieces.range(range.start..);
        (pieces.map(|(&offset, &size)| StorageRange::new(self.id, offset, size)))
            .take_while(move |piece| piece.end() <= range.end)
    }

    /// Makes part of a hole a gap.
    pub(super) fn open_gap(
        &mut self,
        space: &mut Space,
        hole: BlockId,
        offset: u64,
        size: u64,
    ) -> BlockId {
        let gap = space.take_part(hole, offset, size);
        self.gaps.insert(offset, space.hold(gap));
        gap
    }

    /// Makes one gap of all that touch.
    pub(super) fn join_gaps(&mut self, space: &mut Space) {
        let gaps: Vec<_> = self.gaps.values().map(|&gap| (gap, *space.block(gap))).collect();
        for run in gaps.chunk_by(|(_, left), (_, right)| left.end() == right.offset) {
            if let [(_, first), .., (hole, last)] = *run {
                for (gap, block) in run {
                    self.gaps.remove(&block.offset);
                    space.unpin(*gap);
                }
                self.open_gap(space, hole, first.offset, last.end() - first.offset);
            }
        }
    }

    /// Checks that the pieces and gaps tile it, and returns the bytes of the gaps.
    pub(super) fn checked_gap_bytes(&self, space: &Space) -> u64 {
        let mut tiles = self.pieces.clone();
        tiles.extend(self.gaps(space).map(|gap| (gap.offset, gap.size)));
        let end =
            tiles.iter().try_fold(0, |at, (&offset, size)| (at == offset).then_some(at + size));
        assert_eq!(end, Some(space.page(self.page).size), "pieces and gaps tile a span");
        self.gaps(space).map(|gap| gap.size).sum()
    }
}
