//! The books that this crate's back ends keep: their pages, and what those take from the driver.
//!
//! Invariant: the probe's `held_bytes` and `held_allocations` are the sum and the count of the
//! pieces of all entries. A refused call changes nothing.

use alloc::sync::Arc;
use alloc::vec::Vec;

use hashbrown::HashMap;

use crate::lock::Lock;
use crate::packing::PackJob;
use crate::paging::{FrameSide, PieceId};
use crate::spans::Spans;
use crate::storage::NO_SPANS;
use crate::{CopyList, Limits, Memory, Page, PageId, PageRequest, StorageError, StorageRange};

/// What a back end has asked of its driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The bytes held now.
    pub held_bytes: u64,
    /// The driver allocations held now. Each piece of an arena is one.
    pub held_allocations: u64,
    /// The most bytes held at once.
    pub peak_bytes: u64,
    /// The bytes of all driver allocations so far.
    pub total_bytes: u64,
    /// All driver allocations so far.
    pub total_allocations: u64,
    /// All copies accepted so far.
    pub copies: u64,
    /// Their bytes.
    pub copied_bytes: u64,
    /// The plain bytes of all accepted jobs that measure.
    pub measured_bytes: u64,
    /// The plain bytes of all accepted jobs that pack.
    pub packed_bytes: u64,
    /// The plain bytes of all accepted jobs that unpack.
    pub unpacked_bytes: u64,
}

/// Reads a back end's [`Usage`] from any thread, even after the back end is given away or dropped.
#[derive(Clone, Debug)]
pub struct Probe(Arc<Lock<Usage>>);

impl Probe {
    /// The figures as of now. Takes a short lock.
    pub fn usage(&self) -> Usage {
        *self.0.lock()
    }
}

impl PageRequest {
    /// Checks the size against `limits`, as a back end does first.
    ///
    /// # Errors
    /// [`StorageError::BufferTooBig`] over the largest page, or else [`StorageError::Invalid`] for a
    /// size that is 0 or not aligned.
    pub fn check(&self, limits: &Limits) -> Result<(), StorageError> {
        if self.size > limits.max_page_size {
            return Err(StorageError::BufferTooBig {
                size: self.size,
                limit: limits.max_page_size,
            });
        }
        if self.size == 0 || !self.size.is_multiple_of(limits.alignment) {
            return Err(StorageError::Invalid("a page's size is 0 or not aligned"));
        }
        Ok(())
    }
}

#[derive(Debug)]
pub(crate) struct Entry<T> {
    pub(crate) size: u64,
    pub(crate) memory: Memory,
    pub(crate) data: T,
    /// An arena's driver allocations, in order. Any other page is one allocation.
    pieces: Option<Vec<u64>>,
}

#[derive(Debug)]
pub(crate) struct Ledger<T> {
    pub(crate) limits: Limits,
    pub(crate) probe: Probe,
    /// Whether every kind of memory counts against the capacity, or only device memory.
    pub(crate) one_heap: bool,
    heap_bytes: u64,
    last_id: u64,
    pages: HashMap<PageId, Entry<T>>,
    pub(crate) spans: Spans,
    /// The memory of the spans' backed pieces and of a pager's frames, on the device and on the host.
    pub(crate) frame_bytes: u64,
    pub(crate) host_frame_bytes: u64,
}

const NO_ARENA: StorageError = StorageError::Unsupported("pages that grow and shrink");
const NOT_AN_ARENA: StorageError = StorageError::Invalid("no such arena");

impl<T> Ledger<T> {
    pub(crate) fn new(limits: Limits) -> Self {
        let probe = Probe(Arc::default());
        let (heap_bytes, last_id, pages, spans, frame_bytes, host_frame_bytes) = Default::default();
        let one_heap = true;
        Self {
            limits,
            probe,
            one_heap,
            heap_bytes,
            last_id,
            pages,
            spans,
            frame_bytes,
            host_frame_bytes,
        }
    }

    pub(crate) fn get(&self, page: PageId) -> Option<&Entry<T>> {
        self.pages.get(&page)
    }

    pub(crate) fn headroom(&self) -> Option<u64> {
        Some(self.limits.capacity?.saturating_sub(self.heap_bytes))
    }

    pub(crate) fn new_id(&mut self) -> PageId {
        self.last_id += 1;
        PageId(self.last_id)
    }

    /// Enters a page, calling `make` only if the limits allow it.
    pub(crate) fn allocate(
        &mut self,
        request: &PageRequest,
        make: impl FnOnce() -> Result<T, StorageError>,
    ) -> Result<Page, StorageError> {
        let &PageRequest { size, memory, room, .. } = request;
        request.check(&self.limits)?;
        let taken = self.taken_for(memory, size);
        if taken > room {
            return Err(StorageError::OutOfMemory);
        }
        self.admit(memory, taken, 1)?;
        let data = make()?;
        self.charge(memory, taken, 1);
        let id = self.new_id();
        self.pages.insert(id, Entry { size, memory, data, pieces: None });
        Ok(Page::new(id, taken))
    }

