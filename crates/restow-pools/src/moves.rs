//! From a planner's choice of moves to their commit.
//!
//! While a move is planned its source is pinned and its target is held. Both end with the commit, or
//! once the plan is known to be abandoned.

use alloc::vec::Vec;
use core::cmp::Reverse;

use restow_relocation::{Landed, Move, PassLimits, Relocation, Watch};
use restow_storage::{PageId, StorageError, StorageRange};

use crate::index::State;
use crate::scratch::{Scratch, with_scratch};
use crate::{BlockId, Fit, Host, Pool};

/// A slide that needs more waves than this would keep the device busy for a large part of a second.
const MOST_WAVES: u64 = 1 << 16;

/// What one pass of a cleanup did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pass {
    /// The bytes that it moved or planned to move, padding included.
    pub moved_bytes: u64,
    /// How many allocations those are.
    pub moves: u64,
    /// Whether the cleanup is over. If not, a later pass has more to do.
    pub finished: bool,
}

/// What a pass may still move.
#[derive(Debug)]
pub(crate) struct Allowance {
    limits: PassLimits,
    spent: Pass,
}

impl Allowance {
    pub(crate) fn new(limits: PassLimits) -> Self {
        Self { limits, spent: Pass::default() }
    }

    pub(crate) fn is_limited(&self) -> bool {
        self.limits != PassLimits::NONE
    }

    /// Whether this is a limited pass that has moved something.
    pub(crate) fn has_had_its_turn(&self) -> bool {
        self.is_limited() && self.spent.moves > 0
    }

    pub(crate) fn covers(&self, bytes: u64, moves: u64) -> bool {
        self.ever_covers(self.spent.moved_bytes + bytes, self.spent.moves + moves)
    }

    /// Whether a fresh pass could move this much.
    pub(crate) fn ever_covers(&self, bytes: u64, moves: u64) -> bool {
        bytes <= self.limits.bytes && moves <= self.limits.moves
    }

    pub(crate) fn spend(&mut self, bytes: u64, moves: u64) {
        self.spent.moved_bytes += bytes;
        self.spent.moves += moves;
    }

    pub(crate) fn into_pass(self, finished: bool) -> Pass {
        Pass { finished, ..self.spent }
    }
}

/// Moves into free ranges that are being planned: pairs of a source block and its target.
#[derive(Debug, Default)]
pub(crate) struct Draft(Vec<(u32, u32)>);

impl Draft {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }
}

/// A draft that has become a [`Relocation`].
#[derive(Debug)]
pub(crate) struct Outstanding {
    watch: Watch,
    draft: Draft,
    pub(crate) scratch: Option<Scratch>,
    guarded: Vec<PageId>,
}

impl Pool {
    /// Switches the blocks of a plan that the host kept to their targets, and frees their sources.
    /// A block that was freed, pinned or guarded since it was planned stays where it is.
    ///
    /// # Errors
    /// [`StorageError::Invalid`] if this pool did not make the plan. Nothing changes.
    pub fn commit(&mut self, landed: Landed) -> Result<(), StorageError> {
        let index = self.outstanding.iter().position(|plan| plan.watch.matches(&landed));
        let plan =
            self.outstanding.remove(index.ok_or(StorageError::Invalid("another pool's plan"))?);
        for (&(source, target), (_, lands)) in plan.draft.0.iter().zip(landed.outcomes()) {
            let vacated = self.ranges.block(source).page;
            let gone = self.ranges.unpin(source);
            if lands && !gone && self.may_move(source) {
                // The pin that holds the target must go with it to the source's page.
                self.ranges.pages[self.ranges.blocks[target as usize].page as usize].pinned -= 1;
                self.ranges.pages[vacated as usize].pinned += 1;
                self.ranges.swap_places(source, target);
            }
            self.unpin(BlockId(target));
            self.note_vacancy(vacated);
        }
        self.return_scratch(plan.scratch);
        Ok(())
    }

    fn may_move(&self, block: u32) -> bool {
        let block = self.ranges.block(block);
        !block.is_pinned() && self.ranges.page(block.page).guards == 0
    }

    /// Frees the targets of plans that were dropped, once no copy can be writing them.
    pub(crate) fn reap(&mut self) {
        while let Some(index) = self.outstanding.iter().position(|plan| plan.watch.is_abandoned()) {
            let mut plan = self.outstanding.remove(index);
            self.retract(&mut plan.draft, 0);
            self.return_scratch(plan.scratch);
            plan.guarded.into_iter().for_each(|page| self.unguard(page));
        }
    }

    pub(crate) fn fit_of(&self, block: u32) -> Fit {
        let block = self.ranges.block(block);
        Fit::new(block.size).align(block.align())
    }

    /// The unpinned blocks of a page, largest first: the order in which they pack best.
    pub(crate) fn movable_by_size(&self, page: u32) -> Vec<u32> {
        let movable =
            self.ranges.blocks_of(page).filter(|(_, b)| b.state == State::Used && !b.is_pinned());
        let mut blocks: Vec<_> = movable.map(|(at, block)| (Reverse(block.size), at)).collect();
        blocks.sort_unstable();
        blocks.into_iter().map(|(_, block)| block).collect()
    }

