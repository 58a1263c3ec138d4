//! The table of blocks. A block's number is its row, and the row that was freed last is used next.
//!
//! It is a plain slice with a list of spare rows, so that following a link costs one comparison:
//! [`BlockRow::NONE`] lies past the end.

use alloc::vec::Vec;

use super::block::{Block, Role};
use super::ids::BlockRow;

#[derive(Debug, Default)]
pub(super) struct Rows {
    pub(super) all: Vec<Block>,
    /// The first spare row, or the length of `all`. Each spare row's `next` leads on in the same way.
    first_spare: u32,
    in_use: usize,
}

impl Rows {
    pub(super) fn in_use(&self) -> usize {
        self.in_use
    }

    /// The number that the next block will get.
    #[inline]
    pub(super) fn next_id(&self) -> BlockRow {
        BlockRow(self.first_spare)
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, block: Block) -> BlockRow {
        let id = self.next_id();
        let row = match self.all.get_mut(id.row()) {
            Some(row) => row,
            None => self.add_spare_rows(),
        };
        self.first_spare = core::mem::replace(row, block).next.0;
        self.in_use += 1;
        id
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, id: BlockRow) {
        let row = &mut self.all[id.row()];
        (row.role, row.next) = (Role::Spare, BlockRow(self.first_spare));
        self.first_spare = id.0;
        self.in_use -= 1;
    }

    /// Returns the first new row.
    #[cold]
    fn add_spare_rows(&mut self) -> &mut Block {
        // Only a few rows are written at a time, so that no request pays for touching much new memory.
        let (old, added) = (self.all.len(), 64);
        // Four billion blocks take 160 GiB of host memory, so this fails only where allocating would.
        let end = u32::try_from(old + added).expect("too many blocks for one pool");
        if old + added > self.all.capacity() {
            // Doubling would waste up to as much host memory as the blocks use.
            self.all.reserve_exact(old / 8 + added);
        }
        self.all.extend((old as u32..end).map(|row| Block::spare(BlockRow(row + 1))));
        &mut self.all[old]
    }
}
