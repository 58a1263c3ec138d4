#![doc = include_str!("../README.md")]
#![no_std]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

mod bytes;
pub mod conformance;
mod copy;
mod copy_rules;
mod error;
pub mod faults;
pub mod host;
mod in_order;
mod lease;
mod ledger;
mod limits;
mod lock;
pub mod packing;
mod page;
pub mod paging;
pub mod parts;
mod queue_lock;
mod races;
pub mod reorder;
pub mod sim;
mod sim_paging;
mod spans;
mod storage;
mod timeline;
mod touch;
mod transfer;
mod unpinned;

pub use bytes::Bytes;
pub use copy::{CopyList, StorageCopy, in_lots};
pub use error::StorageError;
pub use in_order::InOrderTimeline;
pub use lease::{Lease, Leases};
pub use ledger::{Probe, Usage};
pub use limits::{ArenaLimits, Limits};
pub use page::{Backing, Memory, Page, PageId, PageRequest, StorageRange, joined};
pub use queue_lock::{QueueLock, holding};
pub use storage::{CopyQueue, CopyRecorder, MappingMut, NoMapping, SpillQueues, Storage};
pub use timeline::{Timeline, Wait};
