//! The sparse arena, counted beneath the back end.

use restow_storage::{PageId, Storage, StorageError};
use restow_vulkan::{StorageOptions, VulkanQueue, VulkanStorage};

use crate::rig::{ENGINES, MIB, Rig, copy, gpu, noise};
use crate::shim::{Disguise, Shim, calls, held_bytes};

#[test]
#[ignore = "needs a Vulkan device"]
fn a_sparse_arena_grows_in_one_bind_and_copies_cross_its_pieces() {
    let shim = Shim::new(&gpu(), Disguise::default());
    for engine in ENGINES {
        let queue = VulkanQueue::with_engine(&shim.queue, engine).unwrap();
        let mut rig = Rig { storage: shim.storage().unwrap(), queue };
        let (arena, before) = (rig.storage.create_arena().unwrap().id, held_bytes());
        let address = rig.storage.device_address(arena);
        let binds = || calls().iter().filter(|&&call| call == "queue_bind_sparse").count();
        let earlier = binds();
        rig.storage.grow(arena, &[2 * MIB, MIB, 2 * MIB]).unwrap();
        assert_eq!((binds() - earlier, held_bytes() - before), (1, 5 * MIB));

        let bytes = noise(1, 4 * MIB + 3);
        rig.write(arena, 256, &bytes).unwrap();
        rig.storage.grow(arena, &[3 * MIB, 2 * MIB]).unwrap();
        let up = copy((arena, 256), (arena, 5 * MIB + 512), 4 * MIB + 3);
        rig.run(&[up].into_iter().collect()).unwrap();
        rig.assert_holds(arena, 5 * MIB + 512, &bytes);

        assert!(matches!(rig.storage.shrink(arena, MIB), Err(StorageError::Invalid(_))));
        rig.storage.shrink(arena, 5 * MIB).unwrap();
        assert_eq!(held_bytes() - before, 5 * MIB);
        assert!(matches!(rig.run(&[up].into_iter().collect()), Err(StorageError::Invalid(_))));
        rig.assert_holds(arena, 256, &bytes);
        assert_eq!(rig.storage.device_address(arena), address);
        rig.storage.release(arena);
        assert_eq!(held_bytes(), before);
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
