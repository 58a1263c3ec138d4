//! How much the default configuration holds, gets from the driver and moves, on the simulated back end.

use restow::storage::sim::{SimQueue, SimStorage};
use restow::{Config, Handle, Layout, Manager};
use restow_bench::{Moves, Op, Recovery, Restow, Usage, Workload, player};

const MIB: u64 = 1 << 20;

fn run(workload: &Workload, layout: Layout, budget: Option<f64>) -> Option<Usage> {
    let budget = budget.map(|times| (workload.peak_live as f64 * times) as u64);
    let mut player = player(Restow::simulated(layout, Moves::Allowed, budget), workload.slots);
    player.play(&workload.ops).ok().map(|()| player.usage())
}

fn ratio(bytes: u64, base: u64) -> f64 {
    bytes as f64 / base as f64
}

fn manager(config: Config) -> (Manager<SimStorage>, SimQueue) {
    let storage = SimStorage::new();
    let queue = storage.queue();
    (Manager::new(storage, config).unwrap(), queue)
}

#[test]
fn the_traces_stay_near_their_live_bytes_with_few_driver_bytes_and_moves() {
    for trace in Workload::six() {
        for (layout, peak, driver) in [(Layout::Compact, 1.05, 4.0), (Layout::Arena, 1.02, 1.1)] {
            let usage = run(&trace, layout, None).unwrap();
            let name = format!("{} on {layout}: {usage:?}", trace.name);
            assert!(ratio(usage.peak_reserved, trace.peak_live) <= peak, "{name}");
            assert!(ratio(usage.from_driver, trace.peak_live) <= driver, "{name}");
            assert!(ratio(usage.moved, trace.allocated) <= 0.1, "{name}");
        }
    }
}

#[test]
fn a_trace_that_fits_a_budget_fits_every_larger_one() {
    for trace in Workload::six() {
        for (layout, least) in [(Layout::Compact, 1.02), (Layout::Arena, 1.005)] {
            let near = (0..12).map(|step| least + 0.003 * f64::from(step));
            for times in near.chain([1.07, 1.1, 1.2, 1.5, 2.0, 5.0]) {
                let usage = run(&trace, layout, Some(times));
                let within =
                    usage.is_some_and(|usage| ratio(usage.peak_reserved, trace.peak_live) <= times);
                assert!(within, "{} on {layout} at {times}: {usage:?}", trace.name);
            }
        }
    }
}

#[test]
fn bindings_and_cleanups_cost_the_compact_layout_little() {
    for trace in Workload::six() {
        for (what, variant) in
            [("bound", trace.bound_for_life(0.02, 1)), ("cleaned", trace.cleaned_at_every_step())]
        {
            let peak =
                ratio(run(&variant, Layout::Compact, None).unwrap().peak_reserved, trace.peak_live);
            assert!(peak <= 1.10, "{}, {what}: {peak}", trace.name);
        }
    }
}

#[test]
fn a_cleanup_recovers_nearly_all_and_moves_each_byte_at_most_once() {
    for layout in [Layout::Compact, Layout::Arena] {
        for (percent, seed) in
            [50, 75, 90].into_iter().flat_map(|percent| (0..10).map(move |s| (percent, s)))
        {
            let recovery = Recovery::new(8 << 30, percent, seed);
            let mut player =
                player(Restow::simulated(layout, Moves::Allowed, None), recovery.slots);
            player.play(&recovery.ops).unwrap();
            let before = player.usage();
            player.play(&[Op::Cleanup]).unwrap();
            let after = player.usage();
            let name = format!("{layout}, {percent}%, seed {seed}: {before:?} to {after:?}");
            assert!(ratio(after.reserved, recovery.live) <= 1.01, "{name}");
            assert!(after.moved - before.moved <= recovery.live, "{name}");
            // An arena has no other page to lend it scratch.
            let scratch = if layout == Layout::Arena { 7 * MIB } else { 0 };
            assert!(after.peak_reserved <= before.peak_reserved + scratch, "{name}");
        }
    }
}

#[test]
fn small_allocations_in_a_large_page_do_not_block_its_return() {
    for &layout in Layout::ALL.iter().filter(|&&layout| layout != Layout::Adaptive) {
        let (manager, mut queue) =
            manager(Config::new().layout(layout).budget(160 * MIB).park(false));
        drop(manager.reserve_moving(110 * MIB, &mut queue).unwrap());
        let kept: Vec<_> =
            (0..10).map(|_| manager.reserve_moving(MIB, &mut queue).unwrap()).collect();
        manager.reserve_moving(110 * MIB, &mut queue).unwrap();
        assert_eq!(manager.report().live_bytes, kept.len() as u64 * MIB);
    }
}

