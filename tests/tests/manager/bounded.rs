//! No call's work grows with what is live, and passes end whatever happens between them.

use restow::storage::sim::{SimQueue, SimStorage};
use restow::storage::{CopyList, CopyQueue, Storage, StorageError, Wait};
use restow::{Access, Config, Error, Handle, Layout, Manager, Memory, PassLimits, Request};
use restow_tests::Rng;

use crate::rig::{GIB, KIB, MIB, Rig};
use crate::spilling;

const MOVING: [Layout; 2] = [Layout::Compact, Layout::Arena];

type Timeline = <SimStorage as Storage>::Timeline;

/// Notes the most bytes and waves of any one submission.
struct Watched {
    queue: SimQueue,
    most_bytes: u64,
    most_waves: usize,
}

impl CopyQueue<SimStorage> for Watched {
    fn timeline(&self) -> &Timeline {
        self.queue.timeline()
    }

    fn submit(
        &mut self,
        storage: &SimStorage,
        list: &CopyList,
        waits: &[Wait<Timeline>],
    ) -> Result<u64, StorageError> {
        self.most_bytes = self.most_bytes.max(list.copies().iter().map(|it| it.source.size).sum());
        self.most_waves = self.most_waves.max(list.waves().count());
        self.queue.submit(storage, list, waits)
    }
}

/// `count` allocations of up to `most` bytes, of which one in `kept_one_in` is kept.
fn fragmented(
    layout: Layout,
    count: u64,
    most: u64,
    kept_one_in: u64,
) -> (Manager<SimStorage>, Watched, Vec<Handle>) {
    let (storage, mut rng) = (SimStorage::new(), Rng::new(count));
    let queue = Watched { queue: storage.queue(), most_bytes: 0, most_waves: 0 };
    let manager = Manager::new(storage, Config::new().layout(layout)).unwrap();
    let mut all: Vec<_> =
        (0..count).map(|_| manager.reserve(1 + rng.below(most)).unwrap()).collect();
    all.retain(|_| rng.one_in(kept_one_in));
    (manager, queue, all)
}

#[test]
fn passes_between_requests_finish_and_return_memory_as_they_go() {
    let limits = [PassLimits::bytes(16 * MIB), PassLimits::bytes(4 * MIB).moves(8)];
    for (layout, limits) in MOVING.into_iter().flat_map(|layout| limits.map(|it| (layout, it))) {
        for between in [1, 3, 10] {
            let (manager, mut queue, mut live) = fragmented(layout, 4000, 800 * KIB, 4);
            let (before, mut rng, mut reserved) = (manager.report(), Rng::new(between), Vec::new());
            let finished = (0..3000).any(|_| {
                for _ in 0..between {
                    let index = rng.index(live.len());
                    live[index] =
                        manager.reserve_moving(1 + rng.below(800 * KIB), &mut queue).unwrap();
                }
                reserved.push(manager.report().reserved_bytes);
                manager.cleanup_pass(limits, &mut queue).unwrap().finished
            });
            let after = manager.report();
            let name = format!("{limits:?}, {between} between: {after}");
            assert!(finished && after.moved_bytes < 3 * before.live_bytes, "{name}");
            assert!(after.reserved_bytes < after.live_bytes / 4 * 5, "{name}");
            assert!(reserved[reserved.len() / 2] < before.reserved_bytes / 5 * 4, "{name}");
        }
    }
}

#[test]
fn passes_finish_on_a_device_that_runs_nothing_until_it_is_waited_for() {
    for &layout in Layout::ALL {
        let mut rig = Rig::new(Config::new().layout(layout));
        let mut kept: Vec<_> = (0..300).map(|index| rig.filled(100 * KIB + index)).collect();
        let mut rng = Rng::new(1);
        kept.retain(|_| rng.one_in(4));
        let waits = rig.device.host_waits();
        let mut pass = || rig.manager.cleanup_pass(PassLimits::bytes(MIB), &mut rig.queue).unwrap();
        assert!((0..500).any(|_| pass().finished), "{layout}");
        assert_eq!(rig.device.host_waits(), waits);
        rig.manager.synchronize().unwrap();
        let report = rig.manager.report();
        assert!(
            !MOVING.contains(&layout) || report.reserved_bytes <= report.live_bytes + 2 * MIB,
            "{report}"
        );
        kept.iter().for_each(|handle| rig.assert_intact(handle));
    }
}

