//! Operations: what they keep, what they leave when they are given up, and the room that they need to swap.

use restow::storage::reorder::Commands;
use restow::storage::sim::{SimQueue, SimStorage};
use restow::{Access, Config, Error, Handle, Layout, Manager, NewPages, Request};
use restow_tests::Rng;

use crate::rig::{KIB, MIB, Rig, own_bytes};
use crate::spilling::{SIZE, config, options, rigs};

/// A parked allocation, whose next block will hold the bytes of others.
fn parked(rig: &Rig) -> Handle {
    let handle = rig.fill(rig.blank());
    rig.sleep();
    drop(rig.many(8));
    handle
}

#[test]
fn an_overwrite_that_is_given_up_leaves_the_old_bytes() {
    for rig in rigs() {
        let (lane, queue) = (rig.lane(), &mut rig.queue.clone());
        for opens_a_batch in [false, true] {
            let (handle, fetched) = (parked(&rig), rig.traffic().1);
            let resident = rig.manager.make_resident(&[(&handle, Access::Overwrite)], queue);
            assert_eq!((rig.is_parked(&handle), rig.traffic().1), (false, fetched));
            rig.assert_intact(&handle);
            if opens_a_batch {
                let mut batch = rig.manager.begin(&lane.stream).unwrap();
                rig.manager.resolve_in(&mut batch, &handle, Access::Overwrite).unwrap();
            }
            drop(resident.unwrap());
            rig.assert_intact(&handle);

            // No use may see the block until it is filled.
            for access in [Access::Read, Access::Write] {
                assert_eq!(rig.manager.resolve_for(&handle, access).err(), Some(Error::Parked));
            }
            assert!(rig.manager.try_make_resident(&[(&handle, Access::Read)]).unwrap().is_none());
            rig.touch(&handle, Access::Read);
            rig.run(&lane, &handle, Access::Read);
        }
    }
}

#[test]
fn an_overwrite_that_is_submitted_stands() {
    for rig in rigs() {
        let (handle, lane, queue) = (parked(&rig), rig.lane(), &mut rig.queue.clone());
        let resident = rig.manager.make_resident(&[(&handle, Access::Overwrite)], queue);
        let (mut batch, mut commands) = (rig.manager.begin(&lane.stream).unwrap(), Commands::new());
        let at = rig.manager.resolve_in(&mut batch, &handle, Access::Overwrite).unwrap();
        commands.write(at.page, at.offset, [7; SIZE as usize]);
        drop(resident.unwrap());
        // The next operation of the same batch reads the new bytes.
        rig.touch(&handle, Access::Read);
        rig.manager.resolve_in(&mut batch, &handle, Access::Read).unwrap();
        rig.submit(&lane, batch, commands);
        for _ in ["on the device", "on the host"] {
            let mut bytes = [0; SIZE as usize];
            rig.manager.read(&handle, 0, &mut bytes, queue).unwrap();
            assert!(bytes == [7; SIZE as usize]);
            rig.sleep();
        }
    }
}

#[test]
fn only_a_whole_overwrite_may_use_a_place_that_was_not_fetched() {
    for (rig, is_bound) in [false, true].into_iter().flat_map(|it| rigs().map(move |rig| (rig, it)))
    {
        let (handle, lane, queue) = (parked(&rig), rig.lane(), &mut rig.queue.clone());
        let (manager, bytes) = (&rig.manager, own_bytes(&handle, SIZE));
        let _resident =
            manager.prepare(&[(&handle, Access::Overwrite)], &[], queue, || Ok(())).unwrap();
        let _binding = is_bound.then(|| manager.bind(&handle).unwrap());
        manager.wait(&handle).unwrap();
        let (mut batch, mut commands) = (manager.begin(&lane.stream).unwrap(), Commands::new());
        let refusals = [
            manager.resolve(&handle).err(),
            manager.resolve_for(&handle, Access::Write).err(),
            manager.resolve_all(&[(&handle, Access::Write)]).err(),
            manager.resolve_in(&mut batch, &handle, Access::Write).err(),
            manager.resolve_all_in(&mut batch, &[(&handle, Access::Write)]).err(),
            manager.record_write(&mut batch, &handle, 0, &bytes[..4], &mut commands).err(),
            manager.map(&handle).err(),
            manager.map_mut(&handle).err(),
        ];
        assert_eq!(refusals, [const { Some(Error::Parked) }; 8]);
        rig.assert_intact(&handle);

        // After a recorded write of all of it, the same batch may write a part.
        let fetched = rig.traffic().1;
        manager.record_write(&mut batch, &handle, 0, &bytes, &mut commands).unwrap();
        manager.record_write(&mut batch, &handle, 0, &bytes[..4], &mut commands).unwrap();
        rig.submit(&lane, batch, commands);
        rig.run(&lane, &handle, Access::Read);
        assert_eq!(rig.traffic().1, fetched);
    }
}

