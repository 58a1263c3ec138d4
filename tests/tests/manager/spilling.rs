//! Spilling: what leaves, what stays, what it costs, and the races that it must not have.

use restow::storage::reorder::{Commands, Options};
use restow::storage::{ArenaLimits, Wait};
use restow::{Access, Config, Error, Handle, Hint, Layout, Lifetime, Manager, NewPages, Request};

use crate::rig::{KIB, MIB, Rig, own_bytes};

pub(crate) const SIZE: u64 = 64 * KIB;
/// Room for eight allocations, and the margin.
pub(crate) const BUDGET: u64 = 10 * SIZE;

pub(crate) fn options() -> Options {
    Options::new().limits(|limits| {
        (limits.min_page_size, limits.arena) = (4 * KIB, Some(ArenaLimits::new(4 * KIB, 64 * MIB)));
    })
}

pub(crate) fn config(layout: Layout) -> Config {
    Config::new().layout(layout).budget(BUDGET).spill(64 * MIB)
}

/// Each layout, with and without queues for spilling.
pub(crate) fn rigs() -> impl Iterator<Item = Rig> {
    let both = |layout| [false, true].map(|ahead| Rig::with(options(), config(layout), ahead));
    [Layout::Compact, Layout::Arena].into_iter().flat_map(both)
}

impl Rig {
    pub(crate) fn blank(&self) -> Handle {
        self.manager.reserve_moving(SIZE, &mut self.queue.clone()).unwrap()
    }

    pub(crate) fn many(&self, count: usize) -> Vec<Handle> {
        (0..count).map(|_| self.fill(self.blank())).collect()
    }

    pub(crate) fn touch(&self, handle: &Handle, access: Access) {
        drop(self.manager.make_resident(&[(handle, access)], &mut self.queue.clone()).unwrap());
    }

    pub(crate) fn is_parked(&self, handle: &Handle) -> bool {
        self.manager.location(handle) == Err(Error::Parked)
    }

    /// The bytes copied to the host and back so far.
    pub(crate) fn traffic(&self) -> (u64, u64) {
        let report = self.manager.report();
        (report.spilled_bytes, report.fetched_bytes)
    }

    pub(crate) fn sleep(&self) {
        self.manager.sleep(&mut self.queue.clone()).unwrap();
    }
}

#[test]
fn three_times_the_budget_is_worked_on_and_weights_are_copied_out_once() {
    for rig in rigs() {
        let (weights, lane) = (rig.many(30), rig.lane());
        for weight in weights.iter().cycle().take(150) {
            rig.touch(weight, Access::Read);
            rig.run(&lane, weight, Access::Read);
        }
        assert!(rig.manager.report().peak_reserved_bytes <= BUDGET);
        assert!(rig.traffic().0 <= 30 * SIZE);
        // Sending away what was used longest ago would fetch at every use.
        assert!(rig.traffic().1 <= 132 * SIZE, "{} fetches", rig.traffic().1 / SIZE);
    }
}

#[test]
fn a_workload_that_fits_never_touches_the_host() {
    let rig = Rig::with(options(), config(Layout::Arena), true);
    let all = rig.many(9);
    all.iter().cycle().take(40).for_each(|handle| rig.touch(handle, Access::Write));
    assert_eq!((rig.traffic(), rig.manager.report().peak_host_bytes), ((0, 0), 0));
}

#[test]
fn with_queues_of_its_own_it_fetches_before_an_operation_asks() {
    // The queues are the back end's, or are given to the manager, or both.
    for (are_offered, are_given) in [(false, false), (true, false), (false, true), (true, true)] {
        let options = if are_offered { options().spill_queues() } else { options() };
        let rig = Rig::with(options, config(Layout::Arena).budget(4 * BUDGET), are_given);
        let (least, most) = if are_offered || are_given { (60, 64) } else { (0, 0) };
        let weights = rig.many(64);
        weights.iter().cycle().take(192).for_each(|weight| rig.touch(weight, Access::Read));
        let (mut ready, fetched) = (0, rig.traffic().1);
        for weight in &weights {
            ready += u64::from(!rig.is_parked(weight));
            rig.touch(weight, Access::Read);
        }
        let fetches = (rig.traffic().1 - fetched) / SIZE;
        let early = ready + fetches - 64;
        assert!(fetches >= 24 && (least..=most).contains(&(early * 64 / fetches)), "{early}");
    }
}

