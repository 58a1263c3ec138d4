//! The thorough planner: bin packing over whole pages, on [paper](super::paper).
//!
//! A plan either gathers enough free bytes in one segment, or empties pages to pay for a new one.
//! Nothing moves unless a whole plan is found.

use alloc::vec::Vec;
use core::cmp::Reverse;

use super::paper::{Paper, Room};
use crate::Pool;

/// The visits that even the utmost effort stops at, so that a hopeless request fails quickly.
const MOST_VISITS: u64 = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effort {
    /// Growing is the alternative.
    Thrifty,
    /// Failing is the alternative.
    Utmost,
}

/// Either a hole, or fewer reserved bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Goal {
    pub(super) hole: Option<u64>,
    /// The reserved bytes to aim for, and the most that will do.
    pub(super) target: u64,
    pub(super) least: u64,
    /// The most that the pool may hold on the way.
    pub(super) passing: u64,
}

/// Where a segment is: in a page, after a pinned block or from the start.
#[derive(Clone, Copy, Debug)]
pub(super) struct Site {
    pub(super) page: u32,
    pub(super) after: u32,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Move {
        block: u32,
        to: usize,
    },
    /// Makes the page of a segment that has none yet.
    Add {
        segment: usize,
        size: u64,
    },
    Release {
        segment: usize,
    },
    /// Joins enough of a segment's holes.
    Gather {
        segment: usize,
        size: u64,
    },
}

#[derive(Debug)]
pub(super) struct Plan {
    pub(super) sites: Vec<Site>,
    pub(super) steps: Vec<Step>,
    /// An estimate of the bytes that it moves, slides included.
    pub(super) moved: u64,
    /// The bytes that it gets from the driver.
    pub(super) added: u64,

    pub(super) cost: u64,
}

impl Pool {
    /// The cheapest plan found for `goal`. Exchanges between segments are tried only if plain moves fail.
    pub(super) fn plan_repack(&mut self, goal: Goal, effort: Effort) -> Option<Plan> {
        let most_visits = match effort {
            Effort::Thrifty => self.compact.thrift.visits(),
            Effort::Utmost => MOST_VISITS + 16 * self.ranges.blocks.len() as u64,
        };
        let mut paper = Paper::new(self, most_visits);
        let plan = [false, true].into_iter().find_map(|exchange| {
            let gather = goal.hole.and_then(|need| paper.plan_gather(need, exchange));
            let bound = gather.as_ref().map_or(u64::MAX, |plan| plan.cost);
            let plan = paper.plan_trade(goal, exchange, bound).or(gather);
            plan.or_else(|| paper.plan_spill(goal, exchange))
        });
        let visits = paper.visits;
        self.compact.thrift.visited(visits);
        plan
    }
}

