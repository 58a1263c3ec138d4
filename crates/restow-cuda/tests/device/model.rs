//! The manager on CUDA, beside a record of what every allocation must hold.
//!
//! The operations and the checker of events are those of the model in `restow-tests`. The work is
//! real: a write copies from a page of noise, and a check copies to a probe that is read much later.
//! So a missing wait, a wrong move or an early release shows as a wrong byte or a lost device.

use std::ffi::c_void;

use restow::storage::{Storage, StorageRange};
use restow::{
    Access, Batch, Binding, Capture, Config, Error, Handle, Layout, Manager, Memory, NewPages,
    PassLimits, Request, Stream,
};
use restow_cuda::{CudaDevice, CudaGraph, CudaQueue, CudaRecorder, CudaStorage, CudaStream};
use restow_tests::{Journal, Kind, Mix, Op, Rng, pattern};

use crate::rig::{devices, launch_copy, page};

const STEPS: usize = 400;
const MOST_LIVE: usize = 24;

struct Allocation {
    handle: Handle,
    size: u64,
    /// Where in the noise its bytes are from.
    holds: u64,
    binding: Option<Binding>,
}

/// A copy of the runtime's: to, from, size.
type Launch = (u64, u64, u64);

/// A graph that overwrites one allocation.
struct Captured {
    graph: CudaGraph,
    capture: Capture,
    handle: Handle,
    writes: u64,
}

struct Model {
    live: Vec<Allocation>,
    captured: Option<Captured>,
    manager: Manager<CudaStorage>,
    journal: Journal,
    /// One on a stream of its own, and one on the first lane's.
    queues: [CudaQueue; 2],
    lanes: Vec<(CudaStream, Stream)>,
    /// The runtime's own pinned memory.
    host: CudaStorage,
    noise: (u64, Vec<u8>),
    probe: StorageRange,
    /// What the probe will hold, end to end: places in the noise, and sizes.
    expected: Vec<(u64, u64)>,
    /// The largest request, which is a little over the smallest page.
    largest: u64,
    has_budget: bool,
    checked: u64,
    device: CudaDevice,
}

impl Model {
    fn new(device: &CudaDevice, layout: Layout) -> Self {
        let mut host = device.storage();
        let largest = host.limits().min_page_size / 2 * 3;
        let (bytes, noise) =
            (pattern(1, 2 * largest), page(&mut host, 2 * largest, Memory::Upload));
        host.map_mut(noise).unwrap().copy_from_slice(&bytes);
        let manager = Manager::new(device.storage(), Config::new().layout(layout)).unwrap();
        let lane = |cuda: CudaStream| {
            let stream = manager.stream(cuda.timeline().clone()).unwrap();
            (cuda, stream)
        };
        let lanes: Vec<_> = (0..3).map(|_| lane(device.stream().unwrap())).collect();
        // SAFETY: the queues are dropped before the lanes.
        let shared = unsafe { CudaStream::borrow(device, lanes[0].0.raw()) }.unwrap();
        Self {
            live: Vec::new(),
            captured: None,
            journal: Journal::of(&manager),
            queues: [device.copy_queue().unwrap(), CudaQueue::new(shared)],
            noise: (host.buffer(noise.page).unwrap(), bytes),
            probe: page(&mut host, 16 * largest, Memory::Readback),
            expected: Vec::new(),
            has_budget: false,
            checked: 0,
            device: device.clone(),
            manager,
            lanes,
            host,
            largest,
        }
    }

