//! A driver that rounds pages up, as NVIDIA's does under Vulkan: all that it takes is counted, and
//! budgets of any size still hold.

use restow::storage::Probe;
use restow::storage::packing::Contents;
use restow::storage::sim::{SimQueue, SimStorage};
use restow::{Config, Error, Handle, Layout, Lifetime, Manager, Request};
use restow_bench::{Moves, Restow, Workload, player};
use restow_tests::Rng;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

fn rounding_storage() -> (SimStorage, Probe) {
    let mut limits = SimStorage::default_limits();
    limits.round_pages(64 << 10, 2 * MIB);
    let storage = SimStorage::with_limits(limits);
    let probe = storage.probe();
    (storage, probe)
}

#[test]
fn the_traces_fit_tight_budgets_and_the_driver_holds_what_is_reported() {
    for trace in Workload::six() {
        for (peak, times) in [(trace.peak_live, 1.03), (256 * MIB, 1.1), (MIB, 2.0)] {
            let trace = trace.scaled(trace.peak_live / peak);
            for layout in [Layout::Compact, Layout::Arena] {
                let ((storage, probe), name) = (rounding_storage(), &trace.name);
                let (queue, budget) = (storage.queue(), (trace.peak_live as f64 * times) as u64);
                let manager = Manager::new(storage, Config::new().layout(layout).budget(budget));
                let mut player =
                    player(Restow::new(manager.unwrap(), queue, Moves::Allowed), trace.slots);
                assert_eq!(player.play(&trace.ops), Ok(()), "{name}, {layout}, {budget}");
                let (reported, driver) = (player.usage(), probe.usage());
                assert_eq!(reported.from_driver, driver.total_bytes, "{name}, {layout}, {budget}");
                assert!(driver.peak_bytes <= budget, "{name}, {layout}, {budget}");
            }
        }
    }
}

#[test]
fn a_small_budget_is_filled_with_pages_that_are_rounded_finely() {
    for budget in [256 * KIB, MIB, 3 * MIB, 5 * MIB + 512 * KIB, 21 * MIB] {
        let (storage, probe) = rounding_storage();
        let config = Config::new().layout(Layout::Compact).budget(budget);
        let manager = Manager::new(storage, config).unwrap();
        let handles: Vec<_> = std::iter::from_fn(|| manager.reserve(64 * KIB).ok()).collect();
        assert_eq!((handles.len() as u64 * 64 * KIB, probe.usage().peak_bytes), (budget, budget));
    }
}

#[test]
fn sizes_just_over_the_drivers_unit_still_fill_a_budget() {
    for budget in [21 * MIB, 41 * MIB, 200 * MIB, 1000 * MIB] {
        for size in [MIB + KIB, 2 * MIB + KIB, 4 * MIB + KIB] {
            let storage = rounding_storage().0;
            let (mut queue, config) = (storage.queue(), Config::new().layout(Layout::Compact));
            let manager = Manager::new(storage, config.budget(budget).park(true)).unwrap();
            let reserve = || manager.reserve_moving(size, &mut queue).ok();
            let handles: Vec<_> = std::iter::from_fn(reserve).collect();
            let unused = budget - handles.len() as u64 * size;
            // The manual promises room for any request that leaves 8 MiB of the budget free.
            assert!(unused < size + 8 * MIB, "{unused} of {budget}, by {size}");
        }
    }
}

#[test]
fn one_allocation_is_counted_at_its_rounded_size_or_refused() {
    for (layout, lazy) in
        [Layout::Compact, Layout::Exclusive].into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let manager = |budget| {
            let ((storage, probe), config) = (rounding_storage(), Config::new().layout(layout));
            (Manager::new(storage, config.lazy(lazy).budget(budget)).unwrap(), probe)
        };
        let size = 4 * MIB + KIB;
        assert!(matches!(manager(6 * MIB - KIB).0.reserve(size), Err(Error::Full(_))), "{layout}");
        let (manager, probe) = manager(6 * MIB);
        let handle = manager.reserve(size).unwrap();
        manager.resolve(&handle).unwrap();
        assert_eq!((manager.report().reserved_bytes, probe.usage().held_bytes), (6 * MIB, 6 * MIB));
    }
}

#[test]
fn a_request_that_fits_only_unrounded_is_placed_by_a_trade() {
    for seed in 0..40 {
        let (storage, rng) = (rounding_storage().0, &mut Rng::new(seed));
        let (mut queue, budget) = (storage.queue(), 100 * MIB + rng.below(2 * MIB));
        let config = Config::new().layout(Layout::Compact).budget(budget);
        let (manager, mut live) = (Manager::new(storage, config).unwrap(), Vec::new());
        for _ in 0..300 {
            let size = 256 * (1 + rng.below(30 * MIB / 256));
            while manager.report().live_bytes + size + 8 * MIB > budget {
                live.swap_remove(rng.index(live.len()));
            }
            live.push(manager.reserve_moving(size, &mut queue).unwrap());
        }
    }
}

/// Fills a budget until many requests in a row are refused, with frees between them so that pages are mixed.
fn fill(manager: &Manager<SimStorage>, queue: &mut SimQueue, rng: &mut Rng) -> Vec<Handle> {
    let (largest, is_mixed) = (rng.pick(&[300 * KIB, 3 * MIB, 12 * MIB]), rng.one_in(2));
    let (mut live, mut refusals) = (Vec::new(), 0);
    while refusals < 30 {
        let mut request = Request::new(1 + rng.below(largest));
        if is_mixed && rng.one_in(3) {
            let lifetime =
                rng.pick(&[Lifetime::Persistent, Lifetime::Transient, Lifetime::Dedicated]);
            request = request.lifetime(lifetime).align(1 << rng.below(17));
        }
        match manager.reserve_moving(request, queue) {
            Ok(handle) => live.push(handle),
            Err(_) => refusals += 1,
        }
        if refusals < 10 && !live.is_empty() && rng.one_in(4) {
            live.swap_remove(rng.index(live.len()));
        }
    }
    live
}

#[test]
fn what_fitted_before_a_sleep_fits_after_it() {
    let layouts = [Layout::Compact, Layout::Arena, Layout::Adaptive, Layout::Exclusive];
    for (seed, layout) in (0..1200).zip(layouts.into_iter().cycle()) {
        let rng = &mut Rng::new(seed);
        let contents = rng.pick(&[Contents::Random, Contents::Bf16]);
        let storage = if rng.one_in(4) { SimStorage::new() } else { rounding_storage().0 };
        let storage = storage.with_contents(contents);
        let (budget, parks) = (MIB + rng.below(60 * MIB), !rng.one_in(4));
        let (queue, config) = (&mut storage.queue(), Config::new().layout(layout).park(parks));
        let manager = Manager::new(storage, config.budget(budget)).unwrap();
        let _live = fill(&manager, queue, rng);
        for _ in 0..2 {
            assert_eq!(manager.sleep(queue).unwrap().reserved_bytes, 0);
            assert_eq!(manager.wake(queue), Ok(()), "seed {seed}");
            let report = manager.report();
            assert!(report.parked_bytes == 0 && report.peak_reserved_bytes <= budget, "{report}");
            manager.check_invariants();
        }
    }
}
