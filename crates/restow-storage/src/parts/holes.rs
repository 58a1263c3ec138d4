//! The free ranges of the blocks that small pages share.
//!
//! `by_place` and `by_size` hold the same holes, and no two holes of a block touch.

use alloc::collections::{BTreeMap, BTreeSet};

#[derive(Debug, Default)]
pub(super) struct Holes {
    /// (block, offset) to size.
    by_place: BTreeMap<(u64, u64), u64>,
    /// (size, block, offset).
    by_size: BTreeSet<(u64, u64, u64)>,
}

impl Holes {
    /// The block and offset of the tightest hole for `size`; the oldest block wins a tie.
    pub(super) fn find(&self, size: u64) -> Option<(u64, u64)> {
        self.by_size.range((size, 0, 0)..).next().map(|&(_, block, offset)| (block, offset))
    }

    /// Takes `size` bytes from the start of a hole.
    pub(super) fn take(&mut self, block: u64, offset: u64, size: u64) {
        let left = self.remove(block, offset) - size;
        self.insert(block, offset + size, left);
    }

    /// Frees a range, and merges it with its neighbours.
    pub(super) fn give(&mut self, block: u64, mut offset: u64, mut size: u64) {
        size += self.remove(block, offset + size);
        let before = self.by_place.range((block, 0)..(block, offset)).next_back();
        if let Some((&(_, start), _)) = before.filter(|&(&(_, at), &len)| at + len == offset) {
            size += self.remove(block, start);
            offset = start;
        }
        self.insert(block, offset, size);
    }

    /// Drops every hole of a block.
    pub(super) fn forget(&mut self, block: u64) {
        while let Some((&(_, at), _)) = self.by_place.range((block, 0)..=(block, u64::MAX)).next() {
            self.remove(block, at);
        }
    }

    fn insert(&mut self, block: u64, offset: u64, size: u64) {
        if size > 0 {
            self.by_place.insert((block, offset), size);
            self.by_size.insert((size, block, offset));
        }
    }

    /// Removes the hole that starts here, and gives its size, or 0 if there is none.
    fn remove(&mut self, block: u64, offset: u64) -> u64 {
        let size = self.by_place.remove(&(block, offset)).unwrap_or(0);
        self.by_size.remove(&(size, block, offset));
        size
    }
}

#[cfg(test)]
mod tests {
    use super::Holes;

    #[test]
    fn the_tightest_hole_is_used_and_freed_neighbours_merge_within_their_block() {
        let mut holes = Holes::default();
        holes.give(1, 0, 100);
        holes.give(2, 0, 30);
        assert_eq!(holes.find(30), Some((2, 0)));
        for offset in [0, 40] {
            assert_eq!(holes.find(40), Some((1, offset)));
            holes.take(1, offset, 40);
        }
        holes.give(1, 0, 40);
        assert_eq!(holes.find(41), None);
        holes.give(1, 40, 40);
        assert_eq!((holes.find(100), holes.find(101)), (Some((1, 0)), None));
        holes.forget(1);
        assert_eq!((holes.find(31), holes.find(1)), (None, Some((2, 0))));
    }
}
