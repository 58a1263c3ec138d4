//! Single waits and stamps, and what stream order lets the manager do without them.

use restow::storage::reorder::{Commands, Violation};
use restow::{
    Access, Config, Error, Handle, Layout, Lifetime, Memory, NewPages, PassLimits, Request,
};

use crate::rig::{KIB, MIB, Rig, own_bytes};

/// Four allocations, each with holes beside it, on an idle device.
fn fragmented(rig: &Rig) -> Vec<Handle> {
    let all: Vec<_> = (0..24).map(|_| rig.filled(300 * KIB)).collect();
    rig.manager.synchronize().unwrap();
    all.into_iter().skip(5).step_by(6).collect()
}

#[test]
fn a_freed_range_is_reused_at_once_on_its_stream_and_elsewhere_once_its_work_has_passed() {
    for &layout in Layout::ALL {
        let rig = Rig::new(Config::new().layout(layout));
        let (own, other) = (rig.lane(), rig.lane());
        let reserve = |lane: &crate::rig::Lane| {
            let handle = rig.manager.reserve(Request::new(16 * MIB).stream(&lane.stream)).unwrap();
            rig.run(lane, &handle, Access::Overwrite);
            (rig.manager.location(&handle).unwrap(), handle)
        };
        let first = reserve(&own).0;
        assert_eq!(reserve(&own).0, first);
        let (elsewhere, _kept) = reserve(&other);
        assert_ne!(elsewhere, first);
        while rig.device.step() {}
        assert_eq!(reserve(&other).0, first, "{layout}");
        assert_eq!(rig.device.host_waits(), 0);
    }
}

#[test]
fn a_request_waits_for_pending_frees_only_if_it_may() {
    for &layout in Layout::ALL {
        let rig = Rig::new(Config::new().layout(layout).budget(7 * MIB));
        let (lane, request) = (rig.lane(), Request::new(4 * MIB));
        rig.run(&lane, &rig.manager.reserve(request).unwrap(), Access::Overwrite);
        let Err(Error::Full(shortage)) = rig.manager.reserve(request) else { panic!("{layout}") };
        assert!(shortage.pending >= 4 * MIB && rig.device.host_waits() == 0);
        rig.manager.reserve(request.wait(true)).unwrap();
        assert_eq!(rig.device.host_waits(), 1);
    }
}

#[test]
fn readers_on_two_streams_do_not_wait_for_each_other() {
    let rig = Rig::new(Config::new());
    let (first, second, kept) = (rig.lane(), rig.lane(), rig.filled(8));
    rig.manager.synchronize().unwrap();
    rig.run(&first, &kept, Access::Read);
    for (access, waits) in [(Access::Read, 0), (Access::Write, 1)] {
        let mut batch = rig.manager.begin(&second.stream).unwrap();
        rig.work(&mut batch, &kept, access);
        let count = |all: &[_], _: &_| {
            assert_eq!(all.len(), waits);
            Err(restow::storage::StorageError::OutOfMemory)
        };
        assert!(rig.manager.submit(batch, count).is_err());
    }
}

#[test]
fn the_calls_that_say_they_block_leave_the_device_idle() {
    let layout = Layout::Arena;
    let calls: [fn(&mut Rig); 4] = [
        |rig| assert!(rig.manager.cleanup(&mut rig.queue).unwrap().finished),
        |rig| drop(rig.manager.begin_capture(NewPages::Allow, &mut rig.queue).unwrap()),
        |rig| drop(rig.manager.reserve_moving(6 * MIB, &mut rig.queue).unwrap()),
        |rig| {
            rig.manager.cleanup_pass(PassLimits::NONE, &mut rig.queue).unwrap();
            rig.manager.synchronize().unwrap();
        },
    ];
    for (index, call) in calls.into_iter().enumerate() {
        let mut rig = Rig::new(Config::new().layout(layout).budget(9 * MIB));
        let _kept = fragmented(&rig);
        call(&mut rig);
        assert!(rig.journal.moves() > 0, "{layout}, call {index}");
        assert_eq!((rig.device.pending(), rig.manager.report().pending_bytes), (0, 0));
    }
}

#[test]
fn a_cleanup_waits_to_release_what_a_stream_still_uses() {
    for &layout in Layout::ALL {
        let mut rig = Rig::new(Config::new().layout(layout));
        rig.run(&rig.lane(), &rig.manager.reserve(MIB).unwrap(), Access::Overwrite);
        rig.manager.cleanup(&mut rig.queue).unwrap();
        assert_eq!(rig.device.probe().usage().held_bytes, 0, "{layout}");
    }
}

