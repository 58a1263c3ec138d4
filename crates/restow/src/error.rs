//! How the manager refuses and fails.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::fmt;
use core::ops::{Bound, Range, RangeBounds};

use restow_handle::HandleError;
use restow_storage::{Bytes, StorageError};

use crate::marks::Failure;
use crate::{Holder, PoolKind};

/// The result of a call into the manager.
pub type Result<T = (), E = Error> = core::result::Result<T, E>;

const STAGING_ADVICE: &str =
    ", the staging cap. `write` and `read` go in parts, and `Config::staging_cap` raises the cap";

/// Why a call failed. After any of these but [`DeviceLost`](Self::DeviceLost), every allocation has
/// its bytes and the manager works as before.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The size is over what one allocation can ever be.
    #[error("{size} bytes never fit: one allocation is at most {limit} bytes ({}){}", Bytes(*limit), if *is_staging_cap { STAGING_ADVICE } else { "" })]
    #[non_exhaustive]
    BufferTooBig {
        /// The bytes asked for.
        size: u64,
        /// The largest allocation of this kind.
        limit: u64,
        /// Whether [`Config::staging_cap`](crate::Config::staging_cap) sets that limit.
        is_staging_cap: bool,
    },
    /// There is no room now.
    #[error("{0}")]
    Full(Box<Shortage>),
    /// A wait for the device ran out of time. Nothing that the work touches has been freed.
    #[error("timed out waiting for the device")]
    TimedOut,
    /// The device is gone, and its bytes with it. Every later call that needs it says so too.
    #[error("the device was lost")]
    DeviceLost,
    /// The back end failed in some other way.
    #[error(transparent)]
    Storage(StorageError),
    /// The configuration or the request makes no sense.
    #[error("{0}")]
    Invalid(&'static str),
    /// Another manager gave the handle its memory.
    #[error("the handle belongs to another manager")]
    ForeignHandle,
    /// Another manager made the stream, batch or capture.
    #[error("the stream, batch or capture belongs to another manager")]
    ForeignStream,
    /// The handle has not been given memory.
    #[error("the handle has no memory yet")]
    NoMemory,
    /// The handle has been given memory before.
    #[error("the handle has memory already")]
    HasMemory,
    /// The allocation has size 0, and so lies nowhere. An [addressable](crate::Request::addressable) one has a place.
    #[error("the allocation is empty, and has no address")]
    Empty,
    /// The bytes to read or write do not all lie in the allocation.
    #[error("{len} bytes at offset {offset} do not lie in an allocation of {size} bytes")]
    #[non_exhaustive]
    OutOfRange {
        /// The first byte asked for.
        offset: u64,
        /// How many were asked for.
        len: u64,
        /// The allocation's size.
        size: u64,
    },
    /// The stream has a batch open, and may have only one.
    #[error("the stream already has an open batch")]
    BatchOpen,
    /// The call would have to wait for a batch that is still open. Submit that batch first.
    #[error("the allocation is used by a batch that has not been submitted")]
    Unsubmitted,
    /// Device work still uses the allocation. [`Manager::wait`](crate::Manager::wait) waits for it.
    #[error("the device is still using the allocation")]
    Busy,
    /// A mapping of the allocation excludes this use.
    #[error("the allocation is mapped")]
    Mapped,
    /// A capture is being recorded, and nothing may move until it is finished.
    #[error("a capture is being recorded")]
    Capturing,
    /// The allocation's bytes are on the host, where they can be read and written. It was
    /// [spilled](crate::Config::spill), the manager [sleeps](crate::Manager::sleep), or a failure left it
    /// [parked](crate::Config::park). [`Manager::make_resident`](crate::Manager::make_resident) brings it back.
    /// An operand that was named with [`Access::Overwrite`](crate::Access::Overwrite) is not fetched, so it
    /// stays parked for every other use.
    #[error(
        "the allocation is parked on the host: `make_resident` brings it back, or `wake` after a sleep"
    )]
    Parked,
    /// Some of the bytes to be read [were marked](crate::Manager::mark_failed_with). These are the first.
    #[error(transparent)]
    FailedWith(Failure),
}

/// The `len` bytes at `offset`, if they lie in an allocation of `size` bytes.
pub(crate) fn span_at(offset: u64, len: u64, size: u64) -> Result<Range<u64>> {
    let end = offset.checked_add(len).filter(|&end| end <= size);
    end.map(|end| offset..end).ok_or(Error::OutOfRange { offset, len, size })
}