    /// Plans a move to a block that was just taken.
    pub(crate) fn draft_move(&mut self, draft: &mut Draft, source: u32, target: u32) {
        self.ranges.pin(source);
        draft.0.push((source, self.ranges.hold(target)));
    }

    /// Plans a move to any hole that fits, and says whether there was one.
    pub(crate) fn draft_anywhere(&mut self, draft: &mut Draft, source: u32) -> bool {
        let target = self.take_anywhere(self.fit_of(source));
        target.map(|target| self.draft_move(draft, source, target)).is_some()
    }

    /// Gives up all but the first `keep` moves.
    pub(crate) fn retract(&mut self, draft: &mut Draft, keep: usize) {
        for (source, target) in draft.0.drain(keep..).rev() {
            self.unpin(BlockId(target));
            self.unpin(BlockId(source));
        }
    }

    /// Hands a draft to the host. Returns whether its moves have happened.
    pub(crate) fn run_draft(
        &mut self,
        mut draft: Draft,
        host: &mut dyn Host,
    ) -> Result<bool, StorageError> {
        if draft.0.is_empty() {
            return Ok(true);
        }
        let moves: Vec<Move> = (draft.0.iter())
            .map(|&(source, target)| {
                self.describe(source, self.range_of(self.ranges.block(target)))
            })
            .collect();
        let within =
            |step: &&Move| !self.limits.copies_within_page && step.source.page == step.target.page;
        let staged: Vec<&Move> = moves.iter().filter(within).collect();
        let mut scratch = None;
        if !staged.is_empty() {
            let bytes = staged.iter().map(|step| step.source.size).sum();
            let found = self.borrow_scratch(
                bytes,
                |page| staged.iter().all(|s| s.source.page != page),
                host,
            );
            scratch = found.clone().ok().flatten();
            if scratch.is_none_or(|scratch| bytes / (scratch.range.size / 2) > MOST_WAVES) {
                self.return_scratch(scratch);
                self.retract(&mut draft, 0);
                return found.map(|_| false);
            }
        }
        self.compact.thrift.moved(&moves);
        let plan = with_scratch(Relocation::new(moves), scratch);
        self.outstanding.push(Outstanding {
            watch: plan.watch(),
            draft,
            scratch,
            guarded: Vec::new(),
        });
        match host.relocate(plan).inspect_err(|_| self.reap())? {
            Some(landed) => self.commit(landed).map(|()| true),
            None => Ok(false),
        }
    }

    /// Moves blocks down their pages, each to its offset, page by page in rising order. Returns false, with nothing
    /// moved, if there is too little scratch to do that in reasonable time.
    pub(crate) fn run_slide(
        &mut self,
        steps: &[(u32, u64)],
        host: &mut dyn Host,
    ) -> Result<bool, StorageError> {
        let moves: Vec<Move> = (steps.iter())
            .map(|&(block, offset)| {
                self.describe(
                    block,
                    StorageRange { offset, ..self.range_of(self.ranges.block(block)) },
                )
            })
            .collect();
        if moves.is_empty() {
            return Ok(true);
        }
        let mut pages: Vec<(PageId, u32)> =
            moves.iter().zip(steps).map(|(m, s)| (m.source.page, s.0)).collect();
        pages.dedup_by_key(|&mut (page, _)| page);
        let direct = |step: &Move| match self.limits.copies_within_page {
            true => step.source.offset - step.target.offset,
            false => 0,
        };
        let slow = moves.iter().filter(|step| direct(step) < self.scratch_wanted());
        let slow_bytes: u64 = slow.map(|step| step.source.size).sum();
        let reaches: Vec<u64> = moves.iter().map(direct).collect();
        let scratch = match slow_bytes {
            0 => None,
            bytes => self.borrow_scratch(
                bytes,
                |other| pages.iter().all(|&(page, _)| page != other),
                host,
            )?,
        };
        let half = scratch.map_or(0, |scratch| scratch.range.size / 2);
        let waves = (moves.iter().zip(reaches)).try_fold(0, |waves, (step, reach)| {
            Some(waves + step.source.size.checked_div(reach + half)?)
        });
        if waves.is_none_or(|waves| waves > MOST_WAVES) {
            self.return_scratch(scratch);
            return Ok(false);
        }
        self.compact.thrift.moved(&moves);
        let plan = with_scratch(Relocation::slide(moves), scratch);
        let watch = plan.watch();
        let outcome = host.relocate(plan);
        let landed = matches!(&outcome, Ok(Some(landed)) if watch.matches(landed));
        // Once its copies have started, the bytes will only ever be at the targets.
        if landed || watch.was_started() {
            steps.iter().for_each(|&(block, offset)| self.ranges.slide_down(block, offset));
        }
        if landed {
            self.return_scratch(scratch);
            return Ok(true);
        }
        // The slide may still be running, so its pages are frozen until it is known to have stopped.
        let guarded = pages.iter().map(|&(_, block)| self.guard(BlockId(block))).collect();
        self.outstanding.push(Outstanding { watch, draft: Draft::default(), scratch, guarded });
        let error = outcome.err().unwrap_or(StorageError::Invalid("the host did not land a slide"));
        self.reap();
        Err(error)
    }

    fn describe(&self, source: u32, target: StorageRange) -> Move {
        let source = self.ranges.block(source);
        Move { owner: source.owner(), source: self.range_of(source), target }
    }
}
