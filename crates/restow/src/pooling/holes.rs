//! Gets a block from one pool, and makes sure that the work which still touches its range allows that.
//!
//! A pool offers any hole. If a freed range in the hole has stamps that the request may not inherit,
//! that range is *held* out of the pool, and the pool is asked again.

use alloc::vec;
use alloc::vec::Vec;

use restow_pools::{BlockId, Fit, Layout, Pool, Reach};
use restow_storage::{Memory, Storage, StorageError, StorageRange, Timeline};

use super::driver::{self, Result};
use super::host::{Terms, lend};
use crate::PoolKind;
use crate::call::{Call, Step};
use crate::records::{Busy, Core, Placed, Stamps, Status, StreamId, Streams};

/// A request for a block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Order {
    pub(crate) pool: PoolKind,
    pub(crate) fit: Fit,
    /// The stream that will use the block first.
    pub(crate) stream: Option<StreamId>,
}

impl Order {
    #[inline]
    pub(crate) fn size(&self) -> u64 {
        self.fit.size()
    }

    /// The stream that keeps the block's first use in order. The host writes the other kinds of memory
    /// itself, and no stream keeps the host in order.
    fn device_stream(&self) -> Option<StreamId> {
        self.stream.filter(|_| self.pool.memory() == Memory::Device)
    }

    /// Whether the request may take a range with these stamps now.
    ///
    /// A request may follow the work of its own stream, which runs in order. It may follow a copy, which is
    /// soon over and is waited for on the device, so that placements on one stream do not depend on timing.
    /// A fetch may follow any submitted work, since the fetch waits for that work on the device.
    fn may_inherit<T: Timeline>(&self, streams: &Streams<T>, stamps: &Stamps) -> bool {
        let stream = self.device_stream();
        let only_copies = |stream| streams.clock(stream).role.only_copies();
        stamps.uses().all(|point| match streams.status(point) {
            Status::Passed => true,
            Status::Open => Some(point.stream) == stream,
            Status::Submitted(_) => stream.is_some_and(|stream| {
                stream == point.stream || only_copies(stream) || only_copies(point.stream)
            }),
        })
    }
}

/// A hole that `find` picks in the pages that are held. Polls only the stamps that are in the way.
#[inline]
pub(crate) fn take<S: Storage>(
    core: &mut Core<S>,
    order: Order,
    find: impl Fn(&mut Pool, Fit) -> Option<BlockId>,
) -> Result<Option<Placed>> {
    if core.busy.wants_sweep() {
        driver::catch_up(core)?;
    }
    first_usable(core, order, |core| Ok(find(core.pools.of(order.pool), order.fit)))
}

/// Any hole in the pages that are held, after polling every stream if need be.
pub(crate) fn take_any<S: Storage>(core: &mut Core<S>, order: Order) -> Result<Option<Placed>> {
    if let Some(placed) = take(core, order, Pool::try_reserve)? {
        return Ok(Some(placed));
    }
    offer_what_has_passed(core, order)?;
    take(core, order, Pool::try_reserve)
}

/// Lets the pool try its own remedies: growing, and moving if `terms` and the call allow.
pub(crate) fn ask_pool<S: Storage>(
    core: &mut Core<S>,
    call: &mut Call<S>,
    order: Order,
    terms: Terms,
) -> Step<Option<Placed>> {
    let moves = terms.may_move && call.has_queue() && order.pool.memory() == Memory::Device;
    let stable_reach = if call.is_snug { Reach::Snug } else { Reach::Limit };
    let mut reserve = |core: &mut Core<S>, reach, terms| {
        let block =
            lend(core, call, order.pool, terms, |pool, host| pool.reserve(order.fit, reach, host));
        block.map(Option::flatten)
    };
    let still = terms.without_moves();
    if (order.pool, core.config.layout) == (PoolKind::Device, Layout::Stable) {
        hold_all_in_the_way(core, order)?;
        return Ok(reserve(core, stable_reach, still)?.map(|block| claim(core, order, block)));
    }
    let was_settled = core.is_settled();
    offer_what_has_passed(core, order)?;
    // A request with no stream will wait for its range anyway, if it has to move.
    let prefers_free_range = !was_settled && (order.stream.is_some() || !core.busy.is_empty());
    if !moves || prefers_free_range {
        let reach = if moves { Reach::Slack } else { Reach::Limit };
        let placed = first_usable(core, order, |core| reserve(core, reach, still))?;
        if placed.is_some() || !moves {
            return Ok(placed);
        }
    }
    // Like a copy, the request may now take any range that it can wait for on the device.
    let placed = reserve(core, Reach::Limit, terms).map(|it| Some(claim(core, order, it?)));
    // The ranges that were held for the planner's sake go back to their own stream.
    core.let_go(|streams, stamps| order.may_inherit(streams, stamps));
    match placed? {
        // Growth may have joined new bytes to a range that only this stream can use.
        None if !core.busy.is_empty() => {
            first_usable(core, order, |core| reserve(core, Reach::Limit, still))
        }
        placed => Ok(placed),
    }
}

