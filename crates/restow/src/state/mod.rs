//! All that lies behind the manager's lock.
//!
//! [`State`] is the pools and a [`Core`] of everything else. They are apart so that a pool can be
//! lent the core as its host.
//!
//! A module here either defines a part that they hold, such as [`pages`] or [`streams`], and then knows
//! of neither, or adds methods to them that work across parts, such as [`driver`] or [`placing`].

mod busy;
mod driver;
mod events;
mod generations;
mod host;
mod intake;
mod pages;
mod placing;
mod poison;
mod recorded;
mod spans;
mod spill;
mod stamps;
mod stitching;
mod streams;
mod table;
mod tallies;
mod waiting;

use alloc::vec::Vec;
use core::ops::Range;

use hashbrown::HashMap;
use restow_handle::{Inbox, Notice, Ticket};
use restow_pools::{Layout, Pool};
use restow_storage::{PageId, Storage, StorageRange};

use crate::error::Result;
use crate::sync::Thread;
use crate::{Config, Error, Event, Lifetime, PoolKind};
use busy::Busy;
use events::Events;
use generations::Generations;
pub(crate) use host::{Mover, Patience, Queue};
use pages::Pages;
pub(crate) use placing::{Effort, Order, Placed};
pub use poison::POISON;
use spans::Spans;
pub(crate) use spill::OwnQueues;
use spill::Spill;
pub(crate) use stamps::{Point, Stamps, StreamId};
pub(crate) use stitching::Lending;
use streams::Streams;
pub(crate) use streams::{Role, Status};
use table::Table;
pub(crate) use table::{Record, Slot, flag};
use tallies::{Tallies, Tally};

const PERSISTENT_SLACK: f64 = 0.01;
/// What the promise leaves to the layout, for the compact layout and for each arena.
pub(crate) const RESERVE: u64 = 8 << 20;

/// What a ticket stands for, and so what its return undoes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Loan {
    Stream(StreamId),
    Batch(StreamId),
    Guard(PageId),
    Mapping(Slot),
    Recording { forbids_pages: bool },
    Scope,
    Operation,
}

/// Whether the present call has the back end's lock, which growing and shrinking an arena take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ArenaLock {
    Held,
    NotHeld,
    /// It is to start again with it, and to keep it while it waits for the work ahead of a bind.
    Wanted,
}

pub(crate) struct Core<S: Storage> {
    pub(crate) storage: S,
    pub(crate) config: Config,
    pub(crate) table: Table,
    pub(crate) pages: Pages<S::Buffer>,
    pub(crate) streams: Streams<S::Timeline>,
    pub(crate) busy: Busy,
    pub(crate) spans: Spans,
    pub(crate) generations: Generations,
    pub(crate) events: Events,
    pub(crate) tallies: Tallies,
    /// Running totals of the padded bytes and the moves that were submitted or recorded.
    pub(crate) planned: (u64, u64),
    /// Whether moves were submitted that no blocking call has waited for.
    pub(crate) copies_unawaited: bool,
    /// What the present call must wait for, and how often it has done so and started again.
    awaited: Stamps,
    pub(crate) retries: u32,
    pub(crate) arena_lock: ArenaLock,
    /// Whether the present call may pass the driver's estimate of its free memory.
    ignores_estimate: bool,
    /// How many captures are being recorded, and how many of those forbid new pages.
    pub(crate) recordings: u32,
    pub(crate) pages_forbidden: u32,
}

/// Each pool but the first is made when it is first asked for memory.
pub(crate) struct Pools([Option<Pool>; PoolKind::ALL.len()]);

impl Pools {
    #[inline]
    pub(crate) fn get(&self, kind: PoolKind) -> Option<&Pool> {
        self.0[kind as usize].as_ref()
    }

    /// A pool that has given out memory.
    #[inline]
    pub(crate) fn of(&mut self, kind: PoolKind) -> &mut Pool {
        self.0[kind as usize].as_mut().expect("the pool has given out memory")
    }

    pub(crate) fn kinds(&self) -> impl Iterator<Item = PoolKind> + use<> {
        PoolKind::ALL.map(|kind| self.get(kind).map(|_| kind)).into_iter().flatten()
    }
}

