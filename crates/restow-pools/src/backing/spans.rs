//! Spans: pages of addresses, with pieces of memory behind some of their ranges.
//!
//! A span's pieces and *gaps* tile it. Each gap is a held block, so every hole has memory behind it.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use restow_storage::{PageId, StorageError, StorageRange};

use super::{Backing, Grant};
use crate::host::Host;
use crate::space::{BlockId, Class, PageRow, Space};

/// The addresses of one class of blocks.
#[derive(Debug)]
pub(crate) struct Span {
    class: Class,
    pub(crate) page: PageRow,
    pub(crate) id: PageId,
    /// The size of each piece, by its offset.
    pieces: BTreeMap<u64, u64>,
    /// By offset. No two touch.
    gaps: BTreeMap<u64, BlockId>,
}

/// Addresses with no memory behind them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gap {
    pub(crate) offset: u64,
    pub(crate) size: u64,
    /// The sizes of the holes just before and just after it.
    pub(crate) before: u64,
    pub(crate) after: u64,
}

impl Span {
    pub(crate) fn gaps(&self, space: &Space) -> impl Iterator<Item = Gap> {
        let free = |side| space.index.get(side).filter(|it| it.is_hole()).map_or(0, |it| it.size);
        self.gaps.values().map(|&gap| space.block(gap)).map(move |gap| Gap {
            offset: gap.offset,
            size: gap.size,
            before: free(gap.prev),
            after: free(gap.next),
        })
    }

    /// The last edge of a piece at or before `offset`, which lies in a piece or at its end.
    pub(crate) fn edge_before(&self, offset: u64) -> u64 {
        let piece = self.pieces.range(..=offset).next_back();
        piece.map_or(offset, |(&start, &size)| if start + size == offset { offset } else { start })
    }

    /// The first edge of a piece at or after `offset`, which lies in a piece or at its end.
    pub(crate) fn edge_after(&self, offset: u64) -> u64 {
        let piece = self.pieces.range(..offset).next_back();
        piece.map_or(offset, |(&start, &size)| offset.max(start + size))
    }

    /// The pieces that lie wholly in a range.
    pub(crate) fn pieces_in(&self, range: Range<u64>) -> impl Iterator<Item = StorageRange> {
        let pieces = self.pieces.range(range.start..);
        (pieces.map(|(&offset, &size)| StorageRange::new(self.id, offset, size)))
            .take_while(move |piece| piece.end() <= range.end)
    }

    /// Makes part of a hole a gap.
    fn open_gap(&mut self, space: &mut Space, hole: BlockId, offset: u64, size: u64) -> BlockId {
        let gap = space.take_part(hole, offset, size);
        self.gaps.insert(offset, space.hold(gap));
        gap
    }

    /// Makes one gap of all that touch.
    fn join_gaps(&mut self, space: &mut Space) {
        let gaps: Vec<_> = self.gaps.values().map(|&gap| (gap, *space.block(gap))).collect();
        for run in gaps.chunk_by(|(_, left), (_, right)| left.end() == right.offset) {
            if let [(_, first), .., (hole, last)] = *run {
                for (gap, block) in run {
                    self.gaps.remove(&block.offset);
                    space.unpin(*gap);
                }
                self.open_gap(space, hole, first.offset, last.end() - first.offset);
            }
        }
    }

    /// Checks that the pieces and gaps tile it, and returns the bytes of the gaps.
    pub(super) fn checked_gap_bytes(&self, space: &Space) -> u64 {
        let mut tiles = self.pieces.clone();
        tiles.extend(self.gaps(space).map(|gap| (gap.offset, gap.size)));
        let end =
            tiles.iter().try_fold(0, |at, (&offset, size)| (at == offset).then_some(at + size));
        assert_eq!(end, Some(space.page(self.page).size), "pieces and gaps tile a span");
        self.gaps(space).map(|gap| gap.size).sum()
    }
}

impl Backing {
    /// The span of a class.
    ///
    /// # Panics
    /// If it has not been [opened](Self::open_span).
    pub(crate) fn span(&self, class: Class) -> &Span {
        self.spans.iter().find(|span| span.class == class).expect("the span was opened")
    }

    fn span_mut(&mut self, class: Class) -> &mut Span {
        self.spans.iter_mut().find(|span| span.class == class).expect("the span was opened")
    }

    /// Makes the span of a class, unless it has one.
    pub(crate) fn open_span(
        &mut self,
        space: &mut Space,
        host: &mut dyn Host,
        class: Class,
    ) -> Result<Grant<()>, StorageError> {
        if self.spans.iter().all(|span| span.class != class) {
            let Grant::Granted(id) = Grant::of(host.create_span())? else {
                return Ok(Grant::Refused);
            };
            let size = self.largest_block();
            let page = space.add_page(id, size, class);
            let mut span = Span { class, page, id, pieces: BTreeMap::new(), gaps: BTreeMap::new() };
            span.open_gap(space, space.page(page).first, 0, size);
            self.spans.push(span);
        }
        Ok(Grant::Granted(()))
    }

    /// Puts a piece behind the first `size` bytes of the gap at `offset`.
    pub(crate) fn add_piece(
        &mut self,
        space: &mut Space,
        host: &mut dyn Host,
        class: Class,
        (offset, size): (u64, u64),
    ) -> Result<Grant<()>, StorageError> {
        let span = self.span_mut(class);
        if Grant::of(host.add_piece(StorageRange::new(span.id, offset, size)))? == Grant::Refused {
            return Ok(Grant::Refused);
        }
        let gap = span.gaps.remove(&offset).expect("a gap starts there");
        let rest = space.block(gap).size - size;
        space.unpin(gap);
        if rest > 0 {
            span.open_gap(space, gap, offset + size, rest);
        }
        span.pieces.insert(offset, size);
        self.reserved += size;
        Ok(Grant::Granted(()))
    }

    /// Returns the idle pieces of a class to the host, as far as it takes them.
    pub(crate) fn remove_idle_pieces(
        &mut self,
        space: &mut Space,
        host: &mut dyn Host,
        class: Class,
    ) -> Result<(), StorageError> {
        let Some(span) = self.spans.iter_mut().find(|span| span.class == class) else {
            return Ok(());
        };
        let holes: Vec<_> = space.index.holes_by_size(class).collect();
        // The pieces that were offered to the host and not kept for later, by start and end.
        let mut lost = BTreeMap::new();
        let outcome = holes.into_iter().try_for_each(|mut hole| {
            let range = space.block(hole).offset..space.block(hole).end();
            for piece in span.pieces_in(range).collect::<Vec<_>>() {
                let removed = host.remove_piece(piece);
                if removed != Ok(false) && removed != Err(StorageError::WouldBlock) {
                    lost.insert(piece.offset, piece.end());
                }
                if removed? {
                    span.pieces.remove(&piece.offset);
                    self.reserved -= piece.size;
                    let gap = span.open_gap(space, hole, piece.offset, piece.size);
                    hole = space.block(gap).next;
                }
            }
            Ok(())
        });
        span.join_gaps(space);
        if class == Class::Large {
            self.views.forget_pieces(&lost, host);
        }
        outcome
    }
}
