//! The debugging aid that overwrites freed and vacated ranges.

use alloc::vec::Vec;

use restow_storage::{
    CopyList, MappingMut, Memory, Storage, StorageCopy, StorageError, StorageRange,
};

use super::driver;
use crate::PoolKind;
use crate::call::Call;
use crate::error::Result;
use crate::records::{Core, Stamps};

/// The byte with which [`Config::poison`](crate::Config::poison) fills memory. Any run of it is a
/// NaN as a float of every width, so it spreads through whatever is computed from it.
pub const POISON: u8 = 0xFF;

/// The size of the page that the poison is copied from, if staging has room.
const SOURCE_SIZE: u64 = 4 << 20;

/// Fills the freed ranges that no open batch or guard protects, if the manager poisons, the call has a
/// queue and staging has room. The call then waits until that is done.
pub(crate) fn fill_freed<S: Storage>(core: &mut Core<S>, call: &mut Call<S>) -> Result<()> {
    if !core.config.poison || !call.has_queue() || core.recordings > 0 {
        return Ok(());
    }
    let due = core.busy.all().filter(|entry| {
        let page = core.pages.get(entry.range.page);
        // An arena that sleeps has no memory.
        let is_asleep = page.pieces.is_some() && page.size == 0;
        entry.stale && page.guards == 0 && !is_asleep && !core.streams.any_open(&entry.stamps)
    });
    let due: Vec<StorageRange> = due.map(|entry| entry.range).collect();
    let (limits, room) = (core.storage.limits(), core.pages.account(PoolKind::Upload).room());
    let largest = due.iter().map(|range| range.size).max().unwrap_or(0);
    let size = largest.min(SOURCE_SIZE).min(room).min(limits.max_page_size);
    let size = size & !(limits.alignment - 1);
    if size == 0 {
        return Ok(());
    }
    let source = match driver::add_page(core, PoolKind::Upload, Memory::Upload, size, room) {
        // A debugging aid must not fail the very calls that would make room.
        Err(StorageError::OutOfMemory) => return Ok(()),
        page => StorageRange::new(page?, 0, size),
    };
    let uses = Stamps::after(&due.iter().map(|&it| core.busy.stamps_on(it)).collect::<Vec<_>>());
    let list = copies(core, source, &due);
    let list = core.streams.note(list).map_err(Into::into);
    let copy =
        list.and_then(|it| core.submit(call.queue(), &it, uses.uses())).map(Stamps::written_at);
    core.pages.retiring.push((source.page, copy.clone().unwrap_or_default()));
    let copy = copy?;
    for entry in core.busy.all_mut() {
        let key = |range: &StorageRange| (range.page, range.offset);
        if due.binary_search_by_key(&key(&entry.range), key).is_ok() {
            (entry.stale, entry.stamps) = (false, copy.clone());
        }
    }
    call.await_at_end(core, &copy);
    Ok(())
}

/// Fills `source` with poison, and returns the copies that spread it over `due`.
fn copies<S: Storage>(
    core: &mut Core<S>,
    source: StorageRange,
    due: &[StorageRange],
) -> Result<CopyList, StorageError> {
    let source = driver::backed_range(core, source)?;
    let mut mapping = core.storage.map_mut(source)?;
    mapping.fill(POISON);
    mapping.finish()?;
    let mut list = CopyList::new();
    for range in due {
        let Some(backed) = core.pages.backed(range.page) else { continue };
        for offset in (range.offset..range.end()).step_by(source.size as usize) {
            let size = source.size.min(range.end() - offset);
            let target = StorageRange::new(backed.id, offset, size);
            list.push(StorageCopy { source: StorageRange { size, ..source }, target });
        }
    }
    Ok(list)
}
