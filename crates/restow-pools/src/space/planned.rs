//! What a plan takes up in the space: the blocks of its moves, and its scratch.

use alloc::vec::Vec;

use restow_relocation::Watch;
use restow_storage::{PageId, StorageRange};

use super::BlockRow;

/// A planned move into a free range.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pair {
    pub(crate) source: BlockRow,
    pub(crate) target: BlockRow,
}

/// Moves into free ranges that are being planned.
pub(crate) type Draft = Vec<Pair>;

/// Blocks and their new offsets, page by page in rising order. Each goes down its own page.
pub(crate) type Slide = Vec<(BlockRow, u64)>;

/// A range lent to one plan, for it to stage bytes in.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scratch {
    pub(crate) range: StorageRange,
    /// The block that holds it, unless it is outside the space.
    pub(crate) block: Option<BlockRow>,
}

/// A plan that the host has, or whose copies may still be running.
#[derive(Debug)]
pub(super) struct Outstanding {
    pub(super) watch: Watch,
    pub(super) draft: Draft,
    pub(super) scratch: Option<Scratch>,
    pub(super) guarded: Vec<PageId>,
}
