//! Which work of other queues a use of some bytes must come after.

use std::collections::HashMap;
use std::hash::Hash;
use std::ops::Range;

use rangemap::RangeMap;

/// The stock runtime's queue, and the two lanes.
pub(super) const QUEUES: usize = 3;

/// For each queue, the value of its timeline to wait for, or 0.
pub(super) type Waits = [u64; QUEUES];

#[derive(Clone, Debug)]
pub(super) struct Use<Page> {
    pub(super) page: Page,
    pub(super) bytes: Range<u64>,
    pub(super) is_write: bool,
}

/// The last read and the last write of each byte, by each queue.
#[derive(Debug)]
pub(super) struct Hazards<Page>(HashMap<Page, [LastUses; QUEUES]>);

#[derive(Debug, Default)]
struct LastUses {
    reads: RangeMap<u64, u64>,
    writes: RangeMap<u64, u64>,
}

impl<Page: Copy + Eq + Hash> Hazards<Page> {
    pub(super) fn new() -> Self {
        Self(HashMap::new())
    }

    /// Any use comes after the writes of its bytes, and a write also after their reads.
    pub(super) fn before(&self, uses: &[Use<Page>]) -> Waits {
        std::array::from_fn(|queue| {
            let last_conflict = |Use { page, bytes, is_write }: &Use<Page>| {
                let LastUses { reads, writes } = &self.0.get(page)?[queue];
                let last = |map: &RangeMap<u64, u64>| map.overlapping(bytes).map(|it| *it.1).max();
                last(writes).max(is_write.then(|| last(reads)).flatten())
            };
            let uses = uses.iter().filter(|it| !it.bytes.is_empty());
            uses.filter_map(last_conflict).max().unwrap_or(0)
        })
    }

    /// A queue's values never fall.
    pub(super) fn note(&mut self, uses: &[Use<Page>], queue: usize, value: u64) {
        for Use { page, bytes, is_write } in uses.iter().filter(|it| !it.bytes.is_empty()) {
            let LastUses { reads, writes } = &mut self.0.entry(*page).or_default()[queue];
            if *is_write { writes } else { reads }.insert(bytes.clone(), value);
        }
    }

    pub(super) fn forget(&mut self, page: Page) {
        self.0.remove(&page);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_use_waits_for_exactly_the_earlier_ones_that_conflict() {
        let mut dice = fastrand::Rng::with_seed(1);
        let (mut hazards, mut past) = (Hazards::new(), Vec::<(Use<u8>, usize, u64)>::new());
        for value in 1..2000 {
            let (page, start, queue) = (dice.u8(..3), dice.u64(..200), dice.usize(..QUEUES));
            let next = Use { page, bytes: start..start + dice.u64(..20), is_write: dice.bool() };
            let conflicts = |it: &Use<u8>| {
                let overlaps = it.bytes.clone().any(|byte| next.bytes.contains(&byte));
                it.page == page && overlaps && (it.is_write || next.is_write)
            };
            let mut expected = [0; QUEUES];
            past.iter().filter(|it| conflicts(&it.0)).for_each(|it| expected[it.1] = it.2);
            assert_eq!(hazards.before(std::slice::from_ref(&next)), expected);

            hazards.note(std::slice::from_ref(&next), queue, value);
            past.push((next, queue, value));
            if value % 500 == 0 {
                hazards.forget(page);
                past.retain(|it| it.0.page != page);
            }
        }
    }
}
