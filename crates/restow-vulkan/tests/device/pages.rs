//! What pages take from the driver and give back, counted beneath the back end.

use restow::{Config, Layout, Manager};
use restow_storage::{Memory, Page, PageRequest, Storage, StorageError, StorageRange};
use restow_vulkan::{StorageOptions, VulkanStorage};

use crate::rig::{MIB, gpu};
use crate::shim::{Disguise, Shim, held_bytes};

fn small(storage: &mut VulkanStorage, size: u64, room: u64) -> Result<Page, StorageError> {
    let mut request = PageRequest::new(size, Memory::Upload);
    (request.may_share, request.room) = (true, room);
    storage.allocate(&request)
}

#[test]
#[ignore = "needs a Vulkan device"]
fn the_driver_holds_exactly_the_backings_of_the_pages_that_are_left() {
    let shim = Shim::new(&gpu(), Disguise::default());
    let mut storage = shim.storage().unwrap();
    let large = storage.allocate(&PageRequest::new(5 * MIB + 256, Memory::Device)).unwrap();
    assert_eq!(held_bytes(), large.backing.size);

    let pages: Vec<_> = (0..33).map(|_| small(&mut storage, 64 << 10, !0).unwrap()).collect();
    assert!(pages[..32].iter().all(|page| page.backing.id == pages[0].backing.id));
    assert_eq!(held_bytes(), large.backing.size + 4 * MIB);
    storage.release(large.id);
    pages[1..].iter().for_each(|page| storage.release(page.id));
    assert_eq!(held_bytes(), pages[0].backing.size);
    storage.release(pages[0].id);
    assert_eq!(held_bytes(), 0);
}

#[test]
#[ignore = "needs a Vulkan device"]
fn what_nvidias_driver_rounds_up_is_reported_and_within_the_budget() {
    let shim = Shim::new(&gpu(), Disguise { nvidia: true, ..Default::default() });
    for layout in [Layout::Compact, Layout::Adaptive, Layout::Exclusive] {
        for (budget, size) in [(3 * MIB, 100_000), (41 * MIB, 3 * MIB + 256), (99 * MIB, 7_000_000)]
        {
            let config = Config::new().layout(layout).budget(budget);
            let manager = Manager::new(shim.storage().unwrap(), config).unwrap();
            let handles: Vec<_> = std::iter::from_fn(|| manager.reserve(size).ok()).collect();
            assert_eq!(held_bytes(), manager.report().reserved_bytes, "{layout}, {budget}");
            assert!(
                held_bytes() <= budget && handles.len() as u64 * size > budget / 2,
                "{layout}, {budget}"
            );
        }
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_small_page_takes_a_block_its_own_memory_or_nothing_as_the_room_allows() {
    let mut storage = gpu().storage().unwrap();
    assert_eq!(small(&mut storage, 64 << 10, 0), Err(StorageError::OutOfMemory));
    assert_eq!(small(&mut storage, 64 << 10, MIB).unwrap().backing.size, 64 << 10);
    let block = small(&mut storage, 64 << 10, 2 * MIB).unwrap().backing;
    assert_eq!(block.size, 2 * MIB);
    let free = small(&mut storage, 64 << 10, 0).unwrap().backing;
    assert_eq!((free.id, free.offset), (block.id, 64 << 10));
}

#[test]
#[ignore = "needs a Vulkan device"]
fn the_range_of_a_released_page_is_reused_only_once_its_mapping_is_gone() {
    let shim = Shim::new(&gpu(), Disguise::default());
    let mut storage = shim.storage().unwrap();
    let [first, _keeps_the_block] = [(); 2].map(|()| small(&mut storage, 4096, !0).unwrap());
    let mapping = storage.map_mut(StorageRange::new(first.id, 0, 4096)).unwrap();
    storage.release(first.id);
    assert_ne!(small(&mut storage, 4096, 0).unwrap().backing, first.backing);
    drop(mapping);
    let again = small(&mut storage, 4096, 0).unwrap();
    assert_eq!(again.backing, first.backing);

    let mut mapping = storage.map_mut(StorageRange::new(again.id, 0, 4096)).unwrap();
    drop(storage);
    mapping.fill(7);
    assert_eq!(held_bytes(), 2 * MIB);
    drop(mapping);
    assert_eq!(held_bytes(), 0);
}

#[test]
#[ignore = "needs a Vulkan device"]
fn the_memory_type_can_be_overridden_but_not_with_one_that_does_not_exist() {
    let gpu = gpu();
    let with = |index| {
        let options = StorageOptions::new().memory_type(Memory::Device, index);
        VulkanStorage::new(gpu.device(), &options)
    };
    let visible = gpu.storage().unwrap().memory_type(Memory::Readback).unwrap();
    let storage = with(visible).unwrap();
    assert_eq!(storage.memory_type(Memory::Device), Some(visible));
    assert!(storage.limits().maps_device_memory);
    for index in [31, 32, u32::MAX] {
        assert!(matches!(with(index), Err(StorageError::Invalid(_))));
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn there_is_headroom_exactly_where_the_driver_has_a_budget() {
    let gpu = gpu();
    let storage = gpu.storage().unwrap();
    assert_eq!(storage.headroom().is_some(), gpu.info().memory_budget);
    assert!(storage.headroom() <= storage.limits().capacity);
}
