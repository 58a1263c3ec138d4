//! Plays the six traces once on the simulated back end, for callgrind to count the instructions:
//!
//! ```sh
//! cargo build --release -p restow-bench --example instructions
//! valgrind --tool=callgrind --toggle-collect='*::counted' target/release/examples/instructions [LAYOUT]
//! ```

use restow::Layout;
use restow_bench::{Moves, Op, Restow, Workload, player};

/// All that is counted: making a manager, playing a trace on it, and dropping it.
#[inline(never)]
fn counted(trace: &Workload, layout: Layout) {
    let mut player = player(Restow::simulated(layout, Moves::Allowed, None), trace.slots);
    player.play(&trace.ops).expect("there is no budget");
}

fn main() {
    let layout = std::env::args().nth(1).map_or(Ok(Layout::Compact), |name| name.parse());
    let layout = layout.expect("the argument is a layout");
    for trace in Workload::six() {
        counted(&trace, layout);
        let allocations = trace.ops.iter().filter(|op| matches!(op, Op::Allocate { .. })).count();
        println!("{}: {allocations} allocations", trace.name);
    }
}
