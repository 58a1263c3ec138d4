//! Pages, mappings, timelines and copies on a Vulkan device that the caller owns.
//!
#![doc = include_str!("../README.md")]

mod arena;
mod buffer;
mod commands;
mod copy;
mod device;
mod driver_result;
mod gpu;
mod ledger;
mod mapping;
mod memory;
mod memory_type;
mod options;
mod own_buffer;
mod packing;
mod pipeline;
mod queue;
mod queue_lock;
mod storage;
mod stream;
mod streaming;
mod timeline;
mod waited;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use ash;
pub use restow_storage::StorageError;

pub use copy::{CopyEngine, VulkanQueue, VulkanRecorder};
pub use device::{DeviceDesc, VulkanDevice};
pub use gpu::{Gpu, GpuInfo, GpuOptions, OpenError, Validation};
pub use mapping::{VulkanMapping, VulkanMappingMut};
pub use options::StorageOptions;
pub use queue::SharedQueue;
pub use queue_lock::QueueLock;
pub use storage::VulkanStorage;
pub use stream::VulkanStream;
pub use timeline::VulkanTimeline;

fn require(holds: bool, broken: &'static str) -> Result<(), StorageError> {
    if holds { Ok(()) } else { Err(StorageError::Invalid(broken)) }
}

/// Locks past a poisoning: drops must not panic, and no lock here guards a half-made change.
fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
