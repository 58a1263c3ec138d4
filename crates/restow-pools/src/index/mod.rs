//! The free-range index: pages cut into blocks, with the holes in size bins.
//!
//! Invariants, which [`FreeRanges::check_invariants`] mirrors:
//! - a page's blocks tile it in order, and no two neighbours are both holes;
//! - every hole is in exactly the bin of its size and its page's class;
//! - `page.free` is the sum of its holes, and `page.pinned` the count of its pinned blocks.

mod bins;
mod check;
mod edit;
mod walk;

use alloc::vec::Vec;

use restow_storage::PageId;

pub(crate) use bins::Class;
use bins::{Bin, Bins};

/// No block.
pub(crate) const NONE: u32 = u32::MAX;

/// How many holes of a request's own bin are tried before a larger bin. Workloads repeat their
/// sizes, so an exact fit is often among the first few.
const OWN_BIN_TRIES: usize = 4;

/// Names an allocated block until it is freed, wherever it moves. The number is then used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockId(pub(crate) u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Hole,
    Used,
    /// Pinned for good and nobody's: the target of a move, or a range that is not yet safe to reuse.
    Held,
    /// Freed while pinned. It becomes a hole with its last pin.
    Dropped,
    /// In no page.
    Spare,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    pub(crate) offset: u64,
    pub(crate) size: u64,
    pub(crate) page: u32,
    /// The neighbours in the page. For a spare block, `next` is the next spare one.
    pub(crate) prev: u32,
    pub(crate) next: u32,
    /// For a hole, its neighbours in the bin. For any other block, its pins and its owner.
    links: [u32; 2],
    bin: Bin,
    pub(crate) state: State,
    /// The offset must stay a multiple of `1 << align_log2`.
    align_log2: u8,
}

impl Block {
    pub(crate) fn end(&self) -> u64 {
        self.offset + self.size
    }

    pub(crate) fn is_hole(&self) -> bool {
        self.state == State::Hole
    }

    pub(crate) fn is_pinned(&self) -> bool {
        !self.is_hole() && self.links[0] > 0
    }

    pub(crate) fn owner(&self) -> u32 {
        self.links[1]
    }

