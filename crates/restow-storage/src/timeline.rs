//! Counters that say how far a device has got.

use core::fmt::Debug;
use core::time::Duration;

use crate::StorageError;

/// A counter that only rises, as the work of one stream finishes. Clones are the same counter, and
/// compare equal.
///
/// No work signals `u64::MAX`. After a GPU reset on Windows every counter reads that value and every
/// wait succeeds, so a back end that sees it reports [`StorageError::DeviceLost`].
pub trait Timeline: Clone + PartialEq + Debug + Send + Sync + 'static {
    /// The highest value reached so far. Never blocks.
    ///
    /// # Errors
    /// [`StorageError::DeviceLost`] from the moment that the back end knows of the loss.
    fn reached(&self) -> Result<u64, StorageError>;

    /// Blocks until the counter is at least `value`. The work's writes are then visible to mappings.
    ///
    /// # Errors
    /// [`StorageError::TimedOut`] if `timeout` passes first, or [`StorageError::DeviceLost`].
    fn wait(&self, value: u64, timeout: Duration) -> Result<(), StorageError>;

    /// Blocks until the device has run all the work that the counter has counted. There is nothing
    /// to do unless it counts work early, as an [`InOrderTimeline`](crate::InOrderTimeline) does.
    ///
    /// # Errors
    /// As [`wait`](Self::wait).
    fn drain(&self, timeout: Duration) -> Result<(), StorageError> {
        let _ = timeout;
        Ok(())
    }
}

/// A point on a timeline, for work to wait on or to signal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wait<T> {
    /// The counter.
    pub timeline: T,
    /// The point is passed once the counter is at least this.
    pub value: u64,
}
