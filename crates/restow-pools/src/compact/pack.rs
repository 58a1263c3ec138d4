//! The explicit cleanup: packs the pool, and returns the rest.
//!
//! A *round* picks the densest pages that add up to the live bytes, and closes the others. It slides
//! each kept page together, fills it from the closed ones, and puts what is left in one new page of
//! just that size. So a block moves at most once, and each release comes before the page it pays for.
//! A round may take many passes; a request that finds no hole ends it early.

use alloc::vec::Vec;

use restow_storage::StorageError;

use crate::index::{Class, Page};
use crate::moves::{Allowance, Draft};
use crate::{Host, Moves, PassLimits, Pool};

/// Free bytes under this fraction of a page or of the pool are not worth a move.
const NEGLIGIBLE: u64 = 512;

/// Up to this many of the smallest pages, live bytes are too few to fill holes well, and a new page
/// for them all is cheap.
const SMALL_POOL_PAGES: u64 = 128;
const MANY_PAGES: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Round {
    /// What the pool held when the round began.
    before: u64,
    /// What it may hold if that leaves no way forward: the ceiling from before the round.
    ceiling: u64,
    /// Whether it is moving only the pages that it can empty.
    whole_pages: bool,
}

fn density(page: &Page) -> u128 {
    (u128::from(page.used()) << 32) / u128::from(page.size.max(1))
}

impl Pool {
    pub(crate) fn cleanup_compact(
        &mut self,
        allowance: &mut Allowance,
        host: &mut dyn Host,
    ) -> Result<bool, StorageError> {
        let fresh = self.compact.round.is_none();
        self.begin_round(host);
        (self.compact.older_peak, self.compact.previous_peak, self.recent_peak) = (0, 0, self.live);
        // Closing many pages is a pass's worth of the host's time in itself.
        if fresh
            && allowance.is_limited()
            && self.pages_where(|page| page.draining).len() > MANY_PAGES
        {
            return Ok(false);
        }
        self.pack(allowance, host)
    }

    /// A cleanup that keeps the memory of the peak.
    pub(super) fn pack_whole(&mut self, host: &mut dyn Host) -> Result<(), StorageError> {
        self.begin_round(host);
        self.pack(&mut Allowance::new(PassLimits::NONE), host).map(drop)
    }

    pub(crate) fn slide_all_pages(&mut self, host: &mut dyn Host) -> Result<(), StorageError> {
        self.end_round();
        self.ranges.pages.iter_mut().for_each(|page| page.packed = false);
        self.slide_kept_pages(&mut Allowance::new(PassLimits::NONE), host).map(drop)
    }

    /// The most that the pool may hold with a new scratch page.
    pub(crate) fn scratch_ceiling(&self) -> u64 {
        // Without room for scratch an arena could not slide at all.
        self.compact
            .round
            .filter(|_| self.scratch_room(self.high()) == 0)
            .map_or(u64::MAX, |round| round.before)
    }

    fn begin_round(&mut self, host: &mut dyn Host) {
        if self.compact.round.is_some() {
            return;
        }
        let before = self.reserved;
        self.compact.round = Some(Round {
            before,
            ceiling: before.max(self.ceiling_over(self.high())),
            whole_pages: true,
        });
        self.release_empty_pages(host);
        let held = self.reserved - self.scratch_size();
        let worth_it = host.moves() != Moves::Never
            && held > self.limits.min_page_size
            && held - self.live > self.live / NEGLIGIBLE;

        let mut pages = self.pages_where(|_| true);
        let stays = |pool: &Self, number| {
            let page = pool.ranges.page(number);
            !worth_it
                || !page.is_loose()
                || pool.is_arena(number)
                || page.free <= page.size / NEGLIGIBLE
        };
        pages.sort_by_cached_key(|&page| {
            (!stays(self, page), u128::MAX - density(self.ranges.page(page)))
        });
        // The kept pages fall short of the live bytes, so that there is a choice of blocks to fill
        // their last holes with.
        let short = (self.live / 4).max(SMALL_POOL_PAGES * self.limits.min_page_size);
        let wanted = self.live.saturating_sub(short.min((held - self.live) / 4));
        let mut kept = 0;
        for page in pages {
            let size = self.ranges.page(page).size;
            let keep = stays(self, page) || kept + size <= wanted;
            kept += if keep { size } else { 0 };
            self.ranges.update_page(page, |page| (page.draining, page.packed) = (!keep, !worth_it));
        }
    }

