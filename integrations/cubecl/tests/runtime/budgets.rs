//! Budgets, spilling and sleep.

use std::sync::Arc;

use cubecl_runtime::server::Handle;
use cubecl_runtime::tune::{LocalTuner, Tunable, TunableSet, local_tuner};
use restow_cubecl::Config;

use crate::rig::{
    MIB, add_one, add_one_into, assert_counts, bump, counting, is_out_of_memory, open,
};

fn budget(mib: usize) -> Config {
    Config::new().budget((mib * MIB) as u64)
}

#[test]
fn over_the_budget_is_cubecls_typed_error_and_the_program_goes_on() {
    let (restow, client) = open(budget(16));
    let kept = counting(&client, 0, 10 * MIB);
    let refused = add_one(&client, &kept);
    let downstream = client.empty(1024);
    add_one_into(&client, &refused, &downstream);
    for handle in [&refused, &downstream] {
        let error = client.read_one(handle.clone()).unwrap_err();
        assert!(is_out_of_memory(&error), "{error}");
        assert!(error.to_string().contains("of a budget of 16.00 MiB"), "{error}");
    }

    add_one_into(&client, &kept, &downstream);
    assert_counts(&client, &downstream, 1);
    restow.with_manager(|manager| manager.set_budget(Some(32 * MIB as u64))).unwrap();
    assert_counts(&client, &add_one(&client, &kept), 1);
}

#[test]
fn caches_that_grow_fit_a_budget_near_their_live_bytes() {
    const CACHES: u32 = 24;
    let (restow, client) = open(budget(36));
    let mut caches: Vec<_> = (0..CACHES).map(|at| counting(&client, at, MIB / 4)).collect();
    for size in (5..=16).map(|it| it * MIB / 16) {
        for (at, cache) in (0..).zip(&mut caches) {
            assert_counts(&client, cache, at);
            *cache = counting(&client, at, size);
        }
    }
    let report = restow.report();
    assert_eq!(report.live_bytes, u64::from(CACHES) * MIB as u64);
    assert!(report.peak_live_bytes <= report.live_bytes + MIB as u64, "{report}");
    assert!(report.moves > 0 && report.peak_reserved_bytes <= 30 * MIB as u64, "{report}");
}

#[test]
fn weights_that_are_only_read_go_to_the_host_once() {
    let (restow, client) = open(budget(24).spill(1 << 30));
    let weights: Vec<_> = (0..10).map(|at| counting(&client, at, 4 * MIB)).collect();
    let output = client.empty(1024);
    for _ in 0..4 {
        for (at, weight) in (0..).zip(&weights) {
            add_one_into(&client, weight, &output);
            assert_counts(&client, &output, at + 1);
        }
    }
    let report = restow.report();
    assert!(report.peak_reserved_bytes <= 24 * MIB as u64, "{report}");
    assert!(
        report.fetched_bytes >= 60 * MIB as u64 && report.spilled_bytes <= 41 * MIB as u64,
        "{report}"
    );
}

#[test]
fn what_a_kernel_writes_through_a_shared_reference_is_not_lost_to_a_spill() {
    let (restow, client) = open(Config::new().spill(1 << 30));
    let counters = counting(&client, 0, 4096);
    for _ in 0..3 {
        restow.sleep().unwrap();
        assert_eq!(restow.report().reserved_bytes, 0);
        bump(&client, &counters);
    }
    restow.sleep().unwrap();
    restow.wake().unwrap();
    assert_eq!(restow.report().parked_bytes, 0);
    assert_counts(&client, &counters, 3);
}

#[test]
fn a_spilled_tensor_is_read_where_it_is_even_if_it_would_not_fit() {
    let (restow, client) = open(Config::new().spill(1 << 30));
    let tensor = counting(&client, 5, 8 * MIB);
    restow.sleep().unwrap();
    restow.with_manager(|manager| manager.set_budget(Some(MIB as u64))).unwrap();
    assert_counts(&client, &tensor, 5);
    assert_counts(&client, &tensor.offset_start(4096).offset_end(512), 5 + 1024);
    assert_eq!(restow.report().reserved_bytes, 0);
}

