//! What a pool asks of the code around it: pages, a limit, and copies.

use alloc::boxed::Box;
use core::fmt;
use core::time::Duration;

use restow_relocation::{Landed, Relocation};
use restow_storage::{CopyQueue, Memory, PageId, PageRequest, Storage, StorageError, StorageRange};

const NO_SPANS: StorageError = StorageError::Unsupported("a host without spans");

/// The moves that a [`Host`] will take during one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Moves {
    /// None.
    Never,
    /// One plan of moves into free ranges, which it keeps and [commits](crate::Pool::commit) later.
    Deferred,
    /// Any, slides included, each landing before [`Host::relocate`] returns.
    Now,
}

/// Carries out a pool's decisions. It names the pages as it likes, and may put off backing one
/// with memory until it is first used.
///
/// It answers [`StorageError::OutOfMemory`] to refuse a page, and the pool then looks for another
/// way. Any other error ends the pool's call. After [`StorageError::WouldBlock`], the same call again
/// carries on.
pub trait Host {
    /// The most that the pool may hold, given that it holds `held` bytes now.
    fn limit(&mut self, held: u64) -> u64;

    /// A new page.
    ///
    /// # Errors
    /// As [`Storage::allocate`].
    fn allocate(&mut self, size: u64) -> Result<PageId, StorageError>;

    /// Takes back a page of `size` bytes that holds nothing.
    fn release(&mut self, page: PageId, size: u64);

    /// A new arena.
    ///
    /// # Errors
    /// As [`Storage::create_arena`].
    fn create_arena(&mut self) -> Result<PageId, StorageError>;

    /// Adds pieces to an arena.
    ///
    /// # Errors
    /// As [`Storage::grow`].
    fn grow(&mut self, arena: PageId, pieces: &[u64]) -> Result<(), StorageError>;

    /// Cuts an arena from `old` bytes to `new`. Returns false if it cannot yet.
    ///
    /// # Errors
    /// As [`Storage::shrink`].
    fn shrink(&mut self, arena: PageId, old: u64, new: u64) -> Result<bool, StorageError>;

    /// A new span.
    ///
    /// # Errors
    /// As [`Storage::create_span`].
    fn create_span(&mut self) -> Result<PageId, StorageError> {
        Err(NO_SPANS)
    }

    /// Puts a piece behind a range of a span.
    ///
    /// # Errors
    /// As [`Storage::add_piece`].
    fn add_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        let _ = piece;
        Err(NO_SPANS)
    }

    /// Takes back a piece that holds nothing. Returns false if it cannot yet.
    ///
    /// # Errors
    /// As [`Storage::remove_piece`].
    fn remove_piece(&mut self, piece: StorageRange) -> Result<bool, StorageError> {
        let _ = piece;
        Err(NO_SPANS)
    }

    /// A new view, which is [released](Self::release) as a page of size 0.
    ///
    /// # Errors
    /// As [`Storage::create_view`].
    fn create_view(&mut self, pieces: &[StorageRange]) -> Result<PageId, StorageError> {
        let _ = pieces;
        Err(NO_SPANS)
    }

    /// The moves that it will take.
    fn moves(&self) -> Moves;

    /// Carries out a plan, or keeps it and returns `None` if its moves are [`Moves::Deferred`].
    ///
    /// # Errors
    /// As [`Relocation::copy`].
    fn relocate(&mut self, plan: Relocation) -> Result<Option<Landed>, StorageError>;
}

/// The plain [`Host`]: device memory straight from a back end, and moves that block until done.
/// Its user frees a block only when no unfinished work touches it.
pub struct StorageHost<S: Storage> {
    storage: S,
    queue: Option<Box<dyn CopyQueue<S> + Send>>,
    budget: u64,
    held: u64,
}

impl<S: Storage> StorageHost<S> {
    /// Far longer than any copy of a whole device takes.
    const TIMEOUT: Duration = Duration::from_secs(60);

    /// A host with no budget, that never moves.
    pub fn new(storage: S) -> Self {
        Self { storage, queue: None, budget: u64::MAX, held: 0 }
    }

    /// Lets pools move, through `queue`.
    pub fn with_queue(self, queue: impl CopyQueue<S> + Send + 'static) -> Self {
        Self { queue: Some(Box::new(queue)), ..self }
    }

    /// Caps the sum of the sizes of all pages.
    pub fn with_budget(self, budget: u64) -> Self {
        Self { budget, ..self }
    }

    /// The back end, whose names for pages the pools' ranges carry.
    pub fn storage(&mut self) -> &mut S {
        &mut self.storage
    }

    fn charged<T>(
        &mut self,
        bytes: u64,
        call: impl FnOnce(&mut S) -> Result<T, StorageError>,
    ) -> Result<T, StorageError> {
        let held = self.held.checked_add(bytes).filter(|&held| held <= self.budget);
        let held = held.ok_or(StorageError::OutOfMemory)?;
        call(&mut self.storage).inspect(|_| self.held = held)
    }
}

impl<S: Storage> Host for StorageHost<S> {
    fn limit(&mut self, held: u64) -> u64 {
        let room = self.budget.saturating_sub(self.held);
        held.saturating_add(room.min(self.storage.headroom().unwrap_or(u64::MAX)))
    }

    fn allocate(&mut self, size: u64) -> Result<PageId, StorageError> {
        self.charged(size, |storage| {
            Ok(storage.allocate(&PageRequest::new(size, Memory::Device))?.id)
        })
    }

    fn release(&mut self, page: PageId, size: u64) {
        self.storage.release(page);
        self.held -= size;
    }

    fn create_arena(&mut self) -> Result<PageId, StorageError> {
        Ok(self.storage.create_arena()?.id)
    }

    fn grow(&mut self, arena: PageId, pieces: &[u64]) -> Result<(), StorageError> {
        self.charged(pieces.iter().sum(), |storage| storage.grow(arena, pieces))
    }

    fn shrink(&mut self, arena: PageId, old: u64, new: u64) -> Result<bool, StorageError> {
        self.storage.shrink(arena, new)?;
        self.held -= old - new;
        Ok(true)
    }

    fn create_span(&mut self) -> Result<PageId, StorageError> {
        Ok(self.storage.create_span()?.id)
    }

    fn add_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        self.charged(piece.size, |storage| storage.add_piece(piece))
    }

    fn remove_piece(&mut self, piece: StorageRange) -> Result<bool, StorageError> {
        self.storage.remove_piece(piece)?;
        self.held -= piece.size;
        Ok(true)
    }

    fn create_view(&mut self, pieces: &[StorageRange]) -> Result<PageId, StorageError> {
        Ok(self.storage.create_view(pieces)?.id)
    }

    fn moves(&self) -> Moves {
        if self.queue.is_some() { Moves::Now } else { Moves::Never }
    }

    fn relocate(&mut self, plan: Relocation) -> Result<Option<Landed>, StorageError> {
        let queue =
            self.queue.as_mut().ok_or(StorageError::Invalid("this host has no copy queue"))?;
        plan.copy(&self.storage, queue.as_mut(), Self::TIMEOUT).map(Some)
    }
}

impl<S: Storage> fmt::Debug for StorageHost<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("StorageHost");
        fields.field("budget", &self.budget).field("held", &self.held).finish_non_exhaustive()
    }
}
