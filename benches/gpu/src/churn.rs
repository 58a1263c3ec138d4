//! Churn on two streams under a tight budget, for as long as asked.
//!
//! The live bytes rise to a cap and fall to a quarter of it, again and again. Every allocation is
//! read back before it is overwritten or freed, unless the device copies it to another first.

use std::time::{Duration, Instant};

use restow::{Bytes, Config, Layout, PassLimits};

use crate::lab::{GIB, Lab, MIB, Result, header, mixed_size};
use crate::runtime::{Runtime, Work, layouts};

/// The steps from one change of the live bytes' level to the next.
const PHASE: u64 = 10_000;

pub(crate) fn run(lab: &Lab) -> Result {
    header(&[
        "layout",
        "seconds",
        "steps",
        "allocated",
        "checked",
        "moves",
        "moved",
        "peak live",
        "peak reserved",
        "budget",
    ]);
    let time = lab.churn_time / layouts(lab).count() as u32;
    layouts(lab).try_for_each(|layout| churn(lab, layout, time))
}

fn churn(lab: &Lab, layout: Layout, time: Duration) -> Result {
    let cap = (2 * GIB / lab.scale).max(64 * MIB);
    // Over the cap, room for the largest allocation and its copy, and 2%.
    let budget = cap + cap / 50 + 32 * MIB;
    let mut runtime = Runtime::new(lab, Config::new().layout(layout).budget(budget).park(false))?;
    let (mut items, mut live, mut checked, mut steps) = (Vec::new(), 0, 0, 0);
    let start = Instant::now();
    while start.elapsed() < time {
        let (worker, choice) = (runtime.rng.usize(..2), runtime.rng.u32(..100));
        let level = if steps / PHASE % 3 == 2 { cap / 4 } else { cap };
        steps += 1;
        if live < level {
            let size = mixed_size(&mut runtime.rng);
            let mut new = [runtime.reserve(worker, size)?];
            runtime.submit(worker, Work::Rewrite(&mut new))?;
            items.extend(new);
            live += size;
        } else if choice == 0 {
            runtime.manager.cleanup_pass(PassLimits::bytes(cap / 8), &mut runtime.copies)?;
        } else {
            let mut old = [items.swap_remove(runtime.rng.usize(..items.len()))];
            if choice < 40 && live <= cap + 16 * MIB - old[0].size {
                // The old one is dropped while the copy that reads it is in flight.
                let mut new = runtime.reserve(worker, old[0].size)?;
                runtime.submit(worker, Work::Copy(&old[0], &mut new))?;
                items.push(new);
                continue;
            }
            runtime.check(&old[0])?;
            checked += old[0].size;
            if choice < 55 {
                runtime.submit(worker, Work::Rewrite(&mut old))?;
                items.extend(old);
            } else {
                live -= old[0].size;
            }
        }
    }
    let seconds = start.elapsed().as_secs_f64();
    items.iter().try_for_each(|item| runtime.check(item))?;
    runtime.manager.check_invariants();
    let report = runtime.manager.report();
    let [allocated, checked, moved, live, reserved, budget] = [
        report.allocated_bytes,
        checked + live,
        report.moved_bytes,
        report.peak_live_bytes,
        report.peak_reserved_bytes,
        budget,
    ]
    .map(Bytes);
    let moves = report.moves;
    println!(
        "| {layout} | {seconds:.0} | {steps} | {allocated} | {checked} | {moves} | {moved} | {live} | {reserved} | {budget} |"
    );
    Ok(())
}
