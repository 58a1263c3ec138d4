//! The debugging aid that overwrites freed and vacated ranges.

use alloc::vec::Vec;

use restow_storage::{
    CopyList, CopyQueue, MappingMut, Storage, StorageCopy, StorageError, StorageRange,
};

use super::stamps::Stamps;
use super::{Core, Role};
use crate::PoolKind;
use crate::error::Result;

/// The byte with which [`Config::poison`](crate::Config::poison) fills memory. Any run of it is a
/// NaN as a float of every width, so it spreads through whatever is computed from it.
pub const POISON: u8 = 0xFF;

/// The size of the page that the poison is copied from, if staging has room.
const SOURCE_SIZE: u64 = 4 << 20;

impl<S: Storage> Core<S> {
    /// Fills the stale ranges that no open batch or guard protects, if staging has room. The call
    /// then waits until that is done.
    #[cold]
    pub(crate) fn poison(&mut self, queue: &mut dyn CopyQueue<S>) -> Result<()> {
        let due = self.busy.all().filter(|entry| {
            entry.stale
                && self.pages.get(entry.range.page).guards == 0
                && !self.streams.any_open(&entry.stamps)
        });
        let due: Vec<StorageRange> = due.map(|entry| entry.range).collect();
        let limits = self.storage.limits();
        let room = self.pages.account(PoolKind::Upload).room().min(limits.max_page_size);
        let largest = due.iter().map(|range| range.size).max().unwrap_or(0);
        let size = largest.min(SOURCE_SIZE).min(room) & !(limits.alignment - 1);
        if size == 0 || self.recordings > 0 {
            return Ok(());
        }
        let stream = self.streams.enrol(queue.timeline(), Role::CopyQueue)?;
        let source = match self.add_page(PoolKind::Upload, size) {
            // A debugging aid must not fail the very calls that would make room.
            Err(StorageError::OutOfMemory) => return Ok(()),
            page => StorageRange::new(page?, 0, size),
        };
        let mut uses = Stamps::default();
        due.iter().for_each(|&range| uses.inherit(&self.busy.stamps_on(range)));
        let submitted = self.streams.waits(uses.uses(), Some(stream)).and_then(|waits| {
            let list = self.poison_copies(source, &due);
            let value = list.and_then(|list| queue.submit(&self.storage, &list, &waits));
            Ok(self.streams.note(value)?)
        });
        let copy = submitted.map(|value| Stamps::written_at(self.streams.copied(stream, value)));
        self.pages.retiring.push((source.page, copy.clone().unwrap_or_default()));
        let copy = copy?;
        for entry in self.busy.all_mut() {
            let key = |range: &StorageRange| (range.page, range.offset);
            if due.binary_search_by_key(&key(&entry.range), key).is_ok() {
                (entry.stale, entry.stamps) = (false, copy.clone());
            }
        }
        self.await_later(&copy);
        Ok(())
    }

    fn poison_copies(
        &mut self,
        source: StorageRange,
        due: &[StorageRange],
    ) -> Result<CopyList, StorageError> {
        let source = self.backed_range(source)?;
        let mut mapping = self.storage.map_mut(source)?;
        mapping.fill(POISON);
        mapping.finish()?;
        let mut list = CopyList::new();
        for range in due {
            let Some(backed) = self.pages.backed(range.page) else { continue };
            for offset in (range.offset..range.end()).step_by(source.size as usize) {
                let target =
                    StorageRange::new(backed.id, offset, source.size.min(range.end() - offset));
                list.push(StorageCopy {
                    source: StorageRange { size: target.size, ..source },
                    target,
                });
            }
        }
        Ok(list)
    }
}
