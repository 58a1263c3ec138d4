//! Spans and views: ranges of addresses, in which one piece of memory may be mapped many times.
//!
//! This is the only module that maps pieces at addresses that a program uses: arenas and plain pages are
//! spans too. Under a pager a piece may have no memory, and its places are mapped only when they are
//! opened. A pager's calls to the driver hold only the lock of one piece, so that other threads can look
//! pieces up meanwhile. Nothing here waits for the device.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use restow_storage::paging::PieceId;
use restow_storage::{PageId, StorageError, StorageRange};

use crate::context::{Entered, call};
use crate::driver::{Access, Location};
use crate::frame::{CudaFrame, FrameBytes};
use crate::pieces::Pieces;
use crate::{CudaDevice, lock, require};

const NO_PIECE: StorageError = StorageError::Invalid("no such piece");

/// An address to ask the driver for. Left to itself, it puts a span where the upper half of each address is a
/// small number. Two such numbers among a kernel's parameters would then be taken for a pointer.
fn high_address() -> u64 {
    const FIRST: u64 = 0x6410 << 32;
    const STEP: u64 = 1 << 40;
    const COUNT: u64 = 11;
    static TAKEN: AtomicU64 = AtomicU64::new(0);
    FIRST + TAKEN.fetch_add(1, Ordering::Relaxed) % COUNT * STEP
}

/// A span or a view, and an offset in it.
type Place = (PageId, u64);

#[derive(Debug)]
struct Piece {
    backing: Mutex<Backing>,
    serial: u64,
    /// The piece's place in each view that shows it.
    shown_at: Vec<Place>,
}

#[derive(Debug)]
struct Backing {
    /// `None` while a pager has left the piece vacant.
    frame: Option<CudaFrame>,
    /// The addresses at which the driver has it mapped.
    mapped_at: Vec<u64>,
}

impl Backing {
    /// Takes away the driver's mapping at an address, if there is one.
    fn unmap(&mut self, entered: &Entered<'_>, start: u64) -> Result<(), StorageError> {
        if let Some(frame) = self.frame.as_ref().filter(|_| self.mapped_at.contains(&start)) {
            // SAFETY: the range is one whole piece, and no host reference points into it.
            unsafe { call!(entered, cuMemUnmap(start, frame.size as usize)) }?;
            self.mapped_at.retain(|&mapped| mapped != start);
        }
        Ok(())
    }
}

/// [`Spans`] that several owners use. Adding or removing a span, view or piece takes the write lock. All
/// other calls take the read lock.
#[derive(Clone, Debug)]
pub(crate) struct SharedSpans(Arc<RwLock<Spans>>);

impl SharedSpans {
    pub(crate) fn new(spans: Spans) -> Self {
        Self(Arc::new(RwLock::new(spans)))
    }

    pub(crate) fn read(&self) -> RwLockReadGuard<'_, Spans> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn write(&self) -> RwLockWriteGuard<'_, Spans> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A span or a view.
#[derive(Debug)]
struct Addresses {
    start: u64,
    size: u64,
    is_span: bool,
    /// The piece that belongs at each offset. A piece is named by its range in its own span.
    mapped: BTreeMap<u64, StorageRange>,
}

/// Spans and views whose pieces are all of one kind, and open to the same users.
#[derive(Debug)]
pub(crate) struct Spans {
    pub(crate) device: CudaDevice,
    pub(crate) kind: Pieces,
    /// Who may read and write every mapping.
    users: Vec<Location>,
    pages: BTreeMap<PageId, Addresses>,
    /// Each span and view, by its address.
    by_address: BTreeMap<u64, PageId>,
    pieces: HashMap<StorageRange, Piece>,
    by_serial: HashMap<u64, StorageRange>,
    /// Whether spans should lie at [high addresses](high_address).
    pub(crate) lies_high: bool,
    /// Whether new pieces start vacant.
    pub(crate) is_paged: bool,
    pub(crate) bytes: Arc<FrameBytes>,
    /// How often a piece has been added or released.
    pub(crate) changes: u64,
}

impl Spans {
    pub(crate) fn new(device: &CudaDevice, kind: Pieces) -> Self {
        // The host is no user, even of host memory: the driver refuses a fill that crosses from one
        // piece to the next if the host has access to them.
        let users = vec![Location::device(device.0.id)];
        let (pages, by_address, pieces, by_serial) = Default::default();
        let (device, (lies_high, is_paged, bytes, changes)) = (device.clone(), Default::default());
        Self {
            device,
            kind,
            users,
            pages,
            by_address,
            pieces,
            by_serial,
            lies_high,
            is_paged,
            bytes,
            changes,
        }
    }

