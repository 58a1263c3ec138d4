#![doc = include_str!("../README.md")]
#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod ahead;
mod allocation;
mod contest;
mod cost;
mod exposure;
mod forecast;
mod history;
mod key_map;
mod outlook;
mod packing;
mod queues;
mod ranking;
mod residency;
mod room;
mod rules;
mod sizes;
mod track;
mod victims;

pub use ahead::Fetch;
pub use allocation::{Hold, Key, Operand, Standing, Status};
pub use packing::Packing;
pub use residency::Residency;
pub use room::Room;
pub use victims::Victims;
