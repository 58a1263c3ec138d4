#![doc = include_str!("../README.md")]

#[cfg(feature = "burn")]
mod burn_device;
mod capture;
mod copies;
mod engine;
mod error;
mod kernel_writes;
mod kernels;
mod memory;
mod pages;
mod refusals;
mod report;
mod resource;
mod runtime;
mod server;
mod stock;
#[cfg(feature = "stress")]
mod stress;
mod table;
mod taints;
mod version;
mod work;

pub use error::Error;
pub use pages::Pages;
pub use resource::{Pinned, PinnedStorage};
pub use restow::{self, Config};
pub use runtime::{Restow, RestowRuntime};
pub use server::RestowServer;
#[cfg(feature = "stress")]
pub use stress::Stress;
