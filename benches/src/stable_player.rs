//! Plays a workload in the stable layout on one stream of the simulated device, as the C library would.

use restow::storage::host::HostTimeline;
use restow::storage::sim::SimStorage;
use restow::{Batch, Config, Handle, Layout, Manager, Report, Request, Stream};

use crate::{Op, Workload};

/// How far the device is behind the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lag {
    /// No work touches what is freed.
    None,
    /// Work touches all that is freed, until the host waits: at a cleanup, or after a refusal.
    Long,
}

impl Lag {
    /// The two extremes.
    pub const BOTH: [Self; 2] = [Self::None, Self::Long];
}

struct Player {
    manager: Manager<SimStorage>,
    timeline: HostTimeline,
    stream: Stream,
    batch: Option<Batch>,
}

impl Player {
    fn allocate(&mut self, size: u64) -> restow::Result<Handle> {
        self.manager.reserve(Request::new(size).stream(&self.stream).snug(true)).or_else(|_| {
            self.wait_for_the_device()?;
            self.manager.reserve(Request::new(size).stream(&self.stream))
        })
    }

    fn keep_for_unfinished_work(&mut self, handle: &Handle) -> restow::Result<()> {
        let batch = match &mut self.batch {
            Some(batch) => batch,
            none => none.insert(self.manager.begin(&self.stream)?),
        };
        self.manager.keep_for(batch, handle)
    }

    fn wait_for_the_device(&mut self) -> restow::Result<()> {
        if let Some(batch) = self.batch.take() {
            let end = batch.value();
            self.manager.submit(batch, |_, _| Ok(()))?;
            self.timeline.signal(end);
        }
        Ok(())
    }
}

/// What the stable layout did with a workload.
#[derive(Debug)]
pub struct StableRun {
    /// The report after each step.
    pub steps: Vec<Report>,
    /// The report at the end.
    pub last: Report,
    /// The most bytes held, over the most that were live.
    pub peak: f64,
}

impl StableRun {
    /// Plays a workload.
    ///
    /// # Errors
    /// The manager's, if it refuses a request even after the device has caught up.
    pub fn play(workload: &Workload, budget: u64, lag: Lag) -> restow::Result<Self> {
        let config = Config::new().layout(Layout::Stable).budget(budget);
        let (manager, timeline) = (Manager::new(SimStorage::new(), config)?, HostTimeline::new());
        let stream = manager.stream(timeline.clone())?;
        let mut player = Player { manager, timeline, stream, batch: None };
        let (mut slots, mut steps) = (vec![None; workload.slots], Vec::new());
        for &op in &workload.ops {
            match op {
                Op::Allocate { slot, size } => slots[slot as usize] = Some(player.allocate(size)?),
                Op::Free(slot) => {
                    if let (Some(handle), Lag::Long) = (slots[slot as usize].take(), lag) {
                        player.keep_for_unfinished_work(&handle)?;
                    }
                }
                Op::Step => steps.push(player.manager.report()),
                Op::Cleanup => {
                    player.wait_for_the_device()?;
                    player.manager.trim()?;
                }
                Op::Bind(_) | Op::Unbind(_) => {}
            }
        }
        player.manager.check_invariants();
        let last = player.manager.report();
        Ok(Self { peak: last.peak_reserved_bytes as f64 / workload.peak_live as f64, steps, last })
    }

    /// The ms that an H100's driver would have taken by the end of each step. A new piece takes it
    /// 53 µs, and a piece in a view 64 µs to map and to unmap.
    pub fn driver_ms_by_step(&self) -> Vec<f64> {
        let ms = |report: &Report| {
            let in_views = report.driver_mappings - report.driver_allocations;
            0.053 * report.driver_allocations as f64 + 0.064 * in_views as f64
        };
        self.steps.iter().map(ms).collect()
    }
}
