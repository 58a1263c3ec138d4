//! What the stable layout holds and maps.

use restow::storage::sim::SimStorage;
use restow::{Config, Handle, Layout, Manager, Report};
use restow_bench::{Op, Workload};
use restow_tests::Rng;

const MIB: u64 = 1 << 20;

fn manager(budget: u64) -> Manager<SimStorage> {
    Manager::new(SimStorage::new(), Config::new().layout(Layout::Stable).budget(budget)).unwrap()
}

/// The report after each step.
fn play(workload: &Workload, budget: u64) -> restow::Result<Vec<Report>> {
    let (manager, mut reports) = (manager(budget), Vec::new());
    let mut slots: Vec<Option<Handle>> = vec![None; workload.slots];
    for &op in &workload.ops {
        match op {
            Op::Allocate { slot, size } => slots[slot as usize] = Some(manager.reserve(size)?),
            Op::Free(slot) => slots[slot as usize] = None,
            Op::Step => reports.push(manager.report()),
            _ => {}
        }
    }
    manager.check_invariants();
    Ok(reports)
}

#[test]
fn the_traces_stay_near_their_live_bytes_and_pass_a_tight_budget() {
    let mut peaks = Vec::new();
    for trace in Workload::six() {
        let last = play(&trace, u64::MAX).unwrap().pop().unwrap();
        let peak = last.peak_reserved_bytes as f64 / trace.peak_live as f64;
        assert!(peak <= 1.06 && last.moves == 0, "{}: {peak}", trace.name);
        peaks.push(peak);
        let tight = play(&trace, trace.peak_live + trace.peak_live / 20);
        assert!(tight.is_ok(), "{}: {tight:?}", trace.name);
    }
    assert!(peaks.iter().sum::<f64>() / 6.0 <= 1.025, "{peaks:?}");
}

#[test]
fn a_step_that_repeats_calls_the_driver_for_nothing() {
    let trace = Workload::six().into_iter().find(|trace| trace.name == "gpt2-train").unwrap();
    let reports = play(&trace, u64::MAX).unwrap();
    let (middle, last) = (&reports[reports.len() / 2], &reports[reports.len() - 1]);
    assert!(last.driver_mappings > last.driver_allocations, "it stitches");
    assert_eq!(
        (middle.driver_mappings, middle.reserved_bytes),
        (last.driver_mappings, last.reserved_bytes)
    );
}

#[test]
fn views_and_addresses_stay_bounded_when_nothing_repeats() {
    let storage = SimStorage::new();
    let probe = storage.probe();
    let manager = Manager::new(storage, Config::new().layout(Layout::Stable)).unwrap();
    let (mut rng, mut slots) = (Rng::new(1), vec![None; 40]);
    let mut pages = Vec::new();
    for round in 1..=30_000 {
        let handle = manager.reserve(rng.size(200 * MIB)).unwrap();
        let at = manager.resolve(&handle).unwrap();
        assert!(at.offset < 4 * manager.report().peak_reserved_bytes, "addresses creep up");
        pages.push(at.page);
        slots[rng.index(40)] = Some(handle);
        // The first half trims, which releases views too. The second leaves that to their bound.
        if round % 100 == 0 && round < 15_000 {
            manager.trim().unwrap();
        }
    }
    let report = manager.report();
    assert!(report.driver_mappings > report.driver_allocations + 20_000, "{report}");
    // Each view that is released advances the generation.
    pages.sort_unstable();
    pages.dedup();
    let kept = pages.len() as u64 - manager.generation();
    assert!(kept < 200, "{kept} of {} views are kept", pages.len());
    slots.clear();
    manager.trim().unwrap();
    assert_eq!((manager.report().reserved_bytes, probe.usage().held_bytes), (0, 0));
}

#[test]
fn small_survivors_keep_no_memory_of_their_large_neighbours() {
    for small in [32 << 10, 64 << 10, 256 << 10, MIB] {
        let manager = manager(2600 * MIB);
        let pair = |_| [4 * MIB, small].map(|size| manager.reserve(size).unwrap());
        let pairs: Vec<_> = (0..500).map(pair).collect();
        let _survivors: Vec<_> = pairs.into_iter().map(|[_, small]| small).collect();
        drop(manager.reserve(1900 * MIB).unwrap());
        manager.trim().unwrap();
        assert!(manager.report().reserved_bytes <= 500 * small + 2 * MIB, "{}", manager.report());
    }
}
