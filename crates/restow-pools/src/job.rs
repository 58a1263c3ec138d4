//! One call's access to a pool's space, its backing and its host, and the running of moves on them.

use alloc::vec::Vec;

use restow_relocation::{Move, Relocation};
use restow_storage::{PageId, StorageError};

use crate::backing::{Backing, Grant, Shrunk};
use crate::fit::Fit;
use crate::host::{Host, Moves};
use crate::space::{BlockRow, Class, Draft, PageRow, Scratch, Space};

/// A driver resets the device if one submission runs for about two seconds. One submission has at
/// most this many bytes, moves and waves, or else a single block. Each of the three takes about a
/// tenth of a second on a slow integrated GPU.
const SUBMISSION_BYTES: u64 = 1 << 30;
const SUBMISSION_MOVES: usize = 1 << 14;
const SUBMISSION_WAVES: u64 = 1 << 14;

/// How an attempt to run moves ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ran {
    /// They have taken effect.
    Landed,
    /// The host has them, and will commit them later.
    Deferred,
    /// Some have not happened, for want of scratch or because they would pass the job's limit.
    Stopped,
}

/// What a job has done, or may do.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Work {
    pub(crate) moved_bytes: u64,
    /// Blocks that planners looked at: a measure of the host's time.
    pub(crate) visits: u64,
}

impl Work {
    pub(crate) const UNLIMITED: Self = Self { moved_bytes: u64::MAX, visits: u64::MAX };
    /// Planning, describing and committing one move takes about as long as this many visits.
    const VISITS_PER_MOVE: u64 = 16;
}

pub(crate) struct Job<'a> {
    pub(crate) space: &'a mut Space,
    pub(crate) backing: &'a mut Backing,
    pub(crate) host: &'a mut dyn Host,
    pub(crate) done: Work,
    pub(crate) most: Work,
}

impl<'a> Job<'a> {
    pub(crate) fn new(
        space: &'a mut Space,
        backing: &'a mut Backing,
        host: &'a mut dyn Host,
    ) -> Self {
        space.reap();
        backing.allow_new_arenas();
        Self { space, backing, host, done: Work::default(), most: Work::UNLIMITED }
    }

    /// What it may still do.
    pub(crate) fn left(&self) -> Work {
        Work {
            moved_bytes: self.most.moved_bytes.saturating_sub(self.done.moved_bytes),
            visits: self.most.visits.saturating_sub(self.done.visits),
        }
    }

    pub(crate) fn reserved(&self) -> u64 {
        self.backing.reserved
    }

    pub(crate) fn add_page(
        &mut self,
        size: u64,
        class: Class,
    ) -> Result<Grant<PageRow>, StorageError> {
        self.backing.add_page(self.space, self.host, size, class)
    }

    /// Adds a page of `size` bytes, and takes a block for `fit` from its start.
    pub(crate) fn take_new_page(
        &mut self,
        size: u64,
        class: Class,
        fit: Fit,
    ) -> Result<Option<BlockRow>, StorageError> {
        let page = self.add_page(size, class)?.ok();
        Ok(page.map(|page| self.space.take_from(self.space.page(page).first, fit)))
    }

    pub(crate) fn release_page(&mut self, page: PageRow) {
        self.backing.release_page(self.space, self.host, page);
    }

    pub(crate) fn release_closed_pages(&mut self) {
        self.space.empty_closed_pages().into_iter().for_each(|page| self.release_page(page));
    }

    pub(crate) fn release_scratch(&mut self) {
        self.backing.release_scratch(self.space, self.host);
    }

    /// Releases empty whole pages until the pool holds at most `target`, and as few bytes as that takes.
    pub(crate) fn release_pages_towards(&mut self, target: u64) {
        let mut empty = self.space.empty_pages();
        empty.retain(|&page| self.backing.is_whole(page));
        if target == 0 {
            return empty.into_iter().for_each(|page| self.release_page(page));
        }
        empty.sort_by_key(|&page| self.space.page(page).size);
        while self.reserved() > target && !empty.is_empty() {
            let excess = self.reserved() - target;
            let enough = empty.partition_point(|&page| self.space.page(page).size < excess);
            let page = empty.remove(enough.min(empty.len() - 1));
            self.release_page(page);
        }
    }

    /// Releases empty pages and the free ends of arenas, until the pool holds at most `target`.
    pub(crate) fn release_towards(&mut self, target: u64) -> Result<Shrunk, StorageError> {
        self.release_pages_towards(target);
        self.backing.shrink_arenas(self.space, self.host, target)
    }

    /// Releases all that holds no block.
    pub(crate) fn trim(&mut self) -> Result<Shrunk, StorageError> {
        self.release_pages_towards(0);
        self.release_scratch();
        self.release_towards(0)
    }

    /// Hands a draft to the host, in as many submissions as it needs. What does not run is retracted.
    pub(crate) fn run_draft(&mut self, mut draft: Draft) -> Result<Ran, StorageError> {
        while !draft.is_empty() {
            let count = match self.host.moves() {
                Moves::Now => {
                    submission_length(draft.iter().map(|it| (self.size_of(it.source), 0)))
                }
                _ => draft.len(),
            };
            let rest = draft.split_off(count);
            let ran = self.submit_draft(core::mem::replace(&mut draft, rest));
            if ran != Ok(Ran::Landed) {
                self.space.retract(&mut draft, 0);
                return ran;
            }
        }
        Ok(Ran::Landed)
    }