    fn step(&mut self, op: Op, rng: &mut Rng) {
        let (lane, queue) = (rng.index(self.lanes.len()), rng.index(2));
        // The newest allocations are the likeliest to have work in flight.
        let among = if rng.one_in(2) { self.live.len() } else { self.live.len().min(4) };
        let limits = PassLimits::bytes(rng.below(4 * self.largest));
        match (op.kind, self.live.len().checked_sub(1 + rng.index(among))) {
            (Kind::Reserve, _) => self.reserve(lane, queue, rng),
            (Kind::Free, Some(index)) => drop(self.live.remove(index)),
            (Kind::FreeMany, _) => self.live.retain(|_| rng.one_in(2)),
            (Kind::Write, Some(index)) => {
                let it = &mut self.live[index];
                it.holds = rng.below(self.largest);
                let bytes = &self.noise.1[it.holds as usize..][..it.size as usize];
                self.manager.write(&it.handle, 0, bytes, &mut self.queues[queue]).unwrap();
            }
            (Kind::Read, Some(index)) => self.read(index, queue),
            (Kind::Use | Kind::Record, Some(index)) => {
                let (mut batch, mut moves) = (self.begin(lane), CudaRecorder::new());
                let mut copies = vec![self.check_in(&mut batch, index)];
                if rng.one_in(2) {
                    copies.push(self.write_in(&mut batch, index, rng));
                }
                if op.kind == Kind::Record {
                    self.manager.record_pass(limits, &mut batch, &mut moves).unwrap();
                }
                self.submit(lane, batch, &copies, moves);
            }
            (Kind::GiveUp, _) => {
                let mut batch = self.begin(lane);
                self.manager.record_pass(limits, &mut batch, &mut CudaRecorder::new()).unwrap();
            }
            (Kind::Bind, Some(index)) => {
                self.live.iter_mut().filter(|_| rng.one_in(2)).for_each(|it| it.binding = None);
                self.live[index].binding =
                    Some(self.manager.bind(&self.live[index].handle).unwrap());
            }
            (Kind::Capture, Some(index)) => self.capture(index, lane, rng),
            (Kind::Replay, _) => self.replay(lane),
            (Kind::Budget, _) => {
                let budget = (!rng.one_in(3)).then(|| (3 + rng.below(6)) * self.largest);
                self.has_budget = budget.is_some();
                self.journal.set_budget(budget);
                self.manager.set_budget(budget).unwrap();
            }
            (Kind::Cleanup, _) => _ = self.manager.cleanup(&mut self.queues[queue]).unwrap(),
            (Kind::Pass, _) => {
                _ = self.manager.cleanup_pass(limits, &mut self.queues[queue]).unwrap()
            }
            (Kind::Poll, _) => self.manager.poll().unwrap(),
            // The rest test the manager's own refusals, or need the reordering device.
            _ => {}
        }
        self.manager.check_invariants();
        self.journal.assert_valid();
    }

    fn reserve(&mut self, lane: usize, queue: usize, rng: &mut Rng) {
        if self.live.len() == MOST_LIVE {
            self.live.remove(rng.index(MOST_LIVE));
        }
        let most = self.largest / rng.pick(&[1, 4, 4, 256]);
        let size = 1 + rng.below(most);
        let request = Request::new(size).stream(&self.lanes[lane].1);
        let handle = match self.manager.reserve_moving(request, &mut self.queues[queue]) {
            Err(Error::Full(_)) if self.has_budget => return,
            reserved => reserved.unwrap(),
        };
        self.live.push(Allocation { handle, size, holds: 0, binding: None });
        let mut batch = self.begin(lane);
        let copy = self.write_in(&mut batch, self.live.len() - 1, rng);
        self.submit(lane, batch, &[copy], CudaRecorder::new());
    }

    fn begin(&mut self, lane: usize) -> Batch {
        if self.probe_used() + self.largest > self.probe.size {
            self.read_probe();
        }
        self.manager.begin(&self.lanes[lane].1).unwrap()
    }

    fn write_in(&mut self, batch: &mut Batch, index: usize, rng: &mut Rng) -> Launch {
        let it = &mut self.live[index];
        let place = self.manager.resolve_in(batch, &it.handle, Access::Overwrite).unwrap();
        it.holds = rng.below(self.largest);
        (place.buffer + place.offset, self.noise.0 + it.holds, it.size)
    }

    fn check_in(&mut self, batch: &mut Batch, index: usize) -> Launch {
        let it = &self.live[index];
        let place = self.manager.resolve_in(batch, &it.handle, Access::Read).unwrap();
        let to = self.host.buffer(self.probe.page).unwrap() + self.probe_used();
        self.expected.push((it.holds, it.size));
        (to, place.address.unwrap(), it.size)
    }

    fn submit(&mut self, lane: usize, batch: Batch, copies: &[Launch], moves: CudaRecorder) {
        let submitted = self.manager.submit(batch, |waits, signal| {
            self.lanes[lane].0.submit(waits, signal, |work| {
                for &(to, from, size) in copies {
                    launch_copy(&self.device, work.stream(), to, from, size);
                }
                // SAFETY: they were recorded for this batch.
                unsafe { work.run_moves(moves) }
            })
        });
        submitted.unwrap();
    }