impl Paper<'_> {
    /// Moves items out of a segment until it has `want` free bytes, and says whether it got there.
    fn drain(&mut self, segment: usize, want: u64, avoid: usize) -> bool {
        if self.rooms[segment].free >= want {
            return true;
        }
        let contents = self.contents(segment);
        let short = |paper: &Self| want.saturating_sub(paper.rooms[segment].free);
        // First those that do not overshoot, from the largest; then the smallest that is enough.
        let mut over = Vec::new();
        for item in contents {
            if short(self) == 0 || self.is_tired() {
                break;
            } else if self.items[item].size > short(self) {
                over.push(item);
            } else if let Some(to) = self.home_for(item, avoid) {
                self.transfer(item, to);
            }
        }
        if let Some(&item) = over.last().filter(|_| short(self) > 0)
            && let Some(to) = self.home_for(item, avoid)
        {
            self.transfer(item, to);
        }
        short(self) == 0
    }

    /// As `drain`, and if `exchange` allows, also pushes smaller items out of other segments to
    /// make room for those that fit nowhere.
    fn concentrate(&mut self, segment: usize, want: u64, exchange: bool) -> bool {
        while !self.drain(segment, want, usize::MAX) {
            if !exchange || !self.exchange_one(segment) {
                return false;
            }
        }
        true
    }

    /// Moves one item out of a segment at the price of smaller ones, for a net gain in free bytes.
    fn exchange_one(&mut self, segment: usize) -> bool {
        let (free, mut failed) = (self.rooms[segment].free, 0);
        for item in self.contents(segment).into_iter().rev() {
            let span = self.items[item].span;
            if span == failed {
                continue;
            }
            let mut others: Vec<usize> = (0..self.rooms.len())
                .filter(|&other| other != segment && self.rooms[other].size >= span)
                .collect();
            others.sort_by_key(|&other| Reverse(self.rooms[other].free));
            self.visits += self.rooms.len() as u64;
            for other in others {
                if self.is_tired() {
                    return false;
                }
                let mark = self.mark();
                if self.drain(other, span, usize::MAX) {
                    self.transfer(item, other);
                    if self.rooms[segment].free > free {
                        return true;
                    }
                }
                self.rewind(mark);
            }
            failed = span;
        }
        false
    }

    /// The cheapest way found to gather `need` bytes in one segment.
    fn plan_gather(&mut self, need: u64, exchange: bool) -> Option<Plan> {
        /// Once a plan is found, how many more segments are tried for a cheaper one.
        const RIVALS: usize = 4;
        let mut segments: Vec<usize> =
            (0..self.rooms.len()).filter(|&s| self.rooms[s].size >= need).collect();
        segments.sort_by_key(|&segment| Reverse(self.rooms[segment].free));
        let (start, mut best, mut rivals) = (self.mark(), None::<Plan>, 0);
        for segment in segments {
            if self.concentrate(segment, need, exchange) {
                self.slide(segment, need);
                self.steps.push(Step::Gather { segment, size: need });
                if best.as_ref().is_none_or(|best| self.cost() < best.cost) {
                    best = Some(self.plan());
                }
            }
            self.rewind(start);
            rivals += usize::from(best.is_some());
            if rivals > RIVALS || (exchange && best.is_some()) || self.is_tired() {
                break;
            }
        }
        best
    }

    /// As `plan_gather`, with the room that is too little for the request as one more page to
    /// move blocks to.
    fn plan_spill(&mut self, goal: Goal, exchange: bool) -> Option<Plan> {
        let need = goal.hole.filter(|_| self.pool.arena_room().is_none())?;
        let room = goal.least.saturating_add(need).checked_sub(self.totals.reserved)?;
        let room = room.min(self.pool.limits.max_page_size) & !(self.pool.page_unit() - 1);
        if room < self.pool.granule(self.pool.high()) {
            return None;
        }
        let start = self.mark();
        let spill = self.add_page(room);
        let plan = self.plan_gather(need, exchange);
        self.rewind(start);
        let mut plan = plan?;
        let spilled = plan.steps.iter().map(|step| match *step {
            Step::Move { block, to } if to == spill => self.span_of(block),
            _ => 0,
        });
        let size = self.pool.tight(spilled.fold(1, u64::saturating_add).min(room)).min(room);
        plan.steps[start.steps] = Step::Add { segment: spill, size };
        Some(plan)
    }

    fn span_of(&self, block: u32) -> u64 {
        let block = self.pool.ranges.block(block);
        self.pool.ranges.span(block.size, block.align())
    }

    /// Empties pages, or swaps them for smaller ones, until the goal's page fits under its ceiling.
    /// Gives up once that costs `bound`.
    fn plan_trade(&mut self, goal: Goal, exchange: bool, bound: u64) -> Option<Plan> {
        let (target, page) = (goal.target, goal.hole.unwrap_or(0));
        if page > self.pool.limits.max_page_size || (page > 0 && self.pool.arena_room().is_some()) {
            return None;
        }
        let start = self.mark();
        self.totals.added = page;
        let mut progress = true;
        while progress && self.totals.reserved > target {
            progress = false;
            // Sparse pages cost the least to empty for what they return.
            let mut pages: Vec<usize> = (0..self.rooms.len())
                .filter(|&s| self.segments[s].whole && self.rooms[s].free > 0)
                .collect();
            let density = |paper: &Self, s| {
                (u128::from(paper.used(s)) << 16) / u128::from(paper.rooms[s].size)
            };
            pages.sort_by_cached_key(|&s| (density(self, s), self.rooms[s].size));
            for swap in [false, true] {
                for &page in &pages {
                    if self.totals.reserved <= target || self.cost() >= bound || self.is_tired() {
                        break;
                    }
                    progress |= self.rooms[page].size > 0
                        && self.retire(page, goal.passing, swap, exchange);
                }
            }
        }
        let plan = (self.totals.reserved <= goal.least && self.cost() < bound).then(|| self.plan());
        self.rewind(start);
        plan
    }

    /// Empties and releases a page. If `swap` allows, what fits nowhere else goes to a new page
    /// of just its size, for which the ceiling must have room first.
    fn retire(&mut self, page: usize, ceiling: u64, swap: bool, exchange: bool) -> bool {
        let (mark, size) = (self.mark(), self.rooms[page].size);
        let room = if swap { ceiling.saturating_sub(self.totals.reserved) } else { 0 };
        let mut stuck = 0;
        for item in self.contents(page) {
            match self.home_for(item, usize::MAX) {
                Some(to) => self.transfer(item, to),
                None => stuck += self.items[item].span,
            }
            if (stuck > room && !exchange) || self.is_tired() {
                self.rewind(mark);
                return false;
            }
        }
        if stuck > room {
            self.concentrate(page, size - room.min(size), exchange);
        }
        let left = if stuck > 0 { self.contents(page) } else { Vec::new() };
        if !left.is_empty() {
            let bytes: u64 = left.iter().map(|&item| self.items[item].span).sum();
            let smaller = self.pool.tight(bytes).max(bytes);
            if smaller > room || smaller + self.pool.granule(self.pool.high()) > size {
                self.rewind(mark);
                return false;
            }
            let segment = self.add_page(smaller);
            left.into_iter().for_each(|item| self.transfer(item, segment));
        }
        *self.room_mut(page) = Room::default();
        self.steps.push(Step::Release { segment: page });
        self.totals.reserved -= size;
        true
    }
}
