//! Shares the free bytes of a page among its growing blocks, so that one slide serves them all for many steps.
//!
//! Blocks only slide down. So a block gets its gap from the holes below it, and what is left of the free bytes
//! gathers at the page's end.

use alloc::vec::Vec;

use restow_storage::StorageError;

use crate::job::{Job, Ran};
use crate::space::{BlockRow, PageRow};

/// What a spread is for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Need {
    /// At least this many free bytes after a block.
    After(BlockRow, u64),
    /// This many free bytes at the page's end.
    AtEnd(u64),
}

/// Leaves an equal gap after each block whose owner `grows`. Says whether it did, which it does only if that
/// can meet the need.
pub(crate) fn spread(
    job: &mut Job<'_>,
    page: PageRow,
    need: Need,
    grows: &dyn Fn(u32) -> bool,
) -> Result<bool, StorageError> {
    let limit = job.host.limit(job.reserved());
    let (space, backing) = (&*job.space, &*job.backing);
    let extension = backing.room_to_extend(limit) & !(backing.unit() - 1);
    let free =
        space.page(page).free.saturating_add(if backing.is_whole(page) { 0 } else { extension });
    let kept = if let Need::AtEnd(bytes) = need { bytes } else { 0 };
    let blocks = || space.index.blocks_of(page).filter(|(_, block)| !block.is_hole());
    let growing = blocks().filter(|(_, it)| it.is_owned() && grows(it.owner())).count() as u64;
    let Some(gap) = free.checked_sub(kept).and_then(|it| it.checked_div(growing)) else {
        return Ok(false);
    };
    let gap = gap & !(backing.limits.alignment - 1);

    let (mut slide, mut at) = (Vec::new(), 0u64);
    for (id, block) in blocks() {
        let lowest = at.checked_next_multiple_of(block.align()).filter(|_| !block.is_pinned());
        let offset = lowest.map_or(block.offset, |it| it.min(block.offset));
        // A block that gets far less than its share would soon need another spread.
        if let Need::After(needy, least) = need
            && needy == id
            && gap.min(block.offset - offset + space.room_after(id)) < least.max(gap / 2)
        {
            return Ok(false);
        }
        slide.extend((offset < block.offset).then_some((id, offset)));
        let has_gap = block.is_owned() && grows(block.owner());
        at = (offset + block.size).saturating_add(if has_gap { gap } else { 0 });
    }
    Ok(job.run_slide(&slide)? == Ran::Landed)
}
