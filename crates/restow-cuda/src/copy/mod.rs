//! restow's copies: a list becomes a [`Plan`] of launches, which a stream runs now or in a batch.

mod kernels;
mod launch;
mod plan;
mod queue;
mod recorder;
mod slide;
mod table;
mod workspace;

pub(crate) use kernels::Kernels;
pub(crate) use launch::Launcher;
pub use queue::CudaQueue;
pub use recorder::CudaRecorder;
