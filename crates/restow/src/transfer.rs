//! Uploads and read-backs of any size, in chunks through bounded staging.
//!
//! Each chunk finds the allocation afresh, so it may move between two of them. The host's own
//! copying is done without the manager's lock.

use alloc::collections::VecDeque;
use alloc::vec;
use core::ops::Range;

use restow_handle::Handle;
use restow_storage::{CopyList, CopyQueue, Memory, Storage, StorageCopy, StorageRange, holding};

use crate::call::Stop;
use crate::error::{Result, overlap, span_at};
use crate::marks::WHOLE;
use crate::pooling::driver;
use crate::records::{Record, Role, Slot, flag};
use crate::staging::{Claim, Staging};
use crate::state::State;
use crate::swapping::unpack_on_host;
use crate::{Access, Error, Manager, Request};

/// Large enough that a submission costs little beside it, and small enough that the device starts
/// on one chunk while the host fills the next.
const CHUNK: u64 = 4 << 20;
/// How many chunks of a read-back are in flight at once.
const READ_AHEAD: usize = 3;

impl<S: Storage> Manager<S> {
    /// Writes `bytes` at `offset`. Later uses of the allocation see them, on any stream. It
    /// [clears](Self::clear_failure) their failure marks. Never moves anything.
    ///
    /// For device memory it returns once the last copy is submitted, and blocks only while staging is
    /// at its cap, or to complete a word that the device cannot copy in part. For the other kinds it
    /// waits until no work uses the allocation, and writes it directly. A [packed](crate::Config::packing)
    /// allocation is first unpacked on the host, which is slow.
    ///
    /// Threads may write different bytes of one allocation at once, even of one
    /// [word](restow_storage::Limits::copy_alignment). Batches and mappings must keep off such a word.
    ///
    /// # Errors
    /// [`Error::OutOfRange`], [`Error::Unsubmitted`], [`Error::Mapped`], [`Error::Full`] if staging has
    /// no room, an error of the handle, or the back end's. Some of the bytes may have been written.
    pub fn write(
        &self,
        handle: &Handle,
        offset: u64,
        bytes: &[u8],
        queue: &mut dyn CopyQueue<S>,
    ) -> Result<()> {
        // A write that completes a word keeps the allocation's other writers waiting meanwhile.
        let is_aligned = (offset | bytes.len() as u64).is_multiple_of(self.limits().copy_alignment);
        self.transferring(if is_aligned { 1 } else { u64::MAX }, queue, |queue| {
            let mut transfer = Transfer::open(self, handle, (offset, bytes.len()), true, queue)?;
            if transfer.record.kind.memory() == Memory::Device {
                transfer.upload(bytes)?;
            } else {
                self.write_mapped(handle, &WHOLE, [(&transfer.span, bytes)])?;
            }
            self.lock().core.table.clear_marks(transfer.slot, &transfer.span);
            Ok(())
        })
    }

    /// Fills `bytes` from `offset`, as all submitted work leaves them. Blocks until they have arrived.
    /// Never moves anything.
    ///
    /// # Errors
    /// [`Error::FailedWith`] if they are marked, and otherwise as [`write`](Self::write).
    pub fn read(
        &self,
        handle: &Handle,
        offset: u64,
        bytes: &mut [u8],
        queue: &mut dyn CopyQueue<S>,
    ) -> Result<()> {
        self.transferring(READ_AHEAD as u64, queue, |queue| {
            let mut transfer = Transfer::open(self, handle, (offset, bytes.len()), false, queue)?;
            let (memory, span) = (transfer.record.kind.memory(), transfer.span.clone());
            // A back end like wgpu maps uniform memory by waiting for a copy, which would be under the lock.
            if memory == Memory::Device
                || (memory == Memory::Uniform && !self.limits().plain_readback)
            {
                return transfer.download(&span, bytes);
            }
            bytes.copy_from_slice(&self.map_when_idle(handle)?[offset as usize..span.end as usize]);
            Ok(())
        })
    }

    /// Runs a transfer that holds up to `chunks` chunks of staging at once.
    ///
    /// A thread may transfer while it holds its queue's lock. So no other transfer may wait for that lock
    /// while it has something that this thread needs. Those that take the lock only to submit share half of
    /// the staging, and any other holds the lock throughout.
    pub(crate) fn transferring<R>(
        &self,
        chunks: u64,
        queue: &mut dyn CopyQueue<S>,
        transfer: impl FnOnce(&mut dyn CopyQueue<S>) -> R,
    ) -> R {
        let Some(lock) = queue.queue_lock() else { return transfer(queue) };
        // Poisoning needs the queue, even during a turn at a mapped allocation.
        let most =
            if self.config.poison { 0 } else { self.config.staging_cap / 2 / self.chunk_size() };
        self.transfers.promising(chunks, most, |is_promised| {
            holding(&[(!is_promised).then_some(&lock)], || transfer(queue))
        })
    }

