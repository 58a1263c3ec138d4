//! What a runtime needs around a launch: all operands at once, parts of them, empty ones, and its
//! own frees before the pool grows.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use restow::storage::host::HostStorage;
use restow::storage::reorder::{Commands, Options};
use restow::storage::{
    InOrderTimeline, Limits, NoMapping, Page, PageId, PageRequest, QueueLock, Storage,
    StorageError, StorageRange,
};
use restow::{Access, Config, Error, Manager, Request};

use crate::rig::{KIB, MIB, Rig, own_bytes};

#[test]
fn operands_that_are_resolved_together_are_each_ordered() {
    let rig = Rig::on(Options::new().steps_per_poll(0), Config::new());
    let (lane, other) = (rig.lane(), rig.lane());
    let handles = [KIB, 2 * KIB].map(|size| rig.manager.reserve(size).unwrap());
    let operands = handles.each_ref().map(|handle| (handle, Access::Read));
    handles.iter().for_each(|handle| rig.run(&rig.lane(), handle, Access::Overwrite));
    let (mut batch, mut commands) = (rig.manager.begin(&other.stream).unwrap(), Commands::new());
    let places = rig.manager.resolve_all_in(&mut batch, &operands).unwrap();
    for (at, handle) in places.iter().zip(&handles) {
        commands.expect(at.page, at.offset, own_bytes(handle, at.size));
    }
    rig.submit(&other, batch, commands);
    rig.manager.wait(&handles[0]).unwrap();

    handles.iter().for_each(|handle| rig.run(&lane, handle, Access::Overwrite));
    assert_eq!(rig.manager.resolve_all(&operands), Ok(places));
    assert_eq!(rig.device.pending(), 0);
}

#[test]
fn one_refused_operand_leaves_the_others_untouched() {
    let rig = Rig::new(Config::new());
    let (lane, result, input) = (rig.lane(), rig.filled(KIB), rig.filled(KIB));
    for handle in [&result, &input] {
        rig.manager.mark_failed_with(handle, .., Arc::new(std::fmt::Error)).unwrap();
    }
    let operands = [(&result, Access::Overwrite), (&input, Access::Read)];
    let refused = Err(Error::FailedWith(rig.manager.failures(&input).unwrap().remove(0)));
    assert_eq!(rig.manager.resolve_all(&operands), refused);
    let mut batch = rig.manager.begin(&lane.stream).unwrap();
    assert_eq!(rig.manager.resolve_all_in(&mut batch, &operands), refused);
    assert_eq!(rig.manager.wait(&result), Ok(()));
    rig.submit(&lane, batch, Commands::new());
    assert_eq!(rig.manager.failures(&result).unwrap().len(), 1);
}

#[test]
fn a_slice_stays_within_its_allocation() {
    let rig = Rig::new(Config::new());
    let (_before, handle) = (rig.filled(KIB), rig.filled(KIB));
    let mut whole = rig.manager.resolve(&handle).unwrap();
    whole.address = Some(1 << 40);
    let part = whole.slice(256..).unwrap().slice(..=99).unwrap();
    assert_eq!((part.offset, part.size), (whole.offset + 256, 100));
    assert_eq!((part.page, part.address), (whole.page, Some((1 << 40) + 256)));
    assert_eq!(whole.slice(KIB..).unwrap().size, 0);
    for outside in [whole.slice(KIB + 1..), whole.slice(..=KIB), whole.slice(1..=u64::MAX)] {
        assert!(matches!(outside, Err(Error::OutOfRange { size: KIB, .. })));
    }
}

#[test]
fn an_addressable_empty_allocation_has_a_place_of_its_own_but_no_bytes() {
    let rig = Rig::new(Config::new().spill(64 * MIB));
    let [empty, full] = [0, KIB].map(|size| rig.filled(Request::new(size).addressable()));
    let queue = &mut rig.queue.clone();
    assert!(matches!(rig.manager.write(&empty, 0, &[1], queue), Err(Error::OutOfRange { .. })));
    rig.manager.sleep(queue).unwrap();
    rig.manager.wake(queue).unwrap();
    let [nothing, something] = [&empty, &full].map(|it| rig.manager.resolve(it).unwrap());
    assert_eq!((nothing.size, something.size, rig.manager.size(&empty)), (0, KIB, Ok(0)));
    assert_ne!((nothing.page, nothing.offset), (something.page, something.offset));
    assert!(rig.manager.map(&empty).unwrap().is_empty());
    rig.assert_intact(&full);
}

#[test]
fn a_runtime_is_asked_for_its_frees_only_when_no_hole_fits() {
    let storage = HostStorage::new();
    let mut queue = storage.queue();
    let manager = Manager::new(storage, Config::new()).unwrap();
    let mut unused = Some(manager.reserve(32 * MIB).unwrap());
    let reserved = manager.report().reserved_bytes;
    let reused = manager.reserve_reclaiming(32 * MIB, &mut queue, || unused = None).unwrap();
    assert_eq!(manager.report().peak_reserved_bytes, reserved);
    drop(reused);
    manager.reserve_reclaiming(32 * MIB, &mut queue, || panic!("a hole fits")).unwrap();
}

/// A back end on somebody else's queue, which these tests never ask for memory.
struct Borrowed(Limits);

impl Storage for Borrowed {
    type Buffer = ();
    type Timeline = InOrderTimeline;
    type Mapping = NoMapping;
    type MappingMut = NoMapping;

    fn limits(&self) -> &Limits {
        &self.0
    }

    fn allocate(&mut self, _: &PageRequest) -> Result<Page, StorageError> {
        Err(StorageError::OutOfMemory)
    }

    fn release(&mut self, _: PageId) {}

    fn buffer(&self, _: PageId) -> Option<()> {
        None
    }

    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>> {
        None
    }

    fn set_timeout(&mut self, _: Duration) {}

    fn map(&mut self, _: StorageRange) -> Result<NoMapping, StorageError> {
        Err(StorageError::Unsupported("mapping"))
    }

    fn map_mut(&mut self, range: StorageRange) -> Result<NoMapping, StorageError> {
        self.map(range)
    }
}

#[test]
fn an_in_order_queue_is_waited_for_only_by_synchronize() {
    let drains = Arc::new(AtomicU32::new(0));
    let counter = drains.clone();
    let timeline = InOrderTimeline::new(move |_| match counter.fetch_add(1, Relaxed) {
        0 => Ok(()),
        _ => Err(StorageError::DeviceLost),
    });
    let manager = Manager::new(Borrowed(Limits::new(256, MIB)), Config::new()).unwrap();
    let stream = manager.stream(timeline.clone()).unwrap();
    let batch = manager.begin(&stream).unwrap();
    let hand_over = |_: &[_], end: &restow::storage::Wait<_>| {
        timeline.signal(end.value);
        Ok(())
    };
    manager.submit(batch, hand_over).unwrap();
    manager.poll().unwrap();
    assert_eq!((manager.report().streams[0].reached, drains.load(Relaxed)), (1, 0));

    assert_eq!((manager.synchronize(), drains.load(Relaxed)), (Ok(()), 1));
    assert_eq!(manager.synchronize(), Err(Error::DeviceLost));
    assert_eq!(manager.begin(&stream).unwrap_err(), Error::DeviceLost);
}
