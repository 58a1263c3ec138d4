//! What a pool holds, for reports.

use alloc::vec::Vec;
use core::fmt;

use restow_storage::{Bytes, PageId};

use crate::policy::{Policy, outdated_pages};
use crate::pool::Pool;
use crate::space::{Class, Page};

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

/// One page's figures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PageUsage {
    /// The host's name for the page.
    pub id: PageId,
    /// Its size.
    pub size: u64,
    /// The bytes that are not free.
    pub used_bytes: u64,
    /// Whether it takes new blocks.
    pub is_open: bool,
    /// Whether it has no pin and no guard, so that it could be emptied.
    pub is_loose: bool,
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

/// The outdated pages that can be emptied, those with the fewest live bytes first. It leaves out the
/// empty, the guarded, and those with a pinned block.
#[derive(Clone, Debug)]
pub struct OutdatedPages(Vec<(PageId, u64)>);

impl OutdatedPages {
    /// The list for `pool` as it is now. Empty unless its layout is adaptive.
    pub fn of(pool: &Pool) -> Self {
        let Policy::Adaptive(_) = pool.policy else { return Self(Vec::new()) };
        let pages = outdated_pages(&pool.space).into_iter().map(|page| pool.space.page(page));
        Self(pages.map(|page| (page.id, page.used())).collect())
    }

    /// Each page and its live bytes, in the order in which they are emptied.
    pub fn iter(&self) -> impl Iterator<Item = (PageId, u64)> {
        self.0.iter().copied()
    }
}

impl Pool {
    /// The sizes of all pages, scratch included.
    pub fn reserved_bytes(&self) -> u64 {
        self.backing.reserved
    }

    /// The sizes of the allocated blocks, padding included.
    pub fn used_bytes(&self) -> u64 {
        self.space.live
    }

    /// How many arenas it has.
    pub fn arenas(&self) -> u64 {
        self.backing.arena_pages().count() as u64
    }

    /// The figures of each page, in no set order.
    pub fn pages(&self) -> impl Iterator<Item = PageUsage> {
        self.space.index.all_pages().map(|(_, page)| PageUsage {
            id: page.id,
            size: page.size,
            used_bytes: page.used(),
            is_open: page.is_open(),
            is_loose: page.is_loose(),
        })
    }

    /// The pool's figures. Takes time in proportion to its pages.
    pub fn usage(&self) -> PoolUsage {
        let count = |chosen: &dyn Fn(&Page) -> bool| {
            self.space.index.all_pages().filter(|(_, page)| chosen(page)).count() as u64
        };
        let mut usage = PoolUsage {
            pages: self.space.index.page_count() as u64,
            used_bytes: self.space.live,
            reserved_bytes: self.backing.reserved,
            scratch_bytes: self.backing.scratch_size(),
            ..PoolUsage::default()
        };
        match &self.policy {
            Policy::Adaptive(adaptive) => {
                usage.page_size = Some(adaptive.page_size);
                usage.outdated_pages = count(&|page| page.class == Class::Closed);
            }
            Policy::Exclusive(exclusive) => {
                usage.buckets.extend(exclusive.buckets.iter().map(|&page_size| {
                    let is_in = |page: &Page| page.class == Class::Large && page.size == page_size;
                    let used_pages = count(&|page| is_in(page) && page.used() > 0);
                    BucketUsage { page_size, pages: count(&is_in), used_pages }
                }));
            }
            Policy::Compact(_) | Policy::Stable(_) => {}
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
