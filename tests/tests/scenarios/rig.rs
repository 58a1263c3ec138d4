//! A manager on any back end, with faults on cue and its events checked.

use restow::storage::faults::{Faults, FaultyQueue, FaultyStorage, FaultyTimeline};
use restow::storage::{CopyQueue, Storage, StorageError, Wait};
use restow::{
    Access, Batch, Config, Handle, Layout, Manager, Pass, PassLimits, Request, Resolved, Result,
    Stream,
};
use restow_tests::{Journal, pattern};

pub(crate) const KIB: u64 = 1 << 10;
pub(crate) const MIB: u64 = 1 << 20;
/// The size of what [`Rig::fragment`] leaves.
pub(crate) const PIECE: u64 = 300 * KIB + 4;

pub(crate) type Managed<B> = Manager<FaultyStorage<<B as Backend>::Storage>>;
pub(crate) type Place<B> = Resolved<<<B as Backend>::Storage as Storage>::Buffer>;
pub(crate) type Clock<B> = <<B as Backend>::Storage as Storage>::Timeline;

/// What a rig keeps of its back end. It is dropped after the manager.
pub(crate) trait Backend: Sized {
    /// What is slow to open, and so serves all of a test's rigs.
    type Device;
    type Storage: Storage;
    type Queue: CopyQueue<Self::Storage>;
    const LAYOUTS: &[Layout] = &[Layout::Compact, Layout::Adaptive, Layout::Exclusive];

    fn device() -> Self::Device;

    fn open(device: &Self::Device) -> (Self, Self::Storage, Self::Queue);

    /// The most bytes that the driver has held, where it counts them.
    fn driver_peak(&self) -> Option<u64> {
        None
    }

    /// The layouts that mend fragmentation.
    fn compacting() -> impl Iterator<Item = Layout> {
        Self::LAYOUTS.iter().copied().filter(|it| matches!(it, Layout::Compact | Layout::Arena))
    }
}

/// A back end on which a test can submit work of its own. That work is copies.
pub(crate) trait Runtime: Backend {
    type Work;

    /// Adds a lane, numbered from 0.
    fn add_lane(&mut self) -> Clock<Self>;

    fn work(&mut self) -> Self::Work;

    fn copy(&mut self, work: &mut Self::Work, from: &Place<Self>, to: &Place<Self>);

    fn record_pass(
        rig: &mut Rig<Self>,
        limits: PassLimits,
        batch: &mut Batch,
        work: &mut Self::Work,
    ) -> Result<Pass>;

    /// The work may be submitted again.
    fn submit(
        &mut self,
        lane: usize,
        work: &mut Self::Work,
        waits: &[Wait<Clock<Self>>],
        signal: &Wait<Clock<Self>>,
    ) -> Result<(), StorageError>;

    /// Lets the device get on, without telling the manager.
    fn run(&mut self);
}

/// An allocation that holds the pattern of a seed.
pub(crate) struct Filled {
    pub(crate) handle: Handle,
    pub(crate) seed: u64,
}

pub(crate) struct Rig<B: Backend> {
    pub(crate) manager: Managed<B>,
    pub(crate) queue: FaultyQueue<B::Storage, B::Queue>,
    pub(crate) faults: Faults,
    pub(crate) journal: Journal,
    pub(crate) streams: Vec<Stream>,
    pub(crate) backend: B,
    seeds: u64,
}

impl<B: Backend> Rig<B> {
    pub(crate) fn new(device: &B::Device, config: Config) -> Self {
        let (backend, storage, queue) = B::open(device);
        Self::of(backend, storage, queue, config)
    }

    pub(crate) fn of(backend: B, storage: B::Storage, queue: B::Queue, config: Config) -> Self {
        let faults = Faults::new();
        let manager = Manager::new(faults.storage(storage), config).unwrap();
        let (journal, queue) = (Journal::of(&manager), faults.queue(queue));
        Self { manager, queue, faults, journal, streams: Vec::new(), backend, seeds: 0 }
    }