    fn chunk_size(&self) -> u64 {
        let limits = self.limits();
        let most = CHUNK.min(self.config.staging_cap / 8).min(limits.max_page_size);
        (most & !(limits.alignment - 1)).max(limits.alignment)
    }

    /// Staging for a chunk. If the transfer holds none, it waits for that of other threads.
    pub(crate) fn staging(
        &self,
        memory: Memory,
        chunk: &Range<u64>,
        holds_none: bool,
    ) -> Result<Staging<'_>> {
        let request = Request::new(chunk.end - chunk.start).memory(memory).wait(true);
        self.transfers.staging(holds_none, self.config.timeout, || self.reserve(request))
    }

    /// Aligned ranges that cover `span`. Only the first and the last may reach past it.
    pub(crate) fn chunks(&self, span: &Range<u64>) -> impl Iterator<Item = Range<u64>> + use<S> {
        let (limits, size) = (self.limits(), self.chunk_size());
        let start = span.start & !(limits.copy_alignment - 1);
        let end =
            if span.is_empty() { start } else { span.end.next_multiple_of(limits.copy_alignment) };
        (start..end).step_by(size as usize).map(move |at| at..end.min(at + size))
    }

    /// Upload staging for a chunk, filled from `parts`: spans of the allocation, each with its bytes.
    pub(crate) fn stage<'p>(
        &self,
        chunk: &Range<u64>,
        parts: impl IntoIterator<Item = (&'p Range<u64>, &'p [u8])>,
        holds_none: bool,
    ) -> Result<Staging<'_>> {
        let staging = self.staging(Memory::Upload, chunk, holds_none)?;
        self.write_mapped(&staging.handle, chunk, parts).map(|()| staging)
    }
}

/// A read or a write of some bytes of one allocation.
pub(crate) struct Transfer<'a, S: Storage> {
    manager: &'a Manager<S>,
    queue: &'a mut dyn CopyQueue<S>,
    slot: Slot,
    pub(crate) record: Record,
    span: Range<u64>,
    /// Transfers that map an allocation take turns, since each would find it mapped by the other.
    _turn: Option<Claim<'a>>,
}

