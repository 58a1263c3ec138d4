//! What a replay asks of the pager beneath its manager.

use std::ops::Range;

use restow::Handle;
use restow::storage::StorageError;
use restow::storage::paging::PieceId;

type Result<T = ()> = std::result::Result<T, StorageError>;

/// An allocation of the manager, after its addresses.
type Block = (Range<u64>, Handle);

/// What a [`ReplayPager`] has held and moved, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PagedBytes {
    /// The device memory that is held now.
    pub reserved: u64,
    /// The most device memory that was held.
    pub peak_reserved: u64,
    /// The most host memory that was held.
    pub peak_host: u64,
    /// The most that one operation used where it lay on the host, because the device had no room.
    pub peak_used_on_host: u64,
    /// All that has been copied to the host.
    pub spilled: u64,
    /// All that has been copied back.
    pub fetched: u64,
    /// What those copies came to on the link, where some were packed.
    pub crossed: u64,
    /// The most device memory that packed pieces took.
    pub peak_packed: u64,
}

/// A pager beneath the manager of a [`Replay`](crate::Replay). An allocation is named by its first address.
///
/// A method fails with [`StorageError::OutOfMemory`] if the host has no room for what must leave the device.
pub trait ReplayPager {
    /// Takes blocks with their addresses from `allocate`, and returns the last. It may keep the others for a
    /// while, if they lie in pieces that are away.
    ///
    /// # Errors
    /// That of `allocate`.
    fn place(
        &mut self,
        allocate: &mut dyn FnMut() -> restow::Result<Block>,
    ) -> restow::Result<Block>;

    /// Follows a new allocation, and returns the pieces behind it in order.
    fn add(&mut self, addresses: Range<u64>) -> Vec<PieceId>;

    /// Forgets an allocation.
    fn remove(&mut self, address: u64);

    /// Blocks until the allocations are on the device, where they stay until [`finish`](Self::finish).
    /// The policy learns of this use only if it `is_work`.
    ///
    /// # Errors
    /// The device's. `finish` is not called then.
    fn bring(&mut self, addresses: &[u64], is_work: bool) -> Result;

    /// Ends the use that `bring` began, which has changed the bytes in `written`.
    ///
    /// # Errors
    /// The device's.
    fn finish(&mut self, written: &[Range<u64>]) -> Result;

    /// Keeps an allocation that has been brought on the device, until as many calls of [`unbind`](Self::unbind).
    fn bind(&mut self, address: u64);

    /// Undoes one [`bind`](Self::bind).
    fn unbind(&mut self, address: u64);

    /// Gives back the device memory that holds nothing.
    ///
    /// # Errors
    /// The device's.
    fn trim(&mut self) -> Result;

    /// Whether a piece has memory behind its addresses.
    fn is_backed(&self, piece: PieceId) -> bool;

    /// A count that rises whenever a piece may have gained or lost its memory.
    fn steps(&self) -> u64;

    /// Its figures now.
    fn bytes(&self) -> PagedBytes;
}
