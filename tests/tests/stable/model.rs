//! Random work on several streams, on the device that runs it as late as it can. The device finds
//! races through any address of a byte, and the journal's reader finds overlaps.

use std::fs::File;

use restow::storage::faults::{Call, Fault, Faults, FaultyStorage};
use restow::storage::host::HostTimeline;
use restow::storage::reorder::{
    Commands, Options, Order, ReorderDevice, ReorderQueue, ReorderStorage,
};
use restow::storage::sim::SimStorage;
use restow::storage::{ArenaLimits, StorageError};
use restow::{
    Access, Batch, Config, Error, Handle, Layout, Lifetime, Manager, Request, Resolved, Stream,
};
use restow_tests::{Rng, pattern};
use restow_trace::Journal;

const UNIT: u64 = 4096;

struct Lane {
    stream: Stream,
    queue: ReorderQueue,
    open: Option<(Batch, Commands)>,
}

struct Live {
    handle: Handle,
    lane: usize,
    at: Resolved<restow::storage::PageId>,
}

struct Model {
    manager: Manager<FaultyStorage<ReorderStorage>>,
    device: ReorderDevice,
    lanes: Vec<Lane>,
    live: Vec<Live>,
    rng: Rng,
}

impl Model {
    /// Adds work to a lane's open batch, which writes an allocation's own bytes or expects them.
    fn work(
        &mut self,
        lane: usize,
        handle: &Handle,
        access: Access,
    ) -> Resolved<restow::storage::PageId> {
        let Lane { stream, open, .. } = &mut self.lanes[lane];
        let begin = || (self.manager.begin(stream).unwrap(), Commands::new());
        let (batch, commands) = open.get_or_insert_with(begin);
        let at = self.manager.resolve_in(batch, handle, access).unwrap();
        let bytes = pattern(handle.id().get(), at.size);
        match access {
            Access::Read => commands.expect(at.page, at.offset, bytes),
            _ => commands.write(at.page, at.offset, bytes),
        }
        at
    }

    fn submit(&mut self, lane: usize) {
        let Lane { queue, open, .. } = &mut self.lanes[lane];
        if let Some((batch, commands)) = open.take() {
            self.manager.submit(batch, |waits, end| queue.execute(commands, waits, end)).unwrap();
        }
    }

    fn allocate(&mut self, lane: usize) {
        let align = self.rng.pick(&[1, 1, 1, 1, 1024, 4 * UNIT]);
        let request = Request::new(self.rng.size(16 * UNIT)).align(align);
        let lifetime = self.rng.pick(&[Lifetime::Transient, Lifetime::Persistent]);
        let reserved = match &mut self.lanes[lane] {
            Lane { open: Some((batch, _)), .. } if self.rng.one_in(2) => {
                self.manager.reserve_in(batch, request.snug(self.rng.one_in(2))).map(|it| it.0)
            }
            Lane { stream, .. } => self.manager.reserve(request.lifetime(lifetime).stream(stream)),
        };
        match reserved {
            Ok(handle) => {
                let at = self.work(lane, &handle, Access::Overwrite);
                assert!(at.offset.is_multiple_of(align));
                self.live.push(Live { handle, lane, at });
            }
            Err(Error::Full(_)) => {}
            Err(Error::Storage(StorageError::Driver(_) | StorageError::OutOfMemory)) => {}
            Err(error) => panic!("{error}"),
        }
    }

    /// Reads an allocation on any lane, and frees it.
    fn free(&mut self, lane: usize) {
        let Live { handle, lane: own, at } = self.live.swap_remove(self.rng.index(self.live.len()));
        if lane != own {
            self.submit(own);
        }
        assert_eq!(self.work(lane, &handle, Access::Read), at, "nothing moves");
    }
}

