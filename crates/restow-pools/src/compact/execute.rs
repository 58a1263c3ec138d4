//! Carries out a plan of the thorough planner, finding the holes that it only counted.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use restow_storage::StorageError;

use super::repack::{Plan, Site, Step};
use super::window::cheapest_slide;
use crate::index::{Block, Class};
use crate::moves::Draft;
use crate::{Fit, Host, Pool};

/// The moves since the last submission.
#[derive(Default)]
struct Pending {
    draft: Draft,
    /// The holes of each segment that those went to. Read before any target was held in it.
    holes: BTreeMap<usize, Vec<u32>>,
    /// The pages that are empty once they have landed.
    emptied: Vec<u32>,
}

impl Pool {
    /// The blocks of a segment.
    pub(super) fn blocks_at(&self, site: Site) -> impl Iterator<Item = (u32, &Block)> {
        let after = self.ranges.blocks.get(site.after as usize);
        let first = after.map_or(self.ranges.page(site.page).first, |pinned| pinned.next);
        self.ranges.onward(first).take_while(|(_, block)| !block.is_pinned())
    }

    /// Runs a plan as far as it goes: alignment or a lack of scratch can defeat it, which loses
    /// nothing. Returns the size of a page that the host refused, if it did.
    pub(super) fn execute(
        &mut self,
        mut plan: Plan,
        host: &mut dyn Host,
    ) -> Result<Option<u64>, StorageError> {
        let mut pending = Pending::default();
        for step in plan.steps {
            let going = match step {
                Step::Move { block, to } => {
                    let site = plan.sites[to];
                    self.draft_into(&mut pending, block, to, site)
                        || (self.flush(&mut pending, host)?
                            && self.gather(site, self.fit_of(block), host)?
                            && self.draft_into(&mut pending, block, to, site))
                }
                Step::Release { segment } => {
                    pending.emptied.push(plan.sites[segment].page);
                    true
                }
                Step::Add { segment, size } => {
                    if !self.flush(&mut pending, host)? {
                        return Ok(None);
                    }
                    let Some(page) = self.add_page(size, Class::Large, host)? else {
                        return Ok(Some(size));
                    };
                    plan.sites[segment].page = page;
                    true
                }
                Step::Gather { segment, size } => {
                    self.flush(&mut pending, host)?
                        && self.gather(plan.sites[segment], Fit::new(size), host)?
                }
            };
            if !going {
                break;
            }
        }
        self.flush(&mut pending, host).map(|_| None)
    }

    fn flush(&mut self, pending: &mut Pending, host: &mut dyn Host) -> Result<bool, StorageError> {
        let Pending { draft, emptied, .. } = core::mem::take(pending);
        let landed = self.run_draft(draft, host)?;
        if landed {
            emptied.into_iter().for_each(|page| self.release_page(page, host));
        }
        Ok(landed)
    }

    /// Plans a move into the tightest hole of a segment, if one fits without landing anything first.
    fn draft_into(
        &mut self,
        pending: &mut Pending,
        block: u32,
        segment: usize,
        site: Site,
    ) -> bool {
        if self.ranges.block(block).is_pinned() {
            return false;
        }
        // A source that is pinned for the draft cuts this list short, which costs at most a flush.
        let holes = pending.holes.entry(segment).or_insert_with(|| {
            self.blocks_at(site)
                .filter(|(_, block)| block.is_hole())
                .map(|(hole, _)| hole)
                .collect()
        });
        let fit = self.fit_of(block);
        let fitting = holes.iter().filter(|&&hole| {
            self.ranges.block(hole).is_hole() && self.ranges.holds(hole, fit.size, fit.align)
        });
        let Some(&hole) = fitting.min_by_key(|&&hole| self.ranges.block(hole).size) else {
            return false;
        };
        let target = self.ranges.take_aligned(hole, fit.size, fit.align);
        self.draft_move(&mut pending.draft, block, target);
        true
    }

    /// Makes sure, by the cheapest slide if need be, that a segment has a hole for `fit`.
    fn gather(&mut self, site: Site, fit: Fit, host: &mut dyn Host) -> Result<bool, StorageError> {
        let runs: Vec<_> = self.blocks_at(site).map(|(block, _)| self.run_of(block)).collect();
        self.compact.thrift.visited(runs.len() as u64);
        if self
            .blocks_at(site)
            .any(|(at, block)| block.is_hole() && self.ranges.holds(at, fit.size, fit.align))
        {
            return Ok(true);
        }
        let window = cheapest_slide(&runs, self.ranges.span(fit.size, fit.align));
        window.map_or(Ok(false), |window| self.slide_window(window, host))
    }
}
