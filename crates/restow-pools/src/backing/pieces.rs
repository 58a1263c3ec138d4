//! Asks the host for spans, for the pieces behind them and for views of those, and gives pieces back.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use restow_storage::{StorageError, StorageRange};

use super::{Backing, Grant, Span, ViewKey, Window};
use crate::host::Host;
use crate::space::{Class, Space};

impl Backing {
    /// The span of a class.
    ///
    /// # Panics
    /// If it has not been [opened](Self::open_span).
    pub(crate) fn span(&self, class: Class) -> &Span {
        span_of(&self.spans, class)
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
            self.spans.push(Span::new(space, id, self.largest_block(), class));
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

    /// Makes a [view](super::Views::add) of the large blocks' pieces under a window's parts.
    pub(crate) fn add_view(
        &mut self,
        host: &mut dyn Host,
        window: &mut Window,
    ) -> Result<Grant<ViewKey>, StorageError> {
        self.views.add(span_of(&self.spans, Class::Large), host, window)
    }
}

fn span_of(spans: &[Span], class: Class) -> &Span {
    spans.iter().find(|span| span.class == class).expect("the span was opened")
}
