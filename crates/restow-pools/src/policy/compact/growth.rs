//! Blocks that are replaced by slightly larger ones again and again, as a KV cache's are.
//!
//! The hole that such a block leaves is just too small for the next. So they get pages of *slots*,
//! each with some headroom, in which they replace each other with no move. When they outgrow those
//! slots, the old pages stop taking blocks. Each empties as its blocks are replaced, and its release
//! pays for the next page of larger slots.

use alloc::vec::Vec;

use restow_storage::StorageError;

use super::bounds::Bounds;
use super::tuning::{
    GROWTH_RECORD, GROWTH_STEP, HEADROOM_SLACKS, MOST_HEADROOM, OUTGROWN_HOLES, OUTGROWN_PAGES,
    share,
};
use crate::job::{Job, Ran};
use crate::space::{Class, Cut, PageRow, Slots};

/// What the pages show of a request that is growing.
pub(super) struct Growth {
    pub(super) slots: Slots,
    /// What the headroom adds to the pool, once all such blocks are in slots.
    pub(super) headroom: u64,
    outgrown: Vec<PageRow>,
}

impl Growth {
    /// `None` unless pages show that requests like this one are growing. A request that follows
    /// fewer `freed` bytes than its size replaces nothing, and so starts no new size of slot.
    pub(super) fn of(job: &Job<'_>, bounds: &Bounds, size: u64, freed: u64) -> Option<Self> {
        let space = &*job.space;
        let just_smaller = size - share(size, GROWTH_STEP)..size;
        let just_larger = size + 1..size + share(size, GROWTH_RECORD);
        let near = just_smaller.start..just_larger.end;
        let (mut current, mut outgrown, mut in_slots, mut is_record) =
            (None, Vec::new(), size, true);
        for (row, page) in space.index.all_pages() {
            let each = match page.cut {
                Cut::Slots(slots) if slots.suit(size) => {
                    (current, in_slots) = (current.max(Some(slots)), in_slots + page.size);
                    continue;
                }
                Cut::Slots(slots) => slots.size,
                Cut::For(each) => each,
                Cut::Unknown => continue,
            };
            if !near.contains(&each) && page.class != Class::Aside {
                continue;
            }
            if just_smaller.contains(&each) || (page.class == Class::Aside && each < size) {
                outgrown.push(row);
                in_slots += if matches!(page.cut, Cut::Slots(_)) { page.size } else { 0 };
            }
            is_record &= !just_larger.contains(&each);
        }
        let steps_up = is_record
            && freed >= just_smaller.start
            && outgrown.iter().any(|&page| space.page(page).class == Class::Large);
        if current.is_none() && !steps_up {
            return None;
        }
        // Such blocks also lie in pages that were cut for others, where their holes give them away.
        let holes =
            space.index.holes_by_size(Class::Large).take(OUTGROWN_HOLES).map(|it| space.block(it));
        let holes = holes.filter(|hole| just_smaller.contains(&hole.size)).map(|hole| hole.page);
        outgrown.extend(holes.filter(|&page| !matches!(space.page(page).cut, Cut::Slots(_))));

        // Near the limit, half of what is left is headroom, and the other half is room to work in.
        let left = bounds.limit.saturating_sub(bounds.peak) as f64 / bounds.peak as f64;
        let headroom = (bounds.slack_share * HEADROOM_SLACKS).min(left / 2.0).min(MOST_HEADROOM);
        let limits = &job.backing.limits;
        let larger = (size + share(size, headroom)).next_multiple_of(limits.alignment);
        let slots =
            current.unwrap_or(Slots { size: larger.min(limits.max_page_size), least: size });
        Some(Self { slots, headroom: share(in_slots, headroom), outgrown })
    }

    /// Stops the outgrown pages from taking blocks, and releases those that are empty.
    pub(super) fn retire_outgrown_pages(&self, job: &mut Job<'_>) {
        for &page in &self.outgrown {
            if job.space.page(page).class == Class::Large {
                job.space.set_class(page, Class::Aside);
            }
        }
        let mut empty = job.space.empty_pages();
        empty.retain(|&page| job.space.page(page).class == Class::Aside);
        empty.into_iter().for_each(|page| job.release_page(page));
    }
}

/// Empties the sparsest outgrown pages into other holes, until the pool holds at most `target`. A
/// page whose last blocks are replaced late would otherwise keep the room that the next page needs.
pub(super) fn empty_stragglers(job: &mut Job<'_>, target: u64) -> Result<(), StorageError> {
    let mut pages = job
        .space
        .pages_where(|_, page| page.class == Class::Aside && page.is_loose() && page.free > 0);
    pages.sort_by_key(|&page| job.space.page(page).density());
    for page in pages.into_iter().take(OUTGROWN_PAGES) {
        if job.reserved() <= target || job.left().visits == 0 {
            break;
        }
        job.space.set_class(page, Class::Closed);
        let blocks = job.space.index.blocks_of(page).filter(|(_, block)| !block.is_hole());
        let blocks: Vec<_> = blocks.map(|(id, _)| id).collect();
        job.done.visits += 4 * blocks.len() as u64;
        let draft = job.space.draft_into_holes(blocks);
        job.space.set_class(page, Class::Aside);
        if let Some(draft) = draft
            && job.run_draft(draft)? == Ran::Landed
        {
            job.release_page(page);
        }
    }
    Ok(())
}
