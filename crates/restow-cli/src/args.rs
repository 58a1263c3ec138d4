//! The command line. The doc comments here are the text of `--help`.

use std::num::NonZeroU64;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use restow::Layout;
use restow::storage::Limits;
use restow::storage::packing::Contents;

use crate::units::{self, Budget};

/// Shows what a GPU workload's memory costs under restow, and where it goes.
///
/// A workload is a restow trace or journal, a PyTorch memory snapshot or profiler trace, or a table
/// of `id,lower,upper,size`, gzipped or not. `-` is standard input.
#[derive(Parser)]
#[command(
    name = "restow",
    version,
    after_help = "\
Examples:
  restow demo                                 see it work; needs no file
  restow fit snapshot.pickle                  what would restow save me?
  restow map snapshot.pickle -o memory.html   where did my memory go?
  restow replay run.trace --verify            run it on the GPU, checking every byte

Exit status:
  0  done
  1  the workload did not fit, a byte was wrong, or the device failed
  2  a bad file or flag"
)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run a workload and report what it cost
    #[command(after_help = "\
Examples:
  restow replay run.trace --backend sim --budget 1.02x
  restow replay run.trace --budget 0.5x --spill 16GiB
  restow replay run.trace --scale 64 --verify --journal run.journal
  restow replay table.csv --backend sim --layout arena --block-size 1KiB --json")]
    Replay(Replay),
    /// Fragment a pool, recover it and check every byte; needs no file
    #[command(after_help = "\
Examples:
  restow demo
  restow demo --backend host --journal demo.journal")]
    Demo(Demo),
    /// List each device, its limits, and the layouts and copy engine that it gets
    #[command(after_help = "\
Examples:
  restow devices
  restow devices --json")]
    Devices(Devices),
    /// Find the smallest budget that each layout needs for a workload; needs no GPU
    #[command(after_help = "\
Examples:
  restow fit snapshot.pickle
  restow fit run.trace --spill --contents bf16
  restow fit run.trace --layout compact --json")]
    Fit(Fit),
    /// Write any workload as a restow trace
    #[command(after_help = "\
Examples:
  restow convert snapshot.pickle -o run.trace
  restow convert table.csv -o - | head")]
    Convert(Convert),
    /// Draw a journal as one HTML page. Any other workload is first replayed on `sim`
    #[command(after_help = "\
Examples:
  restow map run.journal -o memory.html
  restow map snapshot.pickle --layout arena -o memory.html")]
    Map(Map),
}

#[derive(Args)]
pub(crate) struct Workload {
    /// A trace, journal, PyTorch snapshot or profiler trace, or lifetime table; `-` is standard input
    pub(crate) file: PathBuf,
    /// Divide each size by N, rounding up, to fit a small device
    #[arg(long, value_name = "N", default_value = "1")]
    pub(crate) scale: NonZeroU64,
    /// Which device of a PyTorch file to take [default: one that ran out of memory, or else the busiest]
    #[arg(long, value_name = "N")]
    pub(crate) snapshot_device: Option<usize>,
}

#[derive(Args, Clone, Copy, Default, PartialEq)]
pub(crate) struct Policy {
    /// How allocations are placed [default: compact; `fit` tries them all]
    #[arg(long, ignore_case = true)]
    pub(crate) layout: Option<LayoutChoice>,
    /// How much to hold over the peak of live bytes, such as `5%`
    #[arg(long, value_name = "P", value_parser = units::share, allow_hyphen_values = true)]
    pub(crate) slack: Option<f64>,
    /// Never park allocations on the host to meet a budget
    #[arg(long)]
    pub(crate) no_park: bool,
    /// Let up to B bytes wait in host memory, so that a budget below the peak can pass [no B, after the file: any]
    #[arg(long, value_name = "B", value_parser = units::size, conflicts_with = "no_park")]
    #[arg(num_args = 0..=1, default_missing_value = "8EiB")]
    pub(crate) spill: Option<u64>,
    /// What the allocations hold, which decides how they pack. On a device, any but `random` implies --verify
    #[arg(long, ignore_case = true, default_value = "random")]
    pub(crate) contents: ContentsChoice,
    /// With `sim`: the arena's block, and the floor of page sizes and of the slack
    #[arg(long, value_name = "B", value_parser = units::block_size)]
    pub(crate) block_size: Option<u64>,
}

#[derive(Args)]
pub(crate) struct Cap {
    /// A cap on the reserved bytes: `1048576`, `8GiB`, `1.5 GB`, or `1.02x` the peak live bytes
    #[arg(long, value_name = "B", value_parser = Budget::parse, allow_hyphen_values = true)]
    pub(crate) budget: Option<Budget>,
}

