//! Gathering reports.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::cmp::Reverse;

use restow_pools::Pool;
use restow_storage::Storage;

use crate::call::{Call, Stop};
use crate::pool_kind::Cap;
use crate::pooling::views::{Lending, lent};
use crate::records::{RESERVE, Record, Role, Stamps, Status, StreamId, flag};
use crate::state::State;
use crate::{
    Error, Event, HandleId, Holder, Layout, Manager, PoolKind, PoolReport, Report, Shortage,
    StagingReport, StreamReport,
};

/// How many holders an error names.
const LARGEST_HOLDERS: usize = 5;

/// A manager's state at one moment, to be told as events once its lock is released.
pub(crate) struct Description {
    /// The pages and pieces, and then the memory that is lent.
    memory: Vec<Event<'static>>,
    allocations: Vec<Described>,
}

struct Described {
    id: HandleId,
    size: u64,
    position: (u64, u64),
    bindings: u32,
    label: Option<Arc<str>>,
    is_parked: bool,
    is_saved: bool,
}

impl Description {
    pub(crate) fn replay(self, hook: &mut dyn FnMut(&Event<'_>)) {
        // No event says that an allocation began on the host. So each that is parked is told as
        // made in a page that comes and goes before the others.
        let (parked, on_device): (Vec<_>, Vec<_>) =
            self.allocations.into_iter().partition(|it| it.is_parked);
        for Described { id, size, position: (page, _), label, .. } in parked {
            hook(&Event::Backed { page, offset: 0, size });
            hook(&Event::Allocated { id, size, page, offset: 0, label: label.as_deref() });
            hook(&Event::CopiedToHost { id });
            hook(&Event::Evicted { id });
            hook(&Event::Unbacked { page, offset: 0, size });
        }
        self.memory.iter().for_each(&mut *hook);
        for Described { id, size, position: (page, offset), bindings, label, is_saved, .. } in
            on_device
        {
            hook(&Event::Allocated { id, size, page, offset, label: label.as_deref() });
            if is_saved {
                hook(&Event::CopiedToHost { id });
            }
            (0..bindings).for_each(|_| hook(&Event::Bound { id }));
        }
    }
}

impl<S: Storage> Manager<S> {
    /// The figures of every pool and stream. Takes time in proportion to the pages, and does not poll.
    pub fn report(&self) -> Report {
        let state = self.current();
        let core = &state.core;
        let (budget, staging) =
            (core.pages.account(PoolKind::Device), core.pages.account(PoolKind::Upload));
        Report {
            layout: core.config.layout,
            budget: budget.cap,
            host_cap: core.config.spill,
            live_bytes: core.tallies.live().bytes,
            peak_live_bytes: core.tallies.live().peak,
            reserved_bytes: budget.reserved,
            peak_reserved_bytes: budget.peak,
            overhead_bytes: budget.reserved.saturating_sub(core.pages.in_budgeted_pools()),
            pending_bytes: pending_bytes(&state, PoolKind::Device, None),
            unbacked_bytes: core.pages.unbacked_bytes(),
            allocations: core.tallies.allocations,
            allocated_bytes: core.tallies.allocated_bytes,
            moves: core.tallies.moves,
            moved_bytes: core.tallies.moved_bytes,
            spilled_bytes: core.tallies.spilled_bytes,
            fetched_bytes: core.tallies.fetched_bytes,
            parked_bytes: core.tallies.parked(),
            host_bytes: core.pages.account(PoolKind::Host).reserved,
            peak_host_bytes: core.pages.account(PoolKind::Host).peak,
            driver_allocations: budget.allocations,
            driver_bytes: budget.bytes,
            driver_mappings: core.spans.mappings,
            staging: StagingReport {
                cap: core.config.staging_cap,
                live_bytes: core.tallies.by_cap[Cap::Staging as usize].bytes,
                reserved_bytes: staging.reserved,
                peak_reserved_bytes: staging.peak,
            },
            pools: (PoolKind::ALL.into_iter().filter(|&kind| kind != PoolKind::Host))
                .map(|kind| pool_report(&state, kind))
                .collect(),
            streams: (core.streams.all())
                .filter_map(|(row, clock)| match clock.role {
                    Role::Stream(id) => Some(stream_report(&state, row, id)),
                    Role::Dropped | Role::CopyQueue | Role::SpillQueue => None,
                })
                .collect(),
        }
    }

    /// The live allocations by label, largest first. Walks them all.
    pub fn holders(&self) -> Vec<Holder> {
        holders(&self.current())
    }

