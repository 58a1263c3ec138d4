//! The sizes of all allocations, and the room that swapping them needs.

use alloc::collections::BTreeMap;

/// How many allocations have each size, and the sum of their sizes.
#[derive(Debug, Default)]
pub(crate) struct Sizes {
    counts: BTreeMap<u64, u64>,
    sum: u64,
}

impl Sizes {
    pub(crate) fn add(&mut self, size: u64) {
        *self.counts.entry(size).or_default() += 1;
        self.sum = self.sum.wrapping_add(size);
    }

    pub(crate) fn remove(&mut self, size: u64) {
        if *self.counts.entry(size).and_modify(|count| *count -= 1).or_default() == 0 {
            self.counts.remove(&size);
        }
        self.sum = self.sum.wrapping_sub(size);
    }

    pub(crate) fn sum(&self) -> u64 {
        self.sum
    }

    /// The sum of the two largest sizes, if an allocation of `size` were added.
    pub(crate) fn two_largest(&self, size: u64) -> u64 {
        let each = |(&size, &count): (&u64, &u64)| (0..count).map(move |_| size);
        let mut largest_first = self.counts.iter().rev().flat_map(each);
        let [first, second] = [(); 2].map(|()| largest_first.next().unwrap_or(0));
        first.saturating_add(second.max(size))
    }

    /// Whether every allocation could still be fetched, if one of `size` were added.
    ///
    /// To fetch an allocation, others leave one at a time until the device has room for it. That never
    /// gets stuck while the free bytes of the device and the host together cover the two largest.
    pub(crate) fn admit(&self, size: u64, device: u64, host: u64) -> bool {
        let live = self.sum.saturating_add(size);
        let needed = live.saturating_add(self.two_largest(size));
        live <= device || needed <= device.saturating_add(host)
    }
}
