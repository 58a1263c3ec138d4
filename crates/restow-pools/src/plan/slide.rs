//! Slides: joining holes by moving the blocks between them down their page.

use alloc::vec::Vec;

use restow_storage::StorageError;

use crate::job::{Job, Ran};
use crate::space::{Block, BlockRow, Slide, Space};

/// A block or a hole, as a search for a window sees it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stretch {
    pub(super) block: BlockRow,
    pub(super) size: u64,
    pub(super) is_hole: bool,
    /// The bytes that its alignment may leave unusable if it slides.
    loss: u64,
}

impl Stretch {
    #[inline]
    pub(super) fn of(space: &Space, (id, block): (BlockRow, &Block)) -> Self {
        let loss = space.index.span(0, block.align()).min(block.offset);
        Self { block: id, size: block.size, is_hole: block.is_hole(), loss }
    }

    fn live(&self) -> u64 {
        if self.is_hole { 0 } else { self.size }
    }
}

/// Neighbouring blocks, none pinned, with the holes at both ends. It names its first and last live
/// block, since a hole's number changes whenever a plan is retracted.
#[derive(Clone, Copy, Debug)]
pub(super) struct Window {
    /// The bytes that would have to move.
    pub(super) live: u64,
    first: BlockRow,
    last: BlockRow,
}

impl Window {
    /// Its blocks and holes, in order.
    pub(super) fn blocks(self, space: &Space) -> impl Iterator<Item = (BlockRow, &Block)> {
        let hole = |id: BlockRow| space.index.get(id).is_some_and(Block::is_hole).then_some(id);
        let first = hole(space.block(self.first).prev).unwrap_or(self.first);
        let last = hole(space.block(self.last).next).unwrap_or(self.last);
        let end = space.block(last).end();
        space.index.onward(first).take_while(move |(_, block)| block.offset < end)
    }

    /// Slides its blocks down, so that its free bytes become one hole.
    pub(super) fn slide(self, job: &mut Job<'_>) -> Result<Ran, StorageError> {
        let slide = pack(self.blocks(job.space));
        job.run_slide(&slide)
    }
}

/// Of the runs of `stretches` whose `gain` adds up to `need`, the one with the fewest live bytes.
/// `None` also if that one has no live block.
pub(super) fn cheapest(
    stretches: &[Stretch],
    need: u64,
    gain: impl Fn(&Stretch) -> i64,
) -> Option<Window> {
    let need = i64::try_from(need).ok()?;
    let (mut best, mut start, mut gained, mut live) = (None, 0, 0i64, 0);
    for (end, stretch) in stretches.iter().enumerate() {
        (gained, live) = (gained.saturating_add(gain(stretch)), live + stretch.live());
        while start <= end && (gained >= need || gained <= 0) {
            if gained >= need && best.is_none_or(|(least, _, _)| live < least) {
                best = Some((live, start, end));
            }
            let dropped = &stretches[start];
            (gained, live) = (gained.saturating_sub(gain(dropped)), live - dropped.live());
            start += 1;
        }
    }
    let (live, start, end) = best?;
    let mut blocks = stretches[start..=end].iter().filter(|it| !it.is_hole).map(|it| it.block);
    let first = blocks.next()?;
    Some(Window { live, first, last: blocks.next_back().unwrap_or(first) })
}

/// The window with the fewest live bytes whose holes add up to `need`.
pub(super) fn cheapest_slide(stretches: &[Stretch], need: u64) -> Option<Window> {
    cheapest(stretches, need, |it| if it.is_hole { it.size as i64 } else { -(it.loss as i64) })
}

/// The slide that packs neighbouring blocks towards the first, around those that are pinned.
pub(super) fn pack<'a>(blocks: impl Iterator<Item = (BlockRow, &'a Block)>) -> Slide {
    let (mut slide, mut packed_to) = (Vec::new(), None);
    for (id, block) in blocks {
        let at: &mut u64 = packed_to.get_or_insert(block.offset);
        if !block.is_hole() {
            let offset =
                if block.is_pinned() { block.offset } else { at.next_multiple_of(block.align()) };
            slide.extend((offset < block.offset).then_some((id, offset)));
            *at = offset + block.size;
        }
    }
    slide
}

/// Packs every open page, so that its free bytes lie at its end and before its pinned blocks. Leaves
/// the first holes of a page, up to `1 / negligible` of its used bytes: they cost the most to close,
/// as all that follows them has to move.
pub(crate) fn pack_every_page(job: &mut Job<'_>, negligible: u64) -> Result<(), StorageError> {
    for page in job.space.pages_where(|_, page| page.is_open()) {
        let mut spared = job.space.page(page).used() / negligible;
        let blocks = job.space.index.blocks_of(page).skip_while(|(_, block)| {
            !block.is_hole() || spared.checked_sub(block.size).map(|left| spared = left).is_some()
        });
        let slide = pack(blocks);
        job.run_slide(&slide)?;
    }
    Ok(())
}
