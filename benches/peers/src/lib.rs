//! restow beside cubecl-server, VMA, gpu-allocator and offset-allocator, on the same work in one run.
//!
//! Every allocator goes through the same loop, `restow_bench::Player`. The method is in
//! `docs/benchmarks.md`.

mod driver;
mod gpu;
mod heap;
mod ledger;
mod options;
mod sections;
mod subjects;
mod summary;
mod table;
mod timing;

pub use gpu::compare_on_device;
pub use sections::compare_simulated;
