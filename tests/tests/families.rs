//! The families of hard workloads, each with several counts, sizes and seeds, on the simulated back end.

use restow::storage::sim::SimStorage;
use restow::storage::{ArenaLimits, Limits};
use restow::{Config, Layout, Lifetime, Manager, Report, Request};
use restow_bench::{Family, Op, Workload};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const SEEDS: u64 = 4;

fn members(families: impl IntoIterator<Item = Family>) -> impl Iterator<Item = Workload> {
    families.into_iter().flat_map(|family| (0..SEEDS).map(move |seed| family.member(seed)))
}

fn every_member() -> impl Iterator<Item = Workload> {
    members(Family::FINE.into_iter().chain(Family::COARSE))
}

fn play_as(workload: &Workload, limits: Limits, config: Config, lifetime: Lifetime) -> Report {
    let storage = SimStorage::with_limits(limits);
    let mut queue = storage.queue();
    let manager = Manager::new(storage, config).unwrap();
    let mut slots = vec![None; workload.slots];
    for &op in &workload.ops {
        match op {
            Op::Allocate { slot, size } => {
                let handle =
                    manager.reserve_moving(Request::new(size).lifetime(lifetime), &mut queue);
                slots[slot as usize] =
                    Some(handle.unwrap_or_else(|it| panic!("{}: {it}", workload.name)));
            }
            Op::Free(slot) => slots[slot as usize] = None,
            _ => {}
        }
    }
    manager.check_invariants();
    manager.report()
}

fn play(workload: &Workload, config: Config) -> Report {
    play_as(workload, SimStorage::default_limits(), config, Lifetime::Transient)
}

fn times(workload: &Workload, factor: f64) -> u64 {
    (workload.peak_live as f64 * factor) as u64
}

/// The peak with every size rounded up to the alignment, which is at most this much more.
fn aligned_peak(workload: &Workload) -> u64 {
    workload.peak_live + 255 * workload.slots as u64
}

#[test]
fn small_allocations_stay_near_their_live_bytes_with_few_driver_calls() {
    for workload in members(Family::FINE) {
        let report = play(&workload, Config::new());
        let is_near = report.peak_reserved_bytes <= times(&workload, 1.12);
        assert!(is_near && report.driver_allocations <= 1000, "{}: {report}", workload.name);
        play(&workload, Config::new().budget(times(&workload, 1.15)).park(false));
    }
}

#[test]
fn no_family_moves_more_than_three_fifths_of_what_it_allocates() {
    for workload in every_member() {
        for layout in [Layout::Compact, Layout::Arena] {
            let report = play(&workload, Config::new().layout(layout));
            assert!(
                5 * report.moved_bytes <= 3 * workload.allocated,
                "{}: {report}",
                workload.name
            );
        }
    }
}

#[test]
fn every_workload_passes_at_its_aligned_peak_and_8_mib_and_above() {
    for workload in every_member().chain(Workload::six()) {
        for over in [0, times(&workload, 0.02), times(&workload, 0.3)] {
            let config = Config::new().budget(aligned_peak(&workload) + 8 * MIB + over);
            play(&workload, config.clone());
            play(&workload, config.layout(Layout::Arena).park(false));
        }
    }
}

#[test]
fn a_rising_buffer_with_survivors_neither_thrashes_the_driver_nor_strands_pages() {
    for workload in members([Family::RisingWithSurvivors]) {
        let compact = play(&workload, Config::new());
        assert!(compact.driver_bytes <= times(&workload, 12.0), "{compact}");
        assert!(compact.peak_reserved_bytes <= times(&workload, 1.3), "{compact}");
        let adaptive = play(&workload, Config::new().layout(Layout::Adaptive));
        assert!(adaptive.peak_reserved_bytes <= times(&workload, 5.0), "{adaptive}");
    }
}

/// As AMD's drivers have it.
fn limited(buffer: u64) -> Limits {
    let mut limits = SimStorage::default_limits();
    limits.max_driver_allocations = 4096;
    limits.max_page_size = limits.max_page_size.min(buffer);
    limits.arena = Some(ArenaLimits::new(64 << 10, buffer));
    limits
}

