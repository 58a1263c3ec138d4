#![doc = include_str!("../README.md")]
#![no_std]

extern crate alloc;

mod allocations;
mod frames;
mod host;
mod mover;
mod pager;
mod pieces;
mod stamps;
mod trips;

pub use allocations::AllocationId;
pub use pager::{Figures, Launch, Pager, Purpose};
