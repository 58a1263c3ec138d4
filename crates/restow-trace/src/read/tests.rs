//! Each way in which a small gzip can swell is refused at its own limit. The limits are lowered here,
//! so that a few kilobytes reach them.

use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::allowance::Allowance;
use crate::limits::Limit;
use crate::{Cause, Journal, ReadError, ReadOptions, Trace, limits};

const LOWERED: Allowance = Allowance { is_gzipped: false, halvings: 12 };

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

fn read(file: impl Read) -> Result<Trace, ReadError> {
    ReadOptions { device: None, allowance: LOWERED }.read(file)
}

/// The lowered limit for a gzipped file.
fn most(limit: Limit) -> usize {
    LOWERED.lowered(limit.gzipped) as usize
}

fn numbered(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(line).collect()
}

#[track_caller]
fn assert_over<T>(result: Result<T, ReadError>, words: &str) {
    let Err(error) = result else { panic!("accepted, in place of `{words}`") };
    assert!(error.cause() == Cause::Limit && error.to_string().contains(words), "{error}");
}

/// The file is refused at `limit` when it is gzipped, and read when it is plain.
#[track_caller]
fn assert_limited(file: impl AsRef<[u8]>, limit: Limit) {
    // Stored blocks do not swell, so the limit on swelling stays out of the way.
    let mut encoder = GzEncoder::new(Vec::new(), Compression::none());
    encoder.write_all(file.as_ref()).unwrap();
    let words = format!("{} in a gzipped file. If the workload really is", limit.what);
    assert_over(read(&encoder.finish().unwrap()[..]), &words);
    read(file.as_ref()).unwrap();
}

#[test]
fn a_gzip_may_hold_as_many_events_as_its_limit_and_no_more() {
    let events = most(Limit::EVENTS);
    assert_eq!(read(&gzip("s\n".repeat(events))[..]).unwrap().events().len(), events);
    assert_limited("s\n".repeat(events + 1), Limit::EVENTS);
}

#[test]
fn a_trace_is_held_to_each_limit() {
    assert_limited(numbered(most(Limit::LIVE) + 1, |id| format!("a {id} 1\n")), Limit::LIVE);
    assert_limited(
        format!("a 1 1\no {}>", "1 ".repeat(most(Limit::OPERANDS) + 1)),
        Limit::OPERANDS,
    );
    let labelled = |nth| format!("a 1 1 # {nth}\nf 1\n");
    let labels = most(Limit::DISTINCT_LABEL_BYTES) / 64;
    assert_limited(numbered(labels, labelled), Limit::DISTINCT_LABEL_BYTES);
}

#[test]
fn lines_that_say_nothing_are_limited_wherever_they_stand() {
    for line in ["\n", "\r\n", "\r", " \n", "#\n", ",,\n"] {
        let idle = line.repeat(most(Limit::LINES));
        assert_limited(format!("{idle}s\n"), Limit::LINES);
        assert_limited(format!("s\n{idle}"), Limit::LINES);
    }
    assert_limited(format!("lower,upper,size\n{}", "\n".repeat(most(Limit::LINES))), Limit::LINES);
    assert_over(read(io::repeat(b'\n')), "lines");
}

#[test]
fn a_table_is_held_to_each_limit() {
    let (header, rows) = ("lower,upper,size,gaps,label\n", most(Limit::ROWS) + 1);
    for row in ["0,1,1\n", "#\n", header] {
        assert_limited(format!("{header}{}", row.repeat(rows)), Limit::ROWS);
    }
    let gaps = |count| numbered(count, |nth| format!("{}-{} ", 2 * nth + 1, 2 * nth + 2));
    assert_limited(format!("{header}0,9999,1,{}\n", gaps(rows)), Limit::ROWS);
    let label = "x".repeat(most(Limit::ALL_LABEL_BYTES) / 100);
    assert_limited(format!("{header}0,9999,1,{},{label}\n", gaps(100)), Limit::ALL_LABEL_BYTES);
}

#[test]
fn a_journal_is_held_to_each_limit() {
    let read = |text: String| Journal::read_within(&gzip(text)[..], LOWERED);
    assert_over(
        read(format!("+ 1 0 1\na 1 1 1 0\n{}", "h 1\n".repeat(most(Limit::EVENTS)))),
        "events",
    );
    let ranges = most(Limit::RANGES) + 1;
    assert_over(read(numbered(ranges, |page| format!("+ {page} 0 1\n"))), "ranges");
    let holes = numbered(ranges, |nth| format!("- 1 {} 1\n", 2 * nth + 1));
    assert_over(read(format!("+ 1 0 9999\n{holes}")), "ranges");
}

