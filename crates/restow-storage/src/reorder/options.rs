//! What kind of device to simulate.

use crate::Limits;
use crate::sim::SimStorage;

/// Which submission runs next, of those whose waits have passed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// The one submitted last, which overtakes as many others as it can.
    #[default]
    NewestFirst,
    /// One drawn at random from this seed.
    Seeded(u64),
}

/// The settings of a [`ReorderStorage`](super::ReorderStorage).
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(super) limits: Limits,
    pub(super) order: Order,
    pub(super) steps_per_poll: u32,
    pub(super) non_coherent: bool,
    pub(super) one_heap: bool,
    pub(super) headroom: bool,
    pub(super) spill_queues: bool,
}

impl Options {
    /// The limits of [`sim`](crate::sim) with device memory that maps, in [`Order::NewestFirst`].
    pub fn new() -> Self {
        Self {
            limits: Limits { maps_device_memory: true, ..SimStorage::default_limits() },
            order: Order::default(),
            steps_per_poll: 0,
            non_coherent: false,
            one_heap: false,
            headroom: false,
            spill_queues: false,
        }
    }

    /// Changes the limits, which the device enforces.
    pub fn limits(mut self, change: impl FnOnce(&mut Limits)) -> Self {
        change(&mut self.limits);
        self
    }

    /// Sets the order of work.
    pub fn order(self, order: Order) -> Self {
        Self { order, ..self }
    }

    /// Lets each poll of a timeline run this many submissions. By default it runs none.
    pub fn steps_per_poll(self, steps_per_poll: u32) -> Self {
        Self { steps_per_poll, ..self }
    }

    /// Makes every mapping read, flush and conflict in whole atoms of [`Limits::alignment`] bytes.
    pub fn non_coherent(self) -> Self {
        Self { non_coherent: true, ..self }
    }

    /// Counts every kind of memory against [`Limits::capacity`], as an integrated GPU does.
    pub fn one_heap(self) -> Self {
        Self { one_heap: true, ..self }
    }

    /// Makes [`Storage::headroom`](crate::Storage::headroom) tell what is left of the capacity.
    pub fn headroom(self) -> Self {
        Self { headroom: true, ..self }
    }

    /// Makes [`Storage::spill_queues`](crate::Storage::spill_queues) offer two queues.
    pub fn spill_queues(self) -> Self {
        Self { spill_queues: true, ..self }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}