    pub(crate) fn filled<'a>(&mut self, request: impl Into<Request<'a>>) -> Filled {
        let handle = self.manager.reserve_moving(request, &mut self.queue).unwrap();
        self.fill(handle)
    }

    pub(crate) fn fill(&mut self, handle: Handle) -> Filled {
        self.seeds += 1;
        let bytes = pattern(self.seeds, self.manager.size(&handle).unwrap());
        self.manager.write(&handle, 0, &bytes, &mut self.queue).unwrap();
        Filled { handle, seed: self.seeds }
    }

    pub(crate) fn bytes(&mut self, handle: &Handle) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.manager.size(handle)? as usize];
        self.manager.read(handle, 0, &mut bytes, &mut self.queue).map(|()| bytes)
    }

    #[track_caller]
    pub(crate) fn assert_intact<'a>(&mut self, all: impl IntoIterator<Item = &'a Filled>) {
        for Filled { handle, seed } in all {
            let bytes = self.bytes(handle).unwrap();
            assert!(bytes == pattern(*seed, bytes.len() as u64), "{handle:?} lacks pattern {seed}");
        }
    }

    /// Leaves eight allocations, each with room for two more beside it.
    pub(crate) fn fragment(&mut self) -> Vec<Filled> {
        let all: Vec<_> = (0..24).map(|_| self.manager.reserve(PIECE).unwrap()).collect();
        let kept: Vec<_> = all.into_iter().skip(2).step_by(3).collect();
        kept.into_iter().map(|handle| self.fill(handle)).collect()
    }

    pub(crate) fn cleanup(&mut self) -> Pass {
        self.manager.cleanup(&mut self.queue).unwrap()
    }

    /// To call once every handle has been dropped.
    #[track_caller]
    pub(crate) fn assert_nothing_leaks(&mut self) {
        self.cleanup();
        let report = self.manager.report();
        assert_eq!((report.reserved_bytes, report.staging.reserved_bytes), (0, 0), "{report}");
    }
}

/// A batch, and the work that it stands for.
pub(crate) struct Job<B: Runtime> {
    pub(crate) batch: Batch,
    pub(crate) work: B::Work,
    lane: usize,
}

impl<B: Runtime> Rig<B> {
    /// Opens a batch on a lane, which is made if need be.
    pub(crate) fn begin(&mut self, lane: usize) -> Job<B> {
        while self.streams.len() <= lane {
            let timeline = self.faults.timeline(self.backend.add_lane());
            self.streams.push(self.manager.stream(timeline).unwrap());
        }
        let batch = self.manager.begin(&self.streams[lane]).unwrap();
        Job { batch, work: self.backend.work(), lane }
    }

    /// Has the job copy one allocation to the start of another.
    pub(crate) fn copy(&mut self, job: &mut Job<B>, from: &Filled, to: &mut Filled) {
        let source = self.manager.resolve_in(&mut job.batch, &from.handle, Access::Read).unwrap();
        let target = self.manager.resolve_in(&mut job.batch, &to.handle, Access::Write).unwrap();
        self.backend.copy(&mut job.work, &source, &target);
        to.seed = from.seed;
    }

    pub(crate) fn submit(&mut self, mut job: Job<B>) {
        self.submit_work(job.lane, job.batch, &mut job.work);
    }

    pub(crate) fn submit_work(&mut self, lane: usize, batch: Batch, work: &mut B::Work) {
        let submitted = self.manager.submit(batch, |waits, signal| {
            let waits: Vec<_> = waits.iter().map(FaultyTimeline::inner_wait).collect();
            self.backend.submit(lane, work, &waits, &FaultyTimeline::inner_wait(signal))
        });
        submitted.unwrap();
    }
}

impl<B: Backend> Drop for Rig<B> {
    fn drop(&mut self) {
        self.faults.heal();
        if !std::thread::panicking() {
            self.manager.check_invariants();
            self.journal.assert_valid();
        }
    }
}
