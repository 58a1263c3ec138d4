//! How large the compact policy makes a whole page.
//!
//! Requests come in runs of one size, so a page holds a whole number of the request, and leaves no waste.

use super::bounds::Bounds;
use super::tuning::{
    GRANULES_IN_A_PEAK, LEAST_PAGE_SHARE, LEAST_SHARE_PER_PAGE, LEAST_SHARED_PAGE, PAGE_SHARE,
    PAGES_IN_A_LIMIT, SMALL_PAGE_SHARE, share,
};
use crate::backing::Backing;
use crate::fit::Fit;
use crate::job::Job;
use crate::space::{Class, Cut, Slots};

/// The page that one request would like.
#[derive(Clone, Copy, Debug)]
pub(super) struct PageSize {
    pub(super) class: Class,
    pub(super) cut: Cut,
    /// The page is a multiple of this, before rounding.
    each: u64,
    /// The smallest page that it takes by choice, and the one that it takes if there is room.
    pub(super) least: u64,
    pub(super) wanted: u64,
    pub(super) granule: u64,
    /// The finest rounding that the driver allows.
    unit: u64,
    /// The driver rounds a page of more than this to a multiple of it.
    page_granularity: u64,
    largest: u64,
    /// Whether the page is for the request alone, and goes when that block is freed.
    pub(super) is_alone: bool,
}

/// The smallest page that is worth a call to the driver.
pub(super) fn smallest_page(backing: &Backing, bounds: &Bounds) -> u64 {
    backing.limits.min_page_size.min(bounds.limit / PAGES_IN_A_LIMIT).max(1)
}

impl PageSize {
    pub(super) fn for_request(job: &Job<'_>, bounds: &Bounds, fit: Fit) -> Self {
        let (backing, limits) = (&*job.backing, &job.backing.limits);
        let smallest =
            smallest_page(backing, bounds).max(backing.least_allocation(job.space, bounds.limit));
        let shared = job.host.largest_shared_page().max(smallest);
        let shared = shared.max(share(bounds.peak, LEAST_SHARED_PAGE));
        let largest = backing.page_at_most(shared.max(backing.page_at_least(fit.size)));
        let fine = 1 << (bounds.peak / GRANULES_IN_A_PEAK).max(1).ilog2();
        let granule = (1 << limits.min_page_size.ilog2()).min(fine).max(backing.unit());
        let (class, each) = (job.space.class_of(fit.size), fit.stride().min(largest));

        let (cut, least, wanted) = if class == Class::Small {
            let pages = job.space.index.all_pages().filter(|(_, page)| page.class == Class::Small);
            (
                Cut::Unknown,
                smallest,
                share(pages.map(|(_, page)| page.size).sum(), SMALL_PAGE_SHARE),
            )
        } else {
            let by_count = job.space.index.page_count() as f64 * LEAST_SHARE_PER_PAGE;
            let least =
                share(bounds.slack.min(bounds.peak), by_count.min(LEAST_PAGE_SHARE)).max(smallest);
            (Cut::For(each), least, share(bounds.peak, PAGE_SHARE))
        };
        let size = Self {
            class,
            cut,
            each,
            least: 0,
            wanted: 0,
            granule,
            unit: backing.unit(),
            page_granularity: limits.page_granularity,
            largest,
            // Blocks that an arena could hold stay out of a whole page, where they would strand its room.
            is_alone: fit.size > shared || backing.is_too_large_for_arenas(fit.size),
        };
        let (least, wanted) =
            (size.run_within(least), size.run_within(wanted.max(smallest + each - 1)));
        Self { least, wanted: wanted.max(least), ..size }
    }

    /// A page of slots, as many as fit `wanted`. It is rounded no more than it must be, since
    /// nothing could use the rest.
    pub(super) fn of_slots(self, slots: Slots, wanted: u64) -> Self {
        let size = Self {
            cut: Cut::Slots(slots),
            each: slots.size,
            least: slots.size,
            granule: self.unit,
            largest: self.largest.max(slots.size),
            ..self
        };
        Self { wanted: size.run_within(wanted), ..size }
    }

    /// The size of the page when there is `room`. It may be too small for the request.
    pub(super) fn within(&self, room: u64) -> u64 {
        self.run_within(room).clamp(self.least, self.wanted).min(room)
    }

    /// The smallest page for `bytes`, or the largest page.
    pub(super) fn rounded(&self, bytes: u64) -> u64 {
        let driver_unit = if bytes > self.page_granularity { self.page_granularity } else { 1 };
        bytes.min(self.largest).next_multiple_of(self.granule.max(driver_unit)).min(self.largest)
    }

    /// A page for as many requests as fit `bytes`, and at least one.
    fn run_within(&self, bytes: u64) -> u64 {
        self.rounded((bytes.min(self.largest) / self.each).max(1) * self.each)
    }
}
