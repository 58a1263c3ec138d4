//! The chores of the workspace, as `cargo xtask`. Each task installs the tools that it lacks.

mod checks;
mod cubecl;
mod cuda;
mod devices;
mod install;
mod javascript;
mod layers;
mod package;
mod ptx;
mod python;
mod shaders;
mod shell;
mod workspace;

use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, bail};

use shell::{Run, cargo};

const USAGE: &str = "\
usage: cargo xtask TASK

  test [CHECK...]      every check, or those named:
                       fmt layers shaders javascript check clippy no-std doc tests loom cuda python
                       browser vulkan cubecl
  test-vulkan [ARG...] the device tests under the validation layer, on the GPU or else on lavapipe
                       --lavapipe   use lavapipe even if there is a GPU
                       --no-sparse  leave out the tests that need sparse residency
                       other arguments choose the packages, as in `-p restow-wgpu`
  test-cuda [ARG...]   the CUDA tests on the real driver; the arguments go to the test programs
  test-older-burn      the tests of restow-cubecl with Burn 0.22, which `test` leaves out
  loom                 explore the interleavings of handles and bindings
  shaders              rebuild the committed SPIR-V and PTX
  package              install and use the packages and the git repository from outside the checkout
  bench [ARG...]       the criterion benchmarks, unless there are arguments, then the table of peers
  bench-gpu [ARG...]   on a CUDA device, if there is one, restow beside cudaMallocAsync; then the copy
                       benchmarks on a Vulkan device, and the table of peers on it
  soak [ARG...]        100 million operations on the reordering device";

type Check = (&'static str, fn() -> Result<()>);

/// The quick ones come first, so that a slip shows at once.
const CHECKS: [Check; 15] = [
    ("fmt", checks::format),
    ("layers", layers::check),
    ("shaders", shaders::check),
    ("javascript", javascript::check),
    ("check", checks::compile),
    ("clippy", checks::clippy),
    ("no-std", checks::no_std),
    ("doc", checks::doc),
    ("tests", checks::tests),
    ("loom", checks::loom),
    ("cuda", cuda::on_stand_in),
    ("python", python::check),
    ("browser", devices::browser),
    ("vulkan", || devices::vulkan(&[])),
    ("cubecl", cubecl::check),
];

fn main() -> ExitCode {
    let args: Vec<_> =
        std::env::args_os().skip(1).map(|arg| arg.to_string_lossy().into_owned()).collect();
    match run(&args.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(args: &[&str]) -> Result<()> {
    match args {
        ["test", names @ ..] => test(names),
        ["test-vulkan", args @ ..] => devices::vulkan(args),
        ["test-cuda", args @ ..] => cuda::on_device(args),
        ["test-older-burn"] => cubecl::with_older_burn(),
        ["loom"] => checks::loom(),
        ["shaders"] => shaders::rebuild(),
        ["package"] => package::check(),
        ["bench", args @ ..] => {
            if args.is_empty() {
                cargo("bench -p restow-bench").run()?;
            }
            peers("--bin peers", args)
        }
        ["bench-gpu", args @ ..] => {
            cargo("run --release -p restow-cuda-bench").run()?;
            cargo("run --release -p restow-gpu-bench").run()?;
            peers("--no-default-features --bin peers-gpu", args)
        }
        ["soak", args @ ..] => {
            cargo("run --release -p restow-tests --no-default-features --bin soak --")
                .args(args)
                .run()
        }
        [] | ["help" | "--help" | "-h"] => {
            println!("{USAGE}");
            Ok(())
        }
        _ => bail!("no such task: {}\n\n{USAGE}", args.join(" ")),
    }
}

fn test(names: &[&str]) -> Result<()> {
    if let Some(name) = names.iter().find(|name| CHECKS.iter().all(|(known, _)| known != *name)) {
        bail!("no such check: {name}\n\n{USAGE}");
    }
    for (name, check) in CHECKS.iter().filter(|(name, _)| names.is_empty() || names.contains(name))
    {
        let start = Instant::now();
        check().with_context(|| format!("`cargo xtask test {name}` failed"))?;
        eprintln!("xtask: {name} took {:.0?}", start.elapsed());
    }
    Ok(())
}

/// The peers are a workspace of their own, to keep them out of the default build.
fn peers(target: &str, args: &[&str]) -> Result<()> {
    install::ensure(&[install::CXX])?;
    let run =
        format!("run --release --locked --manifest-path benches/peers/Cargo.toml {target} --");
    cargo(&run).args(args).run()
}
