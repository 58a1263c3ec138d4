//! Spans and views: ranges of addresses, in which one piece of memory may be mapped many times.
//!
//! This is the only module that creates, maps, opens, unmaps and releases pieces: arenas and plain
//! pages are spans too. The driver frees a piece once its name is released and its last mapping is
//! gone. Nothing here waits for the device.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use restow_storage::{PageId, StorageError, StorageRange};

use crate::context::{Entered, call};
use crate::driver::{Access, Location};
use crate::pieces::Pieces;
use crate::{CudaDevice, require};

const NO_PIECE: StorageError = StorageError::Invalid("no such piece");

#[derive(Debug)]
struct Piece {
    /// The driver's handle for the piece.
    name: u64,
    /// Each view that shows the piece, with the piece's offset in that view.
    shown_at: Vec<(PageId, u64)>,
}

/// A span or a view.
#[derive(Debug)]
struct Addresses {
    start: u64,
    size: u64,
    is_span: bool,
    /// The piece that is mapped at each offset. A piece is named by its range in its own span.
    mapped: BTreeMap<u64, StorageRange>,
}

/// Spans and views whose pieces are all of one kind, and open to the same users.
#[derive(Debug)]
pub(crate) struct Spans {
    pub(crate) device: CudaDevice,
    kind: Pieces,
    /// Who may read and write every mapping.
    users: Vec<Location>,
    pages: BTreeMap<PageId, Addresses>,
    /// Each span and view, by its address.
    by_address: BTreeMap<u64, PageId>,
    pieces: HashMap<StorageRange, Piece>,
    /// The sum of the pieces' sizes, and its highest value since the peak was last reset.
    pub(crate) bytes: u64,
    pub(crate) peak_bytes: u64,
    /// How often a piece has been added or released.
    pub(crate) changes: u64,
}

impl Spans {
    pub(crate) fn new(device: &CudaDevice, kind: Pieces) -> Self {
        // The host is no user, even of host memory: the driver refuses a fill that crosses from one
        // piece to the next if the host has access to them.
        let users = vec![Location::device(device.0.id)];
        let (pages, by_address, pieces, bytes, peak_bytes, changes) = Default::default();
        let device = device.clone();
        Self { device, kind, users, pages, by_address, pieces, bytes, peak_bytes, changes }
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
        let made = device.context().enter().and_then(|entered| {
            pieces.iter().try_fold(0, |offset, &piece| {
                self.map(&entered, (id, offset), piece).map(|()| offset + piece.size)
            })?;
            self.allow(&entered, start, size, &self.users)
        });
        made.map(|()| (start, size)).inspect_err(|_| self.release(id))
    }

    /// Creates a piece, maps it into its span, and opens it to the users.
    pub(crate) fn add_piece(
        &mut self,
        entered: &Entered<'_>,
        piece: StorageRange,
    ) -> Result<(), StorageError> {
        let kind = self.kind.kind;
        // SAFETY: it reads the kind and writes one name.
        self.add_piece_from(entered, piece, |name| unsafe {
            call!(entered, cuMemCreate(name, piece.size as usize, &kind, 0))
        })
    }

    /// As [`add_piece`](Self::add_piece), with `obtain` writing the driver's handle of the new piece.
    pub(crate) fn add_piece_from(
        &mut self,
        entered: &Entered<'_>,
        piece: StorageRange,
        obtain: impl FnOnce(&mut u64) -> Result<(), StorageError>,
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

        let (start, mut name) = (span.start + piece.offset, 0);
        obtain(&mut name)?;
        self.pieces.insert(piece, Piece { name, shown_at: Vec::new() });
        (self.bytes, self.changes) = (self.bytes + piece.size, self.changes + 1);
        self.peak_bytes = self.peak_bytes.max(self.bytes);
        let mapped = self.map(entered, (piece.page, piece.offset), piece);
        let usable = mapped.and_then(|()| self.allow(entered, start, piece.size, &self.users));
        usable.inspect_err(|_| _ = self.remove_piece(entered, piece))
    }

    /// Unmaps a piece from its span and from every view, and releases it.
    pub(crate) fn remove_piece(
        &mut self,
        entered: &Entered<'_>,
        piece: StorageRange,
    ) -> Result<(), StorageError> {
        let views = self.pieces.get(&piece).ok_or(NO_PIECE)?.shown_at.clone();
        for place in views.into_iter().chain([(piece.page, piece.offset)]) {
            self.unmap(entered, place)?;
        }
        self.release_name(entered, piece);
        Ok(())
    }