#[test]
fn ageing_gives_memory_back_a_little_at_each_request() {
    for layout in MOVING {
        let (manager, mut queue, _live) = fragmented(layout, 100_000, 360 * KIB, 2);
        let mut moved = 0;
        for request in 0..70_000 {
            drop(manager.reserve_moving(256, &mut queue).unwrap());
            let before = std::mem::replace(&mut moved, manager.generation());
            if moved != before {
                assert!(manager.moved_since(before).unwrap().len() <= 64, "request {request}");
            }
        }
        let report = manager.report();
        assert!(
            queue.most_bytes <= 64 * MIB && report.reserved_bytes < report.live_bytes / 10 * 11,
            "{report}"
        );
    }
}

#[test]
fn a_cleanup_of_many_gibibytes_is_cut_into_short_submissions() {
    for layout in MOVING {
        let (manager, mut queue, _live) = fragmented(layout, 8000, 16 * MIB, 2);
        assert!(manager.cleanup(&mut queue).unwrap().moved_bytes > 16 * GIB);
        // What is staged is copied twice.
        assert!(queue.most_bytes <= 2 * GIB && queue.most_waves <= 1 << 14, "{}", queue.most_bytes);
    }
}

#[test]
fn a_request_moves_at_most_its_size_and_8_gib_unless_it_would_fail() {
    for has_room in [true, false] {
        // Only a slide of nearly all of it could join the holes.
        let (manager, mut queue, _) = fragmented(Layout::Arena, 0, 1, 1);
        (0..100).for_each(|_| drop(manager.reserve(GIB).unwrap()));
        let pairs = (0..200).map(|_| [100 * MIB, MIB].map(|size| manager.reserve(size).unwrap()));
        let _large: Vec<_> =
            pairs.collect::<Vec<_>>().into_iter().map(|[large, _]| large).collect();
        let _end = manager.reserve(manager.report().reserved_bytes - 200 * 101 * MIB).unwrap();
        manager.set_budget((!has_room).then(|| manager.report().reserved_bytes + 8 * MIB)).unwrap();
        manager.reserve_moving(199 * MIB, &mut queue).unwrap();
        assert_eq!(manager.report().moved_bytes <= 199 * MIB + 8 * GIB, has_room);
    }
}

#[test]
fn small_uniforms_and_staging_share_pages_also_while_in_flight() {
    for memory in [Memory::Uniform, Memory::Upload, Memory::Readback] {
        let rig = Rig::new(Config::new());
        let lane = rig.lane();
        let reserved =
            || rig.manager.report().pools.iter().map(|it| it.reserved_bytes).sum::<u64>();
        for count in 1..=2000 {
            let handle = rig.manager.reserve(Request::new(64).memory(memory)).unwrap();
            rig.run(&lane, &handle, Access::Overwrite);
            assert!(reserved() <= 4 * KIB + 2 * 256 * count, "{}", rig.manager.report());
        }
        assert!(rig.device.probe().usage().total_allocations <= 20);
    }
}