    /// Reopens the pages that a round was emptying, and says whether there was one.
    pub(super) fn end_round(&mut self) -> bool {
        let ended = self.compact.round.take().is_some();
        if ended {
            for page in self.pages_where(|page| page.draining) {
                self.ranges.update_page(page, |page| page.draining = false);
            }
        }
        ended
    }

    /// One pass of the round. Returns whether that finished it.
    fn pack(
        &mut self,
        allowance: &mut Allowance,
        host: &mut dyn Host,
    ) -> Result<bool, StorageError> {
        let packed = host.moves() == Moves::Never
            || (self.outstanding.is_empty()
                && self.drain_pages(allowance, host)?
                && self.pull_in_arena(allowance, host)?);
        if !packed {
            self.release_pages(host, |page| page.draining);
            return Ok(false);
        }
        self.release_empty_pages(host);
        self.release_scratch(host);
        let finished = self.shrink_arena(0, host)?;
        if finished {
            self.end_round();
        }
        Ok(finished)
    }

    /// Returns false if the pass ends before the closed pages are all gone.
    fn drain_pages(
        &mut self,
        allowance: &mut Allowance,
        host: &mut dyn Host,
    ) -> Result<bool, StorageError> {
        loop {
            // Each submission and each search costs the host time, so a limited pass makes one.
            if !self.slide_kept_pages(allowance, host)? || allowance.has_had_its_turn() {
                return Ok(false);
            }
            self.release_pages(host, |page| page.draining);
            let mut closed = self.pages_where(|page| page.draining);
            closed.sort_by_cached_key(|&page| density(self.ranges.page(page)));
            // Whole pages first: their release is what makes room for the last page.
            let whole = self.compact.round.is_some_and(|round| round.whole_pages);
            let (draft, spent) = self.draft_closed(&closed, whole, allowance);
            closed.retain(|&page| self.ranges.page(page).draining);
            if draft.len() > 0 || spent {
                if !self.run_draft(draft, host)? || allowance.is_limited() {
                    return Ok(false);
                }
            } else if let Some(&densest) = closed.last() {
                if !whole && !self.add_last_page(&closed, host)? {
                    self.ranges.update_page(densest, |page| page.draining = false);
                }
                self.compact.round.iter_mut().for_each(|round| round.whole_pages = !whole);
                if allowance.is_limited() {
                    return Ok(false);
                }
            } else if self.pages_where(|page| page.is_open() && !page.packed).is_empty()
                || host.moves() != Moves::Now
            {
                return Ok(true);
            }
        }
    }

