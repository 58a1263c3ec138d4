//! The manager's pages, and the account of what they take from the driver.
//!
//! Pools name a page by its row here, so that it can exist before it has memory, and stay after its
//! pool has let it go while unfinished work still touches it.

use alloc::vec::Vec;

use hashbrown::HashMap;
use restow_pools::Layout;
use restow_storage::{Memory, PageId, PageRequest, Storage, StorageError, StorageRange};
use slab::Slab;

use super::stamps::Stamps;
use super::{Core, Events};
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
    size: u64,
    backed: Option<Backed<B>>,
    /// The pieces of an arena, and how many of them have memory.
    pieces: Option<(Vec<u64>, usize)>,
    /// False while any of it has no memory.
    complete: bool,
}

#[derive(Debug)]
struct DriverAllocation {
    pool: PoolKind,
    size: u64,
    pages: u64,
    /// The back end's name for it.
    backing: Option<u64>,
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

    /// The memory behind a page, if all of it has some.
    #[inline]
    pub(crate) fn backed(&self, page: PageId) -> Option<&Backed<B>> {
        let page = self.get(page);
        page.backed.as_ref().filter(|_| page.complete)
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
        let mut all = Stamps::default();
        self.retiring.iter().for_each(|(_, stamps)| all.inherit(stamps));
        all
    }

