//! Prints the stable layout's figures on the simulated device, beside a model of PyTorch's default
//! allocator. Its argument is how many members of each family to play, 1 by default.

use restow_bench::{Lag, PyTorchDefault, StableFamily, StableRun, Workload};

/// One workload's figures for restow and for PyTorch, in the order of the table's columns.
fn figures(workload: &Workload) -> restow::Result<[f64; 6]> {
    let over_live = |bytes: u64| bytes as f64 / workload.peak_live as f64;
    let run = StableRun::play(workload, u64::MAX, Lag::Long)?;
    let default = PyTorchDefault::play(workload, u64::MAX).expect("it has no budget");
    let needs = workload.smallest_budget(|it| StableRun::play(workload, it, Lag::Long).is_ok());
    let default_needs = workload.smallest_budget(|it| PyTorchDefault::play(workload, it).is_some());
    Ok([
        run.peak,
        over_live(default.peak_reserved),
        over_live(needs),
        over_live(default_needs),
        run.last.driver_mappings as f64,
        default.segments as f64,
    ])
}

/// Prints the worst of each figure over some workloads.
fn print_row(workloads: &[Workload]) -> restow::Result<()> {
    let all = workloads.iter().map(figures).collect::<restow::Result<Vec<_>>>()?;
    print!("| {} |", workloads[0].name);
    for (column, decimals) in [3, 3, 2, 2, 0, 0].into_iter().enumerate() {
        print!(" {:.decimals$} |", all.iter().map(|it| it[column]).fold(0.0, f64::max));
    }
    println!();
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let members: u64 = std::env::args().nth(1).map_or(Ok(1), |count| count.parse())?;
    println!(
        "| | peak | default's | smallest budget | default's | mappings | default's segments |"
    );
    println!("|---|---|---|---|---|---|---|");
    for trace in Workload::six() {
        print_row(&[trace])?;
    }
    let groups =
        [&StableFamily::CONVERSIONS[..], &StableFamily::SCATTERED, &StableFamily::RESTLESS];
    for family in groups.concat().into_iter().chain([StableFamily::RepeatingSteps]) {
        print_row(&(0..members.max(1)).map(|seed| family.member(seed)).collect::<Vec<_>>())?;
    }
    Ok(())
}
