//! The books of a driver that only counts, which is all that the peers' footprints are read from.

use std::collections::HashMap;
use std::hash::Hash;

use restow_bench::Usage;

/// The memory that one allocator holds from a driver.
pub(crate) struct Ledger<Name> {
    pub(crate) capacity: u64,
    pub(crate) usage: Usage,
    sizes: HashMap<Name, u64>,
}

impl<Name: Eq + Hash> Ledger<Name> {
    pub(crate) fn new(capacity: u64) -> Self {
        Self { capacity, usage: Usage::default(), sizes: HashMap::new() }
    }

    pub(crate) fn has_room(&self, size: u64) -> bool {
        size <= self.capacity - self.usage.reserved
    }

    pub(crate) fn add(&mut self, name: Name, size: u64) {
        self.sizes.insert(name, size);
        self.usage.reserved += size;
        self.usage.from_driver += size;
        self.usage.driver_calls += 1;
        self.usage.peak_reserved = self.usage.peak_reserved.max(self.usage.reserved);
    }

    pub(crate) fn remove(&mut self, name: Name) {
        self.usage.reserved -= self.sizes.remove(&name).expect("only what was allocated is freed");
    }

    pub(crate) fn restart_peak(&mut self) {
        self.usage.peak_reserved = self.usage.reserved;
    }
}
