//! Finds out whether a wave writes bytes that it also reads or writes.
//!
//! Its ranges are put in order, and each is held against those before it. A GPU copies 64 KiB in less
//! time than a comparison sort takes to place one range. So they are first dealt into as many buckets
//! as there are copies, by their address, which leaves next to nothing to compare.

use alloc::vec::Vec;

use crate::{StorageCopy, StorageRange};

/// Memory that the waves of one list share.
#[derive(Default)]
pub(crate) struct RaceFinder {
    /// The ranges, each as twice its copy's index, plus one for a target.
    order: Vec<usize>,
    /// Each bucket's place in `order`.
    buckets: Vec<usize>,
}

impl RaceFinder {
    /// Whether any written range overlaps another range.
    pub(crate) fn races(&mut self, wave: &[StorageCopy]) -> bool {
        self.sort(wave);
        let (mut page, mut touched_to, mut written_to) = (None, 0, 0);
        self.order.iter().any(|&number| {
            let (range, is_written) = (range_of(wave, number), number % 2 == 1);
            if page.replace(range.page) != Some(range.page) {
                (touched_to, written_to) = (0, 0);
            }
            let clashes = range.offset < if is_written { touched_to } else { written_to };
            touched_to = touched_to.max(range.end());
            written_to = if is_written { range.end() } else { written_to };
            clashes
        })
    }

    /// Orders the ranges by page and offset. It leaves out pages that lie before or after all that are
    /// written, since nothing races there.
    fn sort(&mut self, wave: &[StorageCopy]) {
        let (mut first_page, mut last_page, mut last_offset) = (u64::MAX, 0, 0);
        for StorageCopy { source, target } in wave {
            first_page = first_page.min(target.page.0);
            last_page = last_page.max(target.page.0);
            last_offset = last_offset.max(source.offset).max(target.offset);
        }
        let offset_bits = u64::BITS - last_offset.leading_zeros();
        let address = |page: u64, offset: u64| {
            u128::from(page.wrapping_sub(first_page)) << offset_bits | u128::from(offset)
        };
        let last = address(last_page, last_offset);
        let shift = (u128::BITS - last.leading_zeros())
            .saturating_sub(usize::BITS - wave.len().leading_zeros());
        let bucket_of = |number| {
            let StorageRange { page, offset, .. } = range_of(wave, number);
            let may_race = (first_page..=last_page).contains(&page.0);
            may_race.then(|| (address(page.0, offset) >> shift) as usize)
        };

        let Self { order, buckets } = self;
        buckets.clear();
        buckets.resize((last >> shift) as usize + 1, 0);
        (0..2 * wave.len()).filter_map(bucket_of).for_each(|bucket| buckets[bucket] += 1);
        let mut count = 0;
        for bucket in buckets.iter_mut() {
            count += core::mem::replace(bucket, count);
        }
        order.resize(count, 0);
        for number in 0..2 * wave.len() {
            if let Some(bucket) = bucket_of(number) {
                order[buckets[bucket]] = number;
                buckets[bucket] += 1;
            }
        }
        // Each bucket's place has now run on to its end.
        let mut start = 0;
        for &end in buckets.iter() {
            if end - start > 1 {
                order[start..end].sort_unstable_by_key(|&number| {
                    let range = range_of(wave, number);
                    (range.page, range.offset)
                });
            }
            start = end;
        }
    }
}

fn range_of(wave: &[StorageCopy], number: usize) -> StorageRange {
    let copy = &wave[number / 2];
    *[&copy.source, &copy.target][number % 2]
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::{RaceFinder, StorageCopy, StorageRange, range_of};
    use crate::PageId;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 4000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn it_agrees_with_a_look_at_every_pair(
            copies in prop::collection::vec((0..3u64, 0..250u64, 0..3u64, 0..250u64, 1..6u64), 1..20),
            page_step in prop::sample::select(&[1, 5, u64::MAX / 2][..]),
            unit in prop::sample::select(&[1, 256, u64::MAX / 256][..]),
        ) {
            let range = |page: u64, offset: u64, size: u64| {
                StorageRange::new(PageId(page * page_step), offset * unit, size * unit)
            };
            let copy = |&(from, source, to, target, size)| {
                StorageCopy { source: range(from, source, size), target: range(to, target, size) }
            };
            let (all, mut finder): (Vec<_>, _) = (copies.iter().map(copy).collect(), RaceFinder::default());
            for wave in [&all[..], &all[all.len() / 2..]] {
                let ranges = 2 * wave.len();
                let races = (1..ranges).step_by(2).any(|target| {
                    let written = range_of(wave, target);
                    (0..ranges).any(|other| other != target && range_of(wave, other).overlaps(&written))
                });
                prop_assert_eq!(finder.races(wave), races);
            }
        }
    }
}
