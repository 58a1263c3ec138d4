//! Journals with packed copies, and replays whose allocations pack.

use restow_trace::{Cause, Journal, ReadError, Trace};

/// One allocation of 64 bytes with a packed copy, in a page of 256, and then `records`.
fn with_a_packed_copy(records: &str) -> Result<Journal, ReadError> {
    let start = "+ 0 0 256\na 1 64 0 0\n# restow journal 3\nk 1 44 0 64\n";
    Journal::read(format!("{start}{}\n", records.replace(", ", "\n")).as_bytes())
}

#[test]
fn only_trips_over_the_link_count_as_spilled_and_fetched() {
    for (records, spilled, fetched) in [
        ("e 1, i 1 0 128, o 1 >, e 1", 0, 0),
        ("e 1, k 1 44 0 0, i 1 0 64", 0, 0),
        ("e 1, h 1, d 1, k 1 44 0 0, i 1 0 64", 64, 64),
        ("e 1, h 1, d 1, i 1 0 64", 64, 64),
        ("e 1, d 1, f 1, - 0 0 256", 0, 0),
    ] {
        let figures = with_a_packed_copy(records).unwrap().figures();
        assert_eq!((figures.spilled_bytes, figures.fetched_bytes), (spilled, fetched), "{records}");
    }
}

#[test]
fn a_packed_copy_that_moves_counts_at_its_own_size() {
    assert_eq!(with_a_packed_copy("e 1, k 1 44 0 0").unwrap().figures().moved_bytes, 44);
}

#[test]
fn a_packed_copy_takes_room_and_is_good_only_until_a_write() {
    for records in [
        "a 2 8 0 100",
        "k 1 44 0 32",
        "k 1 44 0 224",
        "e 1, - 0 0 256",
        "e 1, o 1 >",
        "o > 1, e 1",
        "o > 1, k 1 44 0 128, e 1",
        "e 1, d 1, i 1 0 0",
        "e 1, d 1, k 1 44 0 0",
        "e 1, d 1, h 1",
        "d 1, d 1",
        "k 2 44 0 128",
    ] {
        let cause = with_a_packed_copy(records).map(drop).map_err(|error| error.cause());
        assert_eq!(cause, Err(Cause::Inconsistent), "{records}");
    }
    assert!(with_a_packed_copy("o > 1, d 1, k 1 40 0 64, e 1").is_ok());
}

#[test]
fn a_title_may_start_as_the_records_of_packed_copies_do() {
    let trace = Trace::read("D 2027-01-02 run\nk\na 1 8\n".as_bytes()).unwrap();
    assert_eq!(trace.allocations(), 1);
}
