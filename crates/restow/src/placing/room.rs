//! Makes room on the device: asks the policy which allocations should leave, and packs them or sends them to the host.

use alloc::vec::Vec;

use restow_residency::{Hold, Key, Residency, Room, Status, Victims};
use restow_storage::Storage;

use crate::call::Step;
use crate::records::{Core, RESERVE, Slot, flag};
use crate::swapping::{self, Reason, Swap, Swapper, needs_measuring};
use crate::{Layout, PoolKind};

/// The compact layout may lose this fraction of its memory at the ends of pages, which is its slack. A trade
/// could win that back, but not while the host is full.
const PAGE_ENDS_FRACTION: u64 = 25;

/// A small budget keeps only this fraction free for moves. The whole reserve would add a tenth to its traffic,
/// and a request that needs more room than this spills more.
const MOVING_FRACTION: u64 = 256;

/// Measuring makes a call wait, so the victims that would free this fraction of the device are measured together.
const MEASURED_FRACTION: u64 = 64;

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

/// Brings the policy up to date on packing, and returns the figures for its choice of victims.
pub(crate) fn prepare<S: Storage>(swapper: &mut Swapper<S>, limit: u64) -> Step<Room> {
    let Swapper { core, swap, call } = swapper;
    core.start_tracking();
    swap.measures.collect(core)?;
    swap.measures.tell_policy(core, call);
    swap.scratch.drop_stale_copies(core);
    Ok(figures_within(core, swap, limit))
}

/// Spills until `bytes` more fit with the policy's margin. If not even all that may leave could make them
/// fit the budget, it spills nothing and says so. At most `most` bytes leave.
pub(crate) fn make<S: Storage>(swapper: &mut Swapper<S>, bytes: u64, most: u64) -> Step<bool> {
    let room = figures(swapper.core, swapper.swap);
    if room.fits_everything(bytes) {
        return Ok(true);
    }
    let room = prepare(swapper, room.limit)?;
    let victims = ask(swapper.core, |policy, status| policy.make_room(room, bytes, status));
    let budget = swapper.core.pages.account(PoolKind::Device).cap.unwrap_or(u64::MAX);
    let needed = room.used.saturating_add(bytes).saturating_sub(victims.bytes);
    if needed > budget && needed.saturating_sub(unranked_copy_bytes(swapper.core)) > budget {
        return Ok(false);
    }
    spill_and_save_ahead(swapper, &victims, most).map(|()| true)
}

/// The packed copies that could leave although the policy cannot choose them: the stale ones, and those of
/// allocations that must stay.
fn unranked_copy_bytes<S: Storage>(core: &Core<S>) -> u64 {
    let unranked = core.packed.owners.iter().filter(|&(_, &owner)| {
        hold_on(core, owner) != Hold::None
            || core.packed.good_copy(owner, core.table.record(owner)).is_none()
    });
    unranked.map(|(&row, _)| core.padded(core.table.record(row).size)).sum()
}

