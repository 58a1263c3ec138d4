//! Sleep: with captures, with no spilling, and what it says of the memory that must stay.

use restow::storage::packing::Contents;
use restow::storage::reorder::Commands;
use restow::{Access, Asleep, Capture, Config, Error, Handle, Layout, Memory, NewPages, Request};
use restow_tests::Rng;

use crate::rig::{KIB, Rig, own_bytes};
use crate::spilling::{SIZE, config, options};

/// A capture that reads `handles`, and makes the commands that check their bytes at the captured addresses.
fn capture(rig: &Rig, handles: &[&Handle]) -> (Capture, impl Fn() -> Commands + use<>) {
    let mut recording = rig.manager.begin_capture(NewPages::Allow, &mut rig.queue.clone()).unwrap();
    let mut place = |handle| rig.manager.resolve_captured(&mut recording, handle, Access::Read);
    let reads: Vec<_> =
        handles.iter().map(|it| (place(it).unwrap(), own_bytes(it, SIZE))).collect();
    let commands = move || {
        let mut commands = Commands::new();
        reads.iter().for_each(|(at, bytes)| commands.expect(at.page, at.offset, bytes.clone()));
        commands
    };
    (recording.finish(), commands)
}

fn sleep(rig: &Rig) -> Asleep {
    rig.manager.sleep(&mut rig.queue.clone()).unwrap()
}

fn arenas() -> [Rig; 3] {
    let plain = Config::new().layout(Layout::Arena);
    [(plain.clone(), false), (plain.poison(true), false), (config(Layout::Arena), true)]
        .map(|(config, works_ahead)| Rig::with(options(), config, works_ahead))
}

#[test]
fn an_arena_with_a_capture_gives_all_back_and_its_addresses_are_good_after_waking() {
    for rig in arenas() {
        let (all, lane, queue) = (rig.many(6), rig.lane(), &mut rig.queue.clone());
        let (first, commands) = capture(&rig, &[&all[1], &all[4]]);
        let _second = capture(&rig, &[&all[4]]);
        for reserves_meanwhile in [false, true] {
            assert_eq!([sleep(&rig), sleep(&rig)], [Asleep::default(); 2]);
            let report = rig.manager.report();
            assert_eq!((report.reserved_bytes, report.parked_bytes), (0, 6 * SIZE));
            let held = rig.device.probe().usage().held_bytes;
            assert_eq!(held, report.host_bytes + report.staging.reserved_bytes);

            let mut batch = rig.manager.begin(&lane.stream).unwrap();
            assert_eq!(rig.manager.replay(&mut batch, &first), Err(Error::Parked));
            all.iter().for_each(|handle| rig.assert_intact(handle));
            let _other = reserves_meanwhile.then(|| rig.filled(SIZE));
            if reserves_meanwhile {
                // That woke the arena, and not the captured allocations.
                drop(batch);
                assert_eq!(sleep(&rig), Asleep::default());
                batch = rig.manager.begin(&lane.stream).unwrap();
            }
            rig.manager.wake(queue).unwrap();
            rig.manager.replay(&mut batch, &first).unwrap();
            rig.submit(&lane, batch, commands());
            all.iter().for_each(|handle| rig.run(&lane, handle, Access::Read));
        }
    }
}

#[test]
fn a_capture_may_be_dropped_during_a_sleep() {
    for rig in arenas() {
        let mut all = rig.many(4);
        let (capture, _) = capture(&rig, &[&all[2], &all[3]]);
        sleep(&rig);
        drop((all.pop(), capture));
        rig.manager.wake(&mut rig.queue.clone()).unwrap();
        all.iter().for_each(|handle| rig.assert_intact(handle));
        drop(all);
        rig.manager.cleanup(&mut rig.queue.clone()).unwrap();
        assert_eq!(rig.manager.report().reserved_bytes, 0);
    }
}

#[test]
fn a_wake_with_no_room_for_a_capture_s_arena_loses_nothing() {
    for rig in arenas() {
        let (all, queue) = (rig.many(4), &mut rig.queue.clone());
        let _capture = capture(&rig, &[&all[3]]);
        sleep(&rig);
        rig.manager.set_budget(Some(2 * SIZE)).unwrap();
        assert!(matches!(rig.manager.wake(queue), Err(Error::Full(_))));
        rig.manager.set_budget(None).unwrap();
        rig.manager.wake(queue).unwrap();
        all.iter().for_each(|handle| rig.assert_intact(handle));
    }
}

