//! Misuse gives an error or is harmless, and never hangs. On this device a wait that would hang
//! is a violation.

use restow::storage::host::HostStorage;
use restow::storage::reorder::{Commands, ReorderStorage};
use restow::storage::sim::SimStorage;
use restow::storage::{CopyQueue, StorageError};
use restow::{
    Access, Config, Error, Handle, Layout, Lifetime, Manager, NewPages, PassLimits, Request,
};

use crate::rig::{MIB, Rig};

#[test]
fn every_call_refuses_a_handle_of_another_manager_or_with_no_memory() {
    let (mut rig, other) = (Rig::new(Config::new()), Rig::new(Config::new()));
    let (own, lane) = (rig.filled(8), rig.lane());
    let (manager, queue) = (&rig.manager, &mut rig.queue);
    let mut batch = manager.begin(&lane.stream).unwrap();
    let mut recording = manager.begin_capture(NewPages::Allow, queue).unwrap();
    for (handle, error) in
        [(other.filled(8), Error::ForeignHandle), (Handle::new(), Error::NoMemory)]
    {
        let answers = [
            manager.resolve(&handle).err(),
            manager.resolve_in(&mut batch, &handle, Access::Write).err(),
            manager.resolve_captured(&mut recording, &handle, Access::Write).err(),
            manager.wait(&handle).err(),
            manager.bind(&handle).err(),
            manager.guard_page(&handle).err(),
            manager.location(&handle).err(),
            manager.size(&handle).err(),
            manager.mark_failed_with(&handle, .., std::sync::Arc::new(std::fmt::Error)).err(),
            manager.failures(&handle).err(),
            manager.map(&handle).err(),
            manager.map_mut(&handle).err(),
            manager.write(&handle, 0, &[0], queue).err(),
            manager.read(&handle, 0, &mut [0], queue).err(),
        ];
        assert_eq!(answers.to_vec(), vec![Some(error); answers.len()]);
    }
    rig.assert_intact(&own);
}

#[test]
fn every_call_refuses_a_stream_batch_or_capture_of_another_manager() {
    let (rig, mut other) = (Rig::new(Config::new()), Rig::new(Config::new()));
    let (manager, own, lane, foreign) = (&rig.manager, rig.filled(8), rig.lane(), other.lane());
    let mut batch = other.manager.begin(&foreign.stream).unwrap();
    let mut recording = other.manager.begin_capture(NewPages::Allow, &mut other.queue).unwrap();
    other.manager.resolve_captured(&mut recording, &other.filled(8), Access::Read).unwrap();
    let answers = [
        manager.begin(&foreign.stream).err(),
        manager.reserve(Request::new(8).stream(&foreign.stream)).err(),
        manager.resolve_in(&mut batch, &own, Access::Read).err(),
        manager.record_pass(PassLimits::NONE, &mut batch, &mut Commands::new()).err(),
        manager.resolve_captured(&mut recording, &own, Access::Read).err(),
        manager.replay(&mut manager.begin(&lane.stream).unwrap(), &recording.finish()).err(),
        manager.submit(batch, |_, _| unreachable!()).err(),
    ];
    assert_eq!(answers.to_vec(), vec![Some(Error::ForeignStream); answers.len()]);
    drop(other.manager.begin(&foreign.stream).unwrap());
}

#[test]
fn a_queue_of_another_device_is_refused_and_loses_nothing() {
    let (rig, mut other) = (Rig::new(Config::new()), Rig::new(Config::new()));
    let own = rig.filled(8);
    let refusal = rig.manager.write(&own, 0, &[0; 8], &mut other.queue);
    assert!(matches!(refusal, Err(Error::Storage(StorageError::Invalid(_)))));
    rig.assert_intact(&own);
}

#[test]
fn a_timeline_serves_one_stream_or_queue_and_a_stream_one_batch() {
    let rig = Rig::new(Config::new());
    let (lane, _written) = (rig.lane(), rig.filled(8));
    for taken in [&lane.timeline, rig.queue.timeline()] {
        assert!(matches!(rig.manager.stream(taken.clone()), Err(Error::Invalid(_))));
    }
    let batch = rig.manager.begin(&lane.stream).unwrap();
    assert_eq!(rig.manager.begin(&lane.stream).err(), Some(Error::BatchOpen));
    let skipped = batch.value();
    drop(batch);
    assert_eq!(rig.manager.begin(&lane.stream).unwrap().value(), skipped + 1);
}