/// Spills some more for a request that fits by the figures, and says whether anything left. At most
/// `most` bytes leave.
pub(super) fn make_more<S: Storage>(swapper: &mut Swapper<S>, size: u64, most: u64) -> Step<bool> {
    let room = prepare(swapper, figures(swapper.core, swapper.swap).limit)?;
    let victims = ask(swapper.core, |policy, status| policy.make_more_room(room, size, status));
    if spill(swapper, &victims, most)? {
        return Ok(true);
    }
    // Any packed copy can leave. A spare one costs nothing, and the one that is about to be unpacked most.
    let Swapper { core, call, .. } = swapper;
    let copy = core.packed.owners.iter().min_by_key(|&(_, &owner)| {
        (core.table.record(owner).is_parked(), call.unpacking == Some(owner))
    });
    if let Some((&row, _)) = copy
        && swapping::send_away(swapper, &[row], Reason::Cold)?
    {
        return Ok(true);
    }
    // The host is full, or nothing may leave. An unfilled allocation needs no more of the host, and a
    // warmer one may be small enough to fit there.
    let mut others = swapper.swap.copies.unfilled(swapper.core);
    others.retain(|&slot| hold_on(swapper.core, slot) == Hold::None);
    if others.is_empty() && !victims.keys.is_empty() && most > 0 {
        let all = ask(swapper.core, |policy, status| policy.choose_victims(u64::MAX, status));
        let slots = all.keys.into_iter().map(|key| Slot(key.0));
        let size = |slot: &Slot| swapper.core.table.record(*slot).size;
        others.extend(slots.min_by_key(size).filter(|slot| size(slot) <= most));
    }
    swapping::send_away(swapper, &others, Reason::Cold)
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

/// Sends allocations to the host in order, until the next would pass `most` bytes. Says whether any left.
pub(crate) fn send_away<S: Storage>(
    swapper: &mut Swapper<S>,
    slots: impl IntoIterator<Item = Slot>,
    mut most: u64,
    reason: Reason,
) -> Step<bool> {
    let Swapper { core, call, .. } = swapper;
    let within = slots.into_iter().take_while(|&slot| {
        let left = most.checked_sub(core.padded(core.table.record(slot).size));
        call.host_is_full |= left.is_none();
        left.inspect(|&left| most = left).is_some()
    });
    let slots: Vec<_> = within.collect();
    swapping::send_away(swapper, &slots, reason)
}

/// Packs the policy's victims and sends them away, as it has chosen. Says whether any block was freed.
pub(crate) fn spill<S: Storage>(swapper: &mut Swapper<S>, of: &Victims, most: u64) -> Step<bool> {
    let slots = |keys: &[Key]| keys.iter().map(|key| Slot(key.0)).collect::<Vec<_>>();
    let (mut has_freed, mut leaving) = (false, slots(&of.keys));
    for slot in slots(&of.to_keep_plain) {
        has_freed |= swapper.core.drop_packed_copy(slot);
    }
    if !of.to_pack.is_empty() {
        let mut to_pack = slots(&of.to_pack);
        let can_pack = swapper.swap.measures.can_pack(swapper.core, swapper.call);
        if can_pack && swapper.call.is_patient() {
            measure(swapper, &to_pack)?;
        }
        // Those that only lose their plain copies go first, which makes room for the others.
        to_pack.sort_by_key(|&slot| swapper.core.packed.form(slot).copy.is_none());
        for slot in to_pack {
            // One that finds no room to be packed in leaves as it is, and so makes that room for the next.
            has_freed |= (can_pack && swapping::pack(swapper, slot, Reason::Cold)?)
                || swapping::send_away(swapper, &[slot], Reason::Cold)?;
        }
        let core = &*swapper.core;
        leaving.retain(|&it| {
            !core.table.record(it).is_parked() || core.packed.form(it).copy.is_some()
        });
    }
    Ok(send_away(swapper, leaving, most, Reason::Cold)? || has_freed)
}

/// If the packed size of any of `victims` is unknown, measures them and those that come next, and stops.
fn measure<S: Storage>(swapper: &mut Swapper<S>, victims: &[Slot]) -> Step {
    let Swapper { core, swap, call } = swapper;
    let mut slots = victims.to_vec();
    slots.retain(|&slot| needs_measuring(core, slot));
    if !slots.is_empty() {
        let bytes = core.pages.account(PoolKind::Device).reserved / MEASURED_FRACTION;
        let next = ask(core, |policy, status| policy.choose_victims(bytes, status)).to_pack;
        let next = next.into_iter().map(|key| Slot(key.0));
        slots.extend(next.filter(|&slot| !core.table.record(slot).has(flag::EXPOSED)));
    }
    swap.measures.measure((core, &mut swap.link), call, slots)
}

/// Also saves the allocations that would leave next, so that whatever takes their room need not wait.
pub(crate) fn spill_and_save_ahead<S: Storage>(
    swapper: &mut Swapper<S>,
    victims: &Victims,
    most: u64,
) -> Step {
    if spill(swapper, victims, most)? && !swapper.swap.link.queues.is_empty() {
        let room = figures(swapper.core, swapper.swap);
        let next =
            ask(swapper.core, |policy, status| policy.save_ahead(room, victims.bytes, status));
        for slot in next.into_iter().map(|key| Slot(key.0)) {
            // An address that was given to keep may be written at any time. Each save has a submission of
            // its own, so that the first allocation need not stay until the last is copied.
            if !swapper.core.table.record(slot).has(flag::EXPOSED) {
                swapper.save(&[slot], false)?;
            }
        }
    }
    Ok(())
}

/// Whether a new allocation of `size` may be made, as far as the room to swap goes.
pub(super) fn admits<S: Storage>(swapper: &mut Swapper<S>, size: u64) -> bool {
    let Swapper { core, swap, call } = swapper;
    let room = figures(core, swap);
    let admits = room.fits_everything(core.padded(size)) || {
        core.start_tracking();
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
        room.reserve += room.limit / PAGE_ENDS_FRACTION;
    }
    // Where each piece of a host copy has a page to itself, rounding to a bucket wastes up to a third.
    let host = if core.storage.limits().plain_readback { cap } else { cap / 3 * 2 };
    policy.admits(room, host, core.padded(size))
}
