#![doc = include_str!("../README.md")]
#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod adaptive;
mod arena;
mod compact;
mod exclusive;
mod host;
mod index;
mod layout;
mod moves;
mod pages;
mod pool;
mod scratch;
mod usage;

pub use adaptive::OutdatedPages;
pub use host::{Host, Moves, StorageHost};
pub use index::{BlockId, FreeRanges};
pub use layout::{Layout, UnknownLayout};
pub use moves::Pass;
pub use pool::{Fit, Pool, Reach};
pub use restow_relocation as relocation;
pub use restow_relocation::PassLimits;
pub use restow_storage as storage;
pub use usage::{BucketUsage, PoolUsage};
