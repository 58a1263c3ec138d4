//! Checks of limits, of requests, and of the pages that they give.

use alloc::vec::Vec;

use super::rig::{Outcome, Rig};
use crate::StorageError::{BufferTooBig, Invalid, OutOfMemory};
use crate::{Memory, Page, PageId, PageRequest, Storage};

pub(super) const KINDS: [Memory; 4] =
    [Memory::Device, Memory::Upload, Memory::Readback, Memory::Uniform];

pub(super) fn limits_agree_with_each_other<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    let limits = &rig.limits;
    let arena_agrees = limits.arena.is_none_or(|arena| {
        arena.block_size.is_power_of_two()
            && (limits.alignment..=arena.max_size).contains(&arena.block_size)
    });
    let agree = limits.alignment.is_power_of_two()
        && limits.copy_alignment.is_power_of_two()
        && (limits.copy_alignment..=limits.max_page_size).contains(&limits.alignment);
    ensure!(agree && arena_agrees, "the limits break their own rules: {limits:?}");
    Ok(())
}

pub(super) fn ids_are_never_reused<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    let size = 3 * rig.limits.alignment;
    let mut seen: Vec<Page> = Vec::new();
    let kept = rig.filled(size)?;
    for memory in KINDS.into_iter().chain(KINDS) {
        let page = rig.allocate(PageRequest::new(size, memory))?;
        let Page { id, backing } = page;
        let known = |old: &Page| old.id == id || old.backing.id == backing.id;
        ensure!(id != kept && !seen.iter().any(known), "{page:?} reuses an id");
        ensure!(
            backing.offset == 0 && backing.size >= size,
            "{page:?} lacks {size} bytes of its own"
        );
        ensure!(rig.storage.buffer(id).is_some(), "{page:?} has no buffer");
        rig.storage.release(id);
        ensure!(rig.storage.buffer(id).is_none(), "{page:?} has a buffer after its release");
        ensure!(
            rig.storage.device_address(id).is_none(),
            "{page:?} has an address after its release"
        );
        rig.storage.release(id);
        seen.push(page);
    }
    rig.storage.release(PageId(u64::MAX));
    rig.verify(0)
}

pub(super) fn bad_sizes_are_refused<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    let (alignment, largest) = (rig.limits.alignment, rig.limits.max_page_size);
    let just_over = (largest - largest % alignment).saturating_add(alignment);
    for memory in KINDS {
        let mut ask = |size| rig.allocate(PageRequest::new(size, memory));
        refuses!(ask(0), Invalid(_), "a page of 0 bytes");
        if alignment > 1 {
            refuses!(ask(alignment + 1), Invalid(_), "a page of an unaligned size");
        }
        for size in [just_over, u64::MAX - (alignment - 1), u64::MAX] {
            if size > largest {
                refuses!(ask(size), BufferTooBig { .. }, "a page of {size} bytes");
            }
        }
        ask(alignment)?;
    }
    Ok(())
}

pub(super) fn no_more_than_the_room_is_taken<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    let size = 4 * rig.limits.alignment;
    let own = PageRequest::new(size, Memory::Device);
    refuses!(
        rig.allocate(PageRequest { room: size - 1, ..own }),
        OutOfMemory,
        "a page over its room"
    );
    // The driver may round a size up, so ask it what this one takes.
    let room = rig.allocate(own)?.backing.size;
    for may_share in [false, true] {
        let page = rig.allocate(PageRequest { room, may_share, ..own })?;
        ensure!(page.backing.size <= room, "{page:?} takes more than its room of {room}");
    }
    Ok(())
}

pub(super) fn the_count_of_allocations_is_enforced<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    // Vulkan's guaranteed count. Reaching a much larger one would take too long.
    if rig.limits.max_driver_allocations > 4096 {
        return Ok(());
    }
    let request = PageRequest::new(rig.limits.alignment, Memory::Device);
    let all =
        (0..=rig.limits.max_driver_allocations).try_for_each(|_| rig.allocate(request).map(drop));
    refuses!(all, OutOfMemory, "one allocation more than the limit");
    if let Some(page) = rig.pages.pop() {
        rig.storage.release(page);
    }
    rig.allocate(request)?;
    Ok(())
}

pub(super) fn shared_pages_keep_their_own_bytes<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    let mut held: Vec<(Page, u64)> = Vec::new();
    for (turn, units) in [3, 1, 5, 2, 1, 4, 1].into_iter().enumerate() {
        let size = units * rig.limits.alignment;
        let page = rig
            .allocate(PageRequest { may_share: true, ..PageRequest::new(size, Memory::Device) })?;
        let (start, end) = (page.backing.offset, page.backing.offset.saturating_add(size));
        ensure!(end <= page.backing.size, "{page:?} of {size} bytes leaves its driver allocation");
        for (other, other_size) in
            held.iter().filter(|(other, _)| other.backing.id == page.backing.id)
        {
            let apart = end <= other.backing.offset || other.backing.offset + other_size <= start;
            ensure!(
                apart && other.backing.size == page.backing.size,
                "{page:?} clashes with {other:?}"
            );
        }
        rig.fill(page.id, 0, size)?;
        held.push((page, size));
        // Releasing some leaves holes for the next ones.
        if turn % 2 == 1 {
            let (oldest, _) = held.remove(0);
            rig.model.remove(&oldest.id);
            rig.storage.release(oldest.id);
        }
    }
    rig.verify(0)
}
