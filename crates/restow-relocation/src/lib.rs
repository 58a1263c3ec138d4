#![doc = include_str!("../README.md")]
#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod flight;
mod plan;
mod progress;
mod submit;
mod watch;
mod waves;

pub use flight::{InFlight, Landed};
pub use plan::{Move, PassLimits, Relocation, TargetRoom};
pub use watch::Watch;
