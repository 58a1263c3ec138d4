//! What each way to free an allocation's device memory costs, for each byte that it frees.
//!
//! The unit is the time that one byte takes to cross the link. The rates are an H100's: 55 GB/s for the
//! link, 1,000 GB/s for packing and 1,500 GB/s for unpacking. Other cards have about the same ratios.

use crate::rules::Guide;

const PACKING: f32 = 55.0 / 1000.0;
const UNPACKING: f32 = 55.0 / 1500.0;
/// What a transfer costs besides its bytes, and what a kernel does.
const FIXED: f32 = (256 << 10) as f32;
const LAUNCH: f32 = (64 << 10) as f32;
/// Costs are ranked in classes, each √2 times the one before. The lowest starts at 1 over this number.
const LOWEST_CLASS: f32 = 64.0;
/// The highest class, which takes all costs from 724 up.
const HIGHEST_CLASS: u32 = 31;
/// The factor of each [`Lane`]. They rise evenly on a log scale, from 1 towards 4. Half that range spreads
/// too slowly, and leaves the link idle for up to an eighth of a step.
const LANE_FACTORS: [f32; 8] = [1.0, 1.19, 1.41, 1.68, 2.0, 2.38, 2.83, 3.36];

/// A way to free device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// Free the packed copy of an allocation that has a plain one.
    KeepPlain,
    /// Free the plain copy, after packing it if there is no packed one.
    Pack,
    SendAway,
}

/// Makes some allocations cheaper to send away than their neighbours in the order of use.
///
/// Among equals, the coldest is always the one that was just used. The allocations on the host then form
/// one run, and the link is idle for the rest of the step. Lanes spread them over the whole step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Lane(u8);

impl Lane {
    /// The lane of the `serial`th allocation. Steps of the golden ratio space each lane's members evenly.
    pub(crate) fn of(serial: u32) -> Self {
        Self((serial.wrapping_mul(0x9e37_79b9) >> (u32::BITS - LANE_FACTORS.len().ilog2())) as u8)
    }
}

/// The cost of a step and of the way back, for each byte that the step frees.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cost {
    pub(crate) per_byte: f32,
    lane: Lane,
}

impl Cost {
    /// Sending `bytes` to the host and back.
    ///
    /// Ranking by last use ignores the copy out. In a loop, the allocation that is needed next is nearly as
    /// old as one that has just dropped out, so a preference would evict it again and again.
    pub(crate) fn of_sending(bytes: u64, needs_saving: bool, guide: Guide) -> Self {
        let fixed = FIXED / bytes as f32;
        Self::new(match guide {
            Guide::Forecast if needs_saving => 2.0 * (1.0 + fixed),
            Guide::Forecast => 1.0 + fixed,
            Guide::Recency => (2.0 * fixed).max(1.0),
        })
    }

    /// Packing `size` bytes into `packed`, which is less, and unpacking them. Unless they get rewritten,
    /// they are packed only once, and that is not counted.
    pub(crate) fn of_packing(size: u64, packed: u64, is_rewritten: bool) -> Self {
        let per_byte = if is_rewritten { PACKING + UNPACKING } else { UNPACKING };
        Self::new((per_byte * size as f32 + LAUNCH) / (size - packed) as f32)
    }

    /// Dropping a plain copy of `size` bytes, and unpacking it again.
    pub(crate) fn of_unpacking(size: u64) -> Self {
        Self::new(UNPACKING + LAUNCH / size as f32)
    }

    pub(crate) fn in_lane(self, lane: Lane) -> Self {
        Self { per_byte: self.per_byte * LANE_FACTORS[usize::from(lane.0)], lane }
    }

    /// Costs of one class are so alike that their allocations are ranked by time alone.
    pub(crate) fn class(self) -> (Lane, u32) {
        let scaled = self.per_byte * LOWEST_CLASS;
        (self.lane, ((scaled * scaled) as u64).max(1).ilog2().min(HIGHEST_CLASS))
    }

    fn new(per_byte: f32) -> Self {
        Self { per_byte, lane: Lane::default() }
    }
}
