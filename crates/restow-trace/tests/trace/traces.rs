//! restow's own format, as it is written and as people save it.

use std::io::{self, Read};

use restow_trace::{Cause, Event, Format, Trace, limits};

use crate::support::{assert_error, assert_refused, gzip, real, records, saved};

const CLEAN: &str = "a 1 1048576\na 2 0\np 1\np 1\nu 1\ns\nu 1\nf 1\na 1 300\nc\n";

#[test]
fn the_real_traces_have_their_published_figures() {
    for (name, allocations, peak) in [
        ("gpt2-train", 14_778, 7_701_353_160),
        ("bert-varlen-train", 36_088, 10_258_446_212),
        ("resnet-progressive", 22_977, 3_946_047_448),
        ("llama-chat", 54_610, 4_009_507_413),
        ("lora-checkpoint", 37_599, 6_902_681_864),
        ("model-swap", 12_902, 2_200_259_072),
    ] {
        let trace = Trace::open(real(&format!("{name}.trace"))).unwrap();
        assert_eq!((trace.allocations(), trace.peak_live_bytes()), (allocations, peak), "{name}");
    }
}

#[test]
fn a_trace_is_the_same_in_any_encoding_and_with_any_line_ends() {
    let labelled = format!("{CLEAN}a 9 1 # größe 🙂\n");
    for file in saved(&labelled) {
        assert_eq!(records(file), labelled);
    }
}

#[test]
fn a_trace_is_the_same_after_a_spreadsheet_or_an_editor() {
    let each_line = |change: &dyn Fn(&str) -> String| {
        CLEAN.lines().map(|line| change(line) + "\n").collect::<String>()
    };
    for file in [
        CLEAN.to_uppercase(),
        CLEAN.replace(' ', "\t"),
        CLEAN.replace(' ', " \t  "),
        CLEAN.replace(' ', ", "),
        CLEAN.replace("1048576", "1,048,576"),
        each_line(&|line| format!("{};;\n;;;", line.replace(' ', ";"))),
        each_line(&|line| format!("\"{}\"", line.replace(' ', "\",\""))),
        each_line(&|line| format!("\"{}\",\"\",\"\"", line.replace(' ', "\",\""))),
        each_line(&|line| format!("  \"{line}\",,")),
        format!("A trace of my model\nkind id bytes\n\"# with, a comment\"\n{CLEAN}"),
        format!(
            "# restow trace 1\n# lower and upper size of each id\n{CLEAN}# restow trace 2 comes next\n"
        ),
    ] {
        assert_eq!(records(file), CLEAN);
    }
}

#[test]
fn a_journal_is_also_a_trace() {
    let journal = "+ 3 0 4096\na 1 100 3 0 # x\nm 1 3 256\nf 1\n- 3 0 4096\n";
    assert_eq!(records(journal), "a 1 100 # x\nf 1\n");
    assert_eq!(Trace::read(journal.as_bytes()).unwrap().format(), Format::Journal);
}

#[test]
fn a_label_is_the_comment_of_its_allocation() {
    let trace =
        Trace::read(&b"a 1 5 #  C:\\new #2\\u{a}\\u{zz} \na 2 5 # caf\xe9\na 3 5 #\n"[..]).unwrap();
    let label =
        |event| if let Event::Allocate(allocation) = event { allocation.label } else { None };
    assert_eq!(
        trace.events().map(label).collect::<Vec<_>>(),
        [Some("C:\\new #2\n\\u{zz}"), Some("caf\u{fffd}"), None]
    );
}

#[test]
fn scaling_rounds_each_size_up() {
    let trace = Trace::read("a 1 10\na 2 0\na 3 11\nf 1\na 4 1\n".as_bytes())
        .unwrap()
        .scaled(10.try_into().unwrap());
    assert_eq!(
        (trace.allocated_bytes(), trace.peak_live_bytes(), trace.largest_bytes()),
        (4, 3, 2)
    );
}

