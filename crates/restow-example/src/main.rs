//! The command: trains and decodes, with room to spare and under a tight budget.

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use restow::Layout;
use restow_example::{Decode, Device, Train, Workload, compare, link_rate, spill};

/// Trains a small network and runs a decode loop, each without moves and then with moves under a
/// tight budget. Exits 0 only if allocations moved, the results are identical bit for bit, and that
/// budget is too small without moves. RESTOW_VALIDATE=1 makes any validation warning fatal.
#[derive(Parser)]
struct Options {
    /// Part of the name of the device to use [default: the best]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// How large the workloads are [default: large on a discrete card of 12 GiB or more]
    #[arg(long)]
    size: Option<Size>,
    /// The layout of every run: compact or arena [default: the best that the device has]
    #[arg(long)]
    layout: Option<Layout>,
    /// The budget, as a multiple of the peak of live bytes
    #[arg(long, default_value_t = 1.05, value_parser = multiple)]
    budget: f64,
    /// Time both runs this many more times, warm and in turns with a loose run on plain pages
    #[arg(long, default_value_t = 0, value_name = "ROUNDS")]
    repeats: usize,
    /// Instead, spill to the host under budgets of these shares of the peak, such as 0.75,0.5
    #[arg(long, value_name = "SHARES", value_delimiter = ',', value_parser = share)]
    #[arg(conflicts_with_all = ["budget", "repeats"])]
    spill: Vec<f64>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Size {
    /// Megabytes, and seconds on a software driver
    Small,
    /// Gigabytes
    Large,
}

fn multiple(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number| (1.0..f64::INFINITY).contains(number));
    number.ok_or("it must be a number of 1 or more")
}

fn share(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|&number: &f64| number > 0.0 && number < 1.0);
    number.ok_or("it must be a number between 0 and 1")
}

fn run(options: &Options) -> Result<()> {
    let device = Device::open(options.device.as_deref().unwrap_or_default())?;
    let out = &mut std::io::stdout();
    let layout = options.layout.map_or_else(|| device.best_layout(), Ok)?;
    writeln!(out, "{}, {layout} layout", device.name())?;
    // Twice what the large workloads hold without a budget. A card of 12 GiB reports a little less.
    let fitting = if device.own_memory() >= 11 << 30 { Size::Large } else { Size::Small };
    // Each step of decoding writes every cache, so gigabytes cross the link for it.
    let steps = if options.spill.is_empty() { u32::MAX } else { 32 };
    let workloads: [&dyn Workload; 2] = match options.size.unwrap_or(fitting) {
        Size::Small => [&Train::small(), &Decode::small()],
        Size::Large => [&Train::large(), &Decode::large().at_most(steps)],
    };
    let rate = (!options.spill.is_empty()).then(|| link_rate(&device, out)).transpose()?;
    // One that fails does not keep the other from showing its figures.
    let verdicts = workloads.map(|workload| {
        match rate {
            Some(rate) => spill(workload, &device, layout, &options.spill, rate, out),
            None => compare(workload, &device, layout, options.budget, options.repeats, out),
        }
        .context(workload.name())
    });
    verdicts.into_iter().collect()
}

fn main() -> ExitCode {
    let Err(error) = run(&Options::parse()) else { return ExitCode::SUCCESS };
    eprintln!("restow-example: {error:#}");
    ExitCode::FAILURE
}
