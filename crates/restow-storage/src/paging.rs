//! What a pager needs of a back end: to take the memory out from behind a piece's addresses, and to put
//! memory there again.

use alloc::vec::Vec;
use core::ops::Range;

use crate::StorageError;
pub use crate::unpinned::UnpinnedSlab;

/// A piece of a span.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PieceId {
    /// Its size in bytes.
    pub size: u64,
    /// A number that the back end gives to no other piece.
    pub serial: u64,
}

/// Where the memory of a [frame](Paging::Frame) lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameSide {
    /// On the device.
    Device,
    /// On the host. Kernels reach it over the link, which is far slower.
    Host,
}

/// The [standard piece](crate::Limits::standard_piece) for a pager that will hold up to `limit` bytes. The
/// largest takes five times as long to cross the link as to be unmapped and mapped. With larger ones, too
/// much travels that only shares a piece with what has to.
pub fn standard_piece(limit: u64) -> u64 {
    const LEAST_PIECES: u64 = 64;
    1 << (limit / LEAST_PIECES).clamp(1, 32 << 20).ilog2()
}

/// A fingerprint has one 16-byte print for each chunk of this many bytes.
pub const FINGERPRINT_CHUNK: u64 = 64 << 10;

/// The spans and views of one storage, as a pager sees them. No method waits for the device.
///
/// A piece is *backed* if it has memory, and *vacant* otherwise. Work that touches a vacant piece, or
/// an address that has not been [opened](Self::open), faults. The storage's owner may remove a piece that
/// holds no allocation at any time.
///
/// A program's threads ask questions and open addresses while another thread moves pieces. A question
/// should not have to wait for that thread's calls to the driver.
pub trait Paging {
    /// Memory that backs no piece. Only the pager can reach it. Dropping it gives it back to the driver.
    type Frame;
    /// The end of some work on the device.
    type Event: Clone;

    /// Makes every later piece start vacant, and returns the pieces that exist now.
    fn start(&self) -> Vec<PieceId>;

    /// The pieces behind a range of addresses in one span or view, in order.
    fn pieces_behind(&self, addresses: Range<u64>) -> Vec<PieceId>;

    /// Whether a piece is backed. A piece that has been removed is not.
    fn is_backed(&self, piece: PieceId) -> bool;

    /// A count that rises whenever a piece is added or removed.
    fn changes(&self) -> u64;

    /// The device memory of all backed pieces and all frames.
    fn device_bytes(&self) -> u64;

    /// The size of every piece and frame is a multiple of this.
    fn unit(&self) -> u64;

    /// Whether it has the kernels to [pack](Self::pack).
    fn can_pack(&self) -> bool;

    /// Unmaps a backed piece from every address, and takes its memory. `None` if it has been removed.
    ///
    /// # Errors
    /// The driver's. The piece then keeps its memory, but must be opened again.
    fn detach(&self, piece: PieceId) -> Result<Option<Self::Frame>, StorageError>;

    /// Gives a vacant piece a frame of its size. Returns the frame if the piece has been removed.
    fn attach(&self, piece: PieceId, frame: Self::Frame) -> Option<Self::Frame>;

    /// Maps the pieces behind a range of addresses there. They must be backed.
    ///
    /// # Errors
    /// The driver's.
    fn open(&self, addresses: Range<u64>) -> Result<(), StorageError>;

    /// Takes memory from the driver.
    ///
    /// # Errors
    /// [`StorageError::OutOfMemory`], or the driver's.
    fn create_frame(&self, size: u64, side: FrameSide) -> Result<Self::Frame, StorageError>;

    /// Starts to copy a frame, from its start, into ranges of pinned host memory until those are full.
    ///
    /// # Errors
    /// The driver's. No work of this call is running then.
    ///
    /// # Safety
    /// Until the event has passed, the frame is kept, and the ranges are pinned memory that nothing
    /// else uses.
    unsafe fn save(
        &self,
        frame: &Self::Frame,
        host: &[Range<u64>],
    ) -> Result<Self::Event, StorageError>;

    /// Starts to copy such ranges into a frame.
    ///
    /// # Errors
    /// As [`save`](Self::save).
    ///
    /// # Safety
    /// As [`save`](Self::save).
    unsafe fn load(
        &self,
        frame: &Self::Frame,
        host: &[Range<u64>],
    ) -> Result<Self::Event, StorageError>;

    /// Starts to write the fingerprint of a frame to pinned host memory at `prints`. Two different chunks
    /// must have the same print with a chance of at most 2⁻⁶⁴. If `packed_size` is given, the size to
    /// which the frame packs is written at that address too, in 8 bytes.
    ///
    /// # Errors
    /// As [`save`](Self::save).
    ///
    /// # Safety
    /// As [`save`](Self::save), for the bytes that are written.
    unsafe fn examine(
        &self,
        frame: &Self::Frame,
        prints: u64,
        packed_size: Option<u64>,
    ) -> Result<Self::Event, StorageError>;

    /// Starts to pack a frame into the start of another.
    ///
    /// # Errors
    /// As [`save`](Self::save).
    ///
    /// # Safety
    /// Both are kept until the event has passed, and `packed` has the size that
    /// [`examine`](Self::examine) found, or more.
    unsafe fn pack(
        &self,
        plain: &Self::Frame,
        packed: &Self::Frame,
    ) -> Result<Self::Event, StorageError>;

    /// Starts to fill a frame from its packed bytes.
    ///
    /// # Errors
    /// As [`save`](Self::save).
    ///
    /// # Safety
    /// Both are kept until the event has passed, and `packed` starts with what a frame of the size of
    /// `plain` was packed to.
    unsafe fn unpack(
        &self,
        packed: &Self::Frame,
        plain: &Self::Frame,
    ) -> Result<Self::Event, StorageError>;

    /// Whether the work before an event has finished.
    ///
    /// # Errors
    /// The driver's.
    fn has_passed(&self, event: &Self::Event) -> Result<bool, StorageError>;
}
