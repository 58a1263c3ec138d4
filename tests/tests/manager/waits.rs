//! Waiting for the device, and for locks, holds up no other thread. None of these is timed: each
//! would hang, and its timeout only turns that into a failure.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::channel;
use std::sync::{Arc, Barrier, Mutex};
use std::thread::ThreadId;
use std::time::Duration;

use restow::storage::faults::Faults;
use restow::storage::host::{HostQueue, HostStorage, HostTimeline};
use restow::storage::reorder::{Commands, Options, ReorderQueue, ReorderStorage, ReorderTimeline};
use restow::storage::{CopyList, CopyQueue, QueueLock, StorageError, Wait};
use restow::{Config, Error, Handle, Layout, Manager, Memory, PassLimits, Request};
use restow_bench::Waiting;

use crate::rig::{KIB, MIB, Rig, own_bytes};

const HANG: Duration = Duration::from_secs(20);

#[test]
fn other_threads_carry_on_while_any_call_waits_for_the_device() {
    for (name, call) in Waiting::CALLS {
        let (waiting, mut queue) = Waiting::new();
        let (timeline, (done, is_done)) = (queue.timeline().clone(), channel());
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| call(&waiting, &mut queue));
            while !timeline.is_awaited() {
                assert!(!waiter.is_finished(), "{name} never waited");
                std::thread::yield_now();
            }
            scope.spawn(|| {
                waiting.manager.resolve(&waiting.idle).unwrap();
                waiting.manager.try_reserve(256).unwrap();
                waiting.manager.check_invariants();
                done.send(()).unwrap();
            });
            let carried_on = is_done.recv_timeout(HANG);
            timeline.hold(false);
            assert!(carried_on.is_ok(), "{name} waits under the lock");
            assert_eq!(waiter.join().unwrap(), Ok(()), "{name}");
        });
    }
}

/// A queue's lock, which tells when a thread comes to take it.
struct Lock {
    held: Mutex<()>,
    wanted: Barrier,
}

impl QueueLock for Lock {
    fn hold(&self, work: &mut dyn FnMut()) {
        let _held = self.held.try_lock().unwrap_or_else(|_| {
            self.wanted.wait();
            self.held.lock().unwrap()
        });
        work();
    }
}

struct LockedQueue(HostQueue, Arc<Lock>);

impl CopyQueue<HostStorage> for LockedQueue {
    fn timeline(&self) -> &HostTimeline {
        self.0.timeline()
    }

    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>> {
        Some(self.1.clone())
    }

    fn submit(
        &mut self,
        storage: &HostStorage,
        list: &CopyList,
        waits: &[Wait<HostTimeline>],
    ) -> Result<u64, StorageError> {
        assert!(self.1.held.try_lock().is_err(), "the manager holds the queue's lock already");
        self.0.submit(storage, list, waits)
    }
}

#[test]
fn a_thread_may_resolve_under_its_queues_lock_while_another_wants_the_queue() {
    for call in 0..4 {
        let (storage, lock) =
            (HostStorage::new(), Arc::new(Lock { held: Mutex::new(()), wanted: Barrier::new(2) }));
        let mut queue = LockedQueue(storage.queue(), lock.clone());
        let manager = &Manager::new(storage, Config::new()).unwrap();
        let handle = &manager.reserve(MIB).unwrap();
        let (held, (done, is_done)) = (lock.held.lock().unwrap(), channel());
        std::thread::scope(|scope| {
            let other = scope.spawn(|| match call {
                0 => manager.write(handle, 0, &[1; 8], &mut queue),
                1 => manager.read(handle, 0, &mut [0; 8], &mut queue),
                2 => manager.reserve_moving(8 * MIB, &mut queue).map(drop),
                _ => manager.cleanup(&mut queue).map(drop),
            });
            lock.wanted.wait();
            scope.spawn(move || done.send(manager.resolve(handle).is_ok()));
            let resolved = is_done.recv_timeout(HANG);
            drop(held);
            assert_eq!((resolved, other.join().unwrap()), (Ok(true), Ok(())), "call {call}");
        });
    }
}

/// A lock that its holder may take again, and that counts the threads which have had to wait for it.
#[derive(Default)]
struct Reentrant {
    held: Mutex<()>,
    holder: Mutex<Option<ThreadId>>,
    waiters: AtomicUsize,
}

impl QueueLock for Reentrant {
    fn hold(&self, work: &mut dyn FnMut()) {
        let this_thread = Some(std::thread::current().id());
        if *self.holder.lock().unwrap() == this_thread {
            return work();
        }
        let _held = self.held.try_lock().unwrap_or_else(|_| {
            self.waiters.fetch_add(1, Ordering::Relaxed);
            self.held.lock().unwrap()
        });
        *self.holder.lock().unwrap() = this_thread;
        work();
        *self.holder.lock().unwrap() = None;
    }
}

