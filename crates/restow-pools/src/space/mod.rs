//! Space: a pool's ranges, holes, pins and moves. It knows nothing of the driver or of any policy.
//!
//! Beyond the index's invariants:
//! - `live` is the sum of the sizes of the owned blocks, and `count` is how many there are;
//! - every page that could be released is on the list of those that may be empty.

mod holds;
mod index;
mod moves;
mod planned;

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;

use restow_storage::{PageId, StorageRange};

pub(crate) use index::{Block, BlockRow, Class, Cut, Page, PageRow, Slots};
pub use index::{BlockId, FreeRanges};
pub(crate) use planned::{Draft, Scratch, Slide};

use crate::fit::Fit;
use planned::Outstanding;

/// Running totals of the blocks that were given to owners.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    pub(crate) allocations: u64,
    /// It wraps, so only a difference of two has meaning.
    pub(crate) bytes: u64,
}

#[derive(Debug)]
pub(crate) struct Space {
    /// Anyone may read it. Only this module can change it.
    pub(crate) index: FreeRanges,
    pub(crate) live: u64,
    count: usize,
    /// The most that `live` has been since [`restart_peak`](Self::restart_peak).
    pub(crate) peak: u64,
    pub(crate) traffic: Traffic,
    /// Blocks of at most this size are of the small class.
    small_size: u64,
    rows: BTreeMap<PageId, PageRow>,
    /// Each was empty once since the list was last read. So a free costs no search, and finding the
    /// empty pages costs no walk of the full ones.
    maybe_empty: BTreeSet<PageRow>,
    /// Whether a closed page has become empty since that list was last read.
    pub(crate) closed_page_emptied: bool,
    outstanding: Vec<Outstanding>,
}

impl Space {
    pub(crate) fn new(alignment: u64, small_size: u64) -> Self {
        Self {
            index: FreeRanges::new(alignment),
            live: 0,
            count: 0,
            peak: 0,
            traffic: Traffic::default(),
            small_size,
            rows: BTreeMap::new(),
            maybe_empty: BTreeSet::new(),
            closed_page_emptied: false,
            outstanding: Vec::new(),
        }
    }

    #[inline]
    pub(crate) fn block(&self, block: BlockRow) -> &Block {
        self.index.block(block)
    }

    /// Gives a block that was just taken to its owner, and returns its id.
    #[inline(always)]
    pub(crate) fn hand_over(&mut self, block: BlockRow, owner: u32) -> BlockId {
        self.admit(block, owner);
        self.index.id_of(block)
    }

    /// A block that has an owner.
    #[inline]
    pub(crate) fn allocated(&self, block: BlockRow) -> &Block {
        let block = self.index.get(block).filter(|block| block.is_owned());
        block.expect("the block is not allocated")
    }

    #[inline]
    pub(crate) fn page(&self, page: PageRow) -> &Page {
        self.index.page(page)
    }

    pub(crate) fn row_of(&self, page: PageId) -> Option<PageRow> {
        self.rows.get(&page).copied()
    }

    #[inline]
    pub(crate) fn range_of(&self, block: &Block) -> StorageRange {
        StorageRange::new(self.page(block.page).id, block.offset, block.size)
    }

    /// What a block needs of any other place.
    pub(crate) fn fit_of(&self, block: BlockRow) -> Fit {
        let block = self.block(block);
        Fit::new(block.size).align(block.align()).owner(block.owner())
    }

    /// The bytes of hole that are sure to hold `fit`.
    pub(crate) fn span(&self, fit: Fit) -> u64 {
        self.index.span(fit.size, fit.align)
    }

    #[inline]
    pub(crate) fn class_of(&self, size: u64) -> Class {
        if size <= self.small_size { Class::Small } else { Class::Large }
    }

    pub(crate) fn pages_where(&self, chosen: impl Fn(PageRow, &Page) -> bool) -> Vec<PageRow> {
        self.index
            .all_pages()
            .filter(|&(row, page)| chosen(row, page))
            .map(|(row, _)| row)
            .collect()
    }

    /// The pages that could be released, in order of row.
    pub(crate) fn empty_pages(&mut self) -> Vec<PageRow> {
        self.maybe_empty.retain(|&row| {
            let page = self.index.page_mut(row);
            page.is_listed = page.is_releasable();
            page.is_listed
        });
        self.maybe_empty.iter().copied().collect()
    }

