//! A read or a write of a range, and the rule for when two of them conflict.

use crate::StorageRange;

/// A range that a copy or a mapping reads, or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Touch {
    /// The bytes.
    pub range: StorageRange,
    /// Whether they may change.
    pub writes: bool,
}

impl Touch {
    /// Whether the two have a byte in common, and at least one of them writes.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        (self.writes || other.writes) && self.range.overlaps(&other.range)
    }
}
