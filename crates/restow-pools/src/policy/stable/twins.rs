//! Keeps two lists that are built side by side in different pieces, for a pager.
//!
//! An optimizer makes two moments for each weight in turn, and later walks one list of moments at a time. If
//! the two lists shared their pieces, each walk would fetch both. Such lists show as a *run* of pairs: two
//! blocks of one size, then two of the next, with nothing else made or freed. The second block of each pair
//! is a *twin*, and lies in a span of its own.

/// Pairs are taken for a run once they have had this many sizes. A model's weights come in pairs too, but
/// seldom for long unless all have one size. They are used together, and are best kept together.
const SIZES_OF_A_RUN: u32 = 3;

#[derive(Debug, Default)]
pub(super) struct Twins {
    /// The size of the last block, if that may be the first of a pair.
    unpaired: Option<u64>,
    /// The size of the last pair, and how many pairs in a row have begun a new size. That saturates.
    paired: u64,
    sizes: u32,
}

impl Twins {
    /// Whether the next block is a twin, if it has this size.
    pub(super) fn has(&self, size: u64) -> bool {
        self.sizes >= SIZES_OF_A_RUN && self.unpaired == Some(size)
    }

    pub(super) fn note_made(&mut self, size: u64) {
        match self.unpaired.take() {
            None => self.unpaired = Some(size),
            Some(first) if first == size => {
                self.sizes = self.sizes.saturating_add(u32::from(size != self.paired));
                self.paired = size;
            }
            Some(_) => *self = Self { unpaired: Some(size), ..Self::default() },
        }
    }
}
