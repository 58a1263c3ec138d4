//! The compact policy: what to do when no hole fits.
//!
//! The pool aims to hold no more than its *ceiling*, the slack over the peak of live bytes. On a miss
//! it grows within the ceiling; else makes room by moving, if that is cheap enough; else grows
//! within the host's limit; else makes room at any cost.

mod execute;
mod pack;
mod paper;
mod repack;
mod sizing;
mod thrift;

mod trap;
mod window;

use restow_storage::{ArenaLimits, StorageError, StorageRange};

use crate::arena::Arena;

use crate::{Fit, Host, Moves, Pool, Reach};
use pack::Round;
use repack::{Effort, Goal};
use sizing::{Bounds, PAGE_FRACTION};
use thrift::Thrift;

const DEFAULT_SLACK: f64 = 0.04;
/// An arena loses nothing at the ends of pages.
const DEFAULT_ARENA_SLACK: f64 = 0.018;
/// A peak is forgotten after two stretches of this many allocations without it. A step of a training
/// run makes a few thousand, and its longest inputs come back every ten steps or so.
const STRETCH: u64 = 20_000;

#[derive(Debug)]
pub(crate) struct Compact {
    slack: f64,
    /// The peak of live bytes since the last cleanup, before the present stretch.
    older_peak: u64,
    /// The peak of live bytes in the stretch before the present one.
    previous_peak: u64,
    stretch_end: u64,
    /// The host's limit when it was last asked.
    last_limit: u64,

    /// The size of the page that was released last.
    pub(crate) last_released: u64,
    round: Option<Round>,
    pub(crate) arena: Option<Arena>,
    pub(crate) scratch: Option<StorageRange>,
    pub(crate) thrift: Thrift,
}

impl Compact {
    pub(crate) fn new(arena: Option<ArenaLimits>) -> Self {
        Self {
            slack: if arena.is_some() { DEFAULT_ARENA_SLACK } else { DEFAULT_SLACK },
            older_peak: 0,
            previous_peak: 0,
            stretch_end: STRETCH,
            last_limit: u64::MAX,
            last_released: 0,
            round: None,
            arena: arena.map(Arena::new),
            scratch: None,
            thrift: Thrift::default(),
        }
    }
}

/// How an attempt to place a block ended.
enum Placed {
    At(u32),
    /// There is no way within the bounds given.
    Nowhere,
    /// The host refused this many more bytes, though they were within its limit.
    Refused(u64),
}

/// Returns from the function unless the attempt found no way.
macro_rules! attempt {
    ($placed:expr) => {
        match $placed {
            Placed::Nowhere => {}
            placed => return Ok(placed),
        }
    };
}

impl Pool {
    /// Sets how much the compact and arena layouts aim to hold over the peak of live bytes, as a
    /// fraction of it. The defaults are 0.04 and 0.018. Anything below 0, or not a number, is 0.
    pub fn set_slack(&mut self, slack: f64) {
        self.compact.slack = slack.max(0.0);
    }

    pub(crate) fn reserve_compact(
        &mut self,
        fit: Fit,
        reach: Reach,
        host: &mut dyn Host,
    ) -> Result<Option<u32>, StorageError> {
        self.compact.thrift.settle(self.allocations, self.allocated_bytes);
        let mut limit = host.limit(self.reserved);
        self.compact.last_limit = limit;
        if self.would_trap(fit.size) {
            if host.moves() == Moves::Now {
                self.untrap(fit.size, limit, host)?;
            }
            if let Some(block) = self.take_anywhere(fit) {
                return Ok(Some(block));
            }
        }
        let mut shortfall = 0;
        loop {
            self.compact.last_limit = limit;
            match self.place(fit, reach, limit, host)? {
                Placed::At(block) => return Ok(Some(block)),
                Placed::Nowhere => return Ok(None),
                // The driver has less than it said. Guess how much less, doubling until it agrees.
                Placed::Refused(bytes) => {
                    shortfall = (2 * shortfall).max(bytes.div_ceil(16));
                    limit = limit.min(self.reserved + bytes).saturating_sub(shortfall);
                }
            }
        }
    }

