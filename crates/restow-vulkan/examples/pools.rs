//! Pools on Vulkan without the manager: the example of `docs/without-the-manager.md`.

use std::time::Duration;

use restow_pools::storage::{
    CopyList, CopyQueue, Memory, PageRequest, Storage, StorageCopy, StorageRange, Timeline,
};
use restow_pools::{Fit, Layout, PassLimits, Pool, Reach, StorageHost};
use restow_vulkan::{Gpu, VulkanQueue, VulkanStorage};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const SIZE: u64 = 1 << 20;

/// Copies one range on the queue that the moves use too, and waits for it.
fn copy(storage: &VulkanStorage, queue: &mut VulkanQueue, copy: StorageCopy) -> Result {
    let end = queue.submit(storage, &CopyList::from_iter([copy]), &[])?;
    Ok(queue.timeline().wait(end, Duration::from_secs(60))?)
}

fn main() -> Result {
    let gpu = Gpu::new()?;
    let (mut storage, mut queue) = (gpu.storage()?, gpu.copy_queue()?);
    let staging = storage.allocate(&PageRequest::new(SIZE, Memory::Readback))?.id;
    let staging = StorageRange::new(staging, 0, SIZE);
    let mut pool = Pool::new(Layout::Compact, storage.limits())?;
    let mut host = StorageHost::new(storage).with_budget(80 * SIZE);

    // A block's owner is your own number for it: here, its index in `tensors`.
    let mut tensors = Vec::new();
    for owner in 0..64 {
        let block = pool.reserve(Fit::new(SIZE).owner(owner), Reach::Limit, &mut host)?;
        let block = block.ok_or("the budget is used up")?;
        let place = pool.range(block);
        host.storage().map_mut(staging)?.fill(owner as u8);
        copy(host.storage(), &mut queue, StorageCopy { source: staging, target: place })?;
        tensors.push((block, place));
    }
    for (_, &(block, _)) in tensors.iter().enumerate().filter(|(owner, _)| owner % 4 > 0) {
        pool.free(block);
    }

    // A pool moves blocks only in a call that is lent a queue.
    let mut moving = host.moving(&mut queue);
    pool.cleanup(PassLimits::NONE, &mut moving)?;
    for moved in moving.moved() {
        tensors[moved.owner as usize].1 = moved.target;
    }
    assert_eq!(host.held_bytes(), 16 * SIZE);

    for (owner, &(_, place)) in tensors.iter().enumerate().step_by(4) {
        // A shader would bind `host.storage().buffer(place.page)` at `place.offset`.
        copy(host.storage(), &mut queue, StorageCopy { source: place, target: staging })?;
        assert!(host.storage().map(staging)?.iter().all(|&byte| byte == owner as u8));
    }

    drop(pool);
    host.release_dropped_pools();
    assert_eq!(host.held_bytes(), 0);
    Ok(())
}

#[test]
#[ignore = "needs a Vulkan device"]
fn it_keeps_every_byte() {
    main().unwrap();
}
