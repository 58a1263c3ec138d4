//! The auditor: it finds a journal's figures, and each way in which one can be wrong.

use restow::storage::{ArenaLimits, Limits};
use restow_trace::{Cause, Journal, Trace};

use crate::support::assert_error;

#[test]
fn figures_come_from_the_records_alone() {
    let text = "+ 1 0 1024\na 1 600 1 0\na 2 0 1 0\n+ 1 1024 1024\nm 1 1 512\na 3 256 1 0\nf 3\n- 1 0 512\nf 2\n";
    let figures = Journal::read(text.as_bytes()).unwrap().figures();
    assert_eq!([figures.allocations, figures.allocated_bytes, figures.moved_bytes], [3, 856, 600]);
    assert_eq!([figures.peak_live_bytes, figures.final_live_bytes], [856, 600]);
    assert_eq!([figures.peak_reserved_bytes, figures.final_reserved_bytes], [2048, 1536]);
    assert_eq!([figures.driver_allocations, figures.driver_bytes], [2, 2048]);
}

#[test]
fn a_record_that_could_not_have_happened_is_refused() {
    for (record, words) in [
        ("a 3 2 1 511", "overlaps"),
        ("a 3 257 1 0", "overlaps"),
        ("m 2 1 500", "overlaps"),
        ("a 3 2 1 2047", "no driver memory"),
        ("a 3 1 2 0", "no driver memory"),
        ("m 1 1 0", "while it is bound"),
        ("m 3 1 0", "unknown id"),
        ("+ 1 2047 5", "already backed"),
        ("- 1 0 257", "holds a live allocation"),
        ("- 1 2000 49", "no driver memory"),
    ] {
        let text = format!("+ 1 0 2048\na 1 256 1 256\np 1\na 2 256 1 1024\n{record}\n");
        assert_error(Journal::read(text.as_bytes()), Cause::Inconsistent, "line 5: ", words);
    }
}

#[test]
fn an_audit_holds_a_journal_to_its_trace_and_its_device() {
    let trace = Trace::read("a 1 100\nf 1\n".as_bytes()).unwrap();
    let audit = |text: &str, limits| Journal::read(text.as_bytes()).unwrap().audit(&trace, limits);
    let paged = Limits::new(256, 4096);
    let mut sparse = paged.clone();
    sparse.arena = Some(ArenaLimits::new(1024, 1 << 20));
    let growing = "+ 1 0 1024\n+ 1 1024 8192\na 1 100 1 0\nf 1\n- 1 8192 1024\n";
    audit(growing, &sparse).unwrap();
    for (text, limits, start, words) in [
        (growing, &paged, "line 2: ", "whole page"),
        ("+ 1 0 8192\n", &paged, "line 1: ", "whole page"),
        ("+ 1 0 2048\n- 1 0 1024\n", &paged, "line 2: ", "whole page"),
        ("+ 1 0 1024\n+ 1 1024 512\n", &sparse, "line 2: ", "whole blocks"),
        ("+ 2 0 1536\n+ 1 0 1024\n+ 1 1024 1024\n", &sparse, "line 3: ", "whole blocks"),
        ("+ 1 0 1024\na 1 100 1 16\n", &paged, "line 2: ", "not aligned"),
        ("+ 1 0 1024\na 1 100 1 0\nm 1 1 16\n", &paged, "line 3: ", "not aligned"),
        ("+ 1 0 1024\na 1 101 1 0\n", &paged, "line 2: ", "next event"),
        ("+ 1 0 1024\na 1 100 1 0\nf 1\nc\n", &paged, "line 4: ", "next event"),
        ("+ 1 0 1024\na 1 100 1 0\n", &paged, "", "ends before"),
    ] {
        assert_error(audit(text, limits), Cause::Inconsistent, start, words);
    }
}

#[test]
fn a_workload_with_no_places_is_no_journal() {
    for text in ["s\na 1 100\n", "id,lower,upper,size\n"] {
        assert_error(Journal::read(text.as_bytes()), Cause::NotAJournal, "", "no journal");
    }
}