#[derive(Args, Default)]
pub(crate) struct Target {
    /// Where the memory is
    #[arg(long, ignore_case = true, default_value = "auto")]
    pub(crate) backend: Backend,
    /// The Vulkan or CUDA device, by its number in `restow devices` or a part of its name [default: the best on Vulkan, the first on CUDA]
    #[arg(long, value_name = "NAME")]
    pub(crate) device: Option<String>,
    /// How Vulkan moves bytes
    #[arg(long, ignore_case = true, default_value = "auto")]
    pub(crate) copy: Copier,
    /// The floor of page sizes and of the slack on any back end, to go with a large `--scale`
    #[arg(long, value_name = "B", value_parser = units::block_size)]
    pub(crate) min_page_size: Option<u64>,
}

#[derive(Args)]
pub(crate) struct Replay {
    #[command(flatten)]
    pub(crate) workload: Workload,
    #[command(flatten)]
    pub(crate) target: Target,
    #[command(flatten)]
    pub(crate) policy: Policy,
    #[command(flatten)]
    pub(crate) cap: Cap,
    /// Fill every byte of each allocation, and check it when it is freed. Not with `sim`
    #[arg(long)]
    pub(crate) verify: bool,
    /// Write what happened to FILE, for `restow map`
    #[arg(long, value_name = "FILE")]
    pub(crate) journal: Option<PathBuf>,
    /// Print one JSON object in place of the table
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct Demo {
    #[command(flatten)]
    pub(crate) target: Target,
    /// How allocations are placed [default: the library's, compact]
    #[arg(long, ignore_case = true)]
    pub(crate) layout: Option<LayoutChoice>,
    /// Write what happened to FILE, for `restow map`
    #[arg(long, value_name = "FILE")]
    pub(crate) journal: Option<PathBuf>,
    /// Print one JSON object in place of the table
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct Devices {
    /// Print one JSON object in place of the tables
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct Fit {
    #[command(flatten)]
    pub(crate) workload: Workload,
    #[command(flatten)]
    pub(crate) policy: Policy,
    /// Print one JSON object in place of the table
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct Convert {
    #[command(flatten)]
    pub(crate) workload: Workload,
    /// The trace to write; `-` is standard output
    #[arg(short, long, value_name = "OUT.trace")]
    pub(crate) output: PathBuf,
    /// Print one JSON object in place of the summary
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct Map {
    #[command(flatten)]
    pub(crate) workload: Workload,
    /// The page to write; `-` is standard output
    #[arg(short, long, value_name = "OUT.html")]
    pub(crate) output: PathBuf,
    #[command(flatten)]
    pub(crate) policy: Policy,
    #[command(flatten)]
    pub(crate) cap: Cap,
    /// Print one JSON object in place of the summary
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub(crate) enum Backend {
    /// Vulkan if there is a device, else host memory
    #[default]
    Auto,
    /// A Vulkan device
    Vulkan,
    /// A CUDA device
    Cuda,
    /// A wgpu adapter
    Wgpu,
    /// Host memory
    Host,
    /// A simulated device that holds no bytes, so that up to 32 TiB run anywhere
    Sim,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub(crate) enum Copier {
    /// The faster on this device
    #[default]
    Auto,
    /// vkCmdCopyBuffer
    Transfer,
    /// One compute dispatch for a batch of moves
    Shader,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum LayoutChoice {
    /// Pages, kept tight by moving allocations
    Compact,
    /// Pages of one size, which follows the largest allocation
    Adaptive,
    /// One page for each allocation
    Exclusive,
    /// One range that grows and shrinks; needs CUDA's virtual memory or Vulkan's sparse residency
    Arena,
    /// Addresses never change, and holes are stitched together; needs CUDA or sim
    Stable,
    /// Arena if the device has it, else compact
    Best,
}

impl LayoutChoice {
    pub(crate) fn on(choice: Option<Self>, limits: &Limits) -> Layout {
        match choice {
            None => Layout::default(),
            Some(Self::Compact) => Layout::Compact,
            Some(Self::Adaptive) => Layout::Adaptive,
            Some(Self::Exclusive) => Layout::Exclusive,
            Some(Self::Arena) => Layout::Arena,
            Some(Self::Stable) => Layout::Stable,
            Some(Self::Best) => Layout::best(limits),
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub(crate) enum ContentsChoice {
    /// Random bytes, which do not pack
    #[default]
    Random,
    /// Normally distributed bf16 floats
    Bf16,
    /// Normally distributed 32-bit floats
    F32,
    /// Zeros
    Zeros,
}

impl From<ContentsChoice> for Contents {
    fn from(choice: ContentsChoice) -> Self {
        match choice {
            ContentsChoice::Random => Self::Random,
            ContentsChoice::Bf16 => Self::Bf16,
            ContentsChoice::F32 => Self::F32,
            ContentsChoice::Zeros => Self::Zeros,
        }
    }
}
