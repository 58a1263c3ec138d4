//! The watcher, on the stand-in driver.

mod calls;
mod graphs;
mod harness;
