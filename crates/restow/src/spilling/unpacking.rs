//! Gives up packed forms that have stopped being worth their room.

use alloc::vec::Vec;

use restow_storage::Storage;

use crate::call::Step;
use crate::records::{Core, Slot};
use crate::swapping::{Swapper, unpack_on_host};

/// Frees the packed copies of the allocations that are plain too.
pub(crate) fn drop_spare_copies<S: Storage>(core: &mut Core<S>) {
    let owners = core.packed.owners.values().copied();
    let plain: Vec<Slot> = owners.filter(|&slot| !core.table.record(slot).is_parked()).collect();
    plain.into_iter().for_each(|slot| _ = core.drop_packed_copy(slot));
}

/// Makes every allocation plain for good, once the live bytes have grown too near the host's cap for
/// packing to be safe. Call it before anything leaves.
pub(crate) fn end_if_the_host_is_tight<S: Storage>(swapper: &mut Swapper<S>) -> Step {
    let Swapper { core, swap, call } = swapper;
    if !swap.measures.has_packed || !call.has_queue() || swap.measures.has_room_on_host(core, 0) {
        return Ok(());
    }
    drop_spare_copies(core);
    for slot in core.packed.with_bytes() {
        if !swapper.core.table.record(slot).is_parked() {
            swapper.swap.copies.remove(swapper.core, slot);
        } else if !unpack_on_host(swapper, slot)? {
            return Ok(());
        }
    }
    (swapper.swap.measures.has_packed, swapper.swap.scratch.bytes) = (false, 0);
    Ok(())
}
