//! The comparison on a real Vulkan driver, in wall time.

mod bench;
mod copier;

use std::error::Error;
use std::time::{Duration, Instant};

use restow_bench::{Usage, Workload};

use self::bench::Bench;
use crate::options::{Options, Section};
use crate::sections::recovery;
use crate::subjects::Contender::{self, Arena, Compact, GpuAllocator, Vma};
use crate::summary::Summary;
use crate::table::{Grid, median};

const SECTIONS: [Section; 2] = [
    ("traces", "all time spent allocating, freeing, binding and moving"),
    ("recovery", "a cleanup beside VMA's defragmentation, with real copies; a seed a round"),
];

/// A contender gets no further round on a trace once it has spent this long on it. A run of that
/// length is thousands of driver calls, and already an average.
const ENOUGH: Duration = Duration::from_millis(1500);

/// Runs the sections that the command line names on the best Vulkan device, and prints the tables.
///
/// # Errors
/// If there is no device, or a trace does not fit it even when scaled down.
pub fn compare_on_device() -> Result<(), Box<dyn Error>> {
    let options = Options::parse("peers-gpu", &SECTIONS, 3);
    let bench = Bench::open()?;
    let mut contenders = vec![Compact, Arena, Vma, GpuAllocator];
    println!("{}: workloads of up to {}.", bench.name(), restow::Bytes(bench.room()));
    if !bench.has_arena() {
        println!("It has no sparse residency, so the arena is not measured.");
        contenders.retain(|&contender| contender != Arena);
    }
    let mut summary = Summary::default();
    if options.wants("traces") {
        for (name, set) in &options.traces {
            traces(&bench, &contenders, name, set, options.rounds, &mut summary)?;
        }
    }
    if options.wants("recovery") {
        contenders.retain(|&contender| contender != GpuAllocator);
        let start = |contender, slots| bench.start(contender, slots);
        let fill = recovery::FILL.min(bench.room());
        recovery::measure(&contenders, start, fill, options.rounds as u64, &mut summary);
    }
    summary.print();
    Ok(())
}

/// The runs of one contender on one trace.
#[derive(Clone, Default)]
struct Runs {
    times: Vec<Duration>,
    usage: Usage,
    peak_live: u64,
}

fn traces(
    bench: &Bench,
    contenders: &[Contender],
    set: &str,
    traces: &[Workload],
    rounds: usize,
    summary: &mut Summary,
) -> Result<(), String> {
    let mut grid = Grid::new(contenders);
    for trace in traces {
        let scale = trace.peak_live.div_ceil(bench.room()).max(1);
        let name = if scale > 1 { format!("{} / {scale}", trace.name) } else { trace.name.clone() };
        let trace = trace.scaled(scale);
        let mut row =
            vec![Runs { peak_live: trace.peak_live, ..Runs::default() }; contenders.len()];
        for _ in 0..rounds {
            for (&contender, runs) in contenders.iter().zip(&mut row) {
                if runs.times.iter().sum::<Duration>() < ENOUGH {
                    let mut player = bench.start(contender, trace.slots);
                    let start = Instant::now();
                    let played = player.play(&trace.ops);
                    runs.times.push(start.elapsed());
                    played
                        .map_err(|_| format!("{} ran out of memory on {name}", contender.name()))?;
                    runs.usage = player.usage();
                }
            }
        }
        // The tables come after a minute or more.
        eprintln!("{name}: {:.0?}", row.iter().map(|runs| &runs.times).collect::<Vec<_>>());
        grid.row(name, |_| row);
    }
    let over_live = |bytes: fn(Usage) -> u64| {
        grid.map(move |runs| bytes(runs.usage) as f64 / runs.peak_live as f64)
    };
    let ms = grid.map(|runs| median(runs.times.iter().map(|time| time.as_secs_f64() * 1e3)));
    let peak = over_live(|usage| usage.peak_reserved);
    let title = |what| format!("The {set} on the device: {what}");
    ms.print_summed_up(&title("ms from the first event to the last"), 1);
    peak.print_summed_up(&title("peak reserved over peak live"), 3);
    over_live(|usage| usage.from_driver)
        .print_summed_up(&title("bytes got from the driver over peak live"), 2);
    over_live(|usage| usage.moved).print(&title("bytes moved over peak live"), 2);
    for restow in [Compact, Arena] {
        for peer in [Vma, GpuAllocator].into_iter().filter(|_| contenders.contains(&restow)) {
            let measure = |what| format!("{}: {what} over {}, {set}", restow.name(), peer.name());
            summary.add(measure("speed"), ms.mean(peer) / ms.mean(restow));
            summary.add(measure("mean peak"), peak.mean(restow) / peak.mean(peer));
        }
    }
    Ok(())
}
