//! The numbers that name blocks and pages.

/// Names an allocated block until it is freed, wherever it moves. The number is then used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockId(pub(super) u32);

impl BlockId {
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
