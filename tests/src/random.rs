//! Seeded numbers and bytes, the same on every machine.

use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

/// The draws that the tests make. Seeds and digests are recorded, so the generator is one that its name fixes.
#[derive(Clone, Debug)]
pub struct Rng(SplitMix64);

impl Rng {
    /// The sequence of this seed.
    pub fn new(seed: u64) -> Self {
        Self(SplitMix64::seed_from_u64(seed))
    }

    /// Any number.
    pub fn any(&mut self) -> u64 {
        self.0.next_u64()
    }

    /// A number under `bound`, or 0 if that is 0.
    pub fn below(&mut self, bound: u64) -> u64 {
        self.any().checked_rem(bound).unwrap_or(0)
    }

    /// An index into `len` things.
    pub fn index(&mut self, len: usize) -> usize {
        self.below(len as u64) as usize
    }

    /// True one time in `times`.
    pub fn one_in(&mut self, times: u64) -> bool {
        self.below(times) == 0
    }

    /// One of `choices`.
    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.index(choices.len())]
    }

    /// A size from 1 to `most`, whose logarithm is about uniform.
    pub fn size(&mut self, most: u64) -> u64 {
        let halvings = self.below(u64::from(most.ilog2().min(9)) + 1);
        1 + self.below(most >> halvings)
    }
}

/// Bytes that differ from seed to seed, and have no period for a misplaced copy to hide behind.
pub fn pattern(seed: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8) as usize];
    let mut rng = Rng::new(Rng::new(seed).any());
    bytes.as_chunks_mut().0.iter_mut().for_each(|word| *word = rng.any().to_le_bytes());
    bytes.truncate(len as usize);
    bytes
}
