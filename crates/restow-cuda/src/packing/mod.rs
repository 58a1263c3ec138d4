//! Packing: the kernels, their launches on raw addresses, and a copy queue's jobs.

mod jobs;
mod kernels;
mod packer;

pub(crate) use jobs::JobRunner;
pub(crate) use kernels::PackingKernels;
pub(crate) use packer::Packer;
