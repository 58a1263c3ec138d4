//! The books of this crate's back ends for spans and views: which piece lies behind each address.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use crate::{PageId, StorageError, StorageRange};

const NO_PIECE: StorageError = StorageError::Invalid("no such piece");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Piece {
    /// Where it lies in its span.
    range: StorageRange,
    /// Tells it from an earlier piece in the same place, which a view may still name.
    serial: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Spans {
    /// The pieces of each span and view, by their offsets there.
    pages: BTreeMap<PageId, BTreeMap<u64, Piece>>,
    spans: Vec<PageId>,
    last_serial: u64,
}

impl Spans {
    pub(crate) fn add_span(&mut self, span: PageId) {
        self.pages.insert(span, BTreeMap::new());
        self.spans.push(span);
    }

    /// Whether the range lies in a span, and no byte of it has memory.
    pub(crate) fn is_vacant(&self, range: StorageRange) -> bool {
        self.spans.contains(&range.page) && {
            let last = self.pages[&range.page].range(..range.end()).next_back();
            last.is_none_or(|(_, piece)| piece.range.end() <= range.offset)
        }
    }

    pub(crate) fn add_piece(&mut self, range: StorageRange) {
        self.last_serial += 1;
        let piece = Piece { range, serial: self.last_serial };
        self.pages.entry(range.page).or_default().insert(range.offset, piece);
    }

    pub(crate) fn remove_piece(&mut self, range: StorageRange) -> Result<(), StorageError> {
        self.piece(range)?;
        self.pages.entry(range.page).or_default().remove(&range.offset);
        Ok(())
    }

    /// Enters a view, and returns its size.
    pub(crate) fn add_view(
        &mut self,
        view: PageId,
        pieces: &[StorageRange],
    ) -> Result<u64, StorageError> {
        let (mut shown, mut size) = (BTreeMap::new(), 0);
        for &range in pieces {
            shown.insert(size, self.piece(range)?);
            size += range.size;
        }
        if shown.is_empty() {
            return Err(StorageError::Invalid("a view has no piece"));
        }
        self.pages.insert(view, shown);
        Ok(size)
    }

    /// Forgets a span or a view, and returns the sizes of the pieces that go with it.
    pub(crate) fn remove(&mut self, page: PageId) -> Option<Vec<u64>> {
        self.spans.retain(|&span| span != page);
        let own = self.pages.remove(&page)?.into_values().filter(|it| it.range.page == page);
        Some(own.map(|piece| piece.range.size).collect())
    }

    /// Whether a page is a span or a view.
    pub(crate) fn has(&self, page: PageId) -> bool {
        self.pages.contains_key(&page)
    }

    /// Where the bytes of a range of a span or view lie in spans, in order. `None` if any has no memory.
    pub(crate) fn behind(&self, range: StorageRange) -> Option<Vec<StorageRange>> {
        let (pieces, mut parts, mut at) = (self.pages.get(&range.page)?, Vec::new(), range.offset);
        while at < range.end() {
            let (&start, &piece) = pieces.range(..=at).next_back()?;
            let end = range.end().min(start + piece.range.size);
            if end <= at || self.piece(piece.range) != Ok(piece) {
                return None;
            }
            let offset = piece.range.offset + (at - start);
            parts.push(StorageRange::new(piece.range.page, offset, end - at));
            at = end;
        }
        Some(parts)
    }

    fn piece(&self, range: StorageRange) -> Result<Piece, StorageError> {
        let piece = self.pages.get(&range.page).and_then(|pieces| pieces.get(&range.offset));
        piece.copied().filter(|piece| piece.range == range).ok_or(NO_PIECE)
    }
}
