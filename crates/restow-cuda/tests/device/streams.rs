//! Batches, timelines and graphs.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use restow::storage::StorageError::{Invalid, TimedOut, Unsupported};
use restow::storage::{CopyList, CopyQueue, Memory, Storage, StorageRange, Timeline};
use restow_cuda::{CudaQueue, CudaStream};

use crate::rig::{Gate, MIB, PATIENCE, devices, launch_copy, one_copy, page, point, run};

#[test]
fn a_timeline_stays_below_work_that_has_not_run() {
    for device in devices() {
        let [mut held, mut follower] = [(); 2].map(|()| device.stream().unwrap());
        held.submit(&[], &point(&held, 2), |_| Ok(())).unwrap();
        held.timeline().wait(2, PATIENCE).unwrap();
        let gate = Gate::close(&device, &mut held, 5);
        // More than are pending before events are used again.
        (6..100).for_each(|value| held.submit(&[], &point(&held, value), |_| Ok(())).unwrap());
        // A value that was skipped passes with the next.
        follower.submit(&[point(&held, 3)], &point(&follower, 1), |_| Ok(())).unwrap();
        assert_eq!(follower.timeline().wait(1, Duration::from_millis(20)), Err(TimedOut));
        assert_eq!(held.timeline().reached(), Ok(2));
        gate.open();
        follower.timeline().wait(1, PATIENCE).unwrap();
        held.timeline().wait(99, PATIENCE).unwrap();
        assert_eq!(held.timeline().reached(), Ok(99));
    }
}

#[test]
fn a_submission_that_breaks_a_rule_launches_nothing() {
    for device in devices() {
        let [mut stream, other] = [(); 2].map(|()| device.stream().unwrap());
        stream.submit(&[], &point(&stream, 4), |_| Ok(())).unwrap();
        for (waits, signal) in [
            (vec![], point(&stream, 4)),
            (vec![], point(&stream, u64::MAX)),
            (vec![], point(&other, 5)),
            (vec![point(&other, 1)], point(&stream, 5)),
            (vec![point(&stream, 5)], point(&stream, 5)),
        ] {
            let refused = stream.submit(&waits, &signal, |_| panic!("it was launched"));
            assert!(matches!(refused, Err(Invalid(_))), "{refused:?}");
        }
        // SAFETY: the per-thread stream is always there.
        let per_thread =
            unsafe { CudaStream::borrow(&device, std::ptr::without_provenance_mut(2)) };
        assert!(matches!(per_thread, Err(Invalid(_))));
    }
}

#[test]
fn a_launch_that_fails_leaves_nothing_running_and_signals_nothing() {
    for device in devices() {
        let (mut storage, mut stream) = (device.storage(), device.stream().unwrap());
        let pages = [Memory::Upload, Memory::Device, Memory::Readback];
        let pages = pages.map(|memory| page(&mut storage, 32 * MIB, memory));
        let [up, middle, back] = pages.map(|range| storage.buffer(range.page).unwrap());
        storage.map_mut(pages[0]).unwrap().fill(3);
        let failed = stream.submit(&[], &point(&stream, 1), |work| {
            launch_copy(&device, work.stream(), middle, up, 32 * MIB);
            launch_copy(&device, work.stream(), back, middle, 32 * MIB);
            Err(Unsupported("the third kernel"))
        });
        assert_eq!(failed, Err(Unsupported("the third kernel")));
        assert_eq!(storage.map(pages[2]).unwrap().last(), Some(&3));
        assert_eq!(stream.timeline().wait(1, Duration::from_millis(5)), Err(TimedOut));
    }
}

#[test]
fn dropping_a_storage_waits_for_the_work_on_it() {
    for device in devices() {
        let (mut storage, mut queue) = (device.storage(), device.copy_queue().unwrap());
        let [source, target] = [(); 2].map(|()| page(&mut storage, 64 * MIB, Memory::Device));
        let value = queue.submit(&storage, &one_copy(source, target), &[]).unwrap();
        drop(storage);
        assert_eq!(queue.timeline().reached(), Ok(value));
    }
}

