//! Marking what failed work has left wrong, so that nobody reads it for a result.

use alloc::string::ToString;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::RangeBounds;

use restow_handle::Handle;
use restow_storage::Storage;

use crate::error::{Result, span_of};
use crate::marks::Failure;
use crate::{Error, Manager};

impl<S: Storage> Manager<S> {
    /// Marks an allocation whose producing work failed. The mark follows it through moves, reads
    /// report it as [`Error::Failed`], and overwriting all of it clears it.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`] or [`Error::NoMemory`].
    pub fn mark_failed(&self, handle: &Handle, reason: &str) -> Result<()> {
        self.lock().core.table.update_extras(self.slot(handle)?, |extras| {
            (extras.marks.whole, extras.overwritten_at) = (Some(reason.into()), None);
        });
        Ok(())
    }

    /// Marks some bytes with an error, which a read of any of them gets as [`Error::FailedWith`].
    /// It replaces older such marks there, and [writing](Self::write) a byte clears that byte.
    ///
    /// # Errors
    /// [`Error::OutOfRange`], [`Error::ForeignHandle`] or [`Error::NoMemory`].
    pub fn mark_failed_with(
        &self,
        handle: &Handle,
        bytes: impl RangeBounds<u64>,
        cause: Arc<dyn core::error::Error + Send + Sync>,
    ) -> Result<()> {
        let (slot, table) = (self.slot(handle)?, &mut self.lock().core.table);
        let span = span_of(&bytes, table.record(slot).asked())?;
        table.update_extras(slot, |extras| {
            extras.marks.add(Failure::new(span, cause));
            extras.overwritten_at = None;
        });
        Ok(())
    }

    /// Clears the marks of some bytes. That of [`mark_failed`](Self::mark_failed) goes only with all of them.
    ///
    /// # Errors
    /// [`Error::OutOfRange`], [`Error::ForeignHandle`] or [`Error::NoMemory`].
    pub fn clear_failure(&self, handle: &Handle, bytes: impl RangeBounds<u64>) -> Result<()> {
        let (slot, table) = (self.slot(handle)?, &mut self.lock().core.table);
        table.clear_marks(slot, &span_of(&bytes, table.record(slot).asked())?);
        Ok(())
    }

    /// The reason of an allocation's first mark, if it has any.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`] or [`Error::NoMemory`].
    pub fn failure(&self, handle: &Handle) -> Result<Option<Arc<str>>> {
        let first = self.failures(handle)?.into_iter().next();
        Ok(first.map(|failure| match failure.cause().downcast_ref() {
            Some(Error::Failed(reason)) => reason.clone(),
            _ => failure.cause().to_string().into(),
        }))
    }

    /// All of an allocation's marks, in order. That of [`mark_failed`](Self::mark_failed) comes first,
    /// with [`Error::Failed`] as its cause.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`] or [`Error::NoMemory`].
    pub fn failures(&self, handle: &Handle) -> Result<Vec<Failure>> {
        let (slot, table) = (self.slot(handle)?, &self.lock().core.table);
        let Some(marks) = table.extras(slot).map(|it| &it.marks) else { return Ok(Vec::new()) };
        let size = table.record(slot).asked();
        let whole =
            marks.whole.clone().map(|it| Failure::new(0..size, Arc::new(Error::Failed(it))));
        Ok(whole.into_iter().chain(marks.parts.iter().cloned()).collect())
    }
}
