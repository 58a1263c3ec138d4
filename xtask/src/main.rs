//! The chores of the workspace, as `cargo xtask`.

mod checks;
mod cubecl;
mod cuda;
mod devices;
mod head_start;
mod imports;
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

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;
use clap::{Args, Parser};

use devices::VulkanOptions;
use head_start::HeadStart;
use shell::{Run, cargo};

/// The chores of the workspace. Each installs the tools that it lacks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Every check, or those named
    Test {
        #[arg(value_parser = PossibleValuesParser::new(CHECKS.map(|(name, _)| name)))]
        checks: Vec<String>,
    },
    /// The device tests under the validation layer, on the GPU or else on lavapipe
    TestVulkan(VulkanOptions),
    /// The CUDA tests on the real driver
    TestCuda(PassedOn),
    /// The tests of restow-cubecl with Burn 0.22, which `test` leaves out
    TestOlderBurn,
    /// Explore the interleavings of handles and bindings
    Loom,
    /// Rebuild the committed SPIR-V and PTX
    Shaders,
    /// Install and use the packages and the git repository from outside the checkout
    Package,
    /// The criterion benchmarks, unless there are arguments, then the table of peers
    Bench(PassedOn),
    /// restow beside cudaMallocAsync if there is a CUDA device, then the benchmarks on Vulkan
    BenchGpu(PassedOn),
    /// 100 million operations on the reordering device
    Soak(PassedOn),
}

/// Arguments for the program that a task runs, `--help` among them.
#[derive(Args)]
#[command(disable_help_flag = true)]
struct PassedOn {
    #[arg(allow_hyphen_values = true)]
    args: Vec<String>,
}

type Check = (&'static str, fn() -> Result<()>);

/// The quick ones come first, so that a slip shows at once.
const CHECKS: [Check; 17] = [
    ("fmt", checks::format),
    ("layers", layers::check),
    ("imports", imports::check),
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
    ("vulkan", || devices::vulkan(&VulkanOptions::default())),
    ("package", package::check),
    ("cubecl", cubecl::check),
];

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Test { checks } => test(&checks),
        Task::TestVulkan(options) => devices::vulkan(&options),
        Task::TestCuda(PassedOn { args }) => cuda::on_device(&args),
        Task::TestOlderBurn => cubecl::with_older_burn(),
        Task::Loom => checks::loom(),
        Task::Shaders => shaders::rebuild(),
        Task::Package => package::check(),
        Task::Bench(PassedOn { args }) => {
            if args.is_empty() {
                cargo("bench -p restow-bench").run()?;
            }
            peers("--bin peers", &args)
        }
        Task::BenchGpu(PassedOn { args }) => {
            cargo("run --release -p restow-cuda-bench").run()?;
            cargo("run --release -p restow-gpu-bench").run()?;
            peers("--no-default-features --bin peers-gpu", &args)
        }
        Task::Soak(PassedOn { args }) => {
            cargo("run --release -p restow-tests --no-default-features --bin soak --")
                .args(args)
                .run()
        }
    }
}

fn test(names: &[String]) -> Result<()> {
    let is_wanted = |name| names.is_empty() || names.iter().any(|wanted| wanted == name);
    let _head_start = names.is_empty().then(|| HeadStart::give(cubecl::builds()));
    for (name, check) in CHECKS.into_iter().filter(|&(name, _)| is_wanted(name)) {
        let start = Instant::now();
        check().with_context(|| format!("`cargo xtask test {name}` failed"))?;
        eprintln!("xtask: {name} took {:.0?}", start.elapsed());
    }
    Ok(())
}

/// The peers are a workspace of their own, to keep them out of the default build.
fn peers(target: &str, args: &[String]) -> Result<()> {
    install::ensure(&[install::CXX])?;
    let run =
        format!("run --release --locked --manifest-path benches/peers/Cargo.toml {target} --");
    cargo(&run).args(args).run()
}
