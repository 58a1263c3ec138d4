//! Finding a range for a request, when the quick way has failed or streams are involved.
//!
//! A request tries these in order:
//! 1. a hole whose stamps allow it, before and after polling;
//! 2. its pool's own remedies;
//! 3. those again, once the other pools have given what they can spare;
//! 4. those again, once pending frees have passed, if the caller will wait;
//! 5. all of that in the pool of the other lifetime;
//! 6. all of that past the driver's estimate of its memory, if a budget allows more;
//! 7. [parking](super::spill), if the manager may.

use alloc::vec::Vec;

use restow_pools::{BlockId, Fit, Host, Layout, Pool, Reach};
use restow_storage::{Memory, Storage, StorageError, StorageRange};

use super::stamps::{Stamps, StreamId};
use super::{Core, Mover, Patience, Queue, RESERVE, Slot, State, Status};
use crate::error::Result;
use crate::pool_kind::{Cap, PoolKind};

/// The two lifetimes' pools may together hold this fraction over the peak before one asks the other.
const IDLE_FRACTION: u64 = 24;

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
    pub(crate) slot: Slot,
    /// The pool to place it in, and the one to count it in.
    pub(crate) pool: PoolKind,
    pub(crate) kind: PoolKind,
    pub(crate) size: u64,
    pub(crate) fit: Fit,
    pub(crate) stream: Option<StreamId>,
    pub(crate) effort: Effort,
}

impl Order {
    pub(super) fn patience(&self) -> Patience {
        if self.effort == Effort::Blocking { Patience::Wait } else { Patience::Overlap }
    }
}

/// A block, and the stamps that it inherits.
#[derive(Debug)]
pub(crate) struct Placed {
    pub(crate) pool: PoolKind,
    pub(crate) block: BlockId,
    pub(crate) stamps: Stamps,
}

/// What asking the other pools for memory came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Relief {
    Some,
    None,
}

impl<S: Storage> Core<S> {
    /// Whether work on `stream` may take a range with these stamps now. Its own work is kept in order
    /// for it. A copy is soon over and is waited for on the device, so that where an allocation lands
    /// on a single stream does not depend on timing. A fetch waits there for any work that is submitted.
    pub(super) fn may_inherit(&self, stamps: &Stamps, order: Order) -> bool {
        // The host writes the other kinds of memory itself, and no stream keeps it in order.
        let stream = order.stream.filter(|_| order.pool.memory() == Memory::Device);
        let only_copies = |stream| self.streams.clock(stream).role.only_copies();
        stamps.uses().all(|point| match self.streams.status(point) {
            Status::Passed => true,
            Status::Open => Some(point.stream) == stream,
            Status::Submitted(_) => stream.is_some_and(|stream| {
                stream == point.stream || only_copies(stream) || only_copies(point.stream)
            }),
        })
    }
}

impl<S: Storage> State<S> {
    /// A hole, with no poll but of the stamps in its way. `None` also for an empty request.
    pub(crate) fn place_in_a_hole(&mut self, order: Order) -> Result<Option<Placed>> {
        if order.size == 0 {
            return Ok(None);
        }
        if self.core.busy.wants_sweep() {
            self.catch_up()?;
        }
        self.first_usable(order, |state| {
            let pool = state.pools.of(order.pool);
            Ok(match order.effort {
                Effort::Held => pool.try_reserve(order.fit),
                Effort::Prompt | Effort::Blocking => pool.reserve_at_once(order.fit),
            })
        })
    }

    /// A hole, after polling if need be.
    pub(crate) fn place_without_driver(&mut self, order: Order) -> Result<Option<Placed>> {
        match self.place_in_a_hole(order)? {
            None if order.size > 0 => {
                self.free_what_has_passed(order)?;
                self.place_in_a_hole(order)
            }
            placed => Ok(placed),
        }
    }

    /// Every remedy. Notes what a request with no stream must wait for before it returns.
    pub(crate) fn place_through(
        &mut self,
        order: Order,
        queue: Queue<'_, '_, S>,
    ) -> Result<Option<Placed>> {
        let Some(queue) = queue else { return self.place_anywhere(order, &mut Mover::None) };
        let mut placed = None;
        let outcome = self.with_queue(queue, |state, mover| {
            if order.effort == Effort::Blocking || state.core.config.spill.is_some() {
                state.do_chores(mover)?;
            }
            placed = state.place_or_spill(order, mover)?;
            if let (None, Mover::Queue(_, copies)) = (order.stream, mover) {
                state.core.await_copies(*copies);
                placed.iter().for_each(|placed| state.core.await_later(&placed.stamps));
            }
            Ok(())
        });
        if let Some(placed) = placed.take_if(|_| outcome.is_err()) {
            self.unplace(placed);
        }
        outcome.map(|()| placed)
    }

    pub(crate) fn unplace(&mut self, placed: Placed) {
        let pool = self.pools.of(placed.pool);
        self.core.note_block_freed(pool, placed.block, placed.stamps);
        pool.free(placed.block);
    }