    pub(crate) fn align(&self) -> u64 {
        1 << self.align_log2
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Page {
    pub(crate) id: PageId,
    pub(crate) size: u64,
    pub(crate) free: u64,
    pub(crate) first: u32,
    pub(crate) last: u32,
    pub(crate) pinned: u32,
    pub(crate) guards: u32,
    /// The class that it has while it is open.
    pub(crate) home: Class,
    class: Class,
    /// Being emptied, and so closed.
    pub(crate) draining: bool,
    /// Slid together in the present cleanup.
    pub(crate) packed: bool,
    /// The pool's count of allocations when an exclusive page last became unused.
    pub(crate) unused_since: u64,
    exists: bool,
}

impl Page {
    pub(crate) fn used(&self) -> u64 {
        self.size - self.free
    }

    pub(crate) fn is_open(&self) -> bool {
        self.class != Class::Closed
    }

    /// Whether everything in it may move.
    pub(crate) fn is_loose(&self) -> bool {
        self.pinned == 0 && self.guards == 0
    }

    pub(crate) fn is_releasable(&self) -> bool {
        self.free == self.size && self.guards == 0
    }
}

/// Carves ranges out of pages, and merges them again, in constant time. It holds no memory and moves
/// nothing: pages are only numbers and sizes.
///
/// It takes 40 bytes of host memory for each block and each hole.
#[derive(Debug)]
pub struct FreeRanges {
    pub(crate) blocks: Vec<Block>,
    pub(crate) pages: Vec<Page>,
    bins: Bins,
    spare: u32,
    spare_pages: Vec<u32>,
    alignment: u64,
}

impl FreeRanges {
    /// An index with no pages. Offsets and sizes are multiples of `alignment`.
    ///
    /// # Panics
    /// If `alignment` is not a power of two.
    pub fn new(alignment: u64) -> Self {
        assert!(alignment.is_power_of_two(), "an alignment is a power of two");
        let (blocks, pages, spare_pages) = Default::default();
        Self { blocks, pages, bins: Bins::new(), spare: NONE, spare_pages, alignment }
    }

    /// Adds a page of `size` bytes, rounded down to the alignment, and returns its number.
    pub fn add_page(&mut self, size: u64) -> u32 {
        self.insert_page(PageId(0), size & !(self.alignment - 1), Class::Large)
    }

    /// Removes a page if it exists and has no block allocated, and says whether it did. Its number
    /// is then used again.
    pub fn remove_page(&mut self, page: u32) -> bool {
        let Some(record) =
            self.pages.get_mut(page as usize).filter(|p| p.exists && p.free == p.size)
        else {
            return false;
        };
        record.exists = false;
        let hole = record.first;
        if hole != NONE {
            self.unbin(hole);
            self.recycle(hole);
        }
        self.spare_pages.push(page);
        true
    }

    /// A block of `size` bytes, rounded up to the alignment and at least that, from a hole that
    /// fits closely. `None` only if no hole is large enough.
    #[inline]
    pub fn allocate(&mut self, size: u64) -> Option<BlockId> {
        let size = size.max(1).checked_add(self.alignment - 1)? & !(self.alignment - 1);
        let hole = self.find(Class::Large, size)?;
        Some(BlockId(self.take_front(hole, size)))
    }

    /// Makes a block a hole again.
    ///
    /// # Panics
    /// If it is not allocated.
    #[inline]
    pub fn free(&mut self, block: BlockId) {
        assert!(self.block(block.0).state == State::Used, "the block is not allocated");
        self.vacate(block.0);
    }

    /// The page's number and the offset of an allocated block.
    #[inline]
    pub fn position(&self, block: BlockId) -> (u32, u64) {
        let block = self.block(block.0);
        (block.page, block.offset)
    }

    #[inline]
    pub(crate) fn block(&self, block: u32) -> &Block {
        &self.blocks[block as usize]
    }

    #[inline]
    pub(crate) fn page(&self, page: u32) -> &Page {
        &self.pages[page as usize]
    }

    /// The bytes of hole that hold `size` bytes at `align`, wherever the hole starts.
    #[inline]
    pub(crate) fn span(&self, size: u64, align: u64) -> u64 {
        size.saturating_add(align.saturating_sub(self.alignment))
    }

    /// A hole of at least `size` bytes, if there is any.
    #[inline]
    pub(crate) fn find(&self, class: Class, size: u64) -> Option<u32> {
        let bin = Bin::of(class, size);
        let mut hole = self.bins.head(bin);
        for _ in 0..OWN_BIN_TRIES {
            let Some(block) = self.blocks.get(hole as usize) else { break };
            if block.size >= size {
                return Some(hole);
            }
            hole = block.links[1];
        }
        match self.bins.above(bin) {
            Some(bin) => Some(self.bins.head(bin)),
            None => self.chain(hole).find(|&hole| self.block(hole).size >= size),
        }
    }

    /// A hole that holds `size` bytes at `align`, if there is any.
    #[inline]
    pub(crate) fn find_aligned(&self, class: Class, size: u64, align: u64) -> Option<u32> {
        let found = self.find(class, self.span(size, align));
        if found.is_some() || align <= self.alignment {
            return found;
        }
        // A smaller hole will do if it happens to start well.
        let large_enough =
            self.holes_by_size(class).take_while(|&h| self.block(h).size >= size / 2);
        large_enough.filter(|&hole| self.holds(hole, size, align)).last()
    }

    /// Whether a hole has room for `size` bytes at `align`.
    pub(crate) fn holds(&self, hole: u32, size: u64, align: u64) -> bool {
        let hole = self.block(hole);
        let end =
            hole.offset.checked_next_multiple_of(align).and_then(|start| start.checked_add(size));
        end.is_some_and(|end| end <= hole.end())
    }
}
