//! What the compact policy does when no hole fits: a list of remedies, tried in order.
//!
//! They go from cheap to dear. Memory within the slack comes first, then moves while the credit for
//! them lasts, then memory up to the limit, and last moves at any cost.

use super::growth::{Growth, empty_stragglers};
use super::miss::{Miss, Needs, Outcome, Remedy, Tried};
use super::page_size::smallest_page;
use super::tuning::{
    LAST_RESORT_VISITS, PAGE_SHARE, PAGES_PER_TIGHT_STEP, PARTIAL_GAIN, SLACK_BESIDE_HEADROOM,
    TIGHT_STEPS, WIDE_REACH, WIDE_REACH_PER_BLOCK, WINDOW_COST, share,
};
use crate::job::{Job, Ran, Work};
use crate::plan::slide::pack_every_page;
use crate::plan::window::{Search, open_hole};
use crate::space::{Class, Cut};

/// The remedies of the compact layout.
pub(super) const ON_PAGES: &[Remedy] = &[
    Remedy(Needs::Slack, add_page_of_slots),
    Remedy(Needs::Slack, add_page_within_slack),
    Remedy(Needs::Nothing, use_any_hole),
    Remedy(Needs::Slack, add_tight_page_within_slack),
    Remedy(Needs::Moves, clear_window),
    Remedy(Needs::Moves, clear_wide_window),
    Remedy(Needs::Moves, repack_within_slack),
    Remedy(Needs::Moves, repack_past_slack),
    Remedy(Needs::Limit, add_page_past_slack),
    Remedy(Needs::Limit, add_page_in_place_of_scratch),
    Remedy(Needs::Moves, clear_wide_window_at_any_cost),
    Remedy(Needs::Moves, repack_at_any_cost),
];

/// The remedies of the arena layout. It adds a whole page only where no arena can grow.
pub(super) const ON_ARENAS: &[Remedy] = &[
    Remedy(Needs::Slack, extend_within_slack),
    Remedy(Needs::Slack, add_page_within_slack),
    Remedy(Needs::Moves, take_up_slack),
    Remedy(Needs::Moves, clear_window),
    Remedy(Needs::Moves, clear_wide_window),
    Remedy(Needs::Moves, repack_within_slack),
    Remedy(Needs::Limit, extend_past_slack),
    Remedy(Needs::Limit, add_page_past_slack),
    Remedy(Needs::Moves, extend_to_limit),
    Remedy(Needs::Moves, clear_wide_window_at_any_cost),
    Remedy(Needs::Moves, repack_at_any_cost),
    Remedy(Needs::Moves, pack_everything),
];

/// For a request that keeps growing: see [`growth`](super::growth).
fn add_page_of_slots(miss: &mut Miss<'_, '_>) -> Tried {
    let is_large =
        miss.page.class == Class::Large && miss.job.space.span(miss.fit) == miss.fit.size;
    let growth =
        is_large.then(|| Growth::of(miss.job, &miss.bounds, miss.fit.size, miss.freed)).flatten();
    if let Some(growth) = growth {
        // A page of slots is no larger than the slack, so that there is always room to replace it.
        let (bounds, slack) = (miss.bounds, miss.bounds.slack_without_headroom());
        let wanted =
            share(bounds.peak, bounds.slack_share.min(PAGE_SHARE)).max(bounds.least_slack / 2);
        miss.page = miss.page.of_slots(growth.slots, wanted);
        miss.bounds.slack = bounds.slack.max(share(slack, SLACK_BESIDE_HEADROOM) + growth.headroom);
        growth.retire_outgrown_pages(miss.job);
    } else if !matches!(miss.page.cut, Cut::Slots(_)) {
        return Ok(Outcome::NoHelp);
    }
    if miss.allowed() == Needs::Moves {
        let target = miss.top().saturating_sub(miss.page.wanted);
        empty_stragglers(miss.job, target)?;
    }
    miss.add_page(miss.top(), miss.page.least)
}

fn add_page_within_slack(miss: &mut Miss<'_, '_>) -> Tried {
    if miss.is_cramped() {
        Ok(Outcome::NoHelp)
    } else {
        miss.add_page(miss.ceiling(), miss.page.least)
    }
}

/// A run of large requests of unlike sizes wastes the tail of every page that is cut for several, and
/// the slack soon has no room for such a page. A page of just the request's size wastes nothing.
fn add_tight_page_within_slack(miss: &mut Miss<'_, '_>) -> Tried {
    let Job { space, backing, .. } = &*miss.job;
    let by_count = (space.index.page_count() as u64 / PAGES_PER_TIGHT_STEP).clamp(1, TIGHT_STEPS);
    let least = (by_count * smallest_page(backing, &miss.bounds))
        .max(backing.least_allocation(space, miss.bounds.limit));
    if miss.fit.size < least || miss.freed >= miss.fit.size {
        return Ok(Outcome::NoHelp);
    }
    let tight = miss.page.rounded(miss.fit.size);
    miss.add_page(miss.ceiling().min(miss.job.reserved() + tight), tight)
}

/// Takes a hole in a page of another class, or in one that is outgrown.
fn use_any_hole(miss: &mut Miss<'_, '_>) -> Tried {
    Ok(miss.take_any_hole())
}

/// The quick planner.
fn clear_window(miss: &mut Miss<'_, '_>) -> Tried {
    let (need, left) = (miss.job.space.span(miss.fit), miss.job.left());
    let most = left.moved_bytes.min(need.saturating_mul(WINDOW_COST));
    open_and_place(miss, Search::quick(need, most))
}