    fn submit_draft(&mut self, mut draft: Draft) -> Result<Ran, StorageError> {
        let moves = self.space.describe_draft(&draft);
        let scratch = match self.prepare(&moves) {
            Ok(Some(Ready { scratch })) => scratch,
            refused => {
                self.space.retract(&mut draft, 0);
                return refused.map(|_| Ran::Stopped);
            }
        };
        let plan = with_scratch(Relocation::new(moves), scratch);
        self.space.track(plan.watch(), draft, scratch);
        match self.host.relocate(plan).inspect_err(|_| self.space.reap())? {
            Some(landed) => self.space.commit(&landed).map(|()| Ran::Landed),
            None => Ok(Ran::Deferred),
        }
    }

    /// Runs a slide, in as many submissions as it needs. Each leaves every block whole.
    pub(crate) fn run_slide(&mut self, mut slide: &[(BlockRow, u64)]) -> Result<Ran, StorageError> {
        // The waves are estimated with the least scratch that is ever borrowed by choice.
        let staged = self.backing.scratch_for(self.reserved()) / 8;
        while !slide.is_empty() {
            let cost = |&(block, offset): &(BlockRow, u64)| {
                let block = self.space.block(block);
                (block.size, block.size / (self.reach(block.offset - offset) + staged).max(1))
            };
            let (first, rest) = slide.split_at(submission_length(slide.iter().map(cost)));
            if self.submit_slide(first)? == Ran::Stopped {
                return Ok(Ran::Stopped);
            }
            slide = rest;
        }
        Ok(Ran::Landed)
    }

    fn submit_slide(&mut self, slide: &[(BlockRow, u64)]) -> Result<Ran, StorageError> {
        let moves = self.space.describe_slide(slide);
        let Some(Ready { scratch }) = self.prepare_slide(&moves)? else { return Ok(Ran::Stopped) };
        let plan = with_scratch(Relocation::slide(moves), scratch);
        let watch = plan.watch();
        let outcome = self.host.relocate(plan);
        let landed = matches!(&outcome, Ok(Some(landed)) if watch.matches(landed));
        // Once its copies have started, the bytes will only ever be at the targets.
        if landed || watch.was_started() {
            self.space.commit_slide(slide);
        }
        if landed {
            self.space.return_scratch(scratch);
            return Ok(Ran::Landed);
        }
        self.space.freeze(watch, slide, scratch);
        self.space.reap();
        Err(outcome.err().unwrap_or(StorageError::Invalid("the host did not land a slide")))
    }

    /// Moves into free ranges need scratch only within one page, on a device that cannot copy so.
    fn prepare(&mut self, moves: &[Move]) -> Result<Option<Ready>, StorageError> {
        let direct = self.backing.limits.copies_within_page;
        let staged = moves.iter().filter(|step| !direct && step.source.page == step.target.page);
        self.prepare_staging(moves, staged.map(|step| (step, 0)).collect())
    }

    /// A slide needs scratch for the blocks that go only a short way.
    fn prepare_slide(&mut self, moves: &[Move]) -> Result<Option<Ready>, StorageError> {
        let reach = |step: &Move| self.reach(step.source.offset - step.target.offset);
        self.prepare_staging(moves, moves.iter().map(|step| (step, reach(step))).collect())
    }

    /// Borrows scratch, and counts `moves` as done. `None` if they may not or cannot run. `in_waves`
    /// are those that take several waves, each with the bytes that one wave can copy directly.
    fn prepare_staging(
        &mut self,
        moves: &[Move],
        in_waves: Vec<(&Move, u64)>,
    ) -> Result<Option<Ready>, StorageError> {
        let bytes: u64 = moves.iter().map(|step| step.source.size).sum();
        if bytes > self.left().moved_bytes {
            return Ok(None);
        }
        let fast = self.backing.scratch_for(self.reserved());
        let slow = in_waves.iter().filter(|&&(_, reach)| reach < fast);
        let scratch = match slow.map(|(step, _)| step.source.size).sum() {
            0 => None,
            staged => {
                let mut pages: Vec<PageId> =
                    in_waves.iter().map(|(it, _)| it.source.page).collect();
                pages.dedup();
                let allowed = |page| !pages.contains(&page);
                self.backing.borrow_scratch(self.space, self.host, staged, allowed)?
            }
        };
        let half = scratch.map_or(0, |scratch| scratch.range.size / 2);
        let waves = in_waves.iter().try_fold(0, |waves, (step, reach)| {
            Some(waves + step.source.size.checked_div(reach + half)?)
        });
        // One block may take longer than others together, since it cannot be split.
        if waves.is_none_or(|waves| waves > 4 * SUBMISSION_WAVES) {
            self.space.return_scratch(scratch);
            return Ok(None);
        }
        self.done.moved_bytes = self.done.moved_bytes.saturating_add(bytes);
        self.done.visits += moves.len() as u64 * Work::VISITS_PER_MOVE;
        Ok(Some(Ready { scratch }))
    }

    /// The bytes that one wave copies directly, of a block that slides by `distance`.
    fn reach(&self, distance: u64) -> u64 {
        if self.backing.limits.copies_within_page { distance } else { 0 }
    }

    fn size_of(&self, block: BlockRow) -> u64 {
        self.space.block(block).size
    }
}

/// Moves that may run, with the scratch that they need.
struct Ready {
    scratch: Option<Scratch>,
}

/// How many moves from the front go into one submission, given the bytes and the waves of each.
fn submission_length(costs: impl Iterator<Item = (u64, u64)>) -> usize {
    let (mut bytes, mut waves) = (0, 0);
    let fitting = costs.take(SUBMISSION_MOVES).take_while(|cost| {
        (bytes, waves) = (bytes + cost.0, waves + cost.1);
        bytes <= SUBMISSION_BYTES && waves <= SUBMISSION_WAVES
    });
    fitting.count().max(1)
}

fn with_scratch(plan: Relocation, scratch: Option<Scratch>) -> Relocation {
    match scratch {
        Some(scratch) => plan.with_scratch(scratch.range),
        None => plan,
    }
}
