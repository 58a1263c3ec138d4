//! Lifetime tables, as they are written and as people save them.

use restow_trace::{Cause, Trace};

use crate::support::{assert_refused, records, saved};

const CLEAN: &str = "id,lower,upper,size\n7,0,10,1024\n3,10,20,2048\n5,0,11,64\n";

/// Buffer 7 is freed at time 10 before buffer 3 is made.
const TRACE: &str = "a 5 64\na 7 1024\nf 7\na 3 2048\nf 5\nf 3\n";

#[test]
fn a_table_is_the_same_in_any_encoding_and_with_any_line_ends() {
    for file in saved(CLEAN) {
        assert_eq!(records(file), TRACE);
    }
}

#[test]
fn a_table_is_the_same_however_a_spreadsheet_lays_it_out() {
    let each_line = |change: &dyn Fn(&str) -> String| {
        CLEAN.lines().map(|line| change(line) + "\n").collect::<String>()
    };
    for file in [
        CLEAN.to_uppercase(),
        CLEAN.replace(',', ";"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " , "),
        CLEAN.replace(',', "   "),
        CLEAN.replace("size", "Size (bytes)").replace("1024", "\"1,024\"").replace("64", "64.0"),
        each_line(&|line| format!("\"{}\"", line.replace(',', "\",\""))),
        each_line(&|line| format!(",{line},,\n,,,,,")),
        each_line(&|line| format!("| {} |\n|---|---|---|---|", line.replace(',', " | "))),
        format!("sep=,\nA table of lower and upper bounds by size and id,,,\nExported 2024\n\n{CLEAN}# 9,0,1,5\n"),
        format!("# {CLEAN}"),
        format!("```csv\n{CLEAN}Total,10,41,3136\n```\n"),
        "size,note,upper,id,lower\n64,\"two\nlines, \"\"quoted\"\"\",11,5,0\n2048,,20,3,10\n1024,5\" disk,10,7,0\n".into(),
        "id,lower,upper,size\n7,-10,0,1024\n\u{feff}id,lower,upper,size\n3,0,20,2048\n5,-10,1,64\n".into(),
    ] {
        assert_eq!(records(file), TRACE);
    }
}

#[test]
fn minimallocs_other_names_are_read_and_its_end_is_the_last_live_time() {
    let ending = "7,0,9,1024\n3,10,19,2048\n5,0,10,64\n";
    for file in [
        format!("buffer_id,start,end,size\n{ending}"),
        format!("# id start end\nbuffer,begin,end,size\n{ending}"),
        CLEAN.replace("lower", "begin"),
        "start,end,id,lower,upper,size\n1,2,7,0,10,1024\n1,2,3,10,20,2048\n1,2,5,0,11,64\n".into(),
    ] {
        assert_eq!(records(file), TRACE);
    }
    assert_eq!(records("id,start,end,size\n1,4,4,8\n"), "a 1 8\nf 1\n");
    assert_refused("id,start,end,size\n1,4,3,8\n", Cause::Malformed, "line 2: ", "before start 4");
}

#[test]
fn a_buffer_holds_nothing_in_a_gap_but_its_window() {
    let expected = "a 1 100\nf 1\na 2 90\nf 2\na 1 100\nf 1\na 1 16\nf 1\n";
    assert_eq!(records("id,lower,upper,size,gaps\n1,0,9,100,2-4 6-9@8:24\n2,2,4,90,\n"), expected);
    assert_eq!(records("id,start,end,size,gaps\n1,0,8,100,2-3 6-8@8:24\n2,2,3,90,\n"), expected);
    for (gaps, words) in [
        ("2", "is not `FROM-TO`"),
        ("2-4@9:8", "is not `FROM-TO`"),
        ("2-10", "outside"),
        ("2-5 4-6", "out of order"),
        ("2-4@0:101", "more bytes"),
    ] {
        let table = format!("id,lower,upper,size,gaps\n1,0,9,100,{gaps}\n");
        assert_refused(table, Cause::Malformed, "line 2: ", words);
    }
}

#[test]
fn what_is_assumed_or_left_out_is_said() {
    let notes = |table: &str| Trace::read(table.as_bytes()).unwrap().notes().join("\n");
    let said = notes("id,start,end,size,alignment,offset\n1,0,1,8,4096,0\n");
    for words in ["still live at `end`", "left out: `alignment`, `offset`", "own alignment"] {
        assert!(said.contains(words), "{said}");
    }
    assert_eq!(notes(CLEAN), "");
}

#[test]
fn names_become_labels() {
    let table = "id,lower,upper,size,label\nconv1,0,2,8,\n#2,1,2,9,\n0,2,3,7,\"a \"\"b\"\"\"\n";
    assert_eq!(records(table), "a 0 8 # conv1\na 1 9 # #2\nf 0\nf 1\na 2 7 # a \"b\"\nf 2\n");
}

#[test]
fn a_wrong_row_is_refused_with_its_line_and_cause() {
    for (row, cause, words) in [
        ("9,0,5,-1", Cause::Malformed, "negative"),
        ("9,0,5", Cause::Malformed, "cut off"),
        ("9,0,5,", Cause::Malformed, "the size is missing"),
        (",0,5,1", Cause::Malformed, "the id is missing"),
        ("9,0,5,1,024", Cause::Malformed, "more cells"),
        ("9,0,5,1.024", Cause::Malformed, "ambiguous"),
        ("9,0,5,1.04858E+06", Cause::Malformed, "exponent"),
        ("9,0.5,5,1", Cause::Malformed, "lower `0.5`"),
        ("9,5,5,1", Cause::Malformed, "not above"),
        ("9,0,5,\"1", Cause::Malformed, "quote"),
        ("Total,,,3135", Cause::Malformed, "lower is missing"),
        ("7,9,12,1", Cause::Inconsistent, "id 7 is also on another row"),
    ] {
        assert_refused(format!("{CLEAN}{row}\n"), cause, "line 5: ", words);
    }
}

#[test]
fn a_doubtful_header_is_refused() {
    assert_refused(
        "id,lower,upper,size (KiB)\n1,0,1,1\n",
        Cause::Malformed,
        "line 1: ",
        "no `size`",
    );
    assert_refused(
        "\nid,lower,upper,size,Size\n1,0,1,1,2\n",
        Cause::Malformed,
        "line 2: ",
        "`size` twice",
    );
    assert_refused("1,0,1,1\n", Cause::UnknownFormat, "line 1: ", "header");
}
