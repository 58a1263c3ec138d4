//! The tests of the CUDA back end, on the stand-in driver or on a real one.

use std::ffi::OsString;
use std::process::Command;
use std::{env, fs};

use anyhow::Result;

use crate::shell::{Run, cargo, command, skip};
use crate::workspace::Workspace;

/// The tests that need a driver, which a plain `cargo test` or `cargo clippy` leaves out.
/// Choosing the whole workspace keeps its features, so that the other tests' build serves these too.
const BACK_END: &str = "--workspace --test cuda --test cuda-lost";
const WATCHER: &str = "--workspace --test watch";
const COMMAND: &str = "--workspace --features restow-cli/cuda-tests";

pub(crate) fn on_stand_in() -> Result<()> {
    if !cfg!(target_os = "linux") {
        return skip("the CUDA tests", "the stand-in driver needs Linux");
    }
    cargo(&format!("clippy {BACK_END} -- --deny warnings")).run()?;
    cargo(&format!("clippy {COMMAND} --tests -- --deny warnings")).run()?;
    let path = stand_in_path()?;
    if cfg!(target_arch = "x86_64") {
        cargo(&format!("clippy {WATCHER} -- --deny warnings")).run()?;
        cargo(&format!("test {WATCHER}")).env("LD_LIBRARY_PATH", &path).run()?;
    }
    run(Some(path), &[])
}

/// Builds the stand-in driver, and returns an `LD_LIBRARY_PATH` on which it comes first.
pub(crate) fn stand_in_path() -> Result<OsString> {
    cargo("build --profile test -p restow-cuda-stand-in").run()?;
    let target = Workspace::read()?.target;
    let folder = target.join("stand-in");
    fs::create_dir_all(&folder)?;
    fs::copy(target.join("debug/librestow_cuda_stand_in.so"), folder.join("libcuda.so.1"))?;
    let rest = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    Ok(env::join_paths([folder].into_iter().chain(env::split_paths(&rest)))?)
}

/// Fails if there is no device.
pub(crate) fn on_device(args: &[String]) -> Result<()> {
    run(None, &[&["--skip".into(), "stand_in".into()], args].concat())
}

fn run(library_path: Option<OsString>, args: &[String]) -> Result<()> {
    let on_driver = |mut command: Command| {
        command.envs(library_path.iter().map(|path| ("LD_LIBRARY_PATH", path)));
        command
    };
    for words in [
        format!("test --no-fail-fast {BACK_END} -- --test-threads 1"),
        format!("test {COMMAND} --bin restow -- backend::cuda"),
    ] {
        on_driver(cargo(&words)).args(args).run()?;
    }
    // The command is built for the tests that run it.
    cargo("build --profile test --workspace --test command").run()?;
    let restow = command(Workspace::read()?.target.join("debug/restow"));
    on_driver(restow).args(["demo", "--backend", "cuda"]).run()
}
