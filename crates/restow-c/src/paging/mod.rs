//! Paging: what does not fit on a device goes to the host, and comes back when a launch names it.
//! Sleep uses the same pager, which then need not see any launch.
//!
//! | file | job |
//! |---|---|
//! | `books.rs` | a device's side: when it gets a pager, and telling the pager of allocations and frees |
//! | `paged.rs` | a device's pager, its limit, and waiting for it |
//! | `threads.rs` | the threads that move pieces and pin memory |
//! | `slabs.rs` | how much host memory is pinned |
//! | `launches.rs` | finding the allocations that a call of the driver names |
//! | `tables.rs`, `operations.rs` | pointers that a call does not show |
//! | `tags.rs` | the names of the groups that sleep |
//!
//! Locks are taken in this order: the device's, the limit's, the slabs', the pager's, and those of the back
//! end and the tables.

pub(crate) mod books;
pub(crate) mod launches;
pub(crate) mod operations;
pub(crate) mod paged;
mod slabs;
pub(crate) mod tables;
pub(crate) mod tags;
mod threads;
