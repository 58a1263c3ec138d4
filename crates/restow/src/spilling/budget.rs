//! Meets a budget that was lowered, at a cost that follows the bytes that must go back.
//!
//! The coldest allocations leave until the rest fit by the figures. Each pool then *retreats*: it moves
//! the blocks of a few pages, or of an arena's end, into the holes. A block that finds no hole leaves too.
//! Where pins keep a pool from retreating, nothing more leaves, and the cut waits for a pin to end.

use alloc::vec::Vec;
use core::cmp::Reverse;

use restow_pools::{Host, Pool};
use restow_residency::Hold;
use restow_storage::{Storage, StorageError};

use crate::call::{Step, wait_for};
use crate::placing::{room, victims};
use crate::pool_kind::PoolKind;
use crate::pooling::driver;
use crate::pooling::host::{Patience, Terms, lend};
use crate::records::{Core, Slot};
use crate::swapping::{self, Merging, Reason, Swapper};

/// The room for a merged page costs a crossing each way, so this many times its size must cross between merges.
const CROSSED_PER_MERGE: u64 = 32;

/// Whether a lowered budget is still to be met.
#[derive(Debug, Default)]
pub(crate) struct Cut {
    /// Whether the next call with a queue should try.
    pub(crate) is_due: bool,
    /// Whether the last try failed for allocations that could not move or leave then.
    is_blocked: bool,
}

impl Cut {
    /// Call when a binding, a guard, an operation or a batch ends.
    #[inline]
    pub(crate) fn note_released<S: Storage>(&mut self, core: &Core<S>) {
        if self.is_blocked && !self.is_due {
            self.is_due = core.pools.budgeted().any(|(_, pool)| pool.can_retreat());
        }
    }

    /// Spills and moves until no more is reserved than the budget, as far as it can.
    pub(crate) fn meet<S: Storage>(&mut self, swapper: &mut Swapper<'_, '_, S>) -> Step {
        // Pages that an earlier attempt released still count until the driver has them.
        await_released_pages(swapper.core)?;
        if excess(swapper.core) == 0 {
            // Every cleanup comes here, and must not start the policy.
            *self = Self::default();
            return Ok(());
        }
        let room = victims::prepare(swapper, room::figures(swapper.core, swapper.swap).limit)?;
        if room.used > room.limit {
            let victims =
                room::ask(swapper.core, |policy, status| policy.make_room(room, 0, status));
            victims::spill(swapper, &victims, u64::MAX)?;
        }
        let mut kinds: Vec<_> = swapper.core.pools.budgeted().map(|(kind, _)| kind).collect();
        kinds.sort_by_key(|&kind| Reverse(swapper.core.pools.idle_bytes(kind)));
        kinds.into_iter().try_for_each(|kind| shrink(swapper, kind))?;
        // No pin's end makes room on the host, so that is tried again only at a cleanup.
        self.is_blocked = excess(swapper.core) > 0 && !swapper.call.host_is_full;
        self.is_due = false;
        Ok(())
    }
}

/// Merges the small pages, if that is due. The room for the first new page is made as for a lowered budget.
pub(crate) fn merge_small_pages<S: Storage>(swapper: &mut Swapper<'_, '_, S>) -> Step {
    let Some(size) = swapper.swap.merging.page_size else { return Ok(()) };
    let room = room::figures(swapper.core, swapper.swap);
    let spare = room.reserve - swapper.swap.scratch.bytes;
    if !swapper.swap.merging.has_room {
        let lowered = room.limit.saturating_sub(size + spare);
        let budget = swapper.core.pages.account_mut(PoolKind::Device).cap.replace(lowered);
        let met = Cut::default().meet(swapper);
        swapper.core.pages.account_mut(PoolKind::Device).cap = budget;
        met?;
        swapper.swap.merging.has_room = true;
    }
    let Swapper { core, swap, call } = swapper;
    let terms = Terms::moving(Patience::Wait);
    lend(core, call, PoolKind::Device, terms, |pool, host| pool.merge_pages(size, spare, host))?;
    let not_before =
        core.tallies.crossed_bytes.saturating_add(size.saturating_mul(CROSSED_PER_MERGE));
    swap.merging = Merging { not_before, ..Merging::default() };
    Ok(())
}

/// How many more bytes are reserved than the budget.
fn excess<S: Storage>(core: &Core<S>) -> u64 {
    let account = core.pages.account(PoolKind::Device);
    account.reserved.saturating_sub(account.cap.unwrap_or(u64::MAX))
}

/// Takes as much of the excess from one pool as its pins allow.
fn shrink<S: Storage>(swapper: &mut Swapper<'_, '_, S>, kind: PoolKind) -> Step {
    while excess(swapper.core) > 0 {
        let owners = give_back(swapper, kind, Pool::retreat)?.unwrap_or_default();
        if owners.is_empty() {
            break;
        }
        let mut slots: Vec<_> = owners.into_iter().map(Slot).collect();
        slots.retain(|&slot| room::hold_on(swapper.core, slot) == Hold::None);
        if swapping::send_away(swapper, &slots, Reason::Cold)? {
            continue;
        }
        // The blocks in the way cannot leave, so the whole pool is packed, and other allocations leave.
        give_back(swapper, kind, Pool::give_back)?;
        let bytes = excess(swapper.core);
        let victims =
            room::ask(swapper.core, |policy, status| policy.choose_victims(bytes, status));
        if !victims::spill(swapper, &victims, u64::MAX)? {
            break;
        }
    }
    Ok(())
}

/// Asks a pool for the excess in one `way`, and waits until the driver has the pages that it released.
fn give_back<S: Storage, R>(
    Swapper { core, call, .. }: &mut Swapper<'_, '_, S>,
    kind: PoolKind,
    way: fn(&mut Pool, u64, &mut dyn Host) -> Result<R, StorageError>,
) -> Step<Option<R>> {
    let (bytes, terms) = (excess(core), Terms::moving(Patience::Wait));
    let answer = lend(core, call, kind, terms, |pool, host| way(pool, bytes, host))?;
    await_released_pages(core).map(|()| answer)
}

fn await_released_pages<S: Storage>(core: &mut Core<S>) -> Step {
    if excess(core) > 0 {
        wait_for(core, &core.pages.retiring_stamps())?;
        driver::release_retired(core);
    }
    Ok(())
}