#[test]
fn sleep_says_how_much_must_stay_and_why() {
    for layout in [Layout::Compact, Layout::Arena] {
        let rig = Rig::on(options(), Config::new().layout(layout));
        let (all, lane) = (rig.many(8), rig.lane());
        let _uniform = rig.manager.reserve(Request::new(KIB).memory(Memory::Uniform)).unwrap();
        let _capture = capture(&rig, &[&all[0], &all[1], &all[2], &all[3]]);
        let _binding = rig.manager.bind(&all[0]).unwrap();
        let _resident = rig.manager.try_make_resident(&[(&all[4], Access::Read)]).unwrap();
        let mut batch = rig.manager.begin(&lane.stream).unwrap();
        rig.work(&mut batch, &all[5], Access::Read);

        let asleep = sleep(&rig);
        let Asleep { bound_bytes, captured_bytes, in_use_bytes, uniform_bytes, .. } = asleep;
        assert_eq!(
            [bound_bytes, captured_bytes, in_use_bytes, uniform_bytes],
            [SIZE, 3 * SIZE, 2 * SIZE, KIB]
        );
        assert_eq!(asleep.reserved_bytes, rig.manager.report().reserved_bytes);
        assert!(asleep.to_string().contains("192.00 KiB are captured"), "{asleep}");
    }
}

#[test]
fn a_manager_that_does_not_spill_sleeps_until_it_is_woken() {
    for layout in [Layout::Compact, Layout::Arena, Layout::Adaptive, Layout::Exclusive] {
        let rig = Rig::on(options(), Config::new().layout(layout));
        let (all, queue) = (rig.many(5), &mut rig.queue.clone());
        assert_eq!(sleep(&rig), Asleep::default());
        drop(rig.blank());
        rig.manager.cleanup(queue).unwrap();
        rig.touch(&all[0], Access::Overwrite);
        assert_eq!(rig.manager.report().parked_bytes, 4 * SIZE);
        rig.manager.wake(queue).unwrap();
        all.iter().for_each(|handle| rig.assert_intact(handle));
        rig.manager.synchronize().unwrap();
        let report = rig.manager.report();
        assert_eq!((report.parked_bytes, report.host_bytes), (0, 0));
    }
}

#[test]
fn a_wake_that_rebuilds_the_old_pages_keeps_every_byte() {
    let mut rebuilt = 0;
    for (seed, layout) in
        (0..60).zip([Layout::Compact, Layout::Arena, Layout::Adaptive].iter().cycle())
    {
        let rng = &mut Rng::new(seed);
        let options = options().limits(|limits| limits.round_pages(4 * KIB, 32 * KIB));
        let config = Config::new().layout(*layout).budget(256 * KIB + rng.below(256 * KIB));
        let rig = Rig::on(options, config);
        let queue = &mut rig.queue.clone();
        let tensor = |_| {
            let request = Request::new(1 + rng.below(40 * KIB)).align(1 << rng.below(13));
            let handle = rig.manager.reserve_moving(request, queue).ok()?;
            let mut bytes = vec![0; rig.manager.size(&handle).unwrap() as usize];
            rng.pick(&[Contents::Bf16, Contents::Random]).fill(handle.id().get(), &mut bytes);
            rig.manager.write(&handle, 0, &bytes, queue).unwrap();
            Some((handle, bytes))
        };
        let tensors: Vec<_> = (0..80).filter_map(tensor).collect();
        sleep(&rig);
        let spilled = rig.manager.report().spilled_bytes;
        assert_eq!(rig.manager.wake(queue), Ok(()), "seed {seed}");
        let report = rig.manager.report();
        // The adaptive layout never trades, so only a rebuild sends its bytes away again.
        rebuilt += u64::from(*layout == Layout::Adaptive && report.spilled_bytes > spilled);
        for (handle, bytes) in &tensors {
            let mut found = vec![0; bytes.len()];
            rig.manager.read(handle, 0, &mut found, queue).unwrap();
            assert!(report.parked_bytes == 0 && found == *bytes, "seed {seed}");
        }
    }
    assert!(rebuilt > 0);
}
