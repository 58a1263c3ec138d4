//! The adaptive layout: large pages of one size, and the emptying of those of another.
//!
//! A page of another size is *outdated*. It is closed, and never opens again.

use alloc::vec::Vec;
use core::cmp::Reverse;

use restow_relocation::TargetRoom;
use restow_storage::{Limits, StorageError};

use super::expiry::release_expired_pages;
use crate::fit::{Fit, Reach};
use crate::host::Moves;
use crate::job::{Job, Ran};
use crate::pass::{Allowance, Progress};
use crate::space::{BlockRow, Class, Draft, PageRow, Space};

/// A cleanup lowers the page size once it is this many times what is needed.
const OVERSIZE: u64 = 4;
/// Before the page size rises again, outdated pages are emptied if their free bytes pass the peak of
/// live bytes by this many of the smallest pages. Each could otherwise be held by one small block.
const TOLERATED_PAGES: u64 = 32;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Adaptive {
    pub(crate) page_size: u64,
    /// What the present cleanup plans with, if there is one.
    cleanup: Option<TargetRoom>,
}

/// The outdated pages that can be emptied, those with the fewest live bytes first.
pub(crate) fn outdated_pages(space: &Space) -> Vec<PageRow> {
    let mut pages = space
        .pages_where(|_, page| page.class == Class::Closed && page.is_loose() && page.used() > 0);
    pages.sort_by_key(|&page| space.page(page).used());
    pages
}

fn page_size_needed(limits: &Limits, size: u64) -> u64 {
    size.max(1).next_multiple_of(limits.min_page_size).min(limits.max_page_size)
}

impl Adaptive {
    pub(crate) fn new(limits: &Limits) -> Self {
        Self { page_size: limits.min_page_size, cleanup: None }
    }

    /// A large block may take room in a small page, but a small one could strand a large page.
    #[inline]
    pub(crate) fn take(space: &mut Space, fit: Fit) -> Option<BlockRow> {
        match space.class_of(fit.size) {
            Class::Small => space.take_in(Class::Small, fit),
            _ => space.take_anywhere(fit),
        }
    }

    pub(crate) fn reserve(
        &mut self,
        job: &mut Job<'_>,
        fit: Fit,
        reach: Reach,
    ) -> Result<Option<BlockRow>, StorageError> {
        if reach != Reach::Slack && fit.size > self.page_size {
            self.limit_outdated_pages(job, fit)?;
        }
        let block = self.take_new_page(job, fit)?.or_else(|| job.space.take_anywhere(fit));
        if block.is_some() || reach == Reach::Slack {
            return Ok(block);
        }
        self.give_back(job)?;
        self.take_new_page(job, fit)
    }

    /// Under memory pressure: empties outdated pages into held room, and releases all that is empty.
    pub(crate) fn give_back(&mut self, job: &mut Job<'_>) -> Result<(), StorageError> {
        self.consolidate(job)?;
        job.trim().map(drop)
    }

    pub(crate) fn consolidate(&mut self, job: &mut Job<'_>) -> Result<(), StorageError> {
        self.empty_outdated(job, TargetRoom::Held, &mut Allowance::unlimited()).map(drop)
    }

    /// Returns the count of allocations at which it next has work.
    pub(crate) fn maintain(job: &mut Job<'_>) -> u64 {
        release_expired_pages(job)
    }

    pub(crate) fn cleanup(
        &mut self,
        job: &mut Job<'_>,
        allowance: &mut Allowance,
    ) -> Result<Progress, StorageError> {
        let room = match self.cleanup {
            Some(room) => room,
            None => self.lower_page_size(job),
        };
        self.cleanup = Some(room);
        // These are no use as targets, and their bytes may be wanted for new pages.
        job.release_closed_pages();
        let progress = self.empty_outdated(job, room, allowance)?;
        if progress == Progress::Finished {
            self.cleanup = None;
            job.trim()?;
        }
        Ok(progress)
    }

    /// Lowers a page size that is far more than any block needs, after which targets need new pages.
    fn lower_page_size(&mut self, job: &mut Job<'_>) -> TargetRoom {
        let (index, limits) = (&job.space.index, &job.backing.limits);
        let blocks = index.all_pages().flat_map(|(page, _)| index.blocks_of(page));
        let sizes = blocks.filter(|(_, block)| block.is_owned()).map(|(_, block)| block.size);
        let needed = core::iter::once(0).chain(sizes).try_fold(0, |most, size| {
            let needed = page_size_needed(limits, size).max(most);
            (self.page_size > OVERSIZE * needed).then_some(needed)
        });
        let Some(needed) = needed else { return TargetRoom::Held };
        self.set_page_size(job.space, needed);
        TargetRoom::MayAllocate
    }

