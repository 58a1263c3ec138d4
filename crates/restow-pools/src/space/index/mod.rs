//! The free-range index: pages cut into blocks, with the holes in size bins.
//!
//! Invariants, which [`FreeRanges::check_invariants`] mirrors:
//! - a page's blocks tile it in order, and no two neighbours are both holes;
//! - every hole is in exactly the bin of its size and its page's class;
//! - `page.free` is the sum of its holes, and `page.pinned` the count of its pinned blocks.

mod bins;
mod block;
mod check;
mod edit;
mod ids;
mod rows;
mod walk;

use core::num::NonZeroU32;

use restow_storage::PageId;
use slab::Slab;

pub(crate) use bins::Class;
use bins::{Bin, Bins};
pub(crate) use block::{Block, Cut, Page, Slots};
use block::{OWNED, Role};
pub use ids::BlockId;
pub(crate) use ids::{BlockRow, PageRow};
use rows::Rows;

/// How many holes of a request's own bin are tried before a larger bin. Workloads repeat their
/// sizes, so an exact fit is often among the first few.
const OWN_BIN_TRIES: usize = 4;
/// How many holes are tried for one that is too small to be sure of, but starts at the right offset.
const ALIGNED_TRIES: usize = 64;

/// Carves ranges out of pages, and merges them again, in constant time, unless no hole is much larger
/// than a request: those of about its size are then searched. It holds no memory and moves nothing:
/// pages are only numbers and sizes.
///
/// It takes 40 bytes of host memory for each block and each hole.
#[derive(Debug)]
pub struct FreeRanges {
    blocks: Rows,
    pages: Slab<Page>,
    bins: Bins,
    alignment: u64,
    last_serial: u32,
    /// How many blocks the walks along pages have read, for the tests of bounded work.
    #[cfg(test)]
    pub(crate) reads: core::cell::Cell<u64>,
}

impl FreeRanges {
    /// An index with no pages. Offsets and sizes are multiples of `alignment`.
    ///
    /// # Panics
    /// If `alignment` is not a power of two.
    pub fn new(alignment: u64) -> Self {
        assert!(alignment.is_power_of_two(), "an alignment is a power of two");
        Self {
            blocks: Rows::default(),
            pages: Slab::new(),
            bins: Bins::new(),
            alignment,
            last_serial: OWNED,
            #[cfg(test)]
            reads: 0.into(),
        }
    }

    /// Adds a page of `size` bytes, rounded down to the alignment, and returns its number.
    pub fn add_page(&mut self, size: u64) -> u32 {
        self.insert_page(PageId(0), size & !(self.alignment - 1), Class::Large).0
    }

    /// Removes a page if it exists and has no block allocated, and says whether it did. Its number
    /// is then used again.
    pub fn remove_page(&mut self, page: u32) -> bool {
        let is_empty = self.get_page(PageRow(page)).is_some_and(|page| page.used() == 0);
        if is_empty {
            self.delete_page(PageRow(page));
        }
        is_empty
    }

    /// A block of `size` bytes, rounded up to the alignment and at least that, from a hole that
    /// fits closely. `None` only if no hole is large enough.
    #[inline]
    pub fn allocate(&mut self, size: u64) -> Option<BlockId> {
        let size = size.max(1).checked_add(self.alignment - 1)? & !(self.alignment - 1);
        let hole = self.find(Class::Large, size)?;
        let block = self.take_front(hole, size);
        Some(self.id_of(block))
    }

    /// Makes a block a hole again.
    ///
    /// # Panics
    /// If it is not allocated.
    #[inline]
    pub fn free(&mut self, block: BlockId) {
        self.vacate(self.row_of(block));
    }

    /// The page's number and the offset of an allocated block.
    ///
    /// # Panics
    /// If it is not allocated.
    #[inline]
    pub fn position(&self, block: BlockId) -> (u32, u64) {
        let block = self.block(self.row_of(block));
        (block.page.0, block.offset)
    }

    /// The id of a block that is taken.
    #[inline(always)]
    pub(crate) fn id_of(&self, row: BlockRow) -> BlockId {
        let Role::Taken { serial, .. } = self.block(row).role else { unreachable!("it is taken") };
        BlockId { row, serial: NonZeroU32::MIN | serial }
    }

    /// The row of a block that is still taken.
    #[inline(always)]
    pub(crate) fn row_of(&self, id: BlockId) -> BlockRow {
        match self.blocks.all.get(id.row.row()).map(|block| block.role) {
            Some(Role::Taken { serial, .. }) if serial | OWNED == id.serial.get() => id.row,
            _ => panic!("the block is not allocated"),
        }
    }

    #[inline]
    pub(crate) fn block(&self, block: BlockRow) -> &Block {
        &self.blocks.all[block.row()]
    }

    /// A block, unless the number is [`BlockRow::NONE`] or not in use.
    #[inline]
    pub(crate) fn get(&self, block: BlockRow) -> Option<&Block> {
        self.blocks.all.get(block.row()).filter(|block| !matches!(block.role, Role::Spare))
    }

    #[inline]
    pub(crate) fn page(&self, page: PageRow) -> &Page {
        &self.pages[page.row()]
    }

    /// A page, unless it has been removed.
    pub(crate) fn get_page(&self, page: PageRow) -> Option<&Page> {
        self.pages.get(page.row())
    }

    pub(crate) fn is_aligned(&self, bytes: u64) -> bool {
        bytes & (self.alignment - 1) == 0
    }

    /// The bytes of hole that hold `size` bytes at `align`, wherever the hole starts.
    #[inline]
    pub(crate) fn span(&self, size: u64, align: u64) -> u64 {
        size.saturating_add(align.saturating_sub(self.alignment))
    }

    /// A hole of at least `size` bytes, if there is any.
    #[inline(always)]
    pub(crate) fn find(&self, class: Class, size: u64) -> Option<BlockRow> {
        let bin = Bin::of(class, size);
        let mut hole = self.bins.head(bin);
        for _ in 0..OWN_BIN_TRIES {
            let Some(block) = self.blocks.all.get(hole.row()) else { break };
            if block.size >= size {
                return Some(hole);
            }
            hole = block.bin_next();
        }
        match self.bins.above(bin) {
            Some(bin) => Some(self.bins.head(bin)),
            None => self.find_in_chain(hole, size),
        }
    }

    #[cold]
    fn find_in_chain(&self, first: BlockRow, size: u64) -> Option<BlockRow> {
        self.chain(first).find(|&hole| self.block(hole).size >= size)
    }

    /// Whether every hole starts at a multiple of `align`.
    #[inline]
    pub(crate) fn always_meets(&self, align: u64) -> bool {
        align <= self.alignment
    }

    /// A hole that holds `size` bytes at `align`.
    pub(crate) fn find_aligned(&self, class: Class, size: u64, align: u64) -> Option<BlockRow> {
        if align <= self.alignment {
            return self.find(class, size);
        }
        let holds = |&hole: &BlockRow| self.block(hole).holds(size, align);
        (self.holes_near(class, size).take(OWN_BIN_TRIES).find(holds))
            .or_else(|| self.find(class, self.span(size, align)))
            .or_else(|| self.holes_by_size(class).take(ALIGNED_TRIES).find(holds))
    }
}
