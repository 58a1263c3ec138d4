//! Submits the copies that cross between the device and the host pool.

use alloc::boxed::Box;
use alloc::vec::Vec;

use restow_storage::{
    CopyList, CopyQueue, MappingMut, Memory, Storage, StorageCopy, StorageError, StorageRange,
};

use crate::call::Call;
use crate::error::Result;
use crate::pooling::driver;
use crate::records::{Core, Role, Stamps, StreamId};
use crate::{Error, PoolKind};

/// One submission has at most this many bytes and copies: tens of milliseconds over a slow link.
const SUBMISSION_BYTES: u64 = 256 << 20;
const SUBMISSION_COPIES: usize = 1 << 14;
/// The size of the upload page that bytes pass through, where a copy cannot read the host pool.
const RELAY_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    ToDevice,
    ToHost,
}

/// Copies on their way to a queue.
#[derive(Debug, Default)]
pub(super) struct Shipment {
    pub(super) copies: Vec<StorageCopy>,
    /// The work that they must come after.
    pub(super) after: Stamps,
    /// The end of the copies that were submitted. Some may have been, even after an error.
    pub(super) end: Stamps,
}

type OwnQueue<S> = Box<dyn CopyQueue<S> + Send>;

pub(crate) struct Link<S: Storage> {
    /// The queues that only spilling uses, one for each [`Direction`], or none.
    pub(crate) queues: Vec<(OwnQueue<S>, StreamId)>,
    /// Work without a stream has no stamps. The fence is a point after all such work, unless more may
    /// have been submitted since, which makes it stale.
    pub(super) fence: Stamps,
    pub(crate) is_fence_stale: bool,
}

/// The part of the host's cap that is kept for the relay page.
pub(crate) fn relay_bytes<S: Storage>(core: &Core<S>) -> u64 {
    let limits = core.storage.limits();
    let share = core.config.spill.map_or(u64::MAX, |cap| cap / 8);
    let bytes = RELAY_BYTES.min(limits.max_page_size).min(share) & !(limits.alignment - 1);
    if limits.plain_readback { 0 } else { bytes.max(limits.alignment) }
}

impl<S: Storage> Link<S> {
    pub(super) fn new() -> Self {
        Self { queues: Vec::new(), fence: Stamps::default(), is_fence_stale: false }
    }

    /// Takes a queue for fetching and one for copying out.
    pub(crate) fn set_queues(
        &mut self,
        core: &mut Core<S>,
        queues: [OwnQueue<S>; 2],
    ) -> Result<()> {
        if !self.queues.is_empty() {
            return Err(Error::Invalid("the manager has spill queues already"));
        }
        for queue in queues {
            let stream = core.streams.enrol(queue.timeline(), Role::SpillQueue)?;
            self.queues.push((queue, stream));
        }
        Ok(())
    }

    /// Submits a shipment, to run after the fence. It waits for the device only to relay.
    pub(super) fn ship(
        &mut self,
        core: &mut Core<S>,
        call: &mut Call<'_, S>,
        shipment: &mut Shipment,
        direction: Direction,
    ) -> Result<()> {
        if self.is_fence_stale {
            let (queue, stream) = call.queue();
            let value = core.streams.note(queue.submit(&core.storage, &CopyList::new(), &[]))?;
            self.fence = Stamps::written_at(core.streams.copied(stream, value));
            self.is_fence_stale = false;
        }
        if shipment.copies.is_empty() {
            return Ok(());
        }
        shipment.after.inherit(&self.fence);
        for copy in &mut shipment.copies {
            copy.source = driver::backed_range(core, copy.source)?;
            copy.target = driver::backed_range(core, copy.target)?;
        }
        core.copies_unawaited |= self.queues.is_empty();
        let (queue, stream) = match self.queues.get_mut(direction as usize) {
            Some((queue, stream)) => (&mut **queue as &mut dyn CopyQueue<S>, *stream),
            None => call.queue(),
        };
        let mut sender = Sender { core, queue, stream };
        if direction == Direction::ToDevice && relay_bytes(sender.core) > 0 {
            return sender.relay(shipment);
        }
        let lots = in_lots(&shipment.copies, SUBMISSION_BYTES);
        lots.into_iter().try_for_each(|lot| sender.submit(&lot.into_iter().collect(), shipment))
    }
}

/// The queue that one shipment takes.
struct Sender<'a, S: Storage> {
    core: &'a mut Core<S>,
    queue: &'a mut dyn CopyQueue<S>,
    stream: StreamId,
}

impl<S: Storage> Sender<'_, S> {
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
        let size = bytes.min(relay_bytes(self.core));
        self.core.streams.wait_for(shipment.after.uses())?;
        // The host's cap has left room for this page.
        let page = driver::add_page(self.core, PoolKind::Host, Memory::Upload, size, u64::MAX)?;
        let relayed = in_lots(&shipment.copies, size).into_iter().try_for_each(|lot| {
            let relay = driver::backed_range(self.core, StorageRange::new(page, 0, size))?;
            let list = fill(&mut self.core.storage, relay, &lot);
            let list = self.core.streams.note(list)?;
            self.submit(&list, shipment)?;
            Ok(self.core.streams.wait_for(shipment.end.uses())?)
        });
        self.core.pages.retiring.push((page, shipment.end.clone()));
        driver::release_retired(self.core);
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
