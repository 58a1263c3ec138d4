//! The traits through which restow gets, maps, copies and returns memory.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::fmt::Debug;
use core::ops::{Deref, DerefMut};
use core::time::Duration;

use crate::packing::{PackJob, PackSubmission};
use crate::{
    CopyList, Limits, Page, PageId, PageRequest, QueueLock, StorageError, StorageRange, Timeline,
    Wait,
};

const NO_ARENA: StorageError = StorageError::Unsupported("pages that grow and shrink");
pub(crate) const NO_SPANS: StorageError = StorageError::Unsupported("memory at two addresses");

/// A queue to fetch on, and one to copy out on.
pub type SpillQueues<S> = [Box<dyn CopyQueue<S> + Send>; 2];

/// A source of pages. It makes no decision: what it is asked for, it gets from the driver or refuses.
///
/// The caller orders device work: it releases, shrinks and maps only what no unfinished work
/// touches. Dropping the back end releases every page that is left.
pub trait Storage: Send + 'static {
    /// The graphics API's name for a page.
    type Buffer: Clone + Debug + Send + 'static;
    /// The counters that this back end's queues signal.
    type Timeline: Timeline;
    /// A range mapped for reading. It stays valid even if its page is released.
    type Mapping: Deref<Target = [u8]> + Debug;
    /// A range mapped for writing.
    type MappingMut: MappingMut;

    /// The device's rules. They never change.
    fn limits(&self) -> &Limits;

    /// Makes a page, whose bytes are unspecified. Calls the driver.
    ///
    /// # Errors
    /// [`StorageError::BufferTooBig`] over the largest page, [`StorageError::OutOfMemory`] when the
    /// driver refuses, and [`StorageError::Invalid`] for a size that is 0 or not aligned.
    fn allocate(&mut self, request: &PageRequest) -> Result<Page, StorageError>;

    /// Returns a page or an arena to the driver, also after device loss. Ignores an unknown page.
    fn release(&mut self, page: PageId);

    /// The buffer of a page, which stays the same for the page's life, or `None` for an unknown page.
    fn buffer(&self, page: PageId) -> Option<Self::Buffer>;

    /// The address at which shaders see the page's first byte, where the device has addresses.
    fn device_address(&self, page: PageId) -> Option<u64> {
        let _ = page;
        None
    }

    /// The driver's estimate of how many more bytes of device memory it can give, if it has one.
    /// May call the driver.
    fn headroom(&self) -> Option<u64> {
        None
    }

    /// The lock that growing and shrinking an arena take, if a runtime can hold it too. It is the same
    /// for the back end's life. A wrapper must pass on the lock of the back end that it wraps.
    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>>;

    /// Whether growing or shrinking an arena may have to wait for the work that signals `timeline`,
    /// as when they share a queue. A manager then waits for that work first, without its lock.
    fn binds_after(&self, timeline: &Self::Timeline) -> bool {
        let _ = timeline;
        false
    }

    /// Two new queues for a manager that spills, one to fetch on and one to copy out on, if the back end has
    /// queues whose copies run beside the runtime's work. A manager asks once.
    ///
    /// # Errors
    /// The driver's.
    fn spill_queues(&self) -> Result<Option<SpillQueues<Self>>, StorageError>
    where
        Self: Sized,
    {
        Ok(None)
    }

    /// Sets how long any one wait within the back end may take. A manager calls it once.
    fn set_timeout(&mut self, timeout: Duration);

    /// Maps a range, which need not be aligned, and makes finished device writes visible in it.
    ///
    /// # Errors
    /// [`StorageError::Unsupported`] if the host cannot read this memory, [`StorageError::Mapped`]
    /// if the range overlaps a mapping for writing, and [`StorageError::Invalid`] outside the page.
    fn map(&mut self, range: StorageRange) -> Result<Self::Mapping, StorageError>;

    /// Maps a range for writing. It starts with the range's present bytes, except that a back end
    /// which cannot read [`Upload`](crate::Memory::Upload) or [`Uniform`](crate::Memory::Uniform)
    /// memory starts those with what the host last wrote there.
    ///
    /// # Errors
    /// As [`map`](Self::map), but any overlapping mapping gives [`StorageError::Mapped`].
    fn map_mut(&mut self, range: StorageRange) -> Result<Self::MappingMut, StorageError>;

    /// Makes an arena: a page of device memory with no bytes yet, which grows and shrinks at its end.
    /// Its [`Backing`](crate::Backing) has size 0.
    ///
    /// # Errors
    /// [`StorageError::Unsupported`] if [`Limits::arena`] is `None`, or [`StorageError::OutOfMemory`].
    fn create_arena(&mut self) -> Result<Page, StorageError> {
        Err(NO_ARENA)
    }

    /// Appends one driver allocation to an arena for each size in `pieces`, all multiples of the
    /// block size. Blocks until the new bytes can be used. The old ones stay usable throughout.
    ///
    /// # Errors
    /// [`StorageError::BufferTooBig`] past the arena's largest size, or the driver's failure. The
    /// arena is then as it was.
    fn grow(&mut self, arena: PageId, pieces: &[u64]) -> Result<(), StorageError> {
        let _ = (arena, pieces);
        Err(NO_ARENA)
    }

    /// Returns an arena's pieces from `size` on, where one must start. Blocks until they are gone.
    ///
    /// # Errors
    /// [`StorageError::Invalid`] if no piece starts there, or the driver's failure. The arena then
    /// keeps its size and stays usable, though the bytes from `size` on are unspecified.
    fn shrink(&mut self, arena: PageId, size: u64) -> Result<(), StorageError> {
        let _ = (arena, size);
        Err(NO_ARENA)
    }

    /// Makes a span: a page of addresses, as many as [`Limits::span`] says, with no memory behind them.
    ///
    /// # Errors
    /// [`StorageError::Unsupported`] if [`Limits::span`] is `None`, or [`StorageError::OutOfMemory`].
    fn create_span(&mut self) -> Result<Page, StorageError> {
        Err(NO_SPANS)
    }

    /// Puts one driver allocation, a *piece*, behind a range of a span. Never waits for the device.
    ///
    /// # Errors
    /// [`StorageError::Invalid`] unless the range is whole blocks that have no memory, or the driver's
    /// failure. The span is then as it was.
    fn add_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        let _ = piece;
        Err(NO_SPANS)
    }

    /// Takes a piece out of its span and of every view, and returns it to the driver.
    ///
    /// # Errors
    /// [`StorageError::Invalid`] if the range is not one piece, or the driver's failure. The span then
    /// keeps the piece, though views may have lost it.
    fn remove_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        let _ = piece;
        Err(NO_SPANS)
    }

    /// Makes a view: a page that shows these pieces end to end, at addresses of its own. It takes no
    /// memory, and is released like any page. Never waits for the device.
    ///
    /// Work sees what earlier work, that it is ordered after, wrote at a byte's other addresses.
    ///
    /// # Errors
    /// [`StorageError::Invalid`] unless there is a range and each is one piece, or the driver's failure.
    fn create_view(&mut self, pieces: &[StorageRange]) -> Result<Page, StorageError> {
        let _ = pieces;
        Err(NO_SPANS)
    }
}

