//! The last remedies, for when whole pages must be swapped and there is no room for their contents twice.
//!
//! A *trade* parks the allocations of some pages, releases those pages, gets one that fits, and brings
//! the allocations back. A failure only leaves some parked, until a later call has room for them.
//!
//! A trade keeps the lock throughout, so that no other thread finds an allocation parked. It first
//! waits for all other work with the lock released.
//!
//! When the host is nearly full, spilling the coldest allocations would leave holes in many pages, and no
//! room on the host to join them. So trades first turn all holes into room in the budget, and split the pages
//! that the host could soon no longer take. Then whole pages are *vacated*. While the budget lacks room for a
//! request, the host has room for another page.

use alloc::vec::Vec;

use restow_pools::{BlockId, Fit};
use restow_residency::Hold;
use restow_storage::Storage;

use super::room::hold_on;
use crate::PoolKind;
use crate::call::{Step, Stop};
use crate::pooling::driver;
use crate::pooling::holes::Order;
use crate::pooling::host::{self, Patience, Terms, lend, pin_open_work};
use crate::records::{Placed, Slot};
use crate::swapping::{self, Contents, Reason, Swapper};

/// The page that a request gets from a trade has this fraction of the live bytes to spare, if there
/// is room. Later requests can then be placed by slides within it.
const SPARE_FRACTION: u64 = 8;

/// What a trade has gained for a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Gain {
    /// The new page has a hole that fits it.
    Hole,
    /// Less memory is held, or the pages are smaller.
    Room,
    /// Packed copies were in the way. They have left for good, and nothing else has changed.
    Space,
    None,
}

/// Runs one trade for `order`, if any could help.
pub(super) fn trade<S: Storage>(swapper: &mut Swapper<S>, order: Order) -> Step<Gain> {
    let Some((pool, fits)) = choose(swapper, order) else { return Ok(Gain::None) };
    let held = swapper.core.pages.account(pool).reserved;
    let gain = exchange(swapper, pool, fits, order)?;
    Ok(if gain == Gain::Room && swapper.core.pages.account(pool).reserved >= held {
        Gain::None
    } else {
        gain
    })
}

/// How far the vacating for one request had got at its last split: the bytes on the host, and then the pages.
/// A trade may merge the pages of a split again, so a page is split only when these have risen since.
pub(super) type LastSplit = Option<(u64, usize)>;

/// Splits the largest page, if it would take over half of the host's room. Otherwise spills what no operation
/// keeps from that page, and closes it, so that it is released or traded next. Says whether it did either.
pub(super) fn vacate<S: Storage>(
    swapper: &mut Swapper<S>,
    order: Order,
    last_split: &mut LastSplit,
) -> Step<bool> {
    let (core, room) = (&*swapper.core, swapper.core.room_on_host());
    let pages = core.pools.device().pages().filter(|page| page.is_loose && page.used_bytes <= room);
    let mut pages: Vec<_> = pages.collect();
    pages.sort_by_key(|page| (page.is_open, page.size));
    let progress = Some((core.tallies.parked(), core.pools.device().pages().count()));
    for page in pages.into_iter().rev() {
        let pool = core.pools.device();
        let mut slots: Vec<_> = pool.owners_in(page.id).map(Slot).collect();
        if slots.iter().any(|&slot| core.is_in_open_batch(slot)) {
            continue;
        }
        if slots.len() > 1 && page.used_bytes > room / 2 && progress > *last_split {
            *last_split = progress;
            let blocks = slots.iter().filter_map(|&slot| core.table.record(slot).block);
            let fits = blocks.map(|block| pool.fit_of(block)).collect();
            return Ok(exchange(swapper, PoolKind::Device, fits, order)? != Gain::None);
        }
        slots.retain(|&slot| hold_on(core, slot) == Hold::None);
        if !slots.is_empty() {
            let has_spilled = swapping::send_away(swapper, &slots, Reason::Cold)?;
            has_spilled.then(|| swapper.core.pools.of(PoolKind::Device).close(page.id));
            return Ok(has_spilled);
        }
    }
    Ok(false)
}

/// Parks the allocations of whole pages, and brings them back into new pages that the host could take.
fn exchange<S: Storage>(
    swapper: &mut Swapper<S>,
    pool: PoolKind,
    mut fits: Vec<Fit>,
    order: Order,
) -> Step<Gain> {
    swapper.call.wait_if_patient(swapper.core, &swapper.core.streams.all_submitted())?;
    let (slot_of, largest) = (|fit: &Fit| Slot(fit.owned_by()), swapper.core.largest_shared_page());
    let copies =
        fits.iter().map(slot_of).filter(|row| swapper.core.packed.owners.contains_key(row));
    let copies: Vec<_> = copies.collect();
    if !copies.is_empty() {
        let has_freed = swapping::send_away(swapper, &copies, Reason::Cold)?;
        return Ok(if has_freed { Gain::Space } else { Gain::None });
    }
    if !empty_pages(swapper, &fits.iter().map(slot_of).collect::<Vec<_>>(), &[pool])? {
        return Ok(Gain::None);
    }
    let bytes = fits.iter().fold(order.size(), |sum, fit| sum.saturating_add(fit.size()));
    let (spare, mut blocks) = (swapper.core.tallies.live().bytes / SPARE_FRACTION, Vec::new());
    if pool == order.pool && bytes <= largest {
        blocks = reserve_together(swapper, pool, &[&fits[..], &[order.fit]].concat(), spare)?;
    }
    let hole = blocks.pop().inspect(|&it| swapper.core.pools.of(pool).free(it));
    if bytes > largest {
        // The driver rounds each page up, so the last allocations may find no room. Operands therefore go first.
        fits.sort_by_key(|fit| swapper.core.table.record(slot_of(fit)).keepers == 0);
    }
    let (mut has_room, mut failure) = (true, Ok(()));
    while has_room && blocks.len() < fits.len() {
        let rest = &fits[blocks.len()..];
        let count = rest
            .iter()
            .scan(largest, |left, fit| left.checked_sub(fit.size()).map(|it| *left = it))
            .count();
        let more = reserve_together(swapper, pool, &rest[..count.max(1)], 0);
        has_room = more.as_ref().is_ok_and(|more| !more.is_empty());
        failure = more.map(|more| blocks.extend(more));
    }
    let has_returned = !blocks.is_empty();
    fetch_into(swapper, pool, &fits, blocks)?;
    failure?;
    host::trim_host_pool(swapper.core, swapper.call)?;
    Ok(if hole.is_some() {
        Gain::Hole
    } else if has_returned {
        Gain::Room
    } else {
        Gain::None
    })
}

