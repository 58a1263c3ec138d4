//! Paces fetching ahead, which runs only while the predictions deserve it.

use crate::allocation::Key;

/// A byte whose need was foreseen makes up for this many that were fetched without. Hiding a quarter of
/// the fetches is worth the room that fetching ahead takes.
const FORESEEN_WEIGHT: i128 = 3;
/// Trust falls no lower than minus this fraction of the device, so that it returns within one step.
const DISTRUST_FRACTION: i128 = 16;

/// An allocation on the host that is expected to be used soon.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fetch {
    /// The allocation.
    pub key: Key,
    pub(crate) size: u64,
    /// The number of uses until it is due.
    pub(crate) distance: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Ahead {
    /// Nothing is fetched ahead before this time.
    pub(crate) rests_until: u64,
    /// A balance in bytes, of fetches that were foreseen against those that were not.
    trust: i128,
}

impl Ahead {
    pub(crate) fn is_trusted(&self) -> bool {
        self.trust > 0
    }

    /// Notes that an allocation of `size` bytes had to be fetched for a use.
    pub(crate) fn score(&mut self, size: u64, was_foreseen: bool, capacity: u64) {
        let (size, capacity) = (i128::from(size), i128::from(capacity));
        let change = if was_foreseen { FORESEEN_WEIGHT * size } else { -size };
        self.trust = (self.trust + change).clamp(-capacity / DISTRUST_FRACTION, capacity);
    }
}
