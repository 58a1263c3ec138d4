//! Finds the slide in a list of many waves, so that it runs in one pass.
//!
//! A slide arrives as hundreds of small waves, which take most bytes through scratch and so copy them
//! twice. The slide kernel needs neither waves nor scratch. This works out where each byte that the
//! list writes comes from in the end, and so leaves exactly the bytes that the waves would.

use std::collections::BTreeMap;

use super::table::Region;

/// The slide kernel copies whole vectors.
const VECTOR: u64 = 16;

/// A wave and then a slide, which together have the effect of a whole list.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct OnePass {
    /// Copies whose targets nobody reads.
    pub(super) wave: Vec<Region>,
    /// Copies that go down, with rising sources and targets.
    pub(super) slide: Vec<Region>,
}

impl OnePass {
    /// `None` if running `copies` in order amounts to something else, such as a swap.
    pub(super) fn of(copies: &[Region]) -> Option<Self> {
        let mut origins = Origins::default();
        copies.iter().for_each(|&copy| origins.apply(copy));
        let net = origins.into_copies();

        let read = union_of_sources(&net);
        let (slide, wave): (Vec<Region>, _) = net.iter().partition(|copy| {
            let next = read.partition_point(|&(_, end)| end <= copy.target);
            read.get(next).is_some_and(|&(start, _)| start < copy.target + copy.size)
        });
        let suits = |it: &Region| {
            it.target < it.source && (it.source | it.target | it.size).is_multiple_of(VECTOR)
        };
        let rises = slide.windows(2).all(|pair| pair[0].source + pair[0].size <= pair[1].source);
        (rises && slide.iter().all(suits)).then_some(Self { wave, slide })
    }
}

/// The ranges that are read, as rising starts and ends that do not touch.
fn union_of_sources(copies: &[Region]) -> Vec<(u64, u64)> {
    let mut read: Vec<_> = copies.iter().map(|it| (it.source, it.source + it.size)).collect();
    read.sort_unstable();
    read.dedup_by(|next, run| {
        let joins = next.0 <= run.1;
        if joins {
            run.1 = run.1.max(next.1);
        }
        joins
    });
    read
}

/// Each range written so far, by its target, with where its bytes lay before the first copy.
#[derive(Default)]
struct Origins {
    written: BTreeMap<u64, Region>,
    /// Kept to spare each copy an allocation.
    parts: Vec<Region>,
}

impl Origins {
    fn apply(&mut self, copy: Region) {
        let mut rest = copy;
        while rest.size > 0 {
            let (source, size) = self.origin(rest.source);
            let size = size.min(rest.size);
            self.parts.push(Region { source, target: rest.target, size });
            rest = rest.after(size);
        }
        self.forget(copy.target, copy.target + copy.size);
        self.written.extend(self.parts.drain(..).map(|part| (part.target, part)));
    }

    /// Where the byte at `address` first lay, and how many bytes from there on came with it.
    fn origin(&self, address: u64) -> (u64, u64) {
        match self.written.range(..=address).next_back() {
            Some((&start, run)) if address < start + run.size => {
                let rest = run.after(address - start);
                (rest.source, rest.size)
            }
            _ => {
                let next = self.written.range(address..).next();
                (address, next.map_or(u64::MAX, |(start, _)| start - address))
            }
        }
    }

    fn forget(&mut self, start: u64, end: u64) {
        while let Some((_, &run)) = self.written.range(..end).next_back()
            && start < run.target + run.size
        {
            if end < run.target + run.size {
                self.written.insert(end, run.after(end - run.target));
            }
            if run.target < start {
                self.written.insert(run.target, Region { size: start - run.target, ..run });
            } else {
                self.written.remove(&run.target);
            }
        }
    }

    /// By rising target, with neighbours joined, and without the bytes that end where they began.
    fn into_copies(self) -> Vec<Region> {
        let mut net: Vec<_> =
            self.written.into_values().filter(|it| it.source != it.target).collect();
        net.dedup_by(|next, run| {
            let joins =
                (next.source, next.target) == (run.source + run.size, run.target + run.size);
            if joins {
                run.size += next.size;
            }
            joins
        });
        net
    }
}

#[cfg(test)]
mod tests {
    use restow_tests::Rng;

    use super::{OnePass, Region, VECTOR};

    fn copy(source: u64, target: u64, size: u64) -> Region {
        Region { source: source * VECTOR, target: target * VECTOR, size: size * VECTOR }
    }

    fn run<'a>(copies: impl IntoIterator<Item = &'a Region>) -> Vec<u64> {
        let mut memory: Vec<_> = (0..32 * VECTOR).collect();
        for &Region { source, target, size } in copies {
            memory.copy_within(source as usize..(source + size) as usize, target as usize);
        }
        memory
    }

    #[test]
    fn a_slide_through_scratch_becomes_one_region_and_the_last_fill_of_the_scratch() {
        let waves = (0..5).flat_map(|n| [copy(1 + 4 * n, 28, 4), copy(28, 4 * n, 4)]);
        let expected = OnePass { wave: vec![copy(17, 28, 4)], slide: vec![copy(1, 0, 20)] };
        assert_eq!(OnePass::of(&waves.collect::<Vec<_>>()), Some(expected));
    }

    #[test]
    fn a_swap_or_a_slide_by_part_of_a_vector_is_left_to_the_waves() {
        assert_eq!(OnePass::of(&[copy(0, 9, 1), copy(1, 0, 1), copy(9, 1, 1)]), None);
        let back = Region { target: 8, ..copy(9, 0, 4) };
        assert_eq!(OnePass::of(&[copy(1, 9, 4), back]), None);
    }

    #[test]
    fn one_pass_leaves_the_bytes_that_the_list_would() {
        let (rng, mut slides) = (&mut Rng::new(1), 0);
        for _ in 0..20_000 {
            let list: Vec<_> = (0..2 + rng.below(5))
                .map(|_| copy(rng.below(26), rng.below(26), 1 + rng.below(6)))
                .filter(|it| it.source.abs_diff(it.target) >= it.size)
                .collect();
            if let Some(OnePass { wave, slide }) = OnePass::of(&list) {
                assert_eq!(run(wave.iter().chain(&slide)), run(&list), "{list:?}");
                assert_eq!(run(wave.iter().rev().chain(&slide)), run(&list), "{list:?}");
                slides += usize::from(slide.len() > 1);
            }
        }
        assert!(slides > 100, "{slides}");
    }
}