#[test]
fn a_wrong_record_is_refused_with_its_line_and_cause() {
    use Cause::{Inconsistent, Limit, Malformed, Version};
    for (rest, cause, line, words) in [
        ("f 1\n\nf 1", Inconsistent, 4, "double free: id 1 was already freed on line 2"),
        ("f 2", Inconsistent, 2, "unknown id 2"),
        ("p 2", Inconsistent, 2, "unknown id 2"),
        ("f 1\nu 1", Inconsistent, 3, "use after free"),
        ("a 1 5", Inconsistent, 2, "still live"),
        ("p 1\np 1\nu 1\nf 1", Inconsistent, 5, "while it is bound"),
        ("u 1", Inconsistent, 2, "not bound"),
        ("a 2 -5", Malformed, 2, "the size `-5` is negative"),
        ("a 2 1.5", Malformed, 2, "not a whole number"),
        ("a 2 1,024", Malformed, 2, "ambiguous"),
        ("a 2 1 048 576", Malformed, 2, "too many numbers"),
        ("a 2 18446744073709551616", Malformed, 2, "64 bits"),
        ("a 2 18446744073709551615", Limit, 2, "bytes allocated in all"),
        ("a 2", Malformed, 2, "cut off"),
        ("a 2 5 7", Malformed, 2, "cut off"),
        ("m 1 2", Malformed, 2, "cut off"),
        ("f 1 100", Malformed, 2, "too many fields"),
        ("free 1", Malformed, 2, "`free 1` is not a record"),
        ("\x1b[2J", Malformed, 2, "`\u{fffd}[2J`"),
        ("# restow trace 4", Version, 2, "version 4"),
    ] {
        for end in ["\n", "\r\n"] {
            assert_refused(
                format!("a 1 100\n{rest}").replace('\n', end),
                cause,
                &format!("line {line}: "),
                words,
            );
        }
    }
    assert_refused("+ 1 0 512\na 1 5 1 0\na 2 25", Malformed, "line 3: ", "cut off");
    assert_refused("# restow journal 7\nzap\n", Version, "line 1: ", "version 7");
}

#[test]
fn a_mistyped_first_record_is_not_skipped_as_a_title() {
    assert_refused(
        "My run\nalloc 1 100\na 2 5\n",
        Cause::Malformed,
        "line 2: ",
        "`alloc 1 100` is not a record",
    );
    assert_refused("a,1,,100\n", Cause::Malformed, "line 1: ", "the size is missing");
    assert_refused("a one 100\na 2 5\n", Cause::Malformed, "line 1: ", "`one`");
}

#[test]
fn another_kind_of_file_is_refused_with_what_it_is() {
    for (file, words) in [
        (&b""[..], "empty"),
        (b"\n \n", "empty"),
        (b"{\"a\": 1}\n", "neither a record"),
        (b"\x7fELF\x02\x01\x01\0", "not text"),
        (b"s\0\n\0", "UTF-16 with a byte-order mark"),
        (b"PK\x03\x04....", "zip"),
        (b"\x28\xb5\x2f\xfd....", "zstd"),
    ] {
        assert_refused(file, Cause::UnknownFormat, "", words);
    }
}

#[test]
fn a_file_that_is_cut_off_in_its_gzip_or_its_utf16_is_refused() {
    let zipped = gzip(CLEAN);
    assert_refused(&zipped[..zipped.len() - 3], Cause::Io, "", "gzip data is cut off");
    assert_refused(b"\xff\xfes\0\n\0c", Cause::Malformed, "line 2: ", "`\u{fffd}` is not a record");
}

#[test]
fn an_endless_line_or_title_and_deep_gzip_are_refused_at_their_limits() {
    assert_error(
        Trace::read(b"s\n".chain(io::repeat(b'7'))),
        Cause::Limit,
        "line 2: ",
        "bytes in a line",
    );
    let title = "words\n".repeat(limits::TITLE_LINES + 1);
    assert_refused(title + CLEAN, Cause::UnknownFormat, "line 1: ", "`words`");
    let deep = (0..limits::GZIP_LAYERS).fold(CLEAN.as_bytes().to_vec(), |bytes, _| gzip(bytes));
    assert_eq!(records(&deep), CLEAN);
    assert_refused(gzip(deep), Cause::Limit, "", "layers of gzip");
}