    /// Releases a view, or a span and its pieces. What the driver will not take back is leaked.
    pub(crate) fn release(&mut self, id: PageId) {
        let Some(page) = self.pages.get(&id) else { return };
        let (start, size, mapped) = (page.start, page.size, page.mapped.clone());
        self.device.clone().context().give_back(|entered| {
            for (offset, piece) in mapped {
                _ = self.unmap(entered, (id, offset));
                if piece.page == id {
                    self.release_name(entered, piece);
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

    /// The addresses of every piece in its own span, in rising order.
    pub(crate) fn all_pieces(&self) -> impl Iterator<Item = Range<u64>> {
        let spans = self.by_address.values().map(|id| &self.pages[id]).filter(|page| page.is_span);
        spans.flat_map(|span| span.mapped.values()).map(|&piece| self.addresses_of(piece))
    }

    /// Each piece behind a range of a span or view: the address at which the piece starts there, and
    /// the addresses that it has in its own span.
    pub(crate) fn pieces_behind(&self, range: Range<u64>) -> Vec<(u64, Range<u64>)> {
        let Some((page, offset)) = self.holding(range.start) else { return Vec::new() };
        let first = page.mapped.range(..=offset).next_back().map_or(0, |(&first, _)| first);
        let pieces = page.mapped.range(first..range.end - page.start);
        let pieces = pieces.filter(|&(&start, piece)| start + piece.size > offset);
        pieces.map(|(&start, &piece)| (page.start + start, self.addresses_of(piece))).collect()
    }

    /// The driver's handle for the piece that starts at an address of a span.
    pub(crate) fn name_at(&self, address: u64) -> Result<u64, StorageError> {
        let piece = self.holding(address).and_then(|(page, offset)| page.mapped.get(&offset));
        Ok(self.pieces[piece.ok_or(NO_PIECE)?].name)
    }

    /// The span or view that holds an address, and the address's offset there.
    fn holding(&self, address: u64) -> Option<(&Addresses, u64)> {
        let (&start, id) = self.by_address.range(..=address).next_back()?;
        Some((&self.pages[id], address - start)).filter(|(page, offset)| *offset < page.size)
    }

    fn reserve(&mut self, id: PageId, size: u64, is_span: bool) -> Result<u64, StorageError> {
        let (entered, mut start) = (self.device.context().enter()?, 0);
        // SAFETY: it writes one address.
        unsafe { call!(entered, cuMemAddressReserve(&mut start, size as usize, 0, 0, 0)) }?;
        self.pages.insert(id, Addresses { start, size, is_span, mapped: BTreeMap::new() });
        self.by_address.insert(start, id);
        Ok(start)
    }

    fn map(
        &mut self,
        entered: &Entered<'_>,
        (id, offset): (PageId, u64),
        range: StorageRange,
    ) -> Result<(), StorageError> {
        let (page, piece) =
            self.pages.get_mut(&id).zip(self.pieces.get_mut(&range)).ok_or(NO_PIECE)?;
        // SAFETY: the addresses are reserved and unmapped, and the piece is mapped whole.
        unsafe {
            call!(entered, cuMemMap(page.start + offset, range.size as usize, 0, piece.name, 0))
        }?;
        page.mapped.insert(offset, range);
        piece.shown_at.extend((!page.is_span).then_some((id, offset)));
        Ok(())
    }

    /// Unmaps the piece at a place, if there is one.
    fn unmap(
        &mut self,
        entered: &Entered<'_>,
        (id, offset): (PageId, u64),
    ) -> Result<(), StorageError> {
        let Some(page) = self.pages.get_mut(&id) else { return Ok(()) };
        let Some(&range) = page.mapped.get(&offset) else { return Ok(()) };
        // SAFETY: the range is one whole piece, and no host reference points into it.
        unsafe { call!(entered, cuMemUnmap(page.start + offset, range.size as usize)) }?;
        page.mapped.remove(&offset);
        if let Some(piece) = self.pieces.get_mut(&range) {
            piece.shown_at.retain(|&place| place != (id, offset));
        }
        Ok(())
    }

    fn release_name(&mut self, entered: &Entered<'_>, piece: StorageRange) {
        if let Some(Piece { name, .. }) = self.pieces.remove(&piece) {
            (self.bytes, self.changes) = (self.bytes - piece.size, self.changes + 1);
            // SAFETY: the name is not used again. A failure can only leak the piece.
            _ = unsafe { call!(entered, cuMemRelease(name)) };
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
            for page in self.pages.values() {
                for (offset, piece) in &page.mapped {
                    self.allow(&entered, page.start + offset, piece.size, &users)?;
                }
            }
            self.users = users;
        }
        Ok(())
    }
}
