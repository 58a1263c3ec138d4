//! Sends blocks of the device to the host, each in the form that it has.

use alloc::vec::Vec;

use restow_storage::Storage;

use super::on_host::unpack_on_host;
use super::swap::Reason;
use super::swapper::Swapper;
use crate::call::Step;
use crate::records::{Slot, flag};

/// Frees the blocks of `rows`, as far as the host has room for their bytes. Says whether any was freed.
///
/// A row is an allocation, plain or packed, or a packed copy. An allocation that is parked already keeps the
/// reason that it has.
pub(crate) fn send_away<S: Storage>(
    swapper: &mut Swapper<S>,
    rows: &[Slot],
    reason: Reason,
) -> Step<bool> {
    let (mut slots, mut has_freed) = (Vec::new(), false);
    // Dropping one row may free another, so all owners are looked up first.
    let owners: Vec<_> =
        rows.iter().map(|row| swapper.core.packed.owners.get(row).copied()).collect();
    for (&row, owner) in rows.iter().zip(owners) {
        let slot = owner.unwrap_or(row);
        let (record, form) = (*swapper.core.table.record(slot), swapper.core.packed.form(slot));
        if record.is_parked() {
            // Its packed copy has no room beside the plain block that the call is looking for.
            if swapper.call.unpacking == Some(slot) {
                has_freed |= unpack_on_host(swapper, slot)?;
            } else {
                slots.extend(form.copy.map(|_| slot));
            }
        } else if owner.is_some() {
            has_freed |= swapper.core.drop_packed_copy(slot);
        } else if form.on_host.is_some() && record.is_clean() {
            swapper.swap.link.refresh_fence(swapper.core, swapper.call)?;
            swapper.core.drop_packed_copy(slot);
            swapper.evict(slot, reason);
            has_freed = true;
        } else if !record.has(flag::PACKED_COPY) {
            slots.push(slot);
        }
    }
    if slots.is_empty() {
        return Ok(has_freed);
    }
    let saved = swapper.save(&slots, true)?;
    for &slot in &saved {
        if swapper.core.table.record(slot).is_parked() {
            swapper.swap.copies.spare.remove(&slot);
            swapper.core.drop_packed_copy(slot);
        } else {
            swapper.evict(slot, reason);
        }
    }
    Ok(has_freed || !saved.is_empty())
}