#[test]
fn what_was_never_written_or_is_about_to_be_overwritten_is_not_copied() {
    for rig in rigs() {
        let (blank, written) = (rig.blank(), rig.fill(rig.blank()));
        rig.sleep();
        rig.touch(&blank, Access::Write);
        rig.touch(&written, Access::Overwrite);
        assert_eq!(rig.traffic(), (SIZE, 0));
    }
}

#[test]
fn an_operation_that_fails_has_overwritten_nothing() {
    for rig in rigs() {
        let all = rig.many(12);
        rig.sleep();
        let operands: Vec<_> = all.iter().map(|handle| (handle, Access::Overwrite)).collect();
        let before = rig.traffic();
        let Err(Error::Full(shortage)) =
            rig.manager.make_resident(&operands, &mut rig.queue.clone())
        else {
            panic!("twelve cannot fit");
        };
        assert_eq!((shortage.asked, shortage.budget), (12 * SIZE, Some(BUDGET)));
        assert_eq!(rig.traffic(), before);
        all.iter().for_each(|handle| rig.assert_intact(handle));
    }
}

#[test]
fn what_is_bound_captured_in_an_open_batch_or_an_operand_stays() {
    for rig in rigs() {
        let (held, lane, queue) = (rig.many(4), rig.lane(), &mut rig.queue.clone());
        let _binding = rig.manager.bind(&held[0]).unwrap();
        let mut recording = rig.manager.begin_capture(NewPages::Allow, queue).unwrap();
        rig.manager.resolve_captured(&mut recording, &held[1], Access::Read).unwrap();
        let _capture = recording.finish();
        let mut batch = rig.manager.begin(&lane.stream).unwrap();
        let commands = rig.work(&mut batch, &held[2], Access::Read);
        let resident = rig.manager.make_resident(&[(&held[3], Access::Read)], queue).unwrap();
        let result = rig.blank();

        let others = std::thread::scope(|scope| scope.spawn(|| rig.many(20)).join().unwrap());
        assert!(!held.iter().chain([&result]).any(|handle| rig.is_parked(handle)));
        assert!(others.iter().any(|handle| rig.is_parked(handle)));
        rig.submit(&lane, batch, commands);
        drop(resident);
        rig.sleep();
        assert_eq!(
            held.iter().map(|it| rig.is_parked(it)).collect::<Vec<_>>(),
            [false, false, true, true]
        );
    }
}

#[test]
fn a_parked_allocation_is_read_and_written_but_not_resolved() {
    let rig = Rig::on(Options::new(), Config::new().spill(1 << 30));
    // It lies in three pieces, and the write crosses from one to the next.
    let (size, at) = (33 * MIB, 16 * MIB - 3);
    let (handle, queue) = (rig.filled(size), &mut rig.queue.clone());
    rig.sleep();
    assert_eq!(rig.manager.resolve(&handle).err(), Some(Error::Parked));
    assert_eq!(rig.manager.bind(&handle).err(), Some(Error::Parked));
    assert!(rig.manager.try_make_resident(&[(&handle, Access::Read)]).unwrap().is_none());
    rig.manager.write(&handle, at, &[7; 6], queue).unwrap();

    let (mut expected, mut found) = (own_bytes(&handle, size), vec![0; size as usize]);
    expected[at as usize..][..6].fill(7);
    for _ in ["parked", "back"] {
        rig.manager.read(&handle, 0, &mut found, queue).unwrap();
        assert!(found == expected);
        rig.touch(&handle, Access::Read);
    }
}

#[test]
fn work_without_a_stream_has_finished_before_its_bytes_are_copied_out() {
    for rig in rigs() {
        let handle = rig.blank();
        let at = rig.manager.resolve_for(&handle, Access::Write).unwrap();
        let mut commands = Commands::new();
        commands.write(at.page, at.offset, own_bytes(&handle, SIZE));
        rig.queue
            .execute(commands, &[], &Wait { timeline: rig.device.timeline(), value: 1 })
            .unwrap();
        rig.sleep();
        rig.assert_intact(&handle);
    }
}

