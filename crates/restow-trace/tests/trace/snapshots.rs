//! PyTorch snapshots: a real one, and pickles built here.

use restow_trace::{Cause, Format, ReadOptions, Trace, limits};

use crate::support::{assert_error, assert_refused, gzip, input, real, records, written};

const MIB: u64 = 1 << 20;

type Pickled = Vec<u8>;

fn number(number: i64) -> Pickled {
    [&[0x8a, 8][..], &number.to_le_bytes()].concat()
}

fn text(text: &str) -> Pickled {
    [&[0x8c, text.len() as u8], text.as_bytes()].concat()
}

fn list(items: &[Pickled]) -> Pickled {
    [b"](", &items.concat()[..], b"e"].concat()
}

fn dict(pairs: &[(&str, Pickled)]) -> Pickled {
    let items: Vec<_> = pairs.iter().flat_map(|(key, value)| [text(key), value.clone()]).collect();
    [b"}(", &items.concat()[..], b"u"].concat()
}

fn entry(action: &str, address: i64, size: i64) -> Pickled {
    let stream = number(address % 3);
    dict(&[
        ("action", text(action)),
        ("addr", number(address)),
        ("size", number(size)),
        ("stream", stream),
    ])
}

/// Each block is its size, the size asked for and its state. They have no address, as in PyTorch 2.0.
fn segment(device: i64, address: i64, blocks: &[(i64, i64, &str)]) -> Pickled {
    let block = |&(size, asked, state): &(i64, i64, &str)| {
        dict(&[("size", number(size)), ("requested_size", number(asked)), ("state", text(state))])
    };
    dict(&[
        ("device", number(device)),
        ("address", number(address)),
        ("total_size", number(blocks.iter().map(|block| block.0).sum())),
        ("blocks", list(&blocks.iter().map(block).collect::<Vec<_>>())),
    ])
}

fn file(value: Pickled) -> Pickled {
    [b"\x80\x04", &value[..], b"."].concat()
}

fn snapshot(segments: &[Pickled], histories: &[&[Pickled]]) -> Pickled {
    let histories: Vec<_> = histories.iter().map(|history| list(history)).collect();
    file(dict(&[("segments", list(segments)), ("device_traces", list(&histories))]))
}

#[test]
fn the_real_snapshot_has_its_published_figures_and_labels() {
    let bytes = std::fs::read(real("transformer-snapshot.pickle")).unwrap();
    for file in [gzip(&bytes), bytes] {
        let trace = Trace::read(&file[..]).unwrap();
        assert_eq!((trace.allocations(), trace.peak_live_bytes()), (954, 246_728_720));
        assert_eq!(
            (trace.format(), trace.recorded_reserved_bytes()),
            (Format::Snapshot, Some(316_669_952))
        );
        assert!(written(&trace).contains(" # _init_group (adam.py:182) from train.py:16\n"));
        assert!(trace.notes().is_empty());
    }
}

#[test]
fn an_allocation_lives_until_its_free_completes_on_any_stream() {
    let history = [
        entry("alloc", 1, 10),
        entry("free_requested", 1, 10),
        entry("alloc", 2, 20),
        entry("free_completed", 1, 10),
        entry("alloc", 1, 30),
    ];
    assert_eq!(records(snapshot(&[], &[&history])), "a 1 10\na 2 20\nf 1\na 3 30\n");
}

#[test]
fn what_was_live_before_the_history_began_is_live_from_the_start() {
    let history = [
        entry("segment_alloc", 9000, 700),
        entry("free_completed", 1000, 11),
        entry("alloc", 1000, 22),
        entry("segment_free", 9000, 700),
        entry("segment_unmap", 8000, 50),
    ];
    let (active, waiting) = ("active_allocated", "active_pending_free");
    let ours = segment(
        0,
        1000,
        &[(512, 22, active), (512, 33, active), (512, 0, "inactive"), (512, 44, waiting)],
    );
    let trace =
        Trace::read(&snapshot(&[ours, segment(1, 5000, &[(512, 55, active)])], &[&history])[..])
            .unwrap();
    assert_eq!(written(&trace), "a 1 11\na 2 33\na 3 44\nf 1\na 4 22\nc\n");
    assert_eq!(trace.recorded_reserved_bytes(), Some(2048 + 50 + 700));
    assert!(trace.notes()[1].contains("3 allocations already live"));
}

