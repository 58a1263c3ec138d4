//! Submits the copies that cross between the device and the host pool, and the kernels that pack.

use alloc::boxed::Box;
use alloc::vec::Vec;

use restow_storage::packing::{PackJob, PackedSizes};
use restow_storage::{
    CopyList, CopyQueue, MappingMut, Memory, Storage, StorageCopy, StorageError, StorageRange,
    in_lots,
};

use crate::PoolKind;
use crate::call::Call;
use crate::error::Result;
use crate::pooling::driver;
use crate::records::{Core, Point, Role, Slot, Stamps, StreamId};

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

    /// Takes a queue for fetching and one for copying out, in place of any before.
    pub(crate) fn set_queues(&mut self, core: &mut Core<S>, both: [OwnQueue<S>; 2]) -> Result<()> {
        for (_, stream) in self.queues.drain(..) {
            core.streams.clock_mut(stream).role = Role::CopyQueue;
        }
        for queue in both {
            let stream = core.streams.enrol(queue.timeline(), Role::SpillQueue)?;
            self.queues.push((queue, stream));
        }
        Ok(())
    }

    /// Moves the fence after all work without a stream.
    pub(super) fn refresh_fence(&mut self, core: &mut Core<S>, call: &mut Call<S>) -> Result<()> {
        if self.is_fence_stale {
            let end = core.submit(call.queue(), &CopyList::new(), core::iter::empty())?;
            self.fence = Stamps::written_at(end);
            self.is_fence_stale = false;
        }
        Ok(())
    }

    /// Submits packing jobs on the call's queue, to run after the fence and `after`. Returns their end.
    pub(super) fn run(
        &mut self,
        core: &mut Core<S>,
        call: &mut Call<S>,
        jobs: &[PackJob],
        mut after: Stamps,
    ) -> Result<(Point, PackedSizes)> {
        self.refresh_fence(core, call)?;
        after.inherit(&self.fence);
        let (queue, stream) = call.queue();
        let waits = core.streams.waits(after.uses(), Some(stream))?;
        let submitted = core.streams.note(queue.submit_packing(&core.storage, jobs, &waits))?;
        core.copies_unawaited = true;
        Ok((core.streams.copied(stream, submitted.value), submitted.sizes))
    }

    /// Submits a shipment, to run after the fence. It waits for the device only to relay.
    pub(super) fn ship(
        &mut self,
        core: &mut Core<S>,
        call: &mut Call<S>,
        shipment: &mut Shipment,
        direction: Direction,
    ) -> Result<()> {
        self.refresh_fence(core, call)?;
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
        let Shipment { copies, after, end } = shipment;
        let mut submit = |core: &mut Core<S>, list: &CopyList| -> Result<Stamps> {
            *end = Stamps::written_at(core.submit((&mut *queue, stream), list, after.uses())?);
            Ok(end.clone())
        };
        if direction == Direction::ToDevice && relay_bytes(core) > 0 {
            core.streams.wait_for(after.uses())?;
            return relay(core, copies, submit);
        }
        let mut lots = in_lots(copies, SUBMISSION_BYTES, SUBMISSION_COPIES).into_iter();
        lots.try_for_each(|lot| submit(core, &lot.into_iter().collect()).map(drop))
    }
}

/// The bytes of an allocation or a packed copy, without their padding, in the back end's terms.
pub(super) fn bytes_of<S: Storage>(core: &mut Core<S>, row: Slot) -> Result<StorageRange> {
    let range = StorageRange { size: core.table.record(row).size, ..core.range(row)? };
    Ok(driver::backed_range(core, range)?)
}

/// The host copies each lot into an upload page, and the device takes it from there.
fn relay<S: Storage>(
    core: &mut Core<S>,
    copies: &[StorageCopy],
    mut submit: impl FnMut(&mut Core<S>, &CopyList) -> Result<Stamps>,
) -> Result<()> {
    let size = copies.iter().map(|copy| copy.source.size).sum::<u64>().min(relay_bytes(core));
    // The host's cap has left room for this page.
    let page = driver::add_page(core, PoolKind::Host, Memory::Upload, size, u64::MAX)?;
    let mut end = Stamps::default();
    let relayed = in_lots(copies, size, SUBMISSION_COPIES).into_iter().try_for_each(|lot| {
        let relay = driver::backed_range(core, StorageRange::new(page, 0, size))?;
        let list = core.streams.note(fill(&mut core.storage, relay, &lot))?;
        end = submit(core, &list)?;
        Ok(core.streams.wait_for(end.uses())?)
    });
    core.pages.retiring.push((page, end));
    driver::release_retired(core);
    relayed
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
