//! Takes allocations to host memory and back. It knows how, and not why.
//!
//! | file | job |
//! |---|---|
//! | [`copies`] | the host memory that holds an allocation's bytes |
//! | [`link`] | the submissions that cross between the device and the host |
//! | [`swap`] | the record of what is on the host |
//! | [`swapper`] | the three steps of every trip: saving, evicting and fetching |
//!
//! An allocation is *saved* while its host copy has the same bytes as its block. Only a saved one is
//! *evicted*, and it is then *parked*: its record names the host pool, and its stamps are its copy's.
//!
//! An allocation that is about to be overwritten gets its block back *unfilled*. Its bytes are still
//! those of its host copy, until the overwrite is submitted or another use has the block filled.

mod copies;
mod link;
mod swap;
mod swapper;

pub(crate) use link::relay_bytes;
pub(crate) use swap::{Parked, Reason, SleepingArena, Swap};
pub(crate) use swapper::{Contents, Swapper};