/// Returns how many mappings were of views.
fn run(seed: u64) -> u64 {
    let mut rng = Rng::new(seed);
    let span = rng.pick(&[1 << 30, 96 * UNIT]);
    let options = Options::new().order(Order::Seeded(seed)).steps_per_poll(rng.pick(&[0, 1, 3]));
    let storage = ReorderStorage::with_options(options.limits(|limits| {
        (limits.alignment, limits.min_page_size) = (16, UNIT);
        limits.span = Some(ArenaLimits::new(UNIT, span));
    }));
    let (device, faults, budget) =
        (storage.device(), Faults::new(), rng.pick(&[u64::MAX, 48 * UNIT]));
    let config = Config::new().layout(Layout::Stable).budget(budget);
    let manager = Manager::new(faults.storage(storage), config).unwrap();
    let lane = |_| Lane {
        stream: manager.stream(faults.timeline(device.timeline())).unwrap(),
        queue: device.queue(),
        open: None,
    };
    let lanes = (0..1 + seed % 3).map(lane).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    let recorder = restow_trace::record(&manager, file.path()).unwrap();

    let mut model = Model { manager, device, lanes, live: Vec::new(), rng };
    // One stream has the pool to itself at first, for a while that varies.
    let alone_until = model.rng.below(500);
    for round in 0..1000 {
        let lane = if round < alone_until { 0 } else { model.rng.index(model.lanes.len()) };
        match model.rng.below(100) {
            0..10 => model.submit(lane),
            10..15 => _ = model.device.step(),
            15 => _ = model.manager.trim(),
            16 => {
                let error = [StorageError::OutOfMemory, StorageError::Driver("on cue".into())];
                let call = model.rng.pick(&[Call::Allocate, Call::Grow, Call::Shrink]);
                faults.inject(Fault::once(error[model.rng.index(2)].clone()).on(call));
            }
            _ if model.rng.index(48) < model.live.len() => model.free(lane),
            _ => model.allocate(lane),
        }
        model.manager.check_invariants();
    }
    assert_eq!(model.device.host_waits(), 0, "seed {seed} waited for the device");

    let report = model.manager.report();
    recorder.finish().unwrap();
    let recorded = Journal::read(File::open(file.path()).unwrap()).unwrap().figures();
    assert_eq!(recorded.peak_reserved_bytes, report.peak_reserved_bytes);
    assert!(report.peak_reserved_bytes <= budget);
    let present = Journal::of(&model.manager).unwrap().figures();
    assert_eq!(present.final_reserved_bytes, model.device.probe().usage().held_bytes);

    faults.heal();
    (0..model.lanes.len()).for_each(|lane| model.submit(lane));
    model.live.clear();
    model.manager.synchronize().unwrap();
    model.manager.trim().unwrap();
    assert_eq!(model.device.take_violations(), [], "seed {seed}");
    assert_eq!(model.device.probe().usage().held_bytes, 0, "seed {seed}");
    report.driver_mappings - report.driver_allocations
}

#[test]
fn every_byte_is_kept_and_no_request_waits() {
    let in_views: u64 = (0..90).map(run).sum();
    assert!(in_views > 5000, "only {in_views} pieces were mapped in views");
}

#[test]
fn reserving_in_a_batch_is_reserving_and_resolving_in_any_layout() {
    let play = |layout, is_one_call: bool| {
        let manager = Manager::new(SimStorage::new(), Config::new().layout(layout)).unwrap();
        let (timeline, mut rng) = (HostTimeline::new(), Rng::new(0));
        let stream = manager.stream(timeline.clone()).unwrap();
        let (mut live, mut seen) = (Vec::new(), Vec::new());
        for value in 1..40 {
            let mut batch = manager.begin(&stream).unwrap();
            for _ in 0..10 {
                let size = rng.size(8 << 20);
                let (handle, at) = if is_one_call {
                    manager.reserve_in(&mut batch, size).unwrap()
                } else {
                    let handle = manager.reserve(Request::new(size).stream(&stream)).unwrap();
                    let at = manager.resolve_in(&mut batch, &handle, Access::Write).unwrap();
                    (handle, at)
                };
                assert_eq!(manager.resolve(&handle), Err(Error::Unsubmitted));
                live.push(handle);
                (live.len() > 12).then(|| live.swap_remove(rng.index(12)));
                seen.push((at, rng.one_in(20).then(|| manager.report().streams)));
            }
            manager.submit(batch, |_, _| Ok(())).unwrap();
            timeline.signal(value - value % 3);
        }
        manager.check_invariants();
        seen
    };
    Layout::ALL.iter().for_each(|&it| assert_eq!(play(it, true), play(it, false), "{it}"));
}
