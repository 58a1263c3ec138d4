//! The stable layout, on the simulated devices.

mod families;
mod footprint;
mod model;
mod rules;
