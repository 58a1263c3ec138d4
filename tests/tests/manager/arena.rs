//! The arena's promise: with no binding, guard or capture out, an allocation succeeds whenever the
//! aligned live bytes, the request and a reserve of 8 MiB fit the budget, less what other pools hold.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use restow::storage::sim::{SimQueue, SimStorage};
use restow::{Config, Error, Layout, Manager, PassLimits};
use restow_tests::{Journal, Rng};

use crate::rig::MIB;

const RESERVE: u64 = 8 * MIB;

/// Keeps an arena as full as the promise allows, and returns the moves that this took.
fn churn(seed: u64, budget: u64, copies_within_page: bool) -> u64 {
    let mut limits = SimStorage::default_limits();
    limits.copies_within_page = copies_within_page;
    let (unit, storage) = (limits.alignment, SimStorage::with_limits(limits));
    let (mut queue, probe, mut rng) = (storage.queue(), storage.probe(), Rng::new(seed));
    let manager =
        Manager::new(storage, Config::new().layout(Layout::Arena).budget(budget).park(false))
            .unwrap();
    let (journal, mut live, mut room) = (Journal::of(&manager), Vec::new(), budget - RESERVE);
    let usual = budget >> rng.below(8);
    for step in 0..300 {
        let size = if rng.one_in(4) { room / unit * unit } else { rng.size(usual) };
        let padded = size.next_multiple_of(unit);
        if padded <= room {
            let handle = manager.reserve_moving(size, &mut queue);
            live.push((handle.unwrap_or_else(|error| panic!("step {step}: {error}")), padded));
            room -= padded;
        }
        while !live.is_empty() && (room < unit || rng.one_in(3)) {
            room += live.swap_remove(rng.index(live.len())).1;
        }
        if rng.one_in(40) {
            manager.cleanup_pass(PassLimits::bytes(rng.size(budget)), &mut queue).unwrap();
        }
        manager.check_invariants();
    }
    journal.assert_valid();
    assert!(probe.usage().peak_bytes <= budget);
    journal.moves()
}

fn budgets() -> impl Strategy<Value = u64> {
    (0..13u32, 9 * MIB..18 * MIB).prop_map(|(doublings, bytes)| bytes << doublings | bytes & 0xfff)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 50,
        ..ProptestConfig::default()
    })]

    #[test]
    fn whatever_fits_the_budget_is_allocated(seed: u64, budget in budgets(), within_page: bool) {
        churn(seed, budget, within_page);
    }
}

#[test]
fn keeping_the_promise_takes_moves() {
    assert!(churn(1, 1000 * MIB, true) >= 100);
}

fn arena(budget: u64) -> (Manager<SimStorage>, SimQueue) {
    let storage = SimStorage::new();
    let queue = storage.queue();
    (
        Manager::new(storage, Config::new().layout(Layout::Arena).budget(budget).park(false))
            .unwrap(),
        queue,
    )
}

#[test]
fn what_was_allocated_beside_a_guarded_arena_does_not_break_the_promise() {
    for keeps_one in [false, true] {
        let (manager, mut queue) = arena(1100 * MIB);
        let mut reserve = |size| manager.reserve_moving(size * MIB, &mut queue).unwrap();
        let first = reserve(1);
        let guard = manager.guard_page(&first).unwrap();
        let (large, kept) = (reserve(1000), reserve(80));
        drop((guard, large, first));
        let _kept = keeps_one.then_some(kept);
        let _both = [reserve(500), reserve(512)];
    }
}

#[test]
fn a_refused_request_gives_back_what_it_grew_and_names_the_reserve() {
    let (manager, mut queue) = arena(1000 * MIB);
    let _first = manager.reserve_moving(100 * MIB, &mut queue).unwrap();
    let before = manager.report().reserved_bytes;
    let Err(Error::Full(shortage)) = manager.reserve_moving(899 * MIB + 1, &mut queue) else {
        panic!("it leaves no room for scratch");
    };
    assert!(manager.report().reserved_bytes <= before && shortage.reserve == RESERVE);
    assert!(shortage.to_string().contains("a reserve of 8.00 MiB"), "{shortage}");
}
