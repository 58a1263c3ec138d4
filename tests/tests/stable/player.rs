//! Plays a workload on one stream of the simulated device, as the C library would.

use restow::storage::host::HostTimeline;
use restow::storage::sim::SimStorage;
use restow::{Batch, Config, Handle, Layout, Manager, Report, Request, Stream};
use restow_bench::{Op, Workload};

/// How far the device is behind the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Device {
    /// No work touches what is freed.
    Idle,
    /// Work touches all that is freed, until the host waits: at a cleanup, or after a refusal.
    Behind,
}

pub(crate) const DEVICES: [Device; 2] = [Device::Idle, Device::Behind];

struct Player {
    manager: Manager<SimStorage>,
    timeline: HostTimeline,
    stream: Stream,
    batch: Option<Batch>,
}

impl Player {
    fn allocate(&mut self, size: u64) -> restow::Result<Handle> {
        self.manager.reserve(Request::new(size).stream(&self.stream)).or_else(|_| {
            self.wait_for_the_device();
            self.manager.reserve(Request::new(size).stream(&self.stream))
        })
    }

    fn keep_for_unfinished_work(&mut self, handle: &Handle) {
        let batch = self.batch.get_or_insert_with(|| self.manager.begin(&self.stream).unwrap());
        self.manager.keep_for(batch, handle).unwrap();
    }

    fn wait_for_the_device(&mut self) {
        if let Some(batch) = self.batch.take() {
            let end = batch.value();
            self.manager.submit(batch, |_, _| Ok(())).unwrap();
            self.timeline.signal(end);
        }
    }
}

/// The report after each step, and at the end.
pub(crate) fn play(
    workload: &Workload,
    budget: u64,
    device: Device,
) -> restow::Result<Vec<Report>> {
    let config = Config::new().layout(Layout::Stable).budget(budget);
    let (manager, timeline) = (Manager::new(SimStorage::new(), config)?, HostTimeline::new());
    let stream = manager.stream(timeline.clone())?;
    let (mut player, mut reports) = (Player { manager, timeline, stream, batch: None }, Vec::new());
    let mut slots = vec![None; workload.slots];
    for &op in &workload.ops {
        match op {
            Op::Allocate { slot, size } => slots[slot as usize] = Some(player.allocate(size)?),
            Op::Free(slot) => {
                if let (Some(handle), Device::Behind) = (slots[slot as usize].take(), device) {
                    player.keep_for_unfinished_work(&handle);
                }
            }
            Op::Step => reports.push(player.manager.report()),
            Op::Cleanup => {
                player.wait_for_the_device();
                player.manager.trim()?;
            }
            Op::Bind(_) | Op::Unbind(_) => {}
        }
    }
    player.manager.check_invariants();
    reports.push(player.manager.report());
    Ok(reports)
}

/// The last report of a run with no budget, and its peak over the peak of live bytes.
pub(crate) fn play_unlimited(workload: &Workload, device: Device) -> (Report, f64) {
    let last = play(workload, u64::MAX, device).unwrap().pop().unwrap();
    let peak = last.peak_reserved_bytes as f64 / workload.peak_live as f64;
    (last, peak)
}
