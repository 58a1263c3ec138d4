//! The index's invariants, as code.

use super::FreeRanges;
use super::bins::{Bin, Class};
use super::block::Role;
use super::ids::BlockRow;

impl FreeRanges {
    /// Walks every block, for tests.
    ///
    /// # Panics
    /// If an invariant is broken.
    pub fn check_invariants(&self) {
        let (mut blocks, mut holes) = (0, 0);
        for (row, page) in self.all_pages() {
            let (mut end, mut last, mut free, mut pinned) = (0, BlockRow::NONE, 0, 0);
            for (id, block) in self.blocks_of(row) {
                assert_eq!(
                    (block.page, block.offset, block.prev),
                    (row, end, last),
                    "blocks tile a page"
                );
                assert!(block.size > 0 && block.size % self.alignment == 0);
                match block.role {
                    Role::Hole { bin, .. } => {
                        assert!(self.get(last).is_none_or(|it| !it.is_hole()), "holes are merged");
                        assert_eq!(bin, Bin::of(page.offered_to(), block.size));
                        free += block.size;
                        holes += 1;
                    }
                    Role::Taken { .. } if block.is_owned() => {
                        assert_eq!(block.offset % block.align(), 0)
                    }
                    Role::Taken { .. } => assert!(block.is_pinned()),
                    Role::Spare => panic!("a page has a spare row"),
                }
                pinned += u32::from(block.is_pinned());
                (end, last) = (block.end(), id);
                blocks += 1;
            }
            assert_eq!((page.size, page.last, page.free, page.pinned), (end, last, free, pinned));
        }
        let mut binned = 0;
        for class in Class::ALL {
            for hole in self.holes_by_size(class) {
                let block = self.block(hole);
                assert!(block.is_hole() && self.page(block.page).offered_to() == class);
                let head = self.bins.head(Bin::of(class, block.size));
                assert_eq!(self.get(block.bin_prev()).map_or(head, |prev| prev.bin_next()), hole);
                binned += 1;
            }
        }
        assert_eq!(binned, holes, "every hole is in a bin");
        assert_eq!(blocks, self.blocks.in_use(), "no block is lost");
    }
}