#[test]
fn a_refusal_counts_holders_and_pins_as_a_walk_of_everything_would() {
    let rig = Rig::new(Config::new().budget(64 * MIB));
    let (lane, mut rng) = (rig.lane(), Rng::new(3));
    let labels = ["a", "b", "c", "d", "e", "f", "g"];
    let mut reserve = |index: usize| {
        let request = Request::new(1 + rng.below(100 * KIB));
        rig.manager
            .reserve(labels.get(index % 9).map_or(request, |label| request.label(label)))
            .unwrap()
    };
    let mut live: Vec<_> = (0..200).map(&mut reserve).collect();
    live.retain(|_| !rng.one_in(3));
    let (mut batch, size) =
        (rig.manager.begin(&lane.stream).unwrap(), |it| rig.manager.size(it).unwrap());
    let _bindings = [0, 1, 1].map(|index| rig.manager.bind(&live[index]).unwrap());
    (1..4).for_each(|index| drop(rig.work(&mut batch, &live[index], Access::Overwrite)));
    let (last, page) = (live.last().unwrap(), |it| rig.manager.location(it).unwrap().page);
    let _guard = rig.manager.guard_page(last).unwrap();
    let pinned = live.iter().enumerate().filter(|&(index, it)| index < 4 || page(it) == page(last));

    let Err(Error::Full(shortage)) = rig.manager.reserve(64 * MIB) else { panic!("it cannot fit") };
    assert_eq!(shortage.pinned, pinned.map(|(_, it)| size(it)).sum::<u64>());
    assert_eq!(shortage.holders, rig.manager.holders()[..5]);
}

#[test]
fn requests_that_overtake_thousands_of_drops_keep_every_byte_and_hold_no_more() {
    for (layout, spills) in MOVING.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let config = Config::new().layout(layout).budget(8 * MIB);
        let rig = Rig::on(spilling::options(), if spills { config.spill(GIB) } else { config });
        // A hook would have to hear of each drop in its turn.
        rig.manager.clear_event_hook();
        let (mut rng, queue) = (Rng::new(1), &mut rig.queue.clone());
        let count = if spills { 40_000 } else { 24_000 };
        let mut live: Vec<_> =
            (0..count).map(|_| rig.manager.reserve_moving(256, queue).unwrap()).collect();
        let checked: Vec<_> = live.iter().step_by(40).map(|it| rig.fill(it.clone())).collect();
        let before = rig.manager.report();
        live.retain(|_| rng.one_in(2));
        let sizes = (0..40).map(|_| 1 + rng.below(32 * KIB));
        let new: Vec<_> =
            sizes.map(|size| rig.manager.reserve_moving(size, queue).unwrap()).collect();
        let new: Vec<_> = new.into_iter().map(|handle| rig.fill(handle)).collect();
        checked.iter().chain(&new).for_each(|handle| rig.assert_intact(handle));
        let after = rig.manager.report();
        assert!(after.moves > before.moves && after.peak_live_bytes == before.peak_live_bytes);
        assert!(after.peak_reserved_bytes <= before.peak_reserved_bytes * 21 / 20, "{after}");
        assert!(after.parked_bytes <= before.parked_bytes, "{after}");
    }
}

#[test]
fn among_many_small_allocations_a_call_copies_only_a_part_of_what_is_due_ahead() {
    let storage = SimStorage::new();
    let ([mut queue, fetch, copy_out], probe) =
        ([(); 3].map(|()| storage.queue()), storage.probe());
    let manager = Manager::new(storage, Config::new().budget(200 * MIB).spill(GIB)).unwrap();
    let manager = manager.with_spill_queues(fetch, copy_out).unwrap();
    let (mut all, mut most) = (Vec::new(), 0);
    for index in 0..400_000 {
        let before = probe.usage().copied_bytes;
        if index < 100_000 {
            all.push(manager.reserve_moving(4 * KIB, &mut queue).unwrap());
            manager.resolve_for(&all[index], Access::Overwrite).unwrap();
        } else {
            let operands = [(&all[index % all.len()], Access::Read)];
            drop(manager.make_resident(&operands, &mut queue).unwrap());
        }
        most = most.max((probe.usage().copied_bytes - before) / (4 * KIB));
    }
    // The window holds 4,000 of them, and each that is fetched makes another leave.
    assert!((100..=2500).contains(&most), "{most}");
}
