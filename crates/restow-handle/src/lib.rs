#![doc = include_str!("../README.md")]
#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

mod align;
mod handle;
mod inbox;
mod mailbox;
mod sync;

pub use align::optimal_align;
pub use handle::{Binding, Handle, HandleId, Location};
pub use inbox::{HandleError, Inbox, Spares, Ticket};
pub use mailbox::Notice;