#[test]
fn of_several_devices_the_longest_history_is_taken_unless_another_is_asked_for() {
    let file = snapshot(
        &[],
        &[&[entry("alloc", 1, 10)], &[], &[entry("alloc", 1, 20), entry("alloc", 2, 30)]],
    );
    let longest = Trace::read(&file[..]).unwrap();
    assert_eq!(written(&longest), "a 1 20\na 2 30\n");
    assert!(longest.notes()[0].contains("devices 0, 2: this is device 2"));
    assert_eq!(written(&ReadOptions::new().device(0).read(&file[..]).unwrap()), "a 1 10\n");
    assert_error(
        ReadOptions::new().device(1).read(&file[..]),
        Cause::NoHistory,
        "",
        "only for 0, 2",
    );
}

#[test]
fn a_run_of_releases_is_one_cleanup_unless_it_made_room_for_a_request() {
    // The stack is made at its first use, and later entries refer to that same object.
    let frames = [list(&[dict(&[("name", text("forward"))])]), b"\x94".to_vec()].concat();
    let with_stack = |action, frames: &[u8]| {
        dict(&[("action", text(action)), ("size", number(50 << 20)), ("frames", frames.to_vec())])
    };
    let history = [
        entry("segment_alloc", 0, 100),
        entry("alloc", 1, 10),
        entry("segment_free", 100, 100),
        entry("segment_unmap", 200, 100),
        entry("segment_alloc", 0, 100),
        entry("alloc", 2, 20),
        with_stack("segment_free", &frames),
        with_stack("segment_map", b"h\0"),
        entry("alloc", 3, 30),
        with_stack("segment_free", &frames),
        with_stack("segment_alloc", b"h\0"),
        entry("segment_free", 100, 100),
        entry("oom", 0, 40),
    ];
    let trace = Trace::read(&snapshot(&[], &[&history])[..]).unwrap();
    assert_eq!(written(&trace), "a 1 10\nc\na 2 20\na 3 30\nc\na 4 40 # failed request\nf 4\n");
    let recorded = trace.recorded_driver_use().unwrap();
    assert_eq!((recorded.segments, recorded.pieces, recorded.duration), (3, 3, None));
    assert!(!written(&trace.without_cleanups()).contains("c\n"));
}

#[test]
fn a_graphs_private_pool_stays_in_use() {
    let trace = Trace::open(input("graph-pool.pickle")).unwrap();
    assert_eq!(trace.peak_live_bytes(), 1028 * MIB + 16);
    assert_eq!(trace.recorded_reserved_bytes(), Some(1042 * MIB));
    assert!(trace.notes()[0].contains("520.00 MiB in private pools"), "{:?}", trace.notes());
}

#[test]
fn a_private_pool_counts_from_when_its_memory_was_taken_and_its_contents_do_not() {
    let pool = |address, size| {
        let id = list(&[number(0), number(3)]);
        dict(&[("address", number(address)), ("total_size", number(size)), ("segment_pool_id", id)])
    };
    let history = [
        // The same addresses first serve the ordinary pool.
        entry("segment_alloc", 1000, 200),
        entry("alloc", 1000, 11),
        entry("free_completed", 1000, 11),
        entry("segment_free", 1000, 200),
        entry("segment_map", 1000, 100),
        entry("alloc", 1000, 22),
        entry("segment_map", 1100, 60),
        entry("free_completed", 1000, 22),
        entry("free_completed", 5010, 33),
        entry("alloc", 1160, 44),
    ];
    let records = records(snapshot(&[pool(1000, 160), pool(5000, 70)], &[&history]));
    assert_eq!(
        records.replace("private pool (CUDA graph or MemPool)", "pool"),
        "a 1 70 # pool\np 1\na 2 11\nf 2\nc\na 3 100 # pool\np 3\na 4 60 # pool\np 4\na 5 44\n"
    );
}