pub(crate) struct State<S: Storage> {
    pub(crate) pools: Pools,
    pub(crate) core: Core<S>,
    loans: HashMap<u64, Loan>,
    next_loan: u64,
    /// The open scopes, oldest first, with their tickets' keys.
    pub(crate) scopes: Vec<(u64, Thread, Lifetime)>,
    /// The pools that the present cleanup has yet to finish; none if there is no cleanup.
    pub(crate) uncleaned: Vec<PoolKind>,
    /// How many of its passes have ended to let released pages go back.
    pub(crate) idle_passes: u32,
    /// How many requests have a place, and are waiting for the work on it with the lock released.
    pub(crate) waiting_requests: u32,
    pub(crate) spill: Spill<S>,
    /// The flags that a new allocation has.
    pub(crate) new_flags: u16,
    /// How many requests have gone by since the last intake.
    put_off: usize,
    /// Kept for its capacity.
    notices: Vec<Notice>,
}

impl<S: Storage> State<S> {
    pub(crate) fn new(storage: S, config: Config) -> Result<Self> {
        let mut core = Core {
            table: Table::new(),
            pages: Pages::new(config.budget, config.staging_cap),
            streams: Streams::new(config.timeout),
            busy: Busy::default(),
            spans: Spans::default(),
            generations: Generations::default(),
            events: Events::default(),
            tallies: Tallies::default(),
            awaited: Stamps::default(),
            retries: 0,
            arena_lock: ArenaLock::NotHeld,
            ignores_estimate: false,
            planned: (0, 0),
            copies_unawaited: false,
            recordings: 0,
            pages_forbidden: 0,
            storage,
            config,
        };
        let host_cap = core.config.spill.map(|cap| cap.saturating_sub(core.relay_bytes()));
        core.pages.account_mut(PoolKind::Host).cap = host_cap;
        let new_flags = if host_cap.is_some() { flag::BLANK } else { 0 };
        let (pools, loans, scopes, uncleaned, notices) = Default::default();
        let mut state = Self {
            pools: Pools(pools),
            core,
            loans,
            next_loan: 0,
            scopes,
            uncleaned,
            idle_passes: 0,
            waiting_requests: 0,
            spill: Spill::new(),
            new_flags,
            put_off: 0,
            notices,
        };
        state.make_pool(PoolKind::Device)?;
        Ok(state)
    }

    #[cold]
    pub(crate) fn make_pool(&mut self, kind: PoolKind) -> Result<()> {
        let Config { layout, slack, staging_cap, .. } = self.core.config;
        let mut limits = self.core.storage.limits().clone();
        if kind.is_staging() {
            limits.max_page_size = limits.max_page_size.min(staging_cap);
            limits.arena = None;
        }
        if kind.memory() != restow_storage::Memory::Device {
            limits.page_granularity = 1;
        }
        let mut pool = match kind {
            PoolKind::Device => Pool::new(layout, &limits),
            PoolKind::Persistent if layout != Layout::Exclusive => {
                Pool::new(Layout::Compact, &limits)
            }
            PoolKind::Persistent | PoolKind::Dedicated => Pool::dedicated(&limits),
            PoolKind::Host => spill::host_pool(&limits),
            PoolKind::Readback if !limits.plain_readback => Pool::new(Layout::Exclusive, &limits),
            PoolKind::Uniform | PoolKind::Upload | PoolKind::Readback => Pool::for_mapping(&limits),
        }?;
        // What stays put leaves no holes, so slack would mostly be room that the churn cannot use.
        if let Some(slack) =
            if kind == PoolKind::Persistent { Some(PERSISTENT_SLACK) } else { slack }
        {
            pool.set_slack(slack);
        }
        self.pools.0[kind as usize] = Some(pool);
        Ok(())
    }

    /// The key of the next ticket.
    pub(crate) fn next_loan(&self) -> u64 {
        self.next_loan
    }

    pub(crate) fn lend(&mut self, inbox: &Inbox, loan: Loan) -> Ticket {
        let ticket = inbox.ticket(self.next_loan);
        self.loans.insert(self.next_loan, loan);
        self.next_loan += 1;
        ticket
    }

    #[inline]
    pub(crate) fn check_device(&self) -> Result<()> {
        if self.core.streams.lost { Err(Error::DeviceLost) } else { Ok(()) }
    }

    /// An allocation's padded range, in its pool's terms.
    #[inline]
    pub(crate) fn range(&self, slot: Slot) -> Result<StorageRange> {
        let record = self.core.table.record(slot);
        match (self.pools.get(record.pool), record.block) {
            (Some(pool), Some(block)) => Ok(pool.range(block)),
            _ => Err(Error::Empty),
        }
    }

    /// The same, unless it is parked.
    #[inline]
    pub(crate) fn range_on_device(&self, slot: Slot) -> Result<StorageRange> {
        if self.core.table.record(slot).is_parked() { Err(Error::Parked) } else { self.range(slot) }
    }

