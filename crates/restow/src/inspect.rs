//! Gathering reports.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::cmp::Reverse;

use restow_pools::Pool;
use restow_storage::Storage;

use crate::error::Result;
use crate::state::{Record, Role, Stamps, State, Status, StreamId};
use crate::{
    Event, Holder, Manager, PoolKind, PoolReport, Report, Shortage, StagingReport, Stream,
    StreamReport,
};

/// How many holders an error names.
const LARGEST_HOLDERS: usize = 5;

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
            live_bytes: core.totals.live.bytes,
            peak_live_bytes: core.totals.live.peak,
            reserved_bytes: budget.reserved,
            peak_reserved_bytes: budget.peak,
            pending_bytes: state.pending_bytes(PoolKind::Device, None),
            unbacked_bytes: core.pages.unbacked_bytes(),
            allocations: core.totals.allocations,
            allocated_bytes: core.totals.allocated_bytes,
            moves: core.totals.moves,
            moved_bytes: core.totals.moved_bytes,
            driver_allocations: budget.allocations,
            driver_bytes: budget.bytes,
            staging: StagingReport {
                cap: core.config.staging_cap,
                live_bytes: state.live_beside(PoolKind::Upload),
                reserved_bytes: staging.reserved,
                peak_reserved_bytes: staging.peak,
            },
            pools: PoolKind::ALL.map(|kind| state.pool_report(kind)).into(),
            streams: (core.streams.all())
                .filter_map(|(row, clock)| match clock.role {
                    Role::Stream(id) => Some(state.stream_report(row, id)),
                    Role::Dropped | Role::CopyQueue => None,
                })
                .collect(),
        }
    }

    /// The figures of one stream.
    ///
    /// # Errors
    /// [`Error::ForeignStream`](crate::Error::ForeignStream).
    pub fn stream_report(&self, stream: &Stream) -> Result<StreamReport> {
        Ok(self.current().stream_report(stream.row(&self.inbox)?, stream.id()))
    }

    /// The live allocations by label, largest first. Walks them all.
    pub fn holders(&self) -> Vec<Holder> {
        self.current().holders(|_| true)
    }

    /// Calls `hook` with events that would rebuild the present state: each driver allocation, then
    /// each allocation with its bindings. It runs under the manager's lock, like the event hook.
    pub fn describe(&self, mut hook: impl FnMut(&Event<'_>)) {
        self.current().describe(&mut hook);
    }
}

impl<S: Storage> State<S> {
    pub(crate) fn describe(&self, hook: &mut dyn FnMut(&Event<'_>)) {
        for (page, size) in self.core.pages.budgeted().into_iter().filter(|&(_, size)| size > 0) {
            hook(&Event::Backed { page, offset: 0, size });
        }
        let mut live: Vec<_> =
            self.core.table.live().filter(|(_, r)| !r.pool.is_staging()).collect();
        live.sort_unstable_by_key(|(_, record)| record.id);
        for (slot, &Record { id, size, bindings, .. }) in live {
            let ((page, offset), label) = (self.position(slot), self.core.table.label(slot));
            hook(&Event::Allocated { id, size, page, offset, label: label.as_deref() });
            (0..bindings).for_each(|_| hook(&Event::Bound { id }));
        }
    }

    fn pool_report(&self, kind: PoolKind) -> PoolReport {
        let usage = self.pools.get(kind).map(Pool::usage).unwrap_or_default();
        let live = self.core.by_pool[kind as usize];
        let (reserved_bytes, peak_reserved_bytes) = self.core.pages.by_pool[kind as usize];
        PoolReport {
            kind,
            pages: usage.pages,
            live_allocations: live.count,
            live_bytes: live.bytes,
            peak_live_bytes: live.peak,
            padding_bytes: usage.used_bytes - live.bytes,
            reserved_bytes,
            peak_reserved_bytes,
            page_size: usage.page_size,
            outdated_pages: usage.outdated_pages,
            buckets: usage.buckets,
        }
    }

    fn stream_report(&self, row: StreamId, id: u64) -> StreamReport {
        let clock = self.core.streams.clock(row);
        let (submitted, reached) = clock.progress();
        StreamReport {
            id,
            live_allocations: clock.tally.count,
            live_bytes: clock.tally.bytes,
            peak_live_bytes: clock.tally.peak,
            pending_bytes: self.pending_bytes(PoolKind::Device, Some(row)),
            submitted,
            reached,
        }
    }

    /// The live bytes under the same cap as `pool`.
    fn live_beside(&self, pool: PoolKind) -> u64 {
        let beside =
            PoolKind::ALL.into_iter().filter(|kind| kind.is_staging() == pool.is_staging());
        beside.map(|kind| self.core.by_pool[kind as usize].bytes).sum()
    }

    /// The freed bytes under the same cap as `pool` that work still holds: any, or one stream's.
    fn pending_bytes(&self, pool: PoolKind, stream: Option<StreamId>) -> u64 {
        let core = &self.core;
        let beside = core
            .busy
            .all()
            .filter(|e| core.pages.get(e.range.page).pool.is_staging() == pool.is_staging());
        let holds = |stamps: &Stamps| {
            let mut own =
                stamps.uses().filter(|point| stream.is_none_or(|stream| stream == point.stream));
            own.any(|point| core.streams.status(point) != Status::Passed)
        };
        let freed = beside
            .map(|entry| (entry.range.size, &entry.stamps))
            .chain(core.pages.retiring_beside(pool));
        freed.filter(|(_, stamps)| holds(stamps)).map(|(size, _)| size).sum()
    }

    fn holders(&self, chosen: impl Fn(&Record) -> bool) -> Vec<Holder> {
        let mut by_label = BTreeMap::<_, (u64, u64)>::new();
        for (slot, record) in self.core.table.live().filter(|(_, record)| chosen(record)) {
            let (allocations, bytes) = by_label.entry(self.core.table.label(slot)).or_default();
            (*allocations, *bytes) = (*allocations + 1, *bytes + record.size);
        }
        let holder = |(label, (allocations, bytes))| Holder { label, allocations, bytes };
        let mut holders: Vec<_> = by_label.into_iter().map(holder).collect();
        holders.sort_by_key(|holder| Reverse(holder.bytes));
        holders
    }

    pub(crate) fn shortage(&self, pool: PoolKind, asked: u64) -> Shortage {
        let core = &self.core;
        let beside = |record: &Record| record.pool.is_staging() == pool.is_staging();
        let pinned = core.table.live().filter(|&(slot, record)| {
            let guarded = self.range(slot).is_ok_and(|range| core.pages.get(range.page).guards > 0);
            beside(record)
                && (record.bindings > 0
                    || guarded
                    || core.streams.any_open(core.table.stamps(slot)))
        });
        let mut holders = self.holders(beside);
        holders.truncate(if holders.iter().any(|holder| holder.label.is_some()) {
            LARGEST_HOLDERS
        } else {
            0
        });
        Shortage {
            pool,
            asked,
            live: self.live_beside(pool),
            reserved: core.pages.account(pool).reserved,
            pinned: pinned.map(|(_, record)| record.size).sum(),
            pending: self.pending_bytes(pool, None),
            budget: core.pages.account(pool).cap,
            new_pages_forbidden: core.pages_forbidden > 0,
            holders,
        }
    }
}
