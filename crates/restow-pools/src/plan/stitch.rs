//! Chooses the holes to stitch a block from. It changes nothing.
//!
//! Memory is mapped in whole pieces, so parts can meet only at the edges of pieces. The first part
//! may start, and the last may end, anywhere: the rest of those two pieces goes on serving others.

use alloc::vec::Vec;

use crate::backing::{Backing, Run, Span, ViewKey, Window};
use crate::fit::Fit;
use crate::space::{BlockId, Class, Space};

#[derive(Clone, Copy, Debug)]
struct Hole {
    block: BlockId,
    start: u64,
    end: u64,
}

/// The holes that may touch the edge of a piece, in rising order.
pub(crate) struct Holes(Vec<Hole>);

/// How many more bytes of whole pieces a block needs.
pub(crate) struct Lacking(pub(crate) u64);

impl Holes {
    pub(crate) fn of(space: &Space, backing: &Backing) -> Self {
        let unit_mask = !(backing.unit() - 1);
        let mut holes: Vec<_> = (space.index.holes_by_size(Class::Large))
            .map(|block| Hole {
                block,
                start: space.block(block).offset,
                end: space.block(block).end(),
            })
            .filter(|hole| hole.start <= hole.end & unit_mask)
            .collect();
        holes.sort_unstable_by_key(|hole| hole.start);
        Self(holes)
    }

    /// A free window in the smallest view that has one.
    pub(crate) fn in_a_view(&self, backing: &Backing, fit: Fit) -> Option<(ViewKey, Window)> {
        let mut window = Window::default();
        let mut views = backing.views.at_least(fit.size);
        let (view, _) = views.find(|(_, runs)| self.find_window(runs, fit, &mut window))?;
        Some((view, window))
    }

    fn find_window(&self, runs: &[Run], fit: Fit, window: &mut Window) -> bool {
        let Some(view_end) = runs.last().map(|run| run.shown_at + run.size) else { return false };
        // Where the parts so far end in the view.
        let mut reached = None;
        for run in runs {
            if reached != Some(run.shown_at) && view_end - run.shown_at < fit.size {
                break;
            }
            let run_end = run.offset + run.size;
            let first = self.0.partition_point(|hole| hole.end <= run.offset);
            for hole in self.0[first..].iter().take_while(|hole| hole.start < run_end) {
                let start = hole.start.max(run.offset);
                let shown_at = run.shown_at + (start - run.offset);
                let is_taken = window.parts.iter().any(|&(block, ..)| block == hole.block);
                if reached != Some(shown_at) || is_taken {
                    reached = None;
                    if !shown_at.is_multiple_of(fit.align) {
                        continue;
                    }
                    window.parts.clear();
                    window.shown_at = shown_at;
                }
                let wanted = fit.size - (shown_at - window.shown_at);
                let size = wanted.min(hole.end.min(run_end) - start);
                window.parts.push((hole.block, start, size));
                if size == wanted {
                    return true;
                }
                reached = Some(shown_at + size);
            }
        }
        false
    }

    /// Parts for a new view. The first is the hole that wastes most before its first edge, and the
    /// others come from the lowest addresses, so that a step which repeats chooses the same again.
    pub(crate) fn gather(
        &self,
        span: &Span,
        fit: Fit,
        may_start_anywhere: bool,
    ) -> Result<Window, Lacking> {
        let with_edges = self.0.iter().map(|&hole| (hole, span.edge_after(hole.start)));
        let mut holes: Vec<_> = with_edges.filter(|&(hole, edge)| edge <= hole.end).collect();
        let heads = holes.iter().enumerate().filter(|_| may_start_anywhere);
        let heads = heads.map(|(index, (hole, edge))| (edge - hole.start, index));
        if let Some((_, index)) = heads.filter(|&(head, _)| head < fit.size).max() {
            holes[..=index].rotate_right(1);
            holes[0].1 = holes[0].0.start;
        }
        let (mut window, mut wanted) = (Window::default(), fit.size);
        for (hole, start) in holes {
            let is_last = hole.end - start >= wanted;
            let size = if is_last { wanted } else { span.edge_before(hole.end) - start };
            window.parts.extend((size > 0).then_some((hole.block, start, size)));
            if is_last {
                return Ok(window);
            }
            wanted -= size;
        }
        Err(Lacking(wanted))
    }
}
