//! The sections that hold a fixed count of live allocations.

use std::time::Instant;

use restow_bench::{CHURN_COUNTS, Churn, Resolver};

use crate::heap::held_by;
use crate::subjects::Contender::{
    self, Arena, Compact, CompactFixed, Cubecl, GpuAllocator, Index, Offset, Vma,
};
use crate::summary::Summary;
use crate::table::{self, Grid, figure, largest};
use crate::timing::{Course, Timing, race};

/// Enough to replace the largest population about once, and so to meet its rare, dear steps.
const PAIRS: usize = 100_000;

fn churn(contenders: &[Contender], live: usize, rounds: usize) -> Vec<Timing> {
    let mut churn = Churn::new(live, 1);
    let (fill, warm_up, timed) = (&churn.fill(), &churn.warm_up(), &churn.pairs(PAIRS));
    race(contenders, &Course { slots: live, fill, warm_up, timed, uniform: true }, rounds)
}

pub(super) fn time(rounds: usize, summary: &mut Summary) {
    let mut grid =
        Grid::new(&[CompactFixed, Compact, Arena, Cubecl, Vma, GpuAllocator, Index, Offset]);
    for live in CHURN_COUNTS {
        grid.row(format!("{live} live"), |contenders| churn(contenders, live, rounds));
    }
    grid.print_with("Churn: ns for a free and an allocate (*: cut short)", |timing| {
        figure(timing.ns, 0) + if timing.cut_short { "*" } else { "" }
    });
    let grid = grid.map(|timing| timing.ns);
    let ratios = |over, under| {
        grid.column(over).into_iter().zip(grid.column(under)).map(|(over, under)| over / under)
    };
    for (restow, how) in [(CompactFixed, "without moves"), (Compact, "with moves")] {
        for (live, speed) in CHURN_COUNTS.into_iter().zip(ratios(Vma, restow)) {
            summary.add(format!("churn {how}: speed over VMA, {live} live"), speed);
        }
        let (ns, [_, few, _, many]) = (grid.column(restow), CHURN_COUNTS);
        let measure = format!("churn {how}: time with {many} live over that with {few}");
        summary.add(measure, ns[3] / ns[1]);
    }
    let measure = "the index: time over offset-allocator's, worst of churn";
    summary.add(measure, largest(ratios(Index, Offset)));
}

pub(super) fn resolve(rounds: usize, summary: &mut Summary) {
    const LIVE: usize = 1_000;
    let resolver = Resolver::new(LIVE);
    let ways = [("alone", Resolver::resolve_all as fn(&_)), ("in a batch", Resolver::batch_all)];
    let (mut pair, mut best) = (f64::INFINITY, [f64::INFINITY; 2]);
    for _ in 0..rounds {
        pair = pair.min(churn(&[CompactFixed], LIVE, 3)[0].ns);
        for _ in 0..PAIRS / LIVE {
            for ((_, way), best) in ways.iter().zip(&mut best) {
                let start = Instant::now();
                way(&resolver);
                *best = best.min(start.elapsed().as_nanos() as f64 / LIVE as f64);
            }
        }
    }
    let row = |name: String, ns| vec![name, figure(ns, 1)];
    let mut rows =
        vec![vec![String::new(), "ns".to_owned()], row("allocate and free".into(), pair)];
    for ((how, _), ns) in ways.into_iter().zip(best) {
        rows.push(row(format!("resolve {how}"), ns));
        summary.add(format!("resolving {how}, over an allocate and free"), ns / pair);
    }
    table::print(&format!("Resolving a handle, {LIVE} live"), &rows);
}

pub(super) fn heap(summary: &mut Summary) {
    let bytes_for_each = |contender: Contender, live: usize| {
        let mut churn = Churn::new(live, 1);
        let ops = [churn.fill(), churn.pairs(live)].concat();
        let held = held_by(|| {
            let mut player = contender.simulated(None, live);
            player.play(&ops).expect("churn fits with no budget");
            player
        });
        held as f64 / live as f64
    };
    let title = "Host bytes for each live allocation, after churn";
    let mut all = Grid::new(&[Compact, Arena, Cubecl, Vma, GpuAllocator, Offset]);
    all.row_of_each("10000 live", |contender| bytes_for_each(contender, 10_000));
    all.print(title, 0);
    // Tables that double are emptiest just past a power of two. The two allocators that walk their
    // live allocations would take minutes here.
    let mut fast = Grid::new(&[Compact, Arena, Vma, Offset]);
    for live in [33_000, 50_000, 66_000, 100_000] {
        fast.row_of_each(format!("{live} live"), |contender| bytes_for_each(contender, live));
    }
    fast.print(&format!("{title}, at larger counts"), 0);
    let worst = all.worst(Compact).max(fast.worst(Compact));
    summary.add("restow compact: host bytes for each allocation, worst", worst);
}