/// Submits copies to a device queue, and signals a timeline of its own.
///
/// A submission runs after all earlier work on the same device queue, the runtime's included, and
/// before all later work there. The back end supplies the barriers.
pub trait CopyQueue<S: Storage> {
    /// The timeline that this queue's submissions signal, and nothing else does.
    fn timeline(&self) -> &S::Timeline;

    /// The lock that [`submit`](Self::submit) takes, if a runtime can hold it too. A lock that is not
    /// offered here is taken under the manager's, so no thread may call the manager while it holds it.
    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>> {
        None
    }

    /// Submits `list`, which may be empty, to run once every one of `waits` has passed. Returns the
    /// timeline value that marks its end. Does not wait for the device.
    ///
    /// # Errors
    /// It is all or nothing: after any error but [`StorageError::DeviceLost`], no copy has run or
    /// will run. [`StorageError::Invalid`] if [`CopyList::check`] fails.
    fn submit(
        &mut self,
        storage: &S,
        list: &CopyList,
        waits: &[Wait<S::Timeline>],
    ) -> Result<u64, StorageError>;

    /// Whether this queue has kernels that pack. The first call loads them and takes a little memory
    /// outside any budget, so make it before memory is short. A wrapper must pass the call on.
    ///
    /// # Errors
    /// The driver's. A later call tries again.
    fn start_packing(&mut self) -> Result<bool, StorageError> {
        Ok(false)
    }

    /// Submits `jobs` as [`submit`](Self::submit) does copies. They run in order, and each sees what the
    /// earlier ones wrote.
    ///
    /// # Errors
    /// As [`submit`](Self::submit) and [`start_packing`](Self::start_packing).
    /// [`StorageError::Unsupported`] if the queue has no kernels, [`StorageError::Invalid`] if
    /// [`PackJob::check`] fails, and [`StorageError::OutOfMemory`] if too many sizes are kept.
    fn submit_packing(
        &mut self,
        storage: &S,
        jobs: &[PackJob],
        waits: &[Wait<S::Timeline>],
    ) -> Result<PackSubmission, StorageError> {
        let _ = (storage, jobs, waits);
        Err(StorageError::Unsupported("packing"))
    }
}

/// Records copies into a command buffer that the runtime will submit.
pub trait CopyRecorder<S: Storage> {
    /// Records `list`, with barriers against the commands before and after it. The command buffer
    /// has either finished or been given up once `until` has passed.
    ///
    /// # Errors
    /// Nothing was recorded. [`StorageError::Invalid`] if [`CopyList::check`] fails.
    fn record(
        &mut self,
        storage: &S,
        list: &CopyList,
        until: &Wait<S::Timeline>,
    ) -> Result<(), StorageError>;
}

/// A range mapped for writing. It stays valid even if its page is released.
///
/// Work submitted after it is finished or dropped sees what was written.
pub trait MappingMut: DerefMut<Target = [u8]> + Debug {
    /// Unmaps the range. Dropping does the same, but cannot report a failure.
    ///
    /// # Errors
    /// The driver's, if it could not flush the writes.
    fn finish(self) -> Result<(), StorageError>;

    /// Writes `bytes` at `offset`, for the device to read. A back end may bypass the host's caches,
    /// and need not fetch the range's other bytes, so this can be much faster than indexing.
    ///
    /// # Panics
    /// If they do not fit, as indexing does.
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self[offset..][..bytes.len()].copy_from_slice(bytes);
    }
}

/// The mapping of a back end that can map nothing. No value of it exists.
#[derive(Debug)]
pub enum NoMapping {}

impl Deref for NoMapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match *self {}
    }
}

impl DerefMut for NoMapping {
    fn deref_mut(&mut self) -> &mut [u8] {
        match *self {}
    }
}

impl MappingMut for NoMapping {
    fn finish(self) -> Result<(), StorageError> {
        match self {}
    }
}
