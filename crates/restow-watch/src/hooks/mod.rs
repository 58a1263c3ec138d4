//! The hooks in the driver's functions, on x86-64 Linux.
//!
//! | modules | job |
//! |---|---|
//! | `call`, `patch`, `prologue` | divert any function to a closure |
//! | `driver` | find the driver's functions, and ask it questions |
//! | `streams` | follow captures |
//! | `guests` | find a runtime's stream, and lend it memory |
//! | `table` | say what each function does |
//! | `reach`, `kernels`, `uploads`, `copies`, `graphs`, `operands` | find the addresses that a call names |
//! | `watcher` | tell the observer |

mod call;
mod copies;
mod driver;
mod graphs;
mod guests;
mod kernels;
mod operands;
mod patch;
mod prologue;
mod reach;
mod streams;
mod table;
mod uploads;
mod watcher;

pub(crate) use guests::{lend, stream_used_by};
pub(crate) use streams::follow_captures;
pub(crate) use watcher::{unknown_functions, watch};
