//! The thorough planner: bin packing over whole pages, in a [dry run](super::dry_run).
//!
//! A plan either *gathers* enough free bytes in one segment, or *retires* pages for the room to add a
//! new one. Nothing moves unless a whole plan is found.

use restow_storage::StorageError;

use super::dry_run::{DryRun, ItemId, Plan};
pub(crate) use super::execute::Executed;
use super::execute::execute;
use super::segment::SegmentId;
use crate::job::Job;

/// Once one way to gather is found, how many more segments are tried for a cheaper one.
const RIVALS: usize = 4;

/// Either a hole, or room for more memory.
pub(crate) struct Goal<'a> {
    /// The size of the hole.
    pub(crate) hole: u64,
    /// The new memory that would do instead.
    pub(crate) growth: u64,
    /// The most that the pool may hold with that memory.
    pub(crate) ceiling: u64,
    /// The most that it may hold on the way there.
    pub(crate) on_the_way: u64,
    /// If there is no way to all of that, a plan that releases this much will do.
    pub(crate) least_release: u64,
    /// New pages are multiples of this power of two.
    pub(crate) granule: u64,
    /// The size of a new page for so many bytes of blocks.
    pub(crate) page_for: &'a dyn Fn(u64) -> u64,
}

/// Finds the cheapest plan that it can within the job's limits, and runs it.
pub(crate) fn repack(job: &mut Job<'_>, goal: &Goal<'_>) -> Result<Executed, StorageError> {
    let mut run = DryRun::new(job.space, job.backing, job.left());
    let gather = plan_gather(&mut run, goal.hole);
    let bound = gather.as_ref().map_or(u64::MAX, |plan| plan.totals.cost());
    let plan = plan_retirements(&mut run, goal, bound).or(gather);
    job.done.visits += run.visits;
    match plan {
        Some(plan) => execute(job, plan),
        None => Ok(Executed::Stopped),
    }
}

/// The cheapest way found to gather `need` bytes in one segment.
fn plan_gather(run: &mut DryRun<'_>, need: u64) -> Option<Plan> {
    let (start, mut best, mut rivals) = (run.mark(), None::<Plan>, 0);
    for segment in run.roomiest(need) {
        if free_up(run, segment, need) {
            run.gather(segment, need);
            let is_best = best.as_ref().is_none_or(|best| run.totals.cost() < best.totals.cost());
            if is_best && !run.moves_too_much() {
                best = Some(run.plan());
            }
        }
        run.rewind(start);
        rivals += usize::from(best.is_some());
        if rivals > RIVALS || run.is_out_of_time() {
            break;
        }
    }
    best
}

/// Empties pages, or swaps them for smaller ones, until the goal's growth fits under its ceiling.
/// Gives up once that costs `bound`.
fn plan_retirements(run: &mut DryRun<'_>, goal: &Goal<'_>, bound: u64) -> Option<Plan> {
    let target = goal.ceiling.saturating_sub(goal.growth);
    let (start, held) = (run.mark(), run.totals.reserved);
    run.totals.added = goal.growth;
    let mut before = u64::MAX;
    while run.totals.reserved < before && run.totals.reserved > target {
        before = run.totals.reserved;
        let pages = run.sparsest_pages();
        // A page that the others can take in costs nothing from the driver, so those go first.
        for most in [0, goal.on_the_way] {
            for &page in &pages {
                if run.totals.reserved <= target
                    || run.totals.cost() >= bound
                    || run.is_out_of_time()
                {
                    break;
                }
                if run.room(page).size > 0 {
                    retire(run, page, most, goal);
                }
            }
        }
    }
    let reached = run.totals.reserved + goal.growth <= goal.ceiling;
    let helps = bound == u64::MAX && held - run.totals.reserved >= goal.least_release;
    let reached = (reached || helps) && run.totals.cost() < bound;
    let plan = reached.then(|| run.plan());
    run.rewind(start);
    plan
}

/// Empties and releases a page, or else changes nothing. What fits nowhere else goes to a new and
/// smaller page, if the pool then holds at most `most`.
fn retire(run: &mut DryRun<'_>, page: SegmentId, most: u64, goal: &Goal<'_>) {
    let (mark, size) = (run.mark(), run.room(page).size);
    let room = most.saturating_sub(run.totals.reserved);
    let next_smaller = (size - 1) & !(goal.granule - 1);
    if run.is_stuck(page, room.min(next_smaller) + 1) {
        return;
    }
    let mut homeless = 0;
    for item in run.contents(page) {
        match run.home_for(item) {
            Some(to) => run.transfer(item, to),
            None => homeless = run.item(item).span.saturating_add(homeless),
        }
        if homeless > room || run.is_out_of_time() {
            return run.rewind(mark);
        }
    }
    if homeless > 0 {
        let smaller = (goal.page_for)(homeless);
        if smaller < homeless || smaller > room || smaller >= size {
            return run.rewind(mark);
        }
        let segment = run.add_page(smaller);
        run.contents(page).into_iter().for_each(|item| run.transfer(item, segment));
    }
    if run.moves_too_much() { run.rewind(mark) } else { run.release(page) }
}

/// Moves items out of a segment until it has `want` free bytes, and says whether it got there.
fn free_up(run: &mut DryRun<'_>, segment: SegmentId, want: u64) -> bool {
    let short = |run: &DryRun<'_>| want.saturating_sub(run.room(segment).unused());
    if short(run) == 0 {
        return true;
    } else if run.is_stuck(segment, run.room(segment).size - want + 1) {
        return false;
    }
    // First the items that do not overshoot, from the largest; then the smallest that is enough.
    let mut enough = None;
    for item in run.contents(segment) {
        if short(run) == 0 || run.is_out_of_time() {
            break;
        } else if run.item(item).size > short(run) {
            enough = Some(item);
        } else {
            rehome(run, item);
        }
    }
    if let Some(item) = enough.filter(|_| short(run) > 0) {
        rehome(run, item);
    }
    short(run) == 0
}

fn rehome(run: &mut DryRun<'_>, item: ItemId) {
    if let Some(to) = run.home_for(item) {
        run.transfer(item, to);
    }
}
