//! Parking for a trade: the last remedy of a request, when whole pages must be swapped and there is no
//! room for their contents twice.
//!
//! A *trade* parks the allocations of some pages, releases those pages, gets one that fits, and brings
//! the allocations back. A failure only leaves some parked, until a later call has room for them.
//!
//! A trade keeps the lock throughout, so that no other thread finds an allocation parked. It first
//! waits for all other work with the lock released.

use alloc::vec;
use alloc::vec::Vec;

use restow_pools::{BlockId, Fit, Layout};
use restow_storage::{Memory, Storage};

use super::Reason;
use super::carrying::Contents;
use super::host_memory::Need;
use crate::PoolKind;
use crate::error::Result;
use crate::state::{Effort, Mover, Order, Patience, Placed, Slot, Stamps, State};

/// The page that a request gets from a trade has this fraction of the live bytes to spare, if there
/// is room. Later requests can then be placed by slides within it.
const SPARE_FRACTION: u64 = 8;

/// The blocks to take out of a pool.
#[derive(Debug)]
struct Trade {
    pool: PoolKind,
    blocks: Vec<(BlockId, Fit)>,
}

fn slot_of(fit: &Fit) -> Slot {
    Slot(fit.owned_by())
}

impl<S: Storage> State<S> {
    /// Places a request, by trades if the manager may park and nothing else helps.
    pub(super) fn place_or_park(
        &mut self,
        mut order: Order,
        mover: &mut Mover<'_, '_, S>,
    ) -> Result<Option<Placed>> {
        if !self.may_park_for(&order, mover) {
            return self.place_anywhere(order, mover);
        }
        match self.place_patiently(&mut order, mover)? {
            None => self.place_by_trading(order, mover),
            placed => Ok(placed),
        }
    }

    /// Places a request, and lets it block if need be: waiting is far cheaper than a trip to the host.
    pub(super) fn place_patiently(
        &mut self,
        order: &mut Order,
        mover: &mut Mover<'_, '_, S>,
    ) -> Result<Option<Placed>> {
        if !self.core.takes_short_cuts() {
            order.effort = Effort::Blocking;
        }
        let placed = self.place_anywhere(*order, mover)?;
        if placed.is_some() || order.effort == Effort::Blocking {
            return Ok(placed);
        }
        order.effort = Effort::Blocking;
        self.place_anywhere(*order, mover)
    }

    pub(super) fn place_by_trading(
        &mut self,
        order: Order,
        mover: &mut Mover<'_, '_, S>,
    ) -> Result<Option<Placed>> {
        let mut placed = None;
        while placed.is_none()
            && self.may_park_for(&order, mover)
            && let Some(trade) = self.choose_trade(&order)
        {
            let held = |state: &Self| state.core.pages.account(order.pool).reserved;
            let (held_before, parked_before) = (held(self), self.spill.parked.len());
            placed = self.trade(trade, &order, mover)?;
            let is_stuck = held(self) >= held_before || self.spill.parked.len() > parked_before;
            if placed.is_some() || is_stuck {
                break;
            }
            placed = self.place_anywhere(order, mover)?;
        }
        Ok(placed)
    }

    fn may_park_for(&self, order: &Order, mover: &Mover<'_, '_, S>) -> bool {
        let config = &self.core.config;
        config.may_park()
            && matches!(config.layout, Layout::Compact | Layout::Arena)
            && matches!(mover, Mover::Queue(..))
            && order.pool.memory() == Memory::Device
            && self.core.could_fit_budget(order)
    }

    /// The next pages to trade, unless even all of them could not make room.
    fn choose_trade(&mut self, order: &Order) -> Option<Trade> {
        let needed = order.size.next_multiple_of(self.core.storage.limits().alignment);
        // If there seems to be room, the driver has refused it, and only what is held is sure.
        let room = Some(self.core.room_on_device()).filter(|&room| room < needed).unwrap_or(0);
        let free_in = |kind| {
            self.pools
                .get(kind)
                .map(|pool| pool.usage())
                .map_or(0, |it| it.reserved_bytes - it.used_bytes)
        };
        let own = if order.pool == PoolKind::Persistent { order.pool } else { PoolKind::Device };
        let other = own.sibling()?;
        let (short, free) = (needed - room, free_in(own));
        if free + free_in(other) < short {
            return None;
        }
        // The request's own pool goes last, so that its new page can take the request too.
        let kinds = if free >= short { [own, other] } else { [other, own] };
        kinds
            .into_iter()
            .filter(|&kind| self.pools.get(kind).is_some())
            .collect::<Vec<_>>()
            .into_iter()
            .find_map(|kind| {
                let pinned = self.pin_open_work(kind);
                let pool = self.pools.of(kind);
                // Each trade is as large as all before it, so that a pool which keeps needing them soon
                // has few and large pages.
                let blocks = pool.worth_trading(short, self.spill.traded_bytes);
                pinned.into_iter().for_each(|block| pool.unpin(block));
                (!blocks.is_empty()).then_some(Trade { pool: kind, blocks })
            })
    }

