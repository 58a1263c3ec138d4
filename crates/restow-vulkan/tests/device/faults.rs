//! Fails each driver call of a script in turn, once and for good, in each way that it can fail.
//!
//! After a single failure the script repeats its step, and must end with every byte right. In every
//! case the errors are typed, nothing hangs, and nothing is left. The validation layer sees to it
//! that nothing is freed under running work.

use std::collections::BTreeSet;

use restow_storage::packing::{Contents, PackJob};
use restow_storage::{
    CopyList, CopyQueue, Memory, PageRequest, Storage, StorageError, StorageRange, Timeline,
};
use restow_vulkan::ash::vk;
use restow_vulkan::{CopyEngine, VulkanQueue, VulkanStream};

use crate::rig::{LONG, MIB, Rig, copy, gpu, noise};
use crate::shim::{Disguise, Fault, Shim, calls, held_bytes, held_objects, plan};

const SIZE: u64 = 8192 + 3;

fn twice<T>(mut step: impl FnMut() -> Result<T, StorageError>) -> Result<T, StorageError> {
    step().or_else(|_| step())
}

fn rig(shim: &Shim, engine: CopyEngine) -> Result<Rig, StorageError> {
    let storage = twice(|| shim.storage())?;
    Ok(Rig { storage, queue: twice(|| VulkanQueue::with_engine(&shim.queue, engine))? })
}

fn pages_and_copies(shim: &Shim) -> Result<(), StorageError> {
    let (mut rig, bytes) = (rig(shim, CopyEngine::Shader)?, noise(1, SIZE));
    let mut request = PageRequest::new(16384, Memory::Device);
    request.may_share = true;
    let a = twice(|| rig.storage.allocate(&request))?.id;
    let b = twice(|| rig.storage.allocate(&request))?.id;
    twice(|| rig.write(a, 0, &bytes))?;

    let list = CopyList::from_iter([copy((a, 0), (b, 256), rig.whole_words(SIZE))]);
    let mut stream = twice(|| VulkanStream::new(&shim.queue))?;
    let signal = stream.next_signal();
    // SAFETY: there are no commands.
    twice(|| unsafe { stream.submit(&[], &[], &signal) })?;
    let waits = [signal];
    let end = twice(|| rig.queue.submit(&rig.storage, &list, &waits))?;
    twice(|| rig.queue.timeline().reached())?;
    twice(|| rig.queue.timeline().wait(end, LONG))?;
    assert!(twice(|| rig.read(b, 256, SIZE))? == bytes);
    // It ends with work in flight.
    twice(|| rig.queue.submit(&rig.storage, &list, &[])).map(drop)
}

fn arena(shim: &Shim) -> Result<(), StorageError> {
    let (mut rig, bytes) = (rig(shim, CopyEngine::Transfer)?, noise(1, SIZE));
    let arena = twice(|| rig.storage.create_arena())?.id;
    twice(|| rig.storage.grow(arena, &[MIB]))?;
    twice(|| rig.write(arena, MIB - SIZE, &bytes))?;
    for _ in 0..2 {
        let before = held_bytes();
        twice(|| {
            rig.storage.grow(arena, &[MIB, 2 * MIB]).inspect_err(|error| {
                if *error != StorageError::DeviceLost {
                    assert_eq!(held_bytes(), before, "a failed growth kept memory");
                    let past = rig.storage.map(StorageRange::new(arena, MIB, 1));
                    assert!(matches!(past, Err(StorageError::Invalid(_))), "it kept its size");
                }
            })
        })?;
        assert_eq!(held_bytes(), before + 3 * MIB);
        twice(|| rig.write(arena, 2 * MIB - 256, &bytes))?;
        assert!(twice(|| rig.read(arena, 2 * MIB - 256, SIZE))? == bytes);
        twice(|| rig.storage.shrink(arena, MIB))?;
    }
    assert!(twice(|| rig.read(arena, MIB - SIZE, SIZE))? == bytes);
    Ok(())
}

