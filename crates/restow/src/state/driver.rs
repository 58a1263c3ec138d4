//! Gets the memory of pages and arenas from the back end, and gives it back once no work touches it.

use alloc::vec::Vec;

use restow_pools::Layout;
use restow_storage::{Memory, PageId, PageRequest, Storage, StorageError, StorageRange};

use super::Core;
use super::pages::{Backed, Page};
use crate::PoolKind;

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
        let is_new = made.is_none_or(|made| !self.pages.has_backing(made.backing.id));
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
        self.pages.remove(page, &mut self.events);
        // The driver may give the buffer's name to another.
        self.generations.advance();
    }
}
