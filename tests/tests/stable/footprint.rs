//! What the stable layout holds and maps.

use restow::storage::sim::SimStorage;
use restow::{Config, Layout, Manager};
use restow_bench::Workload;
use restow_tests::Rng;

use crate::player::{DEVICES, play, play_unlimited};

const MIB: u64 = 1 << 20;

fn manager(budget: u64) -> Manager<SimStorage> {
    Manager::new(SimStorage::new(), Config::new().layout(Layout::Stable).budget(budget)).unwrap()
}

#[test]
fn the_traces_stay_near_their_live_bytes_and_pass_a_tight_budget() {
    for device in DEVICES {
        let mut peaks = Vec::new();
        for trace in Workload::six() {
            let (last, peak) = play_unlimited(&trace, device);
            assert!(peak <= 1.05 && last.moves == 0, "{}: {peak}", trace.name);
            peaks.push(peak);
            let tight = play(&trace, trace.peak_live + trace.peak_live / 20, device).map(drop);
            assert!(tight.is_ok(), "{}: {tight:?}", trace.name);
        }
        assert!(peaks.iter().sum::<f64>() / 6.0 <= 1.02, "{peaks:?}");
    }
}

#[test]
fn a_step_that_repeats_calls_the_driver_for_nothing() {
    let trace = Workload::six().into_iter().find(|trace| trace.name == "gpt2-train").unwrap();
    for device in DEVICES {
        for budget in [u64::MAX, trace.peak_live + trace.peak_live / 25] {
            let reports = play(&trace, budget, device).unwrap();
            let (middle, last) = (&reports[reports.len() / 2], &reports[reports.len() - 1]);
            assert!(last.driver_mappings > last.driver_allocations, "it stitches");
            assert_eq!(
                (middle.driver_mappings, middle.reserved_bytes),
                (last.driver_mappings, last.reserved_bytes)
            );
        }
    }
}

#[test]
fn views_and_addresses_stay_bounded_when_nothing_repeats() {
    let storage = SimStorage::new();
    let probe = storage.probe();
    let manager = Manager::new(storage, Config::new().layout(Layout::Stable).slack(0.0)).unwrap();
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
