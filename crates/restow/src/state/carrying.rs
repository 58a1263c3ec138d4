//! Copies allocations between the device and the host pool, and waits for them.

use alloc::vec::Vec;

use restow_storage::{
    CopyList, CopyQueue, MappingMut, Memory, Storage, StorageCopy, StorageError, StorageRange,
};

use super::stamps::{Stamps, StreamId};
use super::{Core, Mover, Placed, Slot, State};
use crate::PoolKind;
use crate::error::Result;

/// One submission has at most this many bytes and copies: tens of milliseconds over a slow link.
const SUBMISSION_BYTES: u64 = 256 << 20;
const SUBMISSION_COPIES: usize = 1 << 14;
/// The upload page that bytes pass through, where a copy cannot read the host pool.
const RELAY_BYTES: u64 = 16 << 20;

/// A queue, and the copies that it has been given.
struct Carrier<'a, S: Storage> {
    queue: &'a mut dyn CopyQueue<S>,
    stream: StreamId,
    /// What the copies must come after.
    uses: Stamps,
    /// The end of the last one.
    submitted: Stamps,
}

impl<S: Storage> State<S> {
    /// Moves each allocation to a block of another pool. After an error none has moved, and the new
    /// blocks are freed.
    pub(super) fn carry(
        &mut self,
        targets: Vec<(Slot, Placed)>,
        mover: &mut Mover<'_, '_, S>,
    ) -> Result<()> {
        let Mover::Queue(queue, stream) = mover else { unreachable!("parking has a queue") };
        let (uses, submitted) = Default::default();
        let mut carrier = Carrier { queue: &mut **queue, stream: *stream, uses, submitted };
        let mut copies = Vec::with_capacity(targets.len());
        for (slot, placed) in &targets {
            let (source, target) =
                (self.range(*slot)?, self.pools.of(placed.pool).range(placed.block));
            carrier.uses.inherit(self.core.table.stamps(*slot));
            carrier.uses.inherit(&placed.stamps);
            copies.push(StorageCopy { source, target });
        }
        let copied = carrier.copy(&mut self.core, copies);
        if copied.is_ok() {
            self.core.generations.advance();
        }
        for (slot, mut placed) in targets {
            if copied.is_ok() {
                self.switch(slot, placed);
            } else {
                // The copies may still be running.
                carrier
                    .submitted
                    .uses()
                    .for_each(|copy| _ = self.core.table.stamps_mut(slot).add(copy, false));
                placed.stamps.inherit(&carrier.submitted);
                self.unplace(placed);
            }
        }
        copied
    }

    /// Gives an allocation its new block, once no work touches either.
    fn switch(&mut self, slot: Slot, placed: Placed) {
        let generation = self.core.generations.current();
        let record = self.core.table.record_mut(slot);
        let pool = core::mem::replace(&mut record.pool, placed.pool);
        let block =
            record.block.replace(placed.block).expect("only an allocation with bytes moves");
        record.generation = generation;
        self.core.generations.log(record.id);
        let stamps = self.core.table.replace_stamps(slot, Stamps::default());
        self.unplace(Placed { pool, block, stamps });
    }
}

impl<S: Storage> Carrier<'_, S> {
    fn copy(&mut self, core: &mut Core<S>, mut copies: Vec<StorageCopy>) -> Result<()> {
        let from_host =
            |copy: &StorageCopy| core.pages.get(copy.source.page).pool == PoolKind::Host;
        let needs_relay =
            copies.first().is_some_and(from_host) && !core.storage.limits().plain_readback;
        for copy in &mut copies {
            *copy = StorageCopy {
                source: core.backed_range(copy.source)?,
                target: core.backed_range(copy.target)?,
            };
        }
        if needs_relay {
            return self.relay(core, &copies);
        }
        for copies in in_lots(&copies, SUBMISSION_BYTES) {
            self.submit(core, &copies.into_iter().collect())?;
        }
        self.wait(core)
    }

    /// The host copies each lot into an upload page, and the device takes it from there.
    fn relay(&mut self, core: &mut Core<S>, copies: &[StorageCopy]) -> Result<()> {
        let limits = core.storage.limits();
        let most = RELAY_BYTES.min(limits.max_page_size) & !(limits.alignment - 1);
        let size = copies.iter().map(|copy| copy.source.size).sum::<u64>().min(most);
        core.streams.wait_for(self.uses.uses())?;
        let page = core.add_page_of(PoolKind::Host, Memory::Upload, size)?;
        let relayed = in_lots(copies, size).into_iter().try_for_each(|lot| {
            let relay = core.backed_range(StorageRange::new(page, 0, size))?;
            let list = fill(&mut core.storage, relay, &lot);
            let list = core.streams.note(list)?;
            self.submit(core, &list)?;
            self.wait(core)
        });
        core.pages.retiring.push((page, self.submitted.clone()));
        core.release_retired();
        relayed
    }

    fn submit(&mut self, core: &mut Core<S>, list: &CopyList) -> Result<()> {
        let waits = core.streams.waits(self.uses.uses(), Some(self.stream))?;
        let value = core.streams.note(self.queue.submit(&core.storage, list, &waits))?;
        self.submitted = Stamps::written_at(core.streams.copied(self.stream, value));
        Ok(())
    }

    fn wait(&self, core: &mut Core<S>) -> Result<()> {
        Ok(core.streams.wait_for(self.submitted.uses().chain(self.uses.uses()))?)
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
