//! The books of this crate's back ends for spans and views: which piece lies behind each address, and
//! whether a pager has left it memory and a mapping there.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use hashbrown::HashMap;

use crate::paging::{FrameSide, PieceId};
use crate::{PageId, StorageError, StorageRange};

const NO_PIECE: StorageError = StorageError::Invalid("no such piece");
/// No address is so low that a small number could be taken for it.
const FIRST_ADDRESS: u64 = 1 << 40;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    /// Where it lies in its span.
    pub(crate) range: StorageRange,
    /// Where its memory is. `None` while it is vacant.
    pub(crate) side: Option<FrameSide>,
    /// How often it has been unmapped from all its places.
    pub(crate) unmappings: u64,
    /// Stands for its bytes on a back end that holds none. It rises when they change.
    pub(crate) version: u64,
}

/// Where a piece belongs in a span or view. A view may still name a piece that has been removed.
#[derive(Clone, Copy, Debug)]
struct Place {
    id: PieceId,
    /// The piece's count of unmappings when it was last mapped here.
    mapped_at: Option<u64>,
}

/// A span or a view.
#[derive(Debug)]
struct Addresses {
    start: u64,
    is_span: bool,
    /// By offset.
    places: BTreeMap<u64, Place>,
}

#[derive(Debug, Default)]
pub(crate) struct Spans {
    pages: BTreeMap<PageId, Addresses>,
    by_address: BTreeMap<u64, PageId>,
    used_addresses: u64,
    /// By serial number.
    pieces: HashMap<u64, Piece>,
    /// How often a piece has been added or removed.
    pub(crate) changes: u64,
    /// Whether new pieces start vacant, and new views unmapped.
    pub(crate) is_paged: bool,
}

impl Spans {
    pub(crate) fn add_span(&mut self, span: PageId, size: u64) {
        self.add_addresses(span, size, true, BTreeMap::new());
    }

    fn add_addresses(
        &mut self,
        id: PageId,
        size: u64,
        is_span: bool,
        places: BTreeMap<u64, Place>,
    ) {
        let start = FIRST_ADDRESS.wrapping_add(self.used_addresses);
        self.used_addresses = self.used_addresses.wrapping_add(size);
        self.pages.insert(id, Addresses { start, is_span, places });
        self.by_address.insert(start, id);
    }

    /// Whether the range lies in a span, and no byte of it has a piece.
    pub(crate) fn is_vacant(&self, range: StorageRange) -> bool {
        self.pages.get(&range.page).filter(|page| page.is_span).is_some_and(|span| {
            let last = span.places.range(..range.end()).next_back();
            last.is_none_or(|(start, place)| start + place.id.size <= range.offset)
        })
    }

    pub(crate) fn add_piece(&mut self, range: StorageRange) {
        self.changes += 1;
        let id = PieceId { size: range.size, serial: self.changes };
        let side = (!self.is_paged).then_some(FrameSide::Device);
        self.pieces.insert(id.serial, Piece { range, side, unmappings: 0, version: 0 });
        let place = Place { id, mapped_at: side.map(|_| 0) };
        self.pages.entry(range.page).and_modify(|span| _ = span.places.insert(range.offset, place));
    }

    pub(crate) fn remove_piece(&mut self, range: StorageRange) -> Result<Piece, StorageError> {
        let id = self.id_of(range)?;
        self.changes += 1;
        self.pages.entry(range.page).and_modify(|span| _ = span.places.remove(&range.offset));
        self.pieces.remove(&id.serial).ok_or(NO_PIECE)
    }

    /// Enters a view, and returns its size.
    pub(crate) fn add_view(
        &mut self,
        view: PageId,
        pieces: &[StorageRange],
    ) -> Result<u64, StorageError> {
        let (mut places, mut size) = (BTreeMap::new(), 0);
        for &range in pieces {
            let id = self.id_of(range)?;
            let Piece { side, unmappings, .. } = self.pieces[&id.serial];
            let mapped_at = side.filter(|_| !self.is_paged).map(|_| unmappings);
            places.insert(size, Place { id, mapped_at });
            size += range.size;
        }
        if places.is_empty() {
            return Err(StorageError::Invalid("a view has no piece"));
        }
        self.add_addresses(view, size, false, places);
        Ok(size)
    }

