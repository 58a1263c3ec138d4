//! The sparse arena, counted beneath the back end.

use std::time::Duration;

use restow_storage::{PageId, Storage, StorageError};
use restow_vulkan::{CopyEngine, StorageOptions, VulkanQueue, VulkanStorage};

use crate::rig::{ENGINES, LONG, MIB, Rig, copy, gpu, noise};
use crate::shim::{Disguise, Shim, calls, held_bytes, longest_wait, plan, set_deaf};

const BIND: [&str; 3] = ["queue_bind_sparse", "wait_semaphores", "get_semaphore_counter_value"];

#[test]
#[ignore = "needs a Vulkan device"]
fn a_sparse_arena_grows_in_one_bind_and_copies_cross_its_pieces() {
    let shim = Shim::new(&gpu(), Disguise::default());
    for engine in ENGINES {
        let queue = VulkanQueue::with_engine(&shim.queue, engine).unwrap();
        let mut rig = Rig { storage: shim.storage().unwrap(), queue };
        let (arena, before) = (rig.storage.create_arena().unwrap().id, held_bytes());
        let address = rig.storage.device_address(arena);
        plan(None);
        rig.storage.grow(arena, &[2 * MIB, MIB, 2 * MIB]).unwrap();
        let binds: Vec<_> = calls().into_iter().filter(|call| !call.ends_with("_memory")).collect();
        assert_eq!((binds, held_bytes() - before), (BIND.to_vec(), 5 * MIB));

        let bytes = noise(1, 4 * MIB + 3);
        rig.write(arena, 256, &bytes).unwrap();
        rig.storage.grow(arena, &[3 * MIB, 2 * MIB]).unwrap();
        let up = copy((arena, 256), (arena, 5 * MIB + 512), 4 * MIB + 3);
        rig.run(&[up].into_iter().collect()).unwrap();
        rig.assert_holds(arena, 5 * MIB + 512, &bytes);

        assert!(matches!(rig.storage.shrink(arena, MIB), Err(StorageError::Invalid(_))));
        plan(None);
        rig.storage.shrink(arena, 5 * MIB).unwrap();
        assert_eq!((calls(), held_bytes() - before), (BIND.to_vec(), 5 * MIB));
        assert!(matches!(rig.run(&[up].into_iter().collect()), Err(StorageError::Invalid(_))));
        rig.assert_holds(arena, 256, &bytes);
        assert_eq!(rig.storage.device_address(arena), address);
        rig.storage.release(arena);
        assert_eq!(held_bytes(), before);
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_copy_within_any_piece_of_a_sparse_arena_is_exact() {
    let (gpu, bytes) = (gpu(), noise(1, MIB / 4));
    for engine in ENGINES {
        let mut rig = Rig::new(&gpu, engine);
        let arena = rig.storage.create_arena().unwrap().id;
        rig.storage.grow(arena, &[MIB; 3]).unwrap();
        for piece in 0..3 {
            let (source, target) = (piece * MIB + MIB / 2, piece * MIB + 256);
            rig.write(arena, source, &bytes).unwrap();
            let down = copy((arena, source), (arena, target), MIB / 4);
            rig.run(&[down].into_iter().collect()).unwrap();
            rig.assert_holds(arena, target, &bytes);
        }
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn sparse_arenas_never_pass_the_devices_address_space() {
    let shim = Shim::new(&gpu(), Disguise { frugal: true, ..Default::default() });
    let mut storage = shim.storage().unwrap();
    let [first, _] = [(); 2].map(|()| storage.create_arena().unwrap().id);
    assert_eq!(storage.create_arena(), Err(StorageError::OutOfMemory));
    storage.release(first);
    storage.create_arena().unwrap();
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_storage_that_was_given_no_queue_for_binds_has_no_arena() {
    let mut storage = VulkanStorage::new(gpu().device(), &StorageOptions::new()).unwrap();
    assert_eq!(storage.limits().arena, None);
    assert!(matches!(storage.create_arena(), Err(StorageError::Unsupported(_))));
    assert!(matches!(storage.grow(PageId(1), &[MIB]), Err(StorageError::Unsupported(_))));
}

/// Makes a change to an arena of two pieces while its bind cannot be seen to end. The pieces in
/// doubt must be kept until the next change.
fn unheard(change: fn(&mut VulkanStorage, PageId), held: u64, size: u64) {
    let shim = Shim::new(&gpu(), Disguise::default());
    let queue = VulkanQueue::with_engine(&shim.queue, CopyEngine::Transfer).unwrap();
    let mut rig = Rig { storage: shim.storage().unwrap(), queue };
    let (arena, bytes) = (rig.storage.create_arena().unwrap().id, noise(1, MIB));
    rig.storage.grow(arena, &[MIB, MIB]).unwrap();
    rig.write(arena, 0, &bytes).unwrap();
    set_deaf(true);
    rig.storage.set_timeout(Duration::from_millis(20));
    change(&mut rig.storage, arena);
    set_deaf(false);
    rig.storage.set_timeout(LONG);
    assert_eq!(held_bytes(), held);
    rig.storage.grow(arena, &[MIB]).unwrap();
    assert_eq!(held_bytes(), size + MIB);
    rig.write(arena, size, &bytes).unwrap();
    [0, size].into_iter().for_each(|at| rig.assert_holds(arena, at, &bytes));
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_sparse_growth_whose_end_is_never_heard_fails_and_frees_its_pieces_later() {
    let grow = |storage: &mut VulkanStorage, arena| {
        assert_eq!(storage.grow(arena, &[3 * MIB]), Err(StorageError::OutOfMemory));
    };
    unheard(grow, 5 * MIB, 2 * MIB);
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_sparse_shrink_whose_end_is_never_heard_stands_and_frees_its_pieces_later() {
    unheard(|storage, arena| storage.shrink(arena, MIB).unwrap(), 2 * MIB, MIB);
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_sparse_bind_is_waited_for_as_long_as_the_timeout_says() {
    let shim = Shim::new(&gpu(), Disguise::default());
    let mut storage = shim.storage().unwrap();
    let arena = storage.create_arena().unwrap().id;
    // Each is further from the default of 10 s than any delay on the way to the driver.
    for timeout in [8, 600].map(Duration::from_secs) {
        storage.set_timeout(timeout);
        plan(None);
        storage.grow(arena, &[MIB]).unwrap();
        storage.shrink(arena, 0).unwrap();
        assert!((timeout / 2..=timeout).contains(&longest_wait()), "{:?}", longest_wait());
    }
}
