//! The room on the device and on the host, in the policy's terms, and whether a new allocation may take any.

use restow_residency::{Hold, Key, Residency, Room, Status};
use restow_storage::Storage;

use crate::records::{Core, RESERVE, Slot};
use crate::swapping::{Swap, Swapper};
use crate::{Layout, PoolKind};

/// The compact layout may lose this fraction of its memory at the ends of pages, which is its slack. A trade
/// could win that back, but not while the host is full.
const PAGE_ENDS_FRACTION: u64 = 25;
/// A driver that rounds pages up wastes part of a granule on each. With room for this many granules on the host,
/// shared pages can be large enough for that waste to stay within the slack.
const SPARE_GRANULES: u64 = 3 * PAGE_ENDS_FRACTION;

/// A small budget keeps only this fraction free for moves. The whole reserve would add a tenth to its traffic,
/// and a request that needs more room than this spills more.
const MOVING_FRACTION: u64 = 256;

/// A merged page holds this many of the request that found no hole, so its end wastes about 3%.
const REQUESTS_PER_MERGED_PAGE: u64 = 16;
/// It is at most this fraction of the device, since as much must first leave to make room for it.
const MERGED_PAGE_FRACTION: u64 = 3;

/// The device's figures, as the policy wants them.
pub(crate) fn figures<S: Storage>(core: &Core<S>, swap: &Swap<S>) -> Room {
    let account = core.pages.account(PoolKind::Device);
    let estimate = account.reserved.saturating_add(core.estimate_for(PoolKind::Device));
    figures_within(core, swap, estimate.min(account.cap.unwrap_or(u64::MAX)))
}

/// The same for a given limit, which spares a call to the driver.
pub(crate) fn figures_within<S: Storage>(core: &Core<S>, swap: &Swap<S>, limit: u64) -> Room {
    Room {
        limit,
        reserve: RESERVE.min(limit / MOVING_FRACTION) + swap.scratch.bytes,
        used: core.pools.budgeted().map(|(_, pool)| pool.used_bytes()).sum(),
        packed: core.packed.tally.bytes,
        on_host: core.tallies.parked() - core.packed.spared_bytes,
        moved: core.tallies.moved_bytes,
        overlaps_copies: !swap.link.queues.is_empty(),
    }
}

/// Makes a merge of the small pages due, if a request of `size` found no hole although their ends add up to
/// one. Pages are cut for whole numbers of plain allocations, so packed copies fit them badly.
pub(super) fn note_idle_page_ends<S: Storage>(swapper: &mut Swapper<S>, size: u64) {
    let Swapper { core, swap, .. } = swapper;
    let pool = core.pools.device();
    let largest = pool.max_size().min(pool.reserved_bytes() / MERGED_PAGE_FRACTION);
    let page_size = size.saturating_mul(REQUESTS_PER_MERGED_PAGE).min(largest);
    if core.config.layout == Layout::Compact
        && swap.measures.has_packed
        && core.tallies.crossed_bytes >= swap.merging.not_before
        && pool.idle_in_small_pages(page_size) >= size
    {
        swap.merging.page_size.get_or_insert(page_size);
    }
}

/// What keeps an allocation on the device.
pub(crate) fn hold_on<S: Storage>(core: &Core<S>, slot: Slot) -> Hold {
    match core.table.record(slot) {
        record if record.is_fixed() => Hold::Lasting,
        // The end of the last operation that keeps it tells the policy.
        record if record.keepers > 0 => Hold::UntilReleased,
        _ if core.is_in_open_batch(slot) => Hold::Brief,
        _ => Hold::None,
    }
}

/// Puts a question to the policy, with a function that tells it the status of any allocation.
pub(crate) fn ask<S: Storage, R>(
    core: &mut Core<S>,
    question: impl FnOnce(&mut Residency, &dyn Fn(Key) -> Status) -> R,
) -> R {
    core.start_tracking();
    let mut policy = core.policy.take().expect("tracking has started");
    let answer = question(&mut policy, &|Key(row)| Status {
        standing: core.packed.standing(Slot(row), core.table.record(Slot(row))),
        hold: hold_on(core, Slot(row)),
    });
    core.policy = Some(policy);
    answer
}

/// How many more bytes the host can take and keep its room to swap, if an allocation of `new` bytes were
/// added. Only the compact layout needs that room on the host: in an arena, any free bytes can be joined.
///
/// The room is for the two largest allocations, and with `keeps_page` for emptying any shared page too.
pub(crate) fn spare_on_host<S: Storage>(core: &Core<S>, new: u64, keeps_page: bool) -> u64 {
    let policy = core.policy.as_ref().filter(|_| core.config.layout == Layout::Compact);
    let (Some(policy), room) = (policy, core.room_on_host()) else { return u64::MAX };
    let shared = core.pools.device().pages().filter(|it| it.is_open && it.used_bytes <= room);
    let page = shared.map(|page| page.size).max().filter(|_| keeps_page).unwrap_or(0);
    room.saturating_sub(policy.room_to_swap(new.max(page)))
}

/// Whether an allocation of `size` may take the place of one of `old` bytes, as far as the room to swap goes.
pub(crate) fn admits<S: Storage>(swapper: &mut Swapper<S>, size: u64, old: u64) -> bool {
    let Swapper { core, swap, call } = swapper;
    let (mut room, old) = (figures(core, swap), core.padded(old));
    let admits = room.fits_everything(core.padded(size) - old) || {
        core.start_tracking();
        room.limit = room.limit.saturating_add(old);
        leaves_room_to_swap(core, room, size)
    };
    call.host_is_full |= !admits;
    admits
}

/// Whether a new allocation may take a hole without asking the policy. It must leave the room to pack into.
#[inline]
pub(crate) fn may_take_a_hole<S: Storage>(core: &Core<S>, swap: &Swap<S>, size: u64) -> bool {
    let keeps_scratch = || {
        let room = figures_within(core, swap, core.pages.account(PoolKind::Device).reserved);
        room.fits_everything(size)
            || room.used.saturating_add(size).saturating_add(swap.scratch.bytes) <= room.limit
    };
    surely_admits(core, swap, size) && (swap.scratch.bytes == 0 || keeps_scratch())
}

/// Whether [`admits`] is sure from the memory that is held, with no call to the driver.
#[inline]
pub(crate) fn surely_admits<S: Storage>(core: &Core<S>, swap: &Swap<S>, size: u64) -> bool {
    let held = core.pages.account(PoolKind::Device).reserved;
    core.tallies.parked() == 0 || leaves_room_to_swap(core, figures_within(core, swap, held), size)
}

fn leaves_room_to_swap<S: Storage>(core: &Core<S>, mut room: Room, size: u64) -> bool {
    let cap = core.pages.account(PoolKind::Host).cap;
    let Some((policy, cap)) = core.policy.as_ref().zip(cap) else { return true };
    let uniform = core.pools.get(PoolKind::Uniform).map_or(0, |pool| pool.reserved_bytes());
    room.reserve = RESERVE.min(room.limit / 8) + uniform;
    if core.config.layout == Layout::Compact {
        let for_rounding = core.storage.limits().page_granularity.saturating_mul(SPARE_GRANULES);
        room.reserve += room.limit / PAGE_ENDS_FRACTION + for_rounding.min(room.limit / 2);
    }
    // Where each piece of a host copy has a page to itself, rounding to a bucket wastes up to a third.
    let host = if core.storage.limits().plain_readback { cap } else { cap / 3 * 2 };
    policy.admits(room, host, core.padded(size))
}