/// A snapshot with one allocation, after opcodes that leave one more value on the stack.
fn snapshot_after(opcodes: &[u8]) -> Vec<u8> {
    [b"\x80\x04", opcodes, b"0(Vdevice_traces\n(((Vaction\nValloc\nVaddr\nK\0Vsize\nK\x01dlld."]
        .concat()
}

#[test]
fn every_table_of_a_pickle_counts_against_its_memory() {
    let count = most(Limit::SNAPSHOT_BYTES) / 4;
    let large = b"\x8a\x05\0\0\0\0\x010";
    for repeated in [&b"\x94"[..], b"Na", b"]0", b"\x8c\x000", b"\x8c\x01x0", large] {
        let opcodes = [&b"]"[..], &repeated.repeat(count)].concat();
        assert_limited(snapshot_after(&opcodes), Limit::SNAPSHOT_BYTES);
    }
}

#[test]
fn entries_segments_and_blocks_that_a_snapshot_shares_count_each_time() {
    let list = |item: &str| format!("({item}{}l", "2".repeat(most(Limit::ENTRIES)));
    let segment = |blocks: &str| format!("(Vtotal_size\nI1\nVblocks\n{blocks}d");
    for (key, value) in [
        ("device_traces", format!("({}l", list("(Vaction\nVfree_requested_\nd"))),
        ("segments", list(&segment("]"))),
        ("segments", format!("({}l", segment(&list("(Vsize\nI1\nd")))),
    ] {
        assert_limited(format!("(dp0\nV{key}\n{value}s."), Limit::ENTRIES);
    }
}

fn memory_event(nth: usize, total: u64) -> String {
    let bytes = if nth.is_multiple_of(2) { 1 } else { -1 };
    format!(
        r#"{{"name":"[memory]","ts":{nth},"args":{{"Device Type":1,"Device Id":0,"Addr":1,"Bytes":{bytes},"Total Allocated":{total}}}}},"#
    )
}

#[test]
fn a_profiler_trace_is_held_to_each_limit() {
    let file =
        |events: String| format!(r#"{{"traceEvents":[{}{events}{{}}]}}"#, memory_event(0, 1));
    let entries = most(Limit::ENTRIES);
    assert_limited(file(numbered(entries, |nth| memory_event(nth, 1))), Limit::ENTRIES);
    let operator = |nth| format!(r#"{{"cat":"cpu_op","name":"x","ts":{nth},"dur":1}},"#);
    assert_limited(file(numbered(entries, operator)), Limit::ENTRIES);
    assert_limited(file("{},".repeat(most(Limit::EVENTS))), Limit::EVENTS);
    let swinging = numbered(8, |nth| memory_event(nth, (nth as u64 % 2) << 40));
    assert_over(read(file(swinging).as_bytes()), "allocations that the profiler missed");
}

#[test]
fn an_endless_json_value_is_refused_whether_it_is_kept_or_ignored() {
    for (start, endless) in [
        (r#"{"traceEvents":[{"name":["#, "0,"),
        (r#"{"traceEvents":[{"name":""#, "x"),
        (r#"{"traceEvents":[{"ignored":"#, "["),
        (r#"{"traceEvents":[],"ignored":"#, r#"{"a":"#),
        (r#"{""#, "x"),
        (r#"{"traceEvents":["#, " "),
    ] {
        let file = format!("{start}{}", endless.repeat(200_000 / endless.len()));
        assert_over(read(file.as_bytes()), "MiB in one event");
    }
}

#[test]
fn a_gzip_may_swell_only_so_far() {
    let padded = |bytes| format!("s\n#{}\n", " ".repeat(bytes));
    let free = LOWERED.lowered(limits::FREE_SWELLING_BYTES) as usize;
    read(&gzip(padded(free))[..]).unwrap();
    assert_over(read(&gzip(padded(4 * free))[..]), "MiB unzipped plus 100 times the file's size");
    assert_over(read(&gzip(gzip("").repeat(1000))[..]), "in an inner gzip");
    assert_over(read(b"\x80\x04N.".chain(io::repeat(0))), "GiB in a file");
}
