//! A simulated device that holds bytes, and runs work as late and as far out of order as the waits
//! allow. It is a testing aid: a missing wait, which a GPU would forgive most days, fails every time.
//!
//! Work on one queue runs in order. Nothing runs until a host wait needs it or the test calls
//! [`ReorderDevice::step`], and a host wait runs only what it must. Whatever the order, the device
//! reports a [`Violation`] for each pair of conflicting accesses that nothing orders. Work counts as
//! *unfinished* until the host has seen it finish, through a wait or a poll.
//!
//! The same calls give the same results, and host memory does not grow with their number.
//!
//! ```
//! use restow_storage::reorder::{Commands, ReorderStorage, Violation};
//! use restow_storage::{Memory, PageRequest, Storage, Wait};
//!
//! let mut storage = ReorderStorage::new();
//! let device = storage.device();
//! let page = storage.allocate(&PageRequest::new(256, Memory::Device))?.id;
//!
//! let mut commands = Commands::new();
//! commands.write(page, 0, b"late");
//! device.queue().execute(commands, &[], &Wait { timeline: device.timeline(), value: 1 })?;
//!
//! storage.release(page); // Nobody waited for the write.
//! assert!(matches!(device.take_violations()[..], [Violation::ReleasedInUse { .. }]));
//! # Ok::<(), restow_storage::StorageError>(())
//! ```

mod commands;
mod copies;
mod device;
mod footprint;
mod frame_jobs;
mod memory;
mod options;
mod paging;
mod queue;
mod schedule;
mod storage;
mod timeline;
mod violation;

pub use commands::{Commands, PendingRead};
pub use device::ReorderDevice;
pub use options::{Options, Order};
pub use paging::{PagingCall, ReorderFrame, ReorderPaging, ReorderSlab};
pub use queue::ReorderQueue;
pub use storage::{ReorderMapping, ReorderMappingMut, ReorderStorage};
pub use timeline::ReorderTimeline;
pub use violation::Violation;
