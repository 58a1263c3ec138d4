//! The free-range index against a list of the ranges that it has given out.

use proptest::prelude::*;
use restow_pools::{BlockId, FreeRanges};

const PAGES: [u64; 3] = [4096, 70_000, 1 << 20];

/// The largest gap between the ranges, which are `(page, offset, size)`.
fn largest_hole(live: &[(BlockId, (u32, u64, u64))]) -> u64 {
    let mut ranges: Vec<_> = live.iter().map(|(_, range)| *range).collect();
    ranges.extend(
        (0..).zip(PAGES).flat_map(|(page, size)| [(page, 0, 0), (page, size / 16 * 16, 0)]),
    );
    ranges.sort_unstable();
    let neighbours = ranges.windows(2).filter(|pair| pair[0].0 == pair[1].0);
    neighbours
        .map(|pair| pair[1].1.checked_sub(pair[0].1 + pair[0].2).expect("an overlap"))
        .max()
        .unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_request_fails_only_if_no_hole_holds_it(steps in prop::collection::vec((0..5u8, 0..19u32, any::<u32>()), 1..300)) {
        let mut index = FreeRanges::new(16);
        prop_assert_eq!(PAGES.map(|size| index.add_page(size)), [0, 1, 2]);
        let mut live = Vec::new();
        for (kind, power, random) in steps {
            if kind < 2 && !live.is_empty() {
                let (block, _) = live.swap_remove(random as usize % live.len());
                index.free(block);
            } else {
                let largest = largest_hole(&live);
                let size = if kind == 2 { largest.max(1) } else { 1 + u64::from(random) % (1 << power) };
                let block = index.allocate(size);
                prop_assert_eq!(block.is_some(), size <= largest);
                live.extend(block.map(|block| {
                    let (page, offset) = index.position(block);
                    (block, (page, offset, size.next_multiple_of(16)))
                }));
            }
            index.check_invariants();
        }
        live.drain(..).for_each(|(block, _)| index.free(block));
        prop_assert!((0..3).all(|page| index.remove_page(page)));
    }
}

#[test]
fn sizes_at_the_end_of_the_range_do_not_wrap() {
    let mut index = FreeRanges::new(256);
    let page = index.add_page(u64::MAX);
    assert_eq!(index.allocate(u64::MAX), None);
    let block = index.allocate(u64::MAX - 255).unwrap();
    assert_eq!((index.position(block), index.allocate(0)), ((page, 0), None));
    assert!(!index.remove_page(page) && !index.remove_page(7));
}

#[test]
#[should_panic = "not allocated"]
fn a_double_free_is_caught() {
    let mut index = FreeRanges::new(1);
    index.add_page(10);
    let block = index.allocate(4).unwrap();
    index.free(block);
    index.free(block);
}
