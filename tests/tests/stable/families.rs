//! The stable layout on families of hard workloads, beside a model of PyTorch's default allocator.

use std::ops::Range;

use restow::Report;
use restow_bench::{PyTorchDefault, StableFamily, Workload};

use crate::player::{DEVICES, Device, play, play_unlimited};

fn members(families: &[StableFamily], seeds: Range<u64>) -> impl Iterator<Item = Workload> {
    families.iter().flat_map(move |family| seeds.clone().map(|seed| family.member(seed)))
}

fn assert_fits_where_pytorch_does(workload: &Workload, devices: &[Device]) {
    let budget = PyTorchDefault::smallest_budget(workload) + workload.peak_live / 100;
    for &device in devices {
        let outcome = play(workload, budget, device).map(drop);
        assert!(outcome.is_ok(), "{}, {device:?}: {outcome:?}", workload.name);
    }
}

#[test]
fn converting_a_model_holds_little_and_fits_where_pytorch_does() {
    for workload in members(&StableFamily::CONVERSIONS, 0..4) {
        assert_fits_where_pytorch_does(&workload, &DEVICES);
        for device in DEVICES {
            let (_, peak) = play_unlimited(&workload, device);
            assert!(peak <= 1.06, "{}, {device:?}: {peak}", workload.name);
        }
    }
}

#[test]
fn scattered_survivors_fit_where_pytorch_does() {
    for workload in members(&[StableFamily::SmallSurvivors], 0..4) {
        assert_fits_where_pytorch_does(&workload, &DEVICES);
        let held = PyTorchDefault::play(&workload, u64::MAX).unwrap().peak_reserved;
        let (report, _) = play_unlimited(&workload, Device::Behind);
        assert!(report.peak_reserved_bytes <= held, "{}: {report}", workload.name);
    }
    // Pieces can be cut anew only once the work on them has passed.
    for workload in members(&[StableFamily::SecondModel, StableFamily::RandomPhases], 0..12) {
        assert_fits_where_pytorch_does(&workload, &[Device::Idle]);
    }
}

#[test]
fn changing_sizes_take_few_mappings_and_fit_where_pytorch_does() {
    for workload in members(&StableFamily::RESTLESS, 0..3) {
        assert_fits_where_pytorch_does(&workload, &[Device::Behind]);
        let (report, _) = play_unlimited(&workload, Device::Behind);
        assert!(report.driver_mappings <= 5000, "{}: {}", workload.name, report.driver_mappings);
    }
}

/// The time that an H100's driver would have taken, in ms. A mapping in a view counts as undone too.
fn driver_time(report: &Report) -> f64 {
    let in_views = report.driver_mappings - report.driver_allocations;
    0.053 * report.driver_allocations as f64 + 0.064 * in_views as f64
}

#[test]
fn the_worst_cases_for_time_call_the_driver_little_and_then_hardly_at_all() {
    // The ms that the host needs to launch either program. The device runs beside the driver's calls.
    const LAUNCHES: f64 = 10.0;
    // The ms that the first and a warm run took on PyTorch's default allocator.
    let cases =
        [(StableFamily::GrowingTensor, 34.0, 10.0), (StableFamily::RandomSizes, 28.0, 26.0)];
    for (family, first, warm) in cases {
        let reports = play(&family.member(0), u64::MAX, Device::Behind).unwrap();
        let times: Vec<_> = reports.iter().map(driver_time).collect();
        assert!(times[0] <= 3.0 * first - LAUNCHES, "{family:?}: {times:?}");
        assert!(times.windows(2).all(|it| it[1] - it[0] <= 0.2 * warm), "{family:?}: {times:?}");
    }
}
