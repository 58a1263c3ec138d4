//! Host memory, the reordering device and wgpu, as the scenarios need them.

use restow::storage::host::{HostQueue, HostStorage};
use restow::storage::reorder::{
    Commands, ReorderDevice, ReorderQueue, ReorderStorage, ReorderTimeline,
};
use restow::storage::{Probe, StorageCopy, StorageError, StorageRange, Wait};
use restow::{Batch, Layout, Pass, PassLimits, Result};

use crate::rig::{Backend, Place, Rig, Runtime};

pub(crate) struct Host(Probe);

impl Backend for Host {
    type Device = ();
    type Storage = HostStorage;
    type Queue = HostQueue;

    fn device() {}

    fn open((): &()) -> (Self, HostStorage, HostQueue) {
        let storage = HostStorage::new();
        let queue = storage.queue();
        (Self(storage.probe()), storage, queue)
    }

    fn driver_peak(&self) -> Option<u64> {
        Some(self.0.usage().peak_bytes)
    }
}

pub(crate) struct Reordering {
    device: ReorderDevice,
    lanes: Vec<ReorderQueue>,
}

impl Backend for Reordering {
    type Device = ();
    type Storage = ReorderStorage;
    type Queue = ReorderQueue;
    const LAYOUTS: &[Layout] = Layout::ALL;

    fn device() {}

    fn open((): &()) -> (Self, ReorderStorage, ReorderQueue) {
        let storage = ReorderStorage::new();
        let queue = storage.queue();
        (Self { device: storage.device(), lanes: Vec::new() }, storage, queue)
    }

    fn driver_peak(&self) -> Option<u64> {
        Some(self.device.probe().usage().peak_bytes)
    }
}

impl Runtime for Reordering {
    type Work = Commands;

    fn add_lane(&mut self) -> ReorderTimeline {
        self.lanes.push(self.device.queue());
        self.device.timeline()
    }

    fn work(&mut self) -> Commands {
        Commands::new()
    }

    fn copy(&mut self, work: &mut Commands, from: &Place<Self>, to: &Place<Self>) {
        let [source, target] =
            [from, to].map(|at| StorageRange::new(at.page, at.offset, from.size));
        work.copy(StorageCopy { source, target });
    }

    fn record_pass(
        rig: &mut Rig<Self>,
        limits: PassLimits,
        batch: &mut Batch,
        work: &mut Commands,
    ) -> Result<Pass> {
        rig.manager.record_pass(limits, batch, &mut rig.faults.recorder(work))
    }

    fn submit(
        &mut self,
        lane: usize,
        work: &mut Commands,
        waits: &[Wait<ReorderTimeline>],
        signal: &Wait<ReorderTimeline>,
    ) -> Result<(), StorageError> {
        self.lanes[lane].execute(work.clone(), waits, signal)
    }

    fn run(&mut self) {
        while self.device.step() {}
    }
}

impl Drop for Reordering {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.device.finish();
            self.device.assert_clean();
        }
    }
}

#[cfg(feature = "wgpu")]
pub(crate) struct Wgpu;

#[cfg(feature = "wgpu")]
impl Backend for Wgpu {
    type Device = restow_wgpu::WgpuDevice;
    type Storage = restow_wgpu::WgpuStorage;
    type Queue = restow_wgpu::WgpuQueue;

    fn device() -> Self::Device {
        Self::Device::open().unwrap_or_else(|error| panic!("{error}"))
    }

    fn open(device: &Self::Device) -> (Self, Self::Storage, Self::Queue) {
        (Self, device.storage(), device.copy_queue())
    }
}
