//! Pools on their own, with the plain host.

use restow_pools::storage::faults::{Call, Fault, Faults, FaultyStorage};
use restow_pools::storage::reorder::{Options, ReorderDevice, ReorderStorage};
use restow_pools::storage::sim::SimStorage;
use restow_pools::storage::{Limits, Storage, StorageError, StorageRange};
use restow_pools::{
    BlockId, Fit, Host, Layout, OutdatedPages, PassLimits, Pool, PoolUsage, Reach, StorageHost,
};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

fn simulated(layout: Layout, limits: Limits) -> (Pool, StorageHost<SimStorage>) {
    let pool = Pool::new(layout, &limits).unwrap();
    let storage = SimStorage::with_limits(limits);
    let queue = storage.queue();
    (pool, StorageHost::new(storage).with_queue(queue))
}

fn reserve(pool: &mut Pool, size: u64, host: &mut dyn Host) -> BlockId {
    pool.reserve(Fit::new(size), Reach::Limit, host).unwrap().unwrap()
}

fn buckets(limits: &Limits) -> Vec<u64> {
    let usage = Pool::new(Layout::Exclusive, limits).unwrap().usage();
    usage.buckets.iter().map(|bucket| bucket.page_size).collect()
}

#[test]
fn outdated_pages_are_planned_fewest_live_bytes_first() {
    let mut limits = Limits::new(1, 100);
    limits.min_page_size = 5;
    let (mut pool, mut host) = simulated(Layout::Adaptive, limits);
    let [three, _, one, filler, four] =
        [3, 2, 1, 4, 4].map(|size| reserve(&mut pool, size, &mut host));
    pool.free(filler);
    assert_eq!(OutdatedPages::of(&pool).iter().count(), 0);

    reserve(&mut pool, 6, &mut host);
    let planned = |pool: &Pool| OutdatedPages::of(pool).iter().collect::<Vec<_>>();
    let [three_page, one_page, four_page] = [three, one, four].map(|block| pool.range(block).page);
    assert_eq!(planned(&pool), [(one_page, 1), (four_page, 4), (three_page, 5)]);

    pool.pin(three);
    pool.guard(one);
    assert_eq!(planned(&pool), [(four_page, 4)]);
    pool.free(four);
    assert_eq!(planned(&pool), []);
}

#[test]
fn an_outdated_page_is_emptied_wholly_or_not_at_all() {
    let (mut pool, mut host) = simulated(Layout::Adaptive, SimStorage::default_limits());
    let old = [MIB, MIB].map(|size| reserve(&mut pool, size, &mut host));
    let large = reserve(&mut pool, 3 * MIB, &mut host);
    assert_eq!(pool.cleanup(PassLimits::NONE, &mut host).unwrap().moves, 0);
    assert_eq!(pool.usage().outdated_pages, 1);

    pool.free(old[0]);
    assert_eq!(pool.cleanup(PassLimits::NONE, &mut host).unwrap().moves, 1);
    assert_eq!((pool.usage().pages, pool.range(old[1]).page), (1, pool.range(large).page));
}

#[test]
fn a_refused_page_outdates_nothing() {
    let (mut pool, host) = simulated(Layout::Adaptive, SimStorage::default_limits());
    let mut host = host.with_budget(8 * MIB);
    reserve(&mut pool, MIB, &mut host);
    assert_eq!(pool.reserve(Fit::new(7 * MIB), Reach::Limit, &mut host), Ok(None));
    assert_eq!((pool.usage().page_size, pool.usage().outdated_pages), (Some(2 * MIB), 0));
}

#[test]
fn buckets_rise_evenly_from_32_kib_to_the_largest_aligned_page() {
    let sizes = buckets(&Limits::new(256, (4 << 30) + 100));
    assert_eq!((sizes.len(), sizes[0], sizes[23]), (24, 32 * KIB, 4 << 30));
    assert!(sizes.iter().all(|size| size % 256 == 0));
    assert!(sizes.windows(2).all(|pair| (1.66..1.68).contains(&(pair[1] as f64 / pair[0] as f64))));
    assert_eq!(buckets(&Limits::new(256, 1000)), [768]);
    assert_eq!(buckets(&Limits::new(4096, 40 * KIB)), [32 * KIB, 36 * KIB, 40 * KIB]);
}

#[test]
fn an_exclusive_page_is_reused_only_in_its_bucket_and_released_after_5000_allocations() {
    let (mut pool, mut host) = simulated(Layout::Exclusive, SimStorage::default_limits());
    let large = reserve(&mut pool, 10 * MIB, &mut host);
    let page = pool.range(large).page;
    pool.free(large);
    assert_eq!(pool.try_reserve(Fit::new(MIB)), None);
    let again = pool.try_reserve(Fit::new(10 * MIB - 1000)).unwrap();
    assert_eq!(pool.range(again).page, page);
    pool.free(again);

    for allocations in 0..=5000 {
        let small = reserve(&mut pool, 1, &mut host);
        assert_eq!(pool.usage().pages, if allocations < 5000 { 2 } else { 1 }, "{allocations}");
        pool.free(small);
    }
    assert!(pool.usage().to_string().ends_with("32.00 KiB: 0 of 1 pages in use"));
    pool.cleanup(PassLimits::NONE, &mut host).unwrap();
    assert_eq!(pool.reserved_bytes(), 0);
}

