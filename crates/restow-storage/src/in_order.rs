//! The timeline of a back end that sits on another runtime's one queue.

use alloc::sync::Arc;
use core::fmt;
use core::time::Duration;

use crate::host::HostTimeline;
use crate::{StorageError, Timeline};

type Drain = dyn Fn(Duration) -> Result<(), StorageError> + Send + Sync;

/// Counts work as soon as it is handed over, for a back end of which all this is true:
///
/// - All work, the runtime's included, goes down one queue that runs it in order.
/// - That queue's owner keeps a released page alive until the work on it has run.
/// - A copy to or from memory that can be mapped is over, as far as the host can tell, when its
///   submission returns.
///
/// Nothing can then overtake work that was handed over, so a manager never has to wait for it. Only a
/// caller who asks for an idle device does, through [`drain`](Timeline::drain).
#[derive(Clone)]
pub struct InOrderTimeline {
    handed_over: HostTimeline,
    drain: Arc<Drain>,
}

impl InOrderTimeline {
    /// A counter at 0. `drain` blocks until the queue has run all that it was handed, or fails once the
    /// time that it is given has passed.
    pub fn new(
        drain: impl Fn(Duration) -> Result<(), StorageError> + Send + Sync + 'static,
    ) -> Self {
        Self { handed_over: HostTimeline::new(), drain: Arc::new(drain) }
    }

    /// Counts one more submission of a copy queue, and returns its value.
    pub fn advance(&self) -> u64 {
        self.handed_over.advance()
    }

    /// Counts a stream's batch of this value, once its work has been handed over.
    pub fn signal(&self, value: u64) {
        self.handed_over.signal(value);
    }
}

impl PartialEq for InOrderTimeline {
    fn eq(&self, other: &Self) -> bool {
        self.handed_over == other.handed_over
    }
}

impl Eq for InOrderTimeline {}

impl fmt::Debug for InOrderTimeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("InOrderTimeline").field(&self.handed_over).finish()
    }
}

impl Timeline for InOrderTimeline {
    fn reached(&self) -> Result<u64, StorageError> {
        self.handed_over.reached()
    }

    fn wait(&self, value: u64, timeout: Duration) -> Result<(), StorageError> {
        self.handed_over.wait(value, timeout)
    }

    fn drain(&self, timeout: Duration) -> Result<(), StorageError> {
        (self.drain)(timeout)
    }
}