    /// Places a request in its own pool or the other lifetime's, and past the driver's estimate if need be.
    pub(super) fn place_anywhere(
        &mut self,
        order: Order,
        mover: &mut Mover<'_, '_, S>,
    ) -> Result<Option<Placed>> {
        let fits =
            |pool: &PoolKind| self.pools.get(*pool).is_some_and(|it| order.size <= it.max_size());
        let pools = [Some(order.pool), order.pool.sibling().filter(fits)];
        for past_estimate in [false, true] {
            if past_estimate && !self.core.budget_passes_estimate(order.pool) {
                break;
            }
            for pool in pools.into_iter().flatten() {
                self.core.ignores_estimate = past_estimate;
                let placed = self.place(Order { pool, ..order }, mover);
                self.core.ignores_estimate = false;
                if let Some(placed) = placed? {
                    return Ok(Some(placed));
                }
            }
        }
        let may_wait = order.effort == Effort::Blocking && self.core.is_patient();
        if may_wait && self.waiting_requests > 0 && self.core.could_fit_budget(&order) {
            // Their blocks are pinned only until their work has passed and they have their handles.
            self.core.await_later(&self.core.streams.all_submitted());
            return Err(StorageError::WouldBlock.into());
        }
        Ok(None)
    }

    fn place(&mut self, order: Order, mover: &mut Mover<'_, '_, S>) -> Result<Option<Placed>> {
        self.maintain(order.pool, mover)?;
        let mut placed = self.place_in_a_hole(order)?;
        if placed.is_none() {
            self.shrink_idle_sibling(order, mover)?;
            placed = self.ask_pool(order, mover)?;
        }
        // Each try polls, and so may leave the other pools with more to spare.
        while placed.is_none() && self.relieve(order, mover)? == Relief::Some {
            placed = self.ask_pool(order, mover)?;
        }
        if placed.is_none() && order.effort == Effort::Blocking && self.core.is_patient() {
            let pending = self.core.pending_frees(order.pool);
            self.core.await_now(&pending)?;
        }
        Ok(placed)
    }

    /// Each pool keeps what its own peak took. Before one grows, the other gives up as much of that as is
    /// idle, so that together they stay near the peak of all live bytes.
    fn shrink_idle_sibling(&mut self, order: Order, mover: &mut Mover<'_, '_, S>) -> Result<()> {
        let idle =
            |kind| self.pools.get(kind).map_or(0, |it| it.reserved_bytes() - it.used_bytes());
        let may_shrink = self.core.config.layout == Layout::Compact && self.core.recordings == 0;
        let Some(sibling) = order.pool.sibling().filter(|_| may_shrink) else { return Ok(()) };
        let live = self.core.tallies.live();
        let peak = live.peak.max(live.bytes + order.size);
        let allowed = (peak / IDLE_FRACTION).max(RESERVE);
        let reserved = self.core.pages.account(order.pool).reserved + order.size;
        let bytes =
            reserved.saturating_sub(peak + allowed).min(idle(sibling).saturating_sub(allowed));
        if bytes > 0 && idle(order.pool) < order.size + allowed {
            let give_back = |pool: &mut Pool, host: &mut dyn Host| pool.give_back(bytes, host);
            self.with_host(sibling, mover, order.patience(), give_back)?;
        }
        Ok(())
    }

    /// The periodic cleanup of every pool that has one due. Only `own` may move. It never waits.
    pub(crate) fn maintain(&mut self, own: PoolKind, mover: &mut Mover<'_, '_, S>) -> Result<()> {
        for kind in self.pools.kinds() {
            let pool = self.pools.of(kind);
            if self.core.recordings > 0 {
                break;
            } else if kind == PoolKind::Host && self.core.config.spill.is_none() {
                self.trim_host_pool()?;
            } else if pool.wants_maintenance() {
                let maintain = |pool: &mut Pool, host: &mut dyn Host| pool.maintain(host);
                match kind == own {
                    true => self.with_host(kind, mover, Patience::Overlap, maintain)?,
                    false => self.with_host(kind, &mut Mover::None, Patience::Overlap, maintain)?,
                };
            }
        }
        Ok(())
    }

    pub(crate) fn trim(&mut self, kind: PoolKind, patience: Patience) -> Result<()> {
        self.with_host(kind, &mut Mover::None, patience, |pool, host| pool.trim(host)).map(drop)
    }

    fn free_what_has_passed(&mut self, order: Order) -> Result<()> {
        if !(self.core.busy.is_empty() && self.core.pages.retiring.is_empty()) {
            self.catch_up()?;
            self.let_go(|core, entry| core.may_inherit(&entry.stamps, order));
        }
        Ok(())
    }

