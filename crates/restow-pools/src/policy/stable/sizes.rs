//! How the stable layout rounds a request, where in free memory it starts, and how new memory is cut.

use alloc::vec::Vec;

use restow_storage::Limits;

use crate::backing::Tier;
use crate::fit::Fit;

/// Blocks of at least this many units are large. PyTorch's own allocator starts to round to whole units
/// at the same size, so no block keeps more memory here than it would there.
const LARGE_UNITS: u64 = 5;
/// Sizes are rounded up to this many steps for each power of two, or for each unit if those are finer.
/// A tensor that grows a little then fits the hole of the one before it, where it would be stitched.
const STEPS_PER_POWER: u64 = 128;
const STEPS_PER_UNIT: u64 = 8;
/// A block's new memory is cut into at most this many pieces. Smaller blocks reuse those later, and a
/// hole between two of them cannot be stitched. With one piece, the recorded traces peak about 1% higher.
const MOST_PIECES: u64 = 12;
/// The same for a block of a lasting size, whose memory is rarely reused.
const MOST_LASTING_PIECES: u64 = 2;
/// No cut is worth its driver calls that makes pieces under this fraction of the pool, or this many units.
const POOL_FRACTION: u64 = 512;
const LEAST_CUT_UNITS: u64 = 3;

/// The sizes that follow from the device's *unit*, which is its smallest piece.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    pub(super) unit: u64,
    /// The largest small block. Among larger blocks, a small one that outlived its neighbours would keep
    /// a whole piece from being stitched or released.
    pub(super) small: u64,
    /// The largest piece that the device can make, in units.
    most_units: u64,
    /// The [one size](Limits::standard_piece) of the pieces of all but small blocks, if they have one.
    pub(super) standard: Option<u64>,
}

impl Sizes {
    pub(super) fn new(limits: &Limits) -> Self {
        let unit = limits.span.map_or(limits.alignment, |span| span.block_size);
        let standard = limits.standard_piece.map(|size| size.max(1).next_multiple_of(unit));
        Self { unit, small: unit / 2, most_units: limits.max_page_size / unit, standard }
    }

    pub(super) fn tier(&self, size: u64) -> Tier {
        match size {
            _ if size <= self.small => Tier::Small,
            _ if size < LARGE_UNITS * self.unit && self.standard.is_none() => Tier::Medium,
            _ => Tier::Large,
        }
    }

    /// A tier's span grows by multiples of this.
    pub(super) fn grain(&self, tier: Tier) -> u64 {
        self.standard.filter(|_| tier != Tier::Small).unwrap_or(self.unit)
    }

    #[inline]
    pub(super) fn rounded(&self, fit: Fit) -> Fit {
        let step = ((1 << fit.size.ilog2()) / STEPS_PER_POWER).min(self.unit / STEPS_PER_UNIT);
        let mask = step.max(1) - 1;
        Fit { size: (fit.size + mask) & !mask, ..fit }
    }

    /// Where a block should start in free memory that begins at `offset`. A large block touches as few
    /// units as its size allows, so that it keeps no more than those when its neighbours are gone.
    pub(super) fn start(&self, offset: u64, fit: Fit) -> u64 {
        let offset = offset.next_multiple_of(fit.align);
        let units = |start: u64| (start % self.unit + fit.size).div_ceil(self.unit);
        let skips = units(offset) > units(0) && self.tier(fit.size) == Tier::Large;
        if skips { offset.next_multiple_of(self.unit) } else { offset }
    }

    /// The first place from `offset` on at which a small block lies within one unit.
    #[inline]
    pub(super) fn start_within_a_unit(&self, offset: u64, fit: Fit) -> u64 {
        // Alignments and the unit are powers of two, and a mask is far cheaper than a division.
        let offset = (offset + fit.align - 1) & !(fit.align - 1);
        offset.max((offset + fit.size - 1) & !(self.unit - 1))
    }

    /// The sizes of the pieces for the last `bytes` of a block, in a pool that will hold `pool` bytes.
    pub(super) fn cut(&self, bytes: u64, pool: u64, is_lasting: bool) -> Vec<u64> {
        // The next block may start in the last unit, and must not keep a larger piece by that.
        let shares_edge = !bytes.is_multiple_of(self.unit);
        let inner = bytes.div_ceil(self.unit) - u64::from(shares_edge);
        let count = if is_lasting { MOST_LASTING_PIECES } else { MOST_PIECES };
        let least = (pool / POOL_FRACTION / self.unit).max(LEAST_CUT_UNITS);
        let mut pieces = self.cut_evenly(inner, inner.div_ceil(count).max(least));
        pieces.extend(shares_edge.then_some(self.unit));
        pieces
    }

    /// The sizes of the fewest pieces that make `bytes`, which are whole units.
    pub(super) fn cut_coarsely(&self, bytes: u64) -> Vec<u64> {
        self.cut_evenly(bytes / self.unit, u64::MAX)
    }

    /// Cuts `units` into pieces of at most `most_each`.
    fn cut_evenly(&self, units: u64, most_each: u64) -> Vec<u64> {
        let count = units.div_ceil(most_each.min(self.most_units));
        (0..count).map(|index| (units + index) / count * self.unit).collect()
    }
}
