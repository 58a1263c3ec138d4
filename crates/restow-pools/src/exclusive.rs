//! The exclusive layout, and dedicated pools: one page for each block.

use alloc::vec::Vec;

use restow_storage::{Limits, StorageError};

use crate::index::Class;
use crate::pool::Policy;
use crate::{Host, Pool};

const BUCKETS: u32 = 24;
const SMALLEST_BUCKET: u64 = 32 << 10;

/// The page sizes of the exclusive layout, rising.
#[derive(Debug)]
pub(crate) struct Buckets(pub(crate) Vec<u64>);

impl Buckets {
    pub(crate) fn new(limits: &Limits) -> Self {
        let (largest, steps) = (limits.max_page_size, BUCKETS - 1);
        let smallest = SMALLEST_BUCKET.min(largest) as f64;
        let ratio = root(largest as f64 / smallest, steps);
        let mut sizes: Vec<u64> = core::iter::successors(Some(smallest), |size| Some(size * ratio))
            .take(steps as usize)
            .map(|size| (size as u64).next_multiple_of(limits.alignment).min(largest))
            .chain([largest])
            .collect();
        sizes.dedup();
        Self(sizes)
    }

    /// The tightest bucket for a size that is at most the largest.
    fn for_size(&self, size: u64) -> u64 {
        self.0[self.0.partition_point(|&bucket| bucket < size)]
    }
}

/// The `n`th root of a value of at least 1, by bisection, as `core` has no `powf`.
fn root(value: f64, n: u32) -> f64 {
    let (mut low, mut high) = (1.0, value);
    for _ in 0..128 {
        let middle = (low + high) / 2.0;
        let power: f64 = (0..n).map(|_| middle).product();
        *if power <= value { &mut low } else { &mut high } = middle;
    }
    low
}

impl Pool {
    fn page_size_for(&self, size: u64) -> u64 {
        match &self.policy {
            Policy::Exclusive(buckets) => buckets.for_size(size),
            _ => size,
        }
    }

    /// Reuses only a page of the request's own bucket. Whether a workload fits a budget then depends
    /// on nothing but its live allocations.
    pub(crate) fn take_unused_page(&mut self, size: u64) -> Option<u32> {
        let size = self.page_size_for(size);
        let hole = self.ranges.holes_near(Class::Large, size).find(|&hole| {
            let hole = self.ranges.block(hole);
            hole.size == size && self.ranges.page(hole.page).size == size
        })?;
        Some(self.ranges.take_front(hole, size))
    }

    pub(crate) fn reserve_page(
        &mut self,
        size: u64,
        host: &mut dyn Host,
    ) -> Result<Option<u32>, StorageError> {
        let size = self.page_size_for(size);
        let mut page = self.add_page(size, Class::Large, host)?;
        if page.is_none() {
            let before = self.reserved;
            self.release_empty_pages(host);
            if self.reserved < before {
                page = self.add_page(size, Class::Large, host)?;
            }
        }
        Ok(page.map(|page| self.ranges.take_front(self.ranges.page(page).first, size)))
    }
}
