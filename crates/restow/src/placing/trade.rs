//! The last remedies, for when whole pages must be swapped and there is no room for their contents twice.
//!
//! A *trade* parks the allocations of some pages, releases those pages, gets one that fits, and brings
//! the allocations back. A failure only leaves some parked, until a later call has room for them.
//!
//! A trade keeps the lock throughout, so that no other thread finds an allocation parked. It first
//! waits for all other work with the lock released.
//!
//! When the host is nearly full, spilling the coldest allocations would leave holes in many pages, and no
//! room on the host to join them. So trades first turn all holes into room in the budget, and then whole
//! pages are *vacated*. While the budget lacks room for a request, the host then has room for another page.

use alloc::vec::Vec;

use restow_pools::{BlockId, Fit};
use restow_residency::Hold;
use restow_storage::Storage;

use super::room::hold_on;
use crate::PoolKind;
use crate::call::{Step, wait_for};
use crate::pooling::driver;
use crate::pooling::holes::Order;
use crate::pooling::host::{self, Terms, lend, pin_open_work};
use crate::records::{Placed, Slot, Stamps};
use crate::swapping::{Contents, Reason, Swapper};

/// The page that a request gets from a trade has this fraction of the live bytes to spare, if there
/// is room. Later requests can then be placed by slides within it.
const SPARE_FRACTION: u64 = 8;

/// What a trade has gained for a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Gain {
    /// The new page has a hole that fits it.
    Hole,
    /// Less memory is held.
    Room,
    None,
}

/// Runs one trade for `order`, if any could help.
pub(super) fn trade<S: Storage>(swapper: &mut Swapper<S>, order: Order) -> Step<Gain> {
    let Some((pool, mut fits)) = choose(swapper, order) else { return Ok(Gain::None) };
    if swapper.call.is_patient() {
        wait_for(swapper.core, &swapper.core.streams.all_submitted())?;
    }
    let held_before = swapper.core.pages.account(pool).reserved;
    let slots: Vec<Slot> = fits.iter().map(|fit| Slot(fit.owned_by())).collect();
    if !park_all(swapper, &slots)? {
        return Ok(Gain::None);
    }
    let Swapper { core, call, .. } = swapper;
    driver::catch_up(core)?;
    host::trim(core, call, pool, Terms::STILL)?;
    core.streams.wait_for(core.pages.retiring_stamps().uses())?;
    driver::release_retired(core);

    let (spare, mut blocks) = (core.tallies.live().bytes / SPARE_FRACTION, None);
    let bytes = fits.iter().fold(order.size, |sum, fit| sum.saturating_add(fit.size()));
    if pool == order.pool && bytes <= core.largest_shared_page() {
        fits.push(order.fit);
        blocks = reserve_together(swapper, pool, &fits, spare)?;
        fits.pop();
    }
    let hole =
        blocks.as_mut().and_then(Vec::pop).inspect(|&it| swapper.core.pools.of(pool).free(it));
    if blocks.is_none() {
        blocks = reserve_together(swapper, pool, &fits, 0)?;
    }
    let Some(blocks) = blocks else { return Ok(Gain::None) };
    let targets = blocks.into_iter().map(|block| Placed { pool, block, stamps: Stamps::default() });
    swapper.fetch(slots.into_iter().zip(targets).collect(), Contents::Wanted)?;
    host::trim_host_pool(swapper.core, swapper.call)?;
    Ok(match hole {
        Some(_) => Gain::Hole,
        None if swapper.core.pages.account(pool).reserved < held_before => Gain::Room,
        None => Gain::None,
    })
}

