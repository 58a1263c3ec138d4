//! Files that release 0.1.0 wrote open whole. Its `restow convert` wrote the traces, and its
//! `restow replay workload.trace --backend sim` the journals. Never write them anew.

use std::path::Path;

use restow_trace::{Event, Journal, Trace};

use crate::support::{records, written};

fn released(name: &str) -> String {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released");
    std::fs::read_to_string(folder.join(name)).unwrap()
}

/// The lines of a file that are not all comment.
fn body(text: &str) -> String {
    text.lines().filter(|line| !line.starts_with('#')).flat_map(|line| [line, "\n"]).collect()
}

#[test]
fn a_released_trace_keeps_every_record() {
    for name in ["workload.trace", "noted.trace"] {
        assert_eq!(records(released(name)), body(&released(name)), "{name}");
    }
}

#[test]
fn a_released_trace_keeps_its_labels() {
    let trace = Trace::read(released("workload.trace").as_bytes()).unwrap();
    let labels = trace.events().filter_map(|event| match event {
        Event::Allocate(allocation) => allocation.label,
        _ => None,
    });
    assert_eq!(
        labels.collect::<Vec<_>>(),
        [
            "weights",
            "two\nlines",
            r"C:\users\train.py:16",
            r#"say "hi", twice; # not | a comment"#,
            " padded ",
            "日本語 🙂",
            r"\u{41}",
        ]
    );
}

#[test]
fn a_released_journal_has_its_workload_and_the_figures_that_the_release_reported() {
    let workload = body(&released("workload.trace"));
    for (layout, reserved, moved, driver) in [
        ("compact", [64_997_376, 44_937_216], 6_126_899, [31, 100_550_656]),
        ("adaptive", [69_206_016, 60_817_408], 593_675, [18, 100_663_296]),
        ("exclusive", [79_108_352, 60_782_080], 0, [41, 121_798_656]),
        ("arena", [62_914_560, 44_040_192], 57_956_766, [45, 94_371_840]),
    ] {
        let text = released(&format!("{layout}.journal"));
        let journal = Journal::read(text.as_bytes()).unwrap();
        let figures = journal.figures();
        assert_eq!([figures.peak_live_bytes, figures.final_live_bytes], [60_797_539, 43_978_383]);
        assert_eq!([figures.peak_reserved_bytes, figures.final_reserved_bytes], reserved);
        assert_eq!(figures.moved_bytes, moved);
        assert_eq!([figures.driver_allocations, figures.driver_bytes], driver);
        assert_eq!(written(journal.trace()), workload, "{layout}");
        assert_eq!(records(text), workload, "{layout}");
    }
}

#[test]
fn a_released_journal_of_a_replay_that_failed_has_all_that_came_before() {
    let journal = Journal::read(released("failed.journal").as_bytes()).unwrap();
    let workload = body(&released("workload.trace"));
    assert_eq!(written(journal.trace()), workload.split_once("a 20 ").unwrap().0);
}
