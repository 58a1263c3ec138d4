//! The manager's pools, and the layout of each.

use alloc::boxed::Box;

use restow_pools::{Layout, Pool};
use restow_storage::{Limits, Memory};

use crate::Config;
use crate::error::Result;
use crate::pool_kind::{Cap, PoolKind};

/// Persistent allocations leave no holes, so more slack would be room that the churn cannot use.
const PERSISTENT_SLACK: f64 = 0.01;
/// Host pages are slow to get, so the host pool asks for them well ahead of its need.
const HOST_SLACK: f64 = 0.25;
/// Pinning host memory takes about 0.6 s a GiB, so one page of this size keeps a call waiting for 0.15 s.
const LARGEST_HOST_PAGE: u64 = 256 << 20;

/// Each pool is made when it is first asked for memory.
#[derive(Default)]
pub(crate) struct Pools([Option<Box<Pool>>; PoolKind::ALL.len()]);

impl Pools {
    #[inline]
    pub(crate) fn get(&self, kind: PoolKind) -> Option<&Pool> {
        self.0[kind as usize].as_deref()
    }

    /// A pool that is known to have been made.
    #[inline]
    pub(crate) fn of(&mut self, kind: PoolKind) -> &mut Pool {
        self.0[kind as usize].as_mut().expect("the pool has been made")
    }

    /// The pool of transient device memory, which is made with the manager.
    pub(crate) fn device(&self) -> &Pool {
        self.get(PoolKind::Device).expect("the pool is not lent")
    }

    /// The bytes that a pool holds and no block uses.
    pub(crate) fn idle_bytes(&self, kind: PoolKind) -> u64 {
        self.get(kind).map_or(0, |pool| pool.reserved_bytes() - pool.used_bytes())
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = (PoolKind, &Pool)> {
        PoolKind::ALL.into_iter().filter_map(|kind| Some((kind, self.get(kind)?)))
    }

    pub(crate) fn kinds(&self) -> impl Iterator<Item = PoolKind> + use<> {
        PoolKind::ALL.map(|kind| self.get(kind).map(|_| kind)).into_iter().flatten()
    }

    /// The pools that count against the budget.
    pub(crate) fn budgeted(&self) -> impl Iterator<Item = (PoolKind, &Pool)> {
        self.all().filter(|(kind, _)| kind.cap() == Cap::Budget)
    }

    /// Takes a pool out, so that it can be called with the other records as its host.
    pub(crate) fn take(&mut self, kind: PoolKind) -> Box<Pool> {
        self.0[kind as usize].take().expect("the pool has been made")
    }

    pub(crate) fn put_back(&mut self, kind: PoolKind, pool: Box<Pool>) {
        self.0[kind as usize] = Some(pool);
    }

    /// The pool of this kind, which is made if need be.
    #[inline]
    pub(crate) fn make(
        &mut self,
        kind: PoolKind,
        config: &Config,
        limits: &Limits,
    ) -> Result<&mut Pool> {
        match &mut self.0[kind as usize] {
            Some(pool) => Ok(pool),
            vacant => Ok(vacant.insert(new_pool(kind, config, limits.clone())?)),
        }
    }
}

#[cold]
fn new_pool(kind: PoolKind, config: &Config, mut limits: Limits) -> Result<Box<Pool>> {
    let largest_page = match kind.cap() {
        Cap::Budget => u64::MAX,
        Cap::Staging => config.staging_cap,
        Cap::Host => LARGEST_HOST_PAGE.max(limits.min_page_size),
    };
    limits.max_page_size = limits.max_page_size.min(largest_page);
    if kind.memory() != Memory::Device {
        (limits.page_granularity, limits.arena) = (1, None);
    }
    let mut pool = match kind {
        PoolKind::Device => Pool::new(config.layout, &limits),
        PoolKind::Persistent if config.layout == Layout::Exclusive => Pool::dedicated(&limits),
        PoolKind::Dedicated => Pool::dedicated(&limits),
        PoolKind::Readback | PoolKind::Host if !limits.plain_readback => {
            Pool::new(Layout::Exclusive, &limits)
        }
        PoolKind::Persistent | PoolKind::Host => Pool::new(Layout::Compact, &limits),
        PoolKind::Uniform | PoolKind::Upload | PoolKind::Readback => Pool::for_mapping(&limits),
    }?;
    let slack = match kind {
        PoolKind::Persistent => Some(PERSISTENT_SLACK),
        PoolKind::Host => Some(HOST_SLACK),
        _ => config.slack,
    };
    slack.into_iter().for_each(|slack| pool.set_slack(slack));
    Ok(Box::new(pool))
}
