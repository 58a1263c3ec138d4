//! All that lies behind the manager's lock.
//!
//! [`State`] is the pools and a [`Core`] of everything else. They are apart so that a pool can be
//! lent the core as its host.

mod busy;
mod generations;
mod host;
mod intake;
mod pages;
mod placing;
mod poison;
mod recorded;
mod stamps;
mod streams;
mod table;

use alloc::boxed::Box;
use alloc::vec::Vec;

use hashbrown::HashMap;
use restow_handle::{Inbox, Notice, Ticket};
use restow_pools::{Layout, Pool};
use restow_storage::{PageId, Storage, StorageRange};

use crate::error::Result;
use crate::sync::Thread;
use crate::{Config, Error, Event, Lifetime, PoolKind};
use busy::Busy;
use generations::Generations;
pub(crate) use host::{Mover, Patience};
use pages::Pages;
pub(crate) use placing::{Effort, Order};
pub use poison::POISON;
pub(crate) use stamps::{Point, Stamps, StreamId};
use streams::Streams;
pub(crate) use streams::{Role, Status};
use table::Table;
pub(crate) use table::{Record, flag};

const PERSISTENT_SLACK: f64 = 0.01;

/// A count of live allocations and their bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) count: u64,
    pub(crate) bytes: u64,
    pub(crate) peak: u64,
}

impl Tally {
    #[inline]
    pub(crate) fn add(&mut self, bytes: u64) {
        self.count += 1;
        self.bytes += bytes;
        self.peak = self.peak.max(self.bytes);
    }

    #[inline]
    fn remove(&mut self, bytes: u64) {
        self.count -= 1;
        self.bytes -= bytes;
    }
}

/// The running figures of everything but staging.
#[derive(Debug, Default)]
pub(crate) struct Totals {
    pub(crate) live: Tally,
    pub(crate) allocations: u64,
    pub(crate) allocated_bytes: u64,
    pub(crate) moves: u64,
    pub(crate) moved_bytes: u64,
}

pub(crate) type Hook = Box<dyn FnMut(&Event<'_>) + Send>;

#[derive(Default)]
pub(crate) struct Events(pub(crate) Option<Hook>);

impl Events {
    #[inline]
    pub(crate) fn emit<'a>(&mut self, pool: PoolKind, event: impl FnOnce() -> Event<'a>) {
        if let Some(hook) = self.0.as_mut().filter(|_| !pool.is_staging()) {
            hook(&event());
        }
    }
}

/// What a ticket stands for, and so what its return undoes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Loan {
    Stream(StreamId),
    Batch(StreamId),
    Guard(PageId),
    Mapping(u32),
    Recording { forbids_pages: bool },
    Scope,
}

pub(crate) struct Core<S: Storage> {
    pub(crate) storage: S,
    pub(crate) config: Config,
    pub(crate) table: Table,
    pub(crate) pages: Pages<S::Buffer>,
    pub(crate) streams: Streams<S::Timeline>,
    pub(crate) busy: Busy,
    pub(crate) generations: Generations,
    pub(crate) events: Events,
    pub(crate) totals: Totals,
    pub(crate) by_pool: [Tally; PoolKind::ALL.len()],
    /// Running totals of the padded bytes and the moves that were submitted or recorded.
    pub(crate) planned: (u64, u64),
    /// Whether moves were submitted that no blocking call has waited for.
    pub(crate) copies_unawaited: bool,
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
    /// How many requests have gone by since the last intake.
    put_off: usize,
    /// Kept for its capacity.
    notices: Vec<Notice>,
}

