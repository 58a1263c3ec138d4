//! The checks that need no device.

use std::fs;

use anyhow::Result;

use crate::install::{self, CXX};
use crate::shell::{Run, cargo, root};
use crate::workspace::{CORE, Workspace, new_project, quoted};

/// The workspaces of their own, which keep their dependencies out of the default build.
const APART: [&str; 2] = ["benches/peers", "fuzz"];

pub(crate) fn format() -> Result<()> {
    cargo("fmt --all --check").run()?;
    APART.iter().try_for_each(|folder| {
        cargo(&format!("fmt --check --manifest-path {folder}/Cargo.toml")).run()
    })
}

/// As users build it: no tests, and none of the features that only tests turn on.
pub(crate) fn compile() -> Result<()> {
    cargo("check --workspace").run()?;
    cargo("check -p restow-cli --no-default-features").run()?;
    cargo("check -p restow-wgpu --no-default-features").run()
}

pub(crate) fn clippy() -> Result<()> {
    cargo("clippy --workspace --all-targets -- --deny warnings").run()?;
    install::ensure(&[CXX])?;
    APART.iter().try_for_each(|folder| {
        let manifest = format!("--locked --manifest-path {folder}/Cargo.toml");
        cargo(&format!("clippy {manifest} --all-targets -- --deny warnings")).run()
    })
}

pub(crate) fn no_std() -> Result<()> {
    let workspace = Workspace::read()?;
    let mut dependencies = String::new();
    let mut source = String::from("#![no_std]\n");
    for name in CORE {
        cargo(&format!("clippy -p {name} --no-default-features -- --deny warnings")).run()?;
        let path = quoted(&workspace.package(name)?.folder);
        dependencies += &format!("{name} = {{ path = {path}, default-features = false }}\n");
        source += &format!("extern crate {};\n", name.replace('-', "_"));
    }
    // The host's target has `std`, so a dependency could bring it in unseen. A second panic handler
    // is then an error, and this needs no other target installed.
    source += "#[panic_handler]\nfn panic(_: &core::panic::PanicInfo) -> ! { loop {} }\n";
    let project = workspace.target.join("no-std");
    new_project(&project, &dependencies)?;
    fs::write(project.join("src/lib.rs"), source)?;
    fs::copy(root().join("Cargo.lock"), project.join("Cargo.lock"))?;
    cargo("check").current_dir(project).env("CARGO_TARGET_DIR", &workspace.target).run()
}

pub(crate) fn doc() -> Result<()> {
    cargo("doc --workspace --lib --no-deps").env("RUSTDOCFLAGS", "--deny warnings").run()
}

/// Unit, integration and doc tests.
pub(crate) fn tests() -> Result<()> {
    cargo("test --workspace --no-fail-fast").run()
}

pub(crate) fn loom() -> Result<()> {
    // Other flags would make cargo rebuild everything in the usual folder, and then again afterwards.
    let target = Workspace::read()?.target.join("loom");
    let loom = |words| {
        let mut cargo = cargo(words);
        cargo.env("RUSTFLAGS", "--cfg loom").env("CARGO_TARGET_DIR", &target);
        cargo
    };
    loom("clippy -p restow-handle --test loom -- --deny warnings").run()?;
    crate::devices::run_tests(|| loom("test -p restow-handle --test loom --"))
}
