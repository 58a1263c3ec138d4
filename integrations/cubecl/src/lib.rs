#![doc = include_str!("../README.md")]

mod back_end;
#[cfg(feature = "burn")]
mod burn_device;
mod capture;
mod connection;
mod copies;
#[cfg(feature = "cuda")]
mod cuda;
mod engine;
mod error;
mod host_memory;
mod kernel_writes;
mod kernels;
mod mapped;
mod memory;
mod order;
mod pages;
mod refusals;
mod report;
mod resource;
mod runtime;
mod server;
mod stock;
mod stock_server;
#[cfg(feature = "stress")]
mod stress;
mod table;
mod taints;
mod version;
#[cfg(feature = "vulkan")]
mod vulkan;
mod work;

#[cfg(feature = "cuda")]
pub use cuda::open_cuda;
pub use error::Error;
pub use mapped::{Mapped, MappedMut};
pub use order::Clock;
pub use pages::Pages;
pub use resource::{Pinned, PinnedStorage};
pub use restow::{self, Config};
pub use runtime::{Restow, RestowRuntime};
pub use server::RestowServer;
#[cfg(feature = "stress")]
pub use stress::Stress;
#[cfg(feature = "vulkan")]
pub use vulkan::open_vulkan;
