//! When the adaptive and exclusive layouts release a page that nothing uses.

use crate::job::Job;
use crate::space::Page;

/// A page waits for this many allocations, and as many again for each GiB of its size, since a
/// large one costs more to get back.
const WAIT: u64 = 5000;
const GIB: u64 = 1 << 30;

fn expiry(page: &Page) -> u64 {
    page.empty_since + WAIT * (1 + (page.size + GIB / 2) / GIB)
}

/// Releases the pages that have long been empty. Returns the count of allocations at which the next
/// may have been.
pub(super) fn release_expired_pages(job: &mut Job<'_>) -> u64 {
    let (now, empty) = (job.space.traffic.allocations, job.space.empty_pages());
    // A walk of these pages, at most once in a sixteenth as many allocations, is constant time each.
    let soonest = now + empty.len() as u64 / 16;
    let mut next = now + WAIT;
    for page in empty {
        match expiry(job.space.page(page)) {
            due if due <= now => job.release_page(page),
            due => next = next.min(due.max(soonest)),
        }
    }
    next
}