    /// Makes a span, and returns its address.
    pub(crate) fn add_span(&mut self, id: PageId, size: u64) -> Result<u64, StorageError> {
        self.reserve(id, size, true)
    }

    /// Makes a view, and returns its address and size.
    pub(crate) fn add_view(
        &mut self,
        id: PageId,
        pieces: &[StorageRange],
    ) -> Result<(u64, u64), StorageError> {
        let are_pieces = pieces.iter().all(|piece| self.pieces.contains_key(piece));
        require(are_pieces && !pieces.is_empty(), "a view shows one or more whole pieces")?;
        let size = pieces.iter().map(|piece| piece.size).sum();
        let (start, device) = (self.reserve(id, size, false)?, self.device.clone());
        pieces.iter().fold(0, |offset, &piece| {
            self.place((id, offset), piece);
            offset + piece.size
        });
        // If a piece is vacant or may be evicted, the pager maps the view later, when an allocation needs it.
        let is_backed = |&piece: &StorageRange| self.backing(piece).frame.is_some();
        let made = match self.is_paged || !pieces.iter().all(is_backed) {
            true => Ok(()),
            false => device.context().enter().and_then(|it| self.open(&it, start..start + size)),
        };
        made.map(|()| (start, size)).inspect_err(|_| self.release(id))
    }

    /// Creates a piece, maps it into its span, and opens it to the users.
    pub(crate) fn add_piece(
        &mut self,
        entered: &Entered<'_>,
        piece: StorageRange,
    ) -> Result<(), StorageError> {
        self.add_piece_from(entered, piece, |spans| {
            let create =
                || spans.bytes.create((&spans.device, entered), &spans.kind.kind, piece.size);
            (!spans.is_paged).then(create).transpose()
        })
    }

    /// As [`add_piece`](Self::add_piece), with the memory that `obtain` gives.
    pub(crate) fn add_piece_from(
        &mut self,
        entered: &Entered<'_>,
        piece: StorageRange,
        obtain: impl FnOnce(&Self) -> Result<Option<CudaFrame>, StorageError>,
    ) -> Result<(), StorageError> {
        let span = self.pages.get(&piece.page).filter(|page| page.is_span);
        let span = span.ok_or(StorageError::Invalid("no such span"))?;
        let last = self.last_piece_before(piece.page, piece.end());
        let is_vacant = last.is_none_or(|last| last.end() <= piece.offset);
        let is_whole = [piece.offset, piece.size].iter().all(|n| n.is_multiple_of(self.kind.unit));
        let is_inside = piece.size > 0 && piece.end() <= span.size;
        require(
            is_vacant && is_whole && is_inside,
            "a piece is not whole, vacant blocks of a span",
        )?;

        let (start, frame) = (span.start + piece.offset, obtain(self)?);
        let is_backed = frame.is_some();
        self.changes += 1;
        let backing = Mutex::new(Backing { frame, mapped_at: Vec::new() });
        self.pieces.insert(piece, Piece { backing, serial: self.changes, shown_at: Vec::new() });
        self.by_serial.insert(self.changes, piece);
        self.place((piece.page, piece.offset), piece);
        let usable = if is_backed { self.open(entered, start..start + piece.size) } else { Ok(()) };
        usable.inspect_err(|_| _ = self.remove_piece(entered, piece))
    }

    /// Unmaps a piece from its span and from every view, and releases it.
    pub(crate) fn remove_piece(
        &mut self,
        entered: &Entered<'_>,
        piece: StorageRange,
    ) -> Result<(), StorageError> {
        for place in self.places_of(piece)? {
            self.unmap(entered, place)?;
            self.unplace(place);
        }
        self.forget(piece);
        Ok(())
    }

    /// Unmaps a piece everywhere and takes its memory, which then has an address of its own.
    pub(crate) fn detach(
        &self,
        entered: &Entered<'_>,
        id: PieceId,
    ) -> Result<Option<CudaFrame>, StorageError> {
        let Some(&piece) = self.by_serial.get(&id.serial) else { return Ok(None) };
        let mut backing = self.backing(piece);
        backing.frame.iter_mut().try_for_each(|frame| frame.map_privately(entered))?;
        while let Some(&start) = backing.mapped_at.last() {
            backing.unmap(entered, start)?;
        }
        Ok(backing.frame.take())
    }