/// The same for a range, whose open ends are those of the allocation.
pub(crate) fn span_of(bytes: &impl RangeBounds<u64>, size: u64) -> Result<Range<u64>> {
    let start = match bytes.start_bound() {
        Bound::Included(&first) => first,
        Bound::Excluded(before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match bytes.end_bound() {
        Bound::Included(last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => size.max(start),
    };
    let len = end.checked_sub(start).ok_or(Error::Invalid("a range ends before it starts"))?;
    span_at(start, len, size)
}

/// The part of `span` that lies in `other` too, counted from the start of `span`.
pub(crate) fn overlap(span: &Range<u64>, other: &Range<u64>) -> Range<usize> {
    (span.start.max(other.start) - span.start) as usize
        ..(span.end.min(other.end) - span.start) as usize
}

impl From<StorageError> for Error {
    fn from(error: StorageError) -> Self {
        match error {
            StorageError::BufferTooBig { size, limit } => {
                Self::BufferTooBig { size, limit, is_staging_cap: false }
            }
            StorageError::TimedOut => Self::TimedOut,
            StorageError::DeviceLost => Self::DeviceLost,
            StorageError::Mapped => Self::Mapped,
            other => Self::Storage(other),
        }
    }
}

impl Error {
    pub(crate) fn of_handle(error: HandleError) -> Self {
        match error {
            HandleError::NoMemory => Self::NoMemory,
            HandleError::HasMemory => Self::HasMemory,
            _ => Self::ForeignHandle,
        }
    }
}

/// The state of memory when a request did not fit. For upload and read-back memory the figures are
/// those of staging; otherwise they are of everything else.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shortage {
    /// The pool that was asked.
    pub pool: PoolKind,
    /// The bytes asked for.
    pub asked: u64,
    /// The bytes of all live allocations.
    pub live: u64,
    /// The bytes held from the driver.
    pub reserved: u64,
    /// The live bytes that could not move: bound, guarded, used by an open batch, or kept for an operation.
    pub pinned: u64,
    /// Freed bytes that unfinished work still holds. If there are any, a later try may succeed.
    pub pending: u64,
    /// The cap in force, if there is one. The driver may have refused below it.
    pub budget: Option<u64>,
    /// What the layout may need of the budget beyond the live bytes, for scratch and the ends of
    /// pages. A request that leaves less may be refused. 0 for a layout that promises nothing.
    pub reserve: u64,
    /// The live bytes that are [parked](crate::Config::park), and so not among those reserved.
    pub parked: u64,
    /// The cap on the host memory for [spilling](crate::Config::spill), if the manager spills.
    pub host_cap: Option<u64>,
    /// The host memory that is held for parking and spilling.
    pub host_reserved: u64,
    /// Whether that cap or the host itself had no room for what must leave the device, or would then have
    /// had none left to swap.
    pub host_is_full: bool,
    /// Whether a capture forbade new pages.
    pub new_pages_forbidden: bool,
    /// The labels that hold the most, largest first.
    pub holders: Vec<Holder>,
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [asked, live, pinned, reserved] =
            [self.asked, self.live, self.pinned, self.reserved].map(Bytes);
        let host = if self.host_is_full { " and host" } else { "" };
        // A lifetime is no kind of memory, and a framework may have chosen it for its user.
        let is_lifetime = matches!(self.pool, PoolKind::Persistent | PoolKind::Dedicated);
        let pool = if is_lifetime { PoolKind::Device } else { self.pool };
        write!(f, "out of {pool}{host} memory: asked for {asked} with {live} live")?;
        write!(f, " ({pinned} bound or in use) and {reserved} reserved")?;
        match self.budget {
            Some(cap) if pool.is_staging() => write!(f, " of a staging cap of {}", Bytes(cap))?,
            Some(budget) => write!(f, " of a budget of {}", Bytes(budget))?,
            None => f.write_str(", under no budget but the driver's")?,
        }
        let on_device = (self.live - self.parked).saturating_add(self.asked);
        let left_over = |bytes: u64| self.budget?.checked_sub(bytes);
        let has_other_cause = self.pending > 0 || self.host_is_full || self.new_pages_forbidden;
        match left_over(on_device) {
            Some(left) if left < self.reserve => {
                write!(f, ", of which the layout may keep a reserve of {}", Bytes(self.reserve))?;
            }
            Some(_) if has_other_cause => {}
            Some(_) if left_over(self.reserved.saturating_add(self.asked)).is_some() => {
                f.write_str("; the driver has no more, or gives it only in larger units")?;
            }
            Some(_) => f.write_str("; the idle bytes are in holes that cannot be joined")?,
            None => {}
        }
        if self.parked > 0 {
            write!(f, "; {} are parked on the host", Bytes(self.parked))?;
        }
        if self.host_is_full {
            write!(f, "; the host has no room for more, with {} held", Bytes(self.host_reserved))?;
            self.host_cap.iter().try_for_each(|&cap| write!(f, " of a cap of {}", Bytes(cap)))?;
        }
        let is_hopeless = self.host_is_full || self.budget.is_some_and(|budget| on_device > budget);
        if self.pending > 0 && !is_hopeless {
            write!(f, "; {} will be free once the device catches up", Bytes(self.pending))?;
        }
        if self.new_pages_forbidden {
            f.write_str("; a capture forbids new pages")?;
        }
        for (rank, holder) in self.holders.iter().enumerate() {
            write!(f, "{}{holder}", if rank == 0 { "; largest holders: " } else { ", " })?;
        }
        Ok(())
    }
}
