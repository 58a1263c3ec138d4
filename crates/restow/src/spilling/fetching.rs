//! Brings parked allocations back: finds each a block, and starts its copy.

use alloc::collections::BTreeSet;
use alloc::vec;
use alloc::vec::Vec;
use core::cmp::Reverse;

use restow_residency::{Fetch, Key};
use restow_storage::Storage;

use crate::call::{Step, Stop};
use crate::placing::remedies::{Purpose, place, wake_arenas};
use crate::placing::{room, victims};
use crate::pooling::holes::Order;
use crate::pooling::host;
use crate::records::{Core, Placed, Slot, Stamps};
use crate::swapping::{self, Contents, Parked, Swap, Swapper};

/// One call starts at most this many fetches ahead. Thousands of small allocations may be due.
const MOST_FETCHED_AHEAD: usize = 256;

/// Fetches one parked allocation.
pub(super) fn fetch<S: Storage>(
    swapper: &mut Swapper<S>,
    slot: Slot,
    purpose: Purpose,
    contents: Contents,
) -> Step {
    let (Parked { pool, fit, anchor, .. }, record) =
        (swapper.swap.parked[&slot], *swapper.core.table.record(slot));
    let Some(block) = anchor else {
        let order = Order { pool, fit, stream: swapper.call.stream() };
        if swapper.core.is_packed(slot) && unpack(swapper, (slot, order), purpose)? {
            return Ok(());
        }
        let placed = place(swapper, order, purpose)?.ok_or(Stop::no_room_for(&record))?;
        return Ok(swapper.fetch(vec![(slot, placed)], contents)?);
    };
    wake_arenas(swapper)?.then_some(()).ok_or(Stop::no_room_for(&record))?;
    swapper
        .fetch(vec![(slot, Placed { pool, block, stamps: Stamps::default() })], Contents::Wanted)?;
    // The capture has the address, and may be run without a batch that would wait for the copy.
    swapper.call.await_at_end(swapper.core, swapper.core.table.stamps(slot));
    Ok(())
}

/// Unpacks a packed allocation on the device, and says whether it did. If the device has no room for both
/// forms at once, or no kernels, the allocation is left plain on the host instead.
fn unpack<S: Storage>(
    swapper: &mut Swapper<S>,
    (slot, order): (Slot, Order),
    purpose: Purpose,
) -> Step<bool> {
    let record = *swapper.core.table.record(slot);
    if swapping::has_kernels(swapper.core, swapper.call) && fetch_copy(swapper, slot, purpose)? {
        swapper.call.unpacking = Some(slot);
        let placed = place(swapper, order, purpose);
        swapper.call.unpacking = None;
        match placed? {
            Some(placed) if swapper.core.is_packed(slot) => {
                swapping::unpack(swapper, slot, placed)?;
                // Nothing is spilled for what comes back after a sleep, so the copy's room is needed.
                if purpose == Purpose::Return || !swapper.core.spills() {
                    swapper.core.drop_packed_copy(slot);
                }
                return Ok(true);
            }
            placed => placed.into_iter().for_each(|placed| swapper.core.free_block(placed)),
        }
    }
    if swapper.core.is_packed(slot) && !swapping::unpack_on_host(swapper, slot)? {
        return Err(Stop::no_room_for(&record));
    }
    // That is too slow to do at every step, so the policy is told that the allocation does not pack.
    swapper.core.policy.iter_mut().for_each(|it| _ = it.set_packed_size(Key(slot.0), record.size));
    Ok(false)
}

/// Brings a packed allocation's bytes to the device, still packed. Says whether they found room.
fn fetch_copy<S: Storage>(swapper: &mut Swapper<S>, slot: Slot, purpose: Purpose) -> Step<bool> {
    let find = |swapper: &mut Swapper<S>, order| place(swapper, order, purpose);
    Ok(swapper.core.packed.form(slot).copy.is_some() || swapping::fetch_copy(swapper, slot, find)?)
}

/// Fetches some parked allocations, and spills nothing for them.
pub(crate) fn bring_back<S: Storage>(swapper: &mut Swapper<S>, mut slots: Vec<Slot>) -> Step {
    // Anchors come first, and then the largest, which fit between the anchors least easily.
    let Swapper { core, swap, .. } = swapper;
    slots.sort_by_cached_key(|&it| {
        (swap.parked[&it].anchor.is_none(), Reverse(core.table.record(it).size))
    });
    for slot in slots {
        fetch(swapper, slot, Purpose::Return, Contents::Wanted)?;
    }
    host::trim_host_pool(swapper.core, swapper.call)
}

/// The allocation that the policy wants fetched ahead now, if any.
pub(super) fn next_ahead<S: Storage>(core: &Core<S>, swap: &Swap<S>) -> Option<Fetch> {
    let policy = core.policy.as_ref().filter(|_| core.recordings == 0)?;
    let held = core.pages.account(crate::PoolKind::Device).reserved;
    policy.next_fetch(room::figures_within(core, swap, held))
}

/// Fetches what is due soon. It never waits, and leaves a failure to the call that needs the bytes.
pub(crate) fn fetch_ahead<S: Storage>(swapper: &mut Swapper<S>) {
    // Two allocations that do not fit together could otherwise take each other's place for ever.
    let mut fetched = BTreeSet::new();
    while fetched.len() < MOST_FETCHED_AHEAD
        && let Some(next) = next_ahead(swapper.core, swapper.swap)
    {
        let is_fetched = fetched.insert(next.key) && matches!(fetch_early(swapper, next), Ok(true));
        room::ask(swapper.core, |policy, _| match is_fetched {
            true => policy.note_fetched_ahead(next),
            false => policy.postpone(next),
        });
    }
}

fn fetch_early<S: Storage>(swapper: &mut Swapper<S>, next: Fetch) -> Step<bool> {
    let room = victims::prepare(swapper, room::figures(swapper.core, swapper.swap).limit)?;
    let victims =
        room::ask(swapper.core, |policy, status| policy.make_room_ahead(room, next, status));
    let spare = room::spare_on_host(swapper.core, 0, true);
    let Some(victims) = victims.filter(|victims| victims.bytes <= spare) else { return Ok(false) };
    victims::spill_and_save_ahead(swapper, &victims, u64::MAX)?;
    let slot = Slot(next.key.0);
    if swapper.core.is_packed(slot) {
        return fetch_copy(swapper, slot, Purpose::Ahead);
    }
    fetch(swapper, slot, Purpose::Ahead, Contents::Wanted).map(|()| true)
}
