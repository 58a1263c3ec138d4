//! The tests of the CUDA back end, on the stand-in driver or on a real one.

use std::ffi::OsString;
use std::{env, fs};

use anyhow::Result;

use crate::shell::{Run, cargo, skip};
use crate::workspace::Workspace;

/// The tests that need a driver, which a plain `cargo test` or `cargo clippy` leaves out.
const BACK_END: &str = "-p restow-cuda --test device --test lost";
const COMMAND: &str = "-p restow-cli --features cuda-tests";

pub(crate) fn on_stand_in() -> Result<()> {
    if !cfg!(target_os = "linux") {
        return skip("the CUDA tests", "the stand-in driver needs Linux");
    }
    cargo(&format!("clippy {BACK_END} -- --deny warnings")).run()?;
    cargo(&format!("clippy {COMMAND} --no-default-features --tests -- --deny warnings")).run()?;
    run(Some(stand_in_path()?), &[])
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
pub(crate) fn on_device(args: &[&str]) -> Result<()> {
    run(None, &[&["--skip", "stand_in"], args].concat())
}

fn run(library_path: Option<OsString>, args: &[&str]) -> Result<()> {
    let command = format!("{COMMAND} --no-default-features --profile test");
    for words in [
        format!("test --no-fail-fast {BACK_END} -- --test-threads 1"),
        format!("test {command} --bin restow -- backend::cuda"),
    ] {
        let mut test = cargo(&words);
        test.envs(library_path.iter().map(|path| ("LD_LIBRARY_PATH", path))).args(args).run()?;
    }
    let mut demo = cargo(&format!("run {command} -- demo --backend cuda"));
    demo.envs(library_path.iter().map(|path| ("LD_LIBRARY_PATH", path))).run()
}
