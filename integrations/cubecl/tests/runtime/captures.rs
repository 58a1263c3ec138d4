//! Graphs.

use cubecl_common::bytes::Bytes;
use cubecl_core::prelude::*;
use cubecl_environment::stream::StreamId;
use cubecl_runtime::client::Graph;
use cubecl_runtime::server::{Handle, ServerError};
use restow_cubecl::Config;

use crate::rig::{
    MIB, add_one, add_one_into, assert_counts, counting, fail_to_write, is_out_of_memory, open,
};

fn capture<T>(client: &Client, work: impl Fn() -> T) -> (Result<Graph, ServerError>, T) {
    client.graph_prepare().unwrap();
    client.start_capture().unwrap();
    let result = work();
    (client.stop_capture(), result)
}

fn replay(graph: &Graph) {
    // SAFETY: no other work uses the graph's buffers meanwhile.
    unsafe { graph.replay() }.unwrap();
}

fn add_ten(client: &Client, input: &Handle) -> Handle {
    (0..10).fold(input.clone(), |sum, _| add_one(client, &sum))
}

#[test]
fn a_graph_shares_its_temporaries_and_keeps_them_while_the_rest_moves() {
    let (restow, client) = open(Config::new());
    let (hole, input) = (client.empty(16 * MIB), counting(&client, 0, MIB));
    let (graph, output) = capture(&client, || add_ten(&client, &input));
    assert_eq!(restow.report().live_bytes, (16 + 4) * MIB as u64);

    let bystanders: Vec<_> = (0..4).map(|at| counting(&client, at, MIB)).collect();
    drop(hole);
    client.memory_cleanup().unwrap();
    for first in [0, 100] {
        let words: Vec<u32> = (first..).take(MIB / 4).collect();
        client.write(&input, Bytes::from_elems(words));
        replay(graph.as_ref().unwrap());
        assert_counts(&client, &output, first + 10);
    }
    (0..).zip(&bystanders).for_each(|(at, it)| assert_counts(&client, it, at));
    drop((graph, bystanders));
    assert_eq!(restow.report().live_bytes, 2 * MIB as u64);
}

#[test]
fn a_graph_keeps_an_input_that_the_program_has_dropped_and_fetches_one_that_was_spilled() {
    let (restow, client) = open(Config::new().spill(1 << 30));
    let input = counting(&client, 0, MIB);
    restow.sleep().unwrap();
    let (graph, output) = capture(&client, || add_ten(&client, &input));
    drop(input);
    let _would_take_its_place = counting(&client, 9, MIB);
    restow.sleep().unwrap();
    replay(&graph.unwrap());
    assert_counts(&client, &output, 10);
}

#[test]
fn other_streams_carry_on_while_one_records() {
    let (_, client) = open(Config::new());
    let input = counting(&client, 0, 4096);
    let (graph, output) = capture(&client, || {
        let output = add_one(&client, &input);
        client.read_one(input.clone()).unwrap_err();
        StreamId::allocate().executes(|| {
            assert_counts(&client, &add_one(&client, &counting(&client, 4, 8 * MIB)), 5);
            client.memory_cleanup().unwrap();
        });
        output
    });
    replay(&graph.unwrap());
    assert_counts(&client, &output, 1);
}

#[test]
fn a_capture_that_cannot_be_sealed_fails_all_that_it_would_have_written() {
    let (_, client) = open(Config::new().budget(16 * MIB as u64));
    let (input, output) = (counting(&client, 0, 6 * MIB), counting(&client, 0, 1024));
    let (graph, ()) =
        capture(&client, || add_one_into(&client, &add_ten(&client, &input), &output));
    assert!(is_out_of_memory(&graph.unwrap_err()));
    assert!(is_out_of_memory(&client.check([&output]).unwrap_err()));

    let other = counting(&client, 0, 1024);
    let (graph, ()) = capture(&client, || {
        add_one_into(&client, &input, &other);
        fail_to_write(&client, &client.empty(1024));
    });
    assert!(graph.unwrap_err().to_string().contains("this kernel is broken"));
    client.memory_cleanup().unwrap();
    client.check([&other]).unwrap_err();

    let (graph, ()) = capture(&client, || add_one_into(&client, &input, &output));
    replay(&graph.unwrap());
    assert_counts(&client, &output, 1);
}
