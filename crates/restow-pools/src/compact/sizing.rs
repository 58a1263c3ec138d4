//! How much the compact policy may hold, and how large it makes a page.

use crate::Pool;
use crate::arena::Arena;
use crate::index::Class;

/// The slack is never less than this many of the smallest pages: one for each class.
const FLOOR_PAGES: u64 = 2;
/// New pages aim at this fraction of the peak. Few and large pages fit more kinds of request.
pub(super) const PAGE_FRACTION: u64 = 8;

/// How much the pool may hold for one attempt.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bounds {
    /// The peak of live bytes, with the request.
    pub(super) high: u64,
    /// The most that it may hold afterwards.
    pub(super) ceiling: u64,
    /// The most that it may hold on the way.
    pub(super) passing: u64,
}

impl Pool {
    /// The peak of live bytes since the last cleanup, unless that is long past.
    pub(crate) fn high(&self) -> u64 {
        self.compact.older_peak.max(self.recent_peak)
    }

    pub(super) fn slack_over(&self, high: u64) -> u64 {
        // Capped, so that sums with it cannot overflow.
        ((high as f64 * self.compact.slack) as u64)
            .clamp(FLOOR_PAGES * self.limits.min_page_size, 1 << 60)
    }

    pub(super) fn ceiling_over(&self, high: u64) -> u64 {
        high.saturating_add(self.slack_over(high))
    }

    /// The room to leave for the scratch page of a pool of `size` bytes, where holes may not serve.
    pub(super) fn scratch_room(&self, size: u64) -> u64 {
        let needs_page = self.compact.arena.is_some() || !self.limits.copies_within_page;
        if needs_page { self.scratch_for(size).saturating_sub(self.scratch_size()) } else { 0 }
    }

    /// Whether the ceiling has no room for one more of the smallest pages.
    pub(crate) fn is_cramped(&self) -> bool {
        self.reserved + self.smallest_page()
            > self.bounds_for(self.high(), self.compact.last_limit).ceiling
    }

    /// The smallest page made by choice. Under a small limit, the usual one would be much of it.
    pub(super) fn smallest_page(&self) -> u64 {
        self.limits.min_page_size.min(self.compact.last_limit / 64).max(1)
    }

    /// What every page size is a multiple of. Beside an arena that is its block.
    pub(crate) fn page_unit(&self) -> u64 {
        self.compact.arena.as_ref().map_or(self.limits.alignment, Arena::block_size)
    }

    /// The usual step of page sizes: the smallest page, or less while that would be a noticeable waste.
    pub(super) fn granule(&self, high: u64) -> u64 {
        let fine = 1 << (high / 2048).max(1).ilog2();
        (1 << self.limits.min_page_size.ilog2()).min(fine).max(self.page_unit())
    }

    /// The smallest page for `size` bytes.
    pub(super) fn tight(&self, size: u64) -> u64 {
        size.next_multiple_of(self.granule(self.high().max(size))).min(self.limits.max_page_size)
    }

    /// What the pool aims to hold with `high` bytes live, and what it may hold for a moment.
    pub(super) fn bounds_for(&self, high: u64, limit: u64) -> Bounds {
        let aim = self.ceiling_over(high);
        let spared = limit.saturating_sub(self.scratch_room(limit));
        // Trading a page needs room for its replacement. So near the limit, pages may take only
        // half of what is left, and the other half is kept to work in.
        let halfway = high + limit.saturating_sub(high) / 2;
        let near = halfway < aim && self.arena_room().is_none();
        let aim = if near { halfway } else { aim }.saturating_sub(self.scratch_room(high));
        let ceiling = aim.max(self.reserved).min(spared);
        Bounds { high, ceiling, passing: if near { spared } else { ceiling } }
    }

    /// The size of a new page for `need` bytes, which is at most `room`.
    pub(super) fn page_size(&self, need: u64, room: u64, high: u64) -> u64 {
        let sizes = |class| {
            self.ranges.all_pages().filter(move |(_, p)| p.home == class).map(|(_, p)| p.size)
        };
        let wanted = match self.class_of(need) {
            Class::Small => sizes(Class::Small).sum::<u64>() / 4,
            _ => high / PAGE_FRACTION,
        };
        // Requests come in runs of one size, and a whole number of them leaves no waste.
        let run = wanted.max(self.smallest_page() + need - 1).min(room) / need * need;
        // A page that is only just too small is the sign of a buffer that keeps growing.
        // Headroom saves driver calls, but is hard to get back, so it is generous only far from the limit.
        let headroom = need / if high < self.compact.last_limit / 4 { 4 } else { 32 };
        let outgrown = |size| (need - headroom..need).contains(&size);
        let growing = sizes(Class::Large).chain([self.compact.last_released]).any(outgrown);
        let size = if growing { run.max(need + headroom) } else { run };
        self.tight(size).min(room)
    }
}