    fn place(
        &mut self,
        fit: Fit,
        reach: Reach,
        limit: u64,
        host: &mut dyn Host,
    ) -> Result<Placed, StorageError> {
        let high = self.high().max(self.live + fit.size);
        let bounds = self.bounds_for(high, limit);
        let up_to = |ceiling| Bounds { high, ceiling, passing: ceiling };

        // Holes in pages that a cleanup is emptying are better than new pages.
        let cramped = self.reserved + self.smallest_page() > bounds.ceiling;
        if self.end_round() || cramped {
            attempt!(self.take_placed(fit));
        }
        attempt!(self.grow(fit, bounds, host)?);
        attempt!(self.take_placed(fit));
        if reach == Reach::Slack || self.live + fit.size > limit.max(self.reserved) {
            return Ok(Placed::Nowhere);
        }

        let moves = host.moves() == Moves::Now;
        if moves {
            attempt!(self.make_room(fit, bounds, Effort::Thrifty, host)?);
        }
        let spared = limit.saturating_sub(self.scratch_room(limit));
        let least = self.reserved + self.tight(fit.size);
        if moves && self.arena_room().is_none() {
            // The ceiling has to give. Room for one moment lets ill-fitting pages be traded away,
            // where a page added for good would only leave the next request as stuck.
            let passing = least.min(spared);
            if passing > bounds.passing {
                attempt!(self.make_room(
                    fit,
                    Bounds { passing, ..bounds },
                    Effort::Thrifty,
                    host
                )?);
            }
        }
        if self.arena_room().is_none() {
            self.release_towards(bounds.ceiling.saturating_sub(self.tight(fit.size)), host);
            attempt!(self.grow(fit, bounds, host)?);
        }

        // A little more than the request, so that the next miss is not the next allocation.
        let least = self.reserved + self.tight(fit.size);
        let step = least + (self.slack_over(high) / 4).min(spared.saturating_sub(least) / 4);
        attempt!(self.grow(fit, up_to(step.min(spared)), host)?);
        // An arena's promise rests on its scratch. Other pools give theirs up to fit a request.
        let limit = if self.compact.arena.is_some() { spared } else { limit };
        if self.compact.arena.is_none() {
            self.release_scratch(host);
        }
        attempt!(self.grow(fit, up_to(limit), host)?);
        if moves {
            attempt!(self.make_room(fit, up_to(limit), Effort::Utmost, host)?);
        }
        Ok(Placed::Nowhere)
    }

    fn take_placed(&mut self, fit: Fit) -> Placed {
        self.take_anywhere(fit).map_or(Placed::Nowhere, Placed::At)
    }

    /// Places a block in new memory, if there is room under the ceiling.
    fn grow(
        &mut self,
        fit: Fit,
        bounds: Bounds,
        host: &mut dyn Host,
    ) -> Result<Placed, StorageError> {
        let Bounds { high, ceiling, .. } = bounds;
        let room = ceiling.saturating_sub(self.reserved);
        if let Some(growth) = self.arena_growth_for(fit) {
            if growth > room {
                return Ok(Placed::Nowhere);
            }
            // Binding is dear, so each one takes the slack with it, within reason.
            let extra =
                self.slack_over(high).min(high / PAGE_FRACTION + 2 * self.limits.min_page_size);
            let most = self.even_growth(growth, room.min(growth + extra));
            let grown =
                self.grow_arena(most, host)? || (most > growth && self.grow_arena(growth, host)?);
            return Ok(if grown { self.take_placed(fit) } else { Placed::Refused(growth) });
        }
        let room = room.min(self.limits.max_page_size) & !(self.page_unit() - 1);
        if fit.size > room {
            return Ok(Placed::Nowhere);
        }
        let class = self.class_of(fit.size);
        let size = self.page_size(fit.size, room, high);
        let mut page = self.add_page(size, class, host)?;
        let least = fit.size.next_multiple_of(self.page_unit());
        if page.is_none() && size > least {
            page = self.add_page(least, class, host)?;
        }
        Ok(page.map_or(Placed::Refused(least), |page| {
            Placed::At(self.ranges.take_aligned(self.ranges.page(page).first, fit.size, fit.align))
        }))
    }

