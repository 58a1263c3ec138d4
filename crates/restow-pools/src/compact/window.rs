//! The quick planner: opens a hole by clearing or sliding a short run of neighbouring blocks.
//!
//! It looks only around the largest holes, and only as far as its bound on bytes allows. So its
//! time follows the size of the request, and not the number of live blocks.

use alloc::vec::Vec;
use core::cmp::Reverse;

use restow_storage::StorageError;

use crate::index::{Block, Class};
use crate::moves::{Allowance, Draft};
use crate::{Host, PassLimits, Pool};

/// How many of the largest holes are looked around, and how many are passed over to find those.
const SEEDS: usize = 12;
const SEED_SEARCH: usize = 96;
/// About as many blocks as a core's own cache holds.
const CACHED_BLOCKS: usize = 8192;
/// How many blocks are visited on each side of a seed.
const REACH: usize = 512;
/// How many windows are tried before a slide or another planner.
const TRIES: usize = 6;

/// A block as the search sees it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    block: u32,
    size: u64,
    hole: bool,
    /// The bytes that its alignment may leave unusable if it slides.
    loss: u64,
}

/// Neighbouring blocks, none pinned, with the holes at both ends. It names its first and last live
/// block, since a hole's number changes whenever a plan is retracted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Window {
    live: u64,
    first: u32,
    last: u32,
}

/// Of the stretches of `runs` whose `gain` adds up to `need`, the one with the fewest live bytes.
/// `None` also if that one has no live block.
fn cheapest(runs: &[Run], need: u64, gain: impl Fn(&Run) -> i64) -> Option<Window> {
    let need = i64::try_from(need).ok()?;
    let live_in = |run: &Run| if run.hole { 0 } else { run.size };
    let (mut best, mut start, mut gained, mut live) = (None, 0, 0i64, 0);
    for (end, run) in runs.iter().enumerate() {
        (gained, live) = (gained.saturating_add(gain(run)), live + live_in(run));
        while start <= end && (gained >= need || gained <= 0) {
            if gained >= need && best.is_none_or(|(least, _, _)| live < least) {
                best = Some((live, start, end));
            }
            (gained, live) =
                (gained.saturating_sub(gain(&runs[start])), live - live_in(&runs[start]));
            start += 1;
        }
    }
    let (live, start, end) = best?;
    let mut blocks = runs[start..=end].iter().filter(|run| !run.hole).map(|run| run.block);
    let first = blocks.next()?;
    Some(Window { live, first, last: blocks.next_back().unwrap_or(first) })
}

/// The window with the fewest live bytes whose holes add up to `need`.
pub(super) fn cheapest_slide(runs: &[Run], need: u64) -> Option<Window> {
    cheapest(runs, need, |run| if run.hole { run.size as i64 } else { -(run.loss as i64) })
}

/// The window of at least `need` bytes with the fewest live ones, none in a block over `largest`.
fn cheapest_to_clear(runs: &[Run], need: u64, largest: u64) -> Option<Window> {
    let stretches = runs.split(|run| !run.hole && run.size > largest);
    stretches.filter_map(|runs| cheapest(runs, need, |run| run.size as i64)).min()
}

impl Pool {
    pub(super) fn run_of(&self, block: u32) -> Run {
        let record = self.ranges.block(block);
        let loss = if record.is_hole() {
            0
        } else {
            self.ranges.span(0, record.align()).min(record.offset)
        };
        Run { block, size: record.size, hole: record.is_hole(), loss }
    }

    /// Opens a hole of `need` bytes by moving at most `most`, and says whether it did.
    pub(super) fn clear_window(
        &mut self,
        need: u64,
        most: u64,
        host: &mut dyn Host,
    ) -> Result<bool, StorageError> {
        let (mut windows, slide) = self.survey(need, most);
        windows.sort_unstable();
        // A slide copies some bytes twice and has many waves, so a window may cost a little more.
        let bound = slide.map_or(most, |slide| most.min(slide.live + slide.live / 2));
        for &window in windows.iter().take(TRIES).filter(|window| window.live <= bound) {
            if let Some(draft) = self.rehome(window) {
                return self.run_draft(draft, host);
            }
        }
        slide.map_or(Ok(false), |window| self.slide_window(window, host))
    }

