//! The back end on every device of the driver, real or stand-in. With no device, each test fails.
//!
//! They run one at a time, since some hold the device still or count its memory. Those in
//! `stand_in` need that driver's injected errors.

mod conformance;
mod copies;
mod model;
mod pages;
mod rig;
mod spans;
mod stand_in;
mod streams;
