//! Seeded workloads for allocators, and one way to run them on any allocator.
//!
//! A workload is a list of [`Op`]s made ahead of time, so a timed run draws no random number and
//! looks up no id. The criterion benchmarks here and the comparison in `benches/peers` share them.

mod families;
mod packing;
mod player;
mod pytorch;
mod resolve;
mod script;
mod slow;
mod stable_families;
mod stable_player;
mod subjects;
mod synthetic;
mod waits;
mod workload;

pub use families::Family;
pub use packing::print_packing_speeds;
pub use player::{Player, Refused, Subject, Usage, player};
pub use pytorch::PyTorchDefault;
pub use resolve::Resolver;
pub use slow::{SlowQueue, SlowStorage, SlowTimeline};
pub use stable_families::StableFamily;
pub use stable_player::{Lag, StableRun};
pub use subjects::{Index, Moves, Restow};
pub use synthetic::{CHURN_COUNTS, Churn, Recovery};
pub use waits::{Waiting, WaitingCall};
pub use workload::{Op, Workload};

/// The alignment that every allocator is asked for: the largest that Vulkan lets a device demand of
/// a buffer binding.
pub const ALIGNMENT: u64 = 256;

/// The one range of an allocator that has no driver: the most that 32 bits of [`ALIGNMENT`] reach.
pub const RANGE: u64 = u32::MAX as u64 * ALIGNMENT;
