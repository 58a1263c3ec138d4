//! The runtime's own submissions, timelines, and what happens when they are misused or dropped.

use std::any::Any;
use std::time::Duration;

use restow_storage::{
    CopyList, CopyQueue, CopyRecorder, Memory, PageId, Storage, StorageError, StorageRange,
    Timeline, Wait,
};
use restow_vulkan::{CopyEngine, VulkanStream, VulkanTimeline};

use crate::rig::{Commands, ENGINES, Gate, LONG, MIB, Rig, copy, gpu, noise};
use crate::shim::{Disguise, Shim, calls, held_objects, plan};

#[test]
#[ignore = "needs a Vulkan device"]
fn a_streams_work_and_restows_copies_on_one_queue_run_in_the_order_submitted() {
    let gpu = gpu();
    for engine in ENGINES {
        let mut rig = Rig::new(&gpu, engine);
        let [a, b] = [(); 2].map(|()| rig.page(16 * MIB, Memory::Device).unwrap());
        let buffer = rig.storage.buffer(a).unwrap();
        let mut stream = VulkanStream::new(gpu.queue(0)).unwrap();
        let mut pool = Commands::new(gpu.queue(0));
        for byte in 0..16 {
            for word in [!0, u32::from_ne_bytes([byte; 4])] {
                // SAFETY: a fill of a whole buffer, which outlives the work.
                unsafe {
                    let raw = gpu.device().raw();
                    let (fill, ()) = pool.record(|it| raw.cmd_fill_buffer(it, buffer, 0, !0, word));
                    stream.submit(&[fill], &[], &stream.next_signal()).unwrap();
                }
            }
            let keep = copy((a, 15 * MIB), (b, u64::from(byte) * MIB), MIB);
            rig.queue.submit(&rig.storage, &[keep].into_iter().collect(), &[]).unwrap();
        }
        rig.assert_holds(b, 0, &(0..16 * MIB).map(|at| (at / MIB) as u8).collect::<Vec<_>>());
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_recorded_list_is_ordered_against_the_commands_around_it() {
    let gpu = gpu();
    for engine in ENGINES {
        let mut rig = Rig::new(&gpu, engine);
        let [a, b] = [(); 2].map(|()| rig.page(MIB, Memory::Device).unwrap());
        let (device, buffer) = (gpu.device().raw(), rig.storage.buffer(a).unwrap());
        let list = [copy((a, 0), (b, 0), MIB)].into_iter().collect();
        let mut stream = VulkanStream::new(gpu.queue(0)).unwrap();
        let (mut pool, signal) = (Commands::new(gpu.queue(0)), stream.next_signal());
        // SAFETY: it is submitted once, with `signal`, and the pages outlive it.
        unsafe {
            let (commands, ()) = pool.record(|commands| {
                device.cmd_fill_buffer(commands, buffer, 0, MIB, 0x0101_0101);
                rig.queue.recorder(commands).record(&rig.storage, &list, &signal).unwrap();
                device.cmd_fill_buffer(commands, buffer, 0, MIB, 0);
            });
            stream.submit(&[commands], &[], &signal).unwrap();
        }
        rig.assert_holds(b, 0, &vec![1; MIB as usize]);
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_submission_that_would_hang_or_turn_a_timeline_back_is_refused() {
    let (gpu, other_gpu) = (gpu(), gpu());
    let mut stream = VulkanStream::new(gpu.queue(0)).unwrap();
    let own = stream.timeline().clone();
    let [sibling, foreign] = [&gpu, &other_gpu].map(|it| VulkanTimeline::new(it.device()).unwrap());
    let at = |timeline: &VulkanTimeline, value| Wait { timeline: timeline.clone(), value };
    // SAFETY: there are no commands.
    let mut submit = |waits: &[_], signal| unsafe { stream.submit(&[], waits, &signal) };
    submit(&[], at(&own, 5)).unwrap();
    for refused in [
        submit(&[], at(&own, 5)),
        submit(&[], at(&sibling, 6)),
        submit(&[at(&own, 6)], at(&own, 6)),
        submit(&[at(&foreign, 0)], at(&own, 6)),
    ] {
        assert!(matches!(refused, Err(StorageError::Invalid(_))), "{refused:?}");
    }
    submit(&[at(&own, 5)], at(&own, 6)).unwrap();
    own.wait(6, Duration::MAX).unwrap();

    let foreign =
        other_gpu.copy_queue().unwrap().submit(&gpu.storage().unwrap(), &CopyList::new(), &[]);
    assert!(matches!(foreign, Err(StorageError::Invalid(_))));
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_wait_times_out_and_a_later_one_succeeds_through_a_borrowed_semaphore() {
    let gpu = gpu();
    let mut rig = Rig::new(&gpu, CopyEngine::Shader);
    let bytes = noise(1, MIB);
    let (a, b) = (rig.filled(&bytes), rig.page(MIB, Memory::Device).unwrap());
    let gate = Gate::new(gpu.device());
    let list = [copy((a, 0), (b, 0), MIB)].into_iter().collect();
    let end = rig.queue.submit(&rig.storage, &list, &gate.0).unwrap();
    // SAFETY: the queue outlives it.
    let borrowed = unsafe { VulkanTimeline::from_raw(gpu.device(), rig.queue.timeline().raw()) };
    assert_eq!(&borrowed, rig.queue.timeline());
    assert_eq!(borrowed.wait(end, Duration::from_millis(5)), Err(StorageError::TimedOut));
    drop(gate);
    borrowed.wait(end, LONG).unwrap();
    drop(borrowed);
    rig.assert_holds(b, 0, &bytes);
}

/// Does `too_early` while a copy within the first 2 MiB of a page is held back for a moment.
fn waits_for_the_copy(page: fn(&mut Rig) -> PageId, too_early: fn(Rig, PageId) -> Box<dyn Any>) {
    let gpu = gpu();
    let mut rig = Rig::new(&gpu, CopyEngine::Shader);
    let (page, gate) = (page(&mut rig), Gate::new(gpu.device()));
    let list = [copy((page, 0), (page, MIB), MIB)].into_iter().collect();
    let end = rig.queue.submit(&rig.storage, &list, &gate.0).unwrap();
    let timeline = rig.queue.timeline().clone();
    let opener = std::thread::spawn(|| {
        std::thread::sleep(Duration::from_millis(100));
        drop(gate);
    });
    let _what_is_left = too_early(rig, page);
    assert_eq!(timeline.reached(), Ok(end));
    opener.join().unwrap();
}

#[test]
#[ignore = "needs a Vulkan device"]
fn dropping_the_storage_or_the_queue_or_releasing_a_page_waits_for_the_copies_in_flight() {
    let page = |rig: &mut Rig| rig.page(2 * MIB, Memory::Device).unwrap();
    waits_for_the_copy(page, |rig, _| Box::new(rig.queue));
    waits_for_the_copy(page, |rig, _| Box::new(rig.storage));
    waits_for_the_copy(page, |mut rig, page| {
        rig.storage.release(page);
        Box::new(rig)
    });
}

#[test]
#[ignore = "needs a Vulkan device"]
fn every_mapping_waits_for_a_copy_of_its_bytes_except_one_that_reads_the_source() {
    let page = |rig: &mut Rig| rig.page(2 * MIB, Memory::Readback).unwrap();
    waits_for_the_copy(page, |mut rig, page| {
        rig.storage.map(StorageRange::new(page, 2 * MIB - 1, 1)).unwrap();
        Box::new(rig)
    });
    waits_for_the_copy(page, |mut rig, page| {
        rig.storage.map_mut(StorageRange::new(page, MIB, 1)).unwrap();
        Box::new(rig)
    });
    waits_for_the_copy(page, |mut rig, page| {
        rig.storage.map_mut(StorageRange::new(page, MIB - 1, 1)).unwrap();
        Box::new(rig)
    });

    let gpu = gpu();
    let mut rig = Rig::new(&gpu, CopyEngine::Transfer);
    let (page, gate) = (page(&mut rig), Gate::new(gpu.device()));
    let list = [copy((page, 0), (page, MIB), MIB)].into_iter().collect();
    rig.queue.submit(&rig.storage, &list, &gate.0).unwrap();
    rig.storage.map(StorageRange::new(page, 0, MIB)).unwrap();
    rig.storage.set_timeout(Duration::ZERO);
    let source = rig.storage.map_mut(StorageRange::new(page, 0, MIB));
    assert_eq!(source.err(), Some(StorageError::TimedOut));
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_recorded_copy_never_reads_a_slice_that_is_lent_for_writing() {
    let gpu = gpu();
    let mut rig = Rig::new(&gpu, CopyEngine::Transfer);
    let (page, target) = (rig.page(512, Memory::Readback).unwrap(), rig.filled(&[0; 256]));
    let [source, beside] = [0, 256].map(|offset| StorageRange::new(page, offset, 256));
    rig.storage.map_mut(source).unwrap().fill(1);
    let start = rig.storage.map(source).unwrap().as_ptr();

    let mut stream = VulkanStream::new(gpu.queue(0)).unwrap();
    let (mut pool, signal) = (Commands::new(gpu.queue(0)), stream.next_signal());
    let list = [copy((page, 0), (target, 0), 256)].into_iter().collect();
    let (commands, ()) = pool.record(|commands| {
        // SAFETY: it is recording, and is submitted once, with `signal`.
        unsafe { rig.queue.recorder(commands) }.record(&rig.storage, &list, &signal).unwrap();
    });
    assert_eq!(rig.storage.map_mut(beside).unwrap().as_ptr(), start.wrapping_add(256));
    let mut lent = rig.storage.map_mut(source).unwrap();
    assert_eq!(*lent, [1; 256]);
    lent.fill(2);
    // SAFETY: the pool and the pages outlive the work, which writes no mapped byte.
    unsafe { stream.submit(&[commands], &[], &signal) }.unwrap();
    signal.timeline.wait(signal.value, LONG).unwrap();
    rig.assert_holds(target, 0, &[1; 256]);

    drop(lent);
    let direct = rig.storage.map_mut(source).unwrap();
    assert_eq!((direct.as_ptr(), &*direct), (start, &[2; 256][..]));
}

#[test]
#[ignore = "needs a Vulkan device"]
fn shrinking_a_sparse_arena_waits_for_the_copies_in_what_it_gives_up() {
    let arena = |rig: &mut Rig| {
        let arena = rig.storage.create_arena().unwrap().id;
        rig.storage.grow(arena, &[MIB, MIB]).unwrap();
        arena
    };
    waits_for_the_copy(arena, |mut rig, arena| {
        rig.storage.shrink(arena, MIB).unwrap();
        Box::new(rig)
    });
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_timeline_that_was_waited_on_is_kept_until_a_later_batch_has_ended() {
    let shim = Shim::new(&gpu(), Disguise::default());
    let mut stream = VulkanStream::new(&shim.queue).unwrap();
    let mut run = |with_wait: bool| {
        let timeline = with_wait.then(|| VulkanTimeline::new(shim.queue.device()).unwrap());
        let (wait, signal) =
            (timeline.map(|timeline| Wait { timeline, value: 0 }), stream.next_signal());
        // SAFETY: there are no commands.
        unsafe { stream.submit(&[], wait.as_slice(), &signal) }.unwrap();
        signal.timeline.wait(signal.value, LONG).unwrap();
    };
    let before = held_objects();
    run(true);
    assert_eq!(held_objects(), before + 1);
    (0..2).for_each(|_| run(false));
    assert_eq!(held_objects(), before);

    run(true);
    plan(None);
    drop(stream);
    assert_eq!(
        (calls(), held_objects()),
        (
            vec![
                "create_semaphore",
                "queue_submit",
                "wait_semaphores",
                "get_semaphore_counter_value"
            ],
            0
        )
    );
}
