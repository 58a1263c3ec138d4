//! Views, which show pieces of the large blocks' span end to end, and the blocks stitched in them.
//!
//! A stitched block is several ordinary blocks of the span, its *parts*, and is named by the first. So
//! no byte serves two addresses at once, and a view owns nothing: it is only kept for the next
//! request that it suits.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use restow_storage::{PageId, StorageError, StorageRange};

use super::{Grant, Span};
use crate::host::Host;
use crate::space::{BlockId, Space};

/// Pieces that follow one another both in the span and in a view.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    /// Where they start in the span, and in the view.
    pub(crate) offset: u64,
    pub(crate) shown_at: u64,
    pub(crate) size: u64,
}

/// Names a view, and sorts it by size and then by age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ViewKey {
    size: u64,
    serial: u64,
}

#[derive(Debug)]
struct View {
    page: PageId,
    /// In the view's order. A piece that has gone back to the driver is in none.
    runs: Vec<Run>,
    blocks: u32,
    last_used: u64,
}

/// Free ranges of the span that follow one another in a view.
#[derive(Debug, Default)]
pub(crate) struct Window {
    /// Where the first starts in the view.
    pub(crate) shown_at: u64,
    /// The hole that each lies in, its offset and its size. No two lie in one hole.
    pub(crate) parts: Vec<(BlockId, u64, u64)>,
}

#[derive(Debug)]
struct Stitched {
    view: ViewKey,
    range: StorageRange,
    later_parts: Vec<BlockId>,
}

#[derive(Debug, Default)]
pub(crate) struct Views {
    views: BTreeMap<ViewKey, View>,
    /// The sum of their sizes.
    bytes: u64,
    /// By the rank of the first part.
    stitched: BTreeMap<u32, Stitched>,
    /// Rises with each view that is made or used.
    clock: u64,
}

impl Views {
    /// The runs of each view of at least `size` bytes, the smallest view first.
    pub(crate) fn at_least(&self, size: u64) -> impl Iterator<Item = (ViewKey, &[Run])> {
        let views = self.views.range(ViewKey { size, serial: 0 }..);
        views.map(|(&key, view)| (key, &view.runs[..]))
    }

    /// Where a block lies in its view, if it is stitched.
    #[inline]
    pub(crate) fn range_of(&self, block: BlockId) -> Option<StorageRange> {
        self.stitched.get(&block.rank()).map(|stitched| stitched.range)
    }

    /// The parts of a block but the first, which are none unless it is stitched.
    pub(crate) fn later_parts(&self, block: BlockId) -> &[BlockId] {
        self.stitched.get(&block.rank()).map_or(&[], |stitched| &stitched.later_parts)
    }

    /// Makes a view of the pieces under a window's parts, and sets where the window lies in it. The
    /// parts meet only at the edges of pieces.
    pub(super) fn add(
        &mut self,
        span: &Span,
        host: &mut dyn Host,
        window: &mut Window,
    ) -> Result<Grant<ViewKey>, StorageError> {
        let (mut runs, mut pieces, mut size) = (Vec::new(), Vec::new(), 0);
        for &(_, offset, bytes) in &window.parts {
            let (start, end) = (span.edge_before(offset), span.edge_after(offset + bytes));
            runs.push(Run { offset: start, shown_at: size, size: end - start });
            pieces.extend(span.pieces_in(start..end));
            size += end - start;
        }
        window.shown_at = window.parts[0].1 - runs[0].offset;
        let Grant::Granted(page) = Grant::of(host.create_view(&pieces))? else {
            return Ok(Grant::Refused);
        };
        (self.clock, self.bytes) = (self.clock + 1, self.bytes + size);
        let key = ViewKey { size, serial: self.clock };
        self.views.insert(key, View { page, runs, blocks: 0, last_used: self.clock });
        Ok(Grant::Granted(key))
    }