#[test]
fn a_small_block_does_not_strand_a_large_page() {
    for layout in [Layout::Compact, Layout::Adaptive] {
        let (mut pool, mut host) = simulated(layout, SimStorage::default_limits());
        let large = reserve(&mut pool, 110 * MIB, &mut host);
        pool.free(large);
        reserve(&mut pool, 4 * KIB, &mut host);
        pool.trim(&mut host).unwrap();
        assert_eq!(pool.reserved_bytes(), 2 * MIB, "{layout}");
    }
}

#[test]
fn limits_that_contradict_themselves_are_refused() {
    let mut coarse_copies = Limits::new(4, MIB);
    coarse_copies.copy_alignment = 8;
    for limits in [Limits::new(3, MIB), Limits::new(0, MIB), Limits::new(256, 255), coarse_copies] {
        assert!(matches!(Pool::new(Layout::Compact, &limits), Err(StorageError::Invalid(_))));
    }
    let plain = Limits::new(256, MIB);
    assert!(matches!(Pool::new(Layout::Arena, &plain), Err(StorageError::Unsupported(_))));
    assert_eq!(Layout::best(&plain), Layout::Compact);
}

/// A half-empty pool on a device that runs copies only when they are waited for.
struct Fragmented {
    pool: Pool,
    host: StorageHost<FaultyStorage<ReorderStorage>>,
    faults: Faults,
    device: ReorderDevice,
    blocks: Vec<(BlockId, u8)>,
}

impl Fragmented {
    fn new(layout: Layout) -> Self {
        let storage =
            ReorderStorage::with_options(Options::new().limits(|l| l.min_page_size = 64 * KIB));
        let (faults, device) = (Faults::new(), storage.device());
        let mut pool = Pool::new(layout, storage.limits()).unwrap();
        let mut host =
            StorageHost::new(faults.storage(storage)).with_queue(faults.queue(device.queue()));
        let mut blocks = Vec::new();
        for mark in 0..100 {
            let block = reserve(&mut pool, 9 * KIB + 256 * u64::from(mark), &mut host);
            host.storage().map_mut(pool.range(block)).unwrap().fill(mark);
            blocks.push((block, mark));
        }
        blocks.extract_if(.., |(_, mark)| *mark % 2 == 0).for_each(|(block, _)| pool.free(block));
        Self { pool, host, faults, device, blocks }
    }

    fn ranges(&self) -> Vec<StorageRange> {
        self.blocks.iter().map(|&(block, _)| self.pool.range(block)).collect()
    }

    fn assert_recovers(mut self) {
        self.faults.heal();
        self.device.finish();
        assert!(self.pool.cleanup(PassLimits::NONE, &mut self.host).unwrap().finished);
        assert!(self.pool.cleanup(PassLimits::NONE, &mut self.host).unwrap().finished);
        self.pool.check_invariants();
        let usage = self.pool.usage();
        assert!(usage.reserved_bytes < usage.used_bytes + 80 * KIB, "{usage}");
        for (range, (_, mark)) in self.ranges().into_iter().zip(&self.blocks) {
            assert!(self.host.storage().map(range).unwrap().iter().all(|byte| byte == mark));
        }
        self.device.assert_clean();
    }
}

#[test]
fn a_refused_copy_moves_nothing_and_a_retry_works() {
    let mut test = Fragmented::new(Layout::Compact);
    let before = test.ranges();
    let error = StorageError::Driver("no".into());
    // The first submission only waits for the device.
    test.faults.inject(Fault::once(error.clone()).on(Call::Submit).after(1));
    assert_eq!(test.pool.cleanup(PassLimits::NONE, &mut test.host), Err(error));
    assert_eq!(test.ranges(), before);
    test.assert_recovers();
}

#[test]
fn after_any_wait_times_out_nothing_is_reused_early_or_lost() {
    for layout in [Layout::Compact, Layout::Arena] {
        for waits in 0.. {
            let mut test = Fragmented::new(layout);
            test.faults.inject(Fault::for_good(StorageError::TimedOut).on(Call::Wait).after(waits));
            if test.pool.cleanup(PassLimits::NONE, &mut test.host).is_ok() {
                assert!(waits >= 2);
                break;
            }
            // The device reports any of these that touches a range under the unfinished copies.
            let fresh: Vec<_> =
                std::iter::from_fn(|| test.pool.try_reserve(Fit::new(KIB))).collect();
            for &block in &fresh {
                test.host.storage().map_mut(test.pool.range(block)).unwrap().fill(0xEE);
            }
            fresh.into_iter().for_each(|block| test.pool.free(block));
            test.pool.trim(&mut test.host).unwrap();
            test.assert_recovers();
        }
    }
}

