//! An endless run of random bytes. What a range should hold is a position in it.

use std::ops::Range;

/// Over 16 MiB, so that any allocation of a mixed workload is one slice, and a prime number of
/// 256-byte units, so that no likely mistake in an offset lands on the same bytes.
pub(crate) const PERIOD: u64 = 256 * 65_537;

/// Two periods.
pub(crate) struct Noise(Vec<u8>);

impl Noise {
    pub(crate) fn new() -> Self {
        let mut bytes = vec![0; PERIOD as usize];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        Self(bytes.repeat(2))
    }

    /// At most a period of bytes from `position` on.
    pub(crate) fn at(&self, position: u64, size: u64) -> &[u8] {
        &self.0[(position % PERIOD) as usize..][..size as usize]
    }
}

/// Cuts `size` bytes into ranges of at most a period.
pub(crate) fn periods(size: u64) -> impl Iterator<Item = Range<u64>> {
    (0..size).step_by(PERIOD as usize).map(move |start| start..(start + PERIOD).min(size))
}
