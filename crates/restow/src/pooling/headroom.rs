//! Headroom: the bytes that a growing allocation's block has beyond its size.
//!
//! Pools count it as used, so that packing does not take it away between two steps. It is given up before
//! anything is spilled, parked or refused for want of room, and at a cleanup.

use restow_storage::Storage;

use crate::records::{Core, Record, Slot, flag};

/// Headroom is for this many more steps like the last, so that one step in as many copies.
const STEPS: u64 = 32;
/// It is at most this fraction of the size.
const SIZE_FRACTION: u64 = 3;

/// The headroom for an allocation that grows to `size`.
pub(crate) fn for_step<S: Storage>(core: &Core<S>, record: &Record, size: u64) -> u64 {
    let (step, live) = (size - record.size, core.tallies.live().bytes - core.tallies.parked());
    let Some(pool) = core.pools.get(record.pool).filter(|_| step <= size / SIZE_FRACTION) else {
        return 0;
    };
    // Near the limit, the headroom of all allocations would take half of the free bytes. A manager that is
    // spilling makes room instead.
    let limit = core.pages.account(record.pool).reserved.saturating_add(core.room_on_device());
    let free = limit.saturating_sub(live + step);
    let share = (free as f64 / 2.0 * record.size as f64 / live as f64) as u64;
    let share = if core.tallies.parked() > 0 { u64::MAX } else { share };
    step.saturating_mul(STEPS).min(size / SIZE_FRACTION).min(share).min(pool.max_size() - size)
}

/// Whether the limit, and no other bound, cuts the headroom of a small `step` down to `bytes`.
pub(crate) fn is_short(bytes: u64, step: u64, size: u64) -> bool {
    step <= size / SIZE_FRACTION && bytes < step.saturating_mul(STEPS).min(size / SIZE_FRACTION)
}

/// Cuts an allocation's block to its size. Says whether that freed anything.
pub(crate) fn cut<S: Storage>(core: &mut Core<S>, slot: Slot) -> bool {
    let record = core.table.live_record(slot).filter(|record| !record.has(flag::MOVING));
    let Some(&Record { pool, block: Some(block), size, .. }) = record else { return false };
    let freed = core.pools.of(pool).shrink(block, size);
    freed.inspect(|&range| core.note_freed(range, core.table.stamps(slot).clone())).is_some()
}

/// Frees all headroom, and says whether there was any.
pub(crate) fn give_up<S: Storage>(core: &mut Core<S>) -> bool {
    let mut has_freed = false;
    for slot in core::mem::take(&mut core.headroom) {
        has_freed |= cut(core, slot);
        // A recorded move of the whole block has yet to end.
        if core.table.live_record(slot).is_some_and(|record| record.has(flag::MOVING)) {
            core.headroom.insert(slot);
        }
    }
    has_freed
}
