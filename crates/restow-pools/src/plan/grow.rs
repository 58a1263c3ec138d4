//! Makes a block larger and keeps its bytes.
//!
//! The block grows at its end. To free the bytes there, an arena is extended, the next blocks move into
//! other holes, or the block slides down with those before it. Or it moves into a larger block.

use alloc::vec::Vec;
use core::ops::RangeInclusive;

use restow_storage::StorageError;

use super::slide::pack;
use crate::backing::Grant;
use crate::fit::Fit;
use crate::host::Moves;
use crate::job::{Job, Ran};
use crate::space::{Block, BlockRow, Draft, PageRow};

/// Adds to a block as many bytes as it can within `added`, and says whether it could. It moves no more than
/// the job allows.
pub(crate) fn grow(
    job: &mut Job<'_>,
    block: BlockRow,
    added: RangeInclusive<u64>,
) -> Result<bool, StorageError> {
    let (least, most) = added.into_inner();
    if job.host.moves() != Moves::Now {
        job.most.moved_bytes = 0;
    }
    // Clearing comes again after the slide, which may leave an arena little enough to add.
    for (slides, wanted) in [(false, most), (false, least), (true, most), (false, least)] {
        if slides && job.space.room_after(block) < least {
            slide_down(job, block, least, most)?;
        }
        if job.space.room_after(block) < least {
            clear_after(job, block, wanted)?;
        }
    }
    let room = job.space.room_after(block);
    if room >= least {
        job.space.lengthen(block, room.min(most));
    }
    Ok(room >= least)
}

/// Moves a block into `target`, a larger block that has not been used, and gives it that size. Says whether
/// it did. Either way `target` is gone.
pub(crate) fn move_into(
    job: &mut Job<'_>,
    block: BlockRow,
    target: BlockRow,
) -> Result<bool, StorageError> {
    let (size, mut draft) = (job.space.block(block).size, Draft::new());
    let rest = job.space.shorten(target, size);
    let added = job.space.block(rest).size;
    job.space.dismiss(target);
    job.space.draft_move(&mut draft, block, target);
    let ran = job.run_draft(draft);
    job.space.unpin(rest);
    let has_moved = ran? == Ran::Landed;
    if has_moved {
        job.space.lengthen(block, added);
    }
    Ok(has_moved)
}

/// Frees the `bytes` after a block, unless more would have to move than the block itself has.
fn clear_after(job: &mut Job<'_>, block: BlockRow, bytes: u64) -> Result<(), StorageError> {
    let own = *job.space.block(block);
    let end = own.end() + bytes;
    let window = |job: &Job<'_>| -> Vec<(BlockRow, Block)> {
        let after = job.space.index.onward(job.space.block(block).next);
        after.take_while(|(_, it)| it.offset < end).map(|(id, it)| (id, *it)).collect()
    };
    let mut in_the_way = window(job);
    in_the_way.retain(|(_, it)| !it.is_hole());
    in_the_way.sort_by_key(|(_, it)| core::cmp::Reverse(it.size));
    let live: u64 = in_the_way.iter().map(|(_, it)| it.size).sum();
    if live > job.left().moved_bytes.min(own.size)
        || in_the_way.iter().any(|(_, it)| it.is_pinned())
    {
        return Ok(());
    }
    // The first try uses the holes that there are. The second makes room for every block at the arena's end.
    for beyond in [0, live] {
        let page = job.space.page(own.page);
        let in_use = page.size - job.space.index.tail(own.page);
        if !extend_to(job, own.page, end.max(in_use) + beyond)? {
            break;
        }
        let holes = window(job).into_iter().filter(|(_, it)| it.is_hole());
        let held: Vec<_> =
            holes.map(|(id, it)| job.space.hold_front(id, it.size.min(end - it.offset))).collect();
        let draft = job.space.draft_into_holes(in_the_way.iter().map(|&(id, _)| id));
        held.into_iter().for_each(|hole| job.space.unpin(hole));
        if let Some(draft) = draft {
            return job.run_draft(draft).map(drop);
        }
    }
    Ok(())
}

/// Makes a page at least `size` bytes long, if it is an arena and the limit allows. Says whether it is.
fn extend_to(job: &mut Job<'_>, page: PageRow, size: u64) -> Result<bool, StorageError> {
    let Job { space, backing, host, .. } = job;
    let Some(missing) = size.checked_sub(space.page(page).size).filter(|&it| it > 0) else {
        return Ok(true);
    };
    let tail = Fit::new(space.index.tail(page) + missing);
    let Some(extension) = backing.extension_for(space, tail).filter(|it| it.is_of(page)) else {
        return Ok(false);
    };
    let limit = host.limit(backing.reserved);
    let room = backing.room_to_extend(limit);
    if extension.least > room {
        return Ok(false);
    }
    let wanted = room.min(extension.least + backing.limits.min_page_size);
    let bytes = backing.even_growth(extension, extension.least, wanted);
    Ok(matches!(backing.extend(space, &mut **host, extension, bytes, limit)?, Grant::Granted(_)))
}

/// Slides a block down with those before it, until up to `most` bytes are free after it. It does so only if
/// that frees `least` bytes, or leaves the block at the end of an arena with no bound on the job's moves.
fn slide_down(
    job: &mut Job<'_>,
    block: BlockRow,
    least: u64,
    most: u64,
) -> Result<(), StorageError> {
    let (space, own) = (&*job.space, job.space.block(block));
    let (mut free, mut live, mut first) = (space.room_after(block), 0, None);
    let is_at_arena_end =
        !job.backing.is_whole(own.page) && own.end() + free == space.page(own.page).size;
    for (id, it) in space.index.backward(block) {
        *if it.is_hole() { &mut free } else { &mut live } += it.size;
        if it.is_pinned() || live > job.left().moved_bytes {
            break;
        }
        first = if it.is_hole() { Some(id) } else { first };
        if free >= most {
            break;
        }
    }
    let helps = free >= least || (is_at_arena_end && job.most.moved_bytes == u64::MAX);
    let Some(first) = first.filter(|_| helps) else { return Ok(()) };
    let slide = pack(space.index.onward(first).take_while(|(_, it)| it.offset <= own.offset));
    job.run_slide(&slide).map(drop)
}