    /// The closed pages that could be released. Nothing will ever use them again.
    pub(crate) fn empty_closed_pages(&mut self) -> Vec<PageRow> {
        self.closed_page_emptied = false;
        let mut pages = self.empty_pages();
        pages.retain(|&page| !self.page(page).is_open());
        pages
    }

    pub(crate) fn add_page(&mut self, id: PageId, size: u64, class: Class) -> PageRow {
        let page = self.index.insert_page(id, size, class);
        self.rows.insert(id, page);
        self.note_vacancy(page);
        page
    }

    pub(crate) fn remove_page(&mut self, page: PageRow) {
        self.rows.remove(&self.index.page(page).id);
        self.maybe_empty.remove(&page);
        self.index.delete_page(page);
    }

    /// Moves the end of a page. The bytes that it loses must be free.
    pub(crate) fn resize_page(&mut self, page: PageRow, size: u64) {
        match size.checked_sub(self.page(page).size) {
            Some(more) => self.index.extend_page(page, more),
            None => self.index.truncate_page(page, size),
        }
    }

    /// Changes which blocks a page takes. Takes time in proportion to its blocks.
    pub(crate) fn set_class(&mut self, page: PageRow, class: Class) {
        self.index.update_page(page, |page| page.class = class);
        self.note_vacancy(page);
    }

    pub(crate) fn set_cut(&mut self, page: PageRow, cut: Cut) {
        self.index.page_mut(page).cut = cut;
    }

    /// Takes a block from a hole that holds it. The block has no owner until it is admitted.
    #[inline]
    pub(crate) fn take_from(&mut self, hole: BlockRow, fit: Fit) -> BlockRow {
        self.index.take_aligned(hole, fit.size, fit.align)
    }

    /// Takes a block from any part of a hole.
    pub(crate) fn take_part(&mut self, hole: BlockRow, offset: u64, size: u64) -> BlockRow {
        self.index.take(hole, offset, size)
    }

    /// Takes a block from the very end of a page, if it fills most of the hole there.
    pub(crate) fn take_end_of(&mut self, page: PageRow, fit: Fit) -> Option<BlockRow> {
        let (record, rest) = (self.page(page), self.index.tail(page).checked_sub(fit.size)?);
        let suits = record.is_open() && rest < fit.size && self.span(fit) == fit.size;
        let (hole, offset) = (record.last, record.size - fit.size);
        suits.then(|| self.index.take(hole, offset, fit.size))
    }

    /// Takes a block from the pages of one class.
    #[inline]
    pub(crate) fn take_in(&mut self, class: Class, fit: Fit) -> Option<BlockRow> {
        if self.index.always_meets(fit.align) {
            return self.take_unaligned_in(class, fit.size, fit.owner);
        }
        let hole = self.index.find_aligned(class, fit.size, fit.align)?;
        Some(self.index.take_aligned(hole, fit.size, fit.align))
    }

    /// Takes and admits a block that any offset suits, from the pages of its own class.
    #[inline(never)]
    pub(crate) fn allocate(&mut self, size: u64, owner: u32) -> Option<BlockId> {
        let block = self.take_unaligned_in(self.class_of(size), size, owner)?;
        self.count_allocation(size);
        Some(self.index.id_of(block))
    }

    #[inline(always)]
    fn take_unaligned_in(&mut self, class: Class, size: u64, owner: u32) -> Option<BlockRow> {
        let hole = self.index.find(class, size)?;
        Some(match self.page(self.block(hole).page).cut {
            Cut::Slots(slots) if slots.suit(size) => self.take_slot(hole, size, owner, slots.size),
            _ => self.index.take_front_for(owner, hole, size),
        })
    }

    /// Takes a block from a page of its own class, or else from any that is open.
    pub(crate) fn take_anywhere(&mut self, fit: Fit) -> Option<BlockRow> {
        let class = self.class_of(fit.size);
        [class, class.other(), Class::Aside].into_iter().find_map(|class| self.take_in(class, fit))
    }

    /// Takes a block from the start of a slot if the hole has one, and else from the hole's start.
    #[inline(never)]
    fn take_slot(&mut self, hole: BlockRow, size: u64, owner: u32, slot_size: u64) -> BlockRow {
        let range = self.block(hole);
        let slot = range.offset.next_multiple_of(slot_size);
        let offset = if slot + size <= range.end() { slot } else { range.offset };
        let block = self.index.take(hole, offset, size);
        self.index.set_owner(block, owner);
        block
    }

