//! What a pool asks of the code around it: pages, a limit, and copies.

use alloc::sync::{Arc, Weak};

use restow_relocation::{Landed, Relocation};
use restow_storage::{PageId, StorageError, StorageRange};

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

/// Names a pool to a [`Host`], and tells whether that pool has been dropped. Clones compare equal.
#[derive(Clone, Debug)]
pub struct PoolWatch(Weak<()>);

impl PoolWatch {
    /// Watches the pool that holds `life`.
    pub(crate) fn of(life: &Arc<()>) -> Self {
        Self(Arc::downgrade(life))
    }

    /// Whether the pool is gone. Its pages are then the host's to release.
    pub fn is_dropped(&self) -> bool {
        self.0.strong_count() == 0
    }
}

impl PartialEq for PoolWatch {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}

/// Carries out a pool's decisions. It names the pages as it likes, and may put off backing one
/// with memory until it is first used.
///
/// It answers [`StorageError::OutOfMemory`] to refuse a page, and the pool then looks for another
/// way. Any other error ends the pool's call. After [`StorageError::WouldBlock`], the same call again
/// carries on.
pub trait Host {
    /// Says which pool makes the calls that follow. A host that outlives its pools keeps the watch.
    fn serve(&mut self, pool: &PoolWatch) {
        let _ = pool;
    }

    /// The most that the pool may hold, given that it holds `held` bytes now.
    fn limit(&mut self, held: u64) -> u64;

    /// The largest page that several blocks should share in the compact layout. A larger block gets a page
    /// to itself. A host that must be able to empty any page into a limited room sets this.
    fn largest_shared_page(&self) -> u64 {
        u64::MAX
    }

    /// A new page.
    ///
    /// # Errors
    /// As [`Storage::allocate`](restow_storage::Storage::allocate).
    fn allocate(&mut self, size: u64) -> Result<PageId, StorageError>;

    /// Takes back a page of `size` bytes that holds nothing.
    fn release(&mut self, page: PageId, size: u64);

    /// A new arena.
    ///
    /// # Errors
    /// As [`Storage::create_arena`](restow_storage::Storage::create_arena).
    fn create_arena(&mut self) -> Result<PageId, StorageError>;

    /// Adds pieces to an arena.
    ///
    /// # Errors
    /// As [`Storage::grow`](restow_storage::Storage::grow).
    fn grow(&mut self, arena: PageId, pieces: &[u64]) -> Result<(), StorageError>;

    /// Cuts an arena from `old` bytes to `new`. Returns false if it cannot yet.
    ///
    /// # Errors
    /// As [`Storage::shrink`](restow_storage::Storage::shrink).
    fn shrink(&mut self, arena: PageId, old: u64, new: u64) -> Result<bool, StorageError>;

    /// A new span.
    ///
    /// # Errors
    /// As [`Storage::create_span`](restow_storage::Storage::create_span).
    fn create_span(&mut self) -> Result<PageId, StorageError> {
        Err(NO_SPANS)
    }

    /// Puts a piece behind a range of a span.
    ///
    /// # Errors
    /// As [`Storage::add_piece`](restow_storage::Storage::add_piece).
    fn add_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        let _ = piece;
        Err(NO_SPANS)
    }

    /// Takes back a piece that holds nothing. Returns false if it cannot yet.
    ///
    /// # Errors
    /// As [`Storage::remove_piece`](restow_storage::Storage::remove_piece).
    fn remove_piece(&mut self, piece: StorageRange) -> Result<bool, StorageError> {
        let _ = piece;
        Err(NO_SPANS)
    }

    /// A new view, which is [released](Self::release) as a page of size 0.
    ///
    /// # Errors
    /// As [`Storage::create_view`](restow_storage::Storage::create_view).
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
