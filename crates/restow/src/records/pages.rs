//! The manager's pages, and the account of what they take from the driver.
//!
//! Pools name a page by its row here, so that it can exist before it has memory, and stay after its
//! pool has let it go while unfinished work still touches it.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use hashbrown::HashMap;
use restow_storage::{PageId, StorageRange};
use slab::Slab;

use super::events::Events;
use super::stamps::Stamps;
use crate::Event;
use crate::pool_kind::{Cap, PoolKind};

/// A page with memory behind it.
#[derive(Debug)]
pub(crate) struct Backed<B> {
    pub(crate) id: PageId,
    pub(crate) buffer: B,
    pub(crate) address: Option<u64>,
}

#[derive(Debug)]
pub(crate) struct Page<B> {
    pub(crate) pool: PoolKind,
    /// The number of its driver allocation, and its offset there.
    pub(crate) number: u64,
    pub(crate) base: u64,
    pub(crate) guards: u32,
    pub(crate) size: u64,
    pub(crate) backed: Option<Backed<B>>,
    /// The pieces of an arena, and how many of them have memory.
    pub(crate) pieces: Option<(Vec<u64>, usize)>,
}

#[derive(Debug)]
struct DriverAllocation {
    pool: PoolKind,
    size: u64,
    pages: u64,
    /// The back end's name for it.
    backing: Option<u64>,
}

/// The pieces and the views of the stable layout's spans.
#[derive(Debug, Default)]
pub(crate) struct Spans {
    /// The size of each piece, by its span's number and its offset.
    pub(crate) pieces: BTreeMap<(u64, u64), u64>,
    /// The work that has gone through each view.
    pub(crate) view_stamps: HashMap<PageId, Stamps>,
    /// How often a piece was mapped at an address.
    pub(crate) mappings: u64,
}

/// What is held from the driver under one cap.
#[derive(Debug, Default)]
pub(crate) struct Account {
    pub(crate) cap: Option<u64>,
    pub(crate) reserved: u64,
    pub(crate) peak: u64,
    pub(crate) allocations: u64,
    pub(crate) bytes: u64,
}

impl Account {
    pub(crate) fn room(&self) -> u64 {
        self.cap.unwrap_or(u64::MAX).saturating_sub(self.reserved)
    }
}

#[derive(Debug)]
pub(crate) struct Pages<B> {
    rows: Slab<Page<B>>,
    /// By number.
    drivers: HashMap<u64, DriverAllocation>,
    numbers: HashMap<u64, u64>,
    next_number: u64,
    /// Pages that no pool has any more, with the stamps that keep each from the driver.
    pub(crate) retiring: Vec<(PageId, Stamps)>,
    accounts: [Account; Cap::COUNT],
    /// The sizes of each pool's pages, now and at most.
    pub(crate) by_pool: [(u64, u64); PoolKind::ALL.len()],
}

impl<B> Pages<B> {
    pub(crate) fn new(budget: Option<u64>, staging_cap: u64) -> Self {
        let (rows, drivers, numbers, retiring, by_pool) = Default::default();
        let accounts =
            [budget, Some(staging_cap), None].map(|cap| Account { cap, ..Account::default() });
        Self { rows, drivers, numbers, next_number: 0, retiring, accounts, by_pool }
    }

    #[inline]
    pub(crate) fn get(&self, page: PageId) -> &Page<B> {
        self.rows.get(page.0 as usize).expect("pools name only pages that exist")
    }

    pub(crate) fn get_mut(&mut self, page: PageId) -> &mut Page<B> {
        self.rows.get_mut(page.0 as usize).expect("pools name only pages that exist")
    }

    pub(crate) fn pieces_mut(&mut self, arena: PageId) -> &mut (Vec<u64>, usize) {
        self.get_mut(arena).pieces.as_mut().expect("it is an arena")
    }

    /// The memory behind a page, if all of it has some.
    #[inline]
    pub(crate) fn backed(&self, page: PageId) -> Option<&Backed<B>> {
        let page = self.get(page);
        page.backed
            .as_ref()
            .filter(|_| page.pieces.as_ref().is_none_or(|(all, backed)| *backed == all.len()))
    }

    /// The back end's name for a page, if any of it has memory.
    pub(crate) fn locate(&self, page: PageId) -> Option<PageId> {
        self.get(page).backed.as_ref().map(|backed| backed.id)
    }

    pub(crate) fn account(&self, pool: PoolKind) -> &Account {
        &self.accounts[pool.cap() as usize]
    }

    /// The sizes of the pages of all the pools that the budget covers.
    pub(crate) fn in_budgeted_pools(&self) -> u64 {
        let budgeted = PoolKind::ALL.into_iter().filter(|pool| pool.cap() == Cap::Budget);
        budgeted.map(|pool| self.by_pool[pool as usize].0).sum()
    }