#[test]
fn what_leaves_without_a_copy_keeps_its_range_until_work_without_a_stream_has_read_it() {
    for rig in rigs() {
        let (all, lane) = (rig.many(8), rig.lane());
        rig.sleep();
        all.iter().for_each(|handle| rig.touch(handle, Access::Read));
        let (mut commands, spilled) = (Commands::new(), rig.traffic().0);
        for handle in &all {
            let at = rig.manager.resolve_for(handle, Access::Read).unwrap();
            commands.expect(at.page, at.offset, own_bytes(handle, SIZE));
        }
        rig.queue
            .execute(commands, &[], &Wait { timeline: rig.device.timeline(), value: 1 })
            .unwrap();
        let request = Request::new(4 * SIZE).stream(&lane.stream);
        let next = rig.manager.reserve_moving(request, &mut rig.queue.clone()).unwrap();
        rig.run(&lane, &next, Access::Overwrite);
        assert!(all.iter().any(|handle| rig.is_parked(handle)));
        assert_eq!(rig.traffic().0, spilled);
    }
}

#[test]
fn an_address_that_was_given_to_keep_may_be_written_at_any_time() {
    for rig in rigs() {
        let handle = rig.blank();
        let at = rig.manager.resolve(&handle).unwrap();
        // It is next to leave, so it would be saved ahead if that were sound.
        let others = rig.many(1);
        rig.manager.hint(&others[0], Hint::Cold).unwrap();
        let _more = rig.many(7);
        assert!(!rig.is_parked(&handle));
        let at = if rig.manager.moved_since(at.generation).unwrap().contains(&handle.id()) {
            rig.manager.resolve(&handle).unwrap()
        } else {
            at
        };
        let mut commands = Commands::new();
        commands.write(at.page, at.offset, own_bytes(&handle, SIZE));
        rig.queue
            .execute(commands, &[], &Wait { timeline: rig.device.timeline(), value: 1 })
            .unwrap();
        rig.sleep();
        rig.assert_intact(&handle);
    }
}

#[test]
fn an_allocation_may_be_freed_while_it_is_being_fetched() {
    for rig in rigs() {
        let freed = rig.fill(rig.blank());
        rig.sleep();
        rig.touch(&freed, Access::Read);
        assert!(rig.device.pending() > 0);
        drop(freed);
        // These take its block on the device, and its copy's place on the host.
        rig.many(20).iter().for_each(|handle| rig.assert_intact(handle));
    }
}

#[test]
fn hints_choose_what_leaves() {
    for rig in rigs() {
        let all = rig.many(8);
        rig.manager.hint(&all[5], Hint::Cold).unwrap();
        rig.manager.hint(&all[0], Hint::Soon).unwrap();
        let mut more = Vec::new();
        while rig.traffic().0 == 0 {
            more.push(rig.fill(rig.blank()));
        }
        assert!(rig.is_parked(&all[5]));
    }
}

#[test]
fn what_is_needed_soon_comes_back_at_once_and_stays_until_it_is_used() {
    let rig = Rig::with(options(), config(Layout::Arena), true);
    let all = rig.many(40);
    assert!(rig.is_parked(&all[0]));
    rig.manager.hint(&all[0], Hint::Soon).unwrap();
    // Nothing leaves for it that may be due as soon.
    (0..40).for_each(|_| rig.touch(&all[39], Access::Read));
    assert!(!rig.is_parked(&all[0]));
    let _more = rig.many(40);
    assert!(!rig.is_parked(&all[0]));
    rig.touch(&all[0], Access::Read);
    let _more = rig.many(400);
    assert!(rig.is_parked(&all[0]));
}

#[test]
fn a_mapping_for_reading_keeps_the_host_copy_good() {
    let storage = restow::storage::host::HostStorage::new();
    let queue = &mut storage.queue();
    let manager = Manager::new(storage, Config::new().spill(64 * MIB)).unwrap();
    let handle = manager.reserve(SIZE).unwrap();
    manager.write(&handle, 0, &[1], queue).unwrap();
    let mut sleep_and_wake = || {
        manager.sleep(queue).and_then(|_| manager.wake(queue)).unwrap();
        manager.report().spilled_bytes
    };
    assert_eq!(sleep_and_wake(), SIZE);
    assert_eq!(manager.map(&handle).unwrap()[0], 1);
    assert_eq!(sleep_and_wake(), SIZE);
    manager.map_mut(&handle).unwrap()[0] = 2;
    assert_eq!(sleep_and_wake(), 2 * SIZE);
    assert_eq!(manager.map(&handle).unwrap()[0], 2);
}

