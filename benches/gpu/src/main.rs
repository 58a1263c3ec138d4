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

use lab::Lab;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;
type Table = (&'static str, &'static str, fn(&Lab) -> Result);

const TABLES: &[Table] = &[
    ("copies", "batches and slides on both engines, beside the card's ceiling", copies::run),
    ("growth", "what it costs to get pages, and to grow and shrink an arena", growth::run),
    ("compaction", "8 GiB compacted in passes while two queues are busy", compaction::run),
    ("large", "an allocation of 6 GiB moved within an arena", compaction::large),
    ("upload", "uploads beside a bare mapped copy", upload::run),
    ("churn", "allocations made, moved and checked on two streams", churn::run),
    ("wgpu", "uploads, read-backs and a cleanup through wgpu", wgpu_speed::run),
    ("wgpu-memory", "what the driver holds beneath wgpu, beside restow's figure", wgpu_memory::run),
];

fn usage() -> String {
    let tables: String =
        TABLES.iter().map(|(name, what, _)| format!("  {name:12}{what}\n")).collect();
    format!(
        "usage: restow-gpu-bench [TABLE...] [--scale N] [--seconds N]\n\n{tables}\n\
         With no table it runs them all. RESTOW_DEVICE chooses the device, except for wgpu.\n  \
         --scale N   divide the sizes by N, a power of two up to 256 (default: to suit the device)\n  \
         --seconds N how long the churn runs (default: 5)"
    )
}

fn run() -> Result {
    let (mut chosen, mut scale, mut seconds) = (Vec::new(), None, 5);
    let mut words = std::env::args().skip(1);
    while let Some(word) = words.next() {
        let mut number = || words.next().and_then(|text| text.parse::<u64>().ok());
        match word.as_str() {
            "--scale" => {
                let fits = |scale: &u64| scale.is_power_of_two() && *scale <= 256;
                scale = Some(number().filter(fits).ok_or_else(usage)?);
            }
            "--seconds" => seconds = number().ok_or_else(usage)?,
            name => chosen.push(TABLES.iter().find(|table| table.0 == name).ok_or_else(usage)?),
        }
    }
    if chosen.is_empty() {
        chosen.extend(TABLES);
    }
    let lab = Lab::open(scale, seconds)?;
    let info = lab.gpu.info();
    println!("{}, {}; sizes divided by {}", info.name, info.driver, lab.scale);
    chosen.into_iter().try_for_each(|(name, _, table)| {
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
