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

/// Burn takes long to build, so it is tested in its newer version only.
pub(crate) fn check() -> Result<()> {
    // The examples' default feature is autotune, which is too slow for a software driver.
    test(NEWER, "--workspace --no-default-features --features restow-wgpu30/open", "")?;
    test(OLDER, "--package restow-cubecl011", "--tests")
}

pub(crate) fn with_older_burn() -> Result<()> {
    test(OLDER, "--workspace --no-default-features", "")
}

/// `targets` is empty for all of them, the examples in the docs included.
fn test(folder: &str, packages: &str, targets: &str) -> Result<()> {
    install::ensure(&[LAVAPIPE, VALIDATION])?;
    let (lavapipe, target) = (install::sparse_lavapipe()?, root().join(NEWER).join("target"));
    let here = |words: &str| {
        let mut cargo = cargo(words);
        cargo.current_dir(root().join(folder)).env("CARGO_TARGET_DIR", &target);
        // Clippy compiles the workspace's own crates, so that Burn is not checked and then built again.
        cargo.env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver");
        cargo
    };
    here("fmt --all --check").run()?;
    let build =
        here(&format!("build --locked {packages} --all-targets --message-format=json")).output()?;
    let complaints = complaints(&build.stdout)?;
    ensure!(
        build.status.success() && complaints.is_empty(),
        "{}{complaints}",
        String::from_utf8_lossy(&build.stderr)
    );

    let tests = |words: &str| on(&lavapipe, here(&format!("test --locked {packages} {words}")));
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
