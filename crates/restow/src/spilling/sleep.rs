//! Sends every allocation to the host, and gives the device's memory back.
//!
//! A capture has its allocations' addresses built in. An arena keeps its addresses without memory, so
//! such allocations can leave too: each keeps its block as an *anchor*, the pool guards the arena, and the
//! arena's memory goes back to the driver until the first request or fetch that needs it.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use restow_pools::BlockId;
use restow_residency::Hold;
use restow_storage::{Memory, PageId, Storage, StorageRange};

use super::unpacking;
use crate::call::{Step, Stop, wait_for};
use crate::placing::room::{self, hold_on};
use crate::placing::victims;
use crate::pool_kind::Cap;
use crate::pooling::driver;
use crate::records::{Core, Slot, flag};
use crate::swapping::{self, Reason, SleepingArena, Swap, Swapper};
use crate::{Asleep, PoolKind};

/// Sends away every allocation that nothing keeps.
pub(crate) fn send_all_away<S: Storage>(swapper: &mut Swapper<S>) -> Step {
    unpacking::end_if_the_host_is_tight(swapper)?;
    // What a failed trade left parked now waits for the wake.
    swapper.swap.traded.clear();
    let core = &mut *swapper.core;
    if core.spills() {
        core.start_tracking();
    }
    let here = core.table.live().filter(|(_, record)| record.can_leave() && !record.is_parked());
    let mut slots: Vec<Slot> = here.map(|(slot, _)| slot).collect();
    slots.retain(|&slot| hold_on(core, slot) == Hold::None);
    slots.sort_unstable();
    pack_and_send_away(swapper, &slots)?;
    let core = &*swapper.core;
    slots.retain(|&slot| !core.table.record(slot).is_parked());
    // If the host cannot take them all, it keeps its room to swap for those that stay.
    let bytes: u64 = slots.iter().map(|&slot| core.padded(core.table.record(slot).size)).sum();
    let most =
        if bytes <= core.room_on_host() { bytes } else { room::spare_on_host(core, 0, true) };
    victims::send_away(swapper, slots.iter().copied(), most, Reason::Asleep)?;
    let left =
        slots.into_iter().map(|slot| swapper.core.table.record(slot)).find(|it| !it.is_parked());
    left.map_or(Ok(()), |record| Err(Stop::no_room_for(record)))
}

/// Sends away every packed copy, and those of `slots` that pack and have no good host copy.
fn pack_and_send_away<S: Storage>(swapper: &mut Swapper<S>, slots: &[Slot]) -> Step {
    let Swapper { core, swap, call } = swapper;
    let mut dirty = slots.to_vec();
    dirty.retain(|&slot| !core.table.record(slot).is_clean());
    if dirty.is_empty() || !swap.measures.can_pack(core, call) {
        dirty.clear();
    } else if call.is_patient() {
        swap.measures.collect(core)?;
        swap.measures.measure((core, &mut swap.link), call, dirty.clone())?;
    }
    // Each allocation leaves before the next is packed, so only the first may find no room for its packed copy.
    for slot in dirty {
        swapping::pack(swapper, slot, Reason::Asleep)?;
        if swapper.core.packed.form(slot).size.is_some() {
            swapping::send_away(swapper, &[slot], Reason::Asleep)?;
        }
    }
    let copies: Vec<_> = swapper.core.packed.owners.keys().copied().collect();
    swapping::send_away(swapper, &copies, Reason::Asleep).map(drop)
}

/// Whether captures, and nothing else, keep an allocation on the device.
fn is_only_captured<S: Storage>(core: &Core<S>, slot: Slot) -> bool {
    let record = core.table.record(slot);
    core.table.extras(slot).is_some_and(|it| it.captures > 0 && it.captures == record.bindings)
        && record.keepers == 0
        && !record.has(flag::GUARDED | flag::FREED)
        && !core.is_in_open_batch(slot)
}

