//! Benchmarks of restow on a CUDA device.

mod copies;
mod driver;
mod subjects;
mod traces;

use std::time::Instant;

use clap::{Parser, ValueEnum};
use restow_cuda::{CudaDevice, OpenError};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Measures restow on the first CUDA device, and prints Markdown tables.
#[derive(Parser)]
struct Options {
    #[arg(default_values = ["traces", "copies"])]
    sections: Vec<Section>,
}

#[derive(Clone, ValueEnum)]
enum Section {
    /// The six traces, beside CUDA's own pool
    Traces,
    /// Batches and slides, beside the driver's copies
    Copies,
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
    })
}

/// The seconds that `work` takes.
fn timed(work: impl FnOnce() -> Result) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Prints a table's title and its first two lines.
fn header(title: &str, columns: &[&str]) {
    println!("\n{title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}
