//! Marking what failed work has left wrong, so that nobody reads it for a result.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::RangeBounds;

use restow_handle::Handle;
use restow_storage::Storage;

use crate::Manager;
use crate::error::{Result, span_of};
use crate::marks::Failure;

impl<S: Storage> Manager<S> {
    /// Marks some bytes with an error, which a read of any of them gets as [`Error::FailedWith`](crate::Error::FailedWith).
    /// It replaces older marks there and follows the allocation through moves. [Writing](Self::write)
    /// a byte clears its mark.
    ///
    /// # Errors
    /// [`Error::OutOfRange`](crate::Error::OutOfRange),
    /// [`Error::ForeignHandle`](crate::Error::ForeignHandle) or
    /// [`Error::NoMemory`](crate::Error::NoMemory).
    pub fn mark_failed_with(
        &self,
        handle: &Handle,
        bytes: impl RangeBounds<u64>,
        cause: Arc<dyn core::error::Error + Send + Sync>,
    ) -> Result<()> {
        let (slot, table) = (self.slot(handle)?, &mut self.lock().core.table);
        let span = span_of(&bytes, table.record(slot).asked())?;
        table.update_extras(slot, |extras| {
            extras.marks.add(Failure { range: span, cause });
            extras.overwritten_at = None;
        });
        Ok(())
    }

    /// Clears the marks of some bytes.
    ///
    /// # Errors
    /// [`Error::OutOfRange`](crate::Error::OutOfRange),
    /// [`Error::ForeignHandle`](crate::Error::ForeignHandle) or
    /// [`Error::NoMemory`](crate::Error::NoMemory).
    pub fn clear_failure(&self, handle: &Handle, bytes: impl RangeBounds<u64>) -> Result<()> {
        let (slot, table) = (self.slot(handle)?, &mut self.lock().core.table);
        table.clear_marks(slot, &span_of(&bytes, table.record(slot).asked())?);
        Ok(())
    }

    /// All of an allocation's marks, in order.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`](crate::Error::ForeignHandle) or
    /// [`Error::NoMemory`](crate::Error::NoMemory).
    pub fn failures(&self, handle: &Handle) -> Result<Vec<Failure>> {
        let (slot, table) = (self.slot(handle)?, &self.lock().core.table);
        Ok(table.extras(slot).map(|extras| extras.marks.parts.clone()).unwrap_or_default())
    }
}
