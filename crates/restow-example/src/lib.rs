#![doc = include_str!("../README.md")]

mod commands;
mod compare;
mod decode;
mod device;
mod instance;
mod kernels;
mod memory;
mod owner;
mod run;
mod spill;
mod tensor;
mod train;
mod workload;

pub use compare::compare;
pub use decode::Decode;
pub use device::Device;
pub use spill::{link_rate, spill};
pub use tensor::{Factor, Graph, Runtime, Tensor};
pub use train::Train;
pub use workload::Workload;

// The examples of the manual run as doctests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/manager.md")]
struct ManagerPage;

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/layouts.md")]
struct Layouts;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/spilling.md")]
struct Spilling;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/back-ends.md")]
struct BackEnds;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/formats.md")]
struct Formats;
