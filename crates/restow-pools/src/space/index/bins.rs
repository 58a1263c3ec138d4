//! Two levels of size bins, with a bit for each that is not empty.
//!
//! Each power of two has 32 bins, so the sizes in one bin differ by at most 3%.

use alloc::boxed::Box;
use core::fmt;
use core::num::NonZero;

use super::ids::BlockId;

const STEP_BITS: u32 = 5;
const STEPS: usize = 1 << STEP_BITS;
const LEVELS: usize = 64;
const PER_CLASS: usize = LEVELS * STEPS;
const CLASSES: usize = 4;

/// Which allocations a page's holes are offered to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Large,
    /// Kept apart, so that a few bytes never strand or split a large page.
    Small,
    /// Any, but only as a last choice, so that the page empties as its blocks are replaced.
    Outgrown,
    /// None: the page is guarded, outdated, or meant for the one block that it has.
    Closed,
}

impl Class {
    pub(crate) const OPEN: [Self; 3] = [Self::Large, Self::Small, Self::Outgrown];
    pub(crate) const ALL: [Self; CLASSES] =
        [Self::Large, Self::Small, Self::Outgrown, Self::Closed];

    /// Small for large, and large for small.
    pub(crate) fn other(self) -> Self {
        if self == Self::Small { Self::Large } else { Self::Small }
    }
}

/// A class and a span of sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Bin(u16);

impl Bin {
    #[inline]
    pub(super) fn of(class: Class, size: u64) -> Self {
        let shift = (size | STEPS as u64).ilog2() - STEP_BITS;
        Self(
            class as u16 * PER_CLASS as u16
                + ((shift << STEP_BITS) + (size >> shift) as u32) as u16,
        )
    }

    /// The bin of the same class for another size.
    #[inline]
    pub(super) fn resized(self, size: u64) -> Self {
        Self(self.0 & !(PER_CLASS as u16 - 1) | Self::of(Class::Large, size).0)
    }

    #[inline]
    fn index(self) -> usize {
        usize::from(self.0) % (CLASSES * PER_CLASS)
    }

    /// Its level's place among the levels of all classes.
    #[inline]
    fn row(self) -> usize {
        usize::from((self.0 >> STEP_BITS) as u8)
    }

    /// The class, the level within it, and the step within that.
    #[inline]
    fn parts(self) -> (usize, usize, usize) {
        (self.row() / LEVELS, self.row() % LEVELS, usize::from(self.0) % STEPS)
    }

    #[inline]
    fn at(class: usize, level: u32, step: u32) -> Self {
        Self((class * PER_CLASS) as u16 + ((level << STEP_BITS) + step) as u16)
    }
}

pub(super) struct Bins {
    /// The first hole of each bin.
    heads: Box<[BlockId; CLASSES * PER_CLASS]>,
    /// A bit for each step of each level, class by class.
    steps: [u32; CLASSES * LEVELS],
    levels: [u64; CLASSES],
}

impl Bins {
    pub(super) fn new() -> Self {
        let heads = Box::new([BlockId::NONE; CLASSES * PER_CLASS]);
        Self { heads, steps: [0; CLASSES * LEVELS], levels: [0; CLASSES] }
    }

    #[inline]
    pub(super) fn head(&self, bin: Bin) -> BlockId {
        self.heads[bin.index()]
    }

    /// Makes `hole` the first of its bin, and returns the one that was.
    #[inline(always)]
    pub(super) fn push(&mut self, bin: Bin, hole: BlockId) -> BlockId {
        let (class, level, step) = bin.parts();
        self.steps[bin.row()] |= 1 << step;
        self.levels[class] |= 1 << level;
        core::mem::replace(&mut self.heads[bin.index()], hole)
    }

    /// Drops the first hole of a bin, which `next` follows.
    #[inline(always)]
    pub(super) fn pop(&mut self, bin: Bin, next: BlockId) {
        let (class, level, step) = bin.parts();
        self.heads[bin.index()] = next;
        // Whether a bin empties is as good as random, so this does not branch.
        let steps = &mut self.steps[bin.row()];
        *steps &= !(u32::from(next == BlockId::NONE) << step);
        self.levels[class] &= !(u64::from(*steps == 0) << level);
    }

    /// The first bin of the class above `bin` that is not empty.
    #[inline]
    pub(super) fn above(&self, bin: Bin) -> Option<Bin> {
        let (class, level, step) = bin.parts();
        let steps = self.steps[bin.row()] & (!1 << step);
        if steps != 0 {
            return Some(Bin::at(class, level as u32, steps.trailing_zeros()));
        }
        let level = NonZero::new(self.levels[class] & (!1 << level))?.trailing_zeros();
        Some(Bin::at(class, level, self.steps[class * LEVELS + level as usize].trailing_zeros()))
    }

    /// The first bin of the class below `bin` that is not empty.
    pub(super) fn below(&self, bin: Bin) -> Option<Bin> {
        let (class, level, step) = bin.parts();
        if let Some(step) = (self.steps[bin.row()] & ((1 << step) - 1)).checked_ilog2() {
            return Some(Bin::at(class, level as u32, step));
        }
        let level = (self.levels[class] & ((1 << level) - 1)).checked_ilog2()?;
        Some(Bin::at(class, level, self.steps[class * LEVELS + level as usize].ilog2()))
    }

    /// The last bin of the class that is not empty.
    pub(super) fn top(&self, class: Class) -> Option<Bin> {
        self.below(Bin::at(class as usize, LEVELS as u32 - 1, 0))
    }
}

impl fmt::Debug for Bins {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bins").field("levels", &self.levels).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::{Bin, Class};

    #[test]
    fn bins_rise_with_size_and_stay_in_their_class() {
        let sizes =
            (0..64).flat_map(|power| (0..64).map(move |n| (1 << power) + (1u64 << power) / 64 * n));
        let bins: alloc::vec::Vec<_> =
            sizes.chain([u64::MAX]).map(|s| Bin::of(Class::Small, s)).collect();
        assert!(bins.is_sorted_by_key(|bin| bin.0));
        assert!(
            bins.iter().all(|bin| bin.parts().0 == Class::Small as usize && bin.parts().1 < 63)
        );
        assert_ne!(Bin::of(Class::Large, 32 << 20), Bin::of(Class::Large, 33 << 20));
    }
}