#[test]
fn passes_compact_with_no_wait_on_the_host() {
    for layout in [Layout::Compact, Layout::Arena] {
        let mut rig = Rig::new(Config::new().layout(layout));
        let (kept, lane, waits) = (fragmented(&rig), rig.lane(), rig.device.host_waits());
        let finished = (0..40).any(|_| {
            kept.iter().for_each(|handle| rig.run(&lane, handle, Access::Read));
            let pass = rig.manager.cleanup_pass(PassLimits::bytes(MIB), &mut rig.queue).unwrap();
            while rig.device.step() {}
            pass.finished
        });
        rig.manager.poll().unwrap();
        assert!(finished && rig.manager.report().reserved_bytes <= 3 * MIB);
        assert_eq!(rig.device.host_waits(), waits);
    }
}

#[test]
fn a_recorded_move_is_cancelled_by_whatever_needs_the_allocation_to_stay() {
    type Intrusion = fn(&mut Rig, &Handle) -> Box<dyn std::any::Any>;
    let intrusions: [(Intrusion, bool); 7] = [
        (|rig, it| Box::new(rig.manager.write(it, 0, &own_bytes(it, 8), &mut rig.queue)), false),
        (|_, _| Box::new(()), true),
        (|rig, it| Box::new(rig.manager.resolve(it).unwrap()), false),
        (|rig, it| Box::new(rig.manager.bind(it).map(drop)), false),
        (|rig, it| Box::new(rig.manager.guard_page(it).unwrap()), false),
        (
            |rig, _| Box::new(rig.manager.begin_capture(NewPages::Allow, &mut rig.queue).unwrap()),
            false,
        ),
        (
            |rig, it| {
                let mut reading = rig.manager.begin(&rig.lane().stream).unwrap();
                rig.work(&mut reading, it, Access::Read);
                Box::new(reading)
            },
            false,
        ),
    ];
    for (index, (intrude, moves)) in intrusions.into_iter().enumerate() {
        let mut rig = Rig::new(Config::new().layout(Layout::Arena));
        let (kept, lane, mut commands) = (fragmented(&rig), rig.lane(), Commands::new());
        let (last, mut batch) = (&kept[3], rig.manager.begin(&lane.stream).unwrap());
        rig.manager.record_pass(PassLimits::NONE, &mut batch, &mut commands).unwrap();
        let (before, _held) = (rig.manager.location(last), intrude(&mut rig, last));
        rig.submit(&lane, batch, commands);
        assert_eq!(rig.manager.location(last) != before, moves, "intrusion {index}");
        kept.iter().for_each(|handle| rig.assert_intact(handle));
    }
}

#[test]
fn a_write_while_a_recorded_move_is_being_submitted_cancels_it_and_keeps_its_bytes() {
    for copy_is_first in [false, true] {
        let rig = Rig::new(Config::new().layout(Layout::Arena));
        let (kept, lane, mut commands) = (fragmented(&rig), rig.lane(), Commands::new());
        let (last, mut batch) = (&kept[3], rig.manager.begin(&lane.stream).unwrap());
        rig.manager.write(last, 0, &[0; 64], &mut rig.queue.clone()).unwrap();
        let source = rig.manager.resolve_for(last, Access::Read).unwrap();
        rig.manager.record_pass(PassLimits::NONE, &mut batch, &mut commands).unwrap();
        let write = || rig.manager.write(last, 0, &own_bytes(last, 64), &mut rig.queue.clone());
        let submitted = rig.manager.submit(batch, |waits, signal| {
            if !copy_is_first {
                write().unwrap();
            }
            rig.device.queue().execute(commands, waits, signal)?;
            if copy_is_first {
                write().unwrap();
            }
            Ok(())
        });
        submitted.unwrap();
        assert_eq!(rig.manager.resolve(last).unwrap(), source);
        kept.iter().for_each(|handle| rig.assert_intact(handle));
        // The only race is with the cancelled copy's read.
        let violations = rig.device.take_violations();
        let [Violation::Race { range }] = violations[..] else { panic!("{violations:?}") };
        assert_eq!((range.page, range.offset), (source.page, source.offset));
    }
}

#[test]
fn a_capture_that_forbids_pages_gets_held_room_and_staging_but_nothing_new() {
    for &layout in Layout::ALL {
        let mut rig = Rig::new(Config::new().layout(layout).staging_cap(32 * KIB));
        drop(rig.manager.reserve(MIB).unwrap());
        let recording = rig.manager.begin_capture(NewPages::Forbid, &mut rig.queue).unwrap();
        let driver_bytes = rig.manager.report().driver_bytes;
        rig.assert_intact(&rig.filled(MIB));
        let refusal = rig.manager.reserve_moving(9 * MIB, &mut rig.queue);
        assert!(matches!(refusal, Err(Error::Full(shortage)) if shortage.new_pages_forbidden));
        assert_eq!(rig.manager.report().driver_bytes, driver_bytes);
        drop(recording);
        rig.manager.reserve(9 * MIB).unwrap();
    }
}

