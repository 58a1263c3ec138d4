//! The layouts that give a block a page to itself, and never move: exclusive, dedicated, and that of
//! mapped memory, where small blocks share.

use alloc::vec::Vec;

use restow_storage::{Limits, StorageError};

use super::expiry::release_expired_pages;
use crate::fit::Fit;
use crate::job::Job;
use crate::space::{BlockRow, Class, Space};

const BUCKETS: u32 = 24;
const SMALLEST_BUCKET: u64 = 32 << 10;
/// The first page that small blocks share. Each later one is half of what the pool holds, up to the
/// device's smallest page.
const FIRST_SHARED_PAGE: u64 = 4 << 10;

#[derive(Debug)]
pub(crate) struct Exclusive {
    /// The sizes of pages, rising. With none, a page has just its block's size, and is not reused.
    pub(crate) buckets: Vec<u64>,
}

impl Exclusive {
    /// The largest block that shares a page, where any do: one that would fill half a bucket at best.
    pub(crate) const SHARED_SIZE: u64 = SMALLEST_BUCKET / 2;

    pub(crate) fn dedicated() -> Self {
        Self { buckets: Vec::new() }
    }

    pub(crate) fn with_buckets(limits: &Limits) -> Self {
        let (largest, steps) = (limits.max_page_size, BUCKETS - 1);
        let smallest = SMALLEST_BUCKET.min(largest) as f64;
        let ratio = root(largest as f64 / smallest, steps);
        let mut buckets: Vec<u64> =
            core::iter::successors(Some(smallest), |size| Some(size * ratio))
                .take(steps as usize)
                .map(|size| (size as u64).next_multiple_of(limits.alignment))
                // Smaller pages share driver allocations, so the driver does not round them.
                .map(
                    |size| {
                        if size > limits.min_page_size { limits.driver_size(size) } else { size }
                    },
                )
                .map(|size| size.min(largest))
                .chain([largest])
                .collect();
        buckets.dedup();
        Self { buckets }
    }

    /// The tightest bucket for a size.
    fn bucket_for(&self, size: u64) -> Option<u64> {
        self.buckets.get(self.buckets.partition_point(|&bucket| bucket < size)).copied()
    }

    /// Reuses only a page of the request's own bucket. Whether a workload fits a budget then depends
    /// on nothing but its live allocations.
    pub(crate) fn take(&self, space: &mut Space, fit: Fit) -> Option<BlockRow> {
        if space.class_of(fit.stride()) == Class::Small {
            return space.take_in(Class::Small, fit);
        }
        let size = self.bucket_for(fit.size)?;
        let mut holes = space.index.holes_near(Class::Large, size);
        let hole = holes.find(|&hole| space.block(hole).size == size)?;
        drop(holes);
        Some(space.take_from(hole, Fit::new(size)))
    }

    pub(crate) fn reserve(
        &self,
        job: &mut Job<'_>,
        fit: Fit,
    ) -> Result<Option<BlockRow>, StorageError> {
        if let Some(block) = self.take_new_page(job, fit)? {
            return Ok(Some(block));
        }
        let before = job.reserved();
        job.release_pages_towards(0);
        if job.reserved() < before { self.take_new_page(job, fit) } else { Ok(None) }
    }

    fn take_new_page(&self, job: &mut Job<'_>, fit: Fit) -> Result<Option<BlockRow>, StorageError> {
        if job.space.class_of(fit.stride()) == Class::Small {
            let limits = &job.backing.limits;
            let wanted = (job.reserved() / 2).max(FIRST_SHARED_PAGE).min(limits.min_page_size);
            let size = (wanted & !(limits.alignment - 1)).max(fit.size);
            return match job.take_new_page(size, Class::Small, fit)? {
                None if size > fit.size => job.take_new_page(fit.size, Class::Small, fit),
                block => Ok(block),
            };
        }
        match self.bucket_for(fit.size) {
            Some(size) => job.take_new_page(size, Class::Large, Fit::new(size)),
            None => job.take_new_page(fit.size, Class::Closed, fit),
        }
    }

    /// Returns the count of allocations at which it next has work.
    pub(crate) fn maintain(job: &mut Job<'_>) -> u64 {
        release_expired_pages(job)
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