/// Spills what no operation keeps from one page, and says whether anything left. The page takes no more
/// allocations, so it is released or traded next. The largest shared page goes first, as the host keeps
/// most room for that one.
pub(super) fn vacate<S: Storage>(swapper: &mut Swapper<S>) -> Step<bool> {
    let (core, pool) = (&*swapper.core, swapper.core.pools.device());
    let mut pages: Vec<_> = pool
        .pages()
        .filter(|page| page.is_loose && page.used_bytes <= core.room_on_host())
        .collect();
    pages.sort_by_key(|page| (page.is_open, page.size));
    let chosen = pages.into_iter().rev().find_map(|page| {
        let mut slots: Vec<_> = pool.owners_in(page.id).map(Slot).collect();
        let is_in_use = slots.iter().any(|&slot| core.is_in_open_batch(slot));
        slots.retain(|&slot| hold_on(core, slot) == Hold::None);
        (!is_in_use && !slots.is_empty()).then_some((page.id, slots))
    });
    let Some((page, slots)) = chosen else { return Ok(false) };
    let has_spilled = swapper.send_away(&slots, Reason::Cold)?;
    if has_spilled {
        swapper.core.pools.of(PoolKind::Device).close(page);
    }
    Ok(has_spilled)
}

/// The pool and the blocks of the next pages to trade, if a trade could help.
fn choose<S: Storage>(swapper: &mut Swapper<S>, order: Order) -> Option<(PoolKind, Vec<Fit>)> {
    let Swapper { core, swap, .. } = swapper;
    let (needed, room) = (core.padded(order.size), core.room_on_device());
    // If there seems to be room, the driver has refused it, and only the memory that is held is sure.
    let short = if room < needed { needed - room } else { needed };
    let own = if order.pool == PoolKind::Persistent { order.pool } else { PoolKind::Device };
    let other = own.sibling()?;
    let [in_own, in_other] = [own, other].map(|kind| core.pools.idle_bytes(kind));
    let is_enough = in_own + in_other >= short;
    // The request's own pool goes last, so that its new page can take the request too.
    let kinds = if in_own >= short { [own, other] } else { [other, own] };
    // Each trade is as large as all before it, so that a pool which keeps needing trades soon has few
    // and large pages. Where vacating is to find the rest, or the host is short of room, a small one does.
    let large = is_enough.then(|| (short, swap.traded_bytes..=core.largest_shared_page()));
    let small = (is_enough || core.spills()).then(|| (1, 0..=core.room_on_host()));
    large.into_iter().chain(small).find_map(|(gain, bytes)| {
        kinds.into_iter().find_map(|kind| {
            core.pools.get(kind)?;
            let (pinned, pool) = (pin_open_work(core, kind), core.pools.of(kind));
            let blocks = pool.worth_trading(gain, bytes.clone());
            pinned.into_iter().for_each(|block| pool.unpin(block));
            (!blocks.is_empty()).then(|| (kind, blocks.into_iter().map(|(_, fit)| fit).collect()))
        })
    })
}

/// Parks allocations and waits until the host has their bytes: all of them, or none.
fn park_all<S: Storage>(swapper: &mut Swapper<S>, slots: &[Slot]) -> Step<bool> {
    let has_all = swapper.save(slots, true).and_then(|saved| {
        let streams = &mut swapper.core.streams;
        streams.wait_for(streams.all_submitted().uses())?;
        Ok(saved.len() == slots.len())
    });
    let spills = swapper.core.spills();
    for &slot in slots {
        if matches!(has_all, Ok(true)) {
            swapper.swap.traded_bytes += swapper.core.table.record(slot).size;
            swapper.evict(slot, if spills { Reason::Asleep } else { Reason::Traded });
        } else if !spills {
            swapper.swap.copies.remove(swapper.core, slot);
        }
    }
    has_all
}

fn reserve_together<S: Storage>(
    Swapper { core, call, .. }: &mut Swapper<S>,
    kind: PoolKind,
    fits: &[Fit],
    spare: u64,
) -> Step<Option<Vec<BlockId>>> {
    // The trade has made its room, whatever the driver estimates.
    let terms = Terms { passes_estimate: true, ..Terms::STILL };
    let blocks =
        lend(core, call, kind, terms, |pool, host| pool.reserve_together(fits, spare, host));
    blocks.map(Option::flatten)
}