    pub(crate) fn unbacked_bytes(&self) -> u64 {
        let unbacked = |page: &Page<B>| match &page.pieces {
            Some((pieces, backed)) => pieces[*backed..].iter().sum(),
            None => {
                if page.complete {
                    0
                } else {
                    page.size
                }
            }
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

    /// The back end's names of all pages.
    pub(crate) fn all_backed(&self) -> impl Iterator<Item = PageId> {
        self.rows.iter().filter_map(|(_, page)| Some(page.backed.as_ref()?.id))
    }

    /// A row for a page of size 0, in the driver allocation that the back end calls `backing`.
    fn insert(&mut self, pool: PoolKind, backing: Option<u64>) -> PageId {
        let shared = backing.and_then(|backing| self.numbers.get(&backing).copied());
        let number = shared.unwrap_or(self.next_number);
        self.next_number += u64::from(shared.is_none());
        self.numbers.extend(backing.map(|backing| (backing, number)));
        self.drivers
            .entry(number)
            .or_insert(DriverAllocation { pool, size: 0, pages: 0, backing })
            .pages += 1;
        let (backed, pieces) = (None, None);
        let page =
            Page { pool, number, base: 0, guards: 0, size: 0, backed, pieces, complete: false };
        let row = self.rows.insert(page);
        PageId(row as u64)
    }

    fn resize(&mut self, page: PageId, size: u64) {
        let page = self.get_mut(page);
        let (pool, old) = (page.pool, core::mem::replace(&mut page.size, size));
        let (now, peak) = &mut self.by_pool[pool as usize];
        *now = *now - old + size;
        *peak = (*peak).max(*now);
    }

    /// Counts `size` more bytes at the end of a page's driver allocation.
    fn charge(&mut self, page: PageId, size: u64, events: &mut Events) {
        self.charge_at(page, None, size, events);
    }

    pub(super) fn charge_piece(&mut self, piece: StorageRange, events: &mut Events) {
        self.resize(piece.page, self.get(piece.page).size + piece.size);
        self.charge_at(piece.page, Some(piece.offset), piece.size, events);
    }

    pub(super) fn refund_piece(&mut self, piece: StorageRange, events: &mut Events) {
        let StorageRange { page, offset, size } = piece;
        let Page { pool, number, size: held, .. } = *self.get(page);
        self.resize(page, held - size);
        self.drivers.entry(number).and_modify(|driver| driver.size -= size);
        events.emit(pool, || Event::Unbacked { page: number, offset, size });
        self.account_mut(pool).reserved -= size;
    }

    fn charge_at(&mut self, page: PageId, offset: Option<u64>, size: u64, events: &mut Events) {
        let Page { pool, number, .. } = *self.get(page);
        let Some(driver) = self.drivers.get_mut(&number) else { return };
        events.emit(pool, || Event::Backed {
            page: number,
            offset: offset.unwrap_or(driver.size),
            size,
        });
        driver.size += size;
        let account = self.account_mut(pool);
        account.reserved += size;
        account.peak = account.peak.max(account.reserved);
        account.allocations += 1;
        account.bytes = account.bytes.saturating_add(size);
    }

    /// Stops counting a page's driver allocation from `offset` on.
    fn refund(&mut self, page: PageId, offset: u64, events: &mut Events) {
        let Page { pool, number, .. } = *self.get(page);
        let Some(driver) = self.drivers.get_mut(&number).filter(|driver| driver.size > offset)
        else {
            return;
        };
        let size = core::mem::replace(&mut driver.size, offset) - offset;
        events.emit(pool, || Event::Unbacked { page: number, offset, size });
        self.account_mut(pool).reserved -= size;
    }
}

impl<S: Storage> Core<S> {
    fn is_lazy(&self, pool: PoolKind) -> bool {
        self.config.lazy && pool.memory() == Memory::Device
    }

    fn attach(&mut self, page: PageId, id: PageId) -> Result<(), StorageError> {
        let buffer =
            self.storage.buffer(id).ok_or(StorageError::Invalid("a new page has no buffer"))?;
        self.pages.get_mut(page).backed =
            Some(Backed { id, buffer, address: self.storage.device_address(id) });
        Ok(())
    }

    /// The driver's estimate of how much more a pool may take, where that limits it.
    pub(super) fn estimate_for(&self, pool: PoolKind) -> u64 {
        let applies =
            pool.memory() == Memory::Device && !self.config.lazy && !self.ignores_estimate;
        applies.then(|| self.storage.headroom()).flatten().unwrap_or(u64::MAX)
    }

    /// Whether a budget was set that leaves more room than the driver says it has.
    pub(super) fn budget_passes_estimate(&self, pool: PoolKind) -> bool {
        let account = self.pages.account(pool);
        account.cap.is_some() && self.estimate_for(pool) < account.room()
    }

    /// How much more device memory can be had, as far as is known.
    pub(super) fn room_on_device(&self) -> u64 {
        self.pages.account(PoolKind::Device).room().min(self.estimate_for(PoolKind::Device))
    }

    /// A page within the pool's cap.
    pub(crate) fn add_page(&mut self, pool: PoolKind, size: u64) -> Result<PageId, StorageError> {
        self.add_page_of(pool, pool.memory(), size)
    }

    pub(super) fn add_page_of(
        &mut self,
        pool: PoolKind,
        memory: Memory,
        size: u64,
    ) -> Result<PageId, StorageError> {
        let mut request = PageRequest::new(size, memory);
        // A page of another kind is a relay, for which the cap has left room.
        if memory == pool.memory() {
            request.room = self.pages.account(pool).room().min(self.estimate_for(pool));
        }
        let exclusive = pool == PoolKind::Device && self.config.layout == Layout::Exclusive;
        // A driver allocation counts against one cap, so the host pool shares none with staging.
        request.may_share = exclusive || (memory != Memory::Device && pool != PoolKind::Host);
        let lazy = self.is_lazy(pool);
        if size > request.room && (lazy || !request.may_share) {
            return Err(StorageError::OutOfMemory);
        }
        let made =
            if lazy { None } else { Some(self.streams.note(self.storage.allocate(&request))?) };
        let is_new = made.is_none_or(|made| !self.pages.numbers.contains_key(&made.backing.id));
        let page = self.pages.insert(pool, made.map(|made| made.backing.id));
        self.pages.resize(page, size);
        if is_new {
            self.pages.charge(page, made.map_or(size, |made| made.backing.size), &mut self.events);
        }
        if let Some(made) = made {
            self.attach(page, made.id).inspect_err(|_| self.release_page(page))?;
            let record = self.pages.get_mut(page);
            (record.base, record.complete) = (made.backing.offset, true);
        }
        Ok(page)
    }

    /// A page for a span or a view that the back end has made. Its size counts only a span's pieces.
    pub(super) fn add_addresses(&mut self, id: PageId) -> Result<PageId, StorageError> {
        let page = self.pages.insert(PoolKind::Device, None);
        self.attach(page, id).inspect_err(|_| self.release_page(page))?;
        self.pages.get_mut(page).complete = true;
        Ok(page)
    }

    pub(crate) fn add_arena(&mut self, pool: PoolKind) -> PageId {
        let page = self.pages.insert(pool, None);
        self.pages.get_mut(page).pieces = Some((Vec::new(), 0));
        page
    }

    pub(crate) fn grow_arena(&mut self, page: PageId, added: &[u64]) -> Result<(), StorageError> {
        let Page { pool, size, complete, .. } = *self.pages.get(page);
        let bytes: u64 = added.iter().sum();
        if bytes > self.pages.account(pool).room() {
            return Err(StorageError::OutOfMemory);
        }
        let record = self.pages.get_mut(page);
        record.complete = false;
        record.pieces.iter_mut().for_each(|(pieces, _)| pieces.extend(added));
        if !self.is_lazy(pool) {
            self.back(page).inspect_err(|_| {
                let record = self.pages.get_mut(page);
                record.complete = complete;
                record.pieces.iter_mut().for_each(|(pieces, backed)| pieces.truncate(*backed));
            })?;
        }
        self.pages.resize(page, size + bytes);
        added.iter().for_each(|&piece| self.pages.charge(page, piece, &mut self.events));
        Ok(())
    }

    /// Cuts an arena whose end no unfinished work touches.
    pub(crate) fn shrink_arena(&mut self, page: PageId, size: u64) -> Result<(), StorageError> {
        let id = self.pages.locate(page);
        let Some((pieces, backed)) = &mut self.pages.get_mut(page).pieces else { return Ok(()) };
        let starts = pieces.iter().scan(0, |at, piece| Some(core::mem::replace(at, *at + piece)));
        let keep = starts.take_while(|&start| start < size).count();
        if let Some(id) = id.filter(|_| keep < *backed) {
            self.streams.note(self.storage.shrink(id, size))?;
            *backed = keep;
        }
        pieces.truncate(keep);
        self.pages.resize(page, size);
        self.pages.refund(page, size, &mut self.events);
        Ok(())
    }

    /// Puts memory behind all of a page, and returns the back end's name for it.
    pub(crate) fn back(&mut self, page: PageId) -> Result<PageId, StorageError> {
        if let Some(backed) = self.pages.backed(page) {
            return Ok(backed.id);
        }
        let record = self.pages.get(page);
        let id = match self.pages.locate(page) {
            Some(id) => id,
            None => {
                let made = match record.pieces {
                    Some(_) => self.storage.create_arena(),
                    None => {
                        self.storage.allocate(&PageRequest::new(record.size, record.pool.memory()))
                    }
                };
                let id = self.streams.note(made)?.id;
                self.attach(page, id)?;
                id
            }
        };
        let record = self.pages.get_mut(page);
        if let Some((pieces, backed)) =
            record.pieces.as_mut().filter(|(pieces, backed)| *backed < pieces.len())
        {
            self.streams.note(self.storage.grow(id, &pieces[*backed..]))?;
            *backed = pieces.len();
        }
        record.complete = true;
        Ok(id)
    }

    /// A range in the back end's terms, with memory behind it.
    pub(crate) fn backed_range(
        &mut self,
        range: StorageRange,
    ) -> Result<StorageRange, StorageError> {
        Ok(StorageRange { page: self.back(range.page)?, ..range })
    }

    /// Releases a page now, or once the work on its freed ranges has passed.
    pub(crate) fn retire_page(&mut self, page: PageId) {
        let freed = self.busy.take(StorageRange::new(page, 0, u64::MAX));
        let stamps = self.spans.view_stamps.remove(&page).unwrap_or(freed);
        if self.streams.have_passed(&stamps) {
            self.release_page(page);
        } else {
            self.pages.retiring.push((page, stamps));
        }
    }

    /// Releases the retiring pages whose work is known to have passed.
    pub(crate) fn release_retired(&mut self) {
        let passed =
            self.pages.retiring.extract_if(.., |(_, stamps)| self.streams.have_passed(stamps));
        for (page, _) in passed.collect::<Vec<_>>() {
            self.release_page(page);
        }
    }

    /// Blocks, with the lock held, until the retiring pages that no open batch holds are released.
    pub(super) fn wait_for_retiring(&mut self) -> Result<(), StorageError> {
        self.streams.wait_for(self.pages.retiring_stamps().uses())?;
        self.release_retired();
        Ok(())
    }

    fn release_page(&mut self, page: PageId) {
        if let Some(id) = self.pages.locate(page) {
            self.storage.release(id);
        }
        self.pages.resize(page, 0);
        let number = self.pages.get(page).number;
        if let Some(driver) = self.pages.drivers.get_mut(&number) {
            driver.pages -= 1;
            if driver.pages == 0 {
                self.pages.refund(page, 0, &mut self.events);
                let backing = self.pages.drivers.remove(&number).and_then(|driver| driver.backing);
                backing.map(|backing| self.pages.numbers.remove(&backing));
            }
        }
        self.pages.rows.remove(page.0 as usize);
        // The driver may give the buffer's name to another.
        self.generations.advance();
    }
}
