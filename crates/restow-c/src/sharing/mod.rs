//! Sharing allocations with other processes of the same user.
//!
//! A *ticket* is a line of text that names this process's socket and the pieces behind an allocation.
//! The receiver asks at that socket for a file descriptor of each piece, and maps the pieces end to end.
//! A socket needs no permission to trace the sender, which containers and most distributions withhold.

mod receiving;
mod sending;
mod ticket;

pub(crate) use receiving::{allow_peer, close, open};
pub(crate) use sending::share;
