//! Fragments a pool of host memory, packs it, and checks that the bytes came along.

use restow_pools::storage::host::HostStorage;
use restow_pools::storage::{Storage, StorageError};
use restow_pools::{Fit, Layout, PassLimits, Pool, Reach, StorageHost};

fn main() -> Result<(), StorageError> {
    let storage = HostStorage::new();
    let mut pool = Pool::new(Layout::Compact, storage.limits())?;
    let queue = storage.queue();
    let mut host = StorageHost::new(storage).with_queue(queue);

    let mut blocks = Vec::new();
    for mark in 0..=255 {
        let fit = Fit::new(100_000 + 3_000 * u64::from(mark));
        let block = pool.reserve(fit, Reach::Limit, &mut host)?.ok_or(StorageError::OutOfMemory)?;
        host.storage().map_mut(pool.range(block))?.fill(mark);
        blocks.push((block, mark));
    }
    blocks.extract_if(.., |(_, mark)| *mark % 4 != 0).for_each(|(block, _)| pool.free(block));
    println!("fragmented: {}", pool.usage());

    pool.cleanup(PassLimits::NONE, &mut host)?;
    println!("packed:     {}", pool.usage());
    for (block, mark) in blocks {
        assert!(host.storage().map(pool.range(block))?.iter().all(|&byte| byte == mark));
    }
    Ok(())
}
