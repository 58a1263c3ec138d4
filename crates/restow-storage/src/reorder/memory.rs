//! The simulated device's pages and their bytes.
//!
//! Bytes are kept in chunks that exist only once written, so a huge page is cheap. All others read as
//! junk. Late work may name a page that is gone: it reads junk, and its writes are lost.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use crate::ledger::{Ledger, NO_PAGE};
use crate::packing::PackJob;
use crate::{
    Backing, CopyList, Limits, Memory, Page, PageId, PageRequest, StorageCopy, StorageError,
    StorageRange,
};

/// Small enough that the pages of a long test cost little to fill.
pub(super) const CHUNK: usize = 4096;

#[derive(Debug)]
pub(super) struct PageBytes {
    pub(super) size: u64,
    pub(super) memory: Memory,
    /// The driver allocation, which is this page's own entry in the ledger unless it is shared.
    backing: PageId,
    chunks: BTreeMap<u64, Box<[u8; CHUNK]>>,
}

/// A driver allocation that small pages share.
#[derive(Debug)]
struct SharedBlock {
    memory: Memory,
    size: u64,
    /// Sorted by offset, and never empty.
    tenants: Vec<StorageRange>,
}

impl SharedBlock {
    /// The first gap of `size` bytes, as an index into the tenants and an offset.
    fn gap(&self, size: u64) -> Option<(usize, u64)> {
        let starts = [0].into_iter().chain(self.tenants.iter().map(StorageRange::end));
        let ends = self.tenants.iter().map(|tenant| tenant.offset).chain([self.size]);
        let (index, (start, _)) =
            starts.zip(ends).enumerate().find(|(_, (start, end))| end - start >= size)?;
        Some((index, start))
    }
}

#[derive(Debug)]
pub(super) struct Pages {
    pub(super) ledger: Ledger<()>,
    pages: BTreeMap<PageId, PageBytes>,
    shared: BTreeMap<PageId, SharedBlock>,
}

impl Pages {
    pub(super) fn new(limits: Limits, one_heap: bool) -> Self {
        let mut ledger = Ledger::new(limits);
        ledger.one_heap = one_heap;
        Self { ledger, pages: BTreeMap::new(), shared: BTreeMap::new() }
    }

    pub(super) fn get(&self, page: PageId) -> Result<&PageBytes, StorageError> {
        self.pages.get(&page).ok_or(NO_PAGE)
    }

    pub(super) fn first(&self) -> Option<PageId> {
        self.pages.keys().next().copied()
    }

    pub(super) fn check(&self, list: &CopyList) -> Result<(), StorageError> {
        list.check(&self.ledger.limits, |page| Some(self.pages.get(&page)?.size))
    }

    pub(super) fn check_jobs(&self, jobs: &[PackJob]) -> Result<(), StorageError> {
        let on_device = |page| self.pages.get(&page).filter(|page| page.memory == Memory::Device);
        jobs.iter().try_for_each(|job| job.check(|page| Some(on_device(page)?.size)))
    }

    pub(super) fn allocate(&mut self, request: &PageRequest) -> Result<Page, StorageError> {
        request.check(&self.ledger.limits)?;
        let page = match self.share(request) {
            Some(page) => page,
            None => self.ledger.allocate(request, || Ok(()))?,
        };
        Ok(self.enter(page, request.size, request.memory))
    }

    pub(super) fn create_arena(&mut self) -> Result<Page, StorageError> {
        let page = self.ledger.create_arena(())?;
        Ok(self.enter(page, 0, Memory::Device))
    }

    pub(super) fn create_span(&mut self) -> Result<Page, StorageError> {
        let page = self.ledger.create_span(())?;
        Ok(self.enter_addresses(page))
    }

    pub(super) fn create_view(&mut self, pieces: &[StorageRange]) -> Result<Page, StorageError> {
        let page = self.ledger.create_view(pieces, ())?;
        Ok(self.enter_addresses(page))
    }

    fn enter_addresses(&mut self, page: Page) -> Page {
        self.enter(page, self.ledger.get(page.id).map_or(0, |it| it.size), Memory::Device)
    }

