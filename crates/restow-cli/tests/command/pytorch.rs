//! What the command says about PyTorch's own files.

use serde_json::{Value, json};

use crate::support::{Folder, assert_says, number};

const MIB: u64 = 1 << 20;

fn input(name: &str) -> Vec<u8> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../restow-trace/tests/inputs");
    std::fs::read(format!("{folder}/{name}")).unwrap()
}

/// A pickle of one history in protocol 0. Each entry is an action, an address and a size in MiB.
fn snapshot(entries: &[(&str, u64, u64)], device_free_mib: u64) -> Folder {
    let entry = |&(action, address, mib): &(&str, u64, u64)| {
        let (size, free) = (mib * MIB, device_free_mib * MIB);
        format!("(Vaction\nV{action}\nVaddr\nI{address}\nVsize\nI{size}\nVdevice_free\nI{free}\nd")
    };
    let entries: String = entries.iter().map(entry).collect();
    Folder::with(format!("(dp0\nVdevice_traces\n(({entries}lls."))
}

#[test]
fn fit_leads_with_the_request_that_failed() {
    let folder = Folder::with(input("out-of-memory.pickle"));
    let text = folder.text("fit in");
    assert!(text.starts_with("PyTorch ran out of memory: a request for 900.00 MiB"), "{text}");
    assert_says(&text, &["needs 1000.00 MiB", "would have fitted", "a cap", "100.00 MiB (failed)"]);
    assert!(!text.contains("did better"), "{text}");
    assert_eq!(
        folder.json("fit in")["failed_request"],
        json!({ "size_bytes": 900 * MIB, "needed_bytes": 1000 * MIB,
                "room_bytes": 84_360_232_960 + 100 * MIB, "would_fit": true })
    );
}

#[test]
fn whether_a_failed_request_would_fit_depends_on_what_the_device_had() {
    // 400 of the 1,000 MiB that PyTorch holds are live, and 50 more are free.
    for (request, words, fits) in [(500, "would have fitted", true), (700, "would not have", false)]
    {
        let entries = [("segment_alloc", 0, 1000), ("alloc", 0, 400), ("oom", 0, request)];
        let folder = snapshot(&entries, 50);
        let text = folder.text("fit in");
        assert_says(&text, &[words, "room for 1.03 GiB"]);
        assert!(!text.contains("a cap"), "{text}");
        assert_eq!(folder.json("fit in")["failed_request"]["would_fit"], fits);
    }
}

#[test]
fn fit_puts_the_stable_layout_first_for_pytorch_and_judges_by_it() {
    let first = |text: &str| {
        let row = text.lines().skip_while(|line| !line.starts_with("layout")).nth(1);
        row.unwrap().split(' ').next().unwrap().to_owned()
    };
    let folder = Folder::with(input("out-of-memory.pickle"));
    let text = folder.text("fit in");
    assert_eq!(first(&text), "stable");
    assert_says(&text, &["stable needs"]);
    assert_eq!(folder.json("fit in")["layouts"][0]["layout"], "compact");
    assert_says(&folder.text("fit in --layout arena"), &["arena needs"]);
    assert_eq!(first(&Folder::with("a 1 4096\n").text("fit in")), "compact");
}

#[test]
fn a_state_with_no_history_gets_a_caution_and_no_ratio() {
    let folder = Folder::with(input("no-history.pickle"));
    let text = folder.text("fit in");
    assert_says(&text, &["no history", "400.00 MiB live", "842.00 MiB"]);
    assert!(!text.contains("x)"), "{text}");
    assert_says(&folder.text("replay in --backend sim"), &["842.00 MiB\n"]);
    assert_eq!(folder.json("fit in")["lacks_history"], true);
}

#[test]
fn fit_keeps_a_graphs_pool_in_every_budget() {
    let report = Folder::with(input("graph-pool.pickle")).json("fit in");
    assert_eq!(report["failed_request"], Value::Null);
    for layout in report["layouts"].as_array().unwrap() {
        assert!(number(layout, "smallest_budget_bytes") > 1028 * MIB, "{layout}");
    }
}

#[test]
fn fit_says_when_pytorch_did_better() {
    let text = |reserved| {
        let entries =
            [("segment_alloc", 0, reserved), ("alloc", 0, 30), ("free", 0, 30), ("alloc", 0, 100)];
        snapshot(&entries, 0).text("fit in --layout exclusive")
    };
    assert_says(&text(100), &["PyTorch did better: it reserved less than exclusive."]);
    assert!(!text(900).contains("did better"));
}

/// 28 rounds that each fill one segment with 100 tensors and free them, with or without
/// `empty_cache` after each.
fn rounds(empties_its_cache: bool) -> Folder {
    let all = |action| (0..100).map(move |nth| (action, nth << 25, 30));
    let mut entries = Vec::new();
    for round in 0..28 {
        entries.extend((empties_its_cache || round == 0).then_some(("segment_alloc", 0, 3000)));
        entries.extend(all("alloc").chain(all("free_completed")));
        entries.extend(empties_its_cache.then_some(("segment_free", 0, 3000)));
    }
    snapshot(&entries, 0)
}

#[test]
fn fit_keeps_empty_cache_counts_mappings_and_says_when_restow_would_be_slower() {
    let folder = rounds(true);
    let replay = folder.json("replay in --backend sim --layout stable");
    assert!(number(&replay, "driver_bytes") >= 28 * 3000 * MIB, "{replay}");
    assert!(number(&replay, "driver_mappings") > 0);
    let calls = number(&replay, "driver_allocations") + number(&replay, "driver_mappings");

    let report = folder.json("fit in --layout stable");
    assert_eq!(
        (number(&report, "cleanups"), number(&report["layouts"][0], "driver_calls")),
        (28, calls)
    );
    assert_eq!(report["driver_time"]["slower"], true);

    let text = folder.text("fit in --layout stable");
    assert!(text.starts_with("restow would be slower"), "{text}");
    assert_says(&text, &["`empty_cache`, which gave memory back 28 times", "PyTorch made 28,"]);
    let row = text.lines().find(|line| line.starts_with("stable  ")).unwrap();
    assert!(row.replace(',', "").ends_with(&format!(" {calls}")), "{row}");
}

#[test]
fn growing_once_does_not_make_restow_slower() {
    for folder in [rounds(false), Folder::with_real("transformer-snapshot.pickle")] {
        assert!(!folder.text("fit in --layout stable").contains("slower"));
        assert_eq!(folder.json("fit in --layout stable")["driver_time"]["slower"], false);
    }
}

#[test]
fn a_profiler_trace_is_a_workload() {
    let report =
        Folder::with(input("profiler.json.gz")).json("convert in -o out --snapshot-device 0");
    assert_eq!(
        (&report["format"], number(&report, "peak_live_bytes")),
        (&json!("profile"), 152_069_632)
    );
}