impl<'a, S: Storage> Transfer<'a, S> {
    pub(crate) fn open(
        manager: &'a Manager<S>,
        handle: &Handle,
        (offset, len): (u64, usize),
        write: bool,
        queue: &'a mut dyn CopyQueue<S>,
    ) -> Result<Self> {
        let (slot, timeout) = (manager.slot(handle)?, manager.config.timeout);
        let record = *manager.lock().core.table.record(slot);
        let is_mapped = record.kind.memory() != Memory::Device;
        let _turn = is_mapped.then(|| manager.transfers.take_turn(slot, timeout)).transpose()?;
        let mut state = manager.current();
        state.core.check_device()?;
        let span = span_at(offset, len as u64, record.asked())?;
        let access = if write { Access::Write } else { Access::Read };
        manager.use_of(slot, access).check_bytes(&mut state, &span)?;
        drop(state);
        // An unfilled allocation may be resolved after the write, with no further call that could fill it.
        let fills = write && len > 0 && record.has(flag::UNFILLED);
        // Any call with a queue also poisons what was freed.
        if fills || manager.config.poison {
            manager.blocking(Some(&mut *queue), |state, call| {
                if fills && call.has_queue() && state.core.table.record(slot).has(flag::UNFILLED) {
                    state.swapper(call).fill(slot)?;
                }
                Ok(())
            })?;
        }
        Ok(Self { manager, queue, slot, record, span, _turn })
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<()> {
        let (manager, span) = (self.manager, self.span.clone());
        for chunk in manager.chunks(&span) {
            // The device copies whole words, so the bytes around the span are read back first.
            let around = [chunk.start..span.start, span.end..chunk.end.min(self.record.size)];
            let around = around.into_iter().filter(|edge| !edge.is_empty());
            // Two writes that did so at once would each undo the other's bytes.
            let take_turn = |_| manager.transfers.take_turn(self.slot, manager.config.timeout);
            let (_turn, mut edges) = (around.clone().next().map(take_turn).transpose()?, vec![]);
            for edge in around {
                let mut kept = vec![0; (edge.end - edge.start) as usize];
                self.download(&edge, &mut kept)?;
                edges.push((edge, kept));
            }
            let edges = edges.iter().map(|(edge, kept)| (edge, &kept[..]));
            let staging = manager.stage(&chunk, edges.chain([(&span, bytes)]), true)?;
            while let Err(error) = self.submit_chunk(&chunk, &staging.handle, true) {
                (error == Error::Parked).then(|| self.unpack()).ok_or(error)??;
            }
        }
        Ok(())
    }

    pub(crate) fn download(&mut self, span: &Range<u64>, bytes: &mut [u8]) -> Result<()> {
        // Another thread's call may park the allocation or bring it back at any moment.
        while !self.read_on_host(span, bytes)? {
            match self.download_chunks(span, bytes) {
                Err(Error::Parked) => self.unpack()?,
                downloaded => return downloaded,
            }
        }
        Ok(())
    }

    fn download_chunks(&mut self, span: &Range<u64>, bytes: &mut [u8]) -> Result<()> {
        let (manager, mut in_flight) = (self.manager, VecDeque::new());
        let mut chunks = manager.chunks(span).peekable();
        loop {
            while let Some(chunk) = chunks.peek().filter(|_| in_flight.len() < READ_AHEAD) {
                let staging = match manager.staging(Memory::Readback, chunk, in_flight.is_empty()) {
                    // Collecting a chunk frees its staging.
                    Err(Error::Full(_)) if !in_flight.is_empty() => break,
                    staging => staging?,
                };
                self.submit_chunk(chunk, &staging.handle, false)?;
                in_flight.extend(chunks.next().map(|chunk| (chunk, staging)));
            }
            let Some((chunk, staging)) = in_flight.pop_front() else { return Ok(()) };
            copy_overlap(bytes, span, &manager.map_when_idle(&staging.handle)?, &chunk);
        }
    }

    /// Gives the allocation plain bytes on the host, if it has only packed ones.
    fn unpack(&mut self) -> Result<()> {
        let slot = self.slot;
        self.manager.blocking(Some(&mut *self.queue), |state, call| {
            if !state.core.is_packed(slot) {
                return Ok(());
            }
            // This moves nothing, so a recording does not forbid it.
            call.is_barred = false;
            let is_plain = unpack_on_host(&mut state.swapper(call), slot);
            is_plain?.then_some(()).ok_or(Stop::no_room_for(state.core.table.record(slot)))
        })
    }

    /// Reads a span straight from the allocation's host copy, unless its bytes are on the device or packed.
    fn read_on_host(&self, span: &Range<u64>, bytes: &mut [u8]) -> Result<bool> {
        if !self.manager.lock().core.table.record(self.slot).is_on_host() {
            return Ok(false);
        }
        // The lock is released between chunks, so that other threads wait for at most one.
        let starts = (span.start..).step_by(CHUNK as usize);
        for (start, mut rest) in starts.zip(bytes.chunks_mut(CHUNK as usize)) {
            let State { core, swap, .. } = &mut *self.manager.idle(self.slot, false)?;
            if !core.table.record(self.slot).is_on_host() || core.is_packed(self.slot) {
                return Ok(false);
            }
            for range in swap.ranges_of(core, self.slot, &(start..start + rest.len() as u64)) {
                let part = rest.split_off_mut(..range.size as usize).expect("it lies in the chunk");
                let range = driver::backed_range(core, range)?;
                part.copy_from_slice(&core.streams.note(core.storage.map(range))?);
            }
        }
        Ok(true)
    }

    /// Submits the copy of one chunk from its staging if it goes `up`, and else to its staging.
    pub(crate) fn submit_chunk(
        &mut self,
        chunk: &Range<u64>,
        staging: &Handle,
        up: bool,
    ) -> Result<()> {
        let Self { manager, slot, ref mut queue, .. } = *self;
        let (staging, lock) = (manager.slot(staging)?, queue.queue_lock());
        let submit = || {
            let State { core, swap, .. } = &mut *manager.current();
            if (!up && core.table.record(slot).is_on_host()) || core.is_packed(slot) {
                return Err(Error::Parked);
            }
            let stream = core.streams.enrol(queue.timeline(), Role::CopyQueue)?;
            let mut staged = driver::backed_range(core, core.range(staging)?)?;
            let mut list = CopyList::new();
            for part in swap.ranges_of(core, slot, chunk) {
                let own = driver::backed_range(core, part)?;
                let host = StorageRange { size: part.size, ..staged };
                let (source, target) = if up { (host, own) } else { (own, host) };
                list.push(StorageCopy { source, target });
                staged.offset += part.size;
            }
            let before = core.table.stamps(slot).clone();
            let copy = core.submit((*queue, stream), &list, before.before(up))?;
            core.table.stamps_mut(slot).add(copy, up);
            core.table.stamps_mut(staging).add(copy, !up);
            if core.table.record(slot).has(flag::UNFILLED) {
                swap.copies.stamps_mut(slot).add(copy, true);
            }
            if up {
                core.table.record_mut(slot).note_write();
            }
            Ok(())
        };
        holding(&[lock.as_ref()], || manager.backing(submit))
    }
}

/// Copies the bytes that two views of one allocation have in common. Each covers the span beside it.
pub(crate) fn copy_overlap(to: &mut [u8], at: &Range<u64>, from: &[u8], from_at: &Range<u64>) {
    to[overlap(at, from_at)].copy_from_slice(&from[overlap(from_at, at)]);
}