impl<S: Storage> State<S> {
    pub(crate) fn new(storage: S, config: Config) -> Result<Self> {
        let core = Core {
            table: Table::default(),
            pages: Pages::new(config.budget, config.staging_cap),
            streams: Streams::new(config.timeout),
            busy: Busy::default(),
            generations: Generations::default(),
            events: Events::default(),
            totals: Totals::default(),
            by_pool: Default::default(),
            planned: (0, 0),
            copies_unawaited: false,
            recordings: 0,
            pages_forbidden: 0,
            storage,
            config,
        };
        let (pools, loans, scopes, uncleaned, notices) = Default::default();
        let mut state = Self {
            pools: Pools(pools),
            core,
            loans,
            next_loan: 0,
            scopes,
            uncleaned,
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
        let mut pool = match kind {
            PoolKind::Device => Pool::new(layout, &limits),
            PoolKind::Persistent if layout != Layout::Exclusive => {
                Pool::new(Layout::Compact, &limits)
            }
            PoolKind::Persistent | PoolKind::Dedicated => Pool::dedicated(&limits),
            PoolKind::Uniform | PoolKind::Upload | PoolKind::Readback => {
                Pool::new(Layout::Exclusive, &limits)
            }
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
    pub(crate) fn range(&self, slot: u32) -> Result<StorageRange> {
        let record = self.core.table.record(slot);
        match (self.pools.get(record.pool), record.block) {
            (Some(pool), Some(block)) => Ok(pool.range(block)),
            _ => Err(Error::Empty),
        }
    }

    /// An allocation's driver allocation and its offset there, or zeros if it is empty.
    pub(crate) fn position(&self, slot: u32) -> (u64, u64) {
        self.range(slot).map_or((0, 0), |range| self.core.position(range))
    }

    /// Refuses a use that a mapping excludes, or a read of what failed.
    #[inline]
    pub(crate) fn check_use(&mut self, inbox: &Inbox, slot: u32, write: bool) -> Result<()> {
        if !self.core.table.record(slot).has(flag::GUARDED) {
            return Ok(());
        }
        self.take_in(inbox);
        let Some(extras) = self.core.table.extras(slot) else { return Ok(()) };
        match &extras.failure {
            _ if extras.mappings > 0 && (write || extras.mapped_mut) => Err(Error::Mapped),
            Some(reason) if !write => Err(Error::Failed(reason.clone())),
            _ => Ok(()),
        }
    }

    /// Walks every allocation and every pool.
    pub(crate) fn check_invariants(&self) {
        self.pools.0.iter().flatten().for_each(Pool::check_invariants);
        let mut live = 0;
        for (slot, record) in self.core.table.live() {
            live += if record.pool.is_staging() { 0 } else { record.size };
            if let Ok(range) = self.range(slot) {
                assert!(
                    range.size >= record.size
                        && self.core.pages.get(range.page).pool == record.pool
                );
                assert!(
                    self.core.busy.within(range).next().is_none(),
                    "a live range is also freed"
                );
            }
        }
        assert_eq!(live, self.core.totals.live.bytes);
        let held: u64 = self.core.pages.budgeted().iter().map(|(_, size)| size).sum();
        assert_eq!(held, self.core.pages.account(PoolKind::Device).reserved);
    }
}

impl<S: Storage> Core<S> {
    pub(crate) fn position(&self, range: StorageRange) -> (u64, u64) {
        let page = self.pages.get(range.page);
        (page.number, page.base + range.offset)
    }

    /// Remembers a range that has just lost its owner, if work may still touch it.
    pub(crate) fn note_freed(&mut self, range: StorageRange, mut stamps: Stamps) {
        stamps.retain(|point| self.streams.status(point) != Status::Passed);
        let moves =
            matches!(self.pages.get(range.page).pool, PoolKind::Device | PoolKind::Persistent);
        self.busy.insert(range, stamps, self.config.poison && moves);
    }

    /// Gives a new allocation the stamps of the range that it took.
    pub(crate) fn inherit(&mut self, slot: u32, mut stamps: Stamps) {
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
    pub(crate) fn note_moved(&mut self, slot: u32, target: StorageRange) {
        let (page, offset) = self.position(target);
        let record = self.table.record_mut(slot);
        record.generation = self.generations.current();
        self.generations.log(record.id);
        self.totals.moves += 1;
        self.totals.moved_bytes = self.totals.moved_bytes.saturating_add(record.size);
        self.events.emit(record.pool, || Event::Moved { id: record.id, page, offset });
    }
}
