//! Begins an operation: fetches its operands, and notes their uses. Each step is linear in the operands.

use alloc::vec::Vec;

use hashbrown::HashSet;
use restow_handle::HandleId;
use restow_residency::{Key, Operand};
use restow_storage::Storage;

use super::fetching;
use crate::call::{Step, Stop};
use crate::placing::remedies::Purpose;
use crate::placing::{room, victims};
use crate::records::{Core, Kept, Slot, flag};
use crate::swapping::{Contents, Swap, Swapper};
use crate::{Access, Error, Event, PoolKind};

/// The operands that must be fetched or filled before the operation `key` begins, each once.
fn missing<S: Storage>(core: &Core<S>, key: u64) -> Vec<(Slot, Contents)> {
    let away = core.operations.of(key).iter().filter(|it| core.table.record(it.slot).is_on_host());
    if away.clone().next().is_none() {
        return Vec::new();
    }
    let read = away.clone().filter(|kept| kept.access != Access::Overwrite);
    let (read, mut seen): (HashSet<_>, _) = (read.map(|kept| kept.slot).collect(), HashSet::new());
    let missing =
        away.filter(|kept| seen.insert(kept.slot)).filter_map(|&Kept { slot, .. }| {
            let contents = if read.contains(&slot) { Contents::Wanted } else { Contents::Unwanted };
            // An unfilled operand needs nothing if this operation, or an open batch, overwrites it.
            let needs_filling =
                contents == Contents::Wanted && !core.streams.any_open(core.table.stamps(slot));
            (core.table.record(slot).is_parked() || needs_filling).then_some((slot, contents))
        });
    missing.collect()
}

/// Whether the operation `key` can begin with nothing to fetch, now or ahead.
pub(crate) fn is_ready<S: Storage>(core: &Core<S>, swap: &Swap<S>, key: u64) -> bool {
    missing(core, key).is_empty() && fetching::next_ahead(core, swap).is_none()
}

/// Notes the uses of the operation `key`, whose operands are all on the device.
pub(crate) fn begin<S: Storage>(core: &mut Core<S>, key: u64) {
    let Core { operations, table, policy, events, .. } = core;
    let operands = operations.of(key);
    for kept in operands.iter().filter(|kept| kept.access != Access::Read) {
        table.record_mut(kept.slot).note_write();
    }
    let is_written = |kept: &Kept| kept.access != Access::Read;
    if let Some(policy) = policy {
        let operand = |kept: &Kept| Operand { key: Key(kept.slot.0), is_written: is_written(kept) };
        policy.note_operation(operands.iter().map(operand));
    }
    if events.0.is_some() {
        let ids = |written: bool| -> Vec<HandleId> {
            let chosen = operands.iter().filter(|kept| is_written(kept) == written);
            let records = chosen.map(|kept| table.record(kept.slot));
            records.filter(|record| !record.kind.is_staging()).map(|record| record.id).collect()
        };
        let (reads, writes) = (&ids(false), &ids(true));
        events.emit(PoolKind::Device, || Event::Operation { reads, writes });
    }
}

/// Keeps a new allocation for this thread's latest operation, if that keeps all that the thread reserves.
/// The hook hears that the allocation must be on the device with the rest of that operation.
pub(crate) fn keep_for_thread<S: Storage>(core: &mut Core<S>, result: Slot) {
    let Core { operations, table, events, .. } = core;
    let Some(key) = operations.of_this_thread() else { return };
    if events.0.is_some() {
        let others = operations.of(key).iter().filter(|kept| kept.is_live(table));
        let others = others.map(|kept| table.record(kept.slot)).filter(|it| !it.kind.is_staging());
        let (reads, result): (Vec<_>, _) = (others.map(|it| it.id).collect(), table.record(result));
        let writes = core::slice::from_ref(&result.id);
        events.emit(result.kind, || Event::Operation { reads: &reads, writes });
    }
    operations.keep(key, table, result, Access::Overwrite);
}

/// Fetches the operands of the operation `key`.
pub(crate) fn fetch<S: Storage>(swapper: &mut Swapper<S>, key: u64) -> Step {
    let (core, mut wanted) = (&*swapper.core, missing(swapper.core, key));
    let Some(&(first, _)) = wanted.first() else { return Ok(()) };
    if !swapper.call.has_queue() {
        return Err(Error::Capturing.into());
    }
    let parked = wanted.iter().map(|&(slot, _)| core.table.record(slot));
    let sizes = parked.filter(|it| it.is_parked() && !it.is_fixed()).map(|record| record.size);
    let refusal = Stop::Full(core.table.record(first).kind, sizes.clone().sum());
    let (padded, spare) =
        (sizes.map(|it| core.padded(it)).sum(), room::spare_on_host(core, 0, true));
    // An overwritten operand may skip its fetch only if its host copy can stay: the manager spills, and has room
    // for the operand on both the device and the host.
    let may_skip =
        core.spills() && room::surely_admits(core, swapper.swap, padded) && padded <= spare;
    // A packed host copy needs room on the device too, if there is any.
    let forms =
        wanted.iter().map(|&(slot, _)| core.packed.form(slot)).filter(|it| it.copy.is_none());
    let copies: u64 = forms.filter_map(|form| Some(core.padded(form.on_host?))).sum();
    // What is packed on the device goes first, since its packed copy can then make way.
    wanted.sort_by_key(|&(slot, _)| core.packed.form(slot).copy.is_none());
    if core.spills()
        && !(copies > 0 && victims::make_room(swapper, padded + copies, spare)?)
        && !victims::make_room(swapper, padded, spare)?
    {
        return Err(refusal);
    }
    // If both forms of all operands do not fit, each packed copy goes once it is unpacked. Copies that went
    // only when room ran out would leave scattered holes, which each later operand would have to join.
    let room = room::figures(swapper.core, swapper.swap);
    let keeps_copies = room.used.saturating_add(padded + copies) <= room.limit;
    for (slot, contents) in wanted {
        let record = swapper.core.table.record(slot);
        if record.has(flag::UNFILLED) {
            swapper.fill(slot)?;
        } else if record.is_parked() {
            let contents = if may_skip { contents } else { Contents::Wanted };
            fetching::fetch(swapper, slot, Purpose::Operand, contents)?;
            if !keeps_copies {
                swapper.core.drop_packed_copy(slot);
            }
        }
    }
    // A trade that the driver cut short may have left some of them parked.
    if missing(swapper.core, key).is_empty() { Ok(()) } else { Err(refusal) }
}
