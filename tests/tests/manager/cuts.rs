//! What a lowered budget costs a manager that spills, in bytes that leave and bytes that move.

use std::ops::RangeInclusive;

use restow::storage::CopyQueue;
use restow::storage::sim::{SimQueue, SimStorage};
use restow::{Access, Config, Handle, Layout, Manager};
use restow_tests::Rng;

use crate::rig::{GIB, KIB, MIB, Rig};
use crate::spilling::{SIZE, config, options};

/// A manager that spills, filled to its budget with allocations of `sizes` that were each written.
fn filled(
    layout: Layout,
    budget: u64,
    sizes: RangeInclusive<u64>,
    rng: &mut Rng,
) -> (Manager<SimStorage>, SimQueue, Vec<Handle>) {
    let storage = SimStorage::new();
    let (mut queue, mut all) = (storage.queue(), Vec::new());
    let config = Config::new().layout(layout).budget(budget).spill(u64::MAX);
    let manager = Manager::new(storage, config).unwrap();
    while manager.report().live_bytes + 2 * sizes.end() < budget {
        let size = sizes.start() + rng.below(sizes.end() - sizes.start() + 1);
        all.push(manager.reserve_moving(size, &mut queue).unwrap());
        manager.resolve_for(all.last().unwrap(), Access::Overwrite).unwrap();
    }
    (manager, queue, all)
}

#[test]
fn ten_small_cuts_move_and_spill_little_more_than_goes_back() {
    let sizes =
        [16 * MIB..=16 * MIB, 8 * MIB..=32 * MIB, 4 * KIB..=200 * MIB, 100 * MIB..=400 * MIB];
    for layout in [Layout::Arena, Layout::Compact] {
        for (seed, sizes) in (0..).zip(sizes.iter().cycle().take(8)) {
            let (rng, mut budget) = (&mut Rng::new(seed), [64 * GIB, 24 * GIB][seed as usize / 4]);
            let (manager, mut queue, all) = filled(layout, budget, sizes.clone(), rng);
            let before = manager.report();
            for _ in 0..10 {
                budget -= budget / 200;
                manager.set_budget(Some(budget)).unwrap();
                let operand = &all[rng.index(all.len())];
                drop(manager.make_resident(&[(operand, Access::Read)], &mut queue).unwrap());
                assert!(manager.report().reserved_bytes <= budget, "{}", manager.report());
            }
            let after = manager.report();
            let given_back = before.reserved_bytes - after.reserved_bytes;
            let moved = after.moved_bytes - before.moved_bytes;
            let name = format!("{layout}, {sizes:?}: {given_back} back, {moved} moved, {after}");
            assert!(moved <= 8 * given_back && after.parked_bytes <= 2 * given_back, "{name}");
        }
    }
}

#[test]
fn a_cut_that_an_arenas_end_blocks_costs_only_the_cut_and_is_met_once_the_end_is_free() {
    let cases = [(4 * GIB, 16 * MIB, 200 * MIB), (64 * GIB, 16 * MIB, GIB), (GIB, MIB, 90 * MIB)];
    for ((full, size, cut), is_bound) in cases.into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let (manager, mut queue, all) = filled(Layout::Arena, full, size..=size, &mut Rng::new(0));
        let stream = manager.stream(SimStorage::new().queue().timeline().clone()).unwrap();
        let (last, budget) = (all.last().unwrap(), manager.report().live_bytes - cut);
        let mut batch = manager.begin(&stream).unwrap();
        let binding = is_bound.then(|| manager.bind(last).unwrap());
        if !is_bound {
            manager.resolve_in(&mut batch, last, Access::Read).unwrap();
        }
        manager.set_budget(Some(budget)).unwrap();
        let mut operate = || {
            drop(manager.make_resident(&[(last, Access::Read)], &mut queue).unwrap());
            manager.report()
        };
        // The policy keeps 0.5% and 8 MiB free, and allocations leave whole.
        let most = cut + full / 200 + 8 * MIB + size;
        for _ in 0..5 {
            let report = operate();
            assert!(report.reserved_bytes > budget, "{report}");
            assert!(report.spilled_bytes <= most && report.moved_bytes == 0, "{report}");
        }
        drop((batch, binding));
        let report = operate();
        assert!(report.reserved_bytes <= budget, "{report}");
        assert!(report.spilled_bytes <= most && report.moved_bytes <= 2 * most, "{report}");
    }
}

#[test]
fn a_cut_that_a_batch_blocked_is_met_after_its_submission_and_loses_nothing() {
    let rig = Rig::on(options(), config(Layout::Arena).budget(120 * SIZE));
    let (all, lane) = (rig.many(100), rig.lane());
    let last = all.iter().max_by_key(|it| rig.manager.location(it).unwrap().offset).unwrap();
    let mut batch = rig.manager.begin(&lane.stream).unwrap();
    let commands = rig.work(&mut batch, last, Access::Read);
    rig.manager.set_budget(Some(90 * SIZE)).unwrap();
    rig.touch(last, Access::Read);
    assert!(rig.manager.report().reserved_bytes >= 100 * SIZE);
    rig.submit(&lane, batch, commands);
    rig.touch(last, Access::Read);
    let report = rig.manager.report();
    assert!(report.reserved_bytes <= 90 * SIZE && report.parked_bytes <= 25 * SIZE, "{report}");
    all.iter().for_each(|handle| rig.assert_intact(handle));
}

#[test]
fn bindings_that_come_and_go_cost_nothing_while_another_blocks_a_cut() {
    let (manager, mut queue, all) = filled(Layout::Arena, 4 * GIB, MIB..=MIB, &mut Rng::new(0));
    let _in_the_way = manager.bind(all.last().unwrap()).unwrap();
    manager.set_budget(Some(3 * GIB)).unwrap();
    drop(manager.make_resident(&[], &mut queue).unwrap());
    let before = manager.report();
    for handle in &all[1500..2000] {
        drop(manager.bind(handle).unwrap());
        assert!(manager.try_make_resident(&[(handle, Access::Read)]).unwrap().is_some());
    }
    let after = manager.report();
    assert_eq!(
        (after.spilled_bytes, after.moved_bytes),
        (before.spilled_bytes, before.moved_bytes)
    );
}
