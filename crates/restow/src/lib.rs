#![doc = include_str!("../README.md")]
#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

mod access;
mod batch;
mod call;
mod capture;
mod cleanup;
mod config;
mod error;
mod event;
mod failure;
mod hook;
mod inspect;
mod lanes;
mod manager;
mod mapping;
mod marks;
mod placing;
mod polled_read;
mod pool_kind;
mod pooling;
mod recorded_write;
mod records;
mod report;
mod request;
mod reserve;
mod residence;
mod resize;
mod resolve;
mod resolved;
mod sleep;
mod spilling;
mod staging;
mod state;
mod stream;
mod swapping;
mod sync;
mod transfer;
mod upkeep;

pub use access::Access;
pub use batch::Batch;
pub use capture::{Capture, NewPages, Recording};
pub use config::Config;
pub use error::{Error, Result, Shortage};
pub use event::Event;
pub use lanes::{Lanes, Operation, Submit};
pub use manager::Manager;
pub use mapping::{Mapped, MappedMut};
pub use marks::Failure;
pub use polled_read::Reading;
pub use pool_kind::PoolKind;
pub use pooling::poison::POISON;
pub use report::{Asleep, Holder, Leaks, PoolReport, Report, StagingReport, StreamReport};
pub use request::{Lifetime, Request, Scope};
pub use residence::{Hint, Resident};
pub use resolve::PageGuard;
pub use resolved::Resolved;
pub use restow_handle::{Binding, Handle, HandleId, Location, optimal_align};
pub use restow_pools::{BucketUsage, Layout, Pass, PassLimits, UnknownLayout};
pub use restow_storage as storage;
pub use restow_storage::{Bytes, Memory};
pub use stream::Stream;
