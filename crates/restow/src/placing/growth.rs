//! Gives an allocation a larger block, and keeps its bytes.
//!
//! The ways go from cheap to dear: the room after the block, a few moves around it, a spread of the free
//! bytes if they are few, a move to a new block, any slide within its page, and a trip through the host. A block
//! that grows by small steps gets [`headroom`], so that most later steps copy nothing.

use alloc::collections::BTreeSet;
use alloc::vec;
use core::ops::RangeInclusive;

use restow_storage::{PageId, Storage};

use super::remedies::{Purpose, place};
use super::{room, trade, victims};
use crate::call::{Step, Stop};
use crate::pooling::headroom;
use crate::pooling::holes::Order;
use crate::pooling::host::{self, Patience, Terms, lend};
use crate::records::{Core, Slot, flag};
use crate::swapping::{self, Contents, Reason, Swapper};
use crate::{Error, Layout, PoolKind};

/// Makes the block of an allocation hold `size` bytes. An operation keeps the allocation on the device.
pub(crate) fn grow<S: Storage>(swapper: &mut Swapper<S>, slot: Slot, size: u64) -> Step {
    let record = *swapper.core.table.record(slot);
    let held = swapper.core.range(slot)?.size;
    let (added, refusal) =
        (swapper.core.padded(size) - held, Stop::Full(record.kind, size - record.size));
    swapper.core.table.record_mut(slot).flags |= flag::GROWS;
    // The allocation counts as written, so any packed copy of it is stale.
    swapper.core.drop_packed_copy(slot);
    let spare = room::spare_on_host(swapper.core, 0, true);
    if swapper.core.spills() && !victims::make_room(swapper, added, spare)? {
        return Err(refusal);
    }
    let roomy = size + headroom::for_step(swapper.core, &record, size);
    let grown = Growth { swapper, slot, pool: record.pool }.to(size..=roomy, held);
    // Even after an error the block may have grown.
    swapper.core.headroom.insert(slot);
    if grown? {
        return Ok(());
    }
    // Recorded moves keep the pool's scratch, and some devices cannot move within a page without it.
    let core = &*swapper.core;
    let awaits_batch = core.streams.has_recorded_moves() && core.could_fit(record.pool, added);
    Err(if awaits_batch { Error::Unsubmitted.into() } else { refusal })
}

struct Growth<'s, 'a, 'q, S: Storage> {
    swapper: &'s mut Swapper<'a, 'q, S>,
    slot: Slot,
    pool: PoolKind,
}

