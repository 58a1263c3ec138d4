//! The runtime's hold on one of its streams.

use alloc::sync::Arc;

use restow_handle::{Inbox, Ticket};

use crate::Error;
use crate::error::Result;
use crate::records::StreamId;

/// A timeline, and the runtime's promise that the work which signals it runs in order: each command
/// sees the writes of the ones before it, within a batch and from one batch to the next.
///
/// Clones are the same stream. Dropping the last never blocks.
#[derive(Clone, Debug)]
pub struct Stream {
    pub(crate) ticket: Arc<Ticket>,
    pub(crate) row: StreamId,
}

impl Stream {
    /// Its name in reports, which its manager gives to no other stream.
    pub fn id(&self) -> u64 {
        self.ticket.key()
    }

    #[inline]
    pub(crate) fn row(&self, inbox: &Inbox) -> Result<StreamId> {
        if inbox.owns(&self.ticket) { Ok(self.row) } else { Err(Error::ForeignStream) }
    }
}
