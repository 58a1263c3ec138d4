//! The crate through its public API: one test program, since each takes long to link.

mod journals;
mod packing;
mod profiles;
mod programs;
mod properties;
mod released;
mod replays;
mod snapshots;
mod spilling;
mod support;
mod tables;
mod traces;
