//! Trading pages for one that fits, when there is no room for both.
//!
//! The pool only chooses the pages and lays out the new one. Its caller keeps the bytes meanwhile.

use alloc::vec::Vec;
use core::cmp::Reverse;
use core::ops::RangeInclusive;

use restow_storage::StorageError;

use crate::backing::Backing;
use crate::fit::Fit;
use crate::job::Job;
use crate::space::{BlockId, BlockRow, Class, PageRow, Space};

/// The blocks of the sparsest whole pages, which fit one page together and then take less room.
pub(crate) fn choose(
    space: &Space,
    backing: &Backing,
    gain: u64,
    bytes: RangeInclusive<u64>,
) -> Vec<(BlockId, Fit)> {
    let (least, most) = (*bytes.start(), backing.limits.max_page_size.min(*bytes.end()));
    let mut pages = space.pages_where(|row, page| {
        let has_waste = backing.page_at_least(page.used()) < page.size;
        backing.is_whole(row) && page.is_loose() && (page.is_open() || has_waste)
    });
    pages.sort_by_key(|&page| (space.page(page).density(), space.page(page).size));
    let (mut chosen, mut before, mut after) = (Vec::new(), 0u64, 0u64);
    let gained = |before: u64, after: u64| before.saturating_sub(backing.page_at_least(after));
    for page in pages {
        if gained(before, after) >= gain && after >= least {
            break;
        }
        let blocks = space.index.blocks_of(page).filter(|(_, block)| !block.is_hole());
        let blocks: Vec<_> =
            blocks.map(|(id, _)| (space.index.id_of(id), space.fit_of(id))).collect();
        let needed = blocks.iter().map(|(_, fit)| fit.stride()).fold(0, u64::saturating_add);
        let size = space.page(page).size;
        if needed <= size && after + needed <= most {
            (before, after) = (before + size, after + needed);
            chosen.extend(blocks);
        }
    }
    if gained(before, after) > 0 { chosen } else { Vec::new() }
}

pub(crate) fn place_together(
    job: &mut Job<'_>,
    fits: &[Fit],
    spare: u64,
) -> Result<Option<Vec<BlockRow>>, StorageError> {
    // With the strictest alignments first, no block needs more than its stride.
    let mut order: Vec<usize> = (0..fits.len()).collect();
    order.sort_by_key(|&index| Reverse(fits[index].align));
    let end = end_of(order.iter().map(|&index| &fits[index]));
    let limit = job.host.limit(job.reserved());
    let within = |limit: u64| job.backing.page_at_most(limit.saturating_sub(job.reserved()));
    let Some(least) = end.filter(|end| (1..=within(limit)).contains(end)) else { return Ok(None) };
    let least = job.backing.page_at_least(least);
    let most = within(limit.saturating_sub(job.backing.scratch_reserve(limit)));
    let roomy = least.saturating_add(spare).min(job.host.largest_shared_page());
    let roomy = job.backing.page_at_most(roomy).min(most);
    let mut page = None;
    for size in [roomy].into_iter().filter(|&size| size > least).chain([least]) {
        if page.is_none() {
            page = job.add_page(size, Class::Large)?.ok();
        }
    }
    Ok(page.map(|page| {
        let mut blocks = alloc::vec![BlockRow::NONE; fits.len()];
        order.into_iter().for_each(|index| blocks[index] = append(job.space, page, fits[index]));
        blocks
    }))
}

/// Lays `fits` out in their order, in as little new memory as that takes: at an arena's end, or in one page.
pub(crate) fn place_in_order(
    job: &mut Job<'_>,
    fits: &[Fit],
) -> Result<Option<Vec<BlockRow>>, StorageError> {
    let Some(size) = end_of(fits.iter()).filter(|&end| end > 0) else { return Ok(None) };
    let all = Fit::new(size).align(fits.iter().map(|fit| fit.align).fold(1, u64::max));
    let limit = job.host.limit(job.reserved());
    let room = limit.saturating_sub(job.reserved());
    let page = match job.backing.extension_for(job.space, all) {
        Some(extension) if (1..=room).contains(&extension.least) => {
            job.backing.extend(job.space, job.host, extension, extension.least, limit)?.ok()
        }
        None if size <= job.backing.page_at_most(room) => {
            job.add_page(job.backing.page_at_least(size), Class::Large)?.ok()
        }
        _ => None,
    };
    Ok(page.map(|page| fits.iter().map(|&fit| append(job.space, page, fit)).collect()))
}

/// Where the last of some blocks ends, if they lie one after another from offset 0.
fn end_of<'a>(mut fits: impl Iterator<Item = &'a Fit>) -> Option<u64> {
    fits.try_fold(0u64, |end, fit| end.checked_next_multiple_of(fit.align)?.checked_add(fit.size))
}

/// Takes a block from the hole at the end of a page.
fn append(space: &mut Space, page: PageRow, fit: Fit) -> BlockRow {
    let block = space.take_from(space.page(page).last, fit);
    space.admit(block, fit.owner)
}