    pub(crate) fn release(&mut self, page: PageId) {
        let Some(entry) = self.pages.remove(&page) else { return };
        if let Some(pieces) = self.spans.remove(page) {
            return pieces
                .iter()
                .for_each(|piece| self.release_frame(piece.range.size, piece.side));
        }
        match entry.pieces {
            Some(pieces) => self.refund(entry.memory, pieces.iter().sum(), pieces.len()),
            None => self.refund(entry.memory, self.taken_for(entry.memory, entry.size), 1),
        }
    }

    pub(crate) fn create_arena(&mut self, data: T) -> Result<Page, StorageError> {
        self.limits.arena.ok_or(NO_ARENA)?;
        let id = self.new_id();
        let arena = Entry { size: 0, memory: Memory::Device, data, pieces: Some(Vec::new()) };
        self.pages.insert(id, arena);
        Ok(Page::new(id, 0))
    }

    pub(crate) fn grow(&mut self, arena: PageId, added: &[u64]) -> Result<(), StorageError> {
        let limits = self.limits.arena.ok_or(NO_ARENA)?;
        let old = *self.arena(arena)?.0;
        let size = added.iter().fold(old, |size, piece| size.saturating_add(*piece));
        if size > limits.max_size {
            return Err(StorageError::BufferTooBig { size, limit: limits.max_size });
        }
        for &piece in added {
            // A piece is a driver allocation, so the largest page bounds it too.
            PageRequest::new(piece, Memory::Device).check(&self.limits)?;
            if !piece.is_multiple_of(limits.block_size) {
                return Err(StorageError::Invalid("a piece is not a multiple of the block size"));
            }
        }
        self.admit(Memory::Device, size - old, added.len())?;
        self.charge(Memory::Device, size - old, added.len());
        let (held, pieces) = self.arena(arena)?;
        *held = size;
        pieces.extend_from_slice(added);
        Ok(())
    }

    pub(crate) fn shrink(&mut self, arena: PageId, size: u64) -> Result<(), StorageError> {
        self.limits.arena.ok_or(NO_ARENA)?;
        let (held, pieces) = self.arena(arena)?;
        let (mut kept, mut end) = (pieces.len(), *held);
        while end > size {
            kept -= 1;
            end -= pieces[kept];
        }
        if end != size {
            return Err(StorageError::Invalid("no piece of the arena starts there"));
        }
        let (bytes, count) = (*held - size, pieces.len() - kept);
        *held = size;
        pieces.truncate(kept);
        self.refund(Memory::Device, bytes, count);
        Ok(())
    }

    pub(crate) fn create_span(&mut self, data: T) -> Result<Page, StorageError> {
        let (size, id) = (self.limits.span.ok_or(NO_SPANS)?.max_size, self.new_id());
        self.spans.add_span(id, size);
        self.pages.insert(id, Entry { size, memory: Memory::Device, data, pieces: None });
        Ok(Page::new(id, 0))
    }

