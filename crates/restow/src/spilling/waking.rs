//! The last remedy of a wake: rebuilds the pages that a sleep gave back.
//!
//! A wake places allocations one by one, as new requests are placed. Close to the budget that may waste more
//! than the old pages did. Laid out as they were before, the allocations need no more memory than they had.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use restow_handle::HandleId;
use restow_residency::Hold;
use restow_storage::Storage;

use crate::call::Step;
use crate::placing::room::hold_on;
use crate::placing::trade;
use crate::records::{Core, Slot};
use crate::swapping::{Swap, Swapper, unpack_on_host};
use crate::{Layout, PoolKind};

/// A page that a sleep gave back, with the allocations that lay in it, in their order.
pub(crate) struct OldPage {
    pool: PoolKind,
    allocations: BTreeMap<u64, (Slot, HandleId)>,
}

/// The pages that sleeping allocations shared, and that are gone.
pub(crate) fn old_pages<S: Storage>(core: &Core<S>, swap: &Swap<S>) -> Vec<OldPage> {
    let mut pages = BTreeMap::new();
    for (slot, parked) in swap.asleep() {
        let (pool, (page, offset)) = (parked.pool, parked.left);
        let was_shared = pool != PoolKind::Dedicated && core.config.layout != Layout::Exclusive;
        if was_shared && parked.anchor.is_none() {
            let page = pages.entry(page).or_insert(OldPage { pool, allocations: BTreeMap::new() });
            page.allocations.insert(offset, (slot, core.table.record(slot).id));
        }
    }
    let held = core.pages.budgeted().into_iter().filter(|&(_, size)| size > 0);
    held.for_each(|(page, _)| _ = pages.remove(&page));
    pages.into_values().collect()
}

/// Parks those allocations of `pages` that have come back, and then fetches them all, a page at a time. Like a
/// trade, it keeps the lock meanwhile.
pub(crate) fn rebuild<S: Storage>(swapper: &mut Swapper<S>, pages: &[OldPage]) -> Step {
    // Other threads may have freed some, or may need them where they are.
    let core = &*swapper.core;
    let may_move = |&&(slot, id): &&(Slot, HandleId)| {
        core.table.live_record(slot).is_some_and(|record| record.id == id)
            && hold_on(core, slot) == Hold::None
    };
    let slots_of = |page: &OldPage| -> Vec<Slot> {
        page.allocations.values().filter(may_move).map(|&(slot, _)| slot).collect()
    };
    let slots: Vec<_> = pages.iter().map(slots_of).collect();
    let (parked, here): (Vec<Slot>, Vec<Slot>) =
        slots.iter().flatten().partition(|&&slot| core.table.record(slot).is_parked());
    let bytes = parked.iter().map(|&slot| core.table.record(slot).size).sum();
    if !core.could_fit(PoolKind::Device, bytes) {
        return Ok(());
    }
    swapper.call.wait_if_patient(core, &core.streams.all_submitted())?;
    // The old pages had no room for packed copies.
    for slot in parked {
        if swapper.core.is_packed(slot) && !unpack_on_host(swapper, slot)? {
            return Ok(());
        }
    }
    let pools: Vec<_> = swapper.core.pools.budgeted().map(|(pool, _)| pool).collect();
    if !trade::empty_pages(swapper, &here, &pools)? {
        return Ok(());
    }
    for (page, slots) in pages.iter().zip(slots) {
        let fits: Vec<_> = slots.iter().map(|slot| swapper.swap.parked[slot].fit).collect();
        trade::fetch_in_order(swapper, page.pool, &fits)?;
    }
    Ok(())
}
