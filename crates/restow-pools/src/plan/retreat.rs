//! The retreat: gives back a little of a large pool, at a cost that follows the bytes given back.
//!
//! It picks the *ground* to give up: whole pages and the ends of arenas, those with the fewest live
//! bytes for what they return. The blocks there move into holes elsewhere, and nothing else moves except
//! to open a hole at a small multiple of its size. A pinned block keeps all of an arena below it, so
//! that is never ground.

use alloc::vec::Vec;
use core::cmp::Reverse;

use restow_storage::StorageError;

use super::window::{Search, open_hole};
use crate::backing::Backing;
use crate::host::Moves;
use crate::job::{Job, Ran};
use crate::space::{Block, BlockRow, Draft, PageRow, Space};

/// Opening a hole for a block moves at most this many times its size.
const OPENING_COST: u64 = 4;
/// The search for holes to open ends after this many failures, since the rest would fail alike.
const FAILED_OPENINGS: usize = 8;

/// The part of a page from an offset to its end.
#[derive(Clone, Copy, Debug)]
struct Ground {
    page: PageRow,
    start: u64,
}

impl Ground {
    /// The blocks and holes that reach into it, from the last.
    fn blocks(self, space: &Space) -> impl Iterator<Item = (BlockRow, &Block)> {
        let blocks = space.index.backward(space.page(self.page).last);
        blocks.take_while(move |(_, block)| block.end() > self.start)
    }

    fn size(self, space: &Space) -> u64 {
        space.page(self.page).size - self.start
    }
}

/// Gives back memory until the pool holds at most `target`, as far as that is cheap. Returns the blocks
/// that found no other place: the memory can go back once they are gone.
pub(crate) fn retreat(job: &mut Job<'_>, target: u64) -> Result<Vec<BlockRow>, StorageError> {
    job.release_towards(target)?;
    let ground = choose_ground(job, job.reserved().saturating_sub(target));
    let inside = ground.iter().flat_map(|it| it.blocks(job.space));
    let mut blocks: Vec<_> = inside.filter(|(_, it)| !it.is_hole()).map(|(id, _)| id).collect();
    if job.host.moves() == Moves::Now && !blocks.is_empty() {
        evacuate(job, &ground, &mut blocks)?;
        let is_inside = |block: &Block| {
            let found = ground.binary_search_by_key(&block.page, |it| it.page);
            found.is_ok_and(|index| block.end() > ground[index].start)
        };
        blocks.retain(|&block| is_inside(job.space.block(block)));
        job.release_towards(target)?;
    }
    if blocks.is_empty() && job.reserved() > target {
        job.release_scratch();
    }
    Ok(blocks)
}

/// Whether any ground could be given up.
pub(crate) fn has_ground(space: &Space, backing: &Backing) -> bool {
    space.index.all_pages().any(|(page, _)| ground_in(space, backing, page, 1).is_some())
}

/// The cheapest ground that comes to `bytes`, or else all that there is. It is in order of page.
fn choose_ground(job: &Job<'_>, mut bytes: u64) -> Vec<Ground> {
    let space = &*job.space;
    let mut pages = space.pages_where(|_, _| bytes > 0);
    pages.sort_by_cached_key(|&page| {
        let ground = ground_in(space, job.backing, page, bytes)?;
        let live = match job.backing.is_whole(page) {
            true => space.page(page).used(),
            false => {
                ground.blocks(space).filter(|(_, it)| !it.is_hole()).map(|(_, it)| it.size).sum()
            }
        };
        Some((u128::from(live) << 16) / u128::from(ground.size(space).min(bytes)))
    });
    let mut chosen = Vec::new();
    for page in pages {
        if bytes > 0
            && let Some(ground) = ground_in(space, job.backing, page, bytes)
        {
            bytes = bytes.saturating_sub(ground.size(space));
            chosen.push(ground);
        }
    }
    chosen.sort_unstable_by_key(|ground| ground.page);
    chosen
}

/// The least of a page to give up for `bytes`, or as much as its pinned blocks allow.
fn ground_in(space: &Space, backing: &Backing, page: PageRow, bytes: u64) -> Option<Ground> {
    let record = Some(space.page(page)).filter(|record| record.guards == 0)?;
    let Some(pieces) = backing.piece_starts(page) else {
        return record.is_loose().then_some(Ground { page, start: 0 });
    };
    let enough = pieces.partition_point(|&start| start <= record.size.saturating_sub(bytes));
    let wanted = Ground { page, start: pieces[enough.checked_sub(1)?] };
    let pinned = wanted.blocks(space).find(|(_, block)| block.is_pinned());
    let lowest = pinned.map_or(wanted.start, |(_, block)| block.end());
    let start = *pieces.get(pieces.partition_point(|&start| start < lowest))?;
    Some(Ground { page, start })
}

/// Moves as many of `blocks` off the ground as find a place.
fn evacuate(
    job: &mut Job<'_>,
    ground: &[Ground],
    blocks: &mut [BlockRow],
) -> Result<(), StorageError> {
    // While the ground's holes are held and its blocks pinned, no search finds a place there.
    let mut held = Vec::new();
    for &Ground { page, start } in ground {
        let holes = Ground { page, start }.blocks(job.space).filter(|(_, it)| it.is_hole());
        let holes: Vec<_> = holes.map(|(id, it)| (id, it.offset.max(start), it.end())).collect();
        for (hole, start, end) in holes {
            let block = job.space.take_part(hole, start, end - start);
            held.push(job.space.hold(block));
        }
    }
    blocks.iter().for_each(|&block| job.space.pin(block));
    blocks.sort_by_key(|&block| Reverse(job.space.block(block).size));

    let mut draft = Draft::new();
    let planned = plan_moves(job, blocks, &mut draft);
    blocks.iter().chain(&held).for_each(|&block| job.space.unpin(block));
    match planned {
        Ok(()) => job.run_draft(draft).map(drop),
        Err(error) => {
            job.space.retract(&mut draft, 0);
            Err(error)
        }
    }
}

/// Finds each block a hole. One that it has to open is opened at once, by moves of other blocks.
fn plan_moves(
    job: &mut Job<'_>,
    blocks: &[BlockRow],
    draft: &mut Draft,
) -> Result<(), StorageError> {
    let mut failures = 0;
    for &block in blocks {
        let fit = job.space.fit_of(block);
        let mut target = job.space.take_anywhere(fit);
        if target.is_none() && failures < FAILED_OPENINGS {
            let need = job.space.span(fit);
            match open_hole(job, Search::quick(need, need.saturating_mul(OPENING_COST)))? {
                Ran::Landed => target = job.space.take_anywhere(fit),
                _ => failures += 1,
            }
        }
        if let Some(target) = target {
            job.space.draft_move(draft, block, target);
        }
    }
    Ok(())
}
