//! Keeps the two arrays of a pair in different pieces, for a pager.
//!
//! A program builds its lasting state in a *run* of allocations with no free between them. Where it makes
//! two blocks of one size in a row there, they often belong to two lists that are later walked one at a
//! time, as an optimizer's two moments are. Side by side, each walk would fetch both lists. So the second
//! block of a pair is a *twin*, and lies in a span of its own.

/// A run starts after this many blocks, since one operation makes no more before it frees one.
const BLOCKS_BEFORE_A_RUN: u32 = 4;

#[derive(Debug, Default)]
pub(super) struct Twins {
    /// How many blocks have been made since the last free. It saturates.
    run: u32,
    /// The size of the last of them, unless that was the second of a pair.
    unpaired: Option<u64>,
}

impl Twins {
    /// Whether the next block is a twin, if it has this size.
    pub(super) fn has(&self, size: u64) -> bool {
        self.run >= BLOCKS_BEFORE_A_RUN && self.unpaired == Some(size)
    }

    pub(super) fn note_made(&mut self, size: u64) {
        self.run = self.run.saturating_add(1);
        self.unpaired = (self.unpaired != Some(size)).then_some(size);
    }
}
