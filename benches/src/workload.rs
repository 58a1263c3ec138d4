//! Traces as lists of operations on dense slots, and the variants of them that are measured.

use std::collections::HashMap;
use std::path::Path;

use fastrand::Rng;
use restow_trace::{Event, ReadError, Trace};
use slab::Slab;

/// One thing that an allocator is asked to do. A slot holds one allocation at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// Allocate into an empty slot.
    Allocate {
        /// The slot.
        slot: u32,
        /// The bytes, not 0.
        size: u64,
    },
    /// Free a slot that is not bound.
    Free(u32),
    /// Keep a slot's allocation in place. Bindings do not nest.
    Bind(u32),
    /// Let it move again.
    Unbind(u32),
    /// A step ends.
    Step,
    /// Return all that can be returned to the driver.
    Cleanup,
}

/// A trace, ready to play.
#[derive(Clone, Debug)]
pub struct Workload {
    /// The file's name, without its extension.
    pub name: String,
    /// What happens.
    pub ops: Vec<Op>,
    /// How many slots that takes: the most allocations live at once.
    pub slots: usize,
    /// The most bytes live at once.
    pub peak_live: u64,
    /// The sum of all sizes.
    pub allocated: u64,
}

macro_rules! built_in {
    ($($name:literal),*) => {
        [$(($name, include_bytes!(concat!("../traces/", $name, ".trace")) as &[u8])),*]
    };
}

impl Workload {
    /// The six recorded traces. They are compiled in, so that a benchmark can be copied to a machine.
    pub fn six() -> Vec<Self> {
        let files = built_in!(
            "gpt2-train",
            "bert-varlen-train",
            "resnet-progressive",
            "llama-chat",
            "lora-checkpoint",
            "model-swap"
        );
        let read = |(name, text)| Self::of(name, &Trace::read(text).expect("it is well formed"));
        files.into_iter().map(read).collect()
    }

    /// Reads any file that [`Trace::open`] takes.
    ///
    /// # Errors
    /// The reader's.
    pub fn read(path: &Path) -> Result<Self, ReadError> {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        Ok(Self::of(&name, &Trace::open(path)?))
    }

    /// Leaves out allocations of no bytes, which most allocators refuse, and nested bindings.
    fn of(name: &str, trace: &Trace) -> Self {
        // The slot of each live allocation, and how many bindings it has.
        let mut live = HashMap::new();
        let mut slots = Slab::new();
        let ops = trace.events().filter_map(|event| match event {
            Event::Allocate(allocation) if allocation.size > 0 => {
                let slot = slots.insert(()) as u32;
                live.insert(allocation.index, (slot, 0u64));
                Some(Op::Allocate { slot, size: allocation.size })
            }
            Event::Free(allocation) => {
                let (slot, _) = live.remove(&allocation.index)?;
                slots.remove(slot as usize);
                Some(Op::Free(slot))
            }
            Event::Bind(allocation) => {
                let (slot, bindings) = live.get_mut(&allocation.index)?;
                *bindings += 1;
                (*bindings == 1).then_some(Op::Bind(*slot))
            }
            Event::Unbind(allocation) => {
                let (slot, bindings) = live.get_mut(&allocation.index)?;
                *bindings -= 1;
                (*bindings == 0).then_some(Op::Unbind(*slot))
            }
            Event::Step => Some(Op::Step),
            Event::Cleanup => Some(Op::Cleanup),
            _ => None,
        });
        Self::new(name, ops.collect())
    }

    /// A workload of these operations, which name only live slots.
    pub fn new(name: &str, ops: Vec<Op>) -> Self {
        let mut sizes = HashMap::new();
        let (mut slots, mut live, mut peak_live, mut allocated) = (0, 0, 0, 0);
        for &op in &ops {
            match op {
                Op::Allocate { slot, size } => {
                    sizes.insert(slot, size);
                    slots = slots.max(slot as usize + 1);
                    live += size;
                    peak_live = peak_live.max(live);
                    allocated += size;
                }
                Op::Free(slot) => live -= sizes[&slot],
                _ => {}
            }
        }
        Self { name: name.to_owned(), ops, slots, peak_live, allocated }
    }

    /// The smallest budget that `passes`, in steps of a hundredth of the peak of live bytes.
    pub fn smallest_budget(&self, passes: impl Fn(u64) -> bool) -> u64 {
        let mut budget = self.peak_live;
        while !passes(budget) {
            budget += self.peak_live.div_ceil(100);
        }
        budget
    }

    /// The same with each size divided by `divisor`, which is not 0, rounding up.
    pub fn scaled(&self, divisor: u64) -> Self {
        let scale = |&op| match op {
            Op::Allocate { slot, size } => Op::Allocate { slot, size: size.div_ceil(divisor) },
            other => other,
        };
        Self::new(&self.name, self.ops.iter().map(scale).collect())
    }

    /// The same with a random `share` of the allocations bound from birth until they are freed.
    pub fn bound_for_life(&self, share: f64, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut bound = vec![false; self.slots];
        let vary = |&op| match op {
            Op::Allocate { slot, .. } => {
                bound[slot as usize] = rng.f64() < share;
                [Some(op), bound[slot as usize].then_some(Op::Bind(slot))]
            }
            Op::Free(slot) => [bound[slot as usize].then_some(Op::Unbind(slot)), Some(op)],
            Op::Bind(slot) | Op::Unbind(slot) if bound[slot as usize] => [None, None],
            _ => [Some(op), None],
        };
        Self::new(&self.name, self.ops.iter().flat_map(vary).flatten().collect())
    }

    /// The same with a cleanup after every step.
    pub fn cleaned_at_every_step(&self) -> Self {
        let vary = |&op| [Some(op), (op == Op::Step).then_some(Op::Cleanup)];
        Self::new(&self.name, self.ops.iter().flat_map(vary).flatten().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::Op::{Allocate, Bind, Cleanup, Free, Step, Unbind};
    use super::*;

    fn workload(text: &str) -> Workload {
        Workload::of("test", &Trace::read(text.as_bytes()).unwrap())
    }

    #[test]
    fn slots_are_reused_and_nested_bindings_and_empty_allocations_are_left_out() {
        let workload = workload("a 7 10\na 8 0\np 7\np 7\nu 7\nu 7\nf 7\nf 8\na 9 4\na 3 5\n");
        let a = |slot, size| Allocate { slot, size };
        assert_eq!(workload.ops, [a(0, 10), Bind(0), Unbind(0), Free(0), a(0, 4), a(1, 5)]);
        assert_eq!((workload.slots, workload.peak_live, workload.allocated), (2, 10, 19));
    }

    #[test]
    fn a_binding_for_life_replaces_the_traces_own_and_a_cleanup_follows_each_step() {
        let workload = workload("a 1 10\ns\np 1\nu 1\nf 1\n");
        let varied = workload.bound_for_life(1.0, 1).cleaned_at_every_step().scaled(4);
        let first = Allocate { slot: 0, size: 3 };
        assert_eq!(varied.ops, [first, Bind(0), Step, Cleanup, Unbind(0), Free(0)]);
        assert_eq!(workload.bound_for_life(0.0, 1).ops, workload.ops);
    }

    #[test]
    fn the_six_traces_have_the_peaks_that_were_recorded() {
        let peaks: Vec<_> = Workload::six().iter().map(|trace| trace.peak_live).collect();
        assert_eq!(
            peaks,
            [7701353160, 10258446212, 3946047448, 4009507413, 6902681864, 2200259072]
        );
    }
}
