//! Remembers how well allocations pack, and rations the tries on those that may not.

/// An allocation that was never packed is expected to keep this share of its size, as bf16 does.
const EXPECTED_PERCENT: u128 = 72;
/// Packing pays if it saves more than this fraction. With less, a trip to the host costs no more.
const LEAST_SAVED_FRACTION: u64 = 16;
/// An allocation that did not pack is tried again after leaving this many times with new bytes.
const TRIPS_BETWEEN_TRIES: u8 = 32;
/// Each byte that packs pays for this many that are tried in vain.
const TRIES_PER_SUCCESS: u64 = 16;
/// This many bytes that leave untried pay for one more try. A try takes a twentieth of a crossing's time,
/// so bytes that never pack cost 0.2% more.
const UNTRIED_PER_TRY: u64 = 32;
/// Tries stop once this fraction of the device has been tried in vain and is not paid for.
const TOLERATED_FRACTION: u64 = 8;
/// Freeing a piece's worth of memory takes nearly four packed pieces. An H100's driver remaps those in 0.4 ms
/// at any size, and in that time a smaller piece than this would have crossed the link.
const LEAST_REMAPPED: u64 = 32 << 20;

/// How a caller packs allocations. See [`Residency::allow_packing`](crate::Residency::allow_packing).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Packing {
    /// How many plain bytes to unpack ahead of their use, to hide the delays of mapping memory. At most a
    /// twelfth of the limit is. A caller that unpacks in the program's own stream needs none.
    pub unpack_ahead: u64,
    /// Whether the caller reports the program's waits, with [`note_time`](crate::Residency::note_time).
    /// If so, nothing is packed while the program's work hides the link. If not, packing is always on.
    pub is_timed: bool,
    /// The size of the caller's pieces, if each unpacking also costs it a mapping for each piece. Then only
    /// constants stay packed on the device, and only in pieces of 32 MiB or more while the link is slower than
    /// the program. Other allocations just [cross packed](crate::Residency::crosses_packed).
    pub remaps: Option<u64>,
    /// Allocations of fewer bytes than this are never packed.
    pub smallest: u64,
}

impl Packing {
    /// Whether allocations should stay packed on the device, for a program that waits for the link.
    pub(crate) fn pays_on_the_device(self, is_link_bound: bool) -> bool {
        !self.is_timed || self.remaps.is_none_or(|piece| is_link_bound && piece >= LEAST_REMAPPED)
    }
}

/// What is known of how one allocation packs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Packs {
    Unknown,
    /// To this many bytes, when it was last packed.
    To(u64),
    /// Too little to pay. It has since left this many times with new bytes.
    Badly {
        trips: u8,
    },
    /// It is unknown, and is not tried on this trip.
    Untried,
}

impl Packs {
    /// The verdict on an allocation of `size` bytes that was packed into `packed`.
    pub(crate) fn measured(size: u64, packed: u64) -> Self {
        let pays = packed < size - size / LEAST_SAVED_FRACTION;
        if pays { Self::To(packed.max(1)) } else { Self::Badly { trips: 0 } }
    }

    /// The bytes that a packed copy takes, or is expected to.
    pub(crate) fn size(self, plain: u64) -> u64 {
        match self {
            Self::To(packed) => packed,
            Self::Unknown | Self::Untried => {
                (u128::from(plain) * EXPECTED_PERCENT).div_ceil(100) as u64
            }
            Self::Badly { .. } => plain,
        }
    }

    pub(crate) fn is_worth_trying(self) -> bool {
        matches!(self, Self::Unknown | Self::To(_))
    }

    /// What is known once the allocation has gone to the host plain.
    pub(crate) fn after_trip(self, was_dirty: bool) -> Self {
        match self {
            Self::Untried | Self::Badly { trips: TRIPS_BETWEEN_TRIES } => Self::Unknown,
            Self::Badly { trips } => Self::Badly { trips: trips + u8::from(was_dirty) },
            known => known,
        }
    }
}

/// The tries that came to nothing. A program makes new allocations at each step, so remembering each one
/// alone would not stop them.
#[derive(Debug, Default)]
pub(crate) struct Tries {
    /// The bytes that were tried in vain and are not paid for.
    debt: u64,
}

impl Tries {
    /// Whether an allocation of which nothing is known may be tried, on a device of `capacity` bytes.
    pub(crate) fn are_allowed(&self, capacity: u64) -> bool {
        self.debt <= capacity / TOLERATED_FRACTION
    }

    pub(crate) fn note_try(&mut self, size: u64, verdict: Packs) {
        self.debt = match verdict {
            Packs::To(_) => self.debt.saturating_sub(size.saturating_mul(TRIES_PER_SUCCESS)),
            _ => self.debt.saturating_add(size),
        };
    }

    pub(crate) fn note_untried(&mut self, size: u64) {
        self.debt = self.debt.saturating_sub(size.div_ceil(UNTRIED_PER_TRY));
    }
}