    /// Runs a trade. Places the request in the new page, if that can hold it too.
    fn trade(
        &mut self,
        trade: Trade,
        order: &Order,
        mover: &mut Mover<'_, '_, S>,
    ) -> Result<Option<Placed>> {
        if self.core.is_patient() {
            let all = self.core.streams.all_submitted();
            self.core.await_now(&all)?;
        }
        let Trade { pool, blocks } = trade;
        let mut fits: Vec<Fit> = blocks.iter().map(|&(_, fit)| fit).collect();
        let slots: Vec<Slot> = fits.iter().map(slot_of).collect();
        if !self.park(&slots, mover)? {
            return Ok(None);
        }
        self.catch_up()?;
        self.trim(pool, Patience::Overlap)?;
        self.core.wait_for_retiring()?;

        let (mut blocks, mut placed) = (None, None);
        if pool == order.pool {
            fits.push(order.fit);
            blocks = self.reserve_together(
                pool,
                &fits,
                self.core.tallies.live().bytes / SPARE_FRACTION,
            )?;
            fits.pop();
            let block = blocks.as_mut().and_then(Vec::pop);
            placed = block.map(|block| Placed { pool, block, stamps: Stamps::default() });
        }
        if blocks.is_none() {
            blocks = self.reserve_together(pool, &fits, 0)?;
        }
        let Some(blocks) = blocks else { return Ok(None) };
        let targets =
            blocks.into_iter().map(|block| Placed { pool, block, stamps: Stamps::default() });
        let fetched = self
            .fetch(slots.into_iter().zip(targets).collect(), Contents::Wanted, mover)
            .and_then(|()| self.trim_host_pool());
        if let Some(placed) = placed.take_if(|_| fetched.is_err()) {
            self.unplace(placed);
        }
        fetched.map(|()| placed)
    }

    /// Parks allocations and waits until the host has their bytes: all of them, or none.
    fn park(&mut self, slots: &[Slot], mover: &mut Mover<'_, '_, S>) -> Result<bool> {
        let has_all = self.save(slots, Need::Now, mover).and_then(|saved| {
            let all = self.core.streams.all_submitted();
            self.core.streams.wait_for(all.uses())?;
            Ok(saved.len() == slots.len())
        });
        for &slot in slots {
            if has_all == Ok(true) {
                self.spill.traded_bytes += self.core.table.record(slot).size;
                self.evict(slot, Reason::Interlude);
            } else if self.core.config.spill.is_none() {
                self.drop_host_copy(slot);
            }
        }
        has_all
    }

    /// Without spilling, host memory is seldom needed and goes back at once.
    pub(crate) fn trim_host_pool(&mut self) -> Result<()> {
        let is_held = self.pools.get(PoolKind::Host).is_some_and(|pool| pool.reserved_bytes() > 0);
        if is_held && self.core.config.spill.is_none() {
            self.trim(PoolKind::Host, Patience::Overlap)?;
        }
        Ok(())
    }

    /// Brings back what a failed trade left parked, or with spilling meets a budget that was lowered.
    pub(crate) fn do_chores(&mut self, mover: &mut Mover<'_, '_, S>) -> Result<()> {
        if self.spill.has_chores && matches!(mover, Mover::Queue(..)) {
            self.spill.has_chores = match self.core.config.spill {
                Some(_) => self.meet_budget(mover).map(|()| false)?,
                None => self.bring_back(mover)?.is_some(),
            };
        }
        Ok(())
    }

    /// Fetches all that a trade or a sleep left parked. Returns the first request that found no room.
    pub(crate) fn bring_back(&mut self, mover: &mut Mover<'_, '_, S>) -> Result<Option<Order>> {
        let parked = self.spill.parked.iter().filter(|(_, it)| it.reason == Reason::Interlude);
        for slot in parked.map(|(&slot, _)| slot).collect::<Vec<_>>() {
            let order = self.order_to_fetch(slot, Effort::Blocking, mover);
            let Some(placed) = self.place_or_park(order, mover)? else { return Ok(Some(order)) };
            self.fetch(vec![(slot, placed)], Contents::Wanted, mover)?;
        }
        self.trim_host_pool().map(|()| None)
    }

    fn reserve_together(
        &mut self,
        kind: PoolKind,
        fits: &[Fit],
        spare: u64,
    ) -> Result<Option<Vec<BlockId>>> {
        // The trade has made its room, whatever the driver estimates.
        self.core.ignores_estimate = true;
        let blocks = self.with_host(kind, &mut Mover::None, Patience::Overlap, |pool, host| {
            pool.reserve_together(fits, spare, host)
        });
        self.core.ignores_estimate = false;
        blocks.map(Option::flatten)
    }
}