#[test]
fn restow_may_allocate_release_and_poll_during_a_capture() {
    for device in devices() {
        let (mut storage, mut stream) = (device.storage(), device.stream().unwrap());
        // SAFETY: the stream outlives the queue.
        let mut same =
            CudaQueue::new(unsafe { CudaStream::borrow(&device, stream.raw()) }.unwrap());
        let mut other = device.copy_queue().unwrap();
        let [up, back] = [Memory::Upload, Memory::Readback].map(|it| page(&mut storage, MIB, it));
        let earlier = same.submit(&storage, &CopyList::new(), &[]).unwrap();

        let graph = stream.capture(|raw| {
            let middle = page(&mut storage, MIB, Memory::Device);
            let [from, through, to] = [up, middle, back].map(|it| storage.buffer(it.page).unwrap());
            launch_copy(&device, raw, through, from, MIB);
            for memory in [Memory::Device, Memory::Upload] {
                let spare = page(&mut storage, MIB, memory);
                storage.release(spare.page);
            }

            assert_eq!(same.timeline().wait(earlier + 1, Duration::from_millis(50)), Err(TimedOut));
            assert_eq!(same.timeline().reached(), Ok(earlier));
            run(&storage, &mut other, &CopyList::new())?;
            assert!(matches!(same.submit(&storage, &CopyList::new(), &[]), Err(Invalid(_))));
            launch_copy(&device, raw, to, through, MIB);
            Ok(())
        });
        let mut graph = graph.unwrap();
        for turn in 1..4 {
            storage.map_mut(up).unwrap().fill(turn);
            let signal = point(&stream, turn.into());
            // SAFETY: its pages are alive and unmapped until the wait below.
            stream.submit(&[], &signal, |work| unsafe { work.run_graph(&mut graph) }).unwrap();
            signal.timeline.wait(signal.value, PATIENCE).unwrap();
            assert!(storage.map(back).unwrap().iter().all(|&byte| byte == turn));
        }
    }
}

#[test]
fn a_capture_that_fails_or_panics_leaves_its_stream_usable() {
    for device in devices() {
        let mut stream = device.stream().unwrap();
        assert_eq!(stream.capture(|_| Err(TimedOut)).err(), Some(TimedOut));
        let panics = || stream.capture(|_| std::panic::resume_unwind(Box::new(())));
        assert!(catch_unwind(AssertUnwindSafe(panics)).is_err());
        stream.submit(&[], &point(&stream, 1), |_| Ok(())).unwrap();
        stream.timeline().wait(1, PATIENCE).unwrap();
    }
}

#[test]
fn a_stream_that_is_held_back_runs_nothing_before_its_wait() {
    for device in devices() {
        let [mut held, mut follower] = [(); 2].map(|()| device.stream().unwrap());
        let gate = Gate::close(&device, &mut held, 1);
        follower.hold_back(&[point(&held, 1)]).unwrap();
        follower.submit(&[], &point(&follower, 1), |_| Ok(())).unwrap();
        assert_eq!(follower.timeline().wait(1, Duration::from_millis(20)), Err(TimedOut));
        gate.open();
        follower.timeline().wait(1, PATIENCE).unwrap();
    }
}

#[test]
fn an_adopted_page_is_copied_like_any_other_and_outlives_its_release() {
    for device in devices() {
        let (mut owner, mut storage) = (device.storage(), device.storage());
        let mut queue = device.copy_queue().unwrap();
        let (owned, host) =
            (page(&mut owner, MIB, Memory::Device), page(&mut storage, MIB, Memory::Readback));
        storage.map_mut(host).unwrap().fill(7);
        // SAFETY: `owner` keeps the memory until the end.
        let adopted = unsafe { storage.adopt(owner.buffer(owned.page).unwrap(), MIB) };
        let adopted = StorageRange::new(adopted, 0, MIB);
        run(&storage, &mut queue, &one_copy(host, adopted)).unwrap();
        storage.release(adopted.page);

        let back = page(&mut owner, MIB, Memory::Readback);
        run(&owner, &mut queue, &one_copy(owned, back)).unwrap();
        assert!(owner.map(back).unwrap().iter().all(|&byte| byte == 7));
    }
}
