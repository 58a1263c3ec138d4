//! Runs a workload with room to spare and under a tight budget, and checks that only memory differs.

use std::io::Write;

use anyhow::{Context, Result, bail, ensure};
use restow::{Bytes, Config, Error, Layout, Report};

use crate::run::Run;
use crate::{Device, Runtime, Workload};

impl Run {
    fn of(
        workload: &dyn Workload,
        device: &Device,
        config: &Config,
        may_move: bool,
    ) -> Result<Self, Error> {
        Self::on(&mut Runtime::new(device, config.clone(), may_move)?, workload)
    }

    fn print(&self, name: &str, out: &mut dyn Write) -> Result<()> {
        let Report { peak_live_bytes: live, peak_reserved_bytes: reserved, .. } = self.report;
        let ratio = reserved as f64 / live as f64;
        let [live, reserved, driver, moved] =
            [live, reserved, self.report.driver_bytes, self.report.moved_bytes].map(Bytes);
        let (moves, time) = (self.report.moves, self.time.as_secs_f64());
        write!(out, "  {name:<20}{live:>11}{reserved:>15}{ratio:>8.3}")?;
        Ok(writeln!(out, "{driver:>13}{moved:>12}{moves:>7}{time:>8.3} s")?)
    }
}

/// Runs `workload` *loose*, with no moves and no budget, and then *tight*, with moves under `budget`
/// times its peak of live bytes. Then it times both `repeats` more times, now warm, beside a loose run
/// on plain pages.
///
/// # Errors
/// Unless allocations moved, every run gave the same bits, and the budget is too small without moves.
pub fn compare(
    workload: &dyn Workload,
    device: &Device,
    layout: Layout,
    budget: f64,
    repeats: usize,
    out: &mut dyn Write,
) -> Result<()> {
    write!(out, "\n{:<22}  peak live  peak reserved   ratio", workload.name())?;
    writeln!(out, "  from driver       moved  moves      time")?;
    let loose = |layout| -> Result<Run> {
        let config = Config::new().layout(layout);
        let run = Run::of(workload, device, &config, false).context("with no budget")?;
        ensure!(run.report.moves == 0, "allocations moved though moves were forbidden");
        Ok(run)
    };
    let first = loose(layout)?;
    first.print("no moves, no budget", out)?;
    ensure!(first.results.iter().flatten().all(|value| value.is_finite()), "a result overflowed");
    let same = |run: Run| -> Result<Run> {
        ensure!(run.bits().eq(first.bits()), "the results differ from the first run's");
        Ok(run)
    };

    let cap = (first.report.peak_live_bytes as f64 * budget) as u64;
    // A small workload's budget leaves less than a page to spare, so plain pages may have to park.
    let config = Config::new().layout(layout).budget(cap);
    let tight = || -> Result<Run> {
        let run = Run::of(workload, device, &config, true).context("with moves")?;
        ensure!(run.report.moves > 0, "nothing moved under a budget of {}", Bytes(cap));
        ensure!(run.report.peak_reserved_bytes <= cap, "the budget was passed");
        same(run)
    };
    tight()?.print(&format!("moves, budget {budget}"), out)?;

    if repeats > 0 {
        let (plain, loose) = (|| same(loose(Layout::Compact)?), || same(loose(layout)?));
        let grown = || {
            let runtime = &mut Runtime::new(device, config.clone(), true)?;
            grow(runtime, first.report.peak_live_bytes)?;
            same(Run::on(runtime, workload)?)
        };
        let mut runs: Vec<Timed<'_>> =
            vec![("plain pages", &plain), ("loose", &loose), ("tight", &tight)];
        if layout == Layout::Arena {
            runs.push(("tight and grown beforehand", &grown));
        }
        time_in_turns(&runs, repeats, out)?;
    }

    match Run::of(workload, device, &config, false) {
        Err(Error::Full(shortage)) => writeln!(out, "  no moves, budget {budget}: {shortage}")?,
        Err(error) => return Err(error).context("without moves"),
        Ok(_) => bail!("a budget of {} is enough without moves", Bytes(cap)),
    }
    let (verdict, values) = (workload.judge(&first.results)?, first.bits().count());
    writeln!(out, "  {verdict}, with {} operations in place", first.in_place)?;
    writeln!(out, "  all {values} values of the results are identical bit for bit")?;
    Ok(())
}

/// Has an arena take its memory now. It keeps that when the allocations are dropped.
fn grow(runtime: &Runtime, bytes: u64) -> Result<(), Error> {
    // In parts, since one allocation may be limited to less than the device has.
    const PARTS: u64 = 16;
    let parts = (0..PARTS).map(|_| runtime.manager().reserve(bytes / PARTS));
    parts.collect::<Result<Vec<_>, _>>().map(drop)
}

/// A kind of run, and its name.
type Timed<'a> = (&'a str, &'a dyn Fn() -> Result<Run>);

/// Prints the times of the runs, and then each over that of the first.
fn time_in_turns(runs: &[Timed<'_>], rounds: usize, out: &mut dyn Write) -> Result<()> {
    let mut seconds = vec![Vec::new(); runs.len()];
    for round in 0..rounds {
        // Each goes first in turn, so that a drifting clock favours none.
        for turn in (round..round + runs.len()).map(|turn| turn % runs.len()) {
            seconds[turn].push(runs[turn].1()?.time.as_secs_f64());
        }
        let times = runs.iter().zip(&seconds);
        let times: Vec<_> =
            times.map(|(run, all)| format!("{} {:.3} s", run.0, all[round])).collect();
        writeln!(out, "  again: {}", times.join(", "))?;
    }
    for ((name, _), times) in runs.iter().zip(&seconds).skip(1) {
        let mut ratios: Vec<_> =
            times.iter().zip(&seconds[0]).map(|(it, base)| it / base).collect();
        ratios.sort_by(f64::total_cmp);
        let median = f64::midpoint(ratios[(rounds - 1) / 2], ratios[rounds / 2]);
        let (least, most, base) = (ratios[0], ratios[rounds - 1], runs[0].0);
        writeln!(out, "  {name} over {base}: {median:.3} at the median, {least:.3} to {most:.3}")?;
    }
    Ok(())
}