    /// Forgets a span or a view, and returns the pieces that go with it.
    pub(crate) fn remove(&mut self, page: PageId) -> Option<Vec<Piece>> {
        let Addresses { start, is_span, places } = self.pages.remove(&page)?;
        self.by_address.remove(&start);
        self.changes += u64::from(is_span);
        let own = places.into_values().filter(|_| is_span);
        Some(own.filter_map(|place| self.pieces.remove(&place.id.serial)).collect())
    }

    /// Whether a page is a span or a view.
    pub(crate) fn has(&self, page: PageId) -> bool {
        self.pages.contains_key(&page)
    }

    /// The address of a span or view.
    pub(crate) fn address(&self, page: PageId) -> Option<u64> {
        Some(self.pages.get(&page)?.start)
    }

    /// The same addresses as a range of the span or view that they start in.
    pub(crate) fn locate(&self, addresses: &Range<u64>) -> Option<StorageRange> {
        let (&start, &page) = self.by_address.range(..=addresses.start).next_back()?;
        Some(StorageRange::new(page, addresses.start - start, addresses.end - addresses.start))
    }

    /// Where the bytes of a range of a span or view lie in spans, in order. `None` if any is not mapped.
    pub(crate) fn behind(&self, range: StorageRange) -> Option<Vec<StorageRange>> {
        let (page, mut parts, mut at) = (self.pages.get(&range.page)?, Vec::new(), range.offset);
        while at < range.end() {
            let (&start, place) = page.places.range(..=at).next_back()?;
            let (piece, end) = (self.piece(place.id)?, range.end().min(start + place.id.size));
            if end <= at || place.mapped_at != Some(piece.unmappings) {
                return None;
            }
            let offset = piece.range.offset + (at - start);
            parts.push(StorageRange::new(piece.range.page, offset, end - at));
            at = end;
        }
        Some(parts)
    }

    /// Every piece, oldest first.
    pub(crate) fn all_pieces(&self) -> Vec<PieceId> {
        let spans = self.pages.values().filter(|page| page.is_span);
        let mut all: Vec<_> = spans.flat_map(|it| it.places.values()).map(|it| it.id).collect();
        all.sort_unstable_by_key(|id| id.serial);
        all
    }

    /// The pieces that belong behind a range of addresses, in order.
    pub(crate) fn pieces_behind(&self, addresses: &Range<u64>) -> Vec<PieceId> {
        self.places_behind(addresses).into_iter().map(|(_, _, id)| id).collect()
    }

    /// Maps the pieces behind a range of addresses there.
    pub(crate) fn open(&mut self, addresses: &Range<u64>) -> Result<(), StorageError> {
        for (page, offset, id) in self.places_behind(addresses) {
            let piece = self.piece(id).filter(|piece| piece.side.is_some());
            let piece = piece.ok_or(StorageError::Invalid("a vacant piece cannot be opened"))?;
            let place = Place { id, mapped_at: Some(piece.unmappings) };
            self.pages.entry(page).and_modify(|page| _ = page.places.insert(offset, place));
        }
        Ok(())
    }

    pub(crate) fn piece(&self, id: PieceId) -> Option<&Piece> {
        self.pieces.get(&id.serial)
    }

    pub(crate) fn piece_mut(&mut self, id: PieceId) -> Option<&mut Piece> {
        self.pieces.get_mut(&id.serial)
    }

    fn places_behind(&self, addresses: &Range<u64>) -> Vec<(PageId, u64, PieceId)> {
        let Some(range) = self.locate(addresses) else { return Vec::new() };
        let before_the_end = self.pages[&range.page].places.range(..range.end()).rev();
        let behind = before_the_end.take_while(|&(start, it)| start + it.id.size > range.offset);
        let mut places: Vec<_> = behind.map(|(&start, it)| (range.page, start, it.id)).collect();
        places.reverse();
        places
    }

    fn id_of(&self, range: StorageRange) -> Result<PieceId, StorageError> {
        let place = self.pages.get(&range.page).and_then(|page| page.places.get(&range.offset));
        let is_it = |id: &PieceId| self.piece(*id).is_some_and(|piece| piece.range == range);
        place.map(|place| place.id).filter(is_it).ok_or(NO_PIECE)
    }
}