/// Stands in for the thorough planner where the request cannot pay for a walk over the pool.
fn clear_wide_window(miss: &mut Miss<'_, '_>) -> Tried {
    if miss.may_walk_the_pool() {
        return Ok(Outcome::NoHelp);
    }
    let (need, most) = (miss.job.space.span(miss.fit), miss.job.left().moved_bytes);
    open_and_place(miss, Search::wide(need, most, wide_reach(miss)))
}

/// Reaches further each time, so that its work follows the window that it finds.
fn clear_wide_window_at_any_cost(miss: &mut Miss<'_, '_>) -> Tried {
    let (need, mut reach) = (miss.job.space.span(miss.fit), wide_reach(miss));
    miss.job.most = Work::UNLIMITED;
    while !miss.may_walk_the_pool() && reach < miss.job.space.index.block_count() {
        match open_and_place(miss, Search::wide(need, u64::MAX, reach))? {
            Outcome::NoHelp => reach *= 4,
            outcome => return Ok(outcome),
        }
    }
    Ok(Outcome::NoHelp)
}

fn wide_reach(miss: &Miss<'_, '_>) -> usize {
    let mean_size = miss.job.reserved() / miss.job.space.index.block_count().max(1) as u64;
    let blocks = (miss.fit.size / mean_size.max(1)).min(1 << 24) as usize;
    WIDE_REACH + WIDE_REACH_PER_BLOCK * blocks
}

fn open_and_place(miss: &mut Miss<'_, '_>, search: Search) -> Tried {
    if miss.job.left().visits == 0 || open_hole(miss.job, search)? != Ran::Landed {
        return Ok(Outcome::NoHelp);
    }
    // At an arena's very end, the rest of the hole lies below the block, and joins the next range
    // that is freed. Blocks that keep growing then do not need a slide each time.
    let Job { space, backing, .. } = &mut *miss.job;
    let at_end = backing.arena_pages().find_map(|page| space.take_end_of(page, miss.fit));
    Ok(at_end.map_or_else(|| miss.take_any_hole(), Outcome::Placed))
}

/// The thorough planner.
fn repack_within_slack(miss: &mut Miss<'_, '_>) -> Tried {
    if !miss.may_walk_the_pool() {
        return Ok(Outcome::NoHelp);
    }
    miss.repack_and_place(miss.ceiling(), miss.top(), miss.page.least, u64::MAX)
}

/// The pool is about to pass its slack by a page. That much room for a moment may let ill-fitting
/// pages be swapped, where a page added for good would leave the next request as stuck.
fn repack_past_slack(miss: &mut Miss<'_, '_>) -> Tried {
    if !miss.may_walk_the_pool() {
        return Ok(Outcome::NoHelp);
    }
    let on_the_way = (miss.job.reserved() + miss.page.least).min(miss.usable());
    miss.repack_and_place(
        miss.ceiling(),
        on_the_way.max(miss.top()),
        miss.page.least,
        share(miss.page.least, PARTIAL_GAIN).max(1),
    )
}

fn add_page_past_slack(miss: &mut Miss<'_, '_>) -> Tried {
    let ceiling = miss.ceiling();
    miss.job.release_pages_towards(ceiling.saturating_sub(miss.page.least));
    miss.add_page(miss.overshoot(miss.page.least).max(ceiling), miss.tight_page())
}

fn add_page_in_place_of_scratch(miss: &mut Miss<'_, '_>) -> Tried {
    if miss.room_under(miss.bounds.limit) + miss.job.backing.scratch_size() >= miss.tight_page() {
        miss.job.release_scratch();
    }
    miss.add_page(miss.bounds.limit, miss.tight_page())
}

fn repack_at_any_cost(miss: &mut Miss<'_, '_>) -> Tried {
    let visits =
        miss.job.done.visits + LAST_RESORT_VISITS + 16 * miss.job.space.index.block_count() as u64;
    miss.job.most = Work { visits, ..Work::UNLIMITED };
    miss.repack_and_place(miss.usable(), miss.usable(), miss.tight_page(), u64::MAX)
}

fn extend_within_slack(miss: &mut Miss<'_, '_>) -> Tried {
    miss.extend_and_place(miss.ceiling())
}

/// Free bytes make every plan cheaper, so an arena takes its slack before it moves.
fn take_up_slack(miss: &mut Miss<'_, '_>) -> Tried {
    let Some(extension) = miss.extension() else { return Ok(Outcome::NoHelp) };
    let bytes = miss.job.backing.even_growth(extension, 0, miss.room_under(miss.ceiling()));
    miss.extend(extension, bytes)
}

fn extend_past_slack(miss: &mut Miss<'_, '_>) -> Tried {
    let Some(extension) = miss.extension() else { return Ok(Outcome::NoHelp) };
    miss.extend_and_place(miss.overshoot(extension.least))
}

/// Gives the planner all the free bytes that there can be.
fn extend_to_limit(miss: &mut Miss<'_, '_>) -> Tried {
    let Some(extension) = miss.extension() else { return Ok(Outcome::NoHelp) };
    let room = miss.room_under(miss.usable());
    miss.extend(extension, miss.job.backing.even_growth(extension, room, room))
}

/// Slides every arena together and returns all their ends, so that any one of them can have the room.
fn pack_everything(miss: &mut Miss<'_, '_>) -> Tried {
    miss.job.most = Work::UNLIMITED;
    pack_every_page(miss.job, u64::MAX)?;
    if let Outcome::Placed(block) = miss.take_any_hole() {
        return Ok(Outcome::Placed(block));
    }
    miss.job.trim()?;
    miss.grow_and_place(miss.usable(), miss.tight_page())
}
