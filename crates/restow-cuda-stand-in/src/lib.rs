//! A stand-in for `libcuda.so.1`, with the functions that restow and its tests call. It is a test
//! aid, and no back end: `cargo xtask test cuda` puts it on the loader's path.
//!
//! | it has | so that a test sees |
//! |---|---|
//! | pieces that are files, mapped with `mmap` | real aliasing, and a real fault on an unmapped address |
//! | streams that run only what a wait needs, as late as they can | a missing wait |
//! | a sticky error for work on memory that is gone | a release that came too early |
//! | frees that wait for all work, and the rules of captures | a call that blocks, or ruins a graph |
//! | `stand_in_lack` | a machine that keeps less than its attributes promise |
//! | `stand_in_fail` and `stand_in_objects` | every failure's handling, and leaks |
//!
//! It runs no PTX. It knows restow's kernels by name, and does what each should do.
//! A kernel whose name starts with "idle" does nothing.
//!
//! Each exported function has the name, arguments and safety rules of cuda.h. Where that asks for a
//! pointer to write to, it takes a reference.
#![cfg(target_os = "linux")]
#![allow(non_snake_case, reason = "the driver's own names")]

mod captures;
mod commands;
mod devices;
mod exports;
mod faults;
mod functions;
mod graphs;
mod handle;
mod kernels;
mod lacks;
mod memory;
mod nodes;
mod packing;
mod schedule;
mod state;
mod status;
mod streams;