#[test]
fn a_pass_keeps_to_its_limits_and_the_passes_finish() {
    for layout in [Layout::Compact, Layout::Arena] {
        for limits in [PassLimits::bytes(100 * KIB), PassLimits::NONE.moves(3)] {
            let mut test = Fragmented::new(layout);
            let passes = (1..100).find(|_| {
                let before = test.ranges();
                let pass = test.pool.cleanup(limits, &mut test.host).unwrap();
                let moved: Vec<_> =
                    test.ranges().into_iter().zip(before).filter(|(a, b)| a != b).collect();
                assert_eq!(moved.len() as u64, pass.moves);
                assert_eq!(
                    moved.iter().map(|(range, _)| range.size).sum::<u64>(),
                    pass.moved_bytes
                );
                assert!(pass.moves <= limits.moves && pass.moved_bytes <= limits.bytes);
                pass.finished
            });
            assert!(passes.is_some_and(|passes| passes > 2), "{passes:?}");
            test.assert_recovers();
        }
    }
}

fn with_standard_pieces() -> (Pool, StorageHost<SimStorage>) {
    let mut limits = SimStorage::default_limits();
    limits.standard_piece = Some(32 * MIB);
    simulated(Layout::Stable, limits)
}

#[test]
fn with_a_standard_piece_the_stable_layout_grows_by_whole_pieces_and_stitches_nothing() {
    let (mut pool, mut host) = with_standard_pieces();
    let blocks = [3, 50, 9, 20, 70].map(|size| reserve(&mut pool, size * MIB + KIB, &mut host));
    assert_eq!(pool.usage().reserved_bytes, 160 * MIB);
    [blocks[1], blocks[3]].into_iter().for_each(|block| pool.free(block));
    let larger = reserve(&mut pool, 64 * MIB, &mut host);
    assert_eq!((pool.stitched_from(larger), pool.usage().reserved_bytes), (None, 224 * MIB));
    pool.check_invariants();
}

/// Makes two blocks of each size in turn, as an optimizer makes its two moments.
fn moments(pool: &mut Pool, host: &mut StorageHost<SimStorage>) -> Vec<[BlockId; 2]> {
    let sizes = [12, 4, 16, 16, 3, 50].into_iter().cycle().take(24);
    sizes.map(|size| [(); 2].map(|()| reserve(pool, size * MIB, host))).collect()
}

#[test]
fn with_a_standard_piece_pairs_that_last_share_no_piece_and_are_reused_and_released() {
    let (mut pool, mut host) = with_standard_pieces();
    let pairs = moments(&mut pool, &mut host);
    let pages =
        |side: usize| pairs[3..].iter().map(|pair| pool.range(pair[side]).page).collect::<Vec<_>>();
    let (firsts, seconds) = (pages(0), pages(1));
    assert!(firsts.iter().all(|page| !seconds.contains(page)));
    let PoolUsage { reserved_bytes, used_bytes, .. } = pool.usage();
    assert!(reserved_bytes < used_bytes + 64 * MIB);

    pairs.into_iter().flatten().for_each(|block| pool.free(block));
    let pairs = moments(&mut pool, &mut host);
    assert_eq!(pool.usage().reserved_bytes, reserved_bytes);
    pairs.into_iter().flatten().for_each(|block| pool.free(block));
    pool.trim(&mut host).unwrap();
    assert_eq!(pool.usage().reserved_bytes, 0);
    pool.check_invariants();
}

#[test]
fn under_a_limit_any_block_gets_the_memory_that_pairs_have_left() {
    for size in [512 * KIB, 20 * MIB, 800 * MIB] {
        let (mut pool, mut host) = with_standard_pieces();
        moments(&mut pool, &mut host).into_iter().flatten().for_each(|block| pool.free(block));
        let mut host = host.with_budget(pool.usage().reserved_bytes);
        let blocks: Vec<_> =
            (0..800 * MIB / size).map(|_| reserve(&mut pool, size, &mut host)).collect();
        let stitched = blocks.iter().filter(|&&block| pool.stitched_from(block).is_some()).count();
        assert!(stitched <= 1, "{stitched} blocks of {size} bytes were stitched");
        pool.check_invariants();
    }
}

#[test]
fn with_a_standard_piece_a_models_weights_stay_together_although_some_come_in_pairs() {
    for layer in [[8, 8, 8, 8, 22, 22, 22], [8, 2, 2, 8, 28, 28, 28], [16; 7]] {
        let (mut pool, mut host) = with_standard_pieces();
        let sizes = layer.into_iter().cycle().take(70);
        let weights: Vec<_> = sizes.map(|size| reserve(&mut pool, size * MIB, &mut host)).collect();
        assert!(weights.iter().all(|&it| pool.range(it).page == pool.range(weights[0]).page));
    }
}
