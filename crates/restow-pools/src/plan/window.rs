//! The quick planner: opens a hole by clearing or sliding a short run of neighbouring blocks.
//!
//! It looks only around the largest holes, and only as far as its bound on bytes allows. So its
//! time follows the size of the request, and not the number of live blocks.

use alloc::vec::Vec;
use core::cmp::Reverse;
use core::ops::Range;

use restow_storage::StorageError;

use super::slide::{Stretch, Window, cheapest, cheapest_slide};
use crate::job::{Job, Ran};
use crate::space::{Block, BlockRow, Class, Draft, PageRow, Space};

/// How many of the largest holes are looked around, and how many are passed over to find those.
const SEEDS: usize = 12;
const SEED_SEARCH: usize = 96;
/// About as many blocks as a core's own cache holds. Among more, each visit misses the cache, and
/// there are holes for almost any window, so fewer seeds are tried.
const CACHED_BLOCKS: usize = 8192;
/// How many blocks a quick search visits on each side of a seed.
const REACH: usize = 512;
/// Most seeds have no more blocks and holes than this within reach.
const USUAL_STRETCHES: usize = 40;
/// How many windows are tried before a slide.
const TRIES: usize = 6;

/// What to look for, and how far.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Search {
    /// The size of the hole.
    need: u64,
    /// The most bytes to move.
    most: u64,
    /// The most blocks to visit on each side of a seed.
    reach: usize,
}

impl Search {
    pub(crate) fn quick(need: u64, most: u64) -> Self {
        Self { need, most, reach: REACH }
    }

    pub(crate) fn wide(need: u64, most: u64, reach: usize) -> Self {
        Self { need, most, reach }
    }
}

/// What the search found: windows whose blocks may fit other holes, and the cheapest one to slide.
struct Survey {
    to_clear: Vec<Window>,
    to_slide: Option<Window>,
    visits: u64,
}

/// Opens a hole, if the search finds a way.
pub(crate) fn open_hole(job: &mut Job<'_>, search: Search) -> Result<Ran, StorageError> {
    let Survey { mut to_clear, to_slide, visits } = match search.reach > REACH {
        true => survey(job.space, search, scattered_holes(job.space)),
        false => survey(job.space, search, largest_holes(job.space)),
    };
    let most = search.most;
    job.done.visits += visits;
    to_clear.sort_by_key(|window| window.live);
    // A slide copies some bytes twice and has many waves, so clearing may cost half as much again.
    let bound = to_slide.map_or(most, |slide| most.min(slide.live + slide.live / 2));
    for &window in to_clear.iter().take(TRIES).filter(|window| window.live <= bound) {
        if let Some(draft) = clear(job, window) {
            return job.run_draft(draft);
        }
    }
    to_slide.map_or(Ok(Ran::Stopped), |window| window.slide(job))
}

fn largest_holes(space: &Space) -> impl Iterator<Item = BlockRow> {
    Class::OPEN.into_iter().flat_map(|class| space.index.holes_by_size(class).take(SEED_SEARCH))
}

/// A few of the largest holes, and then holes of all sizes. The largest are often left over from
/// earlier windows, with no others near.
fn scattered_holes(space: &Space) -> impl Iterator<Item = BlockRow> {
    let holes = Class::OPEN.into_iter().flat_map(|class| space.index.holes_of_each_size(class));
    let holes: Vec<_> = holes.collect();
    let step = holes.len() / SEEDS + 1;
    largest_holes(space).take(SEEDS / 4).chain(holes.into_iter().step_by(step).rev())
}

fn survey(space: &Space, search: Search, seeds: impl Iterator<Item = BlockRow>) -> Survey {
    let Search { need, most, .. } = search;
    let largest =
        Class::OPEN.into_iter().filter_map(|class| space.index.holes_by_size(class).next());
    let largest = largest.map(|hole| space.block(hole).size).max().unwrap_or(0);
    let enough = (SEEDS * CACHED_BLOCKS / space.index.block_count().max(1)).clamp(1, SEEDS);

    let mut survey = Survey { to_clear: Vec::with_capacity(SEEDS), to_slide: None, visits: 0 };
    let mut around = Vec::with_capacity(USUAL_STRETCHES);
    let mut seen = Vec::<(PageRow, Range<u64>)>::with_capacity(SEEDS);
    for seed in seeds {
        let &Block { page, offset, .. } = space.block(seed);
        let is_seen = seen.iter().any(|(other, range)| *other == page && range.contains(&offset));
        if is_seen || space.page(page).size < need {
            continue;
        }
        let most = survey.to_slide.map_or(most, |slide| most.min(2 * slide.live));
        read_around(space, seed, Search { most, ..search }, &mut around);
        survey.visits += around.len() as u64;
        let free: u64 = around.iter().map(|it| if it.is_hole { it.size } else { 0 }).sum();

        // A block that is larger than every hole has nowhere to go.
        let clearable = around.split(|it| !it.is_hole && it.size > largest);
        let windows = clearable.filter_map(|run| cheapest(run, need, |it| it.size as i64));
        survey.to_clear.extend(windows.min_by_key(|window| window.live));
        let slide = (free >= need).then(|| cheapest_slide(&around, need)).flatten();
        let slide = slide.filter(|window| window.live <= most);
        survey.to_slide = survey.to_slide.into_iter().chain(slide).min_by_key(|it| it.live);

        let [first, last] = [around[0], around[around.len() - 1]].map(|it| space.block(it.block));
        seen.push((page, first.offset..last.end()));
        if seen.len() == SEEDS || (seen.len() >= enough && !survey.to_clear.is_empty()) {
            break;
        }
    }
    survey
}

/// Reads each way from a hole, up to a pinned block, `need` free bytes or `most` live ones.
fn read_around(space: &Space, seed: BlockRow, search: Search, around: &mut Vec<Stretch>) {
    let Search { need, most, reach } = search;
    let &Block { size, prev, next, .. } = space.block(seed);
    let within_reach = || {
        let (mut free, mut live) = (size, 0);
        move |&(_, block): &(BlockRow, &Block)| {
            let wanted = free < need && !block.is_pinned();
            *if block.is_hole() { &mut free } else { &mut live } += block.size;
            wanted && live <= most
        }
    };
    let stretch = |block| Stretch::of(space, block);
    around.clear();
    around.extend(space.index.backward(prev).take(reach).take_while(within_reach()).map(stretch));
    around.reverse();
    around.push(Stretch::of(space, (seed, space.block(seed))));
    around.extend(space.index.onward(next).take(reach).take_while(within_reach()).map(stretch));
}

/// Finds a hole outside the window for each of its blocks.
fn clear(job: &mut Job<'_>, window: Window) -> Option<Draft> {
    let space = &mut *job.space;
    let inside = window.blocks(space).map(|block| Stretch::of(space, block));
    let (holes, mut blocks): (Vec<Stretch>, Vec<Stretch>) = inside.partition(|it| it.is_hole);
    job.done.visits += 4 * (holes.len() + blocks.len()) as u64;
    blocks.sort_by_key(|it| Reverse(it.size));

    let held: Vec<_> = holes.iter().map(|hole| space.hold_front(hole.block, hole.size)).collect();
    let draft = space.draft_into_holes(blocks.iter().map(|it| it.block));
    held.into_iter().for_each(|hole| space.unpin(hole));
    draft
}
