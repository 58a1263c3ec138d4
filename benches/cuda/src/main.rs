//! Benchmarks of restow on a CUDA device.

mod copies;
mod driver;
mod measure;
mod subjects;
mod traces;

use clap::{Parser, ValueEnum};
use restow_cuda::{CudaDevice, OpenError};

use measure::Result;

/// Measures restow on the first CUDA device, and prints Markdown tables.
#[derive(Parser)]
struct Options {
    #[arg(default_values = ["traces", "copies", "packing"])]
    sections: Vec<Section>,
}

#[derive(Clone, ValueEnum)]
enum Section {
    /// The six traces, beside CUDA's own pool
    Traces,
    /// Batches and slides, beside the driver's copies
    Copies,
    /// Measuring, packing and unpacking
    Packing,
}

fn main() -> Result {
    let Options { sections } = Options::parse();
    let device = match CudaDevice::open(0) {
        Err(error @ (OpenError::NoDriver(_) | OpenError::NoDevice { .. })) => {
            println!("CUDA is not measured: {error}");
            return Ok(());
        }
        opened => opened?,
    };
    driver::make_current(&device);
    println!("{}, through CUDA.", device.name());
    sections.iter().try_for_each(|section| match section {
        Section::Traces => traces::run(&device),
        Section::Copies => copies::run(&device),
        Section::Packing => {
            println!();
            restow_bench::print_packing_speeds(&mut device.storage(), &mut device.copy_queue()?, 1)
        }
    })
}
