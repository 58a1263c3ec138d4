//! A program on the stock runtime, on restow, and on restow under a budget, as one table.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use restow_cubecl::Restow;
use restow_cubecl::restow::Bytes;

use crate::driver::Driver;
use crate::measure::{Footprint, Results, Side, with_live_peak};
use crate::programs::{Program, Size};

/// A device as Burn has it, and with restow on it.
pub(crate) struct Bench {
    name: String,
    pub(crate) driver: Option<Driver>,
    pub(crate) stock: Side,
    pub(crate) ours: Side,
    pub(crate) restow: Restow,
}

impl Bench {
    pub(crate) fn new(name: String, driver: Option<Driver>, stock: Side, restow: Restow) -> Self {
        let ours = Side { client: restow.client(), device: restow.burn() };
        Self { name, driver, stock, ours, restow }
    }

    fn set_budget(&self, budget: Option<u64>) -> Result<()> {
        Ok(self.restow.with_manager(|manager| manager.set_budget(budget))?)
    }

    fn clean(&self) -> Result<()> {
        self.ours.clean().and_then(|()| self.stock.clean())
    }

    /// # Errors
    /// Also if any run's results differ from the stock runtime's, while those agree among themselves.
    pub(crate) fn compare(
        &self,
        program: Program,
        size: Size,
        budget: f64,
        rounds: u16,
        out: &mut dyn Write,
    ) -> Result<()> {
        let driver = &self.driver;
        let footprint = |side: &Side| {
            self.clean().and_then(|()| side.footprint(program, size, driver.as_ref()))
        };
        #[cfg(not(cubecl_0_11))]
        self.stock.gather_kernels(program, size)?;
        for side in [&self.stock, &self.ours] {
            side.time(program, size, &self.restow).context("while compiling and tuning")?;
        }

        let stock = footprint(&self.stock)?;
        self.clean()?;
        let (loose, live) = with_live_peak(&self.restow, || footprint(&self.ours));
        let cap = (live as f64 * budget) as u64;
        self.set_budget(Some(cap))?;
        let tight =
            footprint(&self.ours).with_context(|| format!("under a budget of {}", Bytes(cap)))?;
        let footprints = [stock, loose?, tight];

        let runs = [(&self.stock, None), (&self.ours, None), (&self.ours, Some(cap))];
        let (mut times, mut copied) = ([const { Vec::new() }; 3], [0; 4]);
        let mut results = footprints.each_ref().map(|it| vec![it.results.clone()]);
        for turn in 0..usize::from(rounds) * runs.len() {
            let (side, budget) = runs[turn % runs.len()];
            self.clean().and_then(|()| self.set_budget(budget))?;
            let cold = side.time(program, size, &self.restow)?;
            let warm = side.time(program, size, &self.restow)?;
            times[turn % runs.len()].push([cold.step, warm.step]);
            results[turn % runs.len()].extend([cold.results, warm.results]);
            copied = warm.copied;
        }
        self.set_budget(None)?;

        let counter =
            if driver.is_some() { "at the driver" } else { "by the runtime, after each step" };
        writeln!(
            out,
            "{}, {} layout: {} live at the peak; memory is counted {counter}",
            self.name,
            self.restow.report().layout,
            Bytes(live)
        )?;
        let names = ["stock".into(), "restow".into(), format!("restow, budget {budget}")];
        print(&names, &footprints, times.map(medians), live, out)?;
        let [moved, spilled, fetched, crossed] = copied.map(Bytes);
        writeln!(
            out,
            "under the budget, a warm step moves {moved}, sends {spilled} to the host and fetches {fetched}, \
             for which {crossed} cross the link"
        )?;

        judge(&results, out)
    }
}

/// Takes all the runs of each kind, of which the first is the stock runtime.
fn judge(results: &[Vec<Results>; 3], out: &mut dyn Write) -> Result<()> {
    let expected = &results[0][0];
    ensure!(results.iter().flatten().flatten().all(|it| it.is_finite()), "a result overflowed");
    let [stock, loose, tight] = results.each_ref().map(|runs| {
        let pairs = runs.iter().flat_map(|run| run.iter().zip(expected));
        pairs.map(|(got, expected)| (got - expected).abs()).fold(0.0, f32::max)
    });
    let ours = loose.max(tight);
    if stock > 0.0 {
        // Autotune may choose kernels that add up with atomics, in any order.
        write!(
            out,
            "stock's own runs differ by up to {stock:e}, and restow's from them by {ours:e}"
        )?;
        return Ok(writeln!(out, "; without autotune they can be compared bit for bit")?);
    }
    ensure!(ours == 0.0, "the results differ from stock's, by up to {ours:e}");
    Ok(writeln!(out, "the results of all {} steps are identical bit for bit", expected.len())?)
}

/// Of the cold steps and of the warm ones.
fn medians(mut times: Vec<[Duration; 2]>) -> [Duration; 2] {
    [0, 1].map(|kind| {
        times.sort_unstable_by_key(|pair| pair[kind]);
        times[times.len() / 2][kind]
    })
}

fn print(
    names: &[String; 3],
    footprints: &[Footprint; 3],
    times: [[Duration; 2]; 3],
    live: u64,
    out: &mut dyn Write,
) -> Result<()> {
    write!(out, "{:<22}{:>12}{:>11}", "", "peak", "over live")?;
    write!(out, "{:>14}{:>11}", "after cleanup", "over live")?;
    writeln!(out, "{:>12}{:>10}{:>12}{:>10}", "cold step", "of stock", "warm step", "of stock")?;
    for ((name, footprint), time) in names.iter().zip(footprints).zip(times) {
        let Footprint { peak, held_after, live_after, .. } = *footprint;
        write!(out, "{name:<22}{:>12}{:>11.3}", Bytes(peak), peak as f64 / live as f64)?;
        write!(out, "{:>14}{:>11.3}", Bytes(held_after), held_after as f64 / live_after as f64)?;
        for (time, stock) in time.into_iter().zip(times[0]) {
            write!(out, "{time:>12.1?}{:>10.3}", time.div_duration_f64(stock))?;
        }
        writeln!(out)?;
    }
    Ok(())
}