#[test]
fn a_transfer_under_its_queues_lock_never_waits_for_transfers_that_want_that_lock() {
    // Eight chunks fill the staging, and a write of half a word takes a turn at the allocation.
    for (threads, len) in [(8, 32 * KIB), (1, 2)] {
        let options = Options::new().limits(|limits| limits.copy_alignment = 4);
        let rig = Rig::on(options, Config::new().staging_cap(256 * KIB).timeout(HANG));
        let (handle, lock) = (rig.filled(32 * KIB), Arc::new(Reentrant::default()));
        let write = || {
            let queue = &mut WithLock(rig.device.queue(), lock.clone());
            rig.manager.write(&handle, 0, &own_bytes(&handle, 32 * KIB)[..len as usize], queue)
        };
        let mut written = None;
        std::thread::scope(|scope| {
            lock.hold(&mut || {
                (0..threads).for_each(|_| _ = scope.spawn(|| write().unwrap()));
                while lock.waiters.load(Ordering::Relaxed) < threads {
                    std::thread::yield_now();
                }
                written = Some(write());
            });
        });
        assert_eq!(written, Some(Ok(())), "{len} bytes");
        rig.assert_intact(&handle);
    }
}

#[test]
fn two_threads_that_write_parts_of_one_word_both_keep_their_bytes() {
    let rig = Rig::on(Options::new().limits(|limits| limits.copy_alignment = 4), Config::new());
    let (handle, start) = (rig.filled(64), Barrier::new(2));
    let lost = std::thread::scope(|scope| {
        let write_half = |offset: u64| {
            let (manager, mut queue, mut bytes) = (&rig.manager, rig.device.queue(), [0; 2]);
            let lost = (0..2000u16).filter(|round| {
                start.wait();
                manager.write(&handle, offset, &round.to_le_bytes(), &mut queue).unwrap();
                start.wait();
                manager.read(&handle, offset, &mut bytes, &mut queue).unwrap();
                bytes != round.to_le_bytes()
            });
            lost.count()
        };
        [0, 2].map(|offset| scope.spawn(move || write_half(offset))).map(|it| it.join().unwrap())
    });
    assert_eq!(lost, [0, 0]);
}

#[test]
fn a_reset_that_only_the_timelines_show_is_a_lost_device() {
    for after in 0.. {
        // The host's memory goes on mapping, as a reset GPU's does.
        let (storage, faults) = (HostStorage::new(), Faults::new());
        let mut queue = faults.queue(storage.queue());
        let manager = Manager::new(faults.storage(storage), Config::new()).unwrap();
        let (handle, mut bytes) = (manager.reserve(8).unwrap(), [0; 8]);
        faults.reset_device(after);
        let written = manager.write(&handle, 0, &[7; 8], &mut queue);
        let Err(error) = written.and_then(|()| manager.read(&handle, 0, &mut bytes, &mut queue))
        else {
            assert!(bytes == [7; 8] && after > 3, "{bytes:?} after {after} calls");
            break;
        };
        assert_eq!((error, manager.reserve(8).err()), (Error::DeviceLost, Some(Error::DeviceLost)));
    }
}

#[test]
fn dropped_streams_do_not_count_against_the_limit_while_their_allocations_live() {
    let rig = Rig::new(Config::new());
    let reserve = |_| {
        let stream = rig.manager.stream(rig.device.timeline()).unwrap();
        rig.manager.reserve(Request::new(8).stream(&stream)).unwrap()
    };
    let live: Vec<_> = (0..70_000).map(reserve).collect();
    let lane = rig.lane();
    let _own = rig.manager.reserve(Request::new(24).stream(&lane.stream)).unwrap();
    drop(live);
    let report =
        rig.manager.report().streams.into_iter().find(|it| it.id == lane.stream.id()).unwrap();
    assert_eq!((report.live_allocations, report.live_bytes), (1, 24));
}

#[test]
fn a_panic_while_describing_leaves_the_manager_working() {
    let rig = Rig::new(Config::new());
    let handle = rig.filled(8);
    let describe = std::panic::AssertUnwindSafe(|| rig.manager.describe(|_| panic!("on purpose")));
    assert!(std::panic::catch_unwind(describe).is_err());
    rig.assert_intact(&handle);
}

#[test]
fn what_an_open_batch_has_recorded_a_move_of_cannot_be_mapped_for_writing() {
    let rig = Rig::new(Config::new());
    let all: Vec<_> = (0..64).map(|_| rig.filled(100 * KIB)).collect();
    let kept: Vec<_> = all.into_iter().step_by(4).collect();
    rig.manager.synchronize().unwrap();
    let (lane, mut commands) = (rig.lane(), Commands::new());
    let mut batch = rig.manager.begin(&lane.stream).unwrap();
    let pass = rig.manager.record_pass(PassLimits::NONE, &mut batch, &mut commands).unwrap();
    let refused =
        kept.iter().filter(|it| rig.manager.map_mut(it).err() == Some(Error::Unsubmitted));
    assert!(pass.moves > 0 && refused.count() as u64 == pass.moves);
    rig.submit(&lane, batch, commands);
    kept.iter().for_each(|handle| rig.assert_intact(handle));
}

/// A queue that takes the runtime's lock, and does not tell the manager.
struct SecretiveQueue(HostQueue, Arc<Lock>);

