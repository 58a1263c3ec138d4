//! Uploads and read-backs of any size, in chunks through bounded staging.
//!
//! Each chunk finds the allocation afresh, so it may move between two of them. The host's own
//! copying is done without the manager's lock.

use alloc::collections::VecDeque;
use alloc::vec;
use core::ops::Range;

use restow_handle::Handle;
use restow_storage::{CopyList, CopyQueue, Memory, Storage, StorageCopy, StorageRange};

use crate::error::{Result, span_at};
use crate::manager::holding;
use crate::pooling::driver;
use crate::records::{Record, Role, Slot, flag};
use crate::staging::{Finally, Staging};
use crate::state::{State, uses};
use crate::{Error, Manager, MappedMut, Request};

/// Large enough that a submission costs little beside it, and small enough that the device starts
/// on one chunk while the host fills the next.
const CHUNK: u64 = 4 << 20;
/// How many chunks of a read-back are in flight at once.
const READ_AHEAD: usize = 3;

/// Which way a chunk goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Up,
    Down,
}

impl<S: Storage> Manager<S> {
    /// Writes `bytes` at `offset`. Later uses of the allocation see them, on any stream. It
    /// [clears](Self::clear_failure) their failure marks. Never moves anything.
    ///
    /// For device memory it returns once the last copy is submitted, and blocks only while staging is
    /// at its cap, or to complete a word that the device cannot copy in part. For the other kinds it
    /// waits until no work uses the allocation, and writes it directly.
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
        let _turn = self.turn_to_map(handle)?;
        let (slot, record, span) = self.open_transfer(handle, offset, bytes.len(), true, queue)?;
        if record.kind.memory() != Memory::Device {
            let mut mapped = self.map_mut_when_idle(handle)?;
            mapped.write(offset as usize, bytes);
            self.unmap(mapped)?;
        } else {
            for chunk in self.chunks(&span) {
                // The device copies whole words, so the bytes around the span are read back first.
                let around = [chunk.start..span.start, span.end..chunk.end.min(record.size)];
                let is_partial = around.iter().any(|edge| !edge.is_empty());
                // Two writes that did so at once would each undo the other's bytes.
                let _turn = is_partial.then(|| self.take_turn(slot)).transpose()?;
                let mut edges = vec![];
                for edge in around {
                    if !edge.is_empty() {
                        let mut kept = vec![0; (edge.end - edge.start) as usize];
                        self.download(slot, &edge, &mut kept, queue)?;
                        edges.push((edge, kept));
                    }
                }
                let staging = self.staging(Memory::Upload, chunk.end - chunk.start, true)?;
                let mut mapped = self.map_mut_when_idle(&staging)?;
                let (start, end) = (chunk.start.max(span.start), chunk.end.min(span.end));
                let part = &bytes[(start - span.start) as usize..(end - span.start) as usize];
                mapped.write((start - chunk.start) as usize, part);
                edges.iter().for_each(|(edge, kept)| copy_overlap(&mut mapped, &chunk, kept, edge));
                self.unmap(mapped)?;
                self.submit_chunk(slot, &chunk, &staging, Direction::Up, queue)?;
            }
        }
        self.lock().core.table.clear_marks(slot, &span);
        Ok(())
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
        let _turn = self.turn_to_map(handle)?;
        let (slot, record, span) = self.open_transfer(handle, offset, bytes.len(), false, queue)?;
        // A back end like wgpu maps uniform memory by waiting for a copy, which would be under the lock.
        let is_copied = record.kind.memory() == Memory::Uniform && !self.limits().plain_readback;
        if record.kind.memory() == Memory::Device || is_copied {
            return self.download(slot, &span, bytes, queue);
        }
        bytes.copy_from_slice(&self.map_when_idle(handle)?[offset as usize..span.end as usize]);
        Ok(())
    }

    /// Waits for other threads' transfers of an allocation that a transfer maps, since each would
    /// find it [mapped](Error::Mapped) by the other.
    fn turn_to_map(&self, handle: &Handle) -> Result<Option<Finally<'_>>> {
        let slot = self.slot(handle)?;
        let is_mapped = self.lock().core.table.record(slot).kind.memory() != Memory::Device;
        is_mapped.then(|| self.take_turn(slot)).transpose()
    }

    fn take_turn(&self, slot: Slot) -> Result<Finally<'_>> {
        self.transfers.take_turn(slot, self.config.timeout)
    }

    /// Staging for a chunk. If the transfer holds none, it waits for that of other threads.
    pub(crate) fn staging(
        &self,
        memory: Memory,
        size: u64,
        holds_none: bool,
    ) -> Result<Staging<'_>> {
        let request = Request::new(size).memory(memory).wait(true);
        self.transfers.staging(holds_none, self.config.timeout, || self.reserve(request))
    }

    pub(crate) fn open_transfer(
        &self,
        handle: &Handle,
        offset: u64,
        len: usize,
        write: bool,
        queue: &mut dyn CopyQueue<S>,
    ) -> Result<(Slot, Record, Range<u64>)> {
        let (slot, len, mut state) = (self.slot(handle)?, len as u64, self.current());
        state.core.check_device()?;
        let record = *state.core.table.record(slot);
        let span = span_at(offset, len, record.asked())?;
        uses::check_restrictions(&mut state, &self.inbox, slot, write, &span)?;
        drop(state);
        // An unfilled allocation may be resolved after the write, with no further call that could fill it.
        let fills = write && len > 0 && record.has(flag::UNFILLED);
        // Any call with a queue also poisons what was freed.
        if fills || self.config.poison {
            self.blocking(Some(queue), |state, call| {
                if fills && call.has_queue() && state.core.table.record(slot).has(flag::UNFILLED) {
                    state.swapper(call).fill(slot)?;
                }
                Ok(())
            })?;
        }
        Ok((slot, record, span))
    }

    pub(crate) fn download(
        &self,
        slot: Slot,
        span: &Range<u64>,
        bytes: &mut [u8],
        queue: &mut dyn CopyQueue<S>,
    ) -> Result<()> {
        // Another thread's call may park it or bring it back at any moment.
        while self.read_parked(slot, span, bytes)?.is_none() {
            match self.download_chunks(slot, span, bytes, queue) {
                Err(Error::Parked) => {}
                downloaded => return downloaded,
            }
        }
        Ok(())
    }

    fn download_chunks(
        &self,
        slot: Slot,
        span: &Range<u64>,
        bytes: &mut [u8],
        queue: &mut dyn CopyQueue<S>,
    ) -> Result<()> {
        let mut in_flight = VecDeque::<(Range<u64>, Staging<'_>)>::new();
        let mut chunks = self.chunks(span).peekable();
        loop {
            while let Some(chunk) = chunks.peek().filter(|_| in_flight.len() < READ_AHEAD) {
                let staging = match self.staging(
                    Memory::Readback,
                    chunk.end - chunk.start,
                    in_flight.is_empty(),
                ) {
                    // Collecting a chunk frees its staging.
                    Err(Error::Full(_)) if !in_flight.is_empty() => break,
                    staging => staging?,
                };
                self.submit_chunk(slot, chunk, &staging, Direction::Down, queue)?;
                in_flight.extend(chunks.next().map(|chunk| (chunk, staging)));
            }
            let Some((chunk, staging)) = in_flight.pop_front() else { return Ok(()) };
            copy_overlap(bytes, span, &self.map_when_idle(&staging)?, &chunk);
        }
    }

    /// Aligned ranges that cover `span`. Only the first and the last may reach past it.
    pub(crate) fn chunks(&self, span: &Range<u64>) -> impl Iterator<Item = Range<u64>> + use<S> {
        let limits = self.limits();
        let most = CHUNK.min(self.config.staging_cap / 8).min(limits.max_page_size);
        let size = (most & !(limits.alignment - 1)).max(limits.alignment);
        let start = span.start & !(limits.copy_alignment - 1);
        let end =
            if span.is_empty() { start } else { span.end.next_multiple_of(limits.copy_alignment) };
        (start..end).step_by(size as usize).map(move |at| at..end.min(at + size))
    }

    /// Reads a span straight from the host pool. `None` if the bytes are on the device.
    fn read_parked(&self, slot: Slot, span: &Range<u64>, bytes: &mut [u8]) -> Result<Option<()>> {
        if !self.lock().core.table.record(slot).is_on_host() {
            return Ok(None);
        }
        // The lock is released between chunks, so that other threads wait for at most one.
        for (start, mut rest) in
            (span.start..).step_by(CHUNK as usize).zip(bytes.chunks_mut(CHUNK as usize))
        {
            let state = &mut *self.idle(slot, false)?;
            if !state.core.table.record(slot).is_on_host() {
                return Ok(None);
            }
            for range in
                state.swap.ranges_of(&state.core, slot, &(start..start + rest.len() as u64))
            {
                let (core, (part, after)) =
                    (&mut state.core, rest.split_at_mut(range.size as usize));
                let range = driver::backed_range(core, range)?;
                part.copy_from_slice(&core.streams.note(core.storage.map(range))?);
                rest = after;
            }
        }
        Ok(Some(()))
    }

    /// Ends a mapping, which cannot itself tell the manager that the device is lost.
    pub(crate) fn unmap(&self, mapped: MappedMut<S>) -> Result<()> {
        mapped
            .finish()
            .inspect_err(|error| self.lock().core.streams.lost |= *error == Error::DeviceLost)
    }

    pub(crate) fn submit_chunk(
        &self,
        slot: Slot,
        chunk: &Range<u64>,
        staging: &Handle,
        direction: Direction,
        queue: &mut dyn CopyQueue<S>,
    ) -> Result<()> {
        let staging = self.slot(staging)?;
        let lock = queue.queue_lock();
        holding(&[lock.as_ref()], || {
            self.backing(|| copy_chunk(&mut self.current(), slot, chunk, staging, direction, queue))
        })
    }
}

