//! The manager on the simulated devices, which can show what a real one hides.

mod arena;
mod bounded;
mod faults;
mod limits;
mod misuse;
mod ordering;
mod promise;
mod reports;
mod rig;
mod spilling;
mod threads;
mod waits;
