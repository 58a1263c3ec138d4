//! Traces of PyTorch's profiler: a real one, and JSON built here.

use restow_trace::{Cause, Format, ReadOptions, Trace};
use serde_json::{Value, json};

use crate::support::{assert_refused, gzip, input, records, saved, written};

fn memory(time: u64, address: u64, bytes: i64, total: u64) -> Value {
    json!({ "ph": "i", "name": "[memory]", "tid": 1, "ts": time, "args": {
        "Device Type": 1, "Device Id": 0, "Addr": address, "Bytes": bytes,
        "Total Allocated": total, "Total Reserved": 4096,
    }})
}

fn with(mut event: Value, key: &str, value: Value) -> Value {
    event["args"][key] = value;
    event
}

fn operator(name: &str, thread: u64, start: u64, length: u64) -> Value {
    json!({ "ph": "X", "cat": "cpu_op", "name": name, "tid": thread, "ts": start, "dur": length })
}

fn profile(events: &[Value]) -> String {
    serde_json::to_string_pretty(&json!({ "schemaVersion": 1, "traceEvents": events })).unwrap()
}

#[test]
fn the_real_profile_has_pytorchs_own_peak() {
    let trace = Trace::open(input("profiler.json.gz")).unwrap();
    assert_eq!((trace.format(), trace.peak_live_bytes()), (Format::Profile, 152_069_632));
    assert_eq!(trace.recorded_reserved_bytes(), Some(169_869_312));
    assert!(!trace.lacks_history());
    let [note] = trace.notes() else { panic!("{:?}", trace.notes()) };
    assert!(note.contains("mid-run, with 105.03 MiB"), "{note}");
    assert!(written(&trace).contains(" # aten::linear\n"));
}

#[test]
fn events_go_by_time_and_are_labelled_by_their_threads_outermost_operator() {
    let events = [
        memory(30, 16, -100, 7),
        memory(20, 32, 7, 107),
        with(memory(11, 48, 9, 9), "Device Type", json!(0)),
        memory(12, 16, 100, 100),
        operator("aten::empty", 1, 11, 2),
        operator("aten::linear", 1, 10, 5),
        operator("ProfilerStep#1", 1, 0, 50),
        operator("elsewhere", 2, 0, 50),
    ];
    for file in saved(&profile(&events)).into_iter().filter(|file| !file.ends_with(b"\x1a")) {
        assert_eq!(records(file), "a 1 100 # aten::linear\na 2 7\nf 1\n");
    }
    assert_eq!(records(json!(events).to_string()), "a 1 100 # aten::linear\na 2 7\nf 1\n");
}

#[test]
fn what_was_live_before_is_split_so_that_it_fits_in_pages() {
    let trace = Trace::read(profile(&[memory(1, 16, -512, 10 << 30)]).as_bytes()).unwrap();
    assert_eq!((trace.peak_live_bytes(), trace.largest_bytes()), ((10 << 30) + 512, 64 << 20));
    assert!(trace.lacks_history());
}

#[test]
fn missed_events_are_made_up_from_the_totals() {
    let events = [
        memory(1, 16, 100, 100),
        memory(2, 32, 10, 160),
        memory(3, 16, 20, 80),
        memory(4, 48, -50, 30),
    ];
    let trace = Trace::read(profile(&events).as_bytes()).unwrap();
    assert_eq!(
        written(&trace),
        "a 1 100\na 2 50 # not seen by the profiler\na 3 10\nf 1\na 4 20\nf 2\n"
    );
    assert!(trace.notes()[0].contains("missed some events"));
}

#[test]
fn the_device_that_failed_is_taken_with_its_request() {
    let mut failed = with(memory(3, 0, 5000, 70), "Device Id", json!(1));
    failed["name"] = json!("[OutOfMemory]");
    let file = profile(&[memory(1, 16, 1, 1), memory(2, 32, 2, 3), failed]);
    let request = Trace::read(file.as_bytes()).unwrap().failed_request().unwrap();
    assert_eq!((request.size, request.needed_bytes, request.reserved_bytes), (5000, 5070, 4096));
    let other = ReadOptions::new().device(0).read(file.as_bytes()).unwrap();
    assert_eq!((other.peak_live_bytes(), other.failed_request()), (3, None));
}