    /// Gives a vacant piece memory. Returns the frame if the piece is gone.
    pub(crate) fn attach(&self, id: PieceId, frame: CudaFrame) -> Option<CudaFrame> {
        match self.by_serial.get(&id.serial) {
            Some(&piece) => self.backing(piece).frame.replace(frame),
            None => Some(frame),
        }
    }

    pub(crate) fn is_backed(&self, id: PieceId) -> bool {
        self.by_serial.get(&id.serial).is_some_and(|&piece| self.backing(piece).frame.is_some())
    }

    /// Maps the pieces behind a range of a span or view there, and opens them to the users.
    pub(crate) fn open(
        &self,
        entered: &Entered<'_>,
        range: Range<u64>,
    ) -> Result<(), StorageError> {
        for ((id, offset), piece) in self.places_in(range) {
            let (start, mut backing) = (self.pages[&id].start + offset, self.backing(piece));
            if backing.mapped_at.contains(&start) {
                continue;
            }
            let name = backing.frame.as_ref().ok_or(NO_PIECE)?.name;
            // SAFETY: the addresses are reserved and unmapped, and the piece is mapped whole.
            unsafe { call!(entered, cuMemMap(start, piece.size as usize, 0, name, 0)) }?;
            backing.mapped_at.push(start);
            self.allow(entered, start, piece.size, &self.users)
                .inspect_err(|_| _ = backing.unmap(entered, start))?;
        }
        Ok(())
    }

    /// Releases a view, or a span and its pieces. If the driver refuses to unmap or free a part, that part leaks.
    pub(crate) fn release(&mut self, id: PageId) {
        let Some(page) = self.pages.get(&id) else { return };
        let (start, size, mapped) = (page.start, page.size, page.mapped.clone());
        self.device.clone().context().give_back(|entered| {
            for (offset, piece) in mapped {
                _ = self.unmap(entered, (id, offset));
                self.unplace((id, offset));
                if piece.page == id {
                    self.forget(piece);
                }
            }
            // SAFETY: this is the range that was reserved. The driver refuses if any is still mapped.
            unsafe { call!(entered, cuMemAddressFree(start, size as usize)) }
        });
        self.pages.remove(&id);
        self.by_address.remove(&start);
    }

    /// The last piece of `span` that starts before `end`.
    pub(crate) fn last_piece_before(&self, span: PageId, end: u64) -> Option<StorageRange> {
        self.pages.get(&span)?.mapped.range(..end).next_back().map(|(_, &piece)| piece)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.pages.is_empty()
    }

    /// Whether a range has memory behind all of it, or is in no span or view.
    pub(crate) fn is_usable(&self, range: StorageRange) -> bool {
        let Some(page) = self.pages.get(&range.page) else { return true };
        let mut at = range.offset;
        while at < range.end() {
            match page.mapped.range(..=at).next_back() {
                Some((start, piece)) if at < start + piece.size => at = start + piece.size,
                _ => return false,
            }
        }
        true
    }

    /// The addresses that a piece has in its own span.
    fn addresses_of(&self, piece: StorageRange) -> Range<u64> {
        let span = self.pages[&piece.page].start;
        span + piece.offset..span + piece.end()
    }

    /// A piece's name for a pager, and the addresses that it has in its own span.
    fn describe(&self, piece: StorageRange) -> (PieceId, Range<u64>) {
        (PieceId { size: piece.size, serial: self.pieces[&piece].serial }, self.addresses_of(piece))
    }

    /// Every piece, by rising address.
    pub(crate) fn all_pieces(&self) -> impl Iterator<Item = (PieceId, Range<u64>)> {
        let spans = self.by_address.values().map(|id| &self.pages[id]).filter(|page| page.is_span);
        spans.flat_map(|span| span.mapped.values()).map(|&piece| self.describe(piece))
    }

    /// Each piece behind a range of a span or view, paired with the address at which the piece starts there.
    pub(crate) fn pieces_behind(
        &self,
        range: Range<u64>,
    ) -> impl Iterator<Item = (u64, (PieceId, Range<u64>))> {
        self.places_in(range)
            .map(|((id, offset), piece)| (self.pages[&id].start + offset, self.describe(piece)))
    }

    /// The places that a range of a span or view touches, each with its piece.
    fn places_in(&self, range: Range<u64>) -> impl Iterator<Item = (Place, StorageRange)> {
        self.holding(range.start).into_iter().flat_map(move |(id, offset)| {
            let page = &self.pages[&id];
            let first = page.mapped.range(..=offset).next_back().map_or(0, |(&first, _)| first);
            let pieces = page.mapped.range(first..range.end - page.start);
            let pieces = pieces.filter(move |&(&start, piece)| start + piece.size > offset);
            pieces.map(move |(&start, &piece)| ((id, start), piece))
        })
    }

