//! Churn and recovery: workloads drawn from a seed.

use std::ops::RangeInclusive;

use fastrand::Rng;

use crate::Op;

/// The counts of live allocations at which churn is measured.
pub const CHURN_COUNTS: [usize; 4] = [100, 1_000, 10_000, 100_000];

const CHURN_SIZES: RangeInclusive<u64> = 256..=1 << 20;
const RECOVERY_SIZES: RangeInclusive<u64> = 4 << 10..=16 << 20;

fn log_uniform(rng: &mut Rng, sizes: RangeInclusive<u64>) -> u64 {
    let (low, high) = (*sizes.start() as f64, *sizes.end() as f64);
    (low * (high / low).powf(rng.f64())) as u64
}

/// A fixed count of live allocations, log-uniform from 256 B to 1 MiB, replaced at random.
#[derive(Clone, Debug)]
pub struct Churn {
    live: u32,
    rng: Rng,
}

impl Churn {
    /// Churn over `live` slots, which is not 0.
    pub fn new(live: usize, seed: u64) -> Self {
        Self { live: live.try_into().expect("slots fit 32 bits"), rng: Rng::with_seed(seed) }
    }

    /// Allocates in every slot. It comes first.
    pub fn fill(&mut self) -> Vec<Op> {
        (0..self.live).map(|slot| self.allocate(slot)).collect()
    }

    /// Frees a random allocation and makes another, `count` times.
    pub fn pairs(&mut self, count: usize) -> Vec<Op> {
        let pair = |_| {
            let slot = self.rng.u32(..self.live);
            [Op::Free(slot), self.allocate(slot)]
        };
        (0..count).flat_map(pair).collect()
    }

    /// Enough pairs to replace most of the fill, which lies packed, and reach a steady state.
    pub fn warm_up(&mut self) -> Vec<Op> {
        self.pairs((2 * self.live as usize).max(10_000))
    }

    fn allocate(&mut self, slot: u32) -> Op {
        Op::Allocate { slot, size: log_uniform(&mut self.rng, CHURN_SIZES) }
    }
}

/// Memory filled with allocations, log-uniform from 4 KiB to 16 MiB, of which a random share is freed.
#[derive(Clone, Debug)]
pub struct Recovery {
    /// The allocations, and then the frees.
    pub ops: Vec<Op>,
    /// How many slots they use.
    pub slots: usize,
    /// The bytes still live after them.
    pub live: u64,
}

impl Recovery {
    /// Fills at least `bytes`, and frees `percent` of the allocations.
    pub fn new(bytes: u64, percent: usize, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (mut sizes, mut live) = (Vec::new(), 0);
        while live < bytes {
            let size = log_uniform(&mut rng, RECOVERY_SIZES);
            sizes.push((sizes.len() as u32, size));
            live += size;
        }
        let mut ops: Vec<_> =
            sizes.iter().map(|&(slot, size)| Op::Allocate { slot, size }).collect();
        rng.shuffle(&mut sizes);
        for &(slot, size) in &sizes[..sizes.len() * percent / 100] {
            ops.push(Op::Free(slot));
            live -= size;
        }
        Self { ops, slots: sizes.len(), live }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seed_alone_decides_churn() {
        let pairs = |seed| Churn::new(100, seed).pairs(1000);
        assert_eq!(pairs(1), pairs(1));
        assert_ne!(pairs(1), pairs(2));
    }

    #[test]
    fn each_doubling_of_size_is_drawn_about_equally_often() {
        let mut counts = [0; 12];
        for op in Churn::new(120_000, 1).fill() {
            let Op::Allocate { size, .. } = op else { panic!("a fill only allocates") };
            counts[size.ilog2() as usize - 8] += 1;
        }
        assert!(counts.iter().all(|count| (9_500..10_500).contains(count)), "{counts:?}");
    }

    #[test]
    fn recovery_frees_its_share_and_counts_what_is_left() {
        let recovery = Recovery::new(1 << 30, 75, 1);
        let mut sizes = vec![0; recovery.slots];
        for &op in &recovery.ops {
            match op {
                Op::Allocate { slot, size } => sizes[slot as usize] = size,
                Op::Free(slot) => sizes[slot as usize] = 0,
                other => panic!("recovery has no {other:?}"),
            }
        }
        assert_eq!(sizes.iter().sum::<u64>(), recovery.live);
        assert_eq!(sizes.iter().filter(|&&size| size == 0).count(), recovery.slots * 3 / 4);
    }
}
