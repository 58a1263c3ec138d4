//! The tests of `integrations/cubecl`, which has two workspaces of its own.
//!
//! They run on conda-forge's lavapipe, since Burn crashes in the older one that Debian has.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::install::{self, LAVAPIPE, SparseLavapipe, VALIDATION};
use crate::shell::{Run, cargo, root};

/// The folders of the workspaces for the newer CubeCL and the older.
pub(crate) const WORKSPACES: [&str; 2] = [NEWER, OLDER];
const NEWER: &str = "integrations/cubecl";
const OLDER: &str = "integrations/cubecl/v0.11";

/// What the tests print at each launch of a kernel. It is in `tests/runtime/exported.rs` too.
const LAUNCH_MARK: &str = "launched a kernel";
const SUITES: [&str; 2] = ["exported::plain", "exported::moving"];

/// Some packages of one workspace.
#[derive(Clone, Copy)]
struct Subject {
    folder: &'static str,
    packages: &'static str,
    /// It is empty for all of them, the examples in the docs included.
    targets: &'static str,
}

/// Burn takes long to build, so it is tested in its newer version only. The examples' default feature
/// is autotune, which is too slow for a software driver.
const SUBJECTS: [Subject; 2] = [
    Subject {
        folder: NEWER,
        packages: "--workspace --no-default-features --features restow-wgpu30/open",
        targets: "",
    },
    Subject { folder: OLDER, packages: "--package restow-cubecl011", targets: "--tests" },
];

impl Subject {
    fn cargo(self, words: &str) -> Command {
        let mut cargo = cargo(words);
        cargo.current_dir(root().join(self.folder));
        cargo.env("CARGO_TARGET_DIR", root().join(NEWER).join("target"));
        // Clippy compiles the workspace's own crates, so that Burn is not checked and then built again.
        cargo.env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver");
        cargo
    }

    fn build(self) -> Command {
        self.cargo(&format!("build --locked {} --all-targets --message-format=json", self.packages))
    }
}

/// The builds that [`check`] runs.
pub(crate) fn builds() -> [Command; 2] {
    SUBJECTS.map(Subject::build)
}

pub(crate) fn check() -> Result<()> {
    // CubeCL's suite runs on one core, and the other checks the CUDA code meanwhile.
    std::thread::scope(|scope| {
        let cuda = scope.spawn(|| check_cuda(NEWER, "--lib"));
        let tested = SUBJECTS.into_iter().try_for_each(test);
        tested.and(cuda.join().expect("it only runs cargo"))
    })
}

pub(crate) fn with_older_burn() -> Result<()> {
    test(Subject { folder: OLDER, packages: "--workspace --no-default-features", targets: "" })?;
    check_cuda(OLDER, "--workspace --lib --bins --test cuda")
}

/// Type-checks some targets with the feature `cuda`. Linking them would need a download of LLVM.
fn check_cuda(folder: &str, targets: &str) -> Result<()> {
    let mut clippy =
        cargo(&format!("clippy --locked {targets} --features cuda -- --deny warnings"));
    clippy.current_dir(root().join(folder));
    // A folder of its own, since builds in one folder take turns.
    clippy.env("CARGO_TARGET_DIR", root().join(NEWER).join("target/cuda"));
    // CubeCL then skips that download, and cudarc does not look for a toolkit.
    clippy.env("DOCS_RS", "1").env("CUDARC_CUDA_VERSION", "13000").run()
}

fn test(subject: Subject) -> Result<()> {
    install::ensure(&[LAVAPIPE, VALIDATION])?;
    let (lavapipe, Subject { packages, targets, .. }) = (install::sparse_lavapipe()?, subject);
    subject.cargo("fmt --all --check").run()?;
    let build = subject.build().output()?;
    let complaints = complaints(&build.stdout)?;
    ensure!(
        build.status.success() && complaints.is_empty(),
        "{}{complaints}",
        String::from_utf8_lossy(&build.stderr)
    );

    let tests =
        |words: &str| on(&lavapipe, subject.cargo(&format!("test --locked {packages} {words}")));
    let mut own = tests(&format!("{targets} --no-fail-fast -- --include-ignored"));
    own.args(SUITES.iter().flat_map(|suite| ["--skip", suite])).run()?;
    // One at a time, since CubeCL's tests of different ranks write past the end of their buffers.
    SUITES.iter().try_for_each(|suite| {
        count(suite, tests(&format!("--test runtime -- --test-threads=1 --show-output {suite}")))
    })
}

/// The compiler's warnings and errors, which cargo gives only for the workspace's own crates.
fn complaints(messages: &[u8]) -> Result<String> {
    let mut all = String::new();
    for message in serde_json::Deserializer::from_slice(messages).into_iter::<serde_json::Value>() {
        all.extend(message?["message"]["rendered"].as_str());
    }
    Ok(all)
}

fn on(lavapipe: &SparseLavapipe, mut tests: Command) -> Command {
    tests.env("VK_ICD_FILENAMES", &lavapipe.driver).env("VK_DRIVER_FILES", &lavapipe.driver);
    // Loaded first, it brings its own libraries, which are newer than the system's.
    tests.env("LD_PRELOAD", &lavapipe.library).env("NODEVICE_SELECT", "1");
    tests
}

/// Runs CubeCL's suite, many of whose tests pass at once on a device that lacks what they test.
fn count(suite: &str, mut tests: Command) -> Result<()> {
    let ran = tests.output()?;
    let [output, errors] = [&ran.stdout, &ran.stderr].map(|it| String::from_utf8_lossy(it));
    ensure!(ran.status.success(), "{}{errors}", output.replace(&format!("{LAUNCH_MARK}\n"), ""));
    let passed = output.lines().filter(|line| line.ends_with("... ok")).count();
    let launched = output.split("\n---- ").filter(|it| it.contains(LAUNCH_MARK)).count();
    eprintln!(
        "xtask: {passed} of CubeCL's tests passed in {suite}, and {launched} launched a kernel"
    );
    ensure!(launched > passed / 2, "most of them skipped themselves");
    Ok(())
}