impl CopyQueue<HostStorage> for SecretiveQueue {
    fn timeline(&self) -> &HostTimeline {
        self.0.timeline()
    }

    fn submit(
        &mut self,
        storage: &HostStorage,
        list: &CopyList,
        waits: &[Wait<HostTimeline>],
    ) -> Result<u64, StorageError> {
        self.1.hold(&mut || ());
        self.0.submit(storage, list, waits)
    }
}

#[test]
#[cfg(debug_assertions)]
fn a_call_under_a_lock_that_the_queue_does_not_offer_panics_rather_than_hang() {
    let (storage, lock) =
        (HostStorage::new(), Arc::new(Lock { held: Mutex::new(()), wanted: Barrier::new(2) }));
    let mut queue = SecretiveQueue(storage.queue(), lock.clone());
    let manager = &Manager::new(storage, Config::new().timeout(Duration::ZERO)).unwrap();
    let handle = &manager.reserve(MIB).unwrap();
    let (held, (ended, has_ended)) = (lock.held.lock().unwrap(), channel::<()>());
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| manager.write(handle, 0, &[1; 8], &mut queue));
        lock.wanted.wait();
        let resolver = scope.spawn(move || (manager.resolve(handle).is_ok(), ended));
        let _ = has_ended.recv_timeout(10 * HANG);
        drop(held);
        let message = resolver.join().unwrap_err().downcast::<String>().unwrap();
        assert!(message.contains("queue_lock"), "{message}");
        assert_eq!(writer.join().unwrap(), Ok(()));
    });
}

#[test]
fn threads_that_write_and_read_parts_of_one_mapped_allocation_take_turns() {
    let rig = Rig::new(Config::new());
    let handle = rig.filled(Request::new(2 * MIB).memory(Memory::Uniform));
    std::thread::scope(|scope| {
        for offset in [0, MIB] {
            let (manager, handle, mut queue) = (&rig.manager, &handle, rig.device.queue());
            scope.spawn(move || {
                for round in 0..200 {
                    let (bytes, mut back) = (vec![round; MIB as usize], vec![0; MIB as usize]);
                    manager.write(handle, offset, &bytes, &mut queue).unwrap();
                    manager.read(handle, offset, &mut back, &mut queue).unwrap();
                    assert!(back == bytes);
                }
            });
        }
    });
}

struct WithLock(ReorderQueue, Arc<dyn QueueLock>);

/// A lock that makes a call each time it is left, as another thread could just then.
struct Interruption(Box<dyn Fn() + Send + Sync>);

impl QueueLock for Interruption {
    fn hold(&self, work: &mut dyn FnMut()) {
        work();
        self.0();
    }
}

impl CopyQueue<ReorderStorage> for WithLock {
    fn timeline(&self) -> &ReorderTimeline {
        self.0.timeline()
    }

    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>> {
        Some(self.1.clone())
    }

    fn submit(
        &mut self,
        storage: &ReorderStorage,
        list: &CopyList,
        waits: &[Wait<ReorderTimeline>],
    ) -> Result<u64, StorageError> {
        self.0.submit(storage, list, waits)
    }
}

/// Makes a request that has to wait for its moves, and calls `meanwhile` with the other allocations.
fn while_a_request_waits(meanwhile: impl Fn(&Rig, &mut Vec<Handle>) + Send + Sync + 'static) {
    let rig = Arc::new(Rig::new(Config::new().layout(Layout::Arena)));
    let all: Vec<_> = (0..64).map(|_| rig.filled(MIB / 4)).collect();
    let kept = Arc::new(Mutex::new(all.into_iter().step_by(2).collect::<Vec<_>>()));
    rig.manager.synchronize().unwrap();
    rig.manager.set_budget(Some(rig.manager.report().reserved_bytes)).unwrap();

    let (shared, others) = (rig.clone(), kept.clone());
    let call = Interruption(Box::new(move || meanwhile(&shared, &mut others.lock().unwrap())));
    let queue = &mut WithLock(rig.device.queue(), Arc::new(call));
    let handle = rig.manager.reserve_moving(4 * MIB, queue).unwrap();
    assert!(rig.journal.moves() > 0);
    rig.manager.check_invariants();
    rig.manager.write(&handle, 0, &own_bytes(&handle, 4 * MIB), &mut rig.device.queue()).unwrap();
    kept.lock().unwrap().iter().chain([&handle]).for_each(|handle| rig.assert_intact(handle));
}

#[test]
fn a_request_that_waits_keeps_its_place_through_a_cleanup() {
    while_a_request_waits(|rig, others| {
        others.clear();
        rig.manager.cleanup(&mut rig.device.queue()).unwrap();
    });
}

#[test]
fn a_request_that_waits_is_held_by_a_guard_that_is_set_on_its_page_meanwhile() {
    let guards = Mutex::new(Vec::new());
    while_a_request_waits(move |rig, others| {
        guards.lock().unwrap().push(rig.manager.guard_page(&others[0]).unwrap());
    });
}