/// Polls, and returns to the pools the held ranges that the request may now take.
fn offer_what_has_passed<S: Storage>(core: &mut Core<S>, order: Order) -> Result {
    if !core.is_settled() {
        driver::catch_up(core)?;
        core.let_go(|streams, stamps| order.may_inherit(streams, stamps));
    }
    Ok(())
}

/// Holds every range that the request may not take, so that a stable pool makes no view in vain. It does not
/// walk the ranges that the same stream was allowed before, which are many if the host runs far ahead.
fn hold_all_in_the_way<S: Storage>(core: &mut Core<S>, order: Order) -> Result {
    core.streams.poll()?;
    driver::release_retired(core);
    core.let_go(|streams, stamps| order.may_inherit(streams, stamps));
    if order.stream.is_some_and(|stream| core.busy.has_only(stream)) {
        return Ok(());
    }
    let barred = (core.busy.unchecked_for(order.stream))
        .filter(|entry| !order.may_inherit(&core.streams, &entry.stamps))
        .map(|entry| entry.range);
    let barred: Vec<_> = barred.filter(|it| core.pages.get(it.page).pool == order.pool).collect();
    core.busy.set_held(&barred, core.pools.of(order.pool).hold(&barred));
    Ok(())
}

/// Takes the stamps off a block's range, or off its parts if it is stitched.
fn claim<S: Storage>(core: &mut Core<S>, order: Order, block: BlockId) -> Placed {
    let pool = core.pools.of(order.pool);
    let parts = pool.stitched_from(block).unwrap_or_else(|| vec![pool.range(block)]);
    let take = |part| core.busy.take_for(order.device_stream(), part);
    let stamps: Vec<_> = parts.into_iter().map(take).collect();
    Placed { pool: order.pool, block, stamps: Stamps::after(&stamps) }
}

/// Takes blocks from `next` until one has only stamps that the request may inherit.
#[inline]
fn first_usable<S: Storage, E: From<StorageError>>(
    core: &mut Core<S>,
    order: Order,
    mut next: impl FnMut(&mut Core<S>) -> Result<Option<BlockId>, E>,
) -> Result<Option<Placed>, E> {
    while let Some(block) = next(core)? {
        let Core { pools, busy, streams, .. } = core;
        if busy.is_empty() {
            return Ok(Some(Placed { pool: order.pool, block, stamps: Stamps::default() }));
        }
        let pool = pools.of(order.pool);
        let range = pool.range(block);
        if order.device_stream().is_some_and(|stream| busy.has_only(stream)) {
            let stamps = busy.take_for(order.stream, range);
            return Ok(Some(Placed { pool: order.pool, block, stamps }));
        }
        let barred = |busy: &mut Busy, streams: &Streams<_>| -> Vec<StorageRange> {
            let barred = busy.within(range).filter(|it| !order.may_inherit(streams, &it.stamps));
            barred.map(|entry| entry.range).collect()
        };
        let mut in_the_way = barred(busy, streams);
        if !in_the_way.is_empty() {
            streams.poll_for(busy.stamps_on(range).uses()).inspect_err(|_| pool.free(block))?;
            in_the_way = barred(busy, streams);
        }
        if in_the_way.is_empty() {
            return Ok(Some(Placed { pool: order.pool, block, stamps: busy.take(range) }));
        }
        let held = pool.exchange(block, &in_the_way);
        assert!(held.iter().all(Option::is_some), "a freed range lies within one hole");
        busy.set_held(&in_the_way, held);
    }
    Ok(None)
}
