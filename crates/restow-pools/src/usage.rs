//! What a pool holds, for reports.

use alloc::vec::Vec;
use core::fmt;

use restow_storage::Bytes;

use crate::Pool;
use crate::index::Page;
use crate::pool::Policy;

/// A pool's figures at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolUsage {
    /// How many pages hold blocks or holes.
    pub pages: u64,
    /// The sizes of the allocated blocks, padding included.
    pub used_bytes: u64,
    /// The sizes of the pages, and the scratch page.
    pub reserved_bytes: u64,
    /// The size of the scratch page.
    pub scratch_bytes: u64,
    /// The size of new large pages, in the adaptive layout.
    pub page_size: Option<u64>,
    /// How many pages are of an older size, in the adaptive layout.
    pub outdated_pages: u64,
    /// Every bucket, rising, in the exclusive layout.
    pub buckets: Vec<BucketUsage>,
}

/// The pages of one size in the exclusive layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BucketUsage {
    /// The size of each page.
    pub page_size: u64,
    /// How many are held.
    pub pages: u64,
    /// How many of those are in use.
    pub used_pages: u64,
}

impl Pool {
    /// The sizes of all pages, scratch included.
    pub fn reserved_bytes(&self) -> u64 {
        self.reserved
    }

    /// The pool's figures. Takes time in proportion to its pages.
    pub fn usage(&self) -> PoolUsage {
        let count = |chosen: &dyn Fn(&Page) -> bool| {
            self.ranges.all_pages().filter(|(_, page)| chosen(page)).count() as u64
        };
        let mut usage = PoolUsage {
            pages: self.ranges.page_count() as u64,
            used_bytes: self.live,
            reserved_bytes: self.reserved,
            scratch_bytes: self.scratch_size(),
            ..PoolUsage::default()
        };
        match &self.policy {
            Policy::Adaptive(adaptive) => {
                usage.page_size = Some(adaptive.page_size);
                usage.outdated_pages = count(&|page| page.draining);
            }
            Policy::Exclusive(buckets) => {
                usage.buckets.extend(buckets.0.iter().map(|&page_size| BucketUsage {
                    page_size,
                    pages: count(&|page| page.size == page_size),
                    used_pages: count(&|page| page.size == page_size && page.used() > 0),
                }));
            }
            Policy::Compact | Policy::Dedicated => {}
        }
        usage
    }
}

impl fmt::Display for PoolUsage {
    /// One line, and one more for each bucket that has pages.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (used, reserved) = (Bytes(self.used_bytes), Bytes(self.reserved_bytes));
        write!(f, "{used} used of {reserved} in {} pages", self.pages)?;
        if let Some(size) = self.page_size {
            write!(f, "; page size {}, {} outdated", Bytes(size), self.outdated_pages)?;
        }
        let mut held = self.buckets.iter().filter(|bucket| bucket.pages > 0);
        held.try_for_each(|bucket| write!(f, "\n  {bucket}"))
    }
}

impl fmt::Display for BucketUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { page_size, pages, used_pages } = *self;
        write!(f, "{:>11}: {used_pages} of {pages} pages in use", Bytes(page_size))
    }
}