    /// Lets the pool try its own remedies.
    fn ask_pool(&mut self, order: Order, mover: &mut Mover<'_, '_, S>) -> Result<Option<Placed>> {
        let quiet = self.core.busy.is_empty() && self.core.pages.retiring.is_empty();
        self.free_what_has_passed(order)?;
        if (order.pool, self.core.config.layout) == (PoolKind::Device, Layout::Stable) {
            return self.ask_stable_pool(order);
        }
        let reserve = |state: &mut Self, reach, mover: &mut Mover<'_, '_, S>| {
            let reserve =
                |pool: &mut Pool, host: &mut dyn Host| pool.reserve(order.fit, reach, host);
            Ok(state.with_host(order.pool, mover, order.patience(), reserve)?.flatten())
        };
        let moves = !matches!(mover, Mover::None) && order.pool.memory() == Memory::Device;
        // A request with no stream will wait for its range anyway, if it has to move.
        let prefers_free_range = !quiet && (order.stream.is_some() || !self.core.busy.is_empty());
        if !moves || prefers_free_range {
            let reach = if moves { Reach::Slack } else { Reach::Limit };
            let placed =
                self.first_usable(order, |state| reserve(state, reach, &mut Mover::None))?;
            if placed.is_some() || !moves {
                return Ok(placed);
            }
        }
        // Like a copy, the request may now take any range that it can wait for on the device.
        let placed = reserve(self, Reach::Limit, mover).map(|block| {
            let range = self.pools.of(order.pool).range(block?);
            Some(Placed { pool: order.pool, block: block?, stamps: self.core.busy.take(range) })
        });
        // What was held for the planner's sake goes back to its own stream.
        self.let_go(|core, entry| core.may_inherit(&entry.stamps, order));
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
    ) -> Result<Option<Placed>> {
        while let Some(block) = next(self)? {
            let (pool, core) = (self.pools.of(order.pool), &mut self.core);
            let range = pool.range(block);
            let blocked = |core: &Core<S>| -> Vec<StorageRange> {
                let entries = core.busy.within(range);
                entries
                    .filter(|it| !core.may_inherit(&it.stamps, order))
                    .map(|it| it.range)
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
                return Ok(Some(Placed { pool: order.pool, block, stamps: core.busy.take(range) }));
            }
            let held = pool.exchange(block, &in_the_way);
            assert!(held.iter().all(Option::is_some), "a freed range lies within one hole");
            core.busy.set_held(&in_the_way, held);
        }
        Ok(None)
    }

    /// Asks the other pools for what they can spare.
    fn relieve(&mut self, order: Order, mover: &mut Mover<'_, '_, S>) -> Result<Relief> {
        // A page of device memory that is given up now could not be had back.
        let is_frozen =
            |kind: PoolKind| self.core.pages_forbidden > 0 && kind.memory() == Memory::Device;
        if is_frozen(order.pool) {
            return Ok(Relief::None);
        }
        // Pages for spilling are slow to get, and about to be needed.
        let is_kept = |kind| kind == PoolKind::Host && self.core.config.spill.is_some();
        let others = self.pools.kinds().filter(|&kind| !is_frozen(kind) && !is_kept(kind));
        let others = others.filter(|&kind| kind != order.pool);
        let others: Vec<_> = others.collect();
        let held = |state: &Self| {
            others
                .iter()
                .filter_map(|&kind| state.pools.get(kind))
                .map(Pool::reserved_bytes)
                .sum::<u64>()
        };
        let before = held(self);
        // Whatever their cap: the refusal may have been the driver's, whose heap they can share.
        for &kind in &others {
            self.trim(kind, order.patience())?;
        }
        let may_move = !matches!(mover, Mover::None) && order.pool.cap() == Cap::Budget;
        if held(self) == before && may_move && self.core.could_fit_budget(&order) {
            // Rounding to a page or a bucket may need some more than the request.
            let smallest = self.core.storage.limits().min_page_size;
            let wanted = order.size.saturating_mul(2).saturating_add(smallest);
            for &kind in others.iter().filter(|kind| kind.cap() == Cap::Budget) {
                self.with_host(kind, mover, order.patience(), |pool, host| {
                    pool.give_back(wanted, host)
                })?;
            }
        }
        Ok(if held(self) < before { Relief::Some } else { Relief::None })
    }
}

impl<S: Storage> Core<S> {
    /// Whether the bytes on the device leave the budget room for a request.
    pub(super) fn could_fit_budget(&self, order: &Order) -> bool {
        let parked = self.tallies.by_pool[PoolKind::Host as usize].bytes;
        let needed = (self.tallies.live().bytes - parked).saturating_add(order.size);
        self.pages.account(order.pool).cap.is_none_or(|cap| needed <= cap)
    }

    /// The submitted work that holds freed memory under the same cap as `pool`.
    fn pending_frees(&self, pool: PoolKind) -> Stamps {
        let freed =
            self.busy.all().filter(|it| self.pages.get(it.range.page).pool.cap() == pool.cap());
        let retiring = self.pages.retiring_beside(pool).map(|(_, stamps)| stamps);
        let mut all = Stamps::default();
        for stamps in freed.map(|entry| &entry.stamps).chain(retiring) {
            if !self.streams.any_open(stamps) {
                all.inherit(stamps);
            }
        }
        all
    }
}
