//! The stock runtime's failures, which it keeps by address, while allocations move and are reused.

use restow_cubecl::Config;

use crate::rig::{MIB, add_one, add_one_into, assert_counts, counting, fail_to_write, open};

#[test]
fn a_failure_stays_with_its_allocation_through_a_cleanup_until_it_is_overwritten() {
    let (restow, client) = open(Config::new());
    let (hole, failed) = (client.empty(16 * MIB), counting(&client, 0, MIB));
    let healthy = counting(&client, 5, MIB);
    fail_to_write(&client, &failed);
    drop(hole);
    client.memory_cleanup().unwrap();
    for handle in [failed.clone(), add_one(&client, &failed)] {
        let error = client.read_one(handle).unwrap_err();
        assert!(error.to_string().contains("this kernel is broken"), "{error}");
    }

    add_one_into(&client, &healthy, &failed);
    client.memory_cleanup().unwrap();
    assert_counts(&client, &failed, 6);
    assert!(restow.report().reserved_bytes <= 4 * MIB as u64, "{}", restow.report());
}

#[test]
fn the_next_owner_of_a_range_does_not_inherit_its_failure() {
    let (restow, client) = open(Config::new());
    let _keeps_the_page = client.empty(1024);
    fail_to_write(&client, &client.empty(4096));
    assert_eq!(restow.report().live_bytes, 1024);
    let fresh: Vec<_> = (0..4).map(|_| client.empty(4096)).collect();
    client.check(&fresh).unwrap();
    fresh.iter().for_each(|it| client.check([&add_one(&client, it)]).unwrap());
}

#[test]
fn a_failure_covers_only_the_bytes_that_were_to_be_written() {
    let (_, client) = open(Config::new());
    let whole = counting(&client, 0, 8192);
    fail_to_write(&client, &whole.clone().offset_start(4096));
    client.check([&whole]).unwrap_err();
    assert_counts(&client, &whole.offset_end(4096), 0);
}

#[test]
fn a_launch_that_was_refused_its_memory_spoils_its_profile() {
    let (_, client) = open(Config::new().budget(8 * MIB as u64));
    let input = counting(&client, 0, 6 * MIB);
    let error = client.profile(|| add_one(&client, &input), "refused").map(drop).unwrap_err();
    assert!(!error.to_string().contains("4611686"), "{error}");
    let small = counting(&client, 0, 1024);
    assert_counts(&client, &client.profile(|| add_one(&client, &small), "fits").unwrap().0, 1);
}

#[test]
fn failed_tensors_leave_the_device_for_others_and_keep_their_causes_and_good_bytes() {
    let (restow, client) = open(Config::new().budget(24 * MIB as u64));
    let [whole, half, twice] = [(); 3].map(|()| counting(&client, 0, 4 * MIB));
    let upper = |it: &cubecl_runtime::server::Handle| it.clone().offset_start(2 * MIB as u64);
    fail_to_write(&client, &whole);
    fail_to_write(&client, &upper(&half));
    fail_to_write(&client, &twice);
    add_one_into(&client, &counting(&client, 0, 2 * MIB), &upper(&twice));
    assert_counts(&client, &add_one(&client, &counting(&client, 0, 7 * MIB)), 1);

    restow.sleep().unwrap();
    assert_eq!(restow.report().parked_bytes, 8 * MIB as u64);
    for failed in [whole.clone(), upper(&half), twice.clone(), add_one(&client, &whole)] {
        let error = client.read_one(failed).unwrap_err();
        assert!(error.to_string().contains("this kernel is broken"), "{error}");
    }
    assert_counts(&client, &half.offset_end(2 * MIB as u64), 0);
    assert_counts(&client, &upper(&twice), 1);
}
