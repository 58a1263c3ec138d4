//! The six traces at full size, in wall time from the first event until the stream is idle.
//!
//! The first replay starts with no memory. Then all is freed, and the warm replay runs the same trace
//! on the same allocator. The contenders take turns, and each time is the median of the rounds.

use std::collections::BTreeSet;

use restow::Layout;
use restow::storage::Storage;
use restow_bench::{Op, Player, Workload, player};
use restow_cuda::CudaDevice;

use crate::measure::{Result, header, median, timed};
use crate::subjects::{MallocAsync, Restow};

const ROUNDS: usize = 5;
/// `None` is the peer.
const CONTENDERS: [Option<Layout>; 3] = [None, Some(Layout::Arena), Some(Layout::Compact)];

#[derive(Clone, Copy)]
struct Run {
    peak: f64,
    first_ms: f64,
    warm_ns: f64,
    warm_moved: f64,
    warm_from_driver: f64,
}

type Measure = (&'static str, usize, fn(&Run) -> f64);

const MEASURES: [Measure; 5] = [
    ("Peak reserved over peak live, first replay", 3, |run| run.peak),
    ("First replay, ms", 1, |run| run.first_ms),
    ("Warm replay, ns for an allocation and its free", 0, |run| run.warm_ns),
    ("Warm replay, bytes moved over peak live", 2, |run| run.warm_moved),
    ("Warm replay, bytes that restow got from the driver over peak live", 2, |run| {
        run.warm_from_driver
    }),
];

pub(crate) fn run(device: &CudaDevice) -> Result {
    let limits = device.storage().limits().clone();
    let contenders = CONTENDERS.iter().filter(|it| it.is_none_or(|it| it.is_supported(&limits)));
    let contenders: Vec<_> = contenders.copied().collect();
    let room = device.storage().headroom().ok_or("the driver does not tell its free memory")? / 2;

    let mut rows = Vec::new();
    for trace in Workload::six() {
        let scale = trace.peak_live.div_ceil(room).max(1);
        let name = if scale > 1 { format!("{} / {scale}", trace.name) } else { trace.name.clone() };
        let (trace, mut runs) = (trace.scaled(scale), vec![Vec::new(); contenders.len()]);
        for _ in 0..ROUNDS {
            for (&contender, runs) in contenders.iter().zip(&mut runs) {
                runs.push(replay_twice(start(device, contender, trace.slots)?, &trace)?);
            }
        }
        rows.push((name, runs));
    }

    let name =
        |it: &Option<Layout>| it.map_or("cudaMallocAsync".into(), |it| format!("restow, {it}"));
    let names: Vec<String> = contenders.iter().map(name).collect();
    for (title, digits, figure) in MEASURES {
        let columns = ["trace"].into_iter().chain(names.iter().map(String::as_str));
        header(title, &columns.collect::<Vec<_>>());
        let print = |name: &str, cells: &[f64]| {
            let cells: Vec<_> = cells.iter().map(|cell| format!("{cell:.digits$}")).collect();
            println!("| {name} | {} |", cells.join(" | "));
        };
        let (mut means, mut worst) = (vec![0.0; names.len()], vec![0.0f64; names.len()]);
        for (name, runs) in &rows {
            let cells: Vec<_> = runs.iter().map(|runs| median(runs.iter().map(figure))).collect();
            for (column, &cell) in cells.iter().enumerate() {
                means[column] += cell / rows.len() as f64;
                worst[column] = worst[column].max(cell);
            }
            print(name, &cells);
        }
        print("mean", &means);
        print("worst", &worst);
    }
    Ok(())
}

fn start(device: &CudaDevice, contender: Option<Layout>, slots: usize) -> Result<Box<dyn Player>> {
    Ok(match contender {
        Some(layout) => player(Restow::new(device, layout)?, slots),
        None => player(MallocAsync::new(device)?, slots),
    })
}

fn replay_twice(mut player: Box<dyn Player>, trace: &Workload) -> Result<Run> {
    let mut play = |ops: &[Op]| -> Result<_> {
        let seconds =
            timed(|| Ok(player.play(ops).map_err(|_| "the device ran out of memory")?))?;
        Ok((seconds, player.usage()))
    };
    let (first, cold) = play(&trace.ops)?;
    play(&frees_of_what_is_left(trace))?;
    let (second, warm) = play(&trace.ops)?;
    let pairs = trace.ops.iter().filter(|op| matches!(op, Op::Allocate { .. })).count();
    let over_live = |bytes| bytes as f64 / trace.peak_live as f64;
    Ok(Run {
        peak: over_live(cold.peak_reserved),
        first_ms: first * 1e3,
        warm_ns: second * 1e9 / pairs as f64,
        warm_moved: over_live(warm.moved - cold.moved),
        warm_from_driver: over_live(warm.from_driver - cold.from_driver),
    })
}

fn frees_of_what_is_left(trace: &Workload) -> Vec<Op> {
    let mut live = BTreeSet::new();
    for op in &trace.ops {
        match *op {
            Op::Allocate { slot, .. } => _ = live.insert(slot),
            Op::Free(slot) => _ = live.remove(&slot),
            _ => {}
        }
    }
    live.into_iter().map(Op::Free).collect()
}
