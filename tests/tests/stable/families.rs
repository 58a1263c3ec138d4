//! The stable layout on families of hard workloads, beside a model of PyTorch's default allocator.

use std::ops::Range;

use restow_bench::{Lag, PyTorchDefault, StableFamily, StableRun, Workload};

fn members(families: &[StableFamily], seeds: Range<u64>) -> impl Iterator<Item = Workload> {
    families.iter().flat_map(move |family| seeds.clone().map(|seed| family.member(seed)))
}

fn unlimited(workload: &Workload, lag: Lag) -> StableRun {
    StableRun::play(workload, u64::MAX, lag).unwrap()
}

fn assert_fits_where_pytorch_does(workload: &Workload, lag: Lag) {
    let needed = workload.smallest_budget(|it| PyTorchDefault::play(workload, it).is_some());
    let outcome = StableRun::play(workload, needed + workload.peak_live / 100, lag).map(drop);
    assert!(outcome.is_ok(), "{}, {lag:?}: {outcome:?}", workload.name);
}

#[test]
fn converting_a_model_holds_little_and_fits_where_pytorch_does() {
    for workload in members(&StableFamily::CONVERSIONS, 0..4) {
        for lag in Lag::BOTH {
            assert_fits_where_pytorch_does(&workload, lag);
            let peak = unlimited(&workload, lag).peak;
            assert!(peak <= 1.06, "{}, {lag:?}: {peak}", workload.name);
        }
    }
}

#[test]
fn small_survivors_keep_no_more_than_under_pytorch() {
    for workload in members(&[StableFamily::SmallSurvivors], 0..4) {
        assert_fits_where_pytorch_does(&workload, Lag::Long);
        let held = PyTorchDefault::play(&workload, u64::MAX).unwrap().peak_reserved;
        let report = unlimited(&workload, Lag::Long).last;
        assert!(report.peak_reserved_bytes <= held, "{}: {report}", workload.name);
    }
}

#[test]
fn idle_pieces_are_cut_anew_so_that_later_survivors_fit_where_pytorch_does() {
    for workload in members(&[StableFamily::SecondModel, StableFamily::RandomPhases], 0..12) {
        Lag::BOTH.into_iter().for_each(|lag| assert_fits_where_pytorch_does(&workload, lag));
    }
}

/// In these members, a few in thousands of small blocks survive.
#[test]
fn small_blocks_strand_no_more_than_under_pytorch() {
    for (seed, lag) in [(91, Lag::None), (111, Lag::Long)] {
        assert_fits_where_pytorch_does(&StableFamily::RandomPhases.member(seed), lag);
    }
}

#[test]
fn changing_sizes_take_few_mappings_and_fit_where_pytorch_does() {
    for workload in members(&StableFamily::RESTLESS, 0..3) {
        assert_fits_where_pytorch_does(&workload, Lag::Long);
        let mappings = unlimited(&workload, Lag::Long).last.driver_mappings;
        assert!(mappings <= 5000, "{}: {mappings}", workload.name);
    }
}

#[test]
fn any_repeating_step_holds_little_and_soon_calls_the_driver_for_nothing() {
    for workload in members(&[StableFamily::RepeatingSteps], 0..40) {
        assert_fits_where_pytorch_does(&workload, Lag::Long);
        let run = unlimited(&workload, Lag::Long);
        assert!(run.peak <= 1.05, "{}: {}", workload.name, run.peak);
        assert_eq!(run.steps[8].driver_mappings, run.last.driver_mappings, "{}", workload.name);
    }
}

#[test]
fn the_worst_cases_for_time_call_the_driver_little_and_then_hardly_at_all() {
    // The ms that the host needs to launch either program. The device runs beside the driver's calls.
    const LAUNCHES: f64 = 10.0;
    // The ms that the first and a warm run took on PyTorch's default allocator.
    let cases =
        [(StableFamily::GrowingTensor, 34.0, 10.0), (StableFamily::RandomSizes, 28.0, 26.0)];
    for (family, first, warm) in cases {
        let times = unlimited(&family.member(0), Lag::Long).driver_ms_by_step();
        assert!(times[0] <= 3.0 * first - LAUNCHES, "{family:?}: {times:?}");
        assert!(times.windows(2).all(|it| it[1] - it[0] <= 0.2 * warm), "{family:?}: {times:?}");
    }
}
