//! The numbers that name blocks and pages.

use core::num::NonZeroU32;

/// Names an allocated block until it is freed, wherever it moves. After that it equals the id of none of
/// the pool's next two billion blocks, and a call that is given it panics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockId {
    pub(super) row: BlockRow,
    pub(super) serial: NonZeroU32,
}

/// A block's row in the index. It is used again once the block is freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BlockRow(pub(super) u32);

impl BlockRow {
    /// Ends a list.
    pub(crate) const NONE: Self = Self(u32::MAX);

    #[inline]
    pub(super) fn row(self) -> usize {
        self.0 as usize
    }

    #[inline]
    pub(crate) fn some(self) -> Option<Self> {
        (self != Self::NONE).then_some(self)
    }

    /// Breaks ties in a sort, so that the same calls give the same placements.
    pub(crate) fn rank(self) -> u32 {
        self.0
    }
}

/// A page's row in the index. The host's name for the page is its [`PageId`](restow_storage::PageId).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PageRow(pub(super) u32);

impl PageRow {
    #[inline]
    pub(crate) fn row(self) -> usize {
        self.0 as usize
    }
}
