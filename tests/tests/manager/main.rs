//! The manager on the simulated devices, which can show what a real one hides.

mod arena;
mod bounded;
mod cuts;
mod faults;
mod lanes;
mod launches;
mod limits;
mod marks;
mod misuse;
mod operations;
mod ordering;
mod packing;
mod promise;
mod reports;
mod resizing;
mod rig;
mod sleep;
mod spilling;
mod swapping;
mod threads;
mod transfers;
mod waits;
