//! Tests that the blocks which one request reads follow the request, and not the size of the pool.

use alloc::vec::Vec;

use fastrand::Rng;
use restow_storage::Storage;
use restow_storage::sim::SimStorage;

use crate::{Fit, Layout, Pool, Reach, StorageHost};

/// The most blocks that one request reads in a pool of `count` small ones. One in `freed` of those is
/// freed, and requests of `size` bytes then take their room, under a tight budget if `has_budget`.
fn most_reads(layout: Layout, count: u64, freed: u32, size: u64, has_budget: bool) -> u64 {
    let (storage, mut dice) = (SimStorage::new(), Rng::with_seed(count + size));
    let (mut pool, queue) = (Pool::new(layout, storage.limits()).unwrap(), storage.queue());
    let mut host = StorageHost::new(storage).with_queue(queue);
    let mut small = |_| pool.reserve(Fit::new(dice.u64(256..8192)), Reach::Limit, &mut host);
    let blocks: Vec<_> = (0..count).map(|index| small(index).unwrap().unwrap()).collect();
    let peak = pool.used_bytes();
    if has_budget {
        host = host.with_budget(pool.reserved_bytes() + (8 << 20));
    }
    blocks.into_iter().filter(|_| dice.u32(..freed) == 0).for_each(|block| pool.free(block));

    // Without a budget they go past the old peak, so that the slack runs out too.
    // With one they stop just short, since a request that would otherwise fail may walk the pool.
    let short = (peak - pool.used_bytes()) / 50;
    let (mut most, end) = (0, if has_budget { peak - short } else { peak + peak / 50 });
    while pool.used_bytes() + size <= end {
        pool.space.index.reads.set(0);
        pool.reserve(Fit::new(size), Reach::Limit, &mut host).unwrap().expect("it fits");
        most = most.max(pool.space.index.reads.get());
    }
    most
}

#[test]
fn a_request_among_a_million_blocks_reads_a_small_part_of_them() {
    for layout in [Layout::Compact, Layout::Arena] {
        for (count, freed, size, has_budget) in [
            (1_000_000, 50, 4 << 20, true),
            (1_000_000, 2, 4 << 20, true),
            (1_000_000, 50, 6 << 20, false),
            (300_000, 5, 256 << 10, true),
            (300_000, 10, 256 << 10, false),
        ] {
            let most = most_reads(layout, count, freed, size, has_budget);
            // The request would hold this many blocks, and their neighbours may have to move too.
            let bound = 50_000 + 50 * (size / 4096);
            assert!(most <= bound, "{layout}, {count}, {size}: {most} reads");
        }
    }
}
