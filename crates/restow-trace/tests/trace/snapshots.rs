//! PyTorch snapshots: a real one, and pickles built here.

use restow_trace::{Cause, Format, ReadOptions, Trace, limits};

use crate::support::{assert_error, assert_refused, gzip, real, records, written};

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
        dict(&[("action", text("oom")), ("device_free", number(0))]),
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
    assert_eq!(written(&trace), "a 1 11\na 2 33\na 3 44\nf 1\na 4 22\n");
    assert_eq!(trace.recorded_reserved_bytes(), Some(2048 + 50 + 700));
    assert!(trace.notes()[0].contains("3 allocations already live"));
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
fn a_snapshot_with_no_history_says_how_to_record_one() {
    let segments = [segment(0, 0, &[(512, 1, "active_allocated")])];
    for file in [
        snapshot(&segments, &[&[], &[entry("snapshot", 0, 0)]]),
        file(dict(&[("segments", list(&segments))])),
        file(list(&segments)),
    ] {
        assert_refused(file, Cause::NoHistory, "", "torch.cuda.memory._record_memory_history()");
    }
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
