//! What the stable layout holds and maps.

use restow::storage::sim::SimStorage;
use restow::{Config, Layout, Manager};
use restow_bench::{Lag, StableFamily, StableRun, Workload};
use restow_tests::Rng;

const MIB: u64 = 1 << 20;

fn manager(budget: u64) -> Manager<SimStorage> {
    Manager::new(SimStorage::new(), Config::new().layout(Layout::Stable).budget(budget)).unwrap()
}

#[test]
fn the_traces_stay_near_their_live_bytes_and_pass_a_tight_budget() {
    for lag in Lag::BOTH {
        let mut peaks = Vec::new();
        for trace in Workload::six() {
            let StableRun { last, peak, .. } = StableRun::play(&trace, u64::MAX, lag).unwrap();
            assert!(peak <= 1.05 && last.moves == 0, "{}: {peak}", trace.name);
            peaks.push(peak);
            let tight =
                StableRun::play(&trace, trace.peak_live + trace.peak_live / 20, lag).map(drop);
            assert!(tight.is_ok(), "{}: {tight:?}", trace.name);
        }
        assert!(peaks.iter().sum::<f64>() / 6.0 <= 1.02, "{peaks:?}");
    }
}

#[test]
fn a_step_that_repeats_calls_the_driver_for_nothing() {
    let trace = Workload::six().into_iter().find(|trace| trace.name == "gpt2-train").unwrap();
    for lag in Lag::BOTH {
        for budget in [u64::MAX, trace.peak_live + trace.peak_live / 25] {
            let reports = StableRun::play(&trace, budget, lag).unwrap().steps;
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

#[test]
fn a_survivor_keeps_only_its_own_pieces_and_a_unit_at_each_edge() {
    let mut rng = Rng::new(2);
    for _ in 0..200 {
        let manager = manager(u64::MAX);
        let sizes: Vec<_> = (0..12).map(|_| MIB + rng.size(1024 * MIB)).collect();
        let mut all: Vec<_> = sizes.iter().map(|&size| manager.reserve(size).unwrap()).collect();
        let index = rng.index(all.len());
        let _survivor = all.swap_remove(index);
        all.clear();
        manager.trim().unwrap();
        // Only an allocation under 10 MiB may lie across more units than its size needs.
        let most = sizes[index].next_multiple_of(2 * MIB);
        let most = if sizes[index] < 10 * MIB { most + 2 * MIB } else { most };
        assert!(manager.report().reserved_bytes <= most, "{index} of {sizes:?}");
    }
}

#[test]
fn a_large_allocation_takes_few_pieces_and_a_weight_fewer() {
    let manager = manager(u64::MAX);
    let (mut all, mut pieces) = (Vec::new(), vec![0]);
    for _ in 0..8 {
        all.push(manager.reserve(1024 * MIB).unwrap());
        pieces.push(manager.report().driver_allocations);
    }
    assert_eq!((pieces[1], pieces[8] - pieces[7]), (12, 2));
}

#[test]
fn a_slack_that_widens_leaves_half_of_the_room_to_others() {
    let workload = StableFamily::GrowingTensor.member(0);
    let peak = |budget| StableRun::play(&workload, budget, Lag::Long).unwrap().peak;
    assert!((1.4..=2.02).contains(&peak(u64::MAX)));
    assert!(peak(workload.peak_live * 7 / 5) <= 1.25);
}