    fn slide_kept_pages(
        &mut self,
        allowance: &mut Allowance,
        host: &mut dyn Host,
    ) -> Result<bool, StorageError> {
        if host.moves() != Moves::Now {
            return Ok(true);
        }
        // One submission serves many pages, as long as a closed page is there to lend scratch.
        let pages = self.pages_where(|page| page.is_open() && !page.packed);
        let together =
            if self.pages_where(|page| page.draining).is_empty() { 1 } else { usize::MAX };
        for pages in pages.chunks(together) {
            let mut steps = Vec::new();
            let whole = pages
                .iter()
                .take_while(|&&page| self.plan_packing(page, allowance, &mut steps))
                .count();
            // A slide that is refused for want of scratch would be refused again.
            let done = if self.run_slide(&steps, host)? { whole } else { pages.len() };
            pages[..done].iter().for_each(|&page| self.ranges.pages[page as usize].packed = true);
            if done < pages.len() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Adds the steps that pack a page, and says whether the allowance covered them all.
    fn plan_packing(
        &self,
        page: u32,
        allowance: &mut Allowance,
        steps: &mut Vec<(u32, u64)>,
    ) -> bool {
        // The first holes cost the most to close, as all that follows them has to move.
        let mut spared = self.ranges.page(page).used() / (2 * NEGLIGIBLE);
        let first = self.ranges.blocks_of(page).find(|(_, block)| {
            block.is_hole() && spared.checked_sub(block.size).map(|left| spared = left).is_none()
        });
        first.is_none_or(|(first, _)| self.plan_slide(first, u64::MAX, allowance, steps))
    }

    /// Plans moves out of closed pages: of `whole` pages only, or of whatever fits. Reopens a page that
    /// cannot be emptied. Also says whether the allowance ran out.
    fn draft_closed(
        &mut self,
        closed: &[u32],
        whole: bool,
        allowance: &mut Allowance,
    ) -> (Draft, bool) {
        let mut draft = Draft::default();
        for &page in closed {
            if !self.ranges.page(page).draining {
                continue;
            }
            let blocks = self.movable_by_size(page);
            let largest = blocks.first().map_or(0, |&block| self.ranges.block(block).size);
            if !self.ranges.page(page).is_loose() || !allowance.ever_covers(largest, 1) {
                self.ranges.update_page(page, |page| page.draining = false);
                continue;
            }
            let (mark, mut bytes, mut spent) = (draft.len(), 0, false);
            for block in blocks {
                let size = self.ranges.block(block).size;
                if !self.draft_anywhere(&mut draft, block) {
                    if whole {
                        self.retract(&mut draft, mark);
                        bytes = 0;
                        break;
                    }
                } else if allowance.covers(bytes + size, (draft.len() - mark) as u64) {
                    bytes += size;
                } else {
                    let covered = draft.len() - 1;
                    self.retract(&mut draft, covered);
                    spent = true;
                    break;
                }
            }
            allowance.spend(bytes, (draft.len() - mark) as u64);
            if spent {
                return (draft, true);
            }
        }
        (draft, false)
    }

    /// Adds a page for all that is left in as many closed pages as there is room for.
    fn add_last_page(&mut self, closed: &[u32], host: &mut dyn Host) -> Result<bool, StorageError> {
        let Some(round) = self.compact.round else { return Ok(false) };
        let limit = host.limit(self.reserved);
        // While other pages are closed, reopening one to take their blocks holds no more than before.
        let ceilings = [round.before, if closed.len() > 1 { round.before } else { round.ceiling }];
        for ceiling in ceilings {
            let room =
                ceiling.min(limit).saturating_sub(self.reserved).min(self.limits.max_page_size)
                    & !(self.page_unit() - 1);
            let (mut bytes, mut released) = (0, 0);
            for &page in closed {
                let blocks = self.ranges.blocks_of(page).filter(|(_, block)| !block.is_hole());
                let spans: Vec<u64> =
                    blocks.map(|(_, b)| self.ranges.span(b.size, b.align())).collect();
                let total = spans.into_iter().fold(bytes, u64::saturating_add);
                if total <= room {
                    (bytes, released) = (total, released + self.ranges.page(page).size);
                }
            }
            // A pool that holds anything keeps at least the smallest page.
            let least = self.limits.min_page_size.saturating_sub(self.reserved - released);
            let size = self.tight(bytes.max(least).max(1)).min(room);
            if bytes > 0 && size + self.live / NEGLIGIBLE / 2 < released {
                let small = closed.iter().all(|&page| self.ranges.page(page).home == Class::Small);
                let page =
                    self.add_page(size, if small { Class::Small } else { Class::Large }, host)?;
                return Ok(page.is_some());
            }
        }
        Ok(false)
    }

    /// Moves the arena's last blocks into lower holes, which helps where slides are not allowed or
    /// pinned blocks stopped them. Returns false if the pass ends first.
    fn pull_in_arena(
        &mut self,
        allowance: &mut Allowance,
        host: &mut dyn Host,
    ) -> Result<bool, StorageError> {
        let Some(page) = self.arena_page().filter(|&page| self.ranges.page(page).is_open()) else {
            return Ok(true);
        };
        let record = self.ranges.page(page);
        if record.free - self.ranges.tail(page) <= 2 * record.used() / NEGLIGIBLE {
            return Ok(true);
        }
        let (mut draft, mut passed, mut spent) = (Draft::default(), Vec::new(), false);
        let mut at = record.last;
        while let Some(&block) = self.ranges.blocks.get(at as usize) {
            if block.is_hole() {
                // Taken while the search goes on, so that every target is below its source.
                passed.push(self.ranges.take_front(at, block.size));
            } else {
                spent = !allowance.covers(block.size, 1) && allowance.ever_covers(block.size, 1);
                if block.is_pinned()
                    || !allowance.covers(block.size, 1)
                    || !self.draft_anywhere(&mut draft, at)
                {
                    break;
                }
                allowance.spend(block.size, 1);
            }
            at = self.ranges.block(at).prev;
        }
        for hole in passed {
            self.ranges.vacate(hole);
        }
        let deferred = host.moves() == Moves::Deferred && draft.len() > 0;
        let landed = self.run_draft(draft, host)?;
        Ok(!(deferred || (landed && spent)))
    }
}