    /// Calls `hook` with events that would rebuild the present state: each driver allocation, then
    /// each allocation with its bindings. It runs once the manager's lock is released.
    pub fn describe(&self, mut hook: impl FnMut(&Event<'_>)) {
        let description = describe(&self.current());
        description.replay(&mut hook);
    }
}

pub(crate) fn describe<S: Storage>(state: &State<S>) -> Description {
    let live = state.core.table.live().filter(|(_, record)| !record.kind.is_staging());
    let describe = |(slot, record @ &Record { id, size, bindings, .. })| {
        let first = state
            .core
            .range(slot)
            .ok()
            .or_else(|| state.swap.ranges_of(&state.core, slot, &(0..1)).pop());
        let position = first.map_or((0, 0), |range| state.core.position(range));
        let (is_parked, is_saved) = (Record::is_parked(record), record.has(flag::SAVED));
        let label = state.core.table.label(slot).cloned();
        Described { id, size, position, bindings, label, is_parked, is_saved }
    };
    let mut allocations: Vec<_> = live.map(describe).collect();
    allocations.sort_unstable_by_key(|it| it.id);
    let mut backed = state.core.spans.pieces.clone();
    for (page, size) in state.core.pages.budgeted().into_iter().filter(|&(_, size)| size > 0) {
        if backed.range((page, 0)..=(page, u64::MAX)).next().is_none() {
            backed.insert((page, 0), size);
        }
    }
    let backed =
        backed.into_iter().map(|((page, offset), size)| Event::Backed { page, offset, size });
    let lent = state.core.table.live().flat_map(|(_, it)| lent(&state.core, it, Lending::ToView));
    Description { memory: backed.chain(lent).collect(), allocations }
}

fn pool_report<S: Storage>(state: &State<S>, kind: PoolKind) -> PoolReport {
    let usage = state.core.pools.get(kind).map(Pool::usage).unwrap_or_default();
    let live = state.core.tallies.by_pool[kind as usize];
    let (reserved_bytes, peak_reserved_bytes) = state.core.pages.by_pool[kind as usize];
    PoolReport {
        kind,
        pages: usage.pages,
        live_allocations: live.count,
        live_bytes: live.bytes,
        peak_live_bytes: live.peak,
        padding_bytes: usage.used_bytes.saturating_sub(bytes_in(state, kind)),
        reserved_bytes,
        peak_reserved_bytes,
        page_size: usage.page_size,
        outdated_pages: usage.outdated_pages,
        buckets: usage.buckets,
    }
}

fn stream_report<S: Storage>(state: &State<S>, row: StreamId, id: u64) -> StreamReport {
    let clock = state.core.streams.clock(row);
    let (submitted, reached) = clock.progress();
    let tally = state.core.tallies.by_stream.get(&id).copied().unwrap_or_default();
    StreamReport {
        id,
        live_allocations: tally.count,
        live_bytes: tally.bytes,
        peak_live_bytes: tally.peak,
        pending_bytes: pending_bytes(state, PoolKind::Device, Some(row)),
        submitted,
        reached,
    }
}

/// The live bytes that lie in a pool's pages.
fn bytes_in<S: Storage>(state: &State<S>, pool: PoolKind) -> u64 {
    let bytes = |kind: PoolKind| state.core.tallies.by_pool[kind as usize].bytes;
    let is_shared = pool == PoolKind::Device && state.core.config.shares_one_pool();
    (bytes(pool) + if is_shared { bytes(PoolKind::Persistent) } else { 0 })
        .saturating_sub(state.swap.parked_bytes[pool as usize])
}

/// The freed bytes under the same cap as `pool` that work still holds: any, or one stream's.
fn pending_bytes<S: Storage>(state: &State<S>, pool: PoolKind, stream: Option<StreamId>) -> u64 {
    let core = &state.core;
    let holds = |stamps: &Stamps| {
        let mut own =
            stamps.uses().filter(|point| stream.is_none_or(|stream| stream == point.stream));
        own.any(|point| core.streams.status(point) != Status::Passed)
    };
    core.pending_frees(pool).filter(|(_, stamps)| holds(stamps)).map(|(size, _)| size).sum()
}

fn holders<S: Storage>(state: &State<S>) -> Vec<Holder> {
    let mut by_label = BTreeMap::<_, (u64, u64)>::new();
    for (slot, record) in state.core.table.live() {
        let (allocations, bytes) =
            by_label.entry(state.core.table.label(slot).cloned()).or_default();
        (*allocations, *bytes) = (*allocations + 1, *bytes + record.size);
    }
    let holder = |(label, (allocations, bytes))| Holder { label, allocations, bytes };
    let mut holders: Vec<_> = by_label.into_iter().map(holder).collect();
    holders.sort_by_key(|holder| Reverse(holder.bytes));
    holders
}

/// The refusal of `asked` bytes of `pool`. It takes time in proportion to the pending frees and to what
/// is in use, but not to what is live.
pub(crate) fn full<S: Storage>(
    state: &State<S>,
    call: &Call<'_, S>,
    pool: PoolKind,
    asked: u64,
) -> Stop {
    let (core, cap) = (&state.core, pool.cap() as usize);
    let mut in_use: Vec<_> = core.streams.touched_by_open_batches().collect();
    in_use.retain(|&slot| core.streams.any_open(core.table.stamps(slot)));
    in_use.extend(core.operations.all_kept(&core.table));
    in_use.sort_unstable();
    in_use.dedup();
    let in_use = in_use.into_iter().map(|slot| core.table.record(slot)).filter(|record| {
        record.pool.cap() == pool.cap() && !record.has(flag::FREED) && !record.is_fixed()
    });
    let arenas = state.core.pools.get(PoolKind::Device).map_or(0, Pool::arenas);
    let reserves = match core.config.layout {
        _ if pool.cap() != Cap::Budget => 0,
        Layout::Arena => arenas.max(1),
        layout => u64::from(layout == Layout::Compact && core.config.may_trade()),
    };
    let live = core.tallies.by_cap[cap];
    Stop::Failed(Error::Full(Box::new(Shortage {
        pool,
        asked,
        live: live.bytes,
        reserved: core.pages.account(pool).reserved,
        pinned: core.tallies.fixed[cap] + in_use.map(|record| record.size).sum::<u64>(),
        pending: pending_bytes(state, pool, None),
        budget: core.pages.account(pool).cap,
        reserve: reserves * RESERVE,
        parked: if pool.is_staging() { 0 } else { core.tallies.parked() },
        host_cap: core.config.spill,
        host_reserved: core.pages.account(PoolKind::Host).reserved,
        host_is_full: call.host_is_full && !pool.is_staging(),
        new_pages_forbidden: core.pages_forbidden > 0,
        holders: core.tallies.labels[cap].largest(LARGEST_HOLDERS, live),
    })))
}