#[test]
fn nothing_waits_for_a_batch_that_is_never_submitted() {
    for &layout in Layout::ALL {
        let mut rig = Rig::new(Config::new().layout(layout).budget(20 * MIB));
        let (lane, kept, freed) =
            (rig.lane(), rig.filled(MIB), rig.manager.reserve(12 * MIB).unwrap());
        let mut batch = rig.manager.begin(&lane.stream).unwrap();
        for handle in [&kept, &freed] {
            rig.manager.resolve_in(&mut batch, handle, Access::Write).unwrap();
        }
        drop(freed);
        let (manager, queue) = (&rig.manager, &mut rig.queue);
        let answers = [
            manager.wait(&kept).err(),
            manager.resolve(&kept).err(),
            manager.map(&kept).err(),
            manager.read(&kept, 0, &mut [0], queue).err(),
            manager.write(&kept, 0, &[0], queue).err(),
        ];
        assert_eq!(answers.to_vec(), vec![Some(Error::Unsubmitted); answers.len()]);
        manager.synchronize().unwrap();
        manager.cleanup(queue).unwrap();
        let request = Request::new(12 * MIB).wait(true);
        let Err(Error::Full(shortage)) = manager.reserve_moving(request, queue) else { panic!() };
        assert!(shortage.pending >= 12 * MIB && shortage.pinned == MIB, "{shortage:?}");

        drop(batch);
        manager.reserve_moving(request, queue).unwrap();
        rig.assert_intact(&kept);
    }
}

#[test]
fn a_submission_that_panics_gives_its_batch_up() {
    let rig = Rig::new(Config::new());
    let (lane, kept) = (rig.lane(), rig.filled(8));
    let mut batch = rig.manager.begin(&lane.stream).unwrap();
    rig.work(&mut batch, &kept, Access::Write);
    let submit = || rig.manager.submit(batch, |_, _| panic!("the runtime's own fault"));
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(submit)).is_err());
    rig.run(&lane, &kept, Access::Read);
}

#[test]
fn busy_memory_cannot_be_mapped_until_it_has_been_waited_for() {
    let rig = Rig::new(Config::new());
    let (lane, kept) = (rig.lane(), rig.filled(8));
    assert_eq!(rig.manager.map(&kept).err(), Some(Error::Busy));
    rig.manager.wait(&kept).unwrap();
    rig.run(&lane, &kept, Access::Read);
    assert_eq!(rig.manager.map_mut(&kept).err(), Some(Error::Busy));
    assert_eq!(rig.manager.map(&kept).unwrap().len(), 8);
    // Mapping polls, so work that has run needs no wait.
    assert!(rig.device.step());
    assert_eq!(rig.manager.map_mut(&kept).unwrap().len(), 8);
}

#[test]
fn all_that_a_manager_gave_out_may_outlive_it() {
    let storage = ReorderStorage::new();
    let (device, mut queue) = (storage.device(), storage.queue());
    let manager = Manager::new(storage, Config::new()).unwrap();
    let [handle, written] = [8, 8].map(|size| manager.reserve(size).unwrap());
    let stream = manager.stream(device.timeline()).unwrap();
    let mut batch = manager.begin(&stream).unwrap();
    manager.resolve_in(&mut batch, &handle, Access::Read).unwrap();
    let lent = (
        manager.begin_capture(NewPages::Allow, &mut queue).unwrap(),
        (manager.bind(&handle).unwrap(), manager.guard_page(&handle).unwrap()),
        (manager.map(&handle).unwrap(), manager.scope(Lifetime::Persistent)),
    );
    manager.write(&written, 0, &[1; 8], &mut queue).unwrap();
    drop(manager);
    assert_eq!((device.pending(), device.probe().usage().held_bytes), (0, 0));
    drop((lent, batch, stream));
    assert!(handle.can_mut());
    device.assert_clean();
}

#[test]
fn a_mapping_of_host_memory_outlives_its_manager() {
    let manager = Manager::new(HostStorage::new(), Config::new()).unwrap();
    let mut mapped = manager.map_mut(&manager.reserve(64).unwrap()).unwrap();
    drop(manager);
    mapped.fill(7);
    assert_eq!(*mapped, [7; 64]);
}

