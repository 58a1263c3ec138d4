//! Takes allocations to host memory and back. It knows how, and not why.
//!
//! | file | job |
//! |---|---|
//! | [`copies`] | the host memory that holds an allocation's bytes |
//! | [`link`] | the submissions that cross between the device and the host |
//! | [`swap`] | the record of what is on the host |
//! | [`swapper`] | the three steps of every trip: saving, evicting and fetching |
//! | [`leaving`] | sends any blocks away, plain or packed |
//! | [`measures`] | the sizes that allocations pack to |
//! | [`packer`] | packing, fetching a packed copy, and unpacking |
//! | [`scratch`] | the room to pack into, and the packed copies that have gone stale |
//! | [`on_host`] | unpacking on the host, where the device cannot |
//!
//! An allocation is *saved* while its host copy has the same bytes as its block. Only a saved one is
//! *evicted*, and it is then *parked*: its record names the host pool, and its stamps are its copy's.
//!
//! An allocation with a good *packed copy* on the device is evicted with no save. It is parked too, and has no
//! stamps. Its host copy, if it gets one, is made from the packed copy, and keeps its own stamps.
//!
//! An allocation that is about to be overwritten gets its block back *unfilled*. Its bytes are still
//! those of its host copy, until the overwrite is submitted or another use has the block filled.

mod copies;
mod leaving;
mod link;
mod measures;
mod on_host;
mod packer;
mod scratch;
mod swap;
mod swapper;

pub(crate) use leaving::send_away;
pub(crate) use link::relay_bytes;
pub(crate) use measures::{has_kernels, needs_measuring};
pub(crate) use on_host::unpack_on_host;
pub(crate) use packer::{fetch_copy, pack, unpack};
pub(crate) use swap::{Merging, Parked, Reason, SleepingArena, Swap};
pub(crate) use swapper::{Contents, Swapper};
