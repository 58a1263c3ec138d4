//! Gathering reports.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::cmp::Reverse;

use restow_pools::Pool;
use restow_storage::Storage;

use crate::pool_kind::Cap;
use crate::records::{Core, Role, Stamps, StreamId};
use crate::state::State;
use crate::state::shortage::pending_bytes;
use crate::{Holder, Manager, PoolKind, PoolReport, Report, StagingReport, StreamReport};

impl<S: Storage> Manager<S> {
    /// The figures of every pool and stream. Takes time in proportion to the pages, and does not poll.
    pub fn report(&self) -> Report {
        let mut state = self.current();
        let (freed, core) = (state.core.pending_frees(PoolKind::Device), &state.core);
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
            pending_bytes: pending_bytes(core, &freed, None),
            unbacked_bytes: core.pages.unbacked_bytes(),
            allocations: core.tallies.allocations,
            allocated_bytes: core.tallies.allocated_bytes,
            moves: core.tallies.moves,
            moved_bytes: core.tallies.moved_bytes,
            spilled_bytes: core.tallies.spilled_bytes,
            fetched_bytes: core.tallies.fetched_bytes,
            crossed_bytes: core.tallies.crossed_bytes,
            parked_bytes: core.tallies.parked(),
            packed_bytes: core.packed.tally.bytes,
            peak_packed_bytes: core.packed.tally.peak,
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
                    Role::Stream(id) => Some(stream_report(core, &freed, row, id)),
                    Role::Dropped | Role::CopyQueue | Role::SpillQueue => None,
                })
                .collect(),
        }
    }

    /// The live allocations by label, largest first. Walks them all.
    pub fn holders(&self) -> Vec<Holder> {
        let (table, mut by_label) = (&self.current().core.table, BTreeMap::new());
        for (slot, record) in table.live() {
            let none = Holder { label: table.label(slot).cloned(), allocations: 0, bytes: 0 };
            let holder = by_label.entry(table.label(slot)).or_insert(none);
            holder.allocations += 1;
            holder.bytes += record.size;
        }
        let mut holders: Vec<_> = by_label.into_values().collect();
        holders.sort_by_key(|holder| Reverse(holder.bytes));
        holders
    }
}

fn pool_report<S: Storage>(State { core, swap, .. }: &State<S>, kind: PoolKind) -> PoolReport {
    let usage = core.pools.get(kind).map(Pool::usage).unwrap_or_default();
    let [live, persistent] =
        [kind, PoolKind::Persistent].map(|it| core.tallies.by_pool[it as usize]);
    let is_shared = kind == PoolKind::Device && core.config.shares_one_pool();
    let own = live.bytes + if is_shared { persistent.bytes } else { 0 };
    let packed = if kind == PoolKind::Device { core.packed.tally.bytes } else { 0 };
    let in_pages = own.saturating_sub(swap.parked_bytes[kind as usize]) + packed;
    let (reserved_bytes, peak_reserved_bytes) = core.pages.by_pool[kind as usize];
    PoolReport {
        kind,
        pages: usage.pages,
        live_allocations: live.count,
        live_bytes: live.bytes,
        peak_live_bytes: live.peak,
        padding_bytes: usage.used_bytes.saturating_sub(in_pages),
        reserved_bytes,
        peak_reserved_bytes,
        page_size: usage.page_size,
        outdated_pages: usage.outdated_pages,
        buckets: usage.buckets,
    }
}

fn stream_report<S: Storage>(
    core: &Core<S>,
    freed: &[(u64, Stamps)],
    row: StreamId,
    id: u64,
) -> StreamReport {
    let clock = core.streams.clock(row);
    let (submitted, reached) = clock.progress();
    let tally = core.tallies.by_stream.get(&id).copied().unwrap_or_default();
    StreamReport {
        id,
        live_allocations: tally.count,
        live_bytes: tally.bytes,
        peak_live_bytes: tally.peak,
        pending_bytes: pending_bytes(core, freed, Some(row)),
        submitted,
        reached,
    }
}