    fn capture(&mut self, index: usize, lane: usize, rng: &mut Rng) {
        if self.captured.take().is_some() {
            return;
        }
        let recording = self.manager.begin_capture(NewPages::Allow, &mut self.queues[0]);
        let (mut recording, it) = (recording.unwrap(), &self.live[index]);
        let writes = rng.below(self.largest);
        let graph = self.lanes[lane].0.capture(|stream: *mut c_void| {
            let place =
                self.manager.resolve_captured(&mut recording, &it.handle, Access::Overwrite);
            let to = place.unwrap().address.unwrap();
            launch_copy(&self.device, stream, to, self.noise.0 + writes, it.size);
            Ok(())
        });
        let (graph, capture, handle) = (graph.unwrap(), recording.finish(), it.handle.clone());
        self.captured = Some(Captured { graph, capture, handle, writes });
    }

    fn replay(&mut self, lane: usize) {
        let mut batch = self.begin(lane);
        let Some(Captured { graph, capture, handle, writes }) = &mut self.captured else { return };
        self.manager.replay(&mut batch, capture).unwrap();
        let submitted = self.manager.submit(batch, |waits, signal| {
            // SAFETY: the manager was told of the replay.
            self.lanes[lane].0.submit(waits, signal, |work| unsafe { work.run_graph(graph) })
        });
        submitted.unwrap();
        let same = self.live.iter_mut().filter(|it| it.handle.id() == handle.id());
        same.for_each(|it| it.holds = *writes);
    }

    fn read(&mut self, index: usize, queue: usize) {
        let it = &self.live[index];
        let mut bytes = vec![0; it.size as usize];
        self.manager.read(&it.handle, 0, &mut bytes, &mut self.queues[queue]).unwrap();
        assert!(self.noise.1[it.holds as usize..].starts_with(&bytes), "a read found wrong bytes");
        self.checked += 1;
    }

    fn probe_used(&self) -> u64 {
        self.expected.iter().map(|(_, size)| size).sum()
    }

    fn read_probe(&mut self) {
        self.manager.synchronize().unwrap();
        let mapping = self.host.map(self.probe).unwrap();
        let mut rest = &*mapping;
        for (holds, size) in self.expected.drain(..) {
            let found = rest.split_off(..size as usize).unwrap();
            assert!(self.noise.1[holds as usize..].starts_with(found), "a batch found wrong bytes");
            self.checked += 1;
        }
    }

    /// Checks every byte, and that freeing all leaves nothing. Returns the moves and the slides.
    fn finish(mut self) -> [u64; 2] {
        self.read_probe();
        (0..self.live.len()).for_each(|index| self.read(index, 0));
        assert!(self.checked > 20);
        (self.live, self.captured) = (Vec::new(), None);
        self.manager.cleanup(&mut self.queues[0]).unwrap();
        assert_eq!(self.manager.report().reserved_bytes, 0);
        [self.journal.moves(), self.journal.slides()]
    }
}

/// Runs a layout on each device that has it, and returns the moves and slides of all the runs.
fn run_all(layout: Layout) -> [u64; 2] {
    let mut sums = [0; 2];
    for device in devices().filter(|device| layout.is_supported(device.storage().limits())) {
        // Small pages make for quick runs.
        let seeds = if device.storage().limits().min_page_size < 1 << 20 { 40 } else { 4 };
        for seed in 0..seeds {
            println!("{}, seed {seed}", device.name());
            let (mut model, rng) = (Model::new(&device, layout), &mut Rng::new(seed));
            Mix::new(seed).take(STEPS).for_each(|op| model.step(op, rng));
            let [moves, slides] = model.finish();
            sums = [sums[0] + moves, sums[1] + slides];
        }
    }
    sums
}

#[test]
fn the_moving_layouts_keep_every_byte() {
    for layout in [Layout::Compact, Layout::Arena] {
        let [moves, slides] = run_all(layout);
        assert!(moves >= 40 && slides >= 4, "{layout}: {moves} moves, {slides} slides");
    }
}

#[test]
fn the_other_layouts_keep_every_byte() {
    run_all(Layout::Adaptive);
    assert_eq!(run_all(Layout::Exclusive), [0, 0]);
}