    pub(crate) fn add_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        let limits = self.limits.span.ok_or(NO_SPANS)?;
        PageRequest::new(piece.size, Memory::Device).check(&self.limits)?;
        let is_whole =
            [piece.offset, piece.size].iter().all(|n| n.is_multiple_of(limits.block_size));
        if !is_whole || piece.end() > limits.max_size || !self.spans.is_vacant(piece) {
            return Err(StorageError::Invalid("a piece is not whole, vacant blocks of a span"));
        }
        if !self.spans.is_paged {
            self.create_frame(piece.size, FrameSide::Device)?;
        }
        self.spans.add_piece(piece);
        Ok(())
    }

    pub(crate) fn remove_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        self.limits.span.ok_or(NO_SPANS)?;
        let side = self.spans.remove_piece(piece)?.side;
        self.release_frame(piece.size, side);
        Ok(())
    }

    /// Makes every later piece start vacant, and returns the pieces that exist.
    pub(crate) fn start_paging(&mut self) -> Vec<PieceId> {
        self.spans.is_paged = true;
        self.spans.all_pieces()
    }

    /// What the size of every piece is a multiple of.
    pub(crate) fn span_unit(&self) -> u64 {
        self.limits.span.map_or(self.limits.alignment, |span| span.block_size)
    }

    /// Takes the memory for a piece or a frame.
    pub(crate) fn create_frame(&mut self, size: u64, side: FrameSide) -> Result<(), StorageError> {
        match side {
            FrameSide::Device => {
                self.admit(Memory::Device, size, 1)?;
                self.charge(Memory::Device, size, 1);
                self.frame_bytes += size;
            }
            FrameSide::Host => self.host_frame_bytes += size,
        }
        Ok(())
    }

    /// Gives back the memory of a piece or a frame, if it has any.
    pub(crate) fn release_frame(&mut self, size: u64, side: Option<FrameSide>) {
        match side {
            Some(FrameSide::Device) => {
                self.refund(Memory::Device, size, 1);
                self.frame_bytes -= size;
            }
            Some(FrameSide::Host) => self.host_frame_bytes -= size,
            None => {}
        }
    }

    pub(crate) fn create_view(
        &mut self,
        pieces: &[StorageRange],
        data: T,
    ) -> Result<Page, StorageError> {
        self.limits.span.ok_or(NO_SPANS)?;
        let id = self.new_id();
        let size = self.spans.add_view(id, pieces)?;
        self.pages.insert(id, Entry { size, memory: Memory::Device, data, pieces: None });
        Ok(Page::new(id, 0))
    }

    /// Checks that a range of a span or view has memory behind it, and says where in spans that
    /// lies. The answer for any other page is empty.
    pub(crate) fn behind(&self, range: StorageRange) -> Result<Vec<StorageRange>, StorageError> {
        if !self.spans.has(range.page) {
            return Ok(Vec::new());
        }
        self.spans.behind(range).ok_or(StorageError::Invalid("a range has no memory behind it"))
    }

    pub(crate) fn check(&self, list: &CopyList) -> Result<(), StorageError> {
        list.check(&self.limits, |page| Some(self.get(page)?.size))?;
        let mut ranges = list.copies().iter().flat_map(|copy| [copy.source, copy.target]);
        ranges.try_for_each(|range| self.behind(range).map(drop))
    }

    pub(crate) fn count(&self, list: &CopyList) {
        let mut usage = self.probe.0.lock();
        for copy in list.copies() {
            usage.copies += 1;
            usage.copied_bytes = usage.copied_bytes.saturating_add(copy.source.size);
        }
    }

    pub(crate) fn check_jobs(&self, jobs: &[PackJob]) -> Result<(), StorageError> {
        let on_device = |page| self.get(page).filter(|entry| entry.memory == Memory::Device);
        jobs.iter().try_for_each(|job| {
            job.check(|page| Some(on_device(page)?.size))?;
            job.touches().try_for_each(|touch| self.behind(touch.range).map(drop))
        })
    }

    pub(crate) fn count_jobs(&self, jobs: &[PackJob]) {
        let usage = &mut *self.probe.0.lock();
        for job in jobs {
            let bytes = match job {
                PackJob::Measure { .. } => &mut usage.measured_bytes,
                PackJob::Pack { .. } => &mut usage.packed_bytes,
                PackJob::Unpack { .. } => &mut usage.unpacked_bytes,
            };
            *bytes = bytes.saturating_add(job.plain().size);
        }
    }

    fn arena(&mut self, arena: PageId) -> Result<(&mut u64, &mut Vec<u64>), StorageError> {
        let entry = self.pages.get_mut(&arena).ok_or(NOT_AN_ARENA)?;
        Ok((&mut entry.size, entry.pieces.as_mut().ok_or(NOT_AN_ARENA)?))
    }

    /// The bytes that the driver takes for a whole page.
    fn taken_for(&self, memory: Memory, size: u64) -> u64 {
        if memory == Memory::Device { self.limits.driver_size(size) } else { size }
    }

    fn in_heap(&self, memory: Memory, bytes: u64) -> u64 {
        if self.one_heap || memory == Memory::Device { bytes } else { 0 }
    }

    fn admit(&self, memory: Memory, bytes: u64, count: usize) -> Result<(), StorageError> {
        let usage = self.probe.usage();
        let fits = usage.held_bytes.checked_add(bytes).is_some()
            && usage.held_allocations + count as u64 <= self.limits.max_driver_allocations
            && self.headroom().is_none_or(|room| self.in_heap(memory, bytes) <= room);
        if fits { Ok(()) } else { Err(StorageError::OutOfMemory) }
    }

    fn charge(&mut self, memory: Memory, bytes: u64, count: usize) {
        self.heap_bytes += self.in_heap(memory, bytes);
        let mut usage = self.probe.0.lock();
        usage.held_bytes += bytes;
        usage.held_allocations += count as u64;
        usage.peak_bytes = usage.peak_bytes.max(usage.held_bytes);
        usage.total_bytes = usage.total_bytes.saturating_add(bytes);
        usage.total_allocations += count as u64;
    }

    fn refund(&mut self, memory: Memory, bytes: u64, count: usize) {
        self.heap_bytes -= self.in_heap(memory, bytes);
        let mut usage = self.probe.0.lock();
        usage.held_bytes -= bytes;
        usage.held_allocations -= count as u64;
    }
}

impl<T> Drop for Ledger<T> {
    fn drop(&mut self) {
        let mut usage = self.probe.0.lock();
        (usage.held_bytes, usage.held_allocations) = (0, 0);
    }
}

/// Checks that the host may map `range`, given its page's size and kind of memory.
pub(crate) fn check_mapping(
    limits: &Limits,
    range: StorageRange,
    size: u64,
    memory: Memory,
) -> Result<(), StorageError> {
    if memory == Memory::Device && !limits.maps_device_memory {
        return Err(StorageError::Unsupported("mapping device memory"));
    }
    if range.end() > size {
        return Err(StorageError::Invalid("a mapping leaves its page"));
    }
    Ok(())
}

pub(crate) const NO_PAGE: StorageError = StorageError::Invalid("no such page");