/// Submits the copy between one chunk of an allocation and its staging.
fn copy_chunk<S: Storage>(
    State { core, swap, .. }: &mut State<S>,
    slot: Slot,
    chunk: &Range<u64>,
    staging: Slot,
    direction: Direction,
    queue: &mut dyn CopyQueue<S>,
) -> Result<()> {
    let up = direction == Direction::Up;
    if !up && core.table.record(slot).is_on_host() {
        return Err(Error::Parked);
    }
    let stream = core.streams.enrol(queue.timeline(), Role::CopyQueue)?;
    let waits = core.streams.waits(core.table.stamps(slot).before(up), Some(stream))?;

    let (parts, staged) = (swap.ranges_of(core, slot, chunk), core.range(staging)?);
    let mut list = CopyList::new();
    let mut staged = driver::backed_range(core, staged)?;
    for part in parts {
        let (own, host) =
            (driver::backed_range(core, part)?, StorageRange { size: part.size, ..staged });
        let (source, target) = if up { (host, own) } else { (own, host) };
        list.push(StorageCopy { source, target });
        staged.offset += part.size;
    }
    let value = core.streams.note(queue.submit(&core.storage, &list, &waits))?;

    let copy = core.streams.copied(stream, value);
    core.table.stamps_mut(slot).add(copy, up);
    core.table.stamps_mut(staging).add(copy, !up);
    if core.table.record(slot).has(flag::UNFILLED) {
        swap.copies.stamps_mut(slot).add(copy, true);
    }
    if up {
        core.table.record_mut(slot).note_write();
    }
    Ok(())
}

/// Copies the bytes that two views of one allocation have in common. Each covers its span.
pub(crate) fn copy_overlap(
    to: &mut [u8],
    to_span: &Range<u64>,
    from: &[u8],
    from_span: &Range<u64>,
) {
    let (start, end) = (to_span.start.max(from_span.start), to_span.end.min(from_span.end));
    let within = |span: &Range<u64>| (start - span.start) as usize..(end - span.start) as usize;
    to[within(to_span)].copy_from_slice(&from[within(from_span)]);
}