    pub(super) fn remove_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        self.ledger.remove_piece(piece)?;
        self.clear(piece);
        Ok(())
    }

    /// Makes a range read as junk again.
    pub(super) fn clear(&mut self, range: StorageRange) {
        let Some(page) = self.pages.get_mut(&range.page) else { return };
        let is_cleared = |&index: &u64, chunk: &mut Box<[u8; CHUNK]>| {
            let within =
                |at: u64| at.saturating_sub(index * CHUNK as u64).min(CHUNK as u64) as usize;
            let part = within(range.offset)..within(range.end());
            let is_whole = part.len() == CHUNK;
            chunk[part].fill(junk(range.page, index));
            is_whole
        };
        page.chunks.extract_if(chunks_of(range), is_cleared).for_each(drop);
    }

    /// A page that takes nothing from the driver's books.
    pub(super) fn add_hidden(&mut self, size: u64) -> StorageRange {
        let page = Page::new(self.ledger.new_id(), 0);
        StorageRange::new(self.enter(page, size, Memory::Device).id, 0, size)
    }

    /// The chunks that have been written in a range of whole chunks, each after its index in the range.
    pub(super) fn written(&self, range: StorageRange) -> impl Iterator<Item = (u64, &[u8; CHUNK])> {
        let (page, indices) = (self.pages.get(&range.page), chunks_of(range));
        let chunks = page.into_iter().flat_map(move |page| page.chunks.range(chunks_of(range)));
        chunks.map(move |(index, chunk)| (index - indices.start, &**chunk))
    }

    /// Copies whole chunks in time that follows the count of those that have been written.
    pub(super) fn copy_chunks(&mut self, source: StorageRange, target: StorageRange) {
        let first = chunks_of(target).start;
        let copy = |(index, chunk): (u64, &[u8; CHUNK])| (first + index, Box::new(*chunk));
        let chunks: Vec<_> = self.written(source).map(copy).collect();
        self.clear(target);
        self.pages.entry(target.page).and_modify(|page| page.chunks.extend(chunks));
    }

    pub(super) fn move_chunks(&mut self, source: StorageRange, target: StorageRange) {
        self.copy_chunks(source, target);
        self.clear(source);
    }

    /// Where a range's bytes are kept, and the place of each part among them. Nowhere, if some have
    /// no memory.
    fn kept_at(&self, range: StorageRange) -> Vec<(StorageRange, Range<usize>)> {
        let mut done = 0;
        let placed = |part: StorageRange| {
            done += part.size as usize;
            (part, done - part.size as usize..done)
        };
        self.ledger.spans.behind(range).into_iter().flatten().map(placed).collect()
    }

    /// Follows the ledger after an arena has grown or shrunk.
    pub(super) fn resize(&mut self, arena: PageId) {
        if let (Some(page), Some(entry)) = (self.pages.get_mut(&arena), self.ledger.get(arena)) {
            page.size = entry.size;
            let (index, within) = (page.size / CHUNK as u64, page.size as usize % CHUNK);
            drop(page.chunks.split_off(&(index + 1)));
            if let Some(chunk) = page.chunks.get_mut(&index) {
                chunk[within..].fill(junk(arena, index));
            }
        }
    }

    pub(super) fn release(&mut self, page: PageId) {
        let Some(PageBytes { backing, .. }) = self.pages.remove(&page) else { return };
        if let Some(block) = self.shared.get_mut(&backing) {
            block.tenants.retain(|tenant| tenant.page != page);
            if !block.tenants.is_empty() {
                return;
            }
            self.shared.remove(&backing);
        }
        self.ledger.release(backing);
    }

    pub(super) fn read(&self, range: StorageRange) -> Vec<u8> {
        let mut bytes = alloc::vec![0; range.size as usize];
        self.read_into(range.page, range.offset, &mut bytes);
        bytes
    }

    pub(super) fn write(&mut self, id: PageId, offset: u64, bytes: &[u8]) {
        if !self.ledger.spans.has(id) {
            return self.write_chunks(id, offset, bytes);
        }
        for (at, part) in self.kept_at(StorageRange::new(id, offset, bytes.len() as u64)) {
            self.write_chunks(at.page, at.offset, &bytes[part]);
        }
    }

    fn write_chunks(&mut self, id: PageId, offset: u64, bytes: &[u8]) {
        let Some(page) = self.pages.get_mut(&id) else { return };
        let inside = page.size.saturating_sub(offset).min(bytes.len() as u64);
        for (index, within, part) in spans(offset, inside as usize) {
            let chunk =
                page.chunks.entry(index).or_insert_with(|| Box::new([junk(id, index); CHUNK]));
            chunk[within].copy_from_slice(&bytes[part]);
        }
    }

    pub(super) fn copy(&mut self, StorageCopy { source, target }: StorageCopy) {
        let mut buffer = [0; CHUNK];
        for done in (0..source.size).step_by(CHUNK) {
            let part = &mut buffer[..(source.size - done).min(CHUNK as u64) as usize];
            self.read_into(source.page, source.offset + done, part);
            self.write(target.page, target.offset + done, part);
        }
    }

    /// Runs a job of packing, and returns the size that it finds.
    pub(super) fn run_job(&mut self, job: PackJob) -> Option<u64> {
        let (source, target) = job.source_and_target();
        let mut bytes = target.map_or_else(Vec::new, |target| self.read(target));
        let size = job.run_on(&self.read(source), &mut bytes);
        target.into_iter().for_each(|target| self.write(target.page, target.offset, &bytes));
        size
    }

    fn read_into(&self, id: PageId, offset: u64, bytes: &mut [u8]) {
        self.read_chunks(id, offset, bytes);
        for (at, part) in self.kept_at(StorageRange::new(id, offset, bytes.len() as u64)) {
            self.read_chunks(at.page, at.offset, &mut bytes[part]);
        }
    }

    fn read_chunks(&self, id: PageId, offset: u64, bytes: &mut [u8]) {
        let page = self.pages.get(&id);
        for (index, within, part) in spans(offset, bytes.len()) {
            match page.and_then(|page| page.chunks.get(&index)) {
                Some(chunk) => bytes[part].copy_from_slice(&chunk[within]),
                None => bytes[part].fill(junk(id, index)),
            }
        }
    }

    fn enter(&mut self, page: Page, size: u64, memory: Memory) -> Page {
        let backing = PageId(page.backing.id);
        self.pages.insert(page.id, PageBytes { size, memory, backing, chunks: BTreeMap::new() });
        page
    }

    /// Places a page in a shared block, if it may have such a place and there is room for one.
    fn share(&mut self, request: &PageRequest) -> Option<Page> {
        let &PageRequest { size, memory, may_share, .. } = request;
        let block_size = self.ledger.limits.min_page_size;
        if !may_share || size >= block_size {
            return None;
        }
        let mut suitable = self.shared.iter().filter(|(_, block)| block.memory == memory);
        let held = suitable.find_map(|(&id, block)| Some((id, block.gap(size)?)));
        let (block, (index, offset)) = held.or_else(|| {
            let block = PageRequest { size: block_size, ..*request };
            Some((self.ledger.allocate(&block, || Ok(())).ok()?.id, (0, 0)))
        })?;
        let id = self.ledger.new_id();
        let empty = SharedBlock { memory, size: block_size, tenants: Vec::new() };
        let tenants = &mut self.shared.entry(block).or_insert(empty).tenants;
        tenants.insert(index, StorageRange::new(id, offset, size));
        Some(Page::shared(id, Backing { id: block.0, size: block_size, offset }))
    }
}

/// The indices of the chunks that a range touches.
fn chunks_of(range: StorageRange) -> Range<u64> {
    range.offset / CHUNK as u64..range.end().div_ceil(CHUNK as u64)
}

/// What an unwritten chunk holds. It is never 0, so that nobody gets away with counting on zeros.
fn junk(page: PageId, chunk: u64) -> u8 {
    fastrand::Rng::with_seed(page.0.rotate_left(32) ^ chunk).u8(1..)
}

/// Cuts `len` bytes from `offset` at chunk ends: each part's chunk, place in it, and place in the whole.
fn spans(offset: u64, len: usize) -> impl Iterator<Item = (u64, Range<usize>, Range<usize>)> {
    let mut done = 0;
    core::iter::from_fn(move || {
        let at = offset + done as u64;
        let within = (at % CHUNK as u64) as usize;
        let part = done..len.min(done + CHUNK - within);
        done = part.end;
        (!part.is_empty()).then(|| (at / CHUNK as u64, within..within + part.len(), part))
    })
}