#[test]
fn a_whole_number_may_be_written_as_a_float_or_a_string() {
    let file = r#"[{"name": "[memory]", "ph": "i", "tid": 7.0, "ts": 2.0, "args": {"Device Type": 1.0,
        "Device Id": 0.0, "Addr": 1.40565521891328e14, "Bytes": 512.0, "Total Allocated": 768.0, "Total Reserved": 4096.0}},
        {"name": "[memory]", "tid": 7, "ts": 3, "args": {"Device Type": 1, "Device Id": 0, "Addr": "140565521891328", "Bytes": -512.0}},
        {"cat": "cpu_op", "name": " aten::add ", "tid": "7", "ts": 1, "dur": "1.5"}]"#;
    assert_eq!(
        records(file),
        "a 1 256 # live before the profile began\na 2 512 # aten::add\nf 2\n"
    );
    assert_eq!(Trace::read(file.as_bytes()).unwrap().recorded_reserved_bytes(), Some(4096));
    assert_refused(
        file.replace("512.0", "512.5"),
        Cause::Malformed,
        "history entry 1: ",
        "`Bytes`",
    );
}

#[test]
fn with_no_addresses_a_free_ends_the_latest_allocation_of_its_size() {
    let event = |(time, bytes): (usize, i64)| {
        json!({ "ph": "i", "name": "[memory]", "tid": "25738", "ts": time,
                "args": { "Device Type": 1, "Device Id": 0, "Bytes": bytes } })
    };
    let mut events: Vec<_> =
        [10, 20, 10, -10, -30, -10, -10].into_iter().enumerate().map(event).collect();
    events
        .push(json!({ "cat": "Operator", "name": "aten::add", "tid": "25738", "ts": 1, "dur": 0 }));
    let trace = Trace::read(profile(&events).as_bytes()).unwrap();
    assert_eq!(
        written(&trace).replace("live before the profile began", "earlier"),
        "a 1 30 # earlier\na 2 10 # earlier\na 3 10\na 4 20 # aten::add\na 5 10\nf 5\nf 1\nf 3\nf 2\n"
    );
    assert!(trace.notes()[0].contains("no `Addr`"), "{:?}", trace.notes());
}

#[test]
fn a_fall_in_the_reserved_bytes_is_a_cleanup() {
    let reserving = |event, bytes: u64| with(event, "Total Reserved", json!(bytes));
    let events = [
        memory(1, 16, 100, 100),
        reserving(memory(2, 32, 10, 110), 8192),
        reserving(memory(4, 32, -10, 100), 2048),
    ];
    let trace = Trace::read(profile(&events).as_bytes()).unwrap();
    assert_eq!(written(&trace), "a 1 100\na 2 10\nc\nf 2\n");
    let recorded = trace.recorded_driver_use().unwrap();
    assert_eq!((recorded.segments, recorded.duration.unwrap().as_micros()), (1, 3));
}

#[test]
fn another_kind_of_memory_profile_is_named_with_what_to_record_instead() {
    let times = "1700000000, ".repeat(100_000);
    let jax = b"\x0a\x04\x08\x01\x10\x02\x0a\x04\x08\x03\x10\x04\x32\x00\x32\x0ballocations";
    for (file, what, remedy) in [
        (
            format!("[[{times}1], [[0, 512]]]").into(),
            "export_memory_timeline",
            "export_chrome_trace",
        ),
        (
            gzip("[[-1, 1, 512, 0], [17, 4, -512, 0]]"),
            "export_memory_timeline",
            "export_chrome_trace",
        ),
        (b"[[], []]".to_vec(), "export_memory_timeline", "export_chrome_trace"),
        (b"<html>\n<head><title>GPU Memory Timeline HTML".to_vec(), "HTML page", "_dump_snapshot"),
        (gzip(jax), "JAX", "id,lower,upper,size"),
    ] {
        assert_refused(&file, Cause::UnknownFormat, "the file is ", what);
        assert_refused(&file, Cause::UnknownFormat, "the file is ", remedy);
    }
}

#[test]
fn a_profile_that_cannot_be_used_is_refused_with_its_cause() {
    let (good, other) = (memory(1, 16, 1, 1), operator("aten::add", 1, 0, 1));
    let whole = profile(std::slice::from_ref(&good));
    let on_cpu = with(good.clone(), "Device Type", json!(0));
    let no_size = with(good.clone(), "Bytes", json!("many"));
    for (file, cause, start, words) in [
        (profile(&[other]), Cause::NoHistory, "", "profile_memory=True"),
        (profile(&[on_cpu]), Cause::NoHistory, "", "only for the CPU"),
        (profile(&[good, no_size]), Cause::Malformed, "history entry 2: ", "`Bytes`"),
        (whole[..whole.len() - 9].into(), Cause::Malformed, "", "cut off"),
        (whole.replace("1,", "1;"), Cause::Malformed, "", "line 2"),
        ("{\"schemaVersion\": 1}".into(), Cause::UnknownFormat, "", "traceEvents"),
    ] {
        assert_refused(file, cause, start, words);
    }
}
