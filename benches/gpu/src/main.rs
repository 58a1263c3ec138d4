//! Benchmarks of restow on a Vulkan device. Each checks every byte, and prints a Markdown table.

mod ceiling;
mod churn;
mod commands;
mod compaction;
mod copies;
mod growth;
mod lab;
mod meter;
mod noise;
mod pages;
mod runtime;
mod upload;
mod wgpu_memory;
mod wgpu_speed;

use std::process::ExitCode;

use clap::Parser;
use clap::builder::{PossibleValue, PossibleValuesParser};
use lab::{Lab, Result};

type Table = (&'static str, &'static str, fn(&Lab) -> Result);

const TABLES: &[Table] = &[
    ("copies", "batches and slides on both engines, beside the card's ceiling", copies::run),
    ("packing", "measuring, packing and unpacking", packing),
    ("growth", "what it costs to get pages, and to grow and shrink an arena", growth::run),
    ("compaction", "8 GiB compacted in passes while two queues are busy", compaction::run),
    ("large", "an allocation of 6 GiB moved within an arena", compaction::large),
    ("upload", "uploads beside a bare mapped copy", upload::run),
    ("churn", "allocations made, moved and checked on two streams", churn::run),
    ("wgpu", "uploads, read-backs and a cleanup through wgpu", wgpu_speed::run),
    ("wgpu-memory", "what the driver holds beneath wgpu, beside restow's figure", wgpu_memory::run),
];

/// Measures restow on a Vulkan device. RESTOW_DEVICE chooses the device, except for wgpu.
#[derive(Parser)]
struct Options {
    /// The tables to print [default: all]
    #[arg(value_parser = table_names())]
    tables: Vec<String>,
    /// Divide the sizes by N, a power of two up to 256 [default: to suit the device]
    #[arg(long, value_name = "N", value_parser = divisor)]
    scale: Option<u64>,
    /// How long the churn runs
    #[arg(long, default_value_t = 5)]
    seconds: u64,
}

fn packing(lab: &Lab) -> Result {
    restow_bench::print_packing_speeds(
        &mut lab.gpu.storage()?,
        &mut lab.gpu.copy_queue()?,
        lab.scale,
    )
}

fn table_names() -> PossibleValuesParser {
    TABLES.iter().map(|&(name, about, _)| PossibleValue::new(name).help(about)).into()
}

fn divisor(text: &str) -> std::result::Result<u64, &'static str> {
    let number =
        text.parse().ok().filter(|&number: &u64| number.is_power_of_two() && number <= 256);
    number.ok_or("it must be a power of two up to 256")
}

fn run() -> Result {
    let Options { tables, scale, seconds } = Options::parse();
    let mut chosen =
        TABLES.iter().filter(|(name, ..)| tables.is_empty() || tables.iter().any(|it| it == name));
    let lab = Lab::open(scale, seconds)?;
    let info = lab.gpu.info();
    println!("{}, {}; sizes divided by {}", info.name, info.driver, lab.scale);
    chosen.try_for_each(|(name, _, table)| {
        println!("\n### {name}\n");
        table(&lab)
    })
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
