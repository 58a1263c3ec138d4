//! The loop that runs operations on an allocator. It is the same for all, and compiled for each.

use std::collections::HashMap;

use crate::Op;

/// What an allocator has cost so far, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Held from the driver now.
    pub reserved: u64,
    /// The most held at once.
    pub peak_reserved: u64,
    /// All that was ever got from the driver.
    pub from_driver: u64,
    /// How often the driver gave memory.
    pub driver_calls: u64,
    /// The sizes of the allocations moved.
    pub moved: u64,
}

/// An allocator under measurement. Running out of memory is a result; any other failure panics.
pub trait Subject {
    /// What its user keeps for each allocation.
    type Allocation;
    /// What its user keeps while an allocation must not move.
    type Binding;

    /// Allocates, after whatever its users do when memory is short. `None` if it still does not fit.
    fn allocate(&mut self, size: u64) -> Option<Self::Allocation>;
    /// Frees an allocation that is not bound.
    fn free(&mut self, allocation: Self::Allocation);
    /// Keeps an allocation where it is.
    fn bind(&mut self, allocation: &mut Self::Allocation) -> Self::Binding;
    /// Lets it move again.
    fn unbind(&mut self, _allocation: &mut Self::Allocation, _binding: Self::Binding) {}
    /// Notes the end of a step.
    fn step(&mut self) {}
    /// Does all that it can to return memory to the driver.
    fn cleanup(&mut self) {}
    /// Finishes the work that it has put off, on the host and on the device.
    fn settle(&mut self) {}
    /// Makes [`Usage::peak_reserved`] start again from what is held now.
    fn restart_peak(&mut self) {}
    /// Its cost so far.
    fn usage(&mut self) -> Usage;
}

/// An allocation did not fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refused;

/// A [`Subject`] with its live allocations, which dropping it frees.
pub trait Player {
    /// Runs the next operations of a workload, and settles.
    ///
    /// # Errors
    /// Stops at the first allocation that does not fit.
    fn play(&mut self, ops: &[Op]) -> Result<(), Refused>;
    /// See [`Subject::restart_peak`].
    fn restart_peak(&mut self);
    /// See [`Subject::usage`].
    fn usage(&mut self) -> Usage;
}

/// Readies `subject` for a workload of `slots` slots.
pub fn player<S: Subject + 'static>(subject: S, slots: usize) -> Box<dyn Player> {
    let slots = (0..slots).map(|_| None).collect();
    Box::new(Playing { subject, slots, bindings: HashMap::new() })
}

struct Playing<S: Subject> {
    subject: S,
    slots: Vec<Option<S::Allocation>>,
    bindings: HashMap<u32, S::Binding>,
}

const LIVE: &str = "a workload names only live slots";

impl<S: Subject> Player for Playing<S> {
    fn play(&mut self, ops: &[Op]) -> Result<(), Refused> {
        let Self { subject, slots, bindings } = self;
        for &op in ops {
            match op {
                Op::Allocate { slot, size } => {
                    slots[slot as usize] = Some(subject.allocate(size).ok_or(Refused)?);
                }
                Op::Free(slot) => subject.free(slots[slot as usize].take().expect(LIVE)),
                Op::Bind(slot) => {
                    bindings.insert(slot, subject.bind(slots[slot as usize].as_mut().expect(LIVE)));
                }
                Op::Unbind(slot) => {
                    let binding = bindings.remove(&slot).expect(LIVE);
                    subject.unbind(slots[slot as usize].as_mut().expect(LIVE), binding);
                }
                Op::Step => subject.step(),
                Op::Cleanup => subject.cleanup(),
            }
        }
        subject.settle();
        Ok(())
    }

    fn restart_peak(&mut self) {
        self.subject.restart_peak();
    }

    fn usage(&mut self) -> Usage {
        self.subject.usage()
    }
}

impl<S: Subject> Drop for Playing<S> {
    fn drop(&mut self) {
        self.bindings.clear();
        for allocation in self.slots.drain(..).flatten() {
            self.subject.free(allocation);
        }
    }
}
