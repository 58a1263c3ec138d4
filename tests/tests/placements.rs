//! Digests of where each layout puts the allocations of the six traces, and of what spilling sends where.
//!
//! A refactor leaves them alone. A change of policy changes them, and replaces `placements.txt` or
//! `traffic.txt` with the table that the test prints.

use std::fmt::Write;

use restow::storage::sim::SimStorage;
use restow::{Config, Layout, Manager};
use restow_bench::{Moves, Restow, Workload, player};
use restow_tests::Journal;
use restow_trace::{Replay, Trace};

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

/// The bytes that cross the link and move on the device in a replay under `share` of the trace's peak.
fn traffic(trace: &Trace, layout: Layout, share: f64, works_ahead: bool) -> String {
    let storage = SimStorage::new();
    let [mut queue, fetch, copy_out] = [(); 3].map(|()| storage.queue());
    let budget = (trace.peak_live_bytes() as f64 * share) as u64;
    let config = Config::new().layout(layout).budget(budget).spill(u64::MAX);
    let mut manager = Manager::new(storage, config).unwrap();
    if works_ahead {
        manager = manager.with_spill_queues(fetch, copy_out).unwrap();
    }
    let journal = Journal::of(&manager);
    let figures = Replay::new(trace).run(&manager, &mut queue).unwrap().figures;
    journal.assert_valid();
    let [out, back, moved] =
        [figures.spilled_bytes, figures.fetched_bytes, figures.moved_bytes].map(|it| it >> 20);
    format!("{out:>8}{back:>9}{moved:>9}  {:016x}", journal.digest())
}

#[test]
fn spill_traffic_is_as_recorded() {
    let mut table = "trace            layout   share ahead  MiB out     back    moved\n".to_owned();
    for (name, share) in
        [("gpt2-train", 0.5), ("llama-chat", 0.6), ("llama-decode", 0.4), ("lora-checkpoint", 0.75)]
    {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../benches/traces/uses");
        let trace = Trace::open(format!("{folder}/{name}.trace.gz")).unwrap();
        for layout in [Layout::Compact, Layout::Arena] {
            for ahead in [false, true] {
                let traffic = traffic(&trace, layout, share, ahead);
                writeln!(table, "{name:<17}{layout:<9}{share:<6}{ahead:<6}{traffic}").unwrap();
            }
        }
    }
    assert!(table == include_str!("traffic.txt"), "the traffic has changed:\n{table}");
}
