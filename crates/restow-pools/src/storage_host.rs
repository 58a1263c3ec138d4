//! The plain [`Host`], for using pools without the manager: pages straight from a back end, and moves
//! that block until they are done.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::fmt;
use core::time::Duration;

use restow_relocation::{Landed, Move, Relocation};
use restow_storage::{CopyQueue, Memory, PageId, PageRequest, Storage, StorageError, StorageRange};

use crate::host::{Host, Moves, PoolWatch};

/// Far longer than any copy of a whole device takes.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Gives pools device memory from a back end, under one budget.
///
/// Free a block, or drop its pool, only when no unfinished work touches the block. The pages of a
/// dropped pool go back to the driver when any pool next needs the host, or at
/// [`release_dropped_pools`](Self::release_dropped_pools).
pub struct StorageHost<S: Storage> {
    storage: S,
    queue: Option<Box<dyn CopyQueue<S> + Send>>,
    budget: u64,
    /// The sum of the pages of all tenants.
    held: u64,
    /// The pool whose call is being served comes last.
    tenants: Vec<Tenant>,
}

/// A pool that has used the host.
struct Tenant {
    pool: PoolWatch,
    /// The bytes that the driver took for each page, arena, span and view.
    pages: BTreeMap<PageId, u64>,
    /// Whether a copy that failed may still be running. The pages then stay until the back end goes.
    is_in_doubt: bool,
}

impl<S: Storage> StorageHost<S> {
    /// A host with no budget. Pools move nothing through it, unless it is [lent a queue](Self::moving).
    pub fn new(storage: S) -> Self {
        Self { storage, queue: None, budget: u64::MAX, held: 0, tenants: Vec::new() }
    }

    /// Caps the bytes that all pools together take from the driver.
    pub fn with_budget(self, budget: u64) -> Self {
        Self { budget, ..self }
    }

    /// Lets pools move blocks through `queue` in every call, and reports no moves. This suits a caller
    /// that asks for a block's [range](crate::Pool::range) at each use.
    pub fn with_queue(self, queue: impl CopyQueue<S> + Send + 'static) -> Self {
        Self { queue: Some(Box::new(queue)), ..self }
    }

    /// A host for one or more calls, in which pools may move blocks through `queue`. It lists the moves.
    pub fn moving<'a>(&'a mut self, queue: &'a mut dyn CopyQueue<S>) -> MovingHost<'a, S> {
        MovingHost { host: self, queue, moved: Vec::new() }
    }

    /// The back end, whose names for pages the pools' ranges carry.
    pub fn storage(&mut self) -> &mut S {
        &mut self.storage
    }

    /// The bytes that all pools together have from the driver.
    pub fn held_bytes(&self) -> u64 {
        self.held
    }

    /// Gives the pages of the pools that have been dropped back to the driver.
    pub fn release_dropped_pools(&mut self) {
        let is_gone = |tenant: &mut Tenant| tenant.pool.is_dropped() && !tenant.is_in_doubt;
        for tenant in self.tenants.extract_if(.., is_gone) {
            // The newest first, so that views go before the spans that they show.
            for (page, bytes) in tenant.pages.into_iter().rev() {
                self.storage.release(page);
                self.held -= bytes;
            }
        }
    }

    fn room(&self) -> u64 {
        self.budget.saturating_sub(self.held)
    }

    /// Changes the bytes that are counted for a page of the pool that is being served.
    fn count(&mut self, page: PageId, added: u64, removed: u64) -> PageId {
        self.held = self.held + added - removed;
        if let Some(tenant) = self.tenants.last_mut() {
            let bytes = tenant.pages.entry(page).or_default();
            *bytes = *bytes + added - removed;
        }
        page
    }

    fn add_memory(
        &mut self,
        page: PageId,
        bytes: u64,
        add: impl FnOnce(&mut S) -> Result<(), StorageError>,
    ) -> Result<(), StorageError> {
        if bytes > self.room() {
            return Err(StorageError::OutOfMemory);
        }
        add(&mut self.storage)?;
        self.count(page, bytes, 0);
        Ok(())
    }

    /// Runs a plan to its end, and appends the moves that take effect to `moved`.
    fn copy(
        &mut self,
        plan: Relocation,
        queue: &mut dyn CopyQueue<S>,
        moved: &mut Vec<Move>,
    ) -> Result<Option<Landed>, StorageError> {
        let (watch, is_slide, earlier) = (plan.watch(), plan.is_slide(), moved.len());
        moved.extend_from_slice(plan.moves());
        plan.copy(&self.storage, queue, TIMEOUT).map(Some).inspect_err(|_| {
            if let Some(tenant) = self.tenants.last_mut() {
                tenant.is_in_doubt |= watch.was_started();
            }
            // A slide overwrites its sources, so it takes effect as soon as it has started.
            if !(is_slide && watch.was_started()) {
                moved.truncate(earlier);
            }
        })
    }
}

impl<S: Storage> Host for StorageHost<S> {
    fn serve(&mut self, pool: &PoolWatch) {
        self.release_dropped_pools();
        let known = self.tenants.iter().position(|tenant| tenant.pool == *pool);
        let tenant = match known {
            Some(at) => self.tenants.remove(at),
            None => Tenant { pool: pool.clone(), pages: BTreeMap::new(), is_in_doubt: false },
        };
        self.tenants.push(tenant);
    }

