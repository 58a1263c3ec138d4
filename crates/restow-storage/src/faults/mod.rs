//! Makes any back end fail on cue. It is a testing aid.
//!
//! One [`Faults`] wraps a storage with its queues, recorders and timelines, counts their calls, and
//! fails those that it is told to. A call that fails never reaches the back end. To fail every call
//! in turn, run a test once to count them, and then once for each.
//!
//! ```
//! use restow_storage::faults::{Call, Fault, Faults};
//! use restow_storage::{Memory, PageRequest, Storage, StorageError, host::HostStorage};
//!
//! let faults = Faults::new();
//! let mut storage = faults.storage(HostStorage::new());
//! faults.inject(Fault::once(StorageError::OutOfMemory).on(Call::Allocate).after(1));
//!
//! let request = PageRequest::new(256, Memory::Device);
//! let results = [(); 3].map(|()| storage.allocate(&request).is_ok());
//! assert_eq!(results, [true, false, true]);
//! ```

mod plan;
mod queue;
mod storage;
mod timeline;

pub use plan::{Call, Fault, Faults};
pub use queue::{FaultyQueue, FaultyRecorder};
pub use storage::{FaultyMappingMut, FaultyStorage};
pub use timeline::FaultyTimeline;