    /// Releases empty pages until the pool holds at most `target`, and as few bytes as that takes.
    fn release_towards(&mut self, target: u64, host: &mut dyn Host) {
        let mut empty = self.pages_where(|page| page.is_releasable());
        empty.retain(|&page| !self.is_arena(page));
        empty.sort_by_key(|&page| self.ranges.page(page).size);
        while self.reserved > target && !empty.is_empty() {
            let enough =
                empty.partition_point(|&page| self.ranges.page(page).size < self.reserved - target);
            let page = empty.remove(enough.min(empty.len() - 1));
            self.release_page(page, host);
        }
    }

    /// Places a block by moving others.
    fn make_room(
        &mut self,
        fit: Fit,
        bounds: Bounds,
        effort: Effort,
        host: &mut dyn Host,
    ) -> Result<Placed, StorageError> {
        let Bounds { high, ceiling, passing } = bounds;
        let (bytes, visits) = match effort {
            Effort::Thrifty => (self.compact.thrift.bytes(high), self.compact.thrift.visits()),
            Effort::Utmost => (u64::MAX, u64::MAX),
        };
        if visits == 0 {
            return Ok(Placed::Nowhere);
        }
        // More room makes every plan cheaper, but is worth a bind only if it is needed or much.
        let room = ceiling.saturating_sub(self.reserved);
        let room = if effort == Effort::Utmost { room } else { self.even_growth(0, room) };
        let needed =
            self.reserved - self.scratch_size() < self.live + fit.size + self.slack_over(high) / 2;
        if (needed || effort == Effort::Utmost) && !self.grow_arena(room, host)? {
            return Ok(Placed::Refused(room));
        }

        let need = self.ranges.span(fit.size, fit.align);
        if self.clear_window(need, bytes.min(need.saturating_mul(4)), host)? {
            attempt!(self.take_arena_end(fit).map_or_else(|| self.take_placed(fit), Placed::At));
        }
        let target = ceiling.saturating_sub(fit.size);
        let goal = Goal { hole: Some(need), target, least: target, passing };
        let Some(plan) = self.plan_repack(goal, effort).filter(|plan| plan.moved <= bytes) else {
            return Ok(Placed::Nowhere);
        };
        if let Some(bytes) = self.execute(plan, host)? {
            return Ok(Placed::Refused(bytes));
        }
        attempt!(self.take_placed(fit));
        // Since pages are being traded anyway, small empty ones are merged into the new one.
        self.release_towards(ceiling.saturating_sub(high / PAGE_FRACTION), host);
        self.grow(fit, bounds, host)
    }

    /// Tries to hold at most `target`.
    pub(crate) fn shrink_compact(
        &mut self,
        target: u64,
        host: &mut dyn Host,
    ) -> Result<(), StorageError> {
        self.end_round();
        self.release_towards(target, host);
        self.shrink_arena(target, host)?;
        if self.reserved > target && self.live <= target && host.moves() == Moves::Now {
            let passing = host.limit(self.reserved).min(self.reserved);
            let goal = Goal { hole: None, target, least: self.reserved - 1, passing };
            if let Some(plan) = self.plan_repack(goal, Effort::Thrifty) {
                self.execute(plan, host)?;
            }
        }
        if self.reserved > target && host.moves() == Moves::Now {
            self.pack_whole(host)?;
        }
        if self.reserved > target {
            self.release_scratch(host);
        }
        Ok(())
    }

    /// Ends a stretch. If the last two needed far less than the pool holds, it gives the rest back.
    pub(crate) fn age_compact(&mut self, host: &mut dyn Host) -> Result<(), StorageError> {
        let due = self.allocations >= self.compact.stretch_end;
        if due {
            self.compact.stretch_end = self.allocations + STRETCH;
        }
        self.next_maintenance = self.compact.stretch_end;
        if !due {
            return Ok(());
        }
        let peak = self.compact.previous_peak.max(self.recent_peak);
        self.compact.older_peak = self.high();
        self.compact.previous_peak = core::mem::replace(&mut self.recent_peak, self.live);
        let target = self.ceiling_over(peak);
        if self.reserved > target.saturating_add(target / 4) && self.compact.round.is_none() {
            self.compact.older_peak = peak;
            self.shrink_compact(target, host)?;
        }
        Ok(())
    }
}
