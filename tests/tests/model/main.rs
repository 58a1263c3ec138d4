//! The manager and the pager against their models, on the reordering device.
//!
//! `RESTOW_SEEDS=FIRST..END` chooses other seeds, to repeat a failure or to search for longer.

mod paging;

use std::ops::Range;
use std::panic::catch_unwind;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use restow::Layout;
use restow_tests::{Counts, Mix, Model, Op, Setup};

const STEPS: usize = 1000;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("RESTOW_SEEDS") else { return 0..600 };
    let (first, end) = text.split_once("..").expect("RESTOW_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

fn run(seed: u64) -> Counts {
    Model::new(Setup::new(seed)).run(Mix::new(seed).take(STEPS))
}

fn run_packing(seed: u64) -> Counts {
    Model::new(Setup::packing(seed)).run(Mix::spilling(seed).take(STEPS))
}

/// Runs them all, and only then fails with those that did.
fn run_seeds(seeds: impl Iterator<Item = u64>, run: fn(u64) -> Counts) -> Vec<Counts> {
    let (mut runs, mut failed) = (Vec::new(), Vec::new());
    for seed in seeds {
        match catch_unwind(|| run(seed)) {
            Ok(counts) => runs.push(counts),
            Err(_) => {
                eprintln!("that was seed {seed}");
                failed.push(seed);
            }
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    runs
}

/// Runs every seed that has this layout, and returns what they did.
fn run_all(layout: Layout) -> impl Fn(fn(&Counts) -> u64) -> u64 {
    let runs = run_seeds(seeds().filter(|&seed| Setup::new(seed).layout == layout), run);
    move |figure| runs.iter().map(figure).sum::<u64>() / runs.len().max(1) as u64
}

#[test]
fn the_compact_layout_keeps_every_byte_through_many_moves() {
    let mean = run_all(Layout::Compact);
    assert!(mean(|c| c.moves) >= 40 && mean(|c| c.slides) >= 2 && mean(|c| c.recorded_moves) >= 1);
}

#[test]
fn the_arena_keeps_every_byte_through_many_moves() {
    let mean = run_all(Layout::Arena);
    assert!(mean(|c| c.moves) >= 40 && mean(|c| c.slides) >= 2 && mean(|c| c.recorded_moves) >= 1);
    assert!(mean(|c| c.sleeping_captures << 8) > 0);
}

#[test]
fn the_adaptive_layout_keeps_every_byte_through_its_moves() {
    assert!(run_all(Layout::Adaptive)(|c| c.moves) >= 2);
}

#[test]
fn the_exclusive_layout_keeps_every_byte_and_never_moves() {
    let mean = run_all(Layout::Exclusive);
    assert!(mean(|c| c.allocations) >= 100 && mean(|c| c.moves.min(1) << 32) == 0);
}

#[test]
fn the_stable_layout_keeps_every_byte_and_never_moves() {
    let mean = run_all(Layout::Stable);
    assert!(mean(|c| c.stitched_parts) >= 20, "{}", mean(|c| c.stitched_parts));
    assert!(mean(|c| c.allocations) >= 100 && mean(|c| c.moves.min(1) << 32) == 0);
}

#[test]
fn spilling_keeps_every_byte_through_many_trips_to_the_host() {
    let run = |seed| Model::new(Setup::spilling(seed)).run(Mix::spilling(seed).take(STEPS));
    let seeds = seeds();
    let runs = run_seeds(seeds.clone().take(seeds.count().div_ceil(2)), run);
    let mean =
        |figure: fn(&Counts) -> u64| runs.iter().map(figure).sum::<u64>() / runs.len() as u64;
    let (parked, fetched) = (mean(|c| c.parked_bytes), mean(|c| c.fetched_bytes));
    assert!(parked >= 20_000 && fetched >= 10_000, "{parked} and {fetched}");
    assert!(mean(|c| c.given_up_overwrites << 8) >= 16);
}

#[test]
fn packing_keeps_every_byte_on_the_device_and_on_the_host() {
    let seeds = seeds();
    let runs = run_seeds(seeds.clone().take(seeds.count().div_ceil(2)), run_packing);
    let mean =
        |figure: fn(&Counts) -> u64| runs.iter().map(figure).sum::<u64>() / runs.len() as u64;
    let (packed, unpacked) = (mean(|c| c.packed_bytes), mean(|c| c.unpacked_bytes));
    assert!(packed >= 15_000 && unpacked >= 10_000, "{packed} and {unpacked}");
}

#[test]
fn four_threads_that_pack_each_other_s_allocations_keep_every_byte() {
    // A few runs do most of the unpacking, and the threads' timing varies it, so the runs are longer.
    let run = |seed| run_on_four_threads(Setup::packing(seed), seed, 6);
    let seeds = seeds();
    let runs = run_seeds(seeds.clone().take(seeds.count().div_ceil(8)), run);
    let unpacked = runs.iter().map(|c| c.unpacked_bytes).sum::<u64>() / runs.len() as u64;
    assert!(unpacked >= 10_000, "{unpacked}");
}

fn run_on_four_threads(setup: Setup, seed: u64, rounds: u64) -> Counts {
    let mix = if setup.spill.is_some() { Mix::spilling } else { Mix::new };
    let mut model = Model::new(setup);
    for round in 0..rounds {
        let list = |thread: u64| mix(seed << 8 | round << 4 | thread).take(200).collect();
        model.run_on_threads((0..4).map(list).collect(), 4);
    }
    model.finish()
}

#[test]
fn four_threads_that_spill_each_other_s_allocations_keep_every_byte() {
    let run = |seed| run_on_four_threads(Setup::spilling(seed), seed, 3);
    let seeds = seeds();
    let runs = run_seeds(seeds.clone().take(seeds.count().div_ceil(8)), run);
    let fetched = runs.iter().map(|c| c.fetched_bytes).sum::<u64>() / runs.len() as u64;
    assert!(fetched >= 10_000, "{fetched}");
}

/// The threads' timing varies, so a seed that failed may need several runs to fail again.
#[test]
fn four_threads_that_make_every_kind_of_call_at_once_keep_every_byte() {
    let run = |seed| run_on_four_threads(Setup::new(seed), seed, 3);
    let seeds = seeds();
    let runs = run_seeds(seeds.clone().take(seeds.count().div_ceil(4)), run);
    let total = |figure: fn(&Counts) -> u64| runs.iter().map(figure).sum::<u64>();
    assert!(total(|c| c.moves) >= 20 * runs.len() as u64 && total(|c| c.parked_bytes) > 0);
    assert!(total(|c| c.verified) >= 10 * runs.len() as u64);
}

/// Its device cannot copy within a page, and recorded moves have the scratch when an allocation must grow.
#[test]
fn a_resize_that_recorded_moves_are_in_the_way_of_is_not_refused_as_full() {
    run(7_100_453);
}

#[test]
fn a_wake_that_rebuilds_the_end_of_an_arena_is_not_poisoned_afterwards() {
    run_packing(5478);
}

#[test]
fn an_operand_whose_resize_is_refused_after_a_trip_to_the_host_comes_back() {
    run_packing(9621);
}

#[test]
fn the_same_calls_give_the_same_placements() {
    for seed in 0..24 {
        assert_eq!(run(seed), run(seed), "seed {seed}");
    }
    assert_ne!(run(0).digest, run(5).digest);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// Unlike a seed, a list that fails is shrunk.
    #[test]
    fn any_list_of_calls_keeps_every_byte(
        setup: u16,
        ops in prop::collection::vec(any::<[u8; 3]>().prop_map(Op::from_bytes), 0..400),
    ) {
        Model::new(Setup::new(setup.into())).run(ops);
    }
}
