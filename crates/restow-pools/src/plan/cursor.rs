//! The cursor of a [sweep](super::sweep), which packs one page from its start.

use restow_storage::StorageError;

use super::slide::pack;
use super::supply::{CHOICE, Supply, can_move};
use crate::host::Moves;
use crate::job::{Job, Ran};
use crate::pass::Allowance;
use crate::space::{Block, BlockRow, Draft, Page, PageRow, Space};

/// Free bytes under this fraction of a page's used bytes are not worth a move.
pub(crate) const NEGLIGIBLE: u64 = 1024;

#[derive(Clone, Copy, Debug)]
pub(super) struct Cursor {
    pub(super) page: PageRow,
    offset: u64,
    /// The page's size when the cursor came to it, which an arena may since have passed.
    end: u64,
    /// A block that was at the cursor, to find the place again without a walk.
    hint: BlockRow,
    /// The free bytes that it has left behind.
    skipped: u64,
    /// False once a slide has failed for want of scratch.
    slides: bool,
}

/// How one step of a pass ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stepped {
    Submitted,
    /// It got on with no submission.
    Advanced,
    /// The pass can do no more.
    Paused,
    Finished,
}

impl Cursor {
    pub(super) fn is_at_end(&self) -> bool {
        self.offset >= self.end
    }

    pub(super) fn at_start_of(page: PageRow, space: &Space) -> Self {
        let Page { size: end, first: hint, .. } = *space.page(page);
        Self { page, offset: 0, end, hint, skipped: 0, slides: true }
    }

    /// Fills gaps until one needs a slide, the page ends or the pass does. Makes one submission at most.
    pub(super) fn advance(
        &mut self,
        job: &mut Job<'_>,
        donors: &[PageRow],
        allowance: &mut Allowance,
        visits_left: &mut u64,
    ) -> Result<Stepped, StorageError> {
        let arena = Some(self.page).filter(|&page| !job.backing.is_whole(page));
        let (mut supply, mut draft) = (Supply::new(donors, arena), Draft::new());
        // If the draft is refused, the next try starts from here again.
        let mut next = *self;
        let stepped = loop {
            let Some(hole) = next.seek_gap(job.space, visits_left) else {
                break if *visits_left == 0 { Stepped::Paused } else { Stepped::Advanced };
            };
            let gap = *job.space.block(hole);
            // A recorded move into it was cancelled, and might be every time.
            if gap.offset < next.offset && job.host.moves() == Moves::Deferred {
                next.offset = gap.end();
                continue;
            }
            let first = supply.next(job.space, allowance, &gap);
            // An arena is packed even below a block that stays, so that its free bytes are one hole.
            if first.is_none() && arena.is_none() {
                next.offset = next.end;
                break Stepped::Advanced;
            }
            let holds = |block: &Block| gap.holds(block.size, block.align());
            let fits = first.is_some_and(|first| holds(job.space.block(first)));
            // With no limit, one long slide and one long draft are the fewest submissions.
            let slides_first = !fits || (!allowance.is_limited() && draft.is_empty());
            if slides_first && next.can_widen(job, &gap, allowance) {
                let wanted = first.map_or(u64::MAX, |_| next.bytes_to_come(job, &gap, donors));
                if !draft.is_empty() {
                    break Stepped::Advanced;
                } else if !fits || gap.size < wanted {
                    *self = next;
                    return self.widen(job, hole, wanted, allowance);
                }
            }
            let chosen = if fits { first } else { supply.best(job.space, allowance, &gap) };
            let Some(block) = chosen else {
                *visits_left = visits_left.saturating_sub(CHOICE as u64 / 4);
                (next.offset, next.skipped) = (gap.end(), next.skipped + gap.size);
                continue;
            };
            let fit = job.space.fit_of(block);
            if !allowance.covers(fit.size, 1) {
                break Stepped::Paused;
            }
            allowance.spend(fit.size, 1);
            supply.remove(block);
            let target = job.space.take_from(hole, fit);
            job.space.draft_move(&mut draft, block, target);
            next.offset = job.space.block(target).end();
            // The target's number will go to the block's old place.
            next.hint = job.space.block(target).next;
        };
        let submits = !draft.is_empty();
        let ran = job.run_draft(draft)?;
        *self = next;
        Ok(match ran {
            Ran::Deferred => Stepped::Paused,
            // There is no scratch for moves within this page.
            Ran::Stopped => {
                self.offset = self.end;
                Stepped::Advanced
            }
            _ if submits && stepped == Stepped::Advanced => Stepped::Submitted,
            _ => stepped,
        })
    }

    /// Goes on to the next hole, and returns it. `None` at the page's end, or when the visits run out.
    fn seek_gap(&mut self, space: &Space, visits_left: &mut u64) -> Option<BlockRow> {
        self.end = self.end.min(space.page(self.page).size);
        let here = (self.offset < self.end)
            .then(|| space.index.block_at(self.page, self.offset, self.hint))??;
        for (id, block) in space.index.onward(here) {
            self.hint = id;
            *visits_left = visits_left.checked_sub(1)?;
            if block.is_hole() {
                return Some(id);
            }
            self.offset = block.end();
        }
        None
    }

    fn can_widen(&self, job: &Job<'_>, gap: &Block, allowance: &Allowance) -> bool {
        // The first holes cost the most to close, as all that follows them has to move.
        let matters = self.skipped + gap.size > job.space.page(self.page).used() / NEGLIGIBLE;
        let slides_into_gap = |block: &Block| {
            can_move(block, allowance) && gap.offset.next_multiple_of(block.align()) < block.offset
        };
        self.slides
            && matters
            && job.host.moves() == Moves::Now
            && job.space.index.get(gap.next).is_some_and(slides_into_gap)
    }

    /// The bytes that the donors have, and an arena above the gap.
    fn bytes_to_come(&self, job: &Job<'_>, gap: &Block, donors: &[PageRow]) -> u64 {
        let used = |page| job.space.page(page).used();
        let above = (used(self.page) + self.skipped).saturating_sub(gap.offset);
        let own = if job.backing.is_whole(self.page) { 0 } else { above };
        own + donors.iter().map(|&donor| used(donor)).sum::<u64>()
    }

    /// Slides blocks down into a hole until it could take what is still to come.
    fn widen(
        &mut self,
        job: &mut Job<'_>,
        hole: BlockRow,
        mut to_come: u64,
        allowance: &mut Allowance,
    ) -> Result<Stepped, StorageError> {
        let (is_arena, mut gap, mut count) = (!job.backing.is_whole(self.page), 0, 0);
        let blocks = job.space.index.onward(hole).take_while(|(_, block)| {
            if block.is_hole() {
                gap += block.size;
                return true;
            }
            let wanted = count == 0 || gap < to_come;
            let slides = wanted && block.is_movable() && allowance.covers(block.size, 1);
            if slides {
                allowance.spend(block.size, 1);
                to_come = to_come.saturating_sub(if is_arena { block.size } else { 0 });
                count += 1;
            }
            slides
        });
        let slide = pack(blocks);
        let Some(&(last, _)) = slide.last() else { return Ok(Stepped::Paused) };
        if job.run_slide(&slide)? == Ran::Landed {
            (self.offset, self.hint) = (job.space.block(last).end(), last);
        } else {
            self.slides = false;
        }
        Ok(Stepped::Submitted)
    }
}
