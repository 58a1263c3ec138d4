//! Makes room for one request in the compact layout, when the host is nearly full.
//!
//! The coldest allocations lie in many pages, so spilling them may fill the host and leave no page with
//! enough free bytes. Vacating chooses allocations by where they lie instead. Those that make room within
//! one page come to less than the request and one more allocation, and so do those of enough small pages
//! to pay for a new one. That is why spilling leaves the host [room to swap](super::room::spare_on_host).

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use restow_residency::Hold;
use restow_storage::Storage;

use super::room::hold_on;
use crate::PoolKind;
use crate::records::{Core, RESERVE, Slot};

/// Allocations that would leave together.
#[derive(Default)]
struct Leavers {
    slots: Vec<Slot>,
    bytes: u64,
}

struct Page {
    size: u64,
    free: u64,
    /// The padded size of each allocation that may leave, smallest first.
    loose: Vec<(u64, Slot)>,
}

impl Page {
    fn loose_bytes(&self) -> u64 {
        self.loose.iter().map(|(size, _)| size).sum()
    }

    /// Few bytes after whose leaving this page has `size` free. `None` if it has that already, or never can.
    fn make_room(&self, size: u64) -> Option<Leavers> {
        let needed = size.checked_sub(self.free).filter(|&needed| needed > 0)?;
        let (mut leavers, mut rest) = (Leavers::default(), &self.loose[..]);
        while leavers.bytes < needed {
            // The smallest allocation that is enough, or else the largest.
            let enough = rest.partition_point(|&(size, _)| leavers.bytes + size < needed);
            let index = enough.min(rest.len().checked_sub(1)?);
            leavers.slots.push(rest[index].1);
            leavers.bytes += rest[index].0;
            rest = &rest[..index];
        }
        Some(leavers)
    }
}

/// The allocations whose leaving makes room for `size` padded bytes, and that come to at most `most` bytes.
/// Empty if there are none. Walks every allocation.
pub(super) fn choose<S: Storage>(core: &Core<S>, size: u64, most: u64) -> Vec<Slot> {
    let pages = pages(core);
    // Swapping a large allocation for a smaller one leaves free bytes in its page, which the host pays for.
    // In the large page that has most, later swaps get those bytes back. Elsewhere they would add up.
    let largest = pages.iter().map(|page| page.size).max().unwrap_or(0);
    let is_large = |page: &&Page| page.size >= largest / 2 && page.size >= size;
    let freest = pages.iter().filter(is_large).map(|page| page.free).max();
    let within_a_page = pages.iter().filter_map(|page| {
        let leavers = page.make_room(size)?;
        Some((leavers.bytes > size && Some(page.free) != freest, leavers))
    });
    let choices =
        within_a_page.chain(empty_pages(core, &pages, size).map(|it| (it.bytes > size, it)));
    let affordable = choices.filter(|(_, leavers)| leavers.bytes <= most);
    let best = affordable.min_by_key(|(scatters, leavers)| (*scatters, leavers.bytes));
    best.map(|(_, leavers)| leavers.slots).unwrap_or_default()
}

/// All allocations of the smallest pages, until the budget has room for a new page of `size`.
fn empty_pages<S: Storage>(core: &Core<S>, pages: &[Page], size: u64) -> Option<Leavers> {
    let mut room =
        core.pages.account(PoolKind::Device).room().min(core.estimate_for(PoolKind::Device));
    let mut leavers = Leavers::default();
    for page in pages.iter().filter(|page| page.free + page.loose_bytes() == page.size) {
        leavers.slots.extend(page.loose.iter().map(|&(_, slot)| slot));
        leavers.bytes += page.size - page.free;
        room = room.saturating_add(page.size);
        if room >= size.saturating_add(RESERVE) {
            return Some(leavers);
        }
    }
    None
}

/// The device's pages that hold an allocation which can be spilled, smallest first.
fn pages<S: Storage>(core: &Core<S>) -> Vec<Page> {
    let mut pages = BTreeMap::new();
    for (slot, record) in core.table.live().filter(|(_, record)| record.can_leave()) {
        let Ok(range) = core.range(slot) else { continue };
        let (size, padded) = (core.pages.get(range.page).size, core.padded(record.size));
        let page =
            pages.entry(range.page.0).or_insert(Page { size, free: size, loose: Vec::new() });
        page.free = page.free.saturating_sub(padded);
        if hold_on(core, slot) == Hold::None {
            page.loose.push((padded, slot));
        }
    }
    let mut pages: Vec<_> = pages.into_values().collect();
    pages.iter_mut().for_each(|page| page.loose.sort_unstable());
    pages.sort_by_key(|page| page.size);
    pages
}
