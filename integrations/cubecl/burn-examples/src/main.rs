//! Burn programs, each run on a stock runtime and on restow.

mod compare;
#[cfg(feature = "cuda")]
mod cuda;
mod driver;
mod measure;
mod model;
mod programs;
#[cfg(test)]
mod tests;
mod vulkan;

use anyhow::Result;
use burn::tensor::FloatDType;
use clap::{Parser, ValueEnum};
use restow_cubecl::Config;
use restow_cubecl::restow::Layout;

use programs::{Program, Size};

/// Runs a Burn program on the stock runtime, on restow, and on restow under a budget. It prints their
/// memory and time, and fails if restow changes the results.
#[derive(Parser)]
struct Options {
    program: Program,
    /// The runtime beneath restow, and beside it
    #[arg(long, default_value = if cfg!(feature = "cuda") { "cuda" } else { "vulkan" })]
    runtime: Stock,
    /// How large the model is [default: large on a discrete card]
    #[arg(long)]
    size: Option<Size>,
    /// The budget, as a multiple of the peak of live bytes. Under 1, restow spills to the host
    #[arg(long, default_value_t = 1.03, value_parser = multiple)]
    budget: f64,
    /// compact or arena [default: for the large size, the best that the device has]
    #[arg(long)]
    layout: Option<Layout>,
    /// Compute in bf16, and not in f32
    #[arg(long)]
    bf16: bool,
    /// Spill tensors as they are, to see what packing gains
    #[arg(long)]
    no_packing: bool,
    /// How often each is timed, in turns
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Stock {
    #[cfg(feature = "cuda")]
    Cuda,
    Vulkan,
}

fn multiple(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number: &f64| *number > 0.0 && number.is_finite());
    number.ok_or("it must be a number over 0")
}

fn fitting_size(runtime: Stock) -> Result<Size> {
    Ok(if runtime != Stock::Vulkan || vulkan::is_discrete()? { Size::Large } else { Size::Small })
}

fn main() -> Result<()> {
    let Options { program, runtime, size, budget, layout, bf16, no_packing, rounds } =
        Options::parse();
    let size = size.map_or_else(|| fitting_size(runtime), Ok)?;
    let config = match (layout, size) {
        (Some(layout), _) => Config::new().layout(layout),
        (None, Size::Large) => Config::new().best_layout(),
        // An arena may keep back 8 MiB of a budget, which is more than these programs hold.
        (None, Size::Small) => Config::new().layout(Layout::Compact),
    };
    let config = config.packing(!no_packing);
    let mut bench = match runtime {
        #[cfg(feature = "cuda")]
        Stock::Cuda => cuda::open(config)?,
        Stock::Vulkan => vulkan::open(config)?,
    };
    if bf16 {
        bench.stock.device.configure(FloatDType::BF16)?;
        bench.ours.device.configure(FloatDType::BF16)?;
    }
    bench.compare(program, size, budget, rounds, &mut std::io::stdout())
}