    /// Takes a window's ranges for an owner, and returns the first, which is not yet admitted.
    pub(crate) fn stitch(
        &mut self,
        space: &mut Space,
        key: ViewKey,
        window: &Window,
        owner: u32,
    ) -> BlockId {
        let view = self.views.get_mut(&key).expect("the view exists");
        self.clock += 1;
        (view.blocks, view.last_used) = (view.blocks + 1, self.clock);
        let take = |&(hole, offset, size)| space.take_part(hole, offset, size);
        let mut later_parts: Vec<_> = window.parts.iter().map(take).collect();
        let first = later_parts.remove(0);
        later_parts.iter().for_each(|&part| _ = space.admit(part, owner));
        let size = window.parts.iter().map(|&(.., size)| size).sum();
        let range = StorageRange::new(view.page, window.shown_at, size);
        self.stitched.insert(first.rank(), Stitched { view: key, range, later_parts });
        first
    }

    /// Frees the later parts of a block, if it is stitched and its first has just become a hole.
    #[inline]
    pub(crate) fn unstitch_if_vacated(&mut self, space: &mut Space, block: BlockId) {
        if !self.stitched.is_empty() && space.block(block).is_hole() {
            self.unstitch(space, block);
        }
    }

    /// Frees the later parts of a block, if it is stitched.
    pub(crate) fn unstitch(&mut self, space: &mut Space, block: BlockId) {
        if let Some(Stitched { view, later_parts, .. }) = self.stitched.remove(&block.rank()) {
            later_parts.into_iter().for_each(|part| space.free(part));
            self.views.get_mut(&view).expect("a view with a block is kept").blocks -= 1;
        }
    }

    /// Releases unused views, the longest unused first, until at most `count` and `bytes` are left.
    pub(crate) fn release_down_to(&mut self, count: usize, bytes: u64, host: &mut dyn Host) {
        while self.views.len() > count || self.bytes > bytes {
            let unused = self.views.iter().filter(|(_, view)| view.blocks == 0);
            let Some((&key, _)) = unused.min_by_key(|(_, view)| view.last_used) else { return };
            self.release(key, host);
        }
    }

    fn release(&mut self, key: ViewKey, host: &mut dyn Host) {
        if let Some(view) = self.views.remove(&key) {
            self.bytes -= key.size;
            host.release(view.page, 0);
        }
    }

    /// Cuts pieces, given by start and end, out of every view. An unused view that loses any is released.
    pub(super) fn forget_pieces(&mut self, lost: &BTreeMap<u64, u64>, host: &mut dyn Host) {
        let mut useless = Vec::new();
        for (&key, view) in &mut self.views {
            let (mut kept, mut has_lost) = (Vec::new(), false);
            for run in &view.runs {
                let (mut at, end) = (run.offset, run.offset + run.size);
                for (&start, &next) in lost.range(at..end).chain([(&end, &end)]) {
                    let shown_at = run.shown_at + (at - run.offset);
                    kept.extend((at < start).then(|| Run {
                        offset: at,
                        shown_at,
                        size: start - at,
                    }));
                    (at, has_lost) = (next, has_lost || start < end);
                }
            }
            view.runs = kept;
            useless.extend((has_lost && view.blocks == 0).then_some(key));
        }
        useless.into_iter().for_each(|key| self.release(key, host));
    }

    pub(super) fn check_invariants(&self, space: &Space) {
        assert_eq!(self.bytes, self.views.keys().map(|key| key.size).sum());
        let blocks: u32 = self.views.values().map(|view| view.blocks).sum();
        assert_eq!(blocks as usize, self.stitched.len());
        for stitched in self.stitched.values() {
            // The later parts end where the block does, and its view shows each in its place.
            let mut end = stitched.range.end();
            for part in stitched.later_parts.iter().rev().map(|&part| space.allocated(part)) {
                end -= part.size;
                let shows = |run: &Run| {
                    let is_inside =
                        run.offset <= part.offset && part.end() <= run.offset + run.size;
                    is_inside && run.shown_at + (part.offset - run.offset) == end
                };
                assert!(self.views[&stitched.view].runs.iter().any(shows), "a part is not shown");
            }
        }
    }
}