    /// An allocation's driver allocation and its offset there, or zeros if it is empty.
    pub(crate) fn position(&self, slot: Slot) -> (u64, u64) {
        self.range(slot).map_or((0, 0), |range| self.core.position(range))
    }

    /// Refuses a use that a mapping excludes, or a read of failed bytes in `span`.
    #[inline]
    pub(crate) fn check_use(
        &mut self,
        inbox: &Inbox,
        slot: Slot,
        write: bool,
        span: &Range<u64>,
    ) -> Result<()> {
        if !self.core.table.record(slot).has(flag::RESTRICTED) {
            return Ok(());
        }
        self.take_in(inbox);
        let Some(extras) = self.core.table.extras(slot) else { return Ok(()) };
        match extras.marks.part_in(span) {
            _ if extras.mappings > 0 && (write || extras.mapped_mut) => Err(Error::Mapped),
            Some(part) if !write => Err(Error::FailedWith(part.clone())),
            _ => Ok(()),
        }
    }

    /// Walks every allocation and every pool.
    pub(crate) fn check_invariants(&self) {
        self.pools.0.iter().flatten().for_each(Pool::check_invariants);
        self.check_spilled();
        let (mut live, mut fixed) = (0, 0);
        for (slot, record) in self.core.table.live() {
            live += if record.kind.is_staging() { 0 } else { record.size };
            fixed += if record.is_fixed() { record.size } else { 0 };
            if let Ok(range) = self.range(slot) {
                assert!(
                    range.size >= record.size
                        && self.core.pages.get(range.page).pool == record.pool
                );
                assert_eq!(record.has(flag::GUARDED), self.core.pages.get(range.page).guards > 0);
                let parts = self.pools.get(record.pool).zip(record.block);
                let parts = parts.and_then(|(pool, block)| pool.stitched_from(block));
                let mut ranges = parts.into_iter().flatten().chain([range]);
                assert!(
                    ranges.all(|range| self.core.busy.within(range).next().is_none()),
                    "a live range is also freed"
                );
            }
        }
        assert_eq!(live, self.core.tallies.live().bytes);
        assert_eq!(fixed, self.core.tallies.fixed.iter().sum());
        let held: u64 = self.core.pages.budgeted().iter().map(|(_, size)| size).sum();
        assert_eq!(held, self.core.pages.account(PoolKind::Device).reserved);
        assert!(self.core.pages.in_budgeted_pools() <= held, "the pools have more than is held");
    }
}

impl<S: Storage> Core<S> {
    pub(crate) fn position(&self, range: StorageRange) -> (u64, u64) {
        let page = self.pages.get(range.page);
        (page.number, page.base + range.offset)
    }

    /// Changes an allocation's bindings or guard, and keeps the count of the bytes that those fix.
    pub(crate) fn set_fixed(&mut self, slot: Slot, change: impl FnOnce(&mut Record)) {
        let record = self.table.record_mut(slot);
        let fixed = &mut self.tallies.fixed[record.kind.cap() as usize];
        *fixed -= if record.is_fixed() { record.size } else { 0 };
        change(record);
        *fixed += if record.is_fixed() { record.size } else { 0 };
    }

    /// Remembers a range that has just lost its owner, if work may still touch it.
    pub(crate) fn note_freed(&mut self, range: StorageRange, mut stamps: Stamps) {
        stamps.retain(|point| self.streams.status(point) != Status::Passed);
        let moves =
            matches!(self.pages.get(range.page).pool, PoolKind::Device | PoolKind::Persistent);
        self.busy.insert(range, stamps, self.config.poison && moves);
    }

    /// Gives a new allocation the stamps of the range that it took.
    pub(crate) fn inherit(&mut self, slot: Slot, mut stamps: Stamps) {
        stamps.retain(|point| self.streams.status(point) != Status::Passed);
        for point in stamps.uses() {
            // An open batch has used these bytes, so they are pinned like all else that it touched.
            if self.streams.status(point) == Status::Open {
                self.streams
                    .clock_mut(point.stream)
                    .batch
                    .iter_mut()
                    .for_each(|b| b.touched.push(slot));
            }
        }
        self.table.replace_stamps(slot, stamps);
    }

    /// Counts a move that has taken effect in the present generation.
    pub(crate) fn note_moved(&mut self, slot: Slot, target: StorageRange) {
        let (page, offset) = self.position(target);
        let record = self.table.record_mut(slot);
        record.generation = self.generations.current();
        self.generations.log(record.id);
        self.tallies.moves += 1;
        self.tallies.moved_bytes = self.tallies.moved_bytes.saturating_add(record.size);
        self.events.emit(record.kind, || Event::Moved { id: record.id, page, offset });
    }
}