#[test]
fn a_write_or_a_capture_fills_what_was_to_be_overwritten() {
    for rig in rigs() {
        let (lane, queue) = (rig.lane(), &mut rig.queue.clone());
        let written = parked(&rig);
        rig.touch(&written, Access::Overwrite);
        rig.manager.write(&written, 0, &own_bytes(&written, SIZE)[..8], queue).unwrap();
        rig.run(&lane, &written, Access::Read);

        let captured = parked(&rig);
        rig.touch(&captured, Access::Overwrite);
        let mut recording = rig.manager.begin_capture(NewPages::Allow, queue).unwrap();
        rig.manager.resolve_captured(&mut recording, &captured, Access::Overwrite).unwrap();
        drop(recording);
        rig.run(&lane, &captured, Access::Read);
    }
}

#[test]
fn a_prepared_operation_keeps_its_operands_and_results_and_nothing_else() {
    for rig in rigs() {
        let (operand, queue) = (parked(&rig), &mut rig.queue.clone());
        let (operands, results) = ([(&operand, Access::Read)], [Request::new(SIZE); 2]);
        let refused = rig.manager.prepare(&operands, &results, queue, || Err(Error::Busy));
        assert!(matches!(refused, Err(Error::Busy)) && rig.is_parked(&operand));
        let (resident, results) =
            rig.manager.prepare(&operands, &results, queue, || Ok(())).unwrap();
        let unrelated = rig.many(30);
        assert!(!results.iter().chain([&operand]).any(|handle| rig.is_parked(handle)));
        drop((resident, unrelated));
        rig.sleep();
        assert!(results.iter().chain([&operand]).all(|handle| rig.is_parked(handle)));
    }
}

#[test]
fn an_operation_reserves_all_of_its_results_at_once_or_asks_for_a_submission_first() {
    let rig = Rig::on(options(), config(Layout::Arena));
    drop(rig.many(3));
    rig.manager.synchronize().unwrap();
    let (early, made) = (Handle::new(), rig.manager.report().allocations);
    let first = Request::new(SIZE).handle(&early);
    let at_once = |second: u64| {
        rig.manager
            .prepare(&[], &[first, second.into()], &mut rig.queue.clone(), || Err(Error::Busy))
    };
    assert_eq!(at_once(5 * SIZE).err(), Some(Error::Busy));
    assert_eq!((early.has_memory(), rig.manager.report().allocations), (false, made));
    let (_, results) = at_once(SIZE).unwrap();
    assert_eq!((results.len(), results[0].id()), (2, early.id()));
}

#[test]
fn a_guard_does_not_keep_the_next_owner_of_a_freed_result_s_slot() {
    let rig = Rig::on(options(), config(Layout::Arena));
    let _resident = rig.manager.make_resident(&[], &mut rig.queue.clone()).unwrap();
    drop(rig.blank());
    let other = std::thread::scope(|scope| scope.spawn(|| rig.blank()).join().unwrap());
    rig.sleep();
    assert!(rig.is_parked(&other));
}

/// Loads until `Full`, and then makes each allocation resident, twice over in a random order.
fn load_and_use(layout: Layout, seed: u64) {
    let rng = &mut Rng::new(seed);
    let (budget, cap) = (rng.pick(&[100, 256, 1000]) * MIB, rng.pick(&[60, 256, 1000]) * MIB);
    let (largest, is_uniform) = (rng.pick(&[1, 4, 10, 25]) * MIB, rng.one_in(3));
    let storage = SimStorage::new();
    let [mut queue, fetch, copy_out] = [(); 3].map(|()| storage.queue());
    let config = Config::new().layout(layout).budget(budget).spill(cap);
    let mut manager = Manager::new(storage, config).unwrap();
    if rng.one_in(2) {
        manager = manager.with_spill_queues(fetch, copy_out).unwrap();
    }
    let mut all = Vec::new();
    let shortage = loop {
        let size = if is_uniform { largest } else { KIB + rng.below(largest - KIB) };
        match manager.reserve_moving(size, &mut queue) {
            Ok(handle) => all.push(handle),
            Err(Error::Full(shortage)) => break shortage,
            Err(other) => panic!("{other}"),
        }
        manager.resolve_for(&all[all.len() - 1], Access::Write).unwrap();
    };
    let case = format!("{layout}, seed {seed}");
    assert!(shortage.host_is_full, "{case}: {shortage}");
    assert!(
        shortage.live + 3 * largest + 8 * MIB + budget / 16 >= budget + cap,
        "{case}: {shortage}"
    );
    for _ in 0..2 * all.len() {
        let operand = (&all[rng.index(all.len())], rng.pick(&[Access::Read, Access::Overwrite]));
        let resident = manager.make_resident(&[operand], &mut queue);
        assert!(resident.is_ok(), "{case}: {}", resident.unwrap_err());
    }
    assert!(manager.report().peak_host_bytes <= cap);
}

