#![doc = include_str!("../README.md")]

#[cfg(feature = "burn")]
mod burn_device;
mod capture;
mod copies;
mod engine;
mod error;
mod host_pages;
mod kernel_writes;
mod kernels;
mod link;
mod memory;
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

pub use error::Error;
pub use host_pages::{Mapped, MappedMut};
pub use pages::Pages;
pub use resource::{Pinned, PinnedStorage};
pub use restow::{self, Config};
pub use runtime::{Restow, RestowRuntime};
pub use server::RestowServer;
#[cfg(feature = "stress")]
pub use stress::Stress;
#[cfg(feature = "vulkan")]
pub use vulkan::open_vulkan;
