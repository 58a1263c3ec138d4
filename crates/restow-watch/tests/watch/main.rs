//! The watcher, on the stand-in driver.

mod calls;
mod cost;
mod graphs;
mod guests;
mod harness;
mod threads;
