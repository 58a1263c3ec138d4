//! Finding a range for a request, when the quick way has failed or streams are involved.
//!
//! In order: held room; what polling frees; a page within the slack; moves; growth within the
//! budget; what other pools can spare; and pending frees, if the caller will wait.

use alloc::vec::Vec;

use restow_pools::{BlockId, Fit, Reach};
use restow_storage::{Storage, StorageRange};

use super::stamps::{Stamps, StreamId};
use super::{Core, Mover, Patience, Role, State, Status};
use crate::PoolKind;
use crate::error::Result;

/// How far a request may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effort {
    /// Only pages that are held.
    Held,
    /// All but blocking.
    Prompt,
    /// All.
    Blocking,
}

/// A request, as placing needs it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Order {
    pub(crate) pool: PoolKind,
    pub(crate) size: u64,
    pub(crate) fit: Fit,
    pub(crate) stream: Option<StreamId>,
    pub(crate) effort: Effort,
}

impl Order {
    fn patience(&self) -> Patience {
        if self.effort == Effort::Blocking { Patience::Wait } else { Patience::Overlap }
    }
}

/// A block, and the stamps that it inherits.
type Placed = Option<(BlockId, Stamps)>;

impl<S: Storage> Core<S> {
    /// Whether work on `stream` may take a range with these stamps now. Its own work is kept in order
    /// for it. A copy is soon over and is waited for on the device, so that where an allocation lands
    /// on a single stream does not depend on timing.
    fn may_inherit(&self, stamps: &Stamps, stream: Option<StreamId>, pool: PoolKind) -> bool {
        // The host writes the other kinds of memory itself, and no stream keeps it in order.
        let stream = stream.filter(|_| pool.memory() == restow_storage::Memory::Device);
        stamps.uses().all(|point| {
            let copy = stream.is_some() && self.streams.clock(point.stream).role == Role::CopyQueue;
            Some(point.stream) == stream || copy || self.streams.status(point) == Status::Passed
        })
    }
}

impl<S: Storage> State<S> {
    pub(crate) fn place(&mut self, order: Order, mover: &mut Mover<'_, '_, S>) -> Result<Placed> {
        if order.effort != Effort::Held {
            self.maintain(order.pool, mover, order.patience())?;
        }
        if self.core.busy.wants_sweep() {
            self.catch_up()?;
        }
        if let Some(placed) = self.place_held(order)? {
            return Ok(Some(placed));
        }
        let mut placed = self.place_further(order, mover)?;
        if placed.is_none() && order.effort != Effort::Held {
            // Each try polls, and so may leave the other pools with more to spare.
            while placed.is_none() && self.relieve(order, mover)? {
                placed = self.place_further(order, mover)?;
            }
            if placed.is_none()
                && order.effort == Effort::Blocking
                && self.wait_for_frees(order.pool)?
            {
                self.relieve(order, mover)?;
                placed = self.place_further(order, mover)?;
            }
        }
        Ok(placed)
    }

    /// The periodic cleanup of every pool that has one due. Only `own` may move.
    pub(crate) fn maintain(
        &mut self,
        own: PoolKind,
        mover: &mut Mover<'_, '_, S>,
        patience: Patience,
    ) -> Result<()> {
        for kind in self.pools.kinds() {
            if self.core.recordings == 0 && self.pools.of(kind).wants_maintenance() {
                if kind == own {
                    self.with_host(kind, mover, patience, |pool, host| pool.maintain(host))?;
                } else {
                    self.with_host(kind, &mut Mover::None, patience, |pool, host| {
                        pool.maintain(host)
                    })?;
                }
            }
        }
        Ok(())
    }

    fn place_held(&mut self, order: Order) -> Result<Placed> {
        self.first_usable(order, |state| {
            let pool = state.pools.of(order.pool);
            Ok(if order.effort == Effort::Held {
                pool.try_reserve(order.fit)
            } else {
                pool.reserve_at_once(order.fit)
            })
        })
    }