#[test]
fn the_request_that_failed_is_part_of_the_workload() {
    let trace = Trace::open(input("out-of-memory.pickle")).unwrap();
    let request = trace.failed_request().unwrap();
    assert_eq!((request.size, request.needed_bytes), (900 * MIB, 1000 * MIB));
    assert_eq!((request.reserved_bytes, trace.peak_live_bytes()), (100 * MIB, 1000 * MIB));
    assert_eq!(request.device_free_bytes, Some(84_360_232_960));
    assert!(trace.notes()[0].starts_with("PyTorch ran out of memory"));
    let scaled = trace.scaled(100.try_into().unwrap()).failed_request().unwrap();
    assert_eq!((scaled.size, scaled.needed_bytes), (9 * MIB, 10 * MIB));
}

#[test]
fn the_device_that_failed_is_preferred_and_only_its_last_failure_counts() {
    let long = [1, 2, 3, 4, 5, 6].map(|address| entry("alloc", address, 1));
    let failed = [
        entry("oom", 0, 9000),
        entry("segment_alloc", 0, 64),
        entry("alloc", 1, 10),
        entry("oom", 0, 70),
        entry("segment_free", 0, 64),
    ];
    let trace = Trace::read(&snapshot(&[], &[&long, &failed])[..]).unwrap();
    assert_eq!(written(&trace), "a 1 10\na 2 70 # failed request\nf 2\nc\n");
    assert_eq!(trace.failed_request().unwrap().reserved_bytes, 64);
    assert!(trace.notes()[0].contains("the last of 2"));
    assert!(trace.notes()[1].contains("device 1, which ran out of memory"));
}

#[test]
fn a_history_with_no_completed_frees_goes_by_their_requests() {
    let trace = Trace::open(input("no-free-completed.pickle")).unwrap();
    assert_eq!((trace.allocations(), trace.peak_live_bytes()), (4, 10 * MIB));
}

#[test]
fn a_snapshot_with_no_history_gives_its_state_and_says_how_to_record_one() {
    let trace = Trace::open(input("no-history.pickle")).unwrap();
    assert_eq!(trace.peak_live_bytes(), 400 * MIB);
    assert_eq!(trace.recorded_reserved_bytes(), Some(842 * MIB));
    assert!(trace.notes()[0].contains("no history: it ends with 400.00 MiB live in 842.00 MiB"));

    let active = "active_allocated";
    let segments = [segment(0, 0, &[(512, 1, active)]), segment(1, 0, &[(1024, 2, active)])];
    for file in [
        snapshot(&segments, &[&[], &[entry("snapshot", 0, 0)]]),
        file(dict(&[("segments", list(&segments))])),
        file(list(&segments)),
    ] {
        let trace = Trace::read(&file[..]).unwrap();
        assert_eq!((written(&trace), trace.lacks_history()), ("a 1 2\n".into(), true));
        assert!(trace.notes()[1].contains("torch.cuda.memory._record_memory_history()"));
    }
}

#[test]
fn a_few_entries_from_the_middle_of_a_run_are_no_history() {
    let lacks_history = |earlier: usize, made: i64| {
        let segment = segment(0, 1000, &vec![(512, 1, "active_allocated"); earlier]);
        let history: Vec<_> = (0..made).map(|address| entry("alloc", address, 1)).collect();
        Trace::read(&snapshot(&[segment], &[&history])[..]).unwrap().lacks_history()
    };
    assert!(lacks_history(1, 3) && lacks_history(200, 100));
    assert!(!lacks_history(0, 3) && !lacks_history(1, 100));
}