#[test]
fn a_cleanup_returns_the_host_memory_of_what_was_written_since_it_came_back() {
    for rig in rigs() {
        let (all, queue) = (rig.many(4), &mut rig.queue.clone());
        rig.sleep();
        all.iter().for_each(|handle| rig.touch(handle, Access::Write));
        rig.manager.synchronize().unwrap();
        rig.manager.cleanup(queue).unwrap();
        assert_eq!(rig.manager.report().host_bytes, 0);
        all.iter().for_each(|handle| rig.assert_intact(handle));
    }
}

#[test]
fn a_lowered_budget_that_a_binding_stood_in_the_way_of_is_met_once_that_is_gone() {
    let rig = Rig::on(options(), config(Layout::Arena));
    let all = rig.many(8);
    let bindings: Vec<_> = all.iter().map(|handle| rig.manager.bind(handle).unwrap()).collect();
    rig.manager.set_budget(Some(BUDGET / 2)).unwrap();
    rig.touch(&all[0], Access::Read);
    assert!(rig.manager.report().reserved_bytes >= 8 * SIZE);
    drop(bindings);
    rig.touch(&all[0], Access::Read);
    assert!(rig.manager.report().reserved_bytes <= BUDGET / 2);
}

#[test]
fn a_budget_that_one_binding_blocks_is_not_tried_again_whenever_another_ends() {
    let rig = Rig::on(options(), config(Layout::Arena));
    let all = rig.many(8);
    let last =
        all.iter().max_by_key(|it| rig.manager.resolve_for(it, Access::Read).unwrap().offset);
    let _in_the_way = rig.manager.bind(last.unwrap()).unwrap();
    rig.manager.set_budget(Some(BUDGET / 2)).unwrap();
    rig.touch(&all[0], Access::Read);
    let before = rig.traffic();
    for handle in all[..2].iter().cycle().take(20) {
        rig.touch(handle, Access::Read);
        drop(rig.manager.bind(handle).unwrap());
    }
    assert!(rig.manager.report().reserved_bytes > BUDGET / 2);
    assert_eq!(rig.traffic(), before);
}

#[test]
fn a_refusal_speaks_of_waiting_only_if_that_could_help() {
    let rig = Rig::on(options(), config(Layout::Arena));
    let (kept, freed, lane) = (rig.many(4), rig.blank(), rig.lane());
    rig.run(&lane, &freed, Access::Overwrite);
    drop(freed);
    let Err(Error::Full(shortage)) = rig.manager.reserve(7 * SIZE) else { panic!("it cannot fit") };
    assert!(shortage.pending > 0 && shortage.live == kept.len() as u64 * SIZE);
    assert!(!shortage.to_string().contains("catches up"), "{shortage}");
    let Err(Error::Full(shortage)) = rig.manager.reserve(6 * SIZE) else { panic!("it must wait") };
    assert!(shortage.to_string().contains("catches up"), "{shortage}");
}

#[test]
fn sleep_gives_back_all_device_memory_and_wake_brings_every_byte_back() {
    for rig in rigs() {
        let mut all = rig.many(3);
        let lasting = [Lifetime::Persistent, Lifetime::Dedicated];
        all.extend(lasting.map(|lifetime| {
            let request = Request::new(SIZE).lifetime(lifetime);
            rig.fill(rig.manager.reserve_moving(request, &mut rig.queue.clone()).unwrap())
        }));
        rig.sleep();
        let report = rig.manager.report();
        assert_eq!((report.reserved_bytes, report.parked_bytes), (0, 5 * SIZE));
        assert_eq!(rig.device.probe().usage().held_bytes, report.host_bytes);
        rig.manager.wake(&mut rig.queue.clone()).unwrap();
        assert_eq!(rig.manager.report().parked_bytes, 0);
        all.iter().for_each(|handle| rig.assert_intact(handle));
    }
}

