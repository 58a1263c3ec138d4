//! Backing: which of a pool's bytes have memory behind them, and what it takes to change that. It
//! does not know why.
//!
//! A *whole page* comes from the driver and goes back in one piece. An *arena* changes at its end.
//! A *span* has pieces anywhere, which *views* show at second addresses. `reserved` is the sum of the
//! sizes of all whole pages and arenas, of the spans' pieces, and of the scratch page.

mod arenas;
mod grant;
mod pieces;
mod scratch;
mod spans;
mod views;

use alloc::vec::Vec;

use restow_storage::{Limits, StorageError, StorageRange};

use crate::host::Host;
use crate::space::{Class, Page, PageRow, Space};
pub(crate) use arenas::{Extension, Shrunk};
pub(crate) use grant::Grant;
pub(crate) use spans::{Span, Tier};
pub(crate) use views::{Part, Run, ViewKey, Views, Window};

/// More than any device has, and small enough that sums of a few cannot overflow.
const MOST_RESERVED: u64 = 1 << 62;

/// A page that grows and shrinks at its end, as [`arenas`] describes.
#[derive(Debug)]
struct Arena {
    page: PageRow,
    /// Where each piece starts.
    pieces: Vec<u64>,
}

#[derive(Debug, Default)]
struct Arenas {
    list: Vec<Arena>,
    /// Whether the host has refused one more, during the present call.
    no_more: bool,
}

#[derive(Debug)]
pub(crate) struct Backing {
    pub(crate) limits: Limits,
    pub(crate) reserved: u64,
    /// The bytes of all whole pages that it ever got. It wraps.
    pub(crate) got: u64,
    arenas: Arenas,
    spans: Vec<Span>,
    pub(crate) views: Views,
    /// A page outside the space, which slides stage their bytes in when no hole will do.
    scratch: Option<StorageRange>,
}

impl Backing {
    /// It has arenas or spans only if `limits` do.
    pub(crate) fn new(limits: Limits) -> Self {
        let (arenas, spans, views) = Default::default();
        Self { limits, reserved: 0, got: 0, arenas, spans, views, scratch: None }
    }

    /// The largest block that it can ever back.
    pub(crate) fn largest_block(&self) -> u64 {
        let in_arena = self.limits.arena.map_or(0, |arena| arena.max_size);
        self.limits.span.map_or(in_arena.max(self.limits.max_page_size), |span| span.max_size)
    }

    /// What the size of every page is a multiple of.
    pub(crate) fn unit(&self) -> u64 {
        let of_pages = self.limits.alignment.max(self.limits.granularity_at(0));
        self.limits.arena.or(self.limits.span).map_or(of_pages, |arena| arena.block_size)
    }

    /// The smallest whole page that holds `bytes`, and that the driver does not round up.
    pub(crate) fn page_at_least(&self, bytes: u64) -> u64 {
        self.limits.driver_size(bytes.next_multiple_of(self.unit()))
    }

    /// The largest such page within `room` and the device's limit.
    pub(crate) fn page_at_most(&self, room: u64) -> u64 {
        self.limits.size_within(room.min(self.limits.max_page_size)) & !(self.unit() - 1)
    }

    /// Whether a page can only be released whole.
    pub(crate) fn is_whole(&self, page: PageRow) -> bool {
        self.arena(page).is_none()
    }

    /// How many driver allocations it holds.
    fn driver_allocations(&self, space: &Space) -> u64 {
        let whole = space.index.page_count() - self.arenas.list.len();
        let pieces: usize = self.arenas.list.iter().map(|arena| arena.pieces.len()).sum();
        (whole + pieces + usize::from(self.scratch.is_some())) as u64
    }

    /// The least that the next driver allocation should be, so that the device's count of them
    /// lasts until the pool holds `limit`.
    pub(crate) fn least_allocation(&self, space: &Space, limit: u64) -> u64 {
        self.share_of_count(self.reserved, self.driver_allocations(space), limit)
    }

    /// The same, when the pool holds `bytes` in `count` driver allocations.
    fn share_of_count(&self, bytes: u64, count: u64, limit: u64) -> u64 {
        // An eighth of the count is left to other pools. Looking ahead only as far as five times the
        // present bytes keeps a small pool's allocations small, and still never uses the count up.
        let allowed = self.limits.max_driver_allocations - self.limits.max_driver_allocations / 8;
        limit.saturating_sub(bytes).min(bytes.saturating_mul(4))
            / allowed.saturating_sub(count).max(1)
    }

    pub(crate) fn add_page(
        &mut self,
        space: &mut Space,
        host: &mut dyn Host,
        size: u64,
        class: Class,
    ) -> Result<Grant<PageRow>, StorageError> {
        if self.reserved.saturating_add(size) > MOST_RESERVED {
            return Ok(Grant::Refused);
        }
        let Grant::Granted(id) = Grant::of(host.allocate(size))? else { return Ok(Grant::Refused) };
        self.reserved += size;
        self.got = self.got.wrapping_add(size);
        Ok(Grant::Granted(space.add_page(id, size, class)))
    }

    /// Releases an empty page that is whole, or an arena that has no pieces.
    pub(crate) fn release_page(&mut self, space: &mut Space, host: &mut dyn Host, page: PageRow) {
        let Page { id, size, .. } = *space.page(page);
        space.remove_page(page);
        self.reserved -= size;
        host.release(id, size);
    }

    pub(crate) fn check_invariants(&self, space: &Space) {
        let pages: u64 = space.index.all_pages().map(|(_, page)| page.size).sum();
        let gaps: u64 = self.spans.iter().map(|span| span.checked_gap_bytes(space)).sum();
        assert_eq!(self.reserved, pages - gaps + self.scratch_size());
        self.views.check_invariants(space);
    }
}

/// The limits with every size aligned, and small enough that sums of a few cannot overflow.
pub(crate) fn normalized(limits: &Limits) -> Result<Limits, StorageError> {
    const LARGEST: u64 = 1 << 56;
    let mut limits = limits.clone();
    let sound = limits.alignment.is_power_of_two()
        && limits.copy_alignment.is_power_of_two()
        && limits.copy_alignment <= limits.alignment
        && limits.page_granularity.is_power_of_two()
        && limits.page_granularity <= limits.max_page_size.min(LARGEST)
        && limits.small_page_granularity.is_power_of_two()
        && limits.max_page_size.min(LARGEST) >= limits.alignment
        && limits.arena.iter().chain(&limits.span).all(|arena| {
            arena.block_size.is_power_of_two()
                && (limits.alignment..=limits.max_page_size).contains(&arena.block_size)
        });
    if !sound {
        return Err(StorageError::Invalid("the limits contradict themselves"));
    }
    let align_down = |size: u64, unit: u64| size.min(LARGEST) & !(unit - 1);
    limits.max_page_size = align_down(limits.max_page_size, limits.alignment);
    limits.min_page_size = align_down(limits.min_page_size, limits.alignment)
        .clamp(limits.alignment, limits.max_page_size);
    for arena in limits.arena.iter_mut().chain(&mut limits.span) {
        arena.max_size = align_down(arena.max_size, arena.block_size);
    }
    Ok(limits)
}
