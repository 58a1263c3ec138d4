//! The least that Vulkan allows a device to offer, simulated on top of the real one.

use restow_storage::conformance::Suite;
use restow_storage::{Memory, PageRequest, Storage, StorageError, StorageRange};
use restow_vulkan::ash::vk;
use restow_vulkan::{CopyEngine, StorageOptions, VulkanQueue, VulkanStorage};

use crate::rig::{ENGINES, MIB, Rig, copy, gpu, noise};
use crate::shim::{Disguise, Shim};

fn conforms(shim: &Shim, engine: CopyEngine) {
    let [mut one, mut other] =
        [(); 2].map(|()| VulkanQueue::with_engine(&shim.queue, engine).unwrap());
    Suite::new().run(&mut shim.storage().unwrap(), &mut one, &mut other).unwrap();
}

#[test]
#[ignore = "needs a Vulkan device"]
fn both_engines_conform_where_no_memory_is_coherent() {
    let shim = Shim::new(&gpu(), Disguise { non_coherent: true, ..Default::default() });
    ENGINES.into_iter().for_each(|engine| conforms(&shim, engine));
}

#[test]
#[ignore = "needs a Vulkan device"]
fn mappings_in_one_non_coherent_atom_exclude_each_other() {
    let shim = Shim::new(&gpu(), Disguise { non_coherent: true, ..Default::default() });
    let mut storage = shim.storage().unwrap();
    let page = storage.allocate(&PageRequest::new(1024, Memory::Upload)).unwrap().id;
    let mut first = storage.map_mut(StorageRange::new(page, 3, 5)).unwrap();
    first.copy_from_slice(b"first");
    assert_eq!(storage.map(StorageRange::new(page, 8, 1)).err(), Some(StorageError::Mapped));
    storage.map_mut(StorageRange::new(page, 256, 1)).unwrap().fill(1);
    drop(first);
    assert_eq!(*storage.map(StorageRange::new(page, 3, 5)).unwrap(), *b"first");
}

#[test]
#[ignore = "needs a Vulkan device"]
fn without_addresses_the_transfer_engine_is_chosen_and_conforms() {
    let shim = Shim::new(&gpu(), Disguise { no_addresses: true, ..Default::default() });
    let refused = VulkanQueue::with_engine(&shim.queue, CopyEngine::Shader);
    assert!(matches!(refused, Err(StorageError::Unsupported(_))));
    assert_eq!(CopyEngine::best(&shim.queue), CopyEngine::Transfer);
    let addressed = StorageOptions::new().usage(vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS);
    let refused = VulkanStorage::new(shim.queue.device(), &addressed);
    assert!(matches!(refused, Err(StorageError::Invalid(_))));
    conforms(&shim, CopyEngine::Transfer);
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_frugal_devices_limits_are_reported_and_never_passed() {
    let shim = Shim::new(&gpu(), Disguise { frugal: true, ..Default::default() });
    let mut storage = shim.storage().unwrap();
    let limits = storage.limits().clone();
    assert_eq!((limits.max_page_size, limits.max_binding_size), (1024 * MIB, 128 * MIB));
    let refused = storage.allocate(&PageRequest::new(1024 * MIB + 256, Memory::Device));
    assert!(matches!(refused, Err(StorageError::BufferTooBig { .. })));

    let mut one = || storage.allocate(&PageRequest::new(256, Memory::Device));
    let pages: Vec<_> = (0..limits.max_driver_allocations).map(|_| one().unwrap()).collect();
    assert_eq!(one(), Err(StorageError::OutOfMemory));
    storage.release(pages[0].id);
    storage.allocate(&PageRequest::new(256, Memory::Device)).unwrap();
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_wave_wider_than_the_grid_is_folded_and_a_table_with_no_memory_is_done_without() {
    let shim = Shim::new(&gpu(), Disguise { frugal: true, ..Default::default() });
    let queue = VulkanQueue::with_engine(&shim.queue, CopyEngine::Shader).unwrap();
    let mut rig = Rig { storage: shim.storage().unwrap(), queue };
    let mut bytes = noise(1, 4 * MIB);
    let (a, b) = (rig.filled(&bytes), rig.filled(&noise(2, 4 * MIB)));
    rig.run(&[copy((a, 0), (b, 0), 4 * MIB)].into_iter().collect()).unwrap();
    rig.assert_holds(b, 0, &bytes);

    let last = std::iter::from_fn(|| rig.page(256, Memory::Device).ok()).last().unwrap();
    let mut list = restow_storage::CopyList::new();
    for at in (0..40_000).map(|index| index * 32) {
        list.push(copy((a, at), (b, at + 16), 16));
        bytes.copy_within(at as usize..at as usize + 16, at as usize + 16);
        if at % 4096 == 0 {
            list.barrier();
        }
    }
    rig.run(&list).unwrap();
    rig.storage.release(last);
    rig.assert_holds(b, 0, &bytes);
}

#[test]
#[ignore = "needs a Vulkan device"]
fn an_adopted_buffer_counts_as_an_allocation_and_outlives_its_release() {
    let shim = Shim::new(&gpu(), Disguise { frugal: true, ..Default::default() });
    let [mut owner, mut guest] = [(); 2].map(|()| Rig {
        storage: shim.storage().unwrap(),
        queue: VulkanQueue::with_engine(&shim.queue, CopyEngine::Transfer).unwrap(),
    });
    let bytes = noise(1, 4096);
    let owned = owner.filled(&bytes);
    let buffer = owner.storage.buffer(owned).unwrap();
    // SAFETY: it is a page of another storage on the same device, which lives until the end.
    let adopt = || unsafe { guest.storage.adopt(4096, || Ok(buffer)) }.ok();
    let mut pages: Vec<_> = std::iter::from_fn(adopt).take(1000).collect();
    assert_eq!(pages.len() as u64, owner.storage.limits().max_driver_allocations - 1);

    pages.drain(1..).for_each(|page| guest.storage.release(page));
    guest.assert_holds(pages[0], 0, &bytes);
    guest.storage.release(pages[0]);
    owner.assert_holds(owned, 0, &bytes);
}