#[test]
fn bad_ranges_and_alignments_are_refused() {
    let mut rig = Rig::new(Config::new());
    let kept = rig.filled(8);
    for (offset, len) in [(0, 9), (8, 1), (9, 0), (u64::MAX, 1), (u64::MAX - 1, 4)] {
        let written = rig.manager.write(&kept, offset, &vec![0; len], &mut rig.queue);
        let read = rig.manager.read(&kept, offset, &mut vec![0; len], &mut rig.queue);
        assert!(read == written && matches!(read, Err(Error::OutOfRange { size: 8, .. })));
    }
    for align in [0, 3, u64::MAX] {
        assert!(matches!(
            rig.manager.reserve(Request::new(8).align(align)),
            Err(Error::Invalid(_))
        ));
    }
    rig.assert_intact(&kept);
}

#[test]
fn an_empty_allocation_takes_no_memory_and_has_no_address() {
    let rig = Rig::new(Config::new().budget(0));
    let empty = rig.filled(0);
    rig.assert_intact(&empty);
    assert_eq!(rig.manager.resolve(&empty).err(), Some(Error::Empty));
    assert!(rig.manager.map_mut(&empty).unwrap().is_empty());
    assert_eq!(rig.device.probe().usage().total_bytes, 0);
}

#[test]
fn a_configuration_that_cannot_work_is_refused() {
    let refusal = |config| Manager::new(HostStorage::new(), config).unwrap_err();
    for config in
        [Config::new().slack(-0.1), Config::new().slack(f64::NAN), Config::new().staging_cap(1)]
    {
        assert!(matches!(refusal(config), Error::Invalid(_)));
    }
    assert!(refusal(Config::new().layout(Layout::Arena)).to_string().contains("sparse residency"));
}

#[test]
fn a_refusal_says_whether_the_driver_holes_or_the_staging_cap_caused_it() {
    let refusal = |manager: &Manager<_>, request| manager.reserve(request).unwrap_err().to_string();
    let config = Config::new().budget(64 * MIB).staging_cap(MIB);
    let small = Manager::new(SimStorage::with_capacity(MIB), config.clone()).unwrap();
    assert!(refusal(&small, Request::new(4 * MIB)).contains("the driver has no more"));

    let manager = Manager::new(SimStorage::new(), config.layout(Layout::Stable)).unwrap();
    let mut all: Vec<_> = std::iter::from_fn(|| manager.reserve(3 * MIB / 2).ok()).collect();
    assert!(!refusal(&manager, Request::new(4 * MIB)).contains("holes"));
    all = all.into_iter().step_by(2).collect();
    let text = refusal(&manager, Request::new(8 * MIB));
    assert!(text.contains("in holes that cannot be joined"), "{text}, with {} live", all.len());

    let upload = || Request::new(MIB).memory(restow::Memory::Upload);
    let _staged = manager.reserve(upload()).unwrap();
    assert!(refusal(&manager, upload()).contains("of a staging cap of 1.00 MiB"));
}

#[test]
fn the_best_layout_follows_the_device_until_another_is_named() {
    let best = Config::new().layout(Layout::Adaptive).best_layout();
    let on_sim = |config| Manager::new(SimStorage::new(), config).unwrap().report().layout;
    assert_eq!(on_sim(best.clone()), Layout::Arena);
    assert_eq!(on_sim(best.clone().layout(Layout::Compact)), Layout::Compact);
    assert_eq!(Manager::new(HostStorage::new(), best).unwrap().report().layout, Layout::Compact);
}

#[test]
fn extreme_settings_work() {
    for &layout in Layout::ALL {
        let config = Config::new().layout(layout);
        for config in [
            config.clone().slack(0.0).staging_cap(256),
            config.clone().slack(f64::INFINITY).budget(64 * MIB).staging_cap(1000),
            config.clone().slack(f64::MAX),
            config.budget(u64::MAX).staging_cap(u64::MAX).timeout(std::time::Duration::MAX),
        ] {
            let mut rig = Rig::new(config);
            let kept = [1, 3000].map(|size| rig.filled(size));
            drop(rig.manager.reserve_moving(5 * MIB, &mut rig.queue).unwrap());
            rig.manager.cleanup(&mut rig.queue).unwrap();
            kept.iter().for_each(|handle| rig.assert_intact(handle));
            assert!(
                rig.manager.report().peak_reserved_bytes <= 64 * MIB,
                "{}",
                rig.manager.report()
            );
        }
    }
}
