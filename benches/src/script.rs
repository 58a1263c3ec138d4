//! Writes one member of a family of workloads.

use fastrand::Rng;
use slab::Slab;

use crate::{Op, Workload};

pub(crate) const KIB: u64 = 1 << 10;
pub(crate) const MIB: u64 = 1 << 20;

/// A workload that is being written.
pub(crate) struct Script {
    pub(crate) ops: Vec<Op>,
    slots: Slab<()>,
    seed: u64,
    pub(crate) rng: Rng,
}

impl Script {
    /// The member of a family that `seed` picks. Seed 0 picks the standard member.
    pub(crate) fn write(name: &str, seed: u64, family: fn(&mut Self)) -> Workload {
        let mut script =
            Self { ops: Vec::new(), slots: Slab::new(), seed, rng: Rng::with_seed(seed) };
        family(&mut script);
        let name = if seed == 0 { name.to_owned() } else { format!("{name} {seed}") };
        Workload::new(&name, script.ops)
    }

    /// `standard`, or for another seed up to `percent` more or a third of that less.
    pub(crate) fn vary(&mut self, standard: u64, percent: u64) -> u64 {
        if self.seed == 0 {
            standard
        } else {
            standard * self.rng.u64(300 - percent..=300 + 3 * percent) / 300
        }
    }

    pub(crate) fn allocate(&mut self, size: u64) -> u32 {
        let slot = self.slots.insert(()) as u32;
        self.ops.push(Op::Allocate { slot, size });
        slot
    }

    pub(crate) fn allocate_all(&mut self, sizes: impl IntoIterator<Item = u64>) -> Vec<u32> {
        sizes.into_iter().map(|size| self.allocate(size)).collect()
    }

    pub(crate) fn free(&mut self, slot: u32) {
        self.ops.push(Op::Free(slot));
        self.slots.remove(slot as usize);
    }

    pub(crate) fn free_all(&mut self, slots: impl IntoIterator<Item = u32>) {
        slots.into_iter().for_each(|slot| self.free(slot));
    }

    pub(crate) fn allocate_and_free(&mut self, sizes: &[u64]) {
        let slots = self.allocate_all(sizes.iter().copied());
        self.free_all(slots);
    }

    /// Makes a new allocation, and only then frees the one in `slot`.
    pub(crate) fn replace(&mut self, slot: &mut u32, size: u64) {
        let old = std::mem::replace(slot, self.allocate(size));
        self.free(old);
    }
}
