//! The stable layout, on the simulated devices.

mod footprint;
mod model;
mod rules;
