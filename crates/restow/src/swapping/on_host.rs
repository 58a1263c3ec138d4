//! Unpacks a parked allocation on the host, where the device cannot: for a read or a write, which may move
//! nothing, and when the device has no room for the packed bytes beside the plain ones.
//!
//! It is slow, and holds the manager's lock. The packed bytes are kept until the plain ones are whole.

use alloc::vec::Vec;

use restow_storage::packing::unpack;
use restow_storage::{MappingMut, Storage, StorageError};

use super::copies::{Copies, HostCopy};
use super::swapper::Swapper;
use crate::Error;
use crate::call::Step;
use crate::error::Result;
use crate::pooling::driver;
use crate::records::{Core, Slot, Stamps};

/// Gives a parked allocation a plain host copy in place of all its packed bytes. Says whether the host had
/// room. The call needs a queue only if the packed copy is on the device.
pub(crate) fn unpack_on_host<S: Storage>(swapper: &mut Swapper<S>, slot: Slot) -> Step<bool> {
    if swapper.core.packed.form(slot).copy.is_some() && swapper.save(&[slot], true)?.is_empty() {
        return Ok(false);
    }
    let Swapper { core, swap, call } = swapper;
    let writes = Stamps::written_at_each(swap.copies.stamps_mut(slot).before(false));
    call.wait_if_patient(core, &writes)?;
    core.streams.wait_for(writes.uses())?;
    let plain = match read_unpacked(core, &swap.copies, slot) {
        // Simulated memory has no bytes to keep.
        Err(Error::Storage(StorageError::Unsupported(_))) => Vec::new(),
        plain => plain?,
    };
    // The packed host copy must not be dropped to make room for the plain one.
    let was_spare = swap.copies.spare.remove(&slot);
    let copy = swap.copies.reserve(core, call, core.table.record(slot).size, true);
    swap.copies.spare.extend(was_spare.then_some(slot));
    let Some(copy) = copy? else {
        call.host_is_full = true;
        return Ok(false);
    };
    if let Err(error) = write(core, &copy, &plain) {
        copy.free(core);
        return Err(error.into());
    }
    swap.copies.replace(core, slot, copy, None);
    core.drop_packed_copy(slot);
    core.tell_standing(slot);
    Ok(true)
}

fn read_unpacked<S: Storage>(core: &mut Core<S>, copies: &Copies, slot: Slot) -> Result<Vec<u8>> {
    let (mut packed, mut plain) = (Vec::new(), Vec::new());
    for piece in copies.pieces(core, slot).collect::<Vec<_>>() {
        let piece = driver::backed_range(core, piece)?;
        let bytes = core.streams.note(core.storage.map(piece))?;
        packed.try_reserve(bytes.len()).map_err(|_| StorageError::OutOfMemory)?;
        packed.extend_from_slice(&bytes);
    }
    let size = core.table.record(slot).size as usize;
    plain.try_reserve_exact(size).map_err(|_| StorageError::OutOfMemory)?;
    plain.resize(size, 0);
    unpack(&packed, &mut plain)
        .map_err(|_| StorageError::Invalid("a packed host copy is damaged"))?;
    Ok(plain)
}

fn write<S: Storage>(core: &mut Core<S>, copy: &HostCopy, mut bytes: &[u8]) -> Result<()> {
    // Transfers of the pieces' last owners may still be running.
    core.streams.wait_for(copy.stamps.uses())?;
    for piece in copy.ranges(core).collect::<Vec<_>>() {
        let part;
        (part, bytes) = bytes.split_at(bytes.len().min(piece.size as usize));
        if !part.is_empty() {
            let piece = driver::backed_range(core, piece)?;
            let mut mapping = core.streams.note(core.storage.map_mut(piece))?;
            mapping.write(0, part);
            core.streams.note(mapping.finish())?;
        }
    }
    Ok(())
}