    /// The driver's handle for the piece that starts at an address of a span.
    pub(crate) fn name_at(&self, address: u64) -> Result<u64, StorageError> {
        let piece =
            self.holding(address).and_then(|(id, offset)| self.pages[&id].mapped.get(&offset));
        Ok(self.backing(*piece.ok_or(NO_PIECE)?).frame.as_ref().ok_or(NO_PIECE)?.name)
    }

    /// The span or view that holds an address, and the address's offset there.
    fn holding(&self, address: u64) -> Option<Place> {
        let (&start, &id) = self.by_address.range(..=address).next_back()?;
        (address - start < self.pages[&id].size).then_some((id, address - start))
    }

    fn reserve(&mut self, id: PageId, size: u64, is_span: bool) -> Result<u64, StorageError> {
        let (entered, mut start) = (self.device.context().enter()?, 0);
        let hint = if is_span && self.lies_high { high_address() } else { 0 };
        // SAFETY: it writes one address.
        unsafe { call!(entered, cuMemAddressReserve(&mut start, size as usize, 0, hint, 0)) }?;
        self.pages.insert(id, Addresses { start, size, is_span, mapped: BTreeMap::new() });
        self.by_address.insert(start, id);
        Ok(start)
    }

    fn backing(&self, piece: StorageRange) -> MutexGuard<'_, Backing> {
        lock(&self.pieces[&piece].backing)
    }

    /// The places of a piece in its views, and last in its span.
    fn places_of(&self, piece: StorageRange) -> Result<Vec<Place>, StorageError> {
        let views = &self.pieces.get(&piece).ok_or(NO_PIECE)?.shown_at;
        Ok([&views[..], &[(piece.page, piece.offset)]].concat())
    }

    /// Notes that a piece belongs at a place, where it is not mapped yet.
    fn place(&mut self, place @ (id, offset): Place, piece: StorageRange) {
        if let Some((page, entry)) = self.pages.get_mut(&id).zip(self.pieces.get_mut(&piece)) {
            page.mapped.insert(offset, piece);
            entry.shown_at.extend((!page.is_span).then_some(place));
        }
    }

    fn unplace(&mut self, place @ (id, offset): Place) {
        let Some(page) = self.pages.get_mut(&id) else { return };
        if let Some(entry) = page.mapped.remove(&offset).and_then(|it| self.pieces.get_mut(&it)) {
            entry.shown_at.retain(|&shown| shown != place);
            lock(&entry.backing).mapped_at.retain(|&start| start != page.start + offset);
        }
    }

    /// Takes away the driver's mapping at a place, if there is one.
    fn unmap(&self, entered: &Entered<'_>, (id, offset): Place) -> Result<(), StorageError> {
        let Some(page) = self.pages.get(&id) else { return Ok(()) };
        let piece = page.mapped.get(&offset).and_then(|piece| self.pieces.get(piece));
        piece.map_or(Ok(()), |piece| lock(&piece.backing).unmap(entered, page.start + offset))
    }

    /// Drops a piece, which releases its memory.
    fn forget(&mut self, piece: StorageRange) {
        if let Some(Piece { serial, .. }) = self.pieces.remove(&piece) {
            self.by_serial.remove(&serial);
            self.changes += 1;
        }
    }

    fn allow(
        &self,
        entered: &Entered<'_>,
        start: u64,
        size: u64,
        users: &[Location],
    ) -> Result<(), StorageError> {
        let access: Vec<_> = users.iter().copied().map(Access::read_write).collect();
        // SAFETY: the range is whole mapped pieces, and it reads that many descriptions.
        unsafe {
            call!(entered, cuMemSetAccess(start, size as usize, access.as_ptr(), access.len()))
        }
    }

    /// Opens every mapping, present and future, to `user`.
    pub(crate) fn add_user(&mut self, user: Location) -> Result<(), StorageError> {
        if !self.users.contains(&user) {
            let (entered, users) =
                (self.device.context().enter()?, [&self.users[..], &[user]].concat());
            for (piece, Piece { backing, .. }) in &self.pieces {
                for &start in &lock(backing).mapped_at {
                    self.allow(&entered, start, piece.size, &users)?;
                }
            }
            self.users = users;
        }
        Ok(())
    }
}