#[test]
fn the_host_is_never_given_memory_that_a_stream_still_reads() {
    let rig = Rig::new(Config::new());
    let lane = rig.lane();
    let request = Request::new(KIB).memory(Memory::Uniform).stream(&lane.stream);
    rig.run(&lane, &rig.filled(request), Access::Read);
    assert!(rig.manager.map_mut(&rig.manager.reserve(request).unwrap()).is_ok());
}

#[test]
fn poison_fills_what_a_move_vacated_and_never_fails_a_call() {
    let config = Config::new().layout(Layout::Arena).poison(true);
    let mut rig = Rig::new(config.clone());
    let kept = fragmented(&rig);
    let stale = rig.manager.resolve(&kept[3]).unwrap();
    drop(rig.manager.begin_capture(NewPages::Allow, &mut rig.queue).unwrap());
    let range = restow::storage::StorageRange::new(stale.page, stale.offset, stale.size);
    assert!(rig.device.peek(range).unwrap().iter().all(|&byte| byte == restow::POISON));

    let options = restow::storage::reorder::Options::new();
    let mut rig = Rig::on(options.limits(|limits| limits.max_driver_allocations = 1), config);
    drop(rig.manager.reserve(KIB).unwrap());
    assert!(rig.manager.cleanup(&mut rig.queue).unwrap().finished);
}

#[test]
fn a_cleanup_that_can_release_nothing_still_waits_for_its_copies() {
    let mut rig = Rig::new(Config::new().layout(Layout::Arena));
    let kept = fragmented(&rig);
    rig.manager.cleanup_pass(PassLimits::bytes(0), &mut rig.queue).unwrap();
    let _end = rig.manager.bind(&kept[3]).unwrap();
    assert!(rig.manager.cleanup(&mut rig.queue).unwrap().moves > 0);
    assert_eq!(rig.device.pending(), 0);
}

#[test]
fn a_request_with_no_stream_is_given_a_streams_freed_range_only_once_that_work_has_run() {
    let mut rig = Rig::new(Config::new().budget(7 * MIB));
    rig.run(&rig.lane(), &rig.manager.reserve(4 * MIB).unwrap(), Access::Overwrite);
    let _heir = rig.manager.reserve_moving(4 * MIB, &mut rig.queue).unwrap();
    assert_eq!(rig.device.pending(), 0);
}

#[test]
fn a_request_that_may_wait_lets_retiring_pages_go_before_it_takes_another() {
    let rig = Rig::new(Config::new());
    let request = Request::new(4 * MIB).lifetime(Lifetime::Dedicated).wait(true);
    rig.run(&rig.lane(), &rig.manager.reserve(request).unwrap(), Access::Overwrite);
    rig.manager.reserve(request).unwrap();
    assert_eq!(rig.manager.report().peak_reserved_bytes, 4 * MIB);
}

#[test]
fn a_request_polls_for_the_range_that_it_would_like() {
    let rig = Rig::new(Config::new());
    let freed = rig.manager.reserve(KIB).unwrap();
    let place = rig.manager.location(&freed);
    rig.run(&rig.lane(), &freed, Access::Overwrite);
    drop(freed);
    assert!(rig.device.step());
    assert_eq!(rig.manager.location(&rig.manager.reserve(KIB).unwrap()), place);
}

#[test]
fn a_capture_works_in_place_only_on_what_it_produces_and_nobody_else_owns() {
    let mut rig = Rig::new(Config::new());
    let (input, produced) = (rig.filled(8), rig.manager.reserve(8).unwrap());
    let mut recording = rig.manager.begin_capture(NewPages::Allow, &mut rig.queue).unwrap();
    rig.manager.resolve_captured(&mut recording, &input, Access::Read).unwrap();
    rig.manager.resolve_captured(&mut recording, &produced, Access::Overwrite).unwrap();
    assert!(!recording.can_mut(&input) && recording.can_mut(&produced) && !produced.can_mut());
    let binding = rig.manager.bind(&produced).unwrap();
    assert!(!recording.can_mut(&produced));
    drop(binding);
    let _clone = produced.clone();
    assert!(!recording.can_mut(&produced));
}

#[test]
fn one_staging_pool_gets_the_others_page_even_if_its_work_ends_in_mid_request() {
    let rig = Rig::new(Config::new().layout(Layout::Arena).staging_cap(32 * KIB));
    let written = rig.filled(8);
    assert!(rig.manager.reserve(Request::new(20 << 10).memory(Memory::Upload)).is_err());
    drop(written);
    // Shrinking the arena waits for the upload, after its page was found to be in use.
    rig.manager.reserve(Request::new(20 << 10).memory(Memory::Readback).wait(true)).unwrap();
}
