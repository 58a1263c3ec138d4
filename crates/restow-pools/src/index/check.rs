//! The index's invariants, as code.

use super::{Bin, Class, FreeRanges, NONE, State};

impl FreeRanges {
    /// Walks every block, for tests.
    ///
    /// # Panics
    /// If an invariant is broken.
    pub fn check_invariants(&self) {
        let (mut blocks, mut holes) = (0, 0);
        for (number, page) in self.all_pages() {
            let (mut end, mut last, mut free, mut pinned) = (0, NONE, 0, 0);
            for (index, block) in self.blocks_of(number) {
                assert_eq!(
                    (block.page, block.offset, block.prev),
                    (number, end, last),
                    "blocks tile a page"
                );
                assert!(block.size > 0 && block.size % self.alignment == 0);
                match block.state {
                    State::Hole => {
                        assert!(last == NONE || !self.block(last).is_hole(), "holes are merged");
                        assert_eq!(block.bin, Bin::of(page.class, block.size));
                        free += block.size;
                        holes += 1;
                    }
                    State::Used => assert_eq!(block.offset % block.align(), 0),
                    State::Held | State::Dropped => assert!(block.is_pinned()),
                    State::Spare => panic!("a spare block is in a page"),
                }
                pinned += u32::from(block.is_pinned());
                (end, last) = (block.end(), index);
                blocks += 1;
            }
            assert_eq!((page.size, page.last, page.free, page.pinned), (end, last, free, pinned));
            assert_eq!(page.is_open(), !page.draining && page.guards == 0);
        }
        let mut binned = 0;
        for class in [Class::Large, Class::Small, Class::Closed] {
            for hole in self.holes_by_size(class) {
                let block = self.block(hole);
                assert!(block.is_hole() && self.page(block.page).class == class);
                let before = self.blocks.get(block.links[0] as usize);
                assert_eq!(
                    before.map_or(self.bins.head(block.bin), |before| before.links[1]),
                    hole
                );
                binned += 1;
            }
        }
        assert_eq!(binned, holes, "every hole is in a bin");
        assert_eq!(blocks + self.onward(self.spare).count(), self.blocks.len(), "no block is lost");
    }
}