/// The arenas that are awake and hold nothing but captured allocations and anchors. Each comes with one of
/// its blocks, and with those of its allocations that are not parked yet.
fn arenas_of_captures<S: Storage>(
    core: &mut Core<S>,
    swap: &Swap<S>,
) -> BTreeMap<PageId, (BlockId, Vec<Slot>)> {
    let mut arenas = BTreeMap::<_, (_, Vec<_>)>::new();
    // A recorded move may be bound for any arena.
    if core.streams.has_recorded_moves() {
        return arenas;
    }
    let pool = core.pools.device();
    for (slot, record) in core.table.live().filter(|&(slot, _)| is_only_captured(core, slot)) {
        let own = record.block.filter(|_| record.pool == PoolKind::Device);
        if let Some(block) = own.or_else(|| swap.parked.get(&slot)?.anchor) {
            let (_, slots) = arenas.entry(pool.range(block).page).or_insert((block, Vec::new()));
            slots.extend(own.map(|_| slot));
        }
    }
    arenas.retain(|&page, (_, slots)| {
        slots.sort_unstable();
        core.pages.get(page).pieces.is_some()
            && !swap.sleeping_arenas.iter().any(|arena| arena.page == page)
            && core.pages.get(page).guards == 0
            && pool.owners_in(page).all(|owner| is_only_captured(core, Slot(owner)))
    });
    arenas.retain(|&page, _| {
        !core.streams.any_open(&core.busy.stamps_on(StorageRange::new(page, 0, u64::MAX)))
    });
    arenas
}

/// Parks the allocations of each arena that holds only captured ones, and marks that arena as sleeping.
pub(crate) fn send_captures_away<S: Storage>(swapper: &mut Swapper<S>) -> Step {
    for (page, (block, slots)) in arenas_of_captures(swapper.core, swapper.swap) {
        let saved = swapper.save(&slots, true)?;
        if let Some(&slot) = slots.iter().find(|slot| saved.binary_search(slot).is_err()) {
            return Err(Stop::no_room_for(swapper.core.table.record(slot)));
        }
        swapper.core.pools.of(PoolKind::Device).guard(block);
        slots.into_iter().for_each(|slot| swapper.evict(slot, Reason::Asleep));
        let work = swapper.core.streams.all_submitted();
        swapper.swap.sleeping_arenas.push(SleepingArena { page, work, pieces: Vec::new() });
    }
    Ok(())
}

/// Returns the memory of the sleeping arenas to the driver.
pub(crate) fn empty_arenas<S: Storage>(Swapper { core, swap, call }: &mut Swapper<S>) -> Step {
    for arena in swap.sleeping_arenas.iter_mut().filter(|arena| arena.pieces.is_empty()) {
        arena.work.inherit(&core.busy.stamps_on(StorageRange::new(arena.page, 0, u64::MAX)));
        wait_for(core, &arena.work)?;
        call.prepare_to_bind(core)?;
        arena.pieces = driver::shrink_arena(core, arena.page, 0)?;
    }
    Ok(())
}

/// What is still on the device, and why.
pub(crate) fn what_stays<S: Storage>(core: &Core<S>) -> Asleep {
    let mut asleep = Asleep {
        reserved_bytes: core.pages.account(PoolKind::Device).reserved,
        ..Asleep::default()
    };
    let here = core.table.live().filter(|(_, it)| it.kind.cap() == Cap::Budget && !it.is_parked());
    for (slot, record) in here {
        let captures = core.table.extras(slot).map_or(0, |extras| extras.captures);
        *match record {
            _ if record.kind.memory() != Memory::Device => &mut asleep.uniform_bytes,
            _ if record.bindings > captures || record.has(flag::GUARDED) => &mut asleep.bound_bytes,
            _ if is_only_captured(core, slot) => &mut asleep.captured_bytes,
            _ => &mut asleep.in_use_bytes,
        } += record.size;
    }
    asleep
}
