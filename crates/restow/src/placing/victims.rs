//! Makes room on the device: asks the policy for victims, and packs them or sends them to the host.

use alloc::vec::Vec;

use restow_residency::{Hold, Key, Room, Victims};
use restow_storage::Storage;

use super::room::{ask, figures, figures_within, hold_on, note_idle_page_ends};
use crate::PoolKind;
use crate::call::Step;
use crate::pooling::headroom;
use crate::records::{Core, Slot, flag};
use crate::swapping::{self, Reason, Swapper, needs_measuring};

/// Measuring makes a call wait, so the victims that would free this fraction of the device are measured together.
const MEASURED_FRACTION: u64 = 64;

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
pub(crate) fn make_room<S: Storage>(swapper: &mut Swapper<S>, bytes: u64, most: u64) -> Step<bool> {
    let room = figures(swapper.core, swapper.swap);
    if room.fits_everything(bytes) {
        return Ok(true);
    }
    // A workload that fits without headroom must not touch the host.
    if room.on_host == 0 && headroom::give_up(swapper.core) {
        return make_room(swapper, bytes, most);
    }
    let room = prepare(swapper, room.limit)?;
    let victims = ask(swapper.core, |policy, status| policy.make_room(room, bytes, status));
    let budget = swapper.core.pages.account(PoolKind::Device).cap.unwrap_or(u64::MAX);
    let needed = room.used.saturating_add(bytes).saturating_sub(victims.bytes);
    if needed > budget && needed.saturating_sub(unranked_copy_bytes(swapper.core)) > budget {
        return Ok(headroom::give_up(swapper.core) && make_room(swapper, bytes, most)?);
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
pub(super) fn make_more_room<S: Storage>(
    swapper: &mut Swapper<S>,
    size: u64,
    most: u64,
) -> Step<bool> {
    let room = prepare(swapper, figures(swapper.core, swapper.swap).limit)?;
    let victims = ask(swapper.core, |policy, status| policy.make_more_room(room, size, status));
    if spill(swapper, &victims, most)? {
        return Ok(true);
    }
    // Any packed copy can leave. A copy beside a plain block goes first, and the copy being unpacked last.
    let Swapper { core, call, .. } = swapper;
    let copy = core.packed.owners.iter().min_by_key(|&(_, &owner)| {
        (core.table.record(owner).is_parked(), call.unpacking == Some(owner))
    });
    if let Some((&row, _)) = copy
        && swapping::send_away(swapper, &[row], Reason::Cold)?
    {
        return Ok(true);
    }
    // The host is full, or nothing may leave. An unfilled allocation has its host copy already. Failing
    // that, the smallest allocation that may leave might still fit on the host.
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
    let mut has_freed = false;
    for slot in slots(&of.to_keep_plain) {
        has_freed |= swapper.core.drop_packed_copy(slot);
    }
    has_freed |= !of.to_pack.is_empty() && pack(swapper, of)?;
    // An allocation that could not be packed has left already.
    let core = &*swapper.core;
    let is_here = |&slot: &Slot| {
        !core.table.record(slot).is_parked() || core.packed.form(slot).copy.is_some()
    };
    let leaving: Vec<_> = slots(&of.keys).filter(is_here).collect();
    Ok(send_away(swapper, leaving, most, Reason::Cold)? || has_freed)
}

fn slots(keys: &[Key]) -> impl Iterator<Item = Slot> {
    keys.iter().map(|key| Slot(key.0))
}

/// Packs the victims that are to be packed, once their sizes are known. Says whether any block was freed.
fn pack<S: Storage>(swapper: &mut Swapper<S>, victims: &Victims) -> Step<bool> {
    let Swapper { core, swap, call } = swapper;
    let (mut to_pack, can_pack) =
        (slots(&victims.to_pack).collect::<Vec<_>>(), swap.measures.can_pack(core, call));
    if can_pack && call.is_patient() && to_pack.iter().any(|&slot| needs_measuring(core, slot)) {
        let slots = [to_pack.clone(), next_to_pack(core, victims)].concat();
        swap.measures.measure((core, &mut swap.link), call, slots)?;
    }
    // Allocations that have a packed copy already go first, which makes room to pack the others.
    to_pack.sort_by_key(|&slot| core.packed.form(slot).copy.is_none());
    let (packed_before, mut has_freed) = (core.packed.owners.len(), false);
    for slot in to_pack {
        if can_pack && swapping::pack(swapper, slot, Reason::Cold)? {
            has_freed = true;
            continue;
        }
        if swapper.swap.measures.paying_size(swapper.core, slot).is_some() {
            note_idle_page_ends(swapper, swapper.core.table.record(slot).size);
        }
        // An allocation that finds no room to be packed in leaves as it is, and so makes that room for the next.
        has_freed |= swapping::send_away(swapper, &[slot], Reason::Cold)?;
    }
    // Measuring the next victims now spares the next call a wait during which the device would be idle.
    let Swapper { core, swap, call } = swapper;
    if core.packed.owners.len() > packed_before {
        let next = next_to_pack(core, victims);
        swap.measures.start((core, &mut swap.link), call, next)?;
    }
    Ok(has_freed)
}

/// The allocations that are worth measuring ahead, because they are likely to follow `victims`.
fn next_to_pack<S: Storage>(core: &mut Core<S>, victims: &Victims) -> Vec<Slot> {
    let bytes = core.pages.account(PoolKind::Device).reserved / MEASURED_FRACTION + victims.bytes;
    let next = ask(core, |policy, status| policy.next_victims(bytes, status)).to_pack;
    slots(&next).filter(|&slot| !core.table.record(slot).has(flag::EXPOSED)).collect()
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
