//! The manager on the simulated devices, which can show what a real one hides.

mod arena;
mod faults;
mod limits;
mod misuse;
mod ordering;
mod reports;
mod rig;
mod threads;
