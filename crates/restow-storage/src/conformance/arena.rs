//! Checks of pages that grow and shrink.

use super::rig::{Outcome, Rig, copy};
use crate::StorageError::{BufferTooBig, Invalid, Unsupported};
use crate::{CopyList, Memory, PageId, Storage};

pub(super) fn an_arena_exists_only_where_the_limits_say<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    let page = rig.page(rig.limits.alignment, Memory::Device)?;
    let Some(limits) = rig.limits.arena else {
        refuses!(rig.storage.create_arena(), Unsupported(_), "making an arena");
        refuses!(rig.storage.grow(page, &[rig.limits.alignment]), Unsupported(_), "growing a page");
        refuses!(rig.storage.shrink(page, 0), Unsupported(_), "shrinking a page");
        return Ok(());
    };
    for page in [page, PageId(u64::MAX)] {
        refuses!(
            rig.storage.grow(page, &[limits.block_size]),
            Invalid(_),
            "growing what is no arena"
        );
        refuses!(rig.storage.shrink(page, 0), Invalid(_), "shrinking what is no arena");
    }
    Ok(())
}

pub(super) fn an_arena_keeps_its_bytes_as_it_grows_and_shrinks<S: Storage>(
    rig: &mut Rig<S>,
) -> Outcome {
    let Some(limits) = rig.limits.arena else { return Ok(()) };
    let (block, unit) = (limits.block_size, rig.limits.alignment);
    let (made, outside) = (rig.storage.create_arena()?, rig.filled(2 * unit)?);
    let arena = made.id;
    rig.pages.push(arena);
    ensure!(made.backing.size == 0, "a new arena has memory: {made:?}");
    ensure!(rig.storage.buffer(arena).is_some(), "a new arena has no buffer");
    let address = rig.storage.device_address(arena);
    let ends_at = |rig: &mut Rig<S>, size| {
        let past = CopyList::from_iter([copy((outside, 0), (arena, size), unit)]);
        refuses!(
            rig.queues[0].submit(rig.storage, &past, &[]),
            Invalid(_),
            "a copy past the arena's end"
        );
        rig.verify(0)
    };
    ends_at(rig, 0)?;

    rig.storage.grow(arena, &[block])?;
    rig.fill(arena, 0, block)?;
    rig.storage.grow(arena, &[2 * block, block])?;
    rig.fill(arena, block, 3 * block)?;
    rig.run(&CopyList::from_iter([copy((outside, 0), (arena, block - unit), 2 * unit)]))?;

    let huge = u64::MAX - (block - 1);
    for pieces in [[block, limits.max_size.next_multiple_of(block)], [huge, huge]] {
        refuses!(rig.storage.grow(arena, &pieces), BufferTooBig { .. }, "growing by {pieces:?}");
    }
    for pieces in [[block, 0], [block, block + 1]] {
        refuses!(rig.storage.grow(arena, &pieces), Invalid(_), "growing by {pieces:?}");
    }
    for size in [1, 2 * block, 5 * block] {
        refuses!(
            rig.storage.shrink(arena, size),
            Invalid(_),
            "shrinking to {size}, where no piece starts,"
        );
    }
    ends_at(rig, 4 * block)?;

    rig.storage.shrink(arena, block)?;
    rig.model.entry(arena).or_default().truncate(block as usize);
    ends_at(rig, block)?;
    rig.storage.grow(arena, &[block])?;
    rig.fill(arena, block, block)?;
    ends_at(rig, 2 * block)?;
    ensure!(rig.storage.device_address(arena) == address, "the arena's address changed");

    rig.storage.shrink(arena, 0)?;
    rig.model.remove(&arena);
    ends_at(rig, 0)
}
