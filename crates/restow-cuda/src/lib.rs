//! Pages, arenas, timelines and copies on a CUDA context that the runtime shares.
//!
#![doc = include_str!("../README.md")]

// First, so that the device's page in the docs starts with its constructors.
mod device;

mod arena;
mod context;
mod copy;
mod deferred;
mod driver;
mod fill;
mod foreign_capture;
mod frame;
mod graph;
mod mapping;
mod marker;
mod memory;
mod module;
mod packing;
mod paging;
mod peers;
mod pieces;
#[cfg(unix)]
mod sharing;
mod side;
mod span_map;
mod spans;
mod storage;
mod stream;
mod timeline;

use std::sync::{Mutex, MutexGuard, PoisonError};

use restow_storage::StorageError;

pub use copy::{CudaQueue, CudaRecorder};
pub use device::CudaDevice;
pub use driver::OpenError;
pub use foreign_capture::{ForeignCapture, GraphLife};
pub use frame::CudaFrame;
pub use graph::CudaGraph;
pub use mapping::{CudaMapping, CudaMappingMut};
pub use marker::CudaMarker;
pub use paging::{CudaEvent, CudaPaging, PinnedSlab};
pub use peers::PeerAccess;
#[cfg(unix)]
pub use sharing::CudaImport;
pub use span_map::{ShownPiece, SpanMap};
pub use storage::CudaStorage;
pub use stream::{CudaStream, Work};
pub use timeline::CudaTimeline;

/// No code here panics halfway through a change, so a poisoned lock's data is whole.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn require(holds: bool, broken: &'static str) -> Result<(), StorageError> {
    if holds { Ok(()) } else { Err(StorageError::Invalid(broken)) }
}
