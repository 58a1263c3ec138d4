//! Parking: the last remedy of a request, when whole pages must be traded and there is no room for
//! their contents twice.
//!
//! A *trade* copies the allocations of some pages to host memory, releases those pages, gets one that
//! fits, and brings the allocations back. A parked allocation is one whose block is in the host pool.
//! At every step each has all its bytes in the pool that its record names, so a failure only leaves
//! some parked, until a later call has room for them.
//!
//! A trade keeps the lock throughout, so that no other thread finds an allocation parked. It first
//! waits for all other work with the lock released.

use alloc::vec::Vec;

use restow_pools::{BlockId, Fit, Layout};
use restow_storage::{Memory, Storage};

use super::stamps::Stamps;
use super::{Effort, Mover, Order, Patience, Placed, Slot, State};
use crate::error::Result;
use crate::{Event, PoolKind};

/// The page that a request gets from a trade has this fraction of the live bytes to spare, if there
/// is room. Later requests can then be placed by slides within it.
const SPARE_FRACTION: u64 = 8;

/// Where a parked allocation belongs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parked {
    pub(crate) pool: PoolKind,
    fit: Fit,
}

/// The blocks to take out of a pool.
#[derive(Debug)]
pub(super) struct Trade {
    pool: PoolKind,
    blocks: Vec<(BlockId, Fit)>,
}

fn slot_of(fit: &Fit) -> Slot {
    Slot(fit.owned_by())
}

impl<S: Storage> State<S> {
    pub(super) fn may_park_for(&self, order: &Order, mover: &Mover<'_, '_, S>) -> bool {
        let config = &self.core.config;
        config.park
            && matches!(config.layout, Layout::Compact | Layout::Arena)
            && matches!(mover, Mover::Queue(..))
            && order.pool.memory() == Memory::Device
            && self.core.could_fit_budget(order)
    }

    /// The next pages to trade, unless even all of them could not make room.
    pub(super) fn choose_trade(&mut self, order: &Order) -> Option<Trade> {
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
                let blocks = pool.worth_trading(short, self.traded_bytes);
                pinned.into_iter().for_each(|block| pool.unpin(block));
                (!blocks.is_empty()).then_some(Trade { pool: kind, blocks })
            })
    }

    /// Runs a trade. Places the request in the new page, if that can hold it too.
    pub(super) fn trade(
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
        self.park(pool, &fits, mover)?;
        if !fits.iter().all(|fit| self.parked.contains_key(&slot_of(fit))) {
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
        let fetched = self.fetch(fits.iter().map(slot_of).zip(targets).collect(), mover);
        if let Some(placed) = placed.take_if(|_| fetched.is_err()) {
            self.unplace(placed);
        }
        fetched.map(|()| placed)
    }

    /// Finds room for the allocations that a failure left parked, as far as there is any.
    pub(crate) fn bring_back_parked(&mut self, mover: &mut Mover<'_, '_, S>) -> Result<()> {
        if self.parked.is_empty() || !matches!(mover, Mover::Queue(..)) {
            return Ok(());
        }
        for (slot, Parked { pool, fit }) in self.parked.clone() {
            let (kind, size) =
                (self.core.table.record(slot).kind, self.core.table.record(slot).size);
            let order =
                Order { slot, pool, kind, size, fit, stream: None, effort: Effort::Blocking };
            let Some(placed) = self.place_or_park(order, mover)? else { break };
            self.fetch(alloc::vec![(slot, placed)], mover)?;
        }
        Ok(())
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

    /// Copies allocations to the host and frees their blocks: all of them, or none.
    fn park(&mut self, pool: PoolKind, fits: &[Fit], mover: &mut Mover<'_, '_, S>) -> Result<()> {
        if self.pools.get(PoolKind::Host).is_none() {
            self.make_pool(PoolKind::Host)?;
        }
        let on_host: Vec<Fit> = fits.iter().map(|fit| fit.align(1)).collect();
        let Some(blocks) = self.reserve_together(PoolKind::Host, &on_host, 0)? else {
            return Ok(());
        };
        let targets = blocks.into_iter().map(|block| Placed {
            pool: PoolKind::Host,
            block,
            stamps: Stamps::default(),
        });
        self.carry(fits.iter().map(slot_of).zip(targets).collect(), mover)?;
        for &fit in fits {
            let (slot, core) = (slot_of(&fit), &mut self.core);
            let record = *core.table.record(slot);
            self.parked.insert(slot, Parked { pool, fit });
            self.traded_bytes += record.size;
            core.tallies.by_pool[PoolKind::Host as usize].add(record.size);
            core.tallies.spilled_bytes = core.tallies.spilled_bytes.saturating_add(record.size);
            core.events.emit(record.kind, || Event::CopiedToHost { id: record.id });
            core.events.emit(record.kind, || Event::Evicted { id: record.id });
        }
        Ok(())
    }

    /// Copies parked allocations to their new places: all of them, or none.
    fn fetch(&mut self, targets: Vec<(Slot, Placed)>, mover: &mut Mover<'_, '_, S>) -> Result<()> {
        let slots: Vec<Slot> = targets.iter().map(|&(slot, _)| slot).collect();
        self.carry(targets, mover)?;
        for slot in slots {
            let ((page, offset), record) = (self.position(slot), *self.core.table.record(slot));
            self.forget_parked(slot);
            let tallies = &mut self.core.tallies;
            tallies.fetched_bytes = tallies.fetched_bytes.saturating_add(record.size);
            self.core.events.emit(record.kind, || Event::Fetched { id: record.id, page, offset });
        }
        self.trim(PoolKind::Host, Patience::Overlap)
    }

    /// For an allocation that was freed or has come back.
    #[cold]
    pub(super) fn forget_parked(&mut self, slot: Slot) {
        self.parked.remove(&slot);
        self.core.tallies.by_pool[PoolKind::Host as usize]
            .remove(self.core.table.record(slot).size);
    }
}
