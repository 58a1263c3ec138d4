//! The functions of cuda.h, by topic. They find their objects in the [state](crate::state), and leave
//! the rules to those.

mod captures;
mod devices;
mod kernels;
mod memory;
mod nodes;
mod streams;
mod unsupported;
