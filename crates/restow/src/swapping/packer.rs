//! The steps of a trip in packed form: packing an allocation, fetching its packed copy, and unpacking it.
//!
//! The kernels run on the call's queue. A packed copy stays beside the plain block that was unpacked from
//! it, so an allocation that is only read is packed once.

use restow_pools::{Fit, Pool};
use restow_storage::packing::PackJob;
use restow_storage::{Storage, StorageRange};

use super::link::{Shipment, bytes_of};
use super::swap::Reason;
use super::swapper::{Contents, Swapper};
use crate::PoolKind;
use crate::call::Step;
use crate::error::Result;
use crate::pooling::driver;
use crate::pooling::holes::{self, Order};
use crate::pooling::host::{Patience, Terms};
use crate::records::{Placed, Slot, Stamps};

/// Frees the plain block of an allocation, and leaves it packed on the device. Says whether that could be
/// done: the packed size must be known and must pay, and the pool must have room without spilling.
pub(crate) fn pack<S: Storage>(swapper: &mut Swapper<S>, slot: Slot, reason: Reason) -> Step<bool> {
    let record = *swapper.core.table.record(slot);
    if swapper.core.packed.good_copy(slot, &record).is_none() {
        let Some(size) = swapper.swap.measures.paying_size(swapper.core, slot) else {
            return Ok(false);
        };
        swapper.core.drop_packed_copy(slot);
        if reason == Reason::Cold {
            swapper.swap.scratch.note_packing(swapper.core, size);
        }
        // A sleep is about to empty the pool, so moves would be wasted.
        let terms = Terms { may_move: reason == Reason::Cold, ..Terms::moving(Patience::Overlap) };
        let find = |Swapper { core, call, .. }: &mut Swapper<S>, order| {
            let hole = holes::take(core, order, Pool::reserve_at_once)?;
            if hole.is_some() { Ok(hole) } else { holes::ask_pool(core, call, order, terms) }
        };
        let job = |plain, packed| PackJob::Pack { plain, packed };
        if !add_copy(swapper, (slot, size), find, |it, placed| run_kernel(it, slot, placed, job))? {
            return Ok(false);
        }
        swapper.swap.measures.note_packed(size);
    }
    let Swapper { core, swap, call } = swapper;
    swap.link.refresh_fence(core, call)?;
    if !(record.is_clean() && core.packed.form(slot).on_host.is_some()) {
        swap.copies.remove(core, slot);
    }
    swapper.evict(slot, reason);
    Ok(true)
}

/// Starts to fetch the packed host copy of a parked allocation, into a block from `find`. Says whether
/// there was one.
pub(crate) fn fetch_copy<S: Storage>(
    swapper: &mut Swapper<S>,
    slot: Slot,
    find: impl FnOnce(&mut Swapper<S>, Order) -> Step<Option<Placed>>,
) -> Step<bool> {
    let size = swapper.core.packed.form(slot).on_host.expect("its host copy is packed");
    let is_fetched = add_copy(swapper, (slot, size), find, |swapper, placed| {
        let block = swapper.core.pools.of(placed.pool).range(placed.block);
        let mut shipment = Shipment { after: placed.stamps.clone(), ..Shipment::default() };
        let bytes = swapper.add_fetch(&mut shipment, slot, block);
        shipment.after.inherit(swapper.swap.copies.stamps_mut(slot));
        let shipped = swapper.ship_to_device(&mut shipment, bytes, size);
        swapper.swap.copies.stamps_mut(slot).add_reads(&shipment.end);
        placed.stamps.inherit(&shipment.end);
        shipped
    })?;
    if is_fetched {
        swapper.swap.copies.spare.insert(slot);
    }
    Ok(is_fetched)
}

/// Gives a parked allocation its plain block, and starts unpacking its packed copy there. After an error it
/// is still parked, and the block is freed.
pub(crate) fn unpack<S: Storage>(
    swapper: &mut Swapper<S>,
    slot: Slot,
    mut placed: Placed,
) -> Result<()> {
    let copy = swapper.core.packed.form(slot).copy.expect("its packed copy is on the device");
    let size = swapper.core.table.record(slot).size;
    let job = |packed, block| PackJob::Unpack { packed, plain: StorageRange { size, ..block } };
    if let Err(error) = run_kernel(swapper, copy, &mut placed, job) {
        swapper.core.free_block(placed);
        return Err(error);
    }
    swapper.settle(slot, placed, Contents::Wanted);
    swapper.swap.scratch.note_unpacked(swapper.core, slot);
    Ok(())
}

/// Gives an allocation a packed copy of `size` bytes, in a block from `find` that `fill` starts to write.
fn add_copy<S: Storage>(
    swapper: &mut Swapper<S>,
    (slot, size): (Slot, u64),
    find: impl FnOnce(&mut Swapper<S>, Order) -> Step<Option<Placed>>,
    fill: impl FnOnce(&mut Swapper<S>, &mut Placed) -> Result<()>,
) -> Step<bool> {
    let row = swapper.core.table.reserve();
    let (fit, stream) = (Fit::new(size).owner(row.0), swapper.call.stream());
    let added = find(swapper, Order { pool: PoolKind::Device, fit, stream }).and_then(|placed| {
        let Some(mut placed) = placed else { return Ok(false) };
        if let Err(error) = fill(swapper, &mut placed) {
            swapper.core.free_block(placed);
            return Err(error.into());
        }
        swapper.core.add_packed_copy(slot, (row, size), placed);
        Ok(true)
    });
    if !matches!(added, Ok(true)) {
        swapper.core.table.remove(row);
    }
    added
}

/// Starts the `job` that reads the bytes of the row `source`, and writes the block `target`.
fn run_kernel<S: Storage>(
    Swapper { core, swap, call }: &mut Swapper<S>,
    source: Slot,
    target: &mut Placed,
    job: impl FnOnce(StorageRange, StorageRange) -> PackJob,
) -> Result<()> {
    let block = core.pools.of(target.pool).range(target.block);
    let job = job(bytes_of(core, source)?, driver::backed_range(core, block)?);
    let mut after = target.stamps.clone();
    after.inherit_writes(core.table.stamps(source));
    let (end, _) = swap.link.run(core, call, &[job], after)?;
    core.table.stamps_mut(source).add(end, false);
    target.stamps = Stamps::written_at(end);
    Ok(())
}