#[test]
fn a_buffer_that_keeps_growing_rarely_calls_the_driver() {
    for layout in [Layout::Compact, Layout::Arena] {
        for (free_first, budget) in [(false, None), (true, None), (false, Some(150 * MIB))] {
            let (manager, mut queue) = manager(
                budget.into_iter().fold(Config::new().layout(layout).park(false), Config::budget),
            );
            let mut buffer = None;
            for step in 0..=2000 {
                buffer.take_if(|_| free_first);
                buffer = Some(manager.reserve_moving(64 * MIB + 4096 * step, &mut queue).unwrap());
            }
            let report = manager.report();
            assert!(ratio(report.peak_reserved_bytes, report.peak_live_bytes) < 1.1, "{report}");
            assert!(report.driver_allocations < 100, "{report}");
        }
    }
}

#[test]
fn after_a_huge_allocation_and_a_cleanup_a_little_reserves_a_little() {
    for &layout in Layout::ALL {
        for keeps_one in [false, true] {
            let (manager, mut queue) = manager(Config::new().layout(layout));
            drop(manager.reserve_moving(3 << 30, &mut queue).unwrap());
            let _kept = keeps_one.then(|| manager.reserve_moving(MIB, &mut queue).unwrap());
            manager.cleanup(&mut queue).unwrap();
            let _little = manager.reserve_moving(MIB / 2, &mut queue).unwrap();
            assert!(manager.report().reserved_bytes <= 6 * MIB, "{}", manager.report());
        }
    }
}

#[test]
fn memory_is_kept_for_the_next_step_and_given_back_after_long_disuse() {
    // The stable layout keeps idle memory until a trim, as PyTorch's own allocator does.
    for &layout in Layout::ALL.iter().filter(|&&layout| layout != Layout::Stable) {
        let (manager, mut queue) = manager(Config::new().layout(layout));
        let mut churn = |count| {
            (0..count).for_each(|_| drop(manager.reserve_moving(4096, &mut queue).unwrap()))
        };
        for _ in 0..20 {
            drop(manager.reserve(400 * MIB).unwrap());
            churn(4000);
        }
        assert!(manager.report().driver_bytes < 800 * MIB, "{}", manager.report());
        churn(60_000);
        assert!(manager.report().reserved_bytes <= 6 * MIB, "{}", manager.report());
    }
}

#[test]
fn where_moving_stops_paying_the_pool_grows() {
    // Each round frees small blocks that lie far apart, and asks for a block that no gap holds.
    for layout in [Layout::Compact, Layout::Arena] {
        let (manager, mut queue) = manager(Config::new().layout(layout).slack(0.0));
        let mut reserve = |size| Some(manager.reserve_moving(size, &mut queue).unwrap());
        let mut small: Vec<Option<Handle>> = (0..4096).map(|_| reserve(MIB / 4)).collect();
        for round in 0..600 {
            let chosen = || (0..64).map(move |index| (index * 64 + round * 7) % 4096);
            chosen().for_each(|index| small[index] = None);
            drop(reserve(16 * MIB));
            chosen().for_each(|index| small[index] = reserve(MIB / 4));
        }
        let report = manager.report();
        assert!(report.moved_bytes <= report.allocated_bytes, "{report}");
    }
}

#[test]
fn loading_large_allocations_of_unlike_sizes_moves_little() {
    let runs = [(200, 200..400), (100, 200..400), (400, 100..200), (60, 500..1500), (500, 8..64)];
    for (count, sizes) in runs {
        for seed in 0..4 {
            let (manager, mut queue) = manager(Config::new().layout(Layout::Compact));
            let mut rng = restow_tests::Rng::new(seed);
            let mut size = || sizes.start * MIB + rng.below((sizes.end - sizes.start) * MIB);
            let _held: Vec<_> =
                (0..count).map(|_| manager.reserve_moving(size(), &mut queue).unwrap()).collect();
            let report = manager.report();
            assert!(ratio(report.moved_bytes, report.allocated_bytes) <= 0.1, "{report}");
            assert!(ratio(report.peak_reserved_bytes, report.live_bytes) <= 1.05, "{report}");
        }
    }
}
