//! Random numbers that are the same on every run and machine, so that runs can be compared.

use std::ops::Range;

/// A linear congruential generator, with the constants of Knuth's MMIX.
pub(crate) struct Dice(pub(crate) u64);

impl Dice {
    pub(crate) fn next(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 32) as u32
    }

    pub(crate) fn within(&mut self, range: &Range<u32>) -> u32 {
        range.start + self.next() % (range.end - range.start)
    }

    /// Uniform around 0, with a variance of 1.
    pub(crate) fn unit(&mut self) -> f32 {
        (self.next() as f32 / (1u32 << 31) as f32 - 1.0) * 3f32.sqrt()
    }
}
