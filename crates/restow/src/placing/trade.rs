//! The last remedy, for when whole pages must be swapped and there is no room for their contents twice.
//!
//! A *trade* parks the allocations of some pages, releases those pages, gets one that fits, and brings
//! the allocations back. A failure only leaves some parked, until a later call has room for them.
//!
//! A trade keeps the lock throughout, so that no other thread finds an allocation parked. It first
//! waits for all other work with the lock released.

use alloc::vec::Vec;

use restow_pools::{BlockId, Fit};
use restow_storage::Storage;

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
    if pool == order.pool {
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

/// The pool and the blocks of the next pages to trade, unless even all pages could not make room.
fn choose<S: Storage>(swapper: &mut Swapper<S>, order: Order) -> Option<(PoolKind, Vec<Fit>)> {
    let Swapper { core, swap, .. } = swapper;
    let needed = core.padded(order.size);
    let room = core.pages.account(PoolKind::Device).room().min(core.estimate_for(PoolKind::Device));
    // If there seems to be room, the driver has refused it, and only the memory that is held is sure.
    let short = if room < needed { needed - room } else { needed };
    let free_in = |kind| {
        let usage = core.pools.get(kind).map(|pool| pool.usage());
        usage.map_or(0, |usage| usage.reserved_bytes - usage.used_bytes)
    };
    let own = if order.pool == PoolKind::Persistent { order.pool } else { PoolKind::Device };
    let other = own.sibling()?;
    if free_in(own) + free_in(other) < short {
        return None;
    }
    // The request's own pool goes last, so that its new page can take the request too.
    let kinds = if free_in(own) >= short { [own, other] } else { [other, own] };
    kinds.into_iter().find_map(|kind| {
        core.pools.get(kind)?;
        let pinned = pin_open_work(core, kind);
        let (on_host, pool) = (core.room_on_host(), core.pools.of(kind));
        let size = |(_, fit): &(_, Fit)| core.table.record(Slot(fit.owned_by())).size;
        // Each trade is as large as all before it, so that a pool which keeps needing trades soon has
        // few and large pages. If the host has no room for that, several smaller trades do.
        let aims = [(short, swap.traded_bytes), (short, 0), (short / 4, 0), (1, 0)];
        let mut trades = aims.into_iter().map(|(gain, least)| pool.worth_trading(gain, least));
        let blocks =
            trades.find(|it| it.iter().map(size).sum::<u64>() <= on_host).unwrap_or_default();
        pinned.into_iter().for_each(|block| pool.unpin(block));
        (!blocks.is_empty()).then(|| (kind, blocks.into_iter().map(|(_, fit)| fit).collect()))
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