#[test]
fn a_pickle_that_shows_no_memory_is_refused() {
    assert_refused(snapshot(&[], &[&[]]), Cause::NoHistory, "", "_record_memory_history()");
    assert_refused(
        file(dict(&[("weights", number(1))])),
        Cause::UnknownFormat,
        "",
        "no PyTorch memory snapshot",
    );
}

#[test]
fn a_wrong_entry_is_refused_with_its_number_and_cause() {
    let (made, freed) = (entry("alloc", 16, 1), entry("free_completed", 16, 1));
    for (last, cause, words) in [
        ([freed.clone(), freed.clone()], Cause::Inconsistent, "double free: address 0x10"),
        ([entry("snapshot", 0, 0), made.clone()], Cause::Inconsistent, "still live"),
        ([freed.clone(), entry("alloc", 16, -1)], Cause::Malformed, "`size` is negative"),
        (
            [freed.clone(), dict(&[("action", text("alloc"))])],
            Cause::Malformed,
            "`addr` is missing",
        ),
    ] {
        let history = [&[made.clone()][..], &last].concat();
        assert_refused(snapshot(&[], &[&history]), cause, "history entry 3: ", words);
    }
}

#[test]
fn the_oldest_pickle_protocols_are_read() {
    // Python 3's `pickle.dumps` of one `alloc` of 5 bytes at 2**40, in protocols 0 and 1.
    let zero = b"(dp0\nVdevice_traces\np1\n(lp2\n(lp3\n(dp4\nVaction\np5\nValloc\np6\nsVaddr\np7\nL1099511627776L\nsVsize\np8\nI5\nsaas.";
    let one = b"}q\0X\r\0\0\0device_tracesq\x01]q\x02]q\x03}q\x04(X\x06\0\0\0actionq\x05X\x05\0\0\0allocq\x06\
        X\x04\0\0\0addrq\x07L1099511627776L\nX\x04\0\0\0sizeq\x08K\x05uaas.";
    assert_eq!([records(zero), records(one)], ["a 1 5\n"; 2]);
}

#[test]
fn a_pickle_that_names_code_is_refused() {
    let by_stack = [text("collections"), text("OrderedDict"), b"\x93)R".to_vec()].concat();
    for value in [by_stack, b"ccollections\nOrderedDict\n)R".to_vec()] {
        assert_refused(file(value), Cause::Malformed, "byte ", "Python code from `collections`");
    }
}

#[test]
fn a_pickle_cut_off_anywhere_is_refused() {
    let whole = snapshot(&[segment(0, 0, &[(512, 1, "inactive")])], &[&[entry("alloc", 1, 10)]]);
    for length in 2..whole.len() {
        assert_refused(&whole[..length], Cause::Malformed, "byte ", "cut off");
    }
}

#[test]
fn depth_and_claimed_lengths_are_refused_at_their_limits() {
    let depth = limits::NESTING + 1;
    for nested in [b"](".repeat(depth), [b"]".repeat(depth), b"a".repeat(depth - 1)].concat()] {
        assert_refused(file(nested), Cause::Limit, "byte ", "nesting");
    }
    assert_refused(
        file(b"\x8d\xff\xff\xff\xff\xff\xff\xff\x7f".to_vec()),
        Cause::Limit,
        "byte 2: ",
        "string",
    );
    assert_refused(
        file(b"Nr\xff\xff\xff\xff".to_vec()),
        Cause::Malformed,
        "byte 3: ",
        "out of range",
    );
}

#[test]
fn sharing_and_cycles_cost_no_more_than_their_bytes() {
    // Each pair holds the one before it twice: 2^90 values, if they were copied out.
    let doubling = [&b"N"[..], &b"2\x86".repeat(90)].concat();
    let cycle = b"]\x94h\0a".to_vec();
    let history = list(&[list(&[entry("alloc", 1, 5)])]);
    assert_eq!(
        records(file(dict(&[("a", doubling), ("b", cycle), ("device_traces", history)]))),
        "a 1 5\n"
    );
}
