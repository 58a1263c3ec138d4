//! Seeded numbers and bytes, the same on every machine.

/// The draws that the tests make.
#[derive(Clone, Debug)]
pub struct Rng(fastrand::Rng);

impl Rng {
    /// The sequence of this seed.
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    /// Any number.
    pub fn any(&mut self) -> u64 {
        self.0.u64(..)
    }

    /// A number under `bound`, or 0 if that is 0.
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0.u64(..bound.max(1))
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
    let mut bytes = vec![0; len as usize];
    fastrand::Rng::with_seed(seed).fork().fill(&mut bytes);
    bytes
}