/// The pool and the blocks of the next pages to trade, if a trade could help.
fn choose<S: Storage>(swapper: &mut Swapper<S>, order: Order) -> Option<(PoolKind, Vec<Fit>)> {
    let Swapper { core, swap, .. } = swapper;
    let needed = core.storage.limits().driver_size(core.padded(order.size()));
    let room = core.room_on_device();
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

/// Parks allocations, all of them or none, and waits until the driver has the pages of `pools` that this empties.
pub(crate) fn empty_pages<S: Storage>(
    swapper: &mut Swapper<S>,
    slots: &[Slot],
    pools: &[PoolKind],
) -> Step<bool> {
    let has_all = swapper.save(slots, true).and_then(|saved| {
        let streams = &mut swapper.core.streams;
        streams.wait_for(streams.all_submitted().uses())?;
        Ok(saved.len() == slots.len())
    });
    let spills = swapper.core.spills();
    for &slot in slots {
        if matches!(has_all, Ok(true)) {
            swapper.swap.traded_bytes += swapper.core.table.record(slot).size;
            swapper.evict(slot, Reason::Asleep);
            swapper.swap.traded.extend((!spills).then_some(slot));
        } else if !spills {
            swapper.swap.copies.remove(swapper.core, slot);
        }
    }
    if !has_all? {
        return Ok(false);
    }
    let Swapper { core, call, .. } = swapper;
    driver::catch_up(core)?;
    pools.iter().try_for_each(|&pool| host::trim(core, call, pool, Terms::STILL))?;
    core.streams.wait_for(core.pages.retiring_stamps().uses())?;
    driver::release_retired(core);
    Ok(true)
}

/// Fetches the owners of `fits` into `blocks`, as far as there are any.
fn fetch_into<S: Storage>(
    swapper: &mut Swapper<S>,
    pool: PoolKind,
    fits: &[Fit],
    blocks: Vec<BlockId>,
) -> Step {
    let core = &mut *swapper.core;
    // The end of an arena may have freed ranges, which work or poison is still to touch.
    let claim =
        |block| Placed { pool, block, stamps: core.busy.take(core.pools.of(pool).range(block)) };
    let owners = fits.iter().map(|fit| Slot(fit.owned_by()));
    let targets = owners.zip(blocks.into_iter().map(claim)).collect();
    Ok(swapper.fetch(targets, Contents::Wanted)?)
}

/// Fetches the owners of `fits` into the least new memory that holds them in their order, if there is room for it.
pub(crate) fn fetch_in_order<S: Storage>(
    swapper: &mut Swapper<S>,
    pool: PoolKind,
    fits: &[Fit],
) -> Step {
    // Nothing moves, but these terms keep the blocks off the freed ranges that open batches use.
    let terms = Terms { passes_estimate: true, ..Terms::moving(Patience::Overlap) };
    let blocks = under_the_lock(swapper, |Swapper { core, call, .. }| {
        lend(core, call, pool, terms, |pool, host| pool.reserve_in_order(fits, host))
    })?;
    fetch_into(swapper, pool, fits, blocks.flatten().unwrap_or_default())
}

/// Runs `step` to its end, and keeps the lock while it waits for the device.
pub(super) fn under_the_lock<S: Storage, R>(
    swapper: &mut Swapper<S>,
    step: impl Fn(&mut Swapper<S>) -> Step<R>,
) -> Step<R> {
    loop {
        match step(swapper) {
            Err(Stop::Wait(work) | Stop::Bind(work)) => {
                swapper.core.streams.wait_for(work.uses())?
            }
            ended => return ended,
        }
        swapper.call.restarts += 1;
    }
}

/// Blocks for `fits` in one new page, or none.
fn reserve_together<S: Storage>(
    Swapper { core, call, .. }: &mut Swapper<S>,
    kind: PoolKind,
    fits: &[Fit],
    spare: u64,
) -> Step<Vec<BlockId>> {
    // The trade has made its room, whatever the driver estimates.
    let terms = Terms { passes_estimate: true, ..Terms::STILL };
    let blocks =
        lend(core, call, kind, terms, |pool, host| pool.reserve_together(fits, spare, host));
    Ok(blocks?.flatten().unwrap_or_default())
}
