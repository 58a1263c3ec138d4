//! The manager against its model, on the reordering device.
//!
//! `RESTOW_SEEDS=FIRST..END` chooses other seeds, to repeat a failure or to search for longer.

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

/// Runs every seed that has this layout, and returns what they did.
fn run_all(layout: Layout) -> impl Fn(fn(&Counts) -> u64) -> u64 {
    let (mut runs, mut failed) = (Vec::new(), Vec::new());
    for seed in seeds().filter(|&seed| Setup::new(seed).layout == layout) {
        match catch_unwind(|| run(seed)) {
            Ok(counts) => runs.push(counts),
            Err(_) => {
                eprintln!("that was seed {seed}: {:?}", Setup::new(seed));
                failed.push(seed);
            }
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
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
fn the_same_calls_give_the_same_placements() {
    for seed in 0..24 {
        assert_eq!(run(seed), run(seed), "seed {seed}");
    }
    assert_ne!(run(0).digest, run(4).digest);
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
