//! Captures, and what a graph's launch names.

use restow_watch::{Kind, captures, report_work, unwatched};

use crate::harness::Heard::{Destruction, Upload, Work};
use crate::harness::*;

const FILL: u64 = 2;
const CHILD: u64 = 4;
const CONDITIONAL: u64 = 13;

fn capture(stream: u64, body: impl FnOnce()) -> u64 {
    succeed("cuStreamBeginCapture_v2", &[stream, 0]);
    assert!(captures::may_be_under_way());
    body();
    let mut graph = 0;
    succeed("cuStreamEndCapture", &[stream, &raw mut graph as u64]);
    assert!(!captures::may_be_under_way());
    graph
}

/// A `CUgraphNodeParams`.
fn description(kind: u64, parameters: &[u64]) -> [u64; 32] {
    let mut words = [0; 32];
    words[0] = kind;
    words[2..][..parameters.len()].copy_from_slice(parameters);
    words
}

/// Returns the node, and its description as the driver left it.
fn add_node(graph: u64, kind: u64, parameters: &[u64]) -> (u64, [u64; 32]) {
    let mut words = description(kind, parameters);
    (make("cuGraphAddNode_v2", &[graph, 0, 0, 0, &raw mut words as u64]), words)
}

/// A graph that fills each address, and its nodes.
fn fills(addresses: &[u64]) -> (u64, Vec<u64>) {
    let graph = make("cuGraphCreate", &[]);
    (graph, addresses.iter().map(|&address| add_node(graph, FILL, &[address]).0).collect())
}

fn instantiate(graph: u64) -> u64 {
    make("cuGraphInstantiateWithFlags", &[graph])
}

#[test]
fn captured_work_is_named_at_each_launch_of_its_graph() {
    let (_turn, stream) = start();
    let (device, pinned) = (make("cuMemAlloc_v2", &[4096]), make("cuMemHostAlloc", &[4096]));
    // SAFETY: the pinned memory is writable.
    let set_table = |pointer| unsafe { *(pinned as *mut u64) = pointer };
    set_table(B);
    let (function, parameters, other) = (kernel(&[8]).1, [at(&A)], make("cuStreamCreate", &[]));
    let graph = capture(stream, || {
        let launch_on =
            |stream| heard_of("cuLaunchKernel", &launch(function, stream, at(&parameters), 0));
        assert_eq!(launch_on(stream), [Work(Kind::Captured, vec![A])]);
        assert_eq!(launch_on(other), [queued(other, &[A])]);
        assert_eq!(
            heard_of("cuMemcpyAsync", &[device, pinned, 8, stream])[0],
            Upload(vec![(device, B)])
        );
        // A graph is known even if it was made before anyone wanted reports.
        report_work(false);
        succeed("cuMemsetD8Async", &[device + 64, 0, 8, stream]);
        succeed("cuStreamWaitValue32_v2", &[stream, device + 128]);
    });
    let executable = instantiate(graph);
    succeed("cuGraphDestroy", &[graph]);
    report_work(true);
    let mut words = [A, pinned, device, device + 64, device + 128];
    words.sort();
    for pointer in [B, C] {
        set_table(pointer);
        let heard = heard_of("cuGraphLaunch", &[executable, other]);
        assert_eq!(
            heard,
            [Upload(vec![(device, pointer)]), queued(other, &[&words[..], &[pointer]].concat())]
        );
    }
}

#[test]
fn child_and_conditional_graphs_count() {
    let (_turn, stream) = start();
    let (graph, _) = fills(&[A]);
    let child = fills(&[B]).0;
    assert_eq!(heard(|| add_node(graph, CHILD, &[child])), [Work(Kind::Query, vec![B])]);
    let (_, conditional) = add_node(graph, CONDITIONAL, &[0, 2 << 32]);
    // SAFETY: the driver has pointed this field to the two graphs.
    let bodies = unsafe { *(conditional[4] as *const [u64; 2]) };
    add_node(bodies[1], FILL, &[C]);
    let mut executable = 0;
    assert_eq!(heard(|| executable = instantiate(graph)), [Work(Kind::Query, vec![A, B, C])]);
    assert_eq!(heard_of("cuGraphLaunch", &[executable, stream]), [queued(stream, &[A, B, C])]);
}

#[test]
fn only_a_change_that_succeeds_replaces_what_a_graph_names() {
    let (_turn, stream) = start();
    let (graph, nodes) = fills(&[A, B]);
    let executable = instantiate(graph);
    let check = |words: &[u64]| {
        assert_eq!(heard_of("cuGraphLaunch", &[executable, stream]), [queued(stream, words)]);
    };
    check(&[A, B]);
    let change = description(FILL, &[C]);
    fail("cuGraphExecNodeSetParams", NOT_SUPPORTED);
    for words in [[A, B], [B, C]] {
        call("cuGraphExecNodeSetParams", &[executable, nodes[0], at(&change)]);
        check(&words);
    }
    assert_ne!(call("cuGraphExecUpdate_v2", &[executable, fills(&[A]).0]), 0);
    check(&[B, C]);
    succeed("cuGraphExecUpdate_v2", &[executable, fills(&[A, A]).0]);
    check(&[A]);
}

#[test]
fn a_graph_that_was_not_read_whole_is_unknown() {
    let (_turn, stream) = start();
    let (graph, _) = fills(&[A]);
    let unseen = unwatched(|| instantiate(graph));
    fail("cuGraphMemsetNodeGetParams", NOT_SUPPORTED);
    let unreadable = instantiate(graph);
    let changed_unseen = instantiate(graph);
    unwatched(|| succeed("cuGraphExecUpdate_v2", &[changed_unseen, fills(&[B]).0]));
    let destroyed = instantiate(graph);
    succeed("cuGraphExecDestroy", &[destroyed]);
    for executable in [unseen, unreadable, changed_unseen, destroyed] {
        assert_eq!(heard_of("cuGraphLaunch", &[executable, stream]), [Work(Kind::Unknown, vec![])]);
    }
}

#[test]
fn a_graph_that_kernels_may_launch_exports_its_addresses() {
    let _turn = start();
    report_work(false);
    let heard = heard(|| {
        let executable = make("cuGraphInstantiateWithFlags", &[fills(&[A]).0, 4]);
        succeed("cuGraphExecUpdate_v2", &[executable, fills(&[B]).0]);
    });
    assert_eq!(heard, [Work(Kind::Exported, vec![A]), Work(Kind::Exported, vec![B])]);
}

#[test]
fn captures_are_followed_even_when_unwatched() {
    let (_turn, stream) = start();
    let era = captures::era();
    unwatched(|| {
        capture(stream, || assert_eq!(captures::unless_known(|| ()), None));
        assert_eq!((captures::era(), captures::while_none(|| ())), (era + 1, Some(())));
    });
}

#[test]
fn a_destroyed_stream_is_reported_unless_the_user_destroys_it() {
    let (_turn, stream) = start();
    assert_eq!(heard_of("cuStreamDestroy_v2", &[stream]), [Destruction(stream)]);
    let own = make("cuStreamCreate", &[]);
    assert_eq!(unwatched(|| heard_of("cuStreamDestroy_v2", &[own])), []);
}
