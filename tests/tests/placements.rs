//! Digests of where each layout puts the allocations of the six traces.
//!
//! A refactor leaves them alone. A change of policy changes them, and replaces `placements.txt`
//! with the table that this test prints.

use std::fmt::Write;

use restow::storage::sim::SimStorage;
use restow::{Config, Layout, Manager};
use restow_bench::{Moves, Restow, Workload, player};
use restow_tests::Journal;

fn digest(workload: &Workload, layout: Layout) -> u64 {
    let storage = SimStorage::new();
    let queue = storage.queue();
    let manager = Manager::new(storage, Config::new().layout(layout)).unwrap();
    let journal = Journal::of(&manager);
    player(Restow::new(manager, queue, Moves::Allowed), workload.slots)
        .play(&workload.ops)
        .unwrap();
    journal.assert_valid();
    journal.digest()
}

#[test]
fn placements_are_as_recorded() {
    let mut table = String::new();
    for trace in Workload::six() {
        for &layout in Layout::ALL {
            writeln!(table, "{:<20}{layout:<11}{:016x}", trace.name, digest(&trace, layout))
                .unwrap();
        }
    }
    assert!(table == include_str!("placements.txt"), "placements have changed:\n{table}");
}
