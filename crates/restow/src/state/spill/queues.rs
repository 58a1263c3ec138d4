//! The queues that spilling may have to itself, one for each way across the link.

use alloc::boxed::Box;

use restow_storage::{CopyQueue, Storage};

use crate::error::Result;
use crate::state::streams::Streams;
use crate::state::{Role, StreamId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    ToDevice,
    ToHost,
}

type OwnQueue<S> = Box<dyn CopyQueue<S> + Send>;

/// The queues that only spilling uses, by [`Direction`].
pub(crate) struct OwnQueues<S: Storage>([(OwnQueue<S>, StreamId); 2]);

impl<S: Storage> OwnQueues<S> {
    pub(crate) fn new(
        streams: &mut Streams<S::Timeline>,
        fetch: OwnQueue<S>,
        save: OwnQueue<S>,
    ) -> Result<Self> {
        let mut enrolled = |queue: OwnQueue<S>| -> Result<_> {
            let stream = streams.enrol(queue.timeline(), Role::SpillQueue)?;
            Ok((queue, stream))
        };
        Ok(Self([enrolled(fetch)?, enrolled(save)?]))
    }

    /// The queue for one way, and its stream.
    pub(super) fn get(&mut self, direction: Direction) -> (&mut dyn CopyQueue<S>, StreamId) {
        let (queue, stream) = &mut self.0[direction as usize];
        (&mut **queue, *stream)
    }

    pub(crate) fn streams(&self) -> [StreamId; 2] {
        [self.0[0].1, self.0[1].1]
    }
}
