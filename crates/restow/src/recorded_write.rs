//! An upload that is a part of the runtime's own batch.

use alloc::vec::Vec;

use restow_handle::Handle;
use restow_storage::{CopyList, CopyRecorder, Storage, StorageCopy, StorageRange};

use crate::error::{Result, span_at};
use crate::pooling::driver;
use crate::state::uses;
use crate::{Access, Batch, Error, Manager};

impl<S: Storage> Manager<S> {
    /// Records a write of `bytes` at `offset` into the command buffer that `batch` stands for. Unlike
    /// [`write`](Self::write), it may go to memory that this batch uses or has freed. It never submits
    /// or moves, and blocks only while staging is at its cap.
    ///
    /// Writing all of the allocation counts as [`Access::Overwrite`], and any less as [`Access::Write`].
    ///
    /// # Errors
    /// [`Error::Invalid`] unless it starts at a multiple of
    /// [`Limits::copy_alignment`](restow_storage::Limits::copy_alignment), and ends at one or with the
    /// allocation. [`Error::Full`] if staging has no room, which a batch holds until it has run.
    /// [`Error::OutOfRange`], or as [`resolve_in`](Self::resolve_in). Nothing was recorded.
    pub fn record_write(
        &self,
        batch: &mut Batch,
        handle: &Handle,
        offset: u64,
        bytes: &[u8],
        recorder: &mut dyn CopyRecorder<S>,
    ) -> Result<()> {
        let (end, slot, size) = (batch.end(&self.inbox)?, self.slot(handle)?, self.size(handle)?);
        let span = span_at(offset, bytes.len() as u64, size)?;
        if span.is_empty() {
            return Ok(());
        }
        let is_aligned = |at: u64| at.is_multiple_of(self.limits().copy_alignment);
        if !(is_aligned(span.start) && (is_aligned(span.end) || span.end == size)) {
            let why = "a recorded write must be aligned as the device's copies are";
            return Err(Error::Invalid(why));
        }

        let mut staged = Vec::new();
        for chunk in self.chunks(&span) {
            let staging = self.stage(&chunk, [(&span, bytes)], staged.is_empty())?;
            staged.push((self.slot(&staging.handle)?, chunk, staging));
        }

        let access = if span == (0..size) { Access::Overwrite } else { Access::Write };
        self.backing(|| {
            let state = &mut *self.current();
            self.use_of(slot, access).check_in(state, end)?;
            let (core, mut list) = (&mut state.core, CopyList::new());
            // Another thread may have resized it meanwhile.
            span_at(offset, bytes.len() as u64, core.table.record(slot).asked())?;
            let own = driver::backed_range(core, core.range(slot)?)?;
            for (staging, chunk, _) in &staged {
                let (source, size) = (core.range(*staging)?, chunk.end - chunk.start);
                let source = driver::backed_range(core, StorageRange { size, ..source })?;
                let target = StorageRange::new(own.page, own.offset + chunk.start, size);
                list.push(StorageCopy { source, target });
            }
            core.streams.note(recorder.record(&core.storage, &list, &core.streams.wait_at(end)))?;
            staged.iter().for_each(|&(staging, ..)| uses::stamp(core, staging, end, Access::Read));
            uses::stamp(core, slot, end, access);
            Ok(())
        })
    }
}