    pub(crate) fn account_mut(&mut self, pool: PoolKind) -> &mut Account {
        &mut self.accounts[pool.cap() as usize]
    }

    /// The retiring pages that count against the same cap as `pool`.
    pub(crate) fn retiring_beside(&self, pool: PoolKind) -> impl Iterator<Item = (u64, &Stamps)> {
        let pages = self.retiring.iter().map(|(page, stamps)| (self.get(*page), stamps));
        pages.filter(move |(page, _)| page.pool.cap() == pool.cap()).map(|(p, s)| (p.size, s))
    }

    /// All the work that keeps retiring pages from the driver.
    pub(crate) fn retiring_stamps(&self) -> Stamps {
        Stamps::after(self.retiring.iter().map(|(_, stamps)| stamps))
    }

    pub(crate) fn unbacked_bytes(&self) -> u64 {
        let unbacked = |page: &Page<B>| match &page.pieces {
            Some((pieces, backed)) => pieces[*backed..].iter().sum(),
            None if page.backed.is_some() => 0,
            None => page.size,
        };
        self.rows.iter().map(|(_, page)| unbacked(page)).sum()
    }

    /// The number and size of each driver allocation under the budget, oldest first.
    pub(crate) fn budgeted(&self) -> Vec<(u64, u64)> {
        let budgeted = self.drivers.iter().filter(|(_, driver)| driver.pool.cap() == Cap::Budget);
        let mut all: Vec<_> = budgeted.map(|(&number, driver)| (number, driver.size)).collect();
        all.sort_unstable();
        all
    }

    /// Forgets all pages, and returns the back end's names of those that have memory.
    pub(crate) fn drain(&mut self) -> impl Iterator<Item = PageId> {
        self.rows.drain().filter_map(|page| Some(page.backed?.id))
    }

    /// Whether any page lies in the driver allocation that the back end calls `backing`.
    pub(crate) fn has_backing(&self, backing: u64) -> bool {
        self.numbers.contains_key(&backing)
    }

    /// A row for a page of size 0, in the driver allocation that the back end calls `backing`.
    pub(crate) fn insert(&mut self, pool: PoolKind, backing: Option<u64>) -> PageId {
        let shared = backing.and_then(|backing| self.numbers.get(&backing).copied());
        let number = shared.unwrap_or(self.next_number);
        self.next_number += u64::from(shared.is_none());
        self.numbers.extend(backing.map(|backing| (backing, number)));
        let new = DriverAllocation { pool, size: 0, pages: 0, backing };
        self.drivers.entry(number).or_insert(new).pages += 1;
        let page = Page { pool, number, base: 0, guards: 0, size: 0, backed: None, pieces: None };
        PageId(self.rows.insert(page) as u64)
    }

    /// Forgets a page, and with the last of its pages the driver allocation.
    pub(crate) fn remove(&mut self, page: PageId, events: &mut Events) {
        self.resize(page, 0);
        let number = self.get(page).number;
        if let Some(driver) = self.drivers.get_mut(&number) {
            driver.pages -= 1;
            if driver.pages == 0 {
                let all = StorageRange::new(page, 0, driver.size);
                self.refund(all, events);
                let backing = self.drivers.remove(&number).and_then(|driver| driver.backing);
                backing.map(|backing| self.numbers.remove(&backing));
            }
        }
        self.rows.remove(page.0 as usize);
    }

    pub(crate) fn resize(&mut self, page: PageId, size: u64) {
        let page = self.get_mut(page);
        let (pool, old) = (page.pool, core::mem::replace(&mut page.size, size));
        let (now, peak) = &mut self.by_pool[pool as usize];
        *now = *now - old + size;
        *peak = (*peak).max(*now);
    }

    /// Counts a range of a page's driver allocation, by its offset there, as taken from the driver.
    pub(crate) fn charge(&mut self, range: StorageRange, events: &mut Events) {
        let StorageRange { offset, size, .. } = range;
        let Page { pool, number, .. } = *self.get(range.page);
        self.drivers.entry(number).and_modify(|driver| driver.size += size);
        events.emit(pool, || Event::Backed { page: number, offset, size });
        let account = self.account_mut(pool);
        account.reserved += size;
        account.peak = account.peak.max(account.reserved);
        account.allocations += 1;
        account.bytes = account.bytes.saturating_add(size);
    }

    /// Counts such a range as given back.
    pub(crate) fn refund(&mut self, range: StorageRange, events: &mut Events) {
        let StorageRange { offset, size, .. } = range;
        let Page { pool, number, .. } = *self.get(range.page);
        if size > 0 {
            self.drivers.entry(number).and_modify(|driver| driver.size -= size);
            events.emit(pool, || Event::Unbacked { page: number, offset, size });
            self.account_mut(pool).reserved -= size;
        }
    }
}