/// Gives the names of the functions that were failed.
fn fail_each_call(script: fn(&Shim) -> Result<(), StorageError>) -> BTreeSet<&'static str> {
    let gpu = gpu();
    let run = |fault: Option<Fault>| {
        let shim = Shim::new(&gpu, Disguise { non_coherent: true, ..Default::default() });
        plan(fault);
        let outcome = script(&shim);
        assert_eq!((held_bytes(), held_objects()), (0, 0), "left after {fault:?}: {:?}", calls());
        (outcome, calls(), shim.queue.device().is_lost())
    };
    let (outcome, clean, _) = run(None);
    outcome.unwrap();

    let mut failed = BTreeSet::new();
    for (at, &name) in clean.iter().enumerate() {
        let mut ways = vec![
            (vk::Result::ERROR_OUT_OF_HOST_MEMORY, StorageError::OutOfMemory),
            (vk::Result::ERROR_DEVICE_LOST, StorageError::DeviceLost),
        ];
        match name {
            "wait_semaphores" => ways.push((vk::Result::TIMEOUT, StorageError::TimedOut)),
            "allocate_memory" => {
                ways.push((vk::Result::ERROR_OUT_OF_DEVICE_MEMORY, StorageError::OutOfMemory));
            }
            _ => {}
        }
        for ((result, error), for_good) in ways.iter().flat_map(|way| [(way, false), (way, true)]) {
            let fault = Fault { at, result: *result, for_good };
            let (outcome, calls, lost) = run(Some(fault));
            // How often a timeline is polled depends on the device's speed.
            let Some(&name) = calls.get(at) else { continue };
            failed.insert(name);
            assert_eq!(lost, *error == StorageError::DeviceLost, "{name}: {fault:?}");
            if let Err(got) = outcome {
                assert!(got == *error && (for_good || lost), "{name}: {fault:?} gave {got:?}");
            }
        }
    }
    println!("{} calls of {} functions were failed in turn", clean.len(), failed.len());
    failed
}

#[test]
#[ignore = "needs a Vulkan device"]
fn no_failed_call_loses_a_byte_or_leaks() {
    // Every fallible function of the shim but the sparse bind.
    assert_eq!(fail_each_call(pages_and_copies).len(), 17);
}

/// Compiling the shaders is slow, so each call is failed in one way only.
#[test]
#[ignore = "needs a Vulkan device"]
fn no_failed_call_of_packing_loses_a_byte_or_leaks() {
    let (gpu, mut bytes) = (gpu(), vec![0; 8192]);
    Contents::Bf16.fill(1, &mut bytes);
    for at in 0.. {
        let shim = Shim::new(&gpu, Disguise { non_coherent: true, ..Default::default() });
        let mut rig = rig(&shim, CopyEngine::Transfer).unwrap();
        let page = rig.filled(&[&bytes[..], &[0; 16384]].concat());
        let [plain, packed, unpacked] =
            [0, 8192, 16384].map(|at| StorageRange::new(page, at, 8192));
        let jobs = [PackJob::Pack { plain, packed }, PackJob::Unpack { packed, plain: unpacked }];

        plan(Some(Fault { at, result: vk::Result::ERROR_OUT_OF_HOST_MEMORY, for_good: false }));
        let submission = twice(|| rig.queue.submit_packing(&rig.storage, &jobs, &[])).unwrap();
        let has_failed = at < calls().len();
        plan(None);
        assert!(rig.read(page, unpacked.offset, 8192).unwrap() == bytes, "call {at}");
        assert!(matches!(submission.sizes.get().unwrap().as_deref(), Some([5400..5800])));
        drop((submission, rig));
        assert_eq!((held_bytes(), held_objects()), (0, 0), "call {at}");
        if !has_failed {
            return assert!(at > 15, "only {at} calls were failed");
        }
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn no_failed_call_changes_a_sparse_arena() {
    assert!(fail_each_call(arena).contains("queue_bind_sparse"));
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_loss_that_was_reported_once_is_reported_by_every_later_call() {
    let shim = Shim::new(&gpu(), Disguise::default());
    let mut rig = rig(&shim, CopyEngine::Transfer).unwrap();
    let page = rig.page(512, Memory::Upload).unwrap();
    let list = CopyList::from_iter([copy((page, 0), (page, 256), 256)]);
    let mut stream = VulkanStream::new(&shim.queue).unwrap();
    let signal = stream.next_signal();
    // SAFETY: there are no commands.
    unsafe { stream.submit(&[], &[], &signal) }.unwrap();
    plan(Some(Fault { at: 0, result: vk::Result::ERROR_DEVICE_LOST, for_good: false }));
    for error in [
        rig.page(256, Memory::Device).err(),
        rig.page(256, Memory::Device).err(),
        rig.queue.timeline().reached().err(),
        signal.timeline.wait(signal.value, LONG).err(),
        rig.run(&list).err(),
        rig.storage.map(StorageRange::new(page, 0, 1)).err(),
    ] {
        assert_eq!(error, Some(StorageError::DeviceLost));
    }
    // The runtime's work may be using the page until it has been waited for.
    rig.storage.release(page);
    let waited = vec!["create_buffer", "wait_semaphores", "get_semaphore_counter_value"];
    assert_eq!((held_bytes(), calls()), (0, waited));
}
