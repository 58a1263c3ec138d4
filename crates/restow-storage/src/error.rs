//! How a back end fails.

use alloc::string::String;

use crate::Bytes;

/// A back end's refusal or failure. Except after [`DeviceLost`](Self::DeviceLost), the call that
/// returned it changed nothing and may be tried again.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StorageError {
    /// The size is over the back end's limit, and never fits.
    #[error("{size} bytes never fit: the limit is {limit} bytes ({})", Bytes(*limit))]
    BufferTooBig {
        /// The bytes asked for.
        size: u64,
        /// The most that the back end gives at once.
        limit: u64,
    },
    /// The driver has no memory for this now, or has reached its count of allocations.
    #[error("the driver is out of memory")]
    OutOfMemory,
    /// A wait ran out of time. The work may still be running.
    #[error("timed out waiting for the device")]
    TimedOut,
    /// The device is gone, and its bytes with it. Nothing is running, so all may be released.
    #[error("the device was lost")]
    DeviceLost,
    /// The range overlaps a mapping that excludes this use.
    #[error("the range is mapped")]
    Mapped,
    /// The call cannot go on without waiting, and may not wait where it is. Only a pool's host
    /// answers this, to end the pool's call: it waits, and calls again.
    #[error("the call would have to wait")]
    WouldBlock,
    /// The back end or the device lacks this feature.
    #[error("not supported here: {0}")]
    Unsupported(&'static str),
    /// The arguments break a rule of the trait: an unknown page, a range outside its page, and so on.
    #[error("invalid use of the back end: {0}")]
    Invalid(&'static str),
    /// Any other failure, in the driver's words.
    #[error("the driver failed: {0}")]
    Driver(String),
}
