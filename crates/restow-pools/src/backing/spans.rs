//! Spans: pages of addresses, with pieces of memory behind some of their ranges.
//!
//! A span's pieces and *gaps* tile it. Each gap is a held block, so every hole has memory behind it.

use alloc::collections::BTreeMap;
use core::ops::Range;

use restow_storage::{PageId, StorageRange};

use crate::space::{BlockRow, Class, PageRow, Space};

/// The sizes of block that a span grows for. Blocks of very different sizes rarely live equally long,
/// so new memory for each tier comes from a span of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tier {
    Small,
    Medium,
    Large,
    /// Large blocks that are kept apart from the others.
    Twin,
}

impl Tier {
    /// Medium and large blocks reuse each other's holes.
    pub(crate) fn class(self) -> Class {
        match self {
            Self::Small => Class::Small,
            Self::Medium | Self::Large => Class::Large,
            Self::Twin => Class::Aside,
        }
    }
}

/// A long range of addresses, and the pieces behind it.
#[derive(Debug)]
pub(crate) struct Span {
    pub(crate) tier: Tier,
    pub(crate) page: PageRow,
    pub(crate) id: PageId,
    /// The size of each piece, by its offset.
    pub(super) pieces: BTreeMap<u64, u64>,
    /// The sum of those sizes.
    pub(crate) bytes: u64,
    /// By offset. No two touch.
    pub(super) gaps: BTreeMap<u64, BlockRow>,
}

/// Addresses with no memory behind them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gap {
    pub(crate) offset: u64,
    pub(crate) size: u64,
    /// The sizes of the holes just before and just after the gap.
    pub(crate) before: u64,
    pub(crate) after: u64,
}

impl Span {
    /// Adds a page to `space` that is all one gap.
    pub(super) fn new(space: &mut Space, id: PageId, size: u64, tier: Tier) -> Self {
        let page = space.add_page(id, size, tier.class());
        let mut span =
            Self { tier, page, id, bytes: 0, pieces: BTreeMap::new(), gaps: BTreeMap::new() };
        span.open_gap(space, space.page(page).first, 0..size);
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
        hole: BlockRow,
        range: Range<u64>,
    ) -> BlockRow {
        let gap = space.take_part(hole, range.start, range.end - range.start);
        self.gaps.insert(range.start, space.hold(gap));
        gap
    }

    /// Makes one gap of two that meet at `offset`, if any do. The holes beside them get new numbers.
    pub(super) fn join_gaps_at(&mut self, space: &mut Space, offset: u64) {
        if let Some(&right) = self.gaps.get(&offset)
            && let Some((&start, &left)) = self.gaps.range(..offset).next_back()
            && space.block(left).end() == offset
        {
            let end = space.block(right).end();
            self.gaps.remove(&offset);
            space.unpin(left);
            space.unpin(right);
            self.open_gap(space, right, start..end);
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
