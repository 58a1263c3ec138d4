#![doc = include_str!("../README.md")]
#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod ahead;
mod allocation;
mod contest;
mod forecast;
mod history;
mod key_map;
mod ranking;
mod residency;
mod room;
mod sizes;

pub use ahead::Fetch;
pub use allocation::{Hold, Key, Operand, Standing, Status};
pub use residency::{Residency, Victims};
pub use room::Room;
