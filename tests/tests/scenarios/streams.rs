//! Work in flight on several streams.

use restow::{Access, Config, Error, NewPages, PassLimits, Request};

use crate::rig::{Filled, MIB, PIECE, Rig, Runtime};

pub(crate) fn a_write_that_is_recorded_before_a_cleanup_and_submitted_after_is_not_lost<
    B: Runtime,
>(
    device: &B::Device,
) {
    for layout in B::compacting() {
        let mut rig = Rig::<B>::new(device, Config::new().layout(layout));
        let source = rig.filled(PIECE);
        let mut kept = rig.fragment();
        // The batch may pin every page of `kept`. These fill a further one, which can be emptied.
        let movable = rig.fragment();
        let mut job = rig.begin(0);
        kept.iter_mut().skip(1).step_by(3).for_each(|it| rig.copy(&mut job, &source, it));
        assert!(rig.cleanup().moves > 0);
        rig.submit(job);
        rig.cleanup();
        rig.assert_intact(&kept);
        rig.assert_intact(&movable);
    }
}

pub(crate) fn handles_come_and_go_while_their_moves_are_in_flight<B: Runtime>(device: &B::Device) {
    for layout in B::compacting() {
        let mut rig = Rig::<B>::new(device, Config::new().layout(layout));
        let (source, mut all) = (rig.filled(PIECE), Vec::new());
        for round in 0..6 {
            let mut kept = rig.fragment();
            let pass = rig.manager.cleanup_pass(PassLimits::NONE, &mut rig.queue).unwrap();
            assert!(round > 0 || pass.moves > 0);
            kept.drain(..).step_by(2).for_each(|it| all.push(it));

            let mut job = rig.begin(round % 2);
            for _ in 0..4 {
                let request = Request::new(PIECE).stream(job.batch.stream());
                let handle = rig.manager.reserve_moving(request, &mut rig.queue).unwrap();
                rig.copy(&mut job, &source, all.push_mut(Filled { handle, seed: 0 }));
            }
            rig.submit(job);
            all.drain(..all.len() / 3);
        }
        rig.assert_intact(&all);
        drop((source, all));
        rig.assert_nothing_leaks();
    }
}

pub(crate) fn fifty_streams_take_turns_under_one_budget<B: Runtime>(device: &B::Device) {
    for &layout in B::LAYOUTS {
        let mut rig = Rig::<B>::new(device, Config::new().layout(layout).budget(64 * MIB));
        let source = rig.filled(4096);
        let mut results: Vec<_> = (0..50).map(|_| rig.filled(4096)).collect();
        for (lane, result) in results.iter_mut().enumerate() {
            let mut job = rig.begin(lane);
            let request = Request::new(32 * MIB).stream(job.batch.stream()).wait(true);
            let large = rig.manager.reserve_moving(request, &mut rig.queue).unwrap();
            let mut resolve =
                |handle, access| rig.manager.resolve_in(&mut job.batch, handle, access);
            let from = resolve(&source.handle, Access::Read).unwrap();
            let mut through = resolve(&large, Access::Write).unwrap();
            let to = resolve(&result.handle, Access::Overwrite).unwrap();
            (through.size, result.seed) = (from.size, source.seed);
            rig.backend.copy(&mut job.work, &from, &through);
            rig.backend.copy(&mut job.work, &through, &to);
            rig.submit(job);
        }
        rig.assert_intact(&results);
        assert_eq!(rig.manager.report().streams.len(), 50);
    }
}

pub(crate) fn a_capture_reads_its_own_data_and_overwrites_nobodys<B: Runtime>(device: &B::Device) {
    for &layout in B::LAYOUTS {
        let mut rig = Rig::<B>::new(device, Config::new().layout(layout));
        let mut kept = rig.fragment();
        let (input, mut output) = (kept.pop().unwrap(), kept.pop().unwrap());

        let mut recording = rig.manager.begin_capture(NewPages::Allow, &mut rig.queue).unwrap();
        assert_eq!(rig.manager.cleanup(&mut rig.queue), Err(Error::Capturing));
        let (between, mut work) = (rig.manager.reserve(PIECE).unwrap(), rig.backend.work());
        for (from, to) in [(&input.handle, &between), (&between, &output.handle)] {
            let from = rig.manager.resolve_captured(&mut recording, from, Access::Read).unwrap();
            let to = rig.manager.resolve_captured(&mut recording, to, Access::Overwrite).unwrap();
            rig.backend.copy(&mut work, &from, &to);
        }
        let (capture, seed) = (recording.finish(), input.seed);
        drop((input, between));

        for lane in [0, 1, 0] {
            kept = rig.fragment();
            rig.cleanup();
            kept.extend((0..4).map(|_| rig.filled(PIECE)));
            output = rig.fill(output.handle);
            let mut batch = rig.begin(lane).batch;
            rig.manager.replay(&mut batch, &capture).unwrap();
            rig.submit_work(lane, batch, &mut work);
            output.seed = seed;
            rig.assert_intact([&output].into_iter().chain(&kept));
        }
        drop((capture, kept, output));
        rig.assert_nothing_leaks();
    }
}
