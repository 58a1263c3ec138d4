#![doc = include_str!("../README.md")]
#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod allocation;
mod forecast;
mod history;
mod residency;
mod room;

pub use allocation::{Hold, Key, Operand, Standing, Status};
pub use residency::{Fetch, Residency, Victims};
pub use room::Room;
