//! Size bins, with a bit for each that is not empty.
//!
//! Each power of two has 32 bins, so the sizes in one bin differ by at most 3%.

use alloc::boxed::Box;
use core::fmt;

use super::ids::BlockRow;

const STEP_BITS: u32 = 5;
const STEPS: usize = 1 << STEP_BITS;
const LEVELS: usize = 64;
const PER_CLASS: usize = LEVELS * STEPS;
const CLASSES: usize = 4;
const WORD_BITS: usize = u64::BITS as usize;
const WORDS_PER_CLASS: usize = PER_CLASS / WORD_BITS;

/// Which allocations a page's holes are offered to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Large,
    /// Kept apart, so that a few bytes never strand or split a large page.
    Small,
    /// Others only as a last choice. The compact layout sets aside a page that its blocks have outgrown, so
    /// that it empties as they are replaced. The stable layout sets aside the span of twins.
    Aside,
    /// None: the page is guarded, outdated, or meant for the one block that it has.
    Closed,
}

impl Class {
    pub(crate) const OPEN: [Self; 3] = [Self::Large, Self::Small, Self::Aside];
    pub(crate) const ALL: [Self; CLASSES] = [Self::Large, Self::Small, Self::Aside, Self::Closed];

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

    /// The word of [`Bins::filled`] that has its bit, and the bit's number there.
    #[inline]
    fn bit(self) -> (usize, usize) {
        (self.index() / WORD_BITS, self.index() % WORD_BITS)
    }

    #[inline]
    fn at(word: usize, bit: u32) -> Self {
        Self((word * WORD_BITS) as u16 + bit as u16)
    }
}

pub(super) struct Bins {
    /// The first hole of each bin.
    heads: Box<[BlockRow; CLASSES * PER_CLASS]>,
    /// A bit for each bin that has a hole. A search seldom passes more than a few words, which costs
    /// less than keeping a second level of bits up to date.
    filled: [u64; CLASSES * WORDS_PER_CLASS],
}

impl Bins {
    pub(super) fn new() -> Self {
        let heads = Box::new([BlockRow::NONE; CLASSES * PER_CLASS]);
        Self { heads, filled: [0; CLASSES * WORDS_PER_CLASS] }
    }

    #[inline]
    pub(super) fn head(&self, bin: Bin) -> BlockRow {
        self.heads[bin.index()]
    }

    /// Makes `hole` the first of its bin, and returns the hole that was first.
    #[inline(always)]
    pub(super) fn push(&mut self, bin: Bin, hole: BlockRow) -> BlockRow {
        let (word, bit) = bin.bit();
        self.filled[word] |= 1 << bit;
        core::mem::replace(&mut self.heads[bin.index()], hole)
    }

    /// Drops the first hole of a bin, which `next` follows.
    #[inline(always)]
    pub(super) fn pop(&mut self, bin: Bin, next: BlockRow) {
        let (word, bit) = bin.bit();
        self.heads[bin.index()] = next;
        // Whether a bin empties is as good as random, so this does not branch.
        self.filled[word] ^= u64::from(next == BlockRow::NONE) << bit;
    }

    /// The first bin of the class above `bin` that is not empty.
    #[inline(always)]
    pub(super) fn above(&self, bin: Bin) -> Option<Bin> {
        let (mut word, bit) = bin.bit();
        let (mut bits, last) = (self.filled[word] & (!1 << bit), word | (WORDS_PER_CLASS - 1));
        while bits == 0 {
            if word >= last {
                return None;
            }
            word += 1;
            bits = self.filled[word];
        }
        Some(Bin::at(word, bits.trailing_zeros()))
    }

    /// The first bin of the class below `bin` that is not empty.
    pub(super) fn below(&self, bin: Bin) -> Option<Bin> {
        let (mut word, bit) = bin.bit();
        let mut bits = self.filled[word] & ((1 << bit) - 1);
        while bits == 0 {
            if word % WORDS_PER_CLASS == 0 {
                return None;
            }
            word -= 1;
            bits = self.filled[word];
        }
        Some(Bin::at(word, bits.ilog2()))
    }

    /// The last bin of the class that is not empty.
    pub(super) fn top(&self, class: Class) -> Option<Bin> {
        let first = class as usize * WORDS_PER_CLASS;
        let words = &self.filled[first..first + WORDS_PER_CLASS];
        let word = words.iter().rposition(|&bits| bits != 0)?;
        Some(Bin::at(first + word, words[word].ilog2()))
    }
}

impl fmt::Debug for Bins {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bins").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::{Bin, Class, WORDS_PER_CLASS};

    #[test]
    fn bins_rise_with_size_and_stay_in_their_class() {
        let sizes =
            (0..64).flat_map(|power| (0..64).map(move |n| (1 << power) + (1u64 << power) / 64 * n));
        let bins: alloc::vec::Vec<_> =
            sizes.chain([u64::MAX]).map(|s| Bin::of(Class::Small, s)).collect();
        assert!(bins.is_sorted_by_key(|bin| bin.0));
        assert!(
            bins.iter().all(|bin| (WORDS_PER_CLASS..2 * WORDS_PER_CLASS).contains(&bin.bit().0))
        );
        assert_ne!(Bin::of(Class::Large, 32 << 20), Bin::of(Class::Large, 33 << 20));
    }
}
