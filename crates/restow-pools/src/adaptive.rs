//! The adaptive layout: large pages of one size, and the planner that empties those of another.
//!
//! An outdated page is one that is `draining`; nothing here ever reopens one.

use alloc::vec::Vec;

use restow_relocation::{PassLimits, TargetRoom};
use restow_storage::{Limits, PageId, StorageError};

use crate::index::{Class, State};
use crate::moves::{Allowance, Draft};
use crate::pool::Policy;
use crate::{Fit, Host, Moves, Pool, Reach};

/// A cleanup lowers the page size once it is this many times what is needed.
const OVERSIZE: u64 = 4;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Adaptive {
    pub(crate) page_size: u64,
    /// What the present cleanup plans with.
    room: TargetRoom,
}

impl Adaptive {
    pub(crate) fn new(limits: &Limits) -> Self {
        Self { page_size: limits.min_page_size, room: TargetRoom::Held }
    }
}

/// The outdated pages that can be emptied, those with the fewest live bytes first. It leaves out the
/// empty, the guarded, and those with a pinned block.
#[derive(Clone, Debug)]
pub struct OutdatedPages(Vec<(u64, u32, PageId)>);

impl OutdatedPages {
    /// The list for `pool` as it is now. Empty unless its layout is adaptive.
    pub fn of(pool: &Pool) -> Self {
        let adaptive = matches!(pool.policy, Policy::Adaptive(_));
        let mut pages: Vec<_> = (pool.ranges.all_pages())
            .filter(|(_, page)| adaptive && page.draining && page.is_loose() && page.used() > 0)
            .map(|(number, page)| (page.used(), number, page.id))
            .collect();
        pages.sort_unstable();
        Self(pages)
    }

    /// Each page and its live bytes, in the order in which they are emptied.
    pub fn iter(&self) -> impl Iterator<Item = (PageId, u64)> {
        self.0.iter().map(|&(live, _, page)| (page, live))
    }
}

impl Pool {
    fn adaptive(&mut self) -> &mut Adaptive {
        match &mut self.policy {
            Policy::Adaptive(adaptive) => adaptive,
            _ => unreachable!("called only for the adaptive layout"),
        }
    }

    fn page_size_needed(&self, size: u64) -> u64 {
        size.max(1).next_multiple_of(self.limits.min_page_size).min(self.limits.max_page_size)
    }

    fn set_page_size(&mut self, size: u64) {
        self.adaptive().page_size = size;
        for page in self.pages_where(|page| page.home == Class::Large && page.size != size) {
            self.ranges.update_page(page, |page| page.draining = true);
        }
    }

    /// Adds a page for `fit`. The page size rises only if the page is granted, so that a refusal
    /// outdates nothing.
    fn add_adaptive_page(
        &mut self,
        fit: Fit,
        host: &mut dyn Host,
    ) -> Result<Option<u32>, StorageError> {
        let (class, current) = (self.class_of(fit.size), self.adaptive().page_size);
        let needed = self.page_size_needed(fit.size);
        let size = if class == Class::Small { needed } else { needed.max(current) };
        if size > current {
            self.release_pages(host, |page| page.home == Class::Large);
        }
        let Some(page) = self.add_page(size, class, host)? else { return Ok(None) };
        if size > current {
            self.set_page_size(size);
        }
        Ok(Some(self.ranges.take_aligned(self.ranges.page(page).first, fit.size, fit.align)))
    }

    pub(crate) fn reserve_adaptive(
        &mut self,
        fit: Fit,
        reach: Reach,
        host: &mut dyn Host,
    ) -> Result<Option<u32>, StorageError> {
        let block = self.add_adaptive_page(fit, host)?.or_else(|| self.take_anywhere(fit));
        if block.is_some() || reach == Reach::Slack {
            return Ok(block);
        }
        self.relieve_adaptive(host)?;
        self.add_adaptive_page(fit, host)
    }

    /// Under memory pressure: empties outdated pages into held room, and releases all that is empty.
    pub(crate) fn relieve_adaptive(&mut self, host: &mut dyn Host) -> Result<(), StorageError> {
        self.drop_outdated(host)?;
        self.trim(host)
    }

    pub(crate) fn drop_outdated(&mut self, host: &mut dyn Host) -> Result<(), StorageError> {
        self.empty_outdated(TargetRoom::Held, &mut Allowance::new(PassLimits::NONE), host)?;
        self.release_pages(host, |page| page.draining);
        Ok(())
    }

    pub(crate) fn age_adaptive(&mut self, host: &mut dyn Host) {
        self.release_pages(host, |page| page.draining);
        self.release_expired_pages(host);
    }

    pub(crate) fn cleanup_adaptive(
        &mut self,
        allowance: &mut Allowance,
        host: &mut dyn Host,
    ) -> Result<bool, StorageError> {
        let used = self.ranges.blocks.iter().filter(|block| block.state == State::Used);
        let needed = self.page_size_needed(used.map(|block| block.size).max().unwrap_or(0));
        if self.adaptive().page_size > OVERSIZE * needed {
            self.set_page_size(needed);
            self.adaptive().room = TargetRoom::MayAllocate;
        }
        // These are no use as targets, and their bytes may be wanted for new pages.
        self.release_pages(host, |page| page.draining);
        let room = self.adaptive().room;
        let finished = self.empty_outdated(room, allowance, host)?;
        if finished {
            self.adaptive().room = TargetRoom::Held;
            self.trim(host)?;
        } else {
            self.release_pages(host, |page| page.draining);
        }
        Ok(finished)
    }

    /// Returns false if a later pass has more to do.
    fn empty_outdated(
        &mut self,
        room: TargetRoom,
        allowance: &mut Allowance,
        host: &mut dyn Host,
    ) -> Result<bool, StorageError> {
        if host.moves() == Moves::Never {
            return Ok(true);
        }
        let mut draft = Draft::default();
        let mut finished = true;
        for (live, page, _) in OutdatedPages::of(self).0 {
            let blocks = self.movable_by_size(page);
            let count = blocks.len() as u64;
            if !allowance.covers(live, count) {
                finished &= !allowance.ever_covers(live, count);
                continue;
            }
            let mark = draft.len();
            match self.draft_page(&mut draft, &blocks, room, host) {
                Ok(true) => allowance.spend(live, count),
                Ok(false) => self.retract(&mut draft, mark),
                Err(error) => {
                    self.retract(&mut draft, 0);
                    return Err(error);
                }
            }
        }
        Ok(self.run_draft(draft, host)? && finished)
    }

    fn draft_page(
        &mut self,
        draft: &mut Draft,
        blocks: &[u32],
        room: TargetRoom,
        host: &mut dyn Host,
    ) -> Result<bool, StorageError> {
        for &block in blocks {
            let fit = self.fit_of(block);
            let mut target = self.take_anywhere(fit);
            if target.is_none() && room == TargetRoom::MayAllocate {
                target = self.add_adaptive_page(fit, host)?;
            }
            let Some(target) = target else { return Ok(false) };
            self.draft_move(draft, block, target);
        }
        Ok(true)
    }
}