    fn set_page_size(&mut self, space: &mut Space, size: u64) {
        self.page_size = size;
        for page in space.pages_where(|_, page| page.class == Class::Large && page.size != size) {
            space.set_class(page, Class::Closed);
        }
    }

    fn limit_outdated_pages(&mut self, job: &mut Job<'_>, fit: Fit) -> Result<(), StorageError> {
        let free: u64 =
            outdated_pages(job.space).iter().map(|&page| job.space.page(page).free).sum();
        if free > job.space.peak + TOLERATED_PAGES * job.backing.limits.min_page_size {
            let mut allowance = Allowance::for_request(fit);
            self.empty_outdated(job, TargetRoom::MayAllocate, &mut allowance)?;
        }
        Ok(())
    }

    /// Adds a page for `fit`. The page size rises only if the page is granted, so that a refusal
    /// outdates nothing.
    fn take_new_page(
        &mut self,
        job: &mut Job<'_>,
        fit: Fit,
    ) -> Result<Option<BlockRow>, StorageError> {
        let (class, needed) =
            (job.space.class_of(fit.size), page_size_needed(&job.backing.limits, fit.size));
        let size = if class == Class::Small { needed } else { needed.max(self.page_size) };
        let rises = size > self.page_size;
        if rises {
            let mut empty = job.space.empty_pages();
            empty.retain(|&page| job.space.page(page).class != Class::Small);
            empty.into_iter().for_each(|page| job.release_page(page));
        }
        let block = job.take_new_page(size, class, fit)?;
        if rises && block.is_some() {
            self.set_page_size(job.space, size);
        }
        Ok(block)
    }

    /// Empties and releases outdated pages, each wholly or not at all.
    fn empty_outdated(
        &mut self,
        job: &mut Job<'_>,
        room: TargetRoom,
        allowance: &mut Allowance,
    ) -> Result<Progress, StorageError> {
        let (mut draft, mut progress) = (Draft::new(), Progress::Finished);
        let pages =
            if job.host.moves() == Moves::Never { Vec::new() } else { outdated_pages(job.space) };
        for page in pages {
            let live = job.space.page(page).used();
            if !allowance.ever_covers(live, 1) {
                break;
            }
            let blocks = job.space.index.blocks_of(page).filter(|(_, block)| !block.is_hole());
            let mut blocks: Vec<_> = blocks.map(|(id, _)| id).collect();
            let count = blocks.len() as u64;
            if !allowance.ever_covers(live, count) {
                continue;
            } else if !allowance.covers(live, count) {
                progress = Progress::Unfinished;
                break;
            }
            // The largest go first, which packs best.
            blocks.sort_by_key(|&block| (Reverse(job.space.block(block).size), block.rank()));
            let mark = draft.len();
            match self.draft_blocks(job, &mut draft, &blocks, room) {
                Ok(drafted) if drafted == blocks.len() => allowance.spend(live, count),
                Ok(_) => job.space.retract(&mut draft, mark),
                Err(error) => {
                    job.space.retract(&mut draft, 0);
                    return Err(error);
                }
            }
        }
        let ran = job.run_draft(draft)?;
        job.release_closed_pages();
        Ok(if ran == Ran::Deferred { Progress::Unfinished } else { progress })
    }

    /// Plans moves until a block finds no room, and returns how many did.
    fn draft_blocks(
        &mut self,
        job: &mut Job<'_>,
        draft: &mut Draft,
        blocks: &[BlockRow],
        room: TargetRoom,
    ) -> Result<usize, StorageError> {
        for (drafted, &block) in blocks.iter().enumerate() {
            let fit = job.space.fit_of(block);
            let mut target = job.space.take_anywhere(fit);
            if target.is_none() && room == TargetRoom::MayAllocate {
                target = self.take_new_page(job, fit)?;
            }
            let Some(target) = target else { return Ok(drafted) };
            job.space.draft_move(draft, block, target);
        }
        Ok(blocks.len())
    }
}
