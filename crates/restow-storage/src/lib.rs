//! What restow asks of a back end: pages of memory, copies between them, and timelines.
//!
//! This crate knows nothing of handles or pools.

#![no_std]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

mod bytes;
mod copy;
mod error;
pub mod host;
mod lease;
mod ledger;
mod limits;
mod lock;
mod page;
pub mod sim;
mod storage;
mod timeline;

pub use bytes::Bytes;
pub use copy::{CopyList, CopyQueue, CopyRecorder, StorageCopy};
pub use error::StorageError;
pub use lease::{Lease, Leases};
pub use ledger::{Probe, Usage};
pub use limits::{ArenaLimits, Limits};
pub use page::{Backing, Memory, Page, PageId, PageRequest, StorageRange};
pub use storage::{MappingMut, Storage};
pub use timeline::{Timeline, Wait};
