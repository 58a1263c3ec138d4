//! restow's server over CubeCL's wgpu runtime. Every test needs a Vulkan device.
//!
//! They are one program, since each program takes long to link.

mod budgets;
mod captures;
mod crossings;
mod exported;
mod failures;
mod rig;
mod serving;
mod vulkan;
