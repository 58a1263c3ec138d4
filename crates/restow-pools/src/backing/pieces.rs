//! Asks the host for spans, for the pieces behind them and for views of those, and gives pieces back.

use alloc::vec::Vec;

use restow_storage::{PageId, StorageError, StorageRange};

use super::{Backing, Grant, Part, Span, Tier, ViewKey, Window};
use crate::host::Host;
use crate::space::{BlockRow, Space};

impl Backing {
    /// The span of a tier, if it has been [opened](Self::open_span).
    pub(crate) fn span(&self, tier: Tier) -> Option<&Span> {
        self.spans.iter().find(|span| span.tier == tier)
    }

    /// The span that a hole or a piece lies in.
    pub(crate) fn span_of(&self, page: PageId) -> &Span {
        self.spans.iter().find(|span| span.id == page).expect("the page is a span")
    }

    fn span_mut(&mut self, page: PageId) -> &mut Span {
        self.spans.iter_mut().find(|span| span.id == page).expect("the page is a span")
    }

    /// Makes the span of a tier, unless it has one.
    pub(crate) fn open_span(
        &mut self,
        space: &mut Space,
        host: &mut dyn Host,
        tier: Tier,
    ) -> Result<(), StorageError> {
        if self.span(tier).is_none()
            && let Grant::Granted(id) = Grant::of(host.create_span())?
        {
            self.spans.push(Span::new(space, id, self.largest_block(), tier));
        }
        Ok(())
    }

    /// Puts a piece behind the start of a gap. Returns the hole that the piece then lies in.
    pub(crate) fn add_piece(
        &mut self,
        space: &mut Space,
        host: &mut dyn Host,
        piece: StorageRange,
    ) -> Result<Grant<BlockRow>, StorageError> {
        if Grant::of(host.add_piece(piece))? == Grant::Refused {
            return Ok(Grant::Refused);
        }
        let span = self.span_mut(piece.page);
        let gap = span.gaps.remove(&piece.offset).expect("a gap starts there");
        let end = space.block(gap).end();
        space.unpin(gap);
        let mut hole = gap;
        if piece.end() < end {
            let rest = span.open_gap(space, gap, piece.end()..end);
            hole = space.block(rest).prev;
        }
        span.pieces.insert(piece.offset, piece.size);
        span.bytes += piece.size;
        self.reserved += piece.size;
        Ok(Grant::Granted(hole))
    }

    /// The pieces that a range with memory behind it touches, as one range.
    pub(crate) fn pieces_around(&self, range: StorageRange) -> StorageRange {
        let span = self.span_of(range.page);
        let start = span.edge_before(range.offset);
        StorageRange::new(range.page, start, span.edge_after(range.end()) - start)
    }

    /// The pieces that lie wholly in a hole, in rising order.
    pub(crate) fn idle_pieces(
        &self,
        space: &Space,
        hole: BlockRow,
    ) -> impl Iterator<Item = Part> + use<'_> {
        let range = space.range_of(space.block(hole));
        let pieces = self.span_of(range.page).pieces_in(range.offset..range.end());
        pieces.map(move |range| Part { hole, range })
    }

    /// Offers idle pieces to the host until `enough` bytes have gone back, and returns the bytes that
    /// did. The host leaves the pieces that work may still touch.
    pub(crate) fn remove_pieces(
        &mut self,
        space: &mut Space,
        host: &mut dyn Host,
        mut pieces: Vec<Part>,
        enough: u64,
    ) -> Result<u64, StorageError> {
        // What is left of a hole after a gap keeps the hole's number, so gaps are opened rising.
        pieces.sort_unstable_by_key(|piece| (piece.range.page, piece.range.offset));
        let (before, mut lost) = (self.reserved, Vec::new());
        let outcome = pieces.into_iter().try_for_each(|Part { hole, range }| {
            if before - self.reserved >= enough {
                return Ok(());
            }
            let removed = host.remove_piece(range);
            // A failure may have taken the piece out of its views already.
            if !matches!(removed, Ok(false) | Err(StorageError::WouldBlock)) {
                lost.push(range);
            }
            if removed? {
                self.reserved -= range.size;
                let span = self.span_mut(range.page);
                span.pieces.remove(&range.offset);
                span.bytes -= range.size;
                span.open_gap(space, hole, range.offset..range.end());
            }
            Ok(())
        });
        for range in &lost {
            self.span_mut(range.page).join_gaps_at(space, range.offset);
            self.span_mut(range.page).join_gaps_at(space, range.end());
        }
        self.views.forget_pieces(&lost, host);
        outcome.map(|()| before - self.reserved)
    }

    /// Makes a [view](super::Views::add) of the pieces under a window's parts.
    pub(crate) fn add_view(
        &mut self,
        host: &mut dyn Host,
        window: &mut Window,
    ) -> Result<Grant<ViewKey>, StorageError> {
        let (mut runs, mut pieces) = (Vec::new(), Vec::new());
        for part in &window.parts {
            let run = self.pieces_around(part.range);
            pieces.extend(self.span_of(run.page).pieces_in(run.offset..run.end()));
            runs.push(run);
        }
        window.shown_at = window.parts[0].range.offset - runs[0].offset;
        let Grant::Granted(page) = Grant::of(host.create_view(&pieces))? else {
            return Ok(Grant::Refused);
        };
        Ok(Grant::Granted(self.views.add(page, &runs, pieces.len() as u64)))
    }
}
