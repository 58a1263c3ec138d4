//! The tests of the CUDA back end, on the stand-in driver or on a real one.

use std::path::Path;
use std::{env, fs};

use anyhow::Result;

use crate::shell::{Run, cargo, skip};
use crate::workspace::Workspace;

/// The test programs that need a driver, which a plain `cargo test` or `cargo clippy` leaves out.
const TESTS: [&str; 1] = ["-p restow-cuda --test device --test lost"];

pub(crate) fn on_stand_in() -> Result<()> {
    if !cfg!(target_os = "linux") {
        return skip("the CUDA tests", "the stand-in driver needs Linux");
    }
    for tests in TESTS {
        cargo(&format!("clippy {tests} -- --deny warnings")).run()?;
    }
    cargo("build --profile test -p restow-cuda-stand-in").run()?;
    let (target, folder) = (Workspace::read()?.target, tempfile::tempdir()?);
    fs::copy(target.join("debug/librestow_cuda_stand_in.so"), folder.path().join("libcuda.so.1"))?;
    run(Some(folder.path()), &[])
}

/// Fails if there is no device.
pub(crate) fn on_device(args: &[&str]) -> Result<()> {
    run(None, &[&["--skip", "stand_in"], args].concat())
}

/// `driver` is a folder for the loader to search first.
fn run(driver: Option<&Path>, args: &[&str]) -> Result<()> {
    TESTS.iter().try_for_each(|tests| {
        let mut test = cargo(&format!("test --no-fail-fast {tests} -- --test-threads 1"));
        if let Some(folder) = driver {
            let rest = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
            let folders = [folder.to_owned()].into_iter().chain(env::split_paths(&rest));
            test.env("LD_LIBRARY_PATH", env::join_paths(folders)?);
        }
        test.args(args).run()
    })
}
