//! One program's results, memory and time on one device.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use burn::tensor::Device;
use cubecl_runtime::client::Client;
use cubecl_runtime::memory_management::{MemoryScope, MemoryUsage};
use restow_cubecl::Restow;
use restow_cubecl::restow::Event;

use crate::driver::Driver;
use crate::programs::{Program, Size};

/// A Burn device and its CubeCL client.
pub(crate) struct Side {
    pub(crate) device: Device,
    pub(crate) client: Client,
}

/// The number that each step came to.
pub(crate) type Results = Vec<f32>;

/// What one run from empty pools shows.
pub(crate) struct Footprint {
    pub(crate) results: Results,
    pub(crate) peak: u64,
    /// With only the last model left, after a cleanup.
    pub(crate) held_after: u64,
    pub(crate) live_after: u64,
}

/// The mean step of one run. It is *cold* if the pools began empty, and *warm* in the run after that.
pub(crate) struct Timing {
    pub(crate) results: Results,
    pub(crate) step: Duration,
    /// The bytes that restow moved, sent to the host and fetched, and those that really crossed the link.
    pub(crate) copied: [u64; 4],
}

impl Side {
    pub(crate) fn clean(&self) -> Result<()> {
        self.device.sync()?;
        self.device.memory_cleanup();
        Ok(self.device.sync()?)
    }

    /// Runs a program without its launches, so that its kernels compile together, on all cores.
    #[cfg(not(cubecl_0_11))]
    pub(crate) fn gather_kernels(&self, program: Program, size: Size) -> Result<()> {
        use cubecl_runtime::execution::{ProcessMode, ProcessModeOverride, StatisticsCollector};

        let _dry = ProcessModeOverride::new(ProcessMode::CompileOnly, &StatisticsCollector::new());
        program.run(size, &self.device, &mut |_| {})?;
        self.clean()
    }

    /// The pools that hold tensors.
    fn usage(&self) -> MemoryUsage {
        let streams = self.client.memory_report(MemoryScope::Device).streams;
        streams.iter().fold(MemoryUsage::default(), |sum, it| sum.combine(it.pools.usage()))
    }

    /// Memory is counted at the driver if there is one to ask, and else by the runtime after each step.
    pub(crate) fn footprint(
        &self,
        program: Program,
        size: Size,
        driver: Option<&Driver>,
    ) -> Result<Footprint> {
        self.clean()?;
        let held = || driver.map_or_else(|| self.usage().bytes_reserved, Driver::held);
        // restow's arenas are among the stock runtime's allocations, even when they have no memory.
        let (before, live_before) = (held(), self.usage().bytes_in_use);
        let (mut results, mut peak) = (Vec::new(), 0);
        let mut run = || {
            program.run(size, &self.device, &mut |result| {
                results.push(result);
                peak = peak.max(held());
            })
        };
        let (model, between_steps) = match driver {
            Some(driver) => driver.peak_during(run),
            None => (run(), 0),
        };
        let _model = model?;
        self.clean()?;
        let [peak, held_after] =
            [peak.max(between_steps), held()].map(|it| it.saturating_sub(before));
        let live_after = self.usage().bytes_in_use.saturating_sub(live_before);
        Ok(Footprint { results, peak, held_after, live_after })
    }

    /// The first step is left out, since it also makes the model.
    pub(crate) fn time(&self, program: Program, size: Size, restow: &Restow) -> Result<Timing> {
        let copied = || {
            let report = restow.report();
            [report.moved_bytes, report.spilled_bytes, report.fetched_bytes, report.crossed_bytes]
        };
        let (mut first, mut end, mut results) = (None, Instant::now(), Vec::new());
        program.run(size, &self.device, &mut |result| {
            first.get_or_insert_with(|| (copied(), Instant::now()));
            end = Instant::now();
            results.push(result);
        })?;
        let ((before, start), after) = (first.context("it made no step")?, copied());
        let steps = results.len() as u32 - 1;
        let copied = [0, 1, 2, 3].map(|kind| (after[kind] - before[kind]) / u64::from(steps));
        Ok(Timing { results, step: (end - start) / steps, copied })
    }
}

/// Runs `work`, and also returns the peak of live bytes meanwhile. The manager's own includes tuning.
pub(crate) fn with_live_peak<T>(restow: &Restow, work: impl FnOnce() -> T) -> (T, u64) {
    let peak = Arc::new(AtomicU64::new(0));
    let (shared, mut sizes, mut live) = (peak.clone(), HashMap::new(), 0);
    let count = move |event: &Event<'_>| match *event {
        Event::Allocated { id, size, .. } => {
            sizes.insert(id, size);
            live += size;
            shared.fetch_max(live, Relaxed);
        }
        Event::Freed { id, .. } => live -= sizes.remove(&id).unwrap_or(0),
        _ => {}
    };
    restow.with_manager(|manager| manager.set_event_hook(count));
    let outcome = work();
    restow.with_manager(|manager| manager.clear_event_hook());
    (outcome, peak.load(Relaxed))
}
