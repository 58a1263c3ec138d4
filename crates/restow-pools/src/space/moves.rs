//! Moves as the space sees them, from a planner's choice to their commit.
//!
//! While a move is planned its source is pinned and its target is held. Both end with the commit, or
//! once the plan is known to be abandoned.

use alloc::vec::Vec;

use restow_relocation::{Landed, Move, Watch};
use restow_storage::{StorageError, StorageRange};

use super::planned::{Draft, Outstanding, Pair, Scratch};
use super::{BlockRow, Space};

impl Space {
    /// Plans a move to a block that was just taken.
    pub(crate) fn draft_move(&mut self, draft: &mut Draft, source: BlockRow, target: BlockRow) {
        self.pin(source);
        draft.push(Pair { source, target: self.hold(target) });
    }

    /// Plans a move for each of `blocks` into whatever hole fits it, or plans none.
    pub(crate) fn draft_into_holes(
        &mut self,
        blocks: impl IntoIterator<Item = BlockRow>,
    ) -> Option<Draft> {
        let mut draft = Draft::new();
        for block in blocks {
            let Some(target) = self.take_anywhere(self.fit_of(block)) else {
                self.retract(&mut draft, 0);
                return None;
            };
            self.draft_move(&mut draft, block, target);
        }
        Some(draft)
    }

    /// Gives up all but the first `keep` moves.
    pub(crate) fn retract(&mut self, draft: &mut Draft, keep: usize) {
        for Pair { source, target } in draft.drain(keep..).rev() {
            self.unpin(target);
            self.unpin(source);
        }
    }

    pub(crate) fn describe_draft(&self, draft: &[Pair]) -> Vec<Move> {
        let describe = |pair: &Pair| {
            let (source, target) = (self.block(pair.source), self.block(pair.target));
            Move {
                owner: source.owner(),
                source: self.range_of(source),
                target: self.range_of(target),
            }
        };
        draft.iter().map(describe).collect()
    }

    pub(crate) fn describe_slide(&self, slide: &[(BlockRow, u64)]) -> Vec<Move> {
        let describe = |&(block, offset): &(BlockRow, u64)| {
            let block = self.block(block);
            let source = self.range_of(block);
            Move { owner: block.owner(), source, target: StorageRange { offset, ..source } }
        };
        slide.iter().map(describe).collect()
    }

    /// Keeps a draft and its scratch until the plan that `watch` follows is committed or abandoned.
    pub(crate) fn track(&mut self, watch: Watch, draft: Draft, scratch: Option<Scratch>) {
        self.outstanding.push(Outstanding { watch, draft, scratch, guarded: Vec::new() });
    }

    /// Freezes the pages of a slide that may still be running, until it is known to have stopped.
    pub(crate) fn freeze(
        &mut self,
        watch: Watch,
        slide: &[(BlockRow, u64)],
        scratch: Option<Scratch>,
    ) {
        let mut pages: Vec<_> = slide.iter().map(|&(block, _)| self.block(block).page).collect();
        pages.dedup();
        let guarded = pages.into_iter().map(|page| self.guard(page)).collect();
        self.outstanding.push(Outstanding { watch, draft: Draft::new(), scratch, guarded });
    }

    pub(crate) fn has_outstanding_plans(&self) -> bool {
        !self.outstanding.is_empty()
    }

    /// Whether a plan has scratch that is outside the space.
    pub(crate) fn has_outside_scratch(&self) -> bool {
        self.outstanding.iter().any(|plan| plan.scratch.is_some_and(|it| it.block.is_none()))
    }

    pub(crate) fn commit(&mut self, landed: &Landed) -> Result<(), StorageError> {
        let index = self.outstanding.iter().position(|plan| plan.watch.matches(landed));
        let plan =
            self.outstanding.remove(index.ok_or(StorageError::Invalid("another pool's plan"))?);
        for (&Pair { source, target }, (_, lands)) in plan.draft.iter().zip(landed.outcomes()) {
            let owned = self.block(source).is_owned();
            self.unpin(source);
            let block = self.block(source);
            let is_guarded = |block: BlockRow| self.page(self.block(block).page).guards > 0;
            if lands && owned && !block.is_pinned() && !is_guarded(source) && !is_guarded(target) {
                self.index.swap_places(source, target);
            }
            self.unpin(target);
        }
        self.return_scratch(plan.scratch);
        Ok(())
    }

    pub(crate) fn commit_slide(&mut self, slide: &[(BlockRow, u64)]) {
        slide.iter().for_each(|&(block, offset)| self.index.slide_down(block, offset));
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

    pub(crate) fn return_scratch(&mut self, scratch: Option<Scratch>) {
        if let Some(block) = scratch.and_then(|scratch| scratch.block) {
            self.unpin(block);
        }
    }
}