#[test]
fn a_launch_too_large_for_the_budget_fails_its_results_and_keeps_its_inputs() {
    let (restow, client) = open(budget(24).spill(1 << 30));
    let [input, output] = [0, 7].map(|first| counting(&client, first, 14 * MIB));
    restow.sleep().unwrap();
    add_one_into(&client, &input, &output);
    let small = client.empty(1024);
    add_one_into(&client, &output, &small);
    for handle in [&output, &small] {
        let error = client.check([handle]).unwrap_err();
        assert!(is_out_of_memory(&error), "{error}");
    }

    restow.with_manager(|manager| manager.set_budget(None)).unwrap();
    add_one_into(&client, &input, &output);
    assert_counts(&client, &output, 1);
}

#[test]
fn autotune_passes_over_a_candidate_that_does_not_fit() {
    static TUNER: LocalTuner<String, String> = local_tuner!("budget");
    let (_, client) = open(budget(16));
    let (input, output) = (counting(&client, 0, 4 * MIB), client.empty(4 * MIB));
    let [greedy, slow] = [client.clone(), client.clone()];
    // The greedy one would be the faster by far, since none of its launches runs.
    let greedy = Tunable::<String, (Handle, Handle), ()>::new(
        "greedy",
        move |(input, output): (Handle, Handle)| {
            let scratch = greedy.empty(32 * MIB);
            add_one_into(&greedy, &input, &scratch);
            add_one_into(&greedy, &scratch, &output);
            Ok::<_, String>(())
        },
    );
    let slow = Tunable::<String, (Handle, Handle), ()>::new(
        "slow",
        move |(input, output): (Handle, Handle)| {
            add_one_into(&slow, &input, &output);
            Ok::<_, String>(())
        },
    );
    let candidates = TunableSet::new_cloning_inputs(|_: &(Handle, Handle)| "key".to_string());
    let candidates = Arc::new(candidates.with(greedy).with(slow));
    TUNER.execute(&"device".into(), &client, candidates, (input, output.clone()));
    assert_counts(&client, &output, 1);
}

#[test]
fn what_does_not_fit_spills_unless_parking_is_forbidden() {
    for may_park in [true, false] {
        let (restow, client) = open(budget(24).park(may_park));
        let mut weights: Vec<_> = (0..10).map(|at| counting(&client, at, 4 * MIB)).collect();
        weights.iter_mut().for_each(|weight| *weight = add_one(&client, weight));
        assert_eq!(client.check(&weights).is_ok(), may_park);
        if may_park {
            (1..).zip(&weights).for_each(|(first, weight)| assert_counts(&client, weight, first));
        }
        assert!(restow.report().peak_reserved_bytes <= 24 * MIB as u64, "{}", restow.report());
    }
}

#[test]
fn an_error_names_the_first_allocation_that_failed_since_the_last_error() {
    let (_, client) = open(budget(16));
    let input = counting(&client, 0, MIB);
    add_one(&client, &input);
    let (first, second) = (client.empty(20 * MIB), client.empty(30 * MIB));
    add_one_into(&client, &first, &second);
    let error = client.read_one(second).unwrap_err().to_string();
    let (_, named) = error.split_once("The first allocation that failed was ").expect(&error);
    assert!(named.starts_with("number 3, of 20.00 MiB, at or after the launch of"), "{error}");
    assert!(named.contains("AddOneKernel") && named.contains("number 4, of 30.00 MiB"), "{error}");

    let error = client.read_one(client.empty(40 * MIB)).unwrap_err().to_string();
    assert!(error.contains("that failed was number 5, of 40.00 MiB"), "{error}");
}
