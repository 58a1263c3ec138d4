//! Recovery: fill memory, free a random share, and ask the allocator for all that it can return.

use std::time::Instant;

use restow_bench::{Op, Player, Recovery};

use crate::subjects::Contender::{self, Arena, Compact, Cubecl, GpuAllocator, Vma};
use crate::summary::Summary;
use crate::table::{Grid, largest, median};

/// The bytes filled, where the device has room.
pub(crate) const FILL: u64 = 8 << 30;

/// One cleanup. Memory is a multiple of the live bytes.
pub(crate) struct Outcome {
    before: f64,
    after: f64,
    moved: f64,
    /// The most held during the cleanup, over what was held before it.
    held: f64,
    ms: f64,
}

fn recover(mut player: Box<dyn Player>, recovery: &Recovery) -> Outcome {
    player.play(&recovery.ops).expect("the fill fits the device");
    player.restart_peak();
    let before = player.usage();
    let start = Instant::now();
    player.play(&[Op::Cleanup]).expect("a cleanup makes no allocation");
    let ms = start.elapsed().as_secs_f64() * 1e3;
    let (after, live) = (player.usage(), recovery.live as f64);
    Outcome {
        before: before.reserved as f64 / live,
        after: after.reserved as f64 / live,
        moved: (after.moved - before.moved) as f64 / live,
        held: after.peak_reserved as f64 / before.reserved as f64,
        ms,
    }
}

/// Runs every share and seed, prints the medians, and adds the worst of restow's to the summary.
pub(crate) fn measure(
    contenders: &[Contender],
    start: impl Fn(Contender, usize) -> Box<dyn Player>,
    fill: u64,
    seeds: u64,
    summary: &mut Summary,
) {
    let mut grid = Grid::new(contenders);
    for percent in [50, 75, 90] {
        grid.row(format!("{percent}% freed"), |contenders| {
            let mut row: Vec<_> = contenders.iter().map(|_| Vec::new()).collect();
            for recovery in (1..=seeds).map(|seed| Recovery::new(fill, percent, seed)) {
                for (&contender, outcomes) in contenders.iter().zip(&mut row) {
                    outcomes.push(recover(start(contender, recovery.slots), &recovery));
                }
            }
            row
        });
    }
    let print = |what, figure: fn(&Outcome) -> f64| {
        let title = format!("Recovery of {}, median of {seeds} seeds", restow::Bytes(fill));
        grid.map(|seeds| median(seeds.iter().map(figure))).print(&format!("{title}: {what}"), 3);
    };
    print("reserved over live before", |outcome| outcome.before);
    print("reserved over live afterwards", |outcome| outcome.after);
    print("moved over live", |outcome| outcome.moved);
    print("ms", |outcome| outcome.ms);
    for &restow in contenders.iter().filter(|contender| matches!(contender, Compact | Arena)) {
        let mut add_worst = |what, figure: fn(&Outcome) -> f64| {
            let worst = grid.map(|seeds| largest(seeds.iter().map(figure))).worst(restow);
            let measure = format!("{}: recovery, {what}, worst seed", restow.name());
            summary.add(measure, worst);
        };
        add_worst("reserved over live", |outcome| outcome.after);
        add_worst("moved over live", |outcome| outcome.moved);
        add_worst("most held over held before", |outcome| outcome.held);
    }
}

pub(super) fn simulated(summary: &mut Summary) {
    let start = |contender: Contender, slots| contender.simulated(None, slots);
    measure(&[Compact, Arena, Cubecl, Vma, GpuAllocator], start, FILL, 5, summary);
}
