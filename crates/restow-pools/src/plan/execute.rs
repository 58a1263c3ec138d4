//! Carries out the plan of a dry run, finding the holes that it only counted.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use restow_storage::StorageError;

use super::dry_run::{Plan, Step};
use super::segment::{SegmentId, Site};
use super::slide::{Stretch, cheapest_slide};
use crate::backing::Grant;
use crate::fit::Fit;
use crate::job::{Job, Ran};
use crate::space::{BlockRow, Class, Draft, PageRow};

/// How far a plan got. Wherever it ends, every block has its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Executed {
    Wholly,
    /// There was no plan, or alignment, scratch or the job's limit defeated it.
    Stopped,
    /// The host refused a page of this size.
    Refused(u64),
}

struct Execution<'j, 'a> {
    job: &'j mut Job<'a>,
    sites: Vec<Option<Site>>,
    /// The moves since the last submission.
    draft: Draft,
    /// The holes of each segment that those went to, read before any target was held in it.
    holes: BTreeMap<SegmentId, Vec<BlockRow>>,
    /// The pages that are empty once those moves have landed.
    emptied: Vec<PageRow>,
}

pub(super) fn execute(job: &mut Job<'_>, plan: Plan) -> Result<Executed, StorageError> {
    let (draft, holes, emptied) = Default::default();
    let mut execution = Execution { job, sites: plan.sites, draft, holes, emptied };
    for step in plan.steps {
        let executed = execution.step(step)?;
        if executed != Executed::Wholly {
            return execution.submit().map(|_| executed);
        }
    }
    execution.submit().map(Executed::from)
}

impl From<Ran> for Executed {
    fn from(ran: Ran) -> Self {
        if ran == Ran::Landed { Self::Wholly } else { Self::Stopped }
    }
}

impl Execution<'_, '_> {
    fn step(&mut self, step: Step) -> Result<Executed, StorageError> {
        match step {
            Step::Move { block, to } => {
                if self.draft_into(block, to).is_some() {
                    return Ok(Executed::Wholly);
                }
                let gathered = self.gather(to, self.job.space.fit_of(block))? == Ran::Landed;
                let drafted = gathered.then(|| self.draft_into(block, to)).flatten();
                Ok(drafted.map_or(Executed::Stopped, |()| Executed::Wholly))
            }
            Step::Release { segment } => {
                self.emptied.push(self.site(segment).page);
                Ok(Executed::Wholly)
            }
            Step::Add { segment, size } => {
                if self.submit()? != Ran::Landed {
                    return Ok(Executed::Stopped);
                }
                let Grant::Granted(page) = self.job.add_page(size, Class::Large)? else {
                    return Ok(Executed::Refused(size));
                };
                self.sites[segment.0] = Some(Site { page, after: BlockRow::NONE });
                Ok(Executed::Wholly)
            }
            Step::Gather { segment, size } => {
                self.gather(segment, Fit::new(size)).map(Executed::from)
            }
        }
    }

    fn site(&self, segment: SegmentId) -> Site {
        self.sites[segment.0].expect("a plan adds a page before it uses it")
    }

    /// Runs the moves so far, and releases the pages that they empty.
    fn submit(&mut self) -> Result<Ran, StorageError> {
        self.holes.clear();
        let emptied = core::mem::take(&mut self.emptied);
        let ran = self.job.run_draft(core::mem::take(&mut self.draft))?;
        if ran == Ran::Landed {
            emptied.into_iter().for_each(|page| self.job.release_page(page));
        }
        Ok(ran)
    }

    /// Plans a move into the tightest hole of a segment, if one fits without landing anything first.
    fn draft_into(&mut self, block: BlockRow, segment: SegmentId) -> Option<()> {
        let (site, space) = (self.site(segment), &mut *self.job.space);
        if space.block(block).is_pinned() {
            return None;
        }
        // A source that is pinned for the draft cuts this list short, which costs at most a submission.
        let holes = self.holes.entry(segment).or_insert_with(|| {
            site.blocks(space).filter(|(_, block)| block.is_hole()).map(|(hole, _)| hole).collect()
        });
        self.job.done.visits += holes.len() as u64 / 8;
        let fit = space.fit_of(block);
        let fitting = holes.iter().map(|&hole| (hole, space.block(hole)));
        let fitting = fitting.filter(|(_, hole)| hole.is_hole() && hole.holds(fit.size, fit.align));
        let (hole, _) = fitting.min_by_key(|(_, hole)| hole.size)?;
        let target = space.take_from(hole, fit);
        space.draft_move(&mut self.draft, block, target);
        Some(())
    }

    /// Makes sure that a segment has a hole for `fit`: runs the moves so far, and then the cheapest
    /// slide if one is needed.
    fn gather(&mut self, segment: SegmentId, fit: Fit) -> Result<Ran, StorageError> {
        let ran = self.submit()?;
        let (site, space) = (self.site(segment), &*self.job.space);
        let has_hole =
            site.blocks(space).any(|(_, it)| it.is_hole() && it.holds(fit.size, fit.align));
        if ran != Ran::Landed || has_hole {
            return Ok(ran);
        }
        let stretches: Vec<_> = site.blocks(space).map(|block| Stretch::of(space, block)).collect();
        let window = cheapest_slide(&stretches, space.span(fit));
        self.job.done.visits += stretches.len() as u64;
        window.map_or(Ok(Ran::Stopped), |window| window.slide(self.job))
    }
}
