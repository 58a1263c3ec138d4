//! Programs that were written against the last release still build, as cargo-semver-checks sees it.
//!
//! The files that it wrote are in `crates/restow-trace/tests/released`, where that crate's tests open them.

use anyhow::{Context, Result};

use crate::install::{self, GIT};
use crate::shell::{Run, command};
use crate::workspace::Workspace;

/// The commit of the last release.
const RELEASED: &str = "cb2a4e1";
/// Crates that have no API for Rust programs.
const NO_LIBRARY: [&str; 2] = ["restow-c", "restow-cli"];

pub(crate) fn check() -> Result<()> {
    install::ensure(&[GIT])?;
    let released =
        command("git").args(["ls-tree", "--name-only", &format!("{RELEASED}:crates")]).read();
    let released = released.context("this check needs the repository's history")?;
    let workspace = Workspace::read()?;
    let mut check = command(install::semver_checks()?);
    check.args(["semver-checks", "--baseline-rev", RELEASED, "--release-type", "minor"]);
    for name in released.lines().filter(|name| !NO_LIBRARY.contains(name)) {
        if workspace.package(name)?.published {
            check.args(["--package", name]);
        }
    }
    // It would otherwise build every dependency again for each crate, and for each side.
    check.env("CARGO_BUILD_BUILD_DIR", workspace.target.join("semver-checks/shared")).run()
}
