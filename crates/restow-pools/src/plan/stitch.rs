//! Chooses the holes to stitch a block from. It changes nothing.
//!
//! Memory is mapped in whole pieces, so parts can meet only at the edges of pieces. Only the first
//! part, the *head*, may start within a piece, and only the last, the *tail*, may end within one. The
//! rest of those two pieces goes on serving other blocks.

use alloc::vec::Vec;
use core::cmp::Reverse;

use restow_storage::StorageRange;

use crate::backing::{Backing, Part, Run, ViewKey, Window};
use crate::fit::Fit;
use crate::space::{BlockRow, Space};

/// Holes that a block may be stitched from, by span and offset.
pub(crate) struct Holes(Vec<Part>);

/// How many more bytes of whole pieces a block needs.
pub(crate) struct Lacking(pub(crate) u64);

impl Holes {
    pub(crate) fn of(space: &Space, holes: impl Iterator<Item = BlockRow>) -> Self {
        let whole = |hole| Part { hole, range: space.range_of(space.block(hole)) };
        let mut holes: Vec<_> = holes.map(whole).collect();
        holes.sort_unstable_by_key(|hole| (hole.range.page, hole.range.offset));
        Self(holes)
    }

    /// A free window in the smallest view that has one.
    pub(crate) fn in_a_view(&self, backing: &Backing, fit: Fit) -> Option<(ViewKey, Window)> {
        let mut window = Window::default();
        let mut views = backing.views.at_least(fit.size);
        let (view, _) = views.find(|(_, runs)| self.find_window(runs, fit, &mut window))?;
        Some((view, window))
    }

    /// The free parts of a range, in rising order.
    fn within(&self, range: StorageRange) -> impl Iterator<Item = Part> {
        let is_before = |it: &Part| (it.range.page, it.range.end()) <= (range.page, range.offset);
        let onward = self.0[self.0.partition_point(is_before)..].iter();
        onward.take_while(move |hole| hole.range.overlaps(&range)).map(move |hole| {
            hole.cut(hole.range.offset.max(range.offset), hole.range.end().min(range.end()))
        })
    }

    fn find_window(&self, runs: &[Run], fit: Fit, window: &mut Window) -> bool {
        let Some(view_end) = runs.last().map(|run| run.shows(run.range.end())) else {
            return false;
        };
        // Where the parts so far end in the view.
        let mut reached = None;
        for run in runs {
            if reached != Some(run.shown_at) && view_end - run.shown_at < fit.size {
                break;
            }
            for mut part in self.within(run.range) {
                let shown_at = run.shows(part.range.offset);
                let wanted = |window: &Window| fit.size - (shown_at - window.shown_at);
                // A view may show one piece at both of its ends.
                let is_taken = |window: &Window| {
                    let range =
                        StorageRange { size: wanted(window).min(part.range.size), ..part.range };
                    window.parts[0].range.overlaps(&range)
                };
                if reached != Some(shown_at) || is_taken(window) {
                    reached = None;
                    if !shown_at.is_multiple_of(fit.align) {
                        continue;
                    }
                    window.parts.clear();
                    window.shown_at = shown_at;
                }
                let wanted = wanted(window);
                part.range.size = part.range.size.min(wanted);
                window.parts.push(part);
                if part.range.size == wanted {
                    return true;
                }
                reached = Some(shown_at + part.range.size);
            }
        }
        false
    }

    /// Parts for a new view. Heads and tails are used up first, since other blocks strand them. Whole
    /// pieces fill the space between, the largest first, since each costs a mapping.
    pub(crate) fn gather(
        &self,
        backing: &Backing,
        size: u64,
        may_start_anywhere: bool,
    ) -> Result<Window, Lacking> {
        let (mut heads, mut pieces, mut tails) = (Vec::new(), Vec::new(), Vec::new());
        for hole in &self.0 {
            let (span, start, end) =
                (backing.span_of(hole.range.page), hole.range.offset, hole.range.end());
            let (first_edge, last_edge) = (span.edge_after(start), span.edge_before(end));
            if first_edge <= end {
                heads.push(hole.cut(start, first_edge));
                pieces.extend(span.pieces_in(start..end).map(|range| Part { range, ..*hole }));
                tails.push(hole.cut(last_edge, end));
            }
        }
        let size_of = |part: &Part| part.range.size;
        heads.retain(|head| may_start_anywhere && (1..size).contains(&head.range.size));
        let head = heads.into_iter().max_by_key(size_of);
        let longest_tail = tails.iter().map(size_of).max().unwrap_or(0);
        let (mut wanted, mut middle) = (size - head.as_ref().map_or(0, size_of), Vec::new());
        pieces.sort_by_key(|piece| Reverse(piece.range.size));
        for piece in pieces {
            if wanted <= longest_tail {
                break;
            } else if piece.range.size <= wanted {
                wanted -= piece.range.size;
                middle.push(piece);
            } else {
                tails.push(piece);
            }
        }
        let mut tail = None;
        if wanted > 0 {
            let closest =
                tails.into_iter().filter(|it| it.range.size >= wanted).min_by_key(size_of);
            let closest = closest.ok_or_else(|| Lacking(wanted - longest_tail))?;
            tail = Some(closest.cut(closest.range.offset, closest.range.offset + wanted));
        }
        // Pieces that follow one another in a span become one part, and join the head or the tail.
        let hole_of = |part: Option<Part>| part.map(|part| part.hole);
        middle.sort_unstable_by_key(|Part { hole, range }| {
            (Some(*hole) != hole_of(head), Some(*hole) == hole_of(tail), range.page, range.offset)
        });
        let mut parts: Vec<_> = head.into_iter().chain(middle).chain(tail).collect();
        parts.dedup_by(|next, part| {
            let follows = part.hole == next.hole && part.range.end() == next.range.offset;
            part.range.size += if follows { next.range.size } else { 0 };
            follows
        });
        Ok(Window { shown_at: 0, parts })
    }
}

impl Part {
    fn cut(self, start: u64, end: u64) -> Self {
        Self { range: StorageRange::new(self.range.page, start, end - start), ..self }
    }
}