impl<S: Storage> Growth<'_, '_, '_, S> {
    /// Tries each way in turn, for a block that has `held` bytes. The end of `sizes` includes the headroom.
    fn to(&mut self, sizes: RangeInclusive<u64>, held: u64) -> Step<bool> {
        let (size, roomy) = (*sizes.start(), *sizes.end());
        let added = size - self.swapper.core.table.record(self.slot).size;
        if self.at_its_end(sizes.clone(), 0)?
            || self.at_its_end(size.midpoint(roomy)..=roomy, 2 * held)?
            || (headroom::is_short(roomy - size, added, size)
                && self.after_a_spread(sizes.clone())?)
            || self.in_a_new_block(roomy, Purpose::Ahead)?
            || (self.spill_for_a_new_block(roomy)? && self.in_a_new_block(roomy, Purpose::Ahead)?)
        {
            return Ok(true);
        }
        Ok(self.swapper.core.could_fit(self.pool, added)
            && (self.at_its_end(sizes.clone(), u64::MAX)?
                || (headroom::give_up(self.swapper.core)
                    && self.at_its_end(sizes.clone(), u64::MAX)?)
                || self.in_a_new_block(size, Purpose::Operand)?
                || self.through_the_host(sizes)?))
    }

    /// Near the limit, joining holes for one new block would slide much of the pool for the sake of one allocation.
    /// So this takes all headroom, and shares the free bytes anew.
    fn after_a_spread(&mut self, sizes: RangeInclusive<u64>) -> Step<bool> {
        // A whole page has its free bytes at its end, where no slide can reach them.
        if self.swapper.core.config.layout != Layout::Arena {
            return Ok(false);
        }
        headroom::give_up(self.swapper.core);
        let Swapper { core, call, .. } = self.swapper;
        let (block, page) = (core.block(self.slot)?, core.range(self.slot)?.page);
        let grows = growing_in(core, self.pool, page);
        let has_spread =
            lend(core, call, self.pool, Terms::moving(Patience::Overlap), |pool, host| {
                pool.spread_for(block, *sizes.start(), &grows, host)
            })?;
        Ok(has_spread == Some(true) && self.at_its_end(sizes, 0)?)
    }

    /// Makes room for a second block, if the manager is spilling already. The old block's room then serves the
    /// next growth, where each growth would otherwise slide much of the pool to gather a few free bytes.
    fn spill_for_a_new_block(&mut self, size: u64) -> Step<bool> {
        let core = &*self.swapper.core;
        if !core.spills() || core.tallies.parked() == 0 {
            return Ok(false);
        }
        let spare = room::spare_on_host(core, 0, true);
        victims::make_room(self.swapper, size, spare)
    }

    fn order(&mut self, size: u64) -> Step<Order> {
        let Swapper { core, call, .. } = self.swapper;
        let block = core.block(self.slot)?;
        let fit = core.pools.of(self.pool).fit_of(block).resized(size);
        Ok(Order { pool: self.pool, fit, stream: call.stream() })
    }

    fn at_its_end(&mut self, sizes: RangeInclusive<u64>, most_moved: u64) -> Step<bool> {
        let Swapper { core, call, .. } = self.swapper;
        let (block, terms) = (core.block(self.slot)?, Terms::moving(Patience::Wait));
        let grown = lend(core, call, self.pool, terms, |pool, host| {
            pool.grow(block, sizes, most_moved, host)
        });
        self.claim_the_range()?;
        Ok(grown? == Some(true))
    }

    /// The old block and the new must fit side by side. `purpose` says what may be done to get the new one.
    fn in_a_new_block(&mut self, size: u64, purpose: Purpose) -> Step<bool> {
        let (order, held) = (self.order(size)?, self.swapper.core.range(self.slot)?.size);
        let cap = self.swapper.core.pages.account(self.pool).cap;
        if cap.is_some_and(|cap| held + size > cap) {
            return Ok(false);
        }
        let Some(target) = place(self.swapper, order, purpose)? else { return Ok(false) };
        let Swapper { core, call, .. } = self.swapper;
        // A trade may have given the allocation another block, or failed to bring it back.
        let Some(block) = core.block(self.slot).ok().filter(|_| target.pool == self.pool) else {
            core.free_block(target);
            return Ok(false);
        };
        // The move comes after the work on its target, as on any freed range.
        let range = core.pools.of(self.pool).range(target.block);
        core.note_freed(range, target.stamps);
        let moved = lend(core, call, self.pool, Terms::moving(Patience::Overlap), |pool, host| {
            pool.grow_into(block, target.block, host)
        });
        self.claim_the_range()?;
        Ok(moved? == Some(true))
    }

    /// Makes later uses of the allocation come after the work on the bytes that its block has gained.
    fn claim_the_range(&mut self) -> Step {
        let core = &mut *self.swapper.core;
        let range = core.range(self.slot)?;
        let stamps = core.busy.take(range);
        core.table.stamps_mut(self.slot).inherit(&stamps);
        Ok(())
    }

    /// Parks the allocation, and fetches it into a larger block, or else into a block of its old size. Like a
    /// trade, this keeps the lock, so that no other thread finds the allocation parked.
    fn through_the_host(&mut self, sizes: RangeInclusive<u64>) -> Step<bool> {
        let (slot, old) = (self.slot, self.swapper.core.table.record(self.slot).size);
        let orders = [self.order(*sizes.end())?, self.order(*sizes.start())?, self.order(old)?];
        let (page, swapper) = (self.swapper.core.range(slot)?.page, &mut *self.swapper);
        swapper.call.wait_if_patient(swapper.core, &swapper.core.streams.all_submitted())?;
        if !(swapper.core.config.may_trade()
            && swapping::send_away(swapper, &[slot], Reason::Asleep)?)
        {
            return Ok(false);
        }
        swapper.swap.traded.extend((!swapper.core.spills()).then_some(slot));
        // The slide that makes room for its return also gives the others room, which spares them the trip.
        let (grows, terms) =
            (growing_in(swapper.core, self.pool, page), Terms::moving(Patience::Overlap));
        lend(swapper.core, swapper.call, self.pool, terms, |pool, host| {
            pool.spread_before(page, *sizes.end(), &grows, host)
        })?;
        let purposes = [Purpose::Return, Purpose::Operand, Purpose::Operand];
        for (order, purpose) in orders.into_iter().zip(purposes) {
            if let Some(target) = trade::under_the_lock(swapper, |it| place(it, order, purpose))? {
                swapper.fetch(vec![(slot, target)], Contents::Wanted)?;
                host::trim_host_pool(swapper.core, swapper.call)?;
                return Ok(order.size() > old);
            }
        }
        // A request leaves some of the budget free for slides, which the old block may have needed.
        trade::fetch_in_order(swapper, self.pool, &[orders[2].fit]).map(|()| false)
    }
}

/// Tells which owners of the blocks in a page are growing.
fn growing_in<S: Storage>(
    core: &mut Core<S>,
    pool: PoolKind,
    page: PageId,
) -> impl Fn(u32) -> bool + use<S> {
    let owners = core.pools.of(pool).owners_in(page);
    let growing: BTreeSet<_> =
        owners.filter(|&it| core.table.record(Slot(it)).has(flag::GROWS)).collect();
    move |owner| growing.contains(&owner)
}
