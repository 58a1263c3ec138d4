#![doc = include_str!("../README.md")]
#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod backing;
#[cfg(test)]
mod bounded_work;
mod fit;
mod host;
mod job;
mod layout;
mod pass;
mod plan;
mod policy;
mod pool;
mod resize;
mod space;
mod storage_host;
mod usage;

pub use fit::{Fit, Reach};
pub use host::{Host, Moves, PoolWatch};
pub use layout::{Layout, UnknownLayout};
pub use pass::Pass;
pub use pool::Pool;
pub use restow_relocation as relocation;
pub use restow_relocation::PassLimits;
pub use restow_storage as storage;
pub use space::{BlockId, FreeRanges};
pub use storage_host::{MovingHost, StorageHost};
pub use usage::{BucketUsage, OutdatedPages, PageUsage, PoolUsage};
