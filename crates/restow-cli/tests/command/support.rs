//! Runs the command in a folder of its own.

use std::collections::HashMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use restow::storage::Limits;
use restow::storage::sim::SimStorage;
use restow_trace::{Journal, Trace};
use serde_json::Value;

pub(crate) const TRACES: [&str; 6] = [
    "gpt2-train",
    "bert-varlen-train",
    "resnet-progressive",
    "llama-chat",
    "lora-checkpoint",
    "model-swap",
];

/// Zero sizes, nested bindings, reused ids, a label, a step and cleanups.
pub(crate) const AWKWARD: &str = "a 1 0\na 2 3000000 # weights\np 2\np 2\np 1\nu 1\na 3 9000001\nf 1\na 1 77\nu 2\n\
    c\nu 2\ns\nf 2\na 2 5\na 4 30000000\nf 4\nc\np 3\nf 1\n";

pub(crate) fn real(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../benches/traces").join(name)
}

pub(crate) struct Folder(tempfile::TempDir);

impl Folder {
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// One in which the file `in` holds this.
    pub(crate) fn with(contents: impl AsRef<[u8]>) -> Self {
        let folder = Self::new();
        std::fs::write(folder.path("in"), contents).unwrap();
        folder
    }

    pub(crate) fn with_real(name: &str) -> Self {
        Self::with(std::fs::read(real(name)).unwrap())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// The last journal, with its pages numbered as they appear: staging takes numbers too.
    pub(crate) fn placements(&self) -> String {
        let mut pages = HashMap::new();
        let renumber = |line: &str| {
            let mut fields: Vec<_> = line.split(' ').map(String::from).collect();
            let page = match &*fields[0] {
                "+" | "-" => 1,
                "m" => 2,
                "a" if fields[2] != "0" => 3,
                _ => return line.to_owned(),
            };
            let next = pages.len();
            fields[page] = pages.entry(fields[page].clone()).or_insert(next).to_string();
            fields.join(" ")
        };
        self.read("journal").lines().map(renumber).collect::<Vec<_>>().join("\n")
    }

    /// The arguments are apart by spaces.
    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_restow"));
        command.args(arguments.split_whitespace()).current_dir(&self.0).stdin(Stdio::null());
        // Scaled-down dispatches are so small that handing them to lavapipe's threads only costs time.
        command.env("LP_NUM_THREADS", "0");
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub(crate) fn text(&self, arguments: &str) -> String {
        succeeded(self.command(arguments).output().unwrap(), arguments)
    }

    pub(crate) fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{arguments} --json"))).unwrap()
    }

    pub(crate) fn piped(&self, arguments: &str, input: &[u8]) -> String {
        let mut child = self.command(arguments).stdin(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        succeeded(child.wait_with_output().unwrap(), arguments)
    }

    /// The message of a command that must end with `status` and print no report.
    pub(crate) fn fails(&self, status: i32, arguments: &str) -> String {
        let output = self.command(arguments).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(status), "{arguments}: {message}");
        assert!(output.stdout.is_empty(), "{arguments}");
        message
    }

    /// Replays `in`, and checks the report against an audit of the journal.
    pub(crate) fn audited(&self, scale: u64, flags: &str) -> Value {
        let report = self.json(&format!("replay in --journal journal --scale {scale} {flags}"));
        let trace = Trace::open(self.path("in")).unwrap().scaled(scale.try_into().unwrap());
        let journal = Journal::read(std::fs::File::open(self.path("journal")).unwrap()).unwrap();
        let mut limits: Limits = SimStorage::default_limits();
        limits.arena =
            limits.arena.filter(|_| report["layout"] == "arena" || report["layout"] == "stable");
        // The smallest block that any arena has.
        limits.arena.iter_mut().for_each(|arena| arena.block_size = 1024);
        journal.audit(&trace, &limits).unwrap();
        let figures = journal.figures();
        let found = serde_json::json!({
            "allocations": figures.allocations,
            "allocated_bytes": figures.allocated_bytes,
            "peak_live_bytes": figures.peak_live_bytes,
            "peak_reserved_bytes": figures.peak_reserved_bytes,
            "final_live_bytes": figures.final_live_bytes,
            "final_reserved_bytes": figures.final_reserved_bytes,
            "moved_bytes": figures.moved_bytes,
            "driver_allocations": figures.driver_allocations,
            "driver_bytes": figures.driver_bytes,
            "verified_bytes": if flags.contains("--verify") { figures.allocated_bytes } else { 0 },
        });
        for (key, figure) in found.as_object().unwrap() {
            assert_eq!(&report[key], figure, "{key} with {flags}");
        }
        report
    }
}

fn succeeded(output: Output, arguments: &str) -> String {
    assert!(
        output.status.success(),
        "{arguments}: {}: {}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

pub(crate) fn number(report: &Value, key: &str) -> u64 {
    report[key].as_u64().unwrap_or_else(|| panic!("no `{key}` in {report}"))
}

#[track_caller]
pub(crate) fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "`{part}` is not in: {text}");
    }
}
