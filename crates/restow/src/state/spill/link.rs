//! Submits the copies that cross between the device and the host pool.

use alloc::vec::Vec;

use restow_storage::{
    CopyList, CopyQueue, MappingMut, Memory, Storage, StorageCopy, StorageError, StorageRange,
};

use super::queues::Direction;
use crate::PoolKind;
use crate::error::Result;
use crate::state::{Core, Mover, Role, Stamps, State, StreamId};

/// One submission has at most this many bytes and copies: tens of milliseconds over a slow link.
const SUBMISSION_BYTES: u64 = 256 << 20;
const SUBMISSION_COPIES: usize = 1 << 14;
/// The upload page that bytes pass through, where a copy cannot read the host pool.
const RELAY_BYTES: u64 = 16 << 20;

/// Copies on their way to a queue.
#[derive(Debug, Default)]
pub(super) struct Shipment {
    pub(super) copies: Vec<StorageCopy>,
    /// What they must come after.
    pub(super) after: Stamps,
    /// The end of those that were submitted, which may be some even after an error.
    pub(super) end: Stamps,
}

impl<S: Storage> Core<S> {
    /// The part of the host's cap that is kept for the relay page.
    pub(crate) fn relay_bytes(&self) -> u64 {
        let limits = self.storage.limits();
        let share = self.config.spill.map_or(u64::MAX, |cap| cap / 8);
        let bytes = RELAY_BYTES.min(limits.max_page_size).min(share) & !(limits.alignment - 1);
        if limits.plain_readback { 0 } else { bytes.max(limits.alignment) }
    }
}

impl<S: Storage> State<S> {
    /// Marks a point after the work that uses no stream, which has no stamps to show when it ends.
    pub(super) fn raise_fence(&mut self, mover: &mut Mover<'_, '_, S>) -> Result<()> {
        if self.spill.is_past_fence {
            let (queue, stream) = mover.queue();
            let submitted = queue.submit(&self.core.storage, &CopyList::new(), &[]);
            let value = self.core.streams.note(submitted)?;
            self.spill.fence = Stamps::written_at(self.core.streams.copied(stream, value));
            self.spill.is_past_fence = false;
        }
        Ok(())
    }

    /// Submits a shipment, to run after the fence. Only a relay waits for it.
    pub(super) fn ship(
        &mut self,
        shipment: &mut Shipment,
        direction: Direction,
        mover: &mut Mover<'_, '_, S>,
    ) -> Result<()> {
        self.raise_fence(mover)?;
        if shipment.copies.is_empty() {
            return Ok(());
        }
        shipment.after.inherit(&self.spill.fence);
        let core = &mut self.core;
        for copy in &mut shipment.copies {
            copy.source = core.backed_range(copy.source)?;
            copy.target = core.backed_range(copy.target)?;
        }
        let (queue, stream) = match &mut self.spill.queues {
            Some(queues) => queues.get(direction),
            None => mover.queue(),
        };
        core.copies_unawaited |= core.streams.clock(stream).role == Role::CopyQueue;
        let mut link = Link { core, queue, stream };
        if direction == Direction::ToDevice && link.core.relay_bytes() > 0 {
            return link.relay(shipment);
        }
        let lots = in_lots(&shipment.copies, SUBMISSION_BYTES);
        lots.into_iter().try_for_each(|lot| link.submit(&lot.into_iter().collect(), shipment))
    }
}

struct Link<'a, S: Storage> {
    core: &'a mut Core<S>,
    queue: &'a mut dyn CopyQueue<S>,
    stream: StreamId,
}

impl<S: Storage> Link<'_, S> {
    fn submit(&mut self, list: &CopyList, shipment: &mut Shipment) -> Result<()> {
        let Core { streams, storage, .. } = &mut *self.core;
        let waits = streams.waits(shipment.after.uses(), Some(self.stream))?;
        let value = streams.note(self.queue.submit(storage, list, &waits))?;
        shipment.end = Stamps::written_at(streams.copied(self.stream, value));
        Ok(())
    }

    /// The host copies each lot into an upload page, and the device takes it from there.
    fn relay(&mut self, shipment: &mut Shipment) -> Result<()> {
        let bytes: u64 = shipment.copies.iter().map(|copy| copy.source.size).sum();
        let size = bytes.min(self.core.relay_bytes());
        self.core.streams.wait_for(shipment.after.uses())?;
        let page = self.core.add_page_of(PoolKind::Host, Memory::Upload, size)?;
        let relayed = in_lots(&shipment.copies, size).into_iter().try_for_each(|lot| {
            let relay = self.core.backed_range(StorageRange::new(page, 0, size))?;
            let list = fill(&mut self.core.storage, relay, &lot);
            let list = self.core.streams.note(list)?;
            self.submit(&list, shipment)?;
            Ok(self.core.streams.wait_for(shipment.end.uses())?)
        });
        self.core.pages.retiring.push((page, shipment.end.clone()));
        self.core.release_retired();
        relayed
    }
}

/// Copies the sources of `lot` into `relay` on the host. Returns the copies from there to the targets.
fn fill<S: Storage>(
    storage: &mut S,
    relay: StorageRange,
    lot: &[StorageCopy],
) -> Result<CopyList, StorageError> {
    let (mut mapping, mut list, mut at) = (storage.map_mut(relay)?, CopyList::new(), 0);
    for &StorageCopy { source, target } in lot {
        mapping.write(at as usize, &storage.map(source)?);
        list.push(StorageCopy { source: StorageRange::new(relay.page, at, source.size), target });
        at += source.size;
    }
    mapping.finish().map(|()| list)
}

/// Cuts copies into lots of at most `most` bytes, splitting a copy where a lot ends.
fn in_lots(copies: &[StorageCopy], most: u64) -> Vec<Vec<StorageCopy>> {
    let (mut lots, mut room) = (Vec::<Vec<StorageCopy>>::new(), 0);
    for copy in copies {
        let mut done = 0;
        while done < copy.source.size {
            if room == 0 || lots.last().is_some_and(|lot| lot.len() == SUBMISSION_COPIES) {
                lots.push(Vec::new());
                room = most;
            }
            let size = room.min(copy.source.size - done);
            let part =
                |range: StorageRange| StorageRange::new(range.page, range.offset + done, size);
            let part = StorageCopy { source: part(copy.source), target: part(copy.target) };
            lots.last_mut().into_iter().for_each(|lot| lot.push(part));
            (done, room) = (done + size, room - size);
        }
    }
    lots
}
