//! Tests that need a Vulkan device. Those that need sparse residency have `sparse` in their name.

mod arena;
mod conformance;
mod copies;
mod faults;
mod hardware;
mod helper;
mod limits;
mod locks;
mod loss;
mod pages;
mod rig;
mod shim;
mod streams;
