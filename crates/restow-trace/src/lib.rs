//! Reads, records, replays and draws workloads.
//!
#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod allocation;
mod allowance;
mod builder;
mod error;
mod figures;
mod journal;
mod labels;
pub mod limits;
mod line;
mod map;
mod operation;
mod pattern;
mod read;
mod record;
mod replay;
mod trace;
mod verify;

pub use allocation::Allocation;
pub use error::{Cause, Position, ReadError};
pub use figures::Figures;
pub use journal::Journal;
pub use operation::Operation;
pub use pattern::Pattern;
pub use read::ReadOptions;
pub use record::{Recorder, record};
pub use replay::{Outcome, PagedBytes, Replay, ReplayError, ReplayPager};
pub use trace::{DriverUse, Event, FailedRequest, Format, Trace};
pub use verify::{HostVerifier, Subject, Verifier, VerifyError};