#[test]
fn a_device_that_counts_its_allocations_is_filled_to_its_budget() {
    for workload in members([Family::ThreeSizes, Family::ExpertWeights]) {
        for layout in [Layout::Compact, Layout::Arena] {
            for lifetime in [Lifetime::Transient, Lifetime::Persistent] {
                let config =
                    Config::new().layout(layout).budget(times(&workload, 1.15)).park(false);
                play_as(&workload, limited(4 * GIB), config, lifetime);
            }
        }
    }
}

#[test]
fn several_arenas_keep_the_promise_where_one_is_too_small() {
    for workload in Workload::six() {
        for buffer in [2 * GIB, 4 * GIB] {
            let arenas = workload.peak_live.div_ceil(buffer);
            let config = Config::new()
                .layout(Layout::Arena)
                .budget(aligned_peak(&workload) + arenas * 8 * MIB);
            let report = play_as(&workload, limited(buffer), config, Lifetime::Transient);
            assert!(report.pools[0].pages >= arenas.min(2), "{}: {report}", workload.name);
        }
    }
}

#[test]
fn strictly_aligned_requests_share_pages() {
    let manager = Manager::new(SimStorage::with_limits(limited(4 * GIB)), Config::new()).unwrap();
    let _held: Vec<_> =
        (0..10_000).map(|_| manager.reserve(Request::new(1024).align(4096)).unwrap()).collect();
    let report = manager.report();
    assert!(report.driver_allocations <= 30 && report.reserved_bytes <= 50 * MIB, "{report}");
}

#[test]
fn caches_that_grow_from_small_stay_near_their_live_bytes() {
    let (mut ops, sizes) = (Vec::new(), (1..70).map(|step| step * 768 * 1024));
    for (step, size) in sizes.enumerate() {
        let (new, old) = if step % 2 == 0 { (0, 64) } else { (64, 0) };
        for cache in 0..64 {
            ops.push(Op::Allocate { slot: new + cache, size });
            ops.extend((step > 0).then_some(Op::Free(old + cache)));
        }
    }
    let workload = Workload::new("from small", ops);
    let report = play(&workload, Config::new());
    assert!(report.peak_reserved_bytes <= times(&workload, 1.12), "{report}");
}

#[test]
fn one_lifetime_gets_the_memory_that_the_other_has_freed() {
    for seed in 0..SEEDS {
        let (storage, mut rng) = (SimStorage::new(), restow_tests::Rng::new(seed));
        let (mut queue, mut live) = (storage.queue(), Vec::new());
        let manager = Manager::new(storage, Config::new()).unwrap();
        for lifetime in [Lifetime::Persistent, Lifetime::Transient].repeat(3) {
            while manager.report().live_bytes < 2 * GIB {
                let request = Request::new(MIB + rng.below(30 * MIB)).lifetime(lifetime);
                live.push(manager.reserve_moving(request, &mut queue).unwrap());
            }
            live.retain(|_| rng.one_in(3));
        }
        let report = manager.report();
        assert!(report.peak_reserved_bytes <= report.peak_live_bytes * 112 / 100, "{report}");
    }
}

#[test]
fn a_page_that_was_pinned_through_one_cleanup_goes_back_at_the_next() {
    for large in [16 * MIB, 300 * MIB, GIB] {
        let storage = SimStorage::new();
        let mut queue = storage.queue();
        let manager = Manager::new(storage, Config::new()).unwrap();
        drop(manager.reserve(large).unwrap());
        let survivor = manager.reserve(3 * MIB).unwrap();
        let pin = manager.bind(&survivor).unwrap();
        manager.cleanup(&mut queue).unwrap();
        assert!(manager.report().reserved_bytes >= large);
        drop(pin);
        manager.cleanup(&mut queue).unwrap();
        assert_eq!(manager.report().reserved_bytes, 3 * MIB);
    }
}
