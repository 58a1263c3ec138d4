//! Runs a workload under budgets below its peak, and sets its time beside what the link allows.

use std::io::Write;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use restow::{Bytes, Config, Layout, Manager};
use restow_vulkan::{VulkanQueue, VulkanStorage};

use crate::run::Run;
use crate::{Device, Runtime, Workload};

/// The sizes of the allocations whose trips are timed. The last stands for the link itself.
const TRANSFERS: [u64; 3] = [1 << 20, 16 << 20, 256 << 20];
const ROUNDS: usize = 5;

/// Prints how fast allocations of a few sizes are fetched. Returns the best rate, in bytes a second.
///
/// # Errors
/// The manager's, or those of `out`.
pub fn link_rate(device: &Device, out: &mut dyn Write) -> Result<f64> {
    let mut best = 0.0;
    for size in TRANSFERS {
        let rate = fetch_rate(device, size)?;
        writeln!(out, "fetching {}: {:.1} GB/s", Bytes(size), rate / 1e9)?;
        best = rate.max(best);
    }
    Ok(best)
}

/// From the call until the bytes have arrived, for the fastest of a few trips.
fn fetch_rate(device: &Device, size: u64) -> Result<f64> {
    let storage = VulkanStorage::new(&device.lent, &device.options)?;
    // Only one of the two allocations fits, so each fetch sends the other away, and that needs no copy.
    let config = Config::new().budget(size + size / 2).spill(u64::MAX);
    let manager = Manager::new(storage, config)?;
    let queue = &mut VulkanQueue::new(&device.queues[0])?;
    let mut handles = Vec::new();
    for _ in 0..2 {
        let handle = handles.push_mut(manager.reserve_moving(size, queue)?);
        manager.write(handle, 0, &[1; 4], queue)?;
    }
    let mut best = f64::INFINITY;
    for handle in handles.iter().cycle().take(2 * ROUNDS) {
        let start = Instant::now();
        let _resident =
            manager.prepare(&[(handle, restow::Access::Read)], &[], queue, || Ok(()))?;
        manager.wait(handle)?;
        best = best.min(start.elapsed().as_secs_f64());
    }
    ensure!(manager.report().fetched_bytes == 2 * ROUNDS as u64 * size, "some were not fetched");
    Ok(size as f64 / best)
}

/// Runs `workload` with no budget, and then under each of `shares` of its peak of live bytes. The *bound*
/// is the longer of the first run's time, and that of the traffic at `rate` bytes a second.
///
/// # Errors
/// Unless every run kept to its budget, spilled, and gave the same bits.
pub fn spill(
    workload: &dyn Workload,
    device: &Device,
    layout: Layout,
    shares: &[f64],
    rate: f64,
    out: &mut dyn Write,
) -> Result<()> {
    let warm = |config: Config| {
        let runtime = &mut Runtime::new(device, config.layout(layout), true)?;
        Run::on(runtime, workload).and_then(|_| Run::on(runtime, workload))
    };
    let first = warm(Config::new()).context("with no budget")?;
    let (peak, unlimited) = (first.report.peak_live_bytes, first.time.as_secs_f64());
    writeln!(out, "\n{}: {} live at the peak, {unlimited:.3} s", workload.name(), Bytes(peak))?;
    writeln!(out, "  budget      traffic  host memory       time      bound  time over bound")?;
    for share in shares {
        let budget = (peak as f64 * share) as u64;
        let run = warm(Config::new().budget(budget).spill(u64::MAX));
        let run = run.with_context(|| format!("under {share} of the peak"))?;
        ensure!(run.report.peak_reserved_bytes <= budget, "the budget was passed");
        ensure!(run.traffic > 0, "nothing was spilled under {share} of the peak");
        ensure!(run.bits().eq(first.bits()), "the results differ under {share} of the peak");
        let [traffic, host] = [run.traffic, run.report.peak_host_bytes].map(Bytes);
        let (time, bound) = (run.time.as_secs_f64(), unlimited.max(run.traffic as f64 / rate));
        write!(out, "  {share:<6}{traffic:>13}{host:>13}{time:>9.3} s{bound:>9.3} s")?;
        writeln!(out, "{:>17.2}", time / bound)?;
    }
    let values = first.bits().count();
    Ok(writeln!(out, "  all {values} values of the results are identical bit for bit")?)
}
