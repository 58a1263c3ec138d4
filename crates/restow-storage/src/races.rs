//! Finds out whether a wave writes bytes that it also reads or writes.
//!
//! Its ranges are put in order, and each is held against those before it. A GPU copies 64 KiB in less
//! time than a comparison sort takes to place one range. So they are first dealt into as many buckets
//! as there are copies, by their address, which leaves next to nothing to compare.

use alloc::vec::Vec;

use crate::{StorageCopy, StorageRange};

/// Ranges are numbered in 32 bits, which halves the memory that a check passes through.
pub(crate) const MOST_COPIES: usize = u32::MAX as usize / 2;

/// Memory that the waves of one list share.
#[derive(Default)]
pub(crate) struct RaceFinder {
    /// The ranges, each as twice its copy's index, plus one for a target.
    order: Vec<u32>,
    /// Each bucket's place in `order`.
    buckets: Vec<u32>,
}

impl RaceFinder {
    /// Whether any written range overlaps another range. The wave has 1 to [`MOST_COPIES`] copies.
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
        let (Self { order, buckets }, grid) = (self, Grid::of(wave));
        buckets.clear();
        buckets.resize(grid.buckets, 0);
        grid.for_each(wave, |bucket, _| buckets[bucket] += 1);
        let mut count = 0;
        for bucket in buckets.iter_mut() {
            count += core::mem::replace(bucket, count);
        }
        order.resize(count as usize, 0);
        grid.for_each(wave, |bucket, number| {
            order[buckets[bucket] as usize] = number;
            buckets[bucket] += 1;
        });
        // Each bucket's place has now run on to its end.
        let mut start = 0;
        for &end in buckets.iter() {
            if end - start > 1 {
                order[start as usize..end as usize].sort_unstable_by_key(|&number| {
                    let range = range_of(wave, number);
                    (range.page, range.offset)
                });
            }
            start = end;
        }
    }
}

/// How addresses fall into buckets. A bucket's number is the top bits of the page, counted from the
/// first that is written, and then as many of the offset's as are left.
struct Grid {
    first_page: u64,
    page_span: u64,
    page_shift: u32,
    offset_shift: u32,
    offset_bits: u32,
    buckets: usize,
}

impl Grid {
    fn of(wave: &[StorageCopy]) -> Self {
        let (mut first_page, mut last_page, mut offsets) = (u64::MAX, 0, 0);
        for StorageCopy { source, target } in wave {
            first_page = first_page.min(target.page.0);
            last_page = last_page.max(target.page.0);
            offsets |= source.offset | target.offset;
        }
        let bits = |number: u64| u64::BITS - number.leading_zeros();
        let (page_span, bucket_bits) = (last_page - first_page, bits(wave.len() as u64));
        let offset_bits = bucket_bits.saturating_sub(bits(page_span));
        Self {
            first_page,
            page_span,
            page_shift: bits(page_span).saturating_sub(bucket_bits),
            offset_shift: bits(offsets).saturating_sub(offset_bits),
            offset_bits,
            buckets: 1 << bucket_bits,
        }
    }

    /// Gives `visit` the bucket and the number of each range that may race.
    #[inline(always)]
    fn for_each(&self, wave: &[StorageCopy], mut visit: impl FnMut(usize, u32)) {
        for (nth, StorageCopy { source, target }) in (0..).zip(wave) {
            for (range, number) in [(source, 2 * nth), (target, 2 * nth + 1)] {
                let page = range.page.0.wrapping_sub(self.first_page);
                if page <= self.page_span {
                    let offset = range.offset.unbounded_shr(self.offset_shift);
                    let bucket = page >> self.page_shift << self.offset_bits | offset;
                    visit(bucket as usize, number);
                }
            }
        }
    }
}

fn range_of(wave: &[StorageCopy], number: u32) -> &StorageRange {
    let copy = &wave[number as usize / 2];
    [&copy.source, &copy.target][number as usize % 2]
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::{RaceFinder, StorageCopy, StorageRange};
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
                let races = wave.iter().enumerate().any(|(nth, StorageCopy { target, .. })| {
                    wave.iter().any(|other| other.source.overlaps(target))
                        || wave[..nth].iter().any(|other| other.target.overlaps(target))
                });
                prop_assert_eq!(finder.races(wave), races);
            }
        }
    }
}
