//! Views, which show pieces of the spans end to end, and the blocks stitched in them.
//!
//! A stitched block is several ordinary blocks of the spans, its *parts*, and is named by the first. So
//! no byte serves two addresses at once, and a view owns no memory: it is only kept for the next
//! request that it suits.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use restow_storage::{PageId, StorageRange};

use crate::host::Host;
use crate::space::{BlockRow, Space};

/// Pieces that follow one another both in a span and in a view.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    pub(crate) range: StorageRange,
    /// Where the run starts in the view.
    pub(crate) shown_at: u64,
}

impl Run {
    /// Where the view shows an offset of the span.
    pub(crate) fn shows(&self, offset: u64) -> u64 {
        self.shown_at + (offset - self.range.offset)
    }

    fn part(&self, start: u64, end: u64) -> Option<Self> {
        let range = StorageRange::new(self.range.page, start, end - start);
        (start < end).then(|| Self { range, shown_at: self.shows(start) })
    }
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
    has_lost_pieces: bool,
    blocks: u32,
    last_used: u64,
    /// How many pieces were mapped for it, until its first block is freed. Then 0.
    fresh_mappings: u64,
}

/// A free range of a span, and the hole that it lies in.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Part {
    pub(crate) hole: BlockRow,
    pub(crate) range: StorageRange,
}

/// Free ranges of the spans that follow one another in a view.
#[derive(Debug, Default)]
pub(crate) struct Window {
    /// Where the first part starts in the view.
    pub(crate) shown_at: u64,
    pub(crate) parts: Vec<Part>,
}

#[derive(Debug)]
struct Stitched {
    view: ViewKey,
    range: StorageRange,
    later_parts: Vec<BlockRow>,
}

#[derive(Debug, Default)]
pub(crate) struct Views {
    views: BTreeMap<ViewKey, View>,
    /// The sum of their sizes.
    bytes: u64,
    /// By the rank of the first part. Every use of a block looks here, so it is not a map.
    stitched: Vec<Option<Box<Stitched>>>,
    /// Rises with each view that is made or used.
    clock: u64,
    /// A running total of the mappings that were made for blocks which have since been freed.
    pub(crate) spent_mappings: u64,
}

impl Views {
    /// The runs of each view of at least `size` bytes, the smallest view first.
    pub(crate) fn at_least(&self, size: u64) -> impl Iterator<Item = (ViewKey, &[Run])> {
        let views = self.views.range(ViewKey { size, serial: 0 }..);
        views.map(|(&key, view)| (key, &view.runs[..]))
    }

    /// Whether a view is still kept, with all the pieces that it was made of.
    pub(crate) fn is_whole(&self, key: ViewKey) -> bool {
        self.views.get(&key).is_some_and(|view| !view.has_lost_pieces)
    }

    /// How many pieces were mapped for a view that was just made.
    pub(crate) fn fresh_mappings(&self, key: ViewKey) -> u64 {
        self.views[&key].fresh_mappings
    }

    #[inline]
    fn stitched(&self, block: BlockRow) -> Option<&Stitched> {
        self.stitched.get(block.rank() as usize)?.as_deref()
    }

    /// Where a block lies in its view, if it is stitched.
    #[inline]
    pub(crate) fn range_of(&self, block: BlockRow) -> Option<StorageRange> {
        self.stitched(block).map(|stitched| stitched.range)
    }

    /// The parts of a block but the first, which are none unless it is stitched.
    pub(crate) fn later_parts(&self, block: BlockRow) -> &[BlockRow] {
        self.stitched(block).map_or(&[], |stitched| &stitched.later_parts)
    }

    /// Enters a view that shows these ranges end to end, in so many pieces.
    pub(super) fn add(&mut self, page: PageId, ranges: &[StorageRange], pieces: u64) -> ViewKey {
        let (mut runs, mut size) = (Vec::new(), 0);
        for &range in ranges {
            runs.push(Run { range, shown_at: size });
            size += range.size;
        }
        (self.clock, self.bytes) = (self.clock + 1, self.bytes + size);
        let key = ViewKey { size, serial: self.clock };
        let view = View {
            page,
            runs,
            has_lost_pieces: false,
            blocks: 0,
            last_used: self.clock,
            fresh_mappings: pieces,
        };
        self.views.insert(key, view);
        key
    }

