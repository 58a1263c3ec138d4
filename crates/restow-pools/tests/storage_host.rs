//! Pools on the plain host, without the manager.

use restow_pools::storage::sim::SimStorage;
use restow_pools::storage::{Storage, StorageRange};
use restow_pools::{BlockId, Fit, Layout, PassLimits, Pool, Reach, StorageHost};

const MIB: u64 = 1 << 20;

#[test]
fn the_reported_moves_alone_keep_a_table_of_ranges_right() {
    for layout in [Layout::Compact, Layout::Arena] {
        let storage = SimStorage::new();
        let (mut pool, mut queue) = (Pool::new(layout, storage.limits()).unwrap(), storage.queue());
        let mut host = StorageHost::new(storage);
        let (mut table, mut moves) = (vec![None::<(BlockId, StorageRange)>; 64], 0);
        for step in 0..2000u64 {
            let owner = (step * step / 7 % 64) as usize;
            table[owner].take().into_iter().for_each(|(block, _)| pool.free(block));
            let fit = Fit::new((1 + step * 7919 % 97) * 100_000).owner(owner as u32);
            let mut moving = host.moving(&mut queue);
            if step % 500 == 499 {
                pool.cleanup(PassLimits::NONE, &mut moving).unwrap();
            }
            let block = pool.reserve(fit, Reach::Limit, &mut moving).unwrap().unwrap();
            for moved in moving.moved() {
                let (_, range) = table[moved.owner as usize].as_mut().unwrap();
                assert_eq!(std::mem::replace(range, moved.target), moved.source);
                moves += 1;
            }
            table[owner] = Some((block, pool.range(block)));
            assert!(table.iter().flatten().all(|&(block, range)| pool.range(block) == range));
        }
        assert!(moves > 100, "{layout}: {moves}");
    }
}

#[test]
fn a_dropped_pool_gives_back_its_pages_and_their_budget_and_no_other_pools() {
    for &layout in Layout::ALL {
        let storage = SimStorage::new();
        let (limits, probe) = (storage.limits().clone(), storage.probe());
        let mut host = StorageHost::new(storage).with_budget(200 * MIB);
        let mut filled = |layout, size| {
            let mut pool = Pool::new(layout, &limits).unwrap();
            pool.reserve(Fit::new(size), Reach::Limit, &mut host).unwrap().map(|_| pool)
        };
        let kept = filled(Layout::Compact, 10 * MIB).unwrap();
        let first = filled(layout, 100 * MIB).unwrap();
        assert!(filled(layout, 100 * MIB).is_none(), "{layout}");
        drop(first);
        drop(filled(layout, 100 * MIB).expect("the budget is free again"));
        host.release_dropped_pools();
        assert_eq!([host.held_bytes(), probe.usage().held_bytes], [kept.reserved_bytes(); 2]);
    }
}

#[test]
fn what_the_driver_rounds_up_counts_against_the_budget() {
    let mut limits = SimStorage::default_limits();
    limits.round_pages(64 << 10, 2 * MIB);
    let mut pool = Pool::dedicated(&limits).unwrap();
    let mut host = StorageHost::new(SimStorage::with_limits(limits)).with_budget(11 * MIB);
    let reserve = || pool.reserve(Fit::new(3 * MIB), Reach::Limit, &mut host).unwrap();
    assert_eq!(std::iter::from_fn(reserve).count(), 2);
    assert_eq!(host.held_bytes(), 8 * MIB);
}

#[test]
fn a_stale_id_is_not_that_of_the_block_which_took_its_place() {
    for &layout in Layout::ALL {
        let storage = restow_storage::sim::SimStorage::new();
        let mut pool = Pool::new(layout, storage.limits()).unwrap();
        let mut host = StorageHost::new(storage);
        let mut reserve = |pool: &mut Pool| {
            pool.reserve(Fit::new(1 << 20), Reach::Limit, &mut host).unwrap().unwrap()
        };
        let mut stale = Vec::new();
        for _ in 0..8 {
            let block = reserve(&mut pool);
            assert!(!stale.contains(&block), "{layout}");
            for &old in &stale {
                let free = std::panic::AssertUnwindSafe(|| pool.free(old));
                assert!(std::panic::catch_unwind(free).is_err(), "{layout}");
            }
            pool.free(block);
            stale.push(block);
        }
        pool.check_invariants();
    }
}
