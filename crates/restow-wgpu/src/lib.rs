#![doc = include_str!("../README.md")]
#![deny(unsafe_code)]

// First, so that the device's page in the docs starts with its constructors.
mod device;

mod copies;
mod mapping;
mod native;
#[cfg(feature = "open")]
mod open;
mod own_memory;
mod read_back;
mod storage;
mod timeline;

pub use copies::WgpuQueue;
pub use device::WgpuDevice;
pub use mapping::{WgpuMapping, WgpuMappingMut};
#[cfg(feature = "open")]
pub use open::OpenError;
pub use storage::WgpuStorage;
pub use timeline::WgpuTimeline;
pub use wgpu;
