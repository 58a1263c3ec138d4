//! offset-allocator: one range and no driver. Its offsets have 32 bits, so they count units of the
//! alignment. What it reserves is taken to be the highest offset that it has used.

use offset_allocator::{Allocation, Allocator};
use restow_bench::{ALIGNMENT, Subject, Usage};

pub(crate) struct OffsetAllocator {
    allocator: Allocator,
    highest: u32,
}

impl OffsetAllocator {
    /// A range of `bytes`, for up to `slots` live allocations.
    pub(crate) fn new(bytes: u64, slots: usize) -> Self {
        // Its nodes are made ahead: one for each allocation, one for each hole around them, and spares
        // that it wants before it splits a hole.
        let nodes = u32::try_from(2 * slots + 4).expect("slots fit 31 bits");
        let units = u32::try_from(bytes / ALIGNMENT).unwrap_or(u32::MAX);
        Self { allocator: Allocator::with_max_allocs(units, nodes), highest: 0 }
    }
}

impl Subject for OffsetAllocator {
    type Allocation = Allocation;
    type Binding = ();

    fn allocate(&mut self, size: u64) -> Option<Allocation> {
        let units = u32::try_from(size.div_ceil(ALIGNMENT)).ok()?;
        let allocation = self.allocator.allocate(units)?;
        self.highest = self.highest.max(allocation.offset + units);
        Some(allocation)
    }

    fn free(&mut self, allocation: Allocation) {
        self.allocator.free(allocation);
    }

    fn bind(&mut self, _: &mut Allocation) {}

    fn usage(&mut self) -> Usage {
        let reserved = u64::from(self.highest) * ALIGNMENT;
        Usage { reserved, peak_reserved: reserved, ..Usage::default() }
    }
}