#[test]
fn a_budget_that_is_lowered_spills_the_difference() {
    for rig in rigs() {
        let all = rig.many(8);
        rig.manager.set_budget(Some(BUDGET / 2)).unwrap();
        rig.touch(&all[7], Access::Read);
        let report = rig.manager.report();
        assert!(report.reserved_bytes <= BUDGET / 2 && report.parked_bytes <= 6 * SIZE, "{report}");
        all.iter().for_each(|handle| rig.assert_intact(handle));
    }
}

#[test]
fn a_full_host_is_named_with_its_figures_and_loses_nothing() {
    for layout in [Layout::Compact, Layout::Arena] {
        let rig = Rig::on(options(), config(layout).spill(4 * SIZE));
        let mut all = Vec::new();
        let shortage = loop {
            match rig.manager.reserve_moving(SIZE, &mut rig.queue.clone()) {
                Ok(handle) => all.push(rig.fill(handle)),
                Err(Error::Full(shortage)) => break shortage,
                Err(other) => panic!("{other}"),
            }
        };
        assert!(all.len() >= 10 && shortage.host_is_full, "{shortage}");
        assert_eq!(shortage.host_cap, Some(4 * SIZE));
        assert_eq!(shortage.host_reserved, rig.manager.report().host_bytes);
        assert!(shortage.to_string().contains("the host has no room for more, with "));
        assert!(matches!(rig.manager.sleep(&mut rig.queue.clone()), Err(Error::Full(_))));
        all.iter().for_each(|handle| rig.assert_intact(handle));
    }
}

#[test]
fn a_lost_device_is_reported_and_nothing_hangs() {
    for rig in rigs() {
        let all = rig.many(20);
        rig.touch(&all[0], Access::Read);
        rig.device.lose();
        let queue = &mut rig.queue.clone();
        assert_eq!(rig.manager.sleep(queue), Err(Error::DeviceLost));
        let fetched = rig.manager.make_resident(&[(&all[1], Access::Read)], queue);
        assert_eq!(fetched.err(), Some(Error::DeviceLost));
        assert_eq!(rig.manager.read(&all[1], 0, &mut [0; 4], queue), Err(Error::DeviceLost));
    }
}

#[test]
fn settings_that_cannot_spill_are_refused() {
    let storage = restow::storage::sim::SimStorage::new;
    let adaptive = Manager::new(storage(), config(Layout::Adaptive));
    assert!(matches!(adaptive, Err(Error::Invalid(_))));
    let stable = Manager::new(storage(), Config::new().layout(Layout::Stable)).unwrap();
    assert!(matches!(stable.sleep(&mut storage().queue()), Err(Error::Invalid(_))));
}

#[test]
fn operations_are_free_again_once_everything_fits() {
    for rig in rigs() {
        rig.manager.clear_event_hook();
        let overflow = |count| {
            let mut all = rig.many(count);
            assert!(rig.manager.follows_operations());
            // The first has been to the host and back, and the policy has to choose it again later.
            all.truncate(1);
            rig.touch(&all[0], Access::Read);
            all
        };
        rig.manager.cleanup(&mut rig.queue.clone()).unwrap();
        assert!(!rig.manager.follows_operations());

        let kept = overflow(16);
        let churn = |count| (0..count).for_each(|_| drop(rig.blank()));
        churn(1000);
        assert!(rig.manager.follows_operations());
        churn(1 << 16);
        assert!(!rig.manager.follows_operations());

        let crowd = rig.many(16);
        crowd.iter().cycle().take(64).for_each(|it| rig.touch(it, Access::Read));
        assert_eq!(rig.manager.location(&kept[0]), Err(Error::Parked));
        rig.manager.set_budget(Some(BUDGET + SIZE)).unwrap();
        assert!(rig.manager.follows_operations());
        drop((kept, crowd));
        rig.manager.set_budget(Some(BUDGET + 2 * SIZE)).unwrap();
        assert!(!rig.manager.follows_operations());

        let kept = overflow(16);
        rig.manager.hint(&kept[0], Hint::Cold).unwrap();
        rig.manager.set_budget(None).unwrap();
        assert!(rig.manager.follows_operations());
    }
}