    /// Gives a block that was just taken to its owner.
    #[inline(always)]
    pub(crate) fn admit(&mut self, block: BlockRow, owner: u32) -> BlockRow {
        self.index.set_owner(block, owner);
        self.count_allocation(self.block(block).size);
        block
    }

    #[inline(always)]
    fn count_allocation(&mut self, size: u64) {
        self.live += size;
        self.count += 1;
        self.peak = self.peak.max(self.live);
        self.traffic.allocations += 1;
        self.traffic.bytes = self.traffic.bytes.wrapping_add(size);
    }

    /// Frees an owned block. A pinned one keeps its range until its last pin goes.
    #[inline(never)]
    pub(crate) fn free(&mut self, id: BlockRow) {
        let block = *self.allocated(id);
        self.live -= block.size;
        self.count -= 1;
        if block.is_pinned() {
            self.index.disown(id);
        } else if self.index.vacate(id) {
            self.note_vacancy(block.page);
        }
    }

    /// The free bytes just after a block.
    pub(crate) fn room_after(&self, block: BlockRow) -> u64 {
        self.index.get(self.block(block).next).filter(|it| it.is_hole()).map_or(0, |hole| hole.size)
    }

    /// Adds to an owned block some of the [room after it](Self::room_after).
    pub(crate) fn lengthen(&mut self, block: BlockRow, bytes: u64) {
        self.index.lengthen(block, bytes);
        self.live += bytes;
        self.peak = self.peak.max(self.live);
        self.traffic.bytes = self.traffic.bytes.wrapping_add(bytes);
    }

    /// Cuts an owned block to a smaller `size`. The rest is held, until the caller unpins it.
    pub(crate) fn shorten(&mut self, block: BlockRow, size: u64) -> BlockRow {
        self.live -= self.allocated(block).size - size;
        let rest = self.index.split_off(block, size);
        self.hold(rest)
    }

    /// Takes an owned block from its owner, but leaves it taken, to be the target of a move.
    pub(crate) fn dismiss(&mut self, block: BlockRow) {
        self.live -= self.allocated(block).size;
        self.count -= 1;
    }

    /// Returns the peak so far, and starts a new one from the live bytes.
    pub(crate) fn restart_peak(&mut self) -> u64 {
        core::mem::replace(&mut self.peak, self.live)
    }

    /// Frees the host memory of spare rows, if they are most of it. That renumbers every block, so
    /// it is not done while anything but an owner may know a block's number.
    pub(crate) fn release_spare_rows(&mut self, renumbered: impl FnMut(u32, BlockId)) {
        // A block has at most one hole after it, and a page one more at its start.
        let in_use = 2 * self.count + self.index.page_count();
        let only_owners = || {
            let pinned = self.index.all_pages().filter(|(_, page)| page.pinned > 0);
            let mut blocks = pinned.flat_map(|(page, _)| self.index.blocks_of(page));
            self.outstanding.is_empty() && blocks.all(|(_, it)| it.is_hole() || it.is_owned())
        };
        if self.index.block_rows() > 2 * in_use + 1024 && only_owners() {
            self.index.renumber(renumbered);
        }
    }

    /// Lists a page that has more free bytes or fewer guards, if it could now be released.
    fn note_vacancy(&mut self, row: PageRow) {
        let page = self.index.page_mut(row);
        if page.is_releasable() {
            page.empty_since = self.traffic.allocations;
            self.closed_page_emptied |= !page.is_open();
            if !core::mem::replace(&mut page.is_listed, true) {
                self.maybe_empty.insert(row);
            }
        }
    }

    pub(crate) fn check_invariants(&self) {
        self.index.check_invariants();
        let (mut live, mut count) = (0, 0);
        for (row, page) in self.index.all_pages() {
            for (_, block) in self.index.blocks_of(row).filter(|(_, block)| block.is_owned()) {
                (live, count) = (live + block.size, count + 1);
            }
            assert!(
                self.maybe_empty.contains(&row) || !page.is_releasable(),
                "an empty page is listed"
            );
            assert_eq!(self.maybe_empty.contains(&row), page.is_listed);
            assert_eq!(self.rows.get(&page.id), Some(&row));
        }
        assert_eq!((self.live, self.count), (live, count));
    }
}
