//! Files, pipes and `convert`.

use std::io::Read;

use crate::support::{AWKWARD, Folder, assert_says, number};

const READERS: [&str; 4] =
    ["replay in --backend sim", "fit in", "convert in -o out", "map in -o out"];

#[test]
fn a_bad_file_ends_each_command_with_status_2_its_line_and_no_output() {
    let folder = Folder::with("a 1 100\nf 1\nf 1\n");
    for command in READERS {
        assert_says(&folder.fails(2, command), &["in: line 3", "double free"]);
        assert_says(&folder.fails(2, &command.replace(" in", " absent")), &["absent"]);
        assert!(!folder.path("out").exists());
    }
}

#[test]
fn a_file_past_a_limit_ends_each_command_with_status_2() {
    let folder = Folder::with(format!("{{\"ignored\":{}", "[".repeat(17 << 20)));
    for command in READERS {
        assert_says(&folder.fails(2, command), &["over the limit of 16 MiB in one event"]);
    }
}

#[test]
fn a_snapshot_converts_to_a_trace_with_the_same_replay() {
    let folder = Folder::with_real("transformer-snapshot.pickle");
    let summary = folder.json("convert in -o out");
    assert_eq!(summary["format"], "snapshot");
    assert_eq!(
        (number(&summary, "allocations"), number(&summary, "peak_live_bytes")),
        (954, 246_728_720)
    );
    assert_eq!(folder.json("replay out --backend sim"), folder.json("replay in --backend sim"));
}

#[test]
fn a_dash_is_standard_input_or_output() {
    let folder = Folder::new();
    assert_eq!(
        folder.piped("convert - -o -", AWKWARD.as_bytes()),
        format!("# restow trace 2\n{AWKWARD}")
    );
    assert_says(
        &folder.piped("map - -o -", AWKWARD.as_bytes()),
        &["standard input, simulated", "weights"],
    );
}

#[test]
fn no_command_writes_over_its_workload() {
    let folder = Folder::with(AWKWARD);
    std::fs::hard_link(folder.path("in"), folder.path("alias")).unwrap();
    for command in ["convert in -o ./in", "map in -o alias", "replay in --backend sim --journal in"]
    {
        assert_says(&folder.fails(2, command), &["the workload itself"]);
    }
    assert_eq!(folder.read("in"), AWKWARD);
}

#[test]
fn a_closed_pipe_ends_the_command_quietly() {
    let folder = Folder::with_real("llama-chat.trace");
    for command in
        ["convert in -o -", "replay in --backend sim", "replay in --backend sim --json", "--help"]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut child = folder.command(command).stdout(writer).spawn().unwrap();
        let mut message = String::new();
        child.stderr.take().unwrap().read_to_string(&mut message).unwrap();
        assert_eq!((child.wait().unwrap().code(), &*message), (Some(0), ""), "{command}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_reported() {
    let folder = Folder::with(AWKWARD);
    for command in ["convert in -o", "map in -o", "replay in --backend sim --journal"] {
        assert_says(&folder.fails(2, &format!("{command} /dev/full")), &["cannot write"]);
    }
}
