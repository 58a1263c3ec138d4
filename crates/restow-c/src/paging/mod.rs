//! Paging: what does not fit on a device goes to the host, and comes back when a launch names it.
//!
//! | file | job |
//! |---|---|
//! | `books.rs` | a device's side: when paging starts, and telling the pager of allocations and frees |
//! | `paged.rs` | a running pager, its lock, its threads, and waiting for it |
//! | `slabs.rs` | how much host memory is pinned |
//! | `launches.rs` | finding the allocations that a call of the driver names |
//! | `tables.rs`, `operations.rs` | pointers that a call does not show |
//!
//! Locks are taken in this order: the device's, the pager's, and those of the back end and the tables.

pub(crate) mod books;
pub(crate) mod launches;
pub(crate) mod operations;
pub(crate) mod paged;
mod slabs;
pub(crate) mod tables;