    /// The cheapest window to clear around each seed, and the cheapest slide around any.
    fn survey(&mut self, need: u64, most: u64) -> (Vec<Window>, Option<Window>) {
        let ranges = &self.ranges;
        let holes = |class| ranges.holes_by_size(class).take(SEED_SEARCH);
        let largest =
            [Class::Large, Class::Small].into_iter().filter_map(|class| holes(class).next());
        let largest = largest.map(|hole| ranges.block(hole).size).max().unwrap_or(0);
        let seeds = holes(Class::Large).chain(holes(Class::Small));

        // Among many blocks each visit misses the cache, and there are holes for almost any window.
        let enough = (SEEDS * CACHED_BLOCKS / ranges.blocks.len().max(1)).clamp(1, SEEDS);
        let (mut windows, mut slide) = (Vec::new(), None::<Window>);
        let (mut seen, mut runs, mut visits) = (Vec::<(u32, u64, u64)>::new(), Vec::new(), 0);
        for seed in seeds {
            let &Block { page, offset, size, prev, next, .. } = ranges.block(seed);
            let covered = |&(seen, start, end): &(u32, u64, u64)| {
                seen == page && (start..end).contains(&offset)
            };
            if ranges.page(page).size < need || seen.iter().any(covered) {
                continue;
            }
            let most = slide.map_or(most, |slide| most.min(2 * slide.live));
            let near = || {
                let (mut free, mut live) = (size, 0);
                move |&(_, block): &(u32, &Block)| {
                    let wanted = free < need && !block.is_pinned();
                    *if block.is_hole() { &mut free } else { &mut live } += block.size;
                    wanted && live <= most
                }
            };
            runs.clear();
            runs.extend(
                ranges.backward(prev).take(REACH).take_while(near()).map(|(at, _)| self.run_of(at)),
            );
            runs.reverse();
            runs.push(self.run_of(seed));
            runs.extend(
                ranges.onward(next).take(REACH).take_while(near()).map(|(at, _)| self.run_of(at)),
            );
            visits += runs.len() as u64;

            windows.extend(cheapest_to_clear(&runs, need, largest));
            slide = slide
                .into_iter()
                .chain(cheapest_slide(&runs, need).filter(|w| w.live <= most))
                .min();
            let [first, last] = [runs[0], runs[runs.len() - 1]].map(|run| ranges.block(run.block));
            seen.push((page, first.offset, last.end()));
            if seen.len() == SEEDS || (seen.len() >= enough && !windows.is_empty()) {
                break;
            }
        }
        self.compact.thrift.visited(visits);
        (windows, slide)
    }

    /// A window's first block, which may be a hole, and the offset at which it ends.
    fn bounds(&self, window: Window) -> (u32, u64) {
        let hole = |block: u32| {
            self.ranges.blocks.get(block as usize).is_some_and(Block::is_hole).then_some(block)
        };
        let first = hole(self.ranges.block(window.first).prev).unwrap_or(window.first);
        let last = hole(self.ranges.block(window.last).next).unwrap_or(window.last);
        (first, self.ranges.block(last).end())
    }

    /// Finds a hole outside the window for each of its blocks.
    fn rehome(&mut self, window: Window) -> Option<Draft> {
        let (first, end) = self.bounds(window);
        let inside = self.ranges.onward(first).take_while(|(_, block)| block.offset < end);
        let (holes, mut blocks): (Vec<Run>, Vec<Run>) =
            inside.map(|(block, _)| self.run_of(block)).partition(|run| run.hole);
        self.compact.thrift.visited(4 * (holes.len() + blocks.len()) as u64);
        blocks.sort_by_key(|run| Reverse(run.size));
        for hole in &holes {
            // A hole that is taken whole keeps its number.
            self.ranges.take_front(hole.block, hole.size);
        }
        let mut draft = Draft::default();
        let fits = blocks.iter().all(|run| self.draft_anywhere(&mut draft, run.block));
        if !fits {
            self.retract(&mut draft, 0);
        }
        for hole in &holes {
            self.ranges.vacate(hole.block);
        }
        fits.then_some(draft)
    }

    pub(super) fn slide_window(
        &mut self,
        window: Window,
        host: &mut dyn Host,
    ) -> Result<bool, StorageError> {
        let (first, end) = self.bounds(window);
        let mut steps = Vec::new();
        self.plan_slide(first, end, &mut Allowance::new(PassLimits::NONE), &mut steps);
        self.run_slide(&steps, host)
    }

    /// Adds the new offsets that pack the blocks from `first` up to the offset `end`, around those that
    /// cannot move. Says whether the allowance covered them all.
    pub(super) fn plan_slide(
        &self,
        first: u32,
        end: u64,
        allowance: &mut Allowance,
        steps: &mut Vec<(u32, u64)>,
    ) -> bool {
        let mut at = self.ranges.block(first).offset;
        let blocks = self.ranges.onward(first).take_while(|(_, block)| block.offset < end);
        for (index, block) in blocks.filter(|(_, block)| !block.is_hole()) {
            let offset = at.next_multiple_of(block.align());
            if block.is_pinned() || offset == block.offset || !allowance.ever_covers(block.size, 1)
            {
                at = block.end();
            } else if allowance.covers(block.size, 1) {
                allowance.spend(block.size, 1);
                steps.push((index, offset));
                at = offset + block.size;
            } else {
                return false;
            }
        }
        true
    }
}
