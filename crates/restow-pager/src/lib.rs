#![doc = include_str!("../README.md")]

mod allocations;
mod chooser;
mod departure;
mod frames;
mod host;
mod ledger;
mod mover;
mod pager;
mod piece;
mod pieces;
mod set_aside;
mod shared;
mod stamps;
mod table;

pub use allocations::{AllocationId, Allocations, Stay, Tag};
pub use ledger::{Contents, Figures, Launch, Purpose};
pub use pager::Pager;
pub use set_aside::SetAside;
