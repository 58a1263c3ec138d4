//! Paces fetching ahead, which runs only while the predictions deserve it.

use crate::allocation::{Key, Standing};
use crate::track::Early;

/// A byte whose need was foreseen makes up for this many that were fetched without. Hiding a quarter of
/// the fetches is worth the room that fetching ahead takes.
const FORESEEN_WEIGHT: i128 = 3;
/// Trust falls no lower than minus this fraction of the device, so that it returns within one step.
const DISTRUST_FRACTION: i128 = 16;

/// An allocation that is expected to be used soon, and must be fetched or unpacked for that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fetch {
    /// The allocation.
    pub key: Key,
    /// The standing to bring it to: [`Clean`](Standing::Clean) from the host, [`Packed`](Standing::Packed)
    /// from a packed host copy, or [`Unpacked`](Standing::Unpacked) from a packed copy on the device. That
    /// last copy may itself still be on its way.
    pub standing: Standing,
    /// The device memory that this takes.
    pub size: u64,
    /// The number of uses until it is due.
    pub(crate) distance: u64,
}

impl Fetch {
    /// The figure that is kept for fetches of this kind.
    pub(crate) fn stage_of(self, early: &mut Early) -> &mut u64 {
        if self.standing == Standing::Unpacked { &mut early.unpacked } else { &mut early.fetched }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Ahead {
    /// Nothing is fetched ahead, or unpacked ahead, before these times.
    pub(crate) rests_until: Early,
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