    /// Takes a window's ranges for an owner, and returns the first, which is not yet admitted.
    pub(crate) fn stitch(
        &mut self,
        space: &mut Space,
        key: ViewKey,
        window: &Window,
        owner: u32,
    ) -> BlockRow {
        let view = self.views.get_mut(&key).expect("the view exists");
        self.clock += 1;
        (view.blocks, view.last_used) = (view.blocks + 1, self.clock);
        // What is left of a hole after a part keeps the hole's number, so parts are taken rising.
        let mut rising: Vec<_> = window.parts.iter().enumerate().collect();
        rising.sort_unstable_by_key(|(_, part)| part.range.offset);
        let mut later_parts = alloc::vec![BlockRow::NONE; rising.len()];
        for (index, &Part { hole, range }) in rising {
            later_parts[index] = space.take_part(hole, range.offset, range.size);
        }
        let first = later_parts.remove(0);
        later_parts.iter().for_each(|&part| _ = space.admit(part, owner));
        let size = window.parts.iter().map(|part| part.range.size).sum();
        let range = StorageRange::new(view.page, window.shown_at, size);
        let rank = first.rank() as usize;
        self.stitched.resize_with(self.stitched.len().max(rank + 1), || None);
        self.stitched[rank] = Some(Box::new(Stitched { view: key, range, later_parts }));
        first
    }

    /// Frees the later parts of a block, if it is stitched and its first has just become a hole.
    #[inline]
    pub(crate) fn unstitch_if_vacated(&mut self, space: &mut Space, block: BlockRow) {
        if self.stitched(block).is_some() && space.block(block).is_hole() {
            self.unstitch(space, block);
        }
    }

    /// Frees the later parts of a block, if it is stitched.
    pub(crate) fn unstitch(&mut self, space: &mut Space, block: BlockRow) {
        if let Some(stitched) = self.stitched.get_mut(block.rank() as usize).and_then(Option::take)
        {
            let Stitched { view, later_parts, .. } = *stitched;
            later_parts.into_iter().for_each(|part| space.free(part));
            let view = self.views.get_mut(&view).expect("a view with a block is kept");
            view.blocks -= 1;
            self.spent_mappings += core::mem::take(&mut view.fresh_mappings);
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

    /// Cuts pieces, sorted by span and offset, out of every view. An unused view that loses any is released.
    pub(super) fn forget_pieces(&mut self, lost: &[StorageRange], host: &mut dyn Host) {
        let within = |&Run { range, .. }: &Run| {
            let first =
                lost.partition_point(|it| (it.page, it.offset) < (range.page, range.offset));
            lost[first..].iter().take_while(move |piece| piece.overlaps(&range))
        };
        let mut useless = Vec::new();
        for (&key, view) in self.views.iter_mut().filter(|_| !lost.is_empty()) {
            if view.runs.iter().all(|run| within(run).next().is_none()) {
                continue;
            }
            for run in core::mem::take(&mut view.runs) {
                let mut start = run.range.offset;
                for piece in within(&run) {
                    view.runs.extend(run.part(start, piece.offset));
                    start = piece.end();
                }
                view.runs.extend(run.part(start, run.range.end()));
            }
            view.has_lost_pieces = true;
            useless.extend((view.blocks == 0).then_some(key));
        }
        useless.into_iter().for_each(|key| self.release(key, host));
    }

    pub(super) fn check_invariants(&self, space: &Space) {
        assert_eq!(self.bytes, self.views.keys().map(|key| key.size).sum());
        let blocks: u32 = self.views.values().map(|view| view.blocks).sum();
        assert_eq!(blocks as usize, self.stitched.iter().flatten().count());
        for stitched in self.stitched.iter().flatten() {
            // The later parts end where the block does, and its view shows each in its place.
            let mut end = stitched.range.end();
            for &part in stitched.later_parts.iter().rev() {
                let part = space.range_of(space.allocated(part));
                end -= part.size;
                let shows = |run: &Run| {
                    let is_inside = run.range.page == part.page
                        && run.range.offset <= part.offset
                        && part.end() <= run.range.end();
                    is_inside && run.shows(part.offset) == end
                };
                assert!(self.views[&stitched.view].runs.iter().any(shows), "a part is not shown");
            }
        }
    }
}
