//! restow beside CUDA's own pool and copies, on the first CUDA device. Prints Markdown tables.
//!
//! An argument of `traces` or `copies` runs that section alone.

mod copies;
mod driver;
mod subjects;
mod traces;

use std::time::Instant;

use restow_cuda::{CudaDevice, OpenError};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;
type Section = (&'static str, fn(&CudaDevice) -> Result);

const SECTIONS: [Section; 2] = [("traces", traces::run), ("copies", copies::run)];

fn main() -> Result {
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    if let Some(name) = wanted.iter().find(|name| SECTIONS.iter().all(|(known, _)| known != name)) {
        return Err(format!("no such section: {name}").into());
    }
    let device = match CudaDevice::open(0) {
        Err(error @ (OpenError::NoDriver(_) | OpenError::NoDevice { .. })) => {
            println!("CUDA is not measured: {error}");
            return Ok(());
        }
        opened => opened?,
    };
    driver::make_current(&device);
    println!("{}, through CUDA.", device.name());
    let mut sections =
        SECTIONS.iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|it| it == name));
    sections.try_for_each(|(_, run)| run(&device))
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
