#![doc = include_str!("../README.md")]

mod commands;
mod compare;
mod decode;
mod device;
mod dice;
mod instance;
mod kernels;
mod memory;
mod tensor;
mod train;

pub use compare::{Workload, compare};
pub use decode::Decode;
pub use device::Device;
pub use memory::Graph;
pub use tensor::{Factor, Runtime, Tensor};
pub use train::Train;

/// Runs the manual's examples as doctests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/integrating.md")]
struct Manual;