    fn place_further(&mut self, order: Order, mover: &mut Mover<'_, '_, S>) -> Result<Placed> {
        let quiet = self.core.busy.is_empty() && self.core.pages.retiring.is_empty();
        if !quiet {
            self.catch_up()?;
            self.let_go(|core, entry| core.may_inherit(&entry.stamps, order.stream, order.pool));
        }
        if order.effort == Effort::Held {
            return self.place_held(order);
        }
        let reserve = |state: &mut Self, reach, mover: &mut Mover<'_, '_, S>| {
            let reserve = |pool: &mut restow_pools::Pool, host: &mut dyn restow_pools::Host| {
                pool.reserve(order.fit, reach, host)
            };
            Ok(state.with_host(order.pool, mover, order.patience(), reserve)?.flatten())
        };
        let moves =
            !matches!(mover, Mover::None) && order.pool.memory() == restow_storage::Memory::Device;
        if !moves || !quiet {
            let reach = if moves { Reach::Slack } else { Reach::Limit };
            let placed =
                self.first_usable(order, |state| reserve(state, reach, &mut Mover::None))?;
            if placed.is_some() || !moves {
                return Ok(placed);
            }
        }
        // Like a copy, the request may now take any range that it can wait for on the device.
        let block = reserve(self, Reach::Limit, mover);
        let placed = block.map(|block| {
            block.map(|b| (b, self.core.busy.take(self.pools.of(order.pool).range(b))))
        });
        // What was held for the planner's sake goes back to its own stream.
        self.let_go(|core, entry| core.may_inherit(&entry.stamps, order.stream, order.pool));
        match placed? {
            // Growth may have joined new bytes to a range that only this stream can use.
            None if !self.core.busy.is_empty() => {
                self.first_usable(order, |state| reserve(state, Reach::Limit, &mut Mover::None))
            }
            placed => Ok(placed),
        }
    }

    /// Takes blocks from `next` until one has no stamps but those that the request may inherit.
    /// The ranges in the way are held, so that `next` does not offer them again.
    fn first_usable(
        &mut self,
        order: Order,
        mut next: impl FnMut(&mut Self) -> Result<Option<BlockId>>,
    ) -> Result<Placed> {
        while let Some(block) = next(self)? {
            let (pool, core) = (self.pools.of(order.pool), &mut self.core);
            let range = pool.range(block);
            let blocked = |core: &Core<S>| -> Vec<StorageRange> {
                let entries = core.busy.within(range);
                entries
                    .filter(|e| !core.may_inherit(&e.stamps, order.stream, order.pool))
                    .map(|e| e.range)
                    .collect()
            };
            let mut in_the_way = blocked(core);
            if !in_the_way.is_empty() {
                core.streams
                    .poll_for(core.busy.stamps_on(range).uses())
                    .inspect_err(|_| pool.free(block))?;
                in_the_way = blocked(core);
            }
            if in_the_way.is_empty() {
                return Ok(Some((block, core.busy.take(range))));
            }
            let held = pool.exchange(block, &in_the_way);
            assert!(held.iter().all(Option::is_some), "a freed range lies within one hole");
            core.busy.set_held(&in_the_way, held);
        }
        Ok(None)
    }

    /// Asks the other pools for what they can spare. Returns whether they gave anything.
    fn relieve(&mut self, order: Order, mover: &mut Mover<'_, '_, S>) -> Result<bool> {
        // A page of device memory that is given up now could not be had back.
        let is_frozen = |kind: PoolKind| {
            self.core.pages_forbidden > 0 && kind.memory() == restow_storage::Memory::Device
        };
        if is_frozen(order.pool) {
            return Ok(false);
        }
        let others = self.pools.kinds().filter(|&kind| kind != order.pool && !is_frozen(kind));
        let others: Vec<_> = others.collect();
        let held = |state: &Self| {
            state
                .pools
                .kinds()
                .filter_map(|k| state.pools.get(k))
                .map(|p| p.reserved_bytes())
                .sum::<u64>()
        };
        let before = held(self);
        // Whatever their cap: the refusal may have been the driver's, whose heap they can share.
        for &kind in &others {
            self.with_host(kind, &mut Mover::None, order.patience(), |pool, host| pool.trim(host))?;
        }
        let account = self.core.pages.account(order.pool);
        let fits = account
            .cap
            .is_none_or(|cap| self.core.totals.live.bytes.saturating_add(order.size) <= cap);
        if fits && !order.pool.is_staging() && !matches!(mover, Mover::None) {
            // Rounding to a page or a bucket may need some more than the request.
            let wanted = order
                .size
                .saturating_mul(2)
                .saturating_add(self.core.storage.limits().min_page_size);
            for &kind in others.iter().filter(|kind| !kind.is_staging()) {
                self.with_host(kind, mover, order.patience(), |pool, host| {
                    pool.give_back(wanted, host)
                })?;
            }
        }
        Ok(held(self) < before)
    }

    /// Blocks until the freed memory that submitted work holds is free. Returns whether there was any.
    fn wait_for_frees(&mut self, pool: PoolKind) -> Result<bool> {
        let Core { busy, pages, streams, .. } = &mut self.core;
        let beside =
            busy.all().filter(|e| pages.get(e.range.page).pool.is_staging() == pool.is_staging());
        let mut all = Stamps::default();
        for stamps in
            beside.map(|entry| &entry.stamps).chain(pages.retiring_beside(pool).map(|(_, s)| s))
        {
            if !streams.any_open(stamps) {
                all.inherit(stamps);
            }
        }
        streams.wait_for(all.uses())?;
        self.catch_up()?;
        Ok(!all.is_empty())
    }
}