    fn limit(&mut self, held: u64) -> u64 {
        held.saturating_add(self.room().min(self.storage.headroom().unwrap_or(u64::MAX)))
    }

    fn allocate(&mut self, size: u64) -> Result<PageId, StorageError> {
        let mut request = PageRequest::new(size, Memory::Device);
        request.room = self.room();
        let page = self.storage.allocate(&request)?;
        Ok(self.count(page.id, page.backing.size, 0))
    }

    fn release(&mut self, page: PageId, size: u64) {
        self.storage.release(page);
        let counted = self.tenants.last_mut().and_then(|tenant| tenant.pages.remove(&page));
        self.held -= counted.unwrap_or(size);
    }

    fn create_arena(&mut self) -> Result<PageId, StorageError> {
        self.storage.create_arena().map(|page| self.count(page.id, 0, 0))
    }

    fn grow(&mut self, arena: PageId, pieces: &[u64]) -> Result<(), StorageError> {
        self.add_memory(arena, pieces.iter().sum(), |storage| storage.grow(arena, pieces))
    }

    fn shrink(&mut self, arena: PageId, old: u64, new: u64) -> Result<bool, StorageError> {
        self.storage.shrink(arena, new)?;
        self.count(arena, 0, old - new);
        Ok(true)
    }

    fn create_span(&mut self) -> Result<PageId, StorageError> {
        self.storage.create_span().map(|page| self.count(page.id, 0, 0))
    }

    fn add_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        self.add_memory(piece.page, piece.size, |storage| storage.add_piece(piece))
    }

    fn remove_piece(&mut self, piece: StorageRange) -> Result<bool, StorageError> {
        self.storage.remove_piece(piece)?;
        self.count(piece.page, 0, piece.size);
        Ok(true)
    }

    fn create_view(&mut self, pieces: &[StorageRange]) -> Result<PageId, StorageError> {
        self.storage.create_view(pieces).map(|page| self.count(page.id, 0, 0))
    }

    fn moves(&self) -> Moves {
        if self.queue.is_some() { Moves::Now } else { Moves::Never }
    }

    fn relocate(&mut self, plan: Relocation) -> Result<Option<Landed>, StorageError> {
        let mut queue =
            self.queue.take().ok_or(StorageError::Invalid("this host has no copy queue"))?;
        let landed = self.copy(plan, queue.as_mut(), &mut Vec::new());
        self.queue = Some(queue);
        landed
    }
}

impl<S: Storage> fmt::Debug for StorageHost<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("StorageHost");
        fields.field("budget", &self.budget).field("held", &self.held).finish_non_exhaustive()
    }
}

/// A [`StorageHost`] that has been [lent a copy queue](StorageHost::moving).
pub struct MovingHost<'a, S: Storage> {
    host: &'a mut StorageHost<S>,
    queue: &'a mut dyn CopyQueue<S>,
    moved: Vec<Move>,
}

impl<S: Storage> MovingHost<'_, S> {
    /// The moves that have taken effect, in order, also in calls that failed. A block that moved twice
    /// is listed twice. Each move names its block by the [owner](crate::Fit::owner) that you gave it.
    pub fn moved(&self) -> &[Move] {
        &self.moved
    }
}

impl<S: Storage> Host for MovingHost<'_, S> {
    fn serve(&mut self, pool: &PoolWatch) {
        self.host.serve(pool);
    }

    fn limit(&mut self, held: u64) -> u64 {
        self.host.limit(held)
    }

    fn allocate(&mut self, size: u64) -> Result<PageId, StorageError> {
        self.host.allocate(size)
    }

    fn release(&mut self, page: PageId, size: u64) {
        self.host.release(page, size);
    }

    fn create_arena(&mut self) -> Result<PageId, StorageError> {
        self.host.create_arena()
    }

    fn grow(&mut self, arena: PageId, pieces: &[u64]) -> Result<(), StorageError> {
        self.host.grow(arena, pieces)
    }

    fn shrink(&mut self, arena: PageId, old: u64, new: u64) -> Result<bool, StorageError> {
        self.host.shrink(arena, old, new)
    }

    fn create_span(&mut self) -> Result<PageId, StorageError> {
        self.host.create_span()
    }

    fn add_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        self.host.add_piece(piece)
    }

    fn remove_piece(&mut self, piece: StorageRange) -> Result<bool, StorageError> {
        self.host.remove_piece(piece)
    }

    fn create_view(&mut self, pieces: &[StorageRange]) -> Result<PageId, StorageError> {
        self.host.create_view(pieces)
    }

    fn moves(&self) -> Moves {
        Moves::Now
    }

    fn relocate(&mut self, plan: Relocation) -> Result<Option<Landed>, StorageError> {
        self.host.copy(plan, self.queue, &mut self.moved)
    }
}

impl<S: Storage> fmt::Debug for MovingHost<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("MovingHost");
        fields.field("host", &self.host).field("moved", &self.moved.len()).finish_non_exhaustive()
    }
}
