//! A plan of moves, before anything has been copied.

use alloc::sync::Arc;
use alloc::vec::Vec;

use restow_storage::{CopyList, Limits, PageId, StorageCopy, StorageError, StorageRange};

use crate::progress::Progress;
use crate::waves;

/// Where a planner may put the targets of its moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TargetRoom {
    /// Only in pages that are held already, as memory is short.
    Held,
    /// In new pages too.
    MayAllocate,
}

/// Bounds on one pass of relocation. A pass never exceeds them, so it leaves in place any
/// allocation that is larger than its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PassLimits {
    /// The most bytes to move, padding included.
    pub bytes: u64,
    /// The most allocations to move.
    pub moves: u64,
}

impl PassLimits {
    /// No bounds.
    pub const NONE: Self = Self { bytes: u64::MAX, moves: u64::MAX };

    /// At most `bytes`, in any number of moves.
    pub const fn bytes(bytes: u64) -> Self {
        Self { bytes, ..Self::NONE }
    }

    /// These bounds, and at most `moves` moves.
    pub const fn moves(self, moves: u64) -> Self {
        Self { moves, ..self }
    }
}

/// One allocation's move. Both ranges are its whole padded size, so a copy of them is aligned and
/// touches no neighbour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    /// The planner's number for the allocation.
    pub owner: u32,
    /// Where it is.
    pub source: StorageRange,
    /// Where it goes.
    pub target: StorageRange,
}

/// A plan whose targets are reserved. Nothing has moved, and dropping it loses nothing.
#[derive(Debug)]
#[must_use = "nothing moves until it is copied and committed"]
pub struct Relocation {
    pub(crate) moves: Vec<Move>,
    pub(crate) progress: Arc<Progress>,
    /// The moves that have bytes, in the back end's names for pages.
    pub(crate) copies: Vec<StorageCopy>,
    scratch: Option<StorageRange>,
    slide: bool,
}

impl Relocation {
    /// Moves into free ranges: no target overlaps any other range of the plan.
    pub fn new(moves: Vec<Move>) -> Self {
        let copies =
            moves.iter().map(|m| StorageCopy { source: m.source, target: m.target }).collect();
        Self { moves, progress: Arc::default(), copies, scratch: None, slide: false }
    }

    /// Moves towards the starts of their pages, page by page in rising order, whose targets may
    /// overlap their own or earlier sources. It destroys those, so it runs whole or not at all.
    pub fn slide(moves: Vec<Move>) -> Self {
        Self { slide: true, ..Self::new(moves) }
    }

    /// Lends the plan a range that nothing else uses. A slide over a short distance is far faster
    /// with one. A device that cannot copy within a page needs one, in another page.
    pub fn with_scratch(self, scratch: StorageRange) -> Self {
        Self { scratch: Some(scratch), ..self }
    }

    /// Translates the planner's names for pages into the back end's. `None` is a page with no
    /// memory behind it yet: an allocation there has no bytes, and moves without a copy.
    ///
    /// # Errors
    /// [`StorageError::Invalid`] if an allocation with bytes has its target in such a page.
    pub fn located(
        mut self,
        locate: impl Fn(PageId) -> Option<PageId>,
    ) -> Result<Self, StorageError> {
        let range =
            |range: StorageRange| locate(range.page).map(|page| StorageRange { page, ..range });
        self.copies.clear();
        for step in &self.moves {
            if let Some(source) = range(step.source) {
                let target =
                    range(step.target).ok_or(StorageError::Invalid("a target has no memory"))?;
                self.copies.push(StorageCopy { source, target });
            }
        }
        self.scratch = self.scratch.and_then(range);
        Ok(self)
    }

    /// The moves, in an order that is valid one at a time.
    pub fn moves(&self) -> &[Move] {
        &self.moves
    }

    /// The scratch range, which the copies may overwrite.
    pub fn scratch(&self) -> Option<StorageRange> {
        self.scratch
    }

    /// Whether it was made by [`slide`](Self::slide).
    pub fn is_slide(&self) -> bool {
        self.slide
    }

    /// The copies that carry out the plan on a device with these limits.
    ///
    /// # Errors
    /// [`StorageError::Invalid`] if a slide is out of order, or scratch is needed and missing.
    pub fn copy_list(&self, limits: &Limits) -> Result<CopyList, StorageError> {
        waves::schedule(&self.copies, self.slide, self.scratch, limits)
    }
}