#[test]
fn all_that_loads_can_be_made_resident() {
    for layout in [Layout::Arena, Layout::Compact] {
        (0..60).for_each(|seed| load_and_use(layout, seed));
    }
}

#[test]
fn the_same_holds_where_each_host_copy_has_pages_of_its_own() {
    let limits = options().limits(|limits| limits.plain_readback = false);
    let rig = Rig::on(limits, config(Layout::Compact).spill(40 * SIZE));
    let reserve = || rig.manager.reserve_moving(SIZE + KIB, &mut rig.queue.clone()).ok();
    let all: Vec<_> = std::iter::from_fn(reserve).map(|handle| rig.fill(handle)).collect();
    assert!(all.len() >= 26, "{}", all.len());
    all.iter().for_each(|handle| rig.touch(handle, Access::Write));
    all.iter().for_each(|handle| rig.assert_intact(handle));
}

#[test]
fn parking_is_the_default() {
    for (config, is_placed) in [(Config::new(), true), (Config::new().park(false), false)] {
        let storage = SimStorage::new();
        let queue = &mut storage.queue();
        let manager = Manager::new(storage, config.budget(100 * MIB)).unwrap();
        drop(manager.reserve_moving(60 * MIB, queue).unwrap());
        let _kept = manager.reserve_moving(45 * MIB, queue).unwrap();
        assert_eq!(manager.reserve_moving(45 * MIB, queue).is_ok(), is_placed);
    }
}

#[test]
fn the_default_layout_is_the_one_that_the_back_end_prefers() {
    let layout = |prefers_arena, config| {
        let options = options().limits(|limits| limits.prefers_arena = prefers_arena);
        Rig::on(options, config).manager.report().layout
    };
    assert_eq!(layout(false, Config::new()), Layout::Compact);
    assert_eq!(layout(true, Config::new()), Layout::Arena);
    assert_eq!(layout(true, Config::new().layout(Layout::Compact)), Layout::Compact);
}

/// A manager with room for `count` allocations of 1 KiB, and twice as many that have been written.
fn crowded(count: u64) -> (Manager<SimStorage>, SimQueue, Vec<Handle>) {
    let storage = SimStorage::new();
    let mut queue = storage.queue();
    let config = Config::new().layout(Layout::Arena).budget(count * KIB + 10 * MIB).spill(u64::MAX);
    let manager = Manager::new(storage, config).unwrap();
    let written = |_| {
        let handle = manager.reserve_moving(KIB, &mut queue).unwrap();
        manager.resolve_for(&handle, Access::Overwrite).unwrap();
        handle
    };
    let all = (0..2 * count).map(written).collect();
    (manager, queue, all)
}

/// The size of the next two tests, at which work that grows with its square takes many minutes.
const MANY: u64 = 100_000;

#[test]
fn an_operation_may_have_very_many_operands() {
    let (manager, mut queue, all) = crowded(MANY);
    let operands: Vec<_> = all.iter().step_by(2).map(|it| (it, Access::Read)).collect();
    assert!(manager.report().parked_bytes > MANY * KIB / 2);
    let _resident = manager.make_resident(&operands, &mut queue).unwrap();
    assert!(manager.report().fetched_bytes > MANY * KIB / 4);
    assert_eq!(manager.resolve_all(&operands).unwrap().len(), operands.len());
}

#[test]
fn a_guard_may_be_held_over_very_many_operations() {
    let (manager, mut queue, all) = crowded(MANY);
    let (kept, others) = all.split_at(MANY as usize / 2);
    let kept: Vec<_> = kept.iter().map(|it| (it, Access::Read)).collect();
    let _resident = manager.make_resident(&kept, &mut queue).unwrap();
    for operand in others.iter().take(MANY as usize) {
        drop(manager.make_resident(&[(operand, Access::Read)], &mut queue).unwrap());
        let temporary = manager.reserve_moving(KIB, &mut queue).unwrap();
        manager.resolve_for(&temporary, Access::Overwrite).unwrap();
    }
    assert!(manager.resolve_all(&kept).is_ok());
}
