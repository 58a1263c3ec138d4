//! The index's records: a block and a page.

use restow_storage::PageId;

use super::bins::{Bin, Class};
use super::ids::{BlockRow, PageRow};

/// What a block is at the moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// Free, and linked to the other holes of its bin.
    Hole { bin: Bin, bin_prev: BlockRow, bin_next: BlockRow },
    /// Not free. Its offset must stay a multiple of `1 << align_log2`. The `serial` tells it from earlier
    /// blocks in its row, and has the bit [`OWNED`] while it has an owner.
    Taken { align_log2: u8, pins: u16, owner: u32, serial: u32 },
    /// Its row is not in use.
    Spare,
}

pub(super) const OWNED: u32 = 1;

impl Role {
    /// `last_serial` is odd, and stays so.
    #[inline]
    pub(super) const fn newly_taken(owner: u32, last_serial: &mut u32) -> Self {
        *last_serial = last_serial.wrapping_add(2);
        Self::Taken { align_log2: 0, pins: 0, owner, serial: *last_serial }
    }
}

/// A range of a page. One that is taken but not owned is pinned, and becomes a hole with its last
/// pin: it is the target of a move, was freed while pinned, or is not yet safe to reuse.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    pub(crate) offset: u64,
    pub(crate) size: u64,
    pub(crate) page: PageRow,
    /// Its neighbours in the page.
    pub(crate) prev: BlockRow,
    pub(crate) next: BlockRow,
    pub(super) role: Role,
}

impl Block {
    pub(super) fn spare(next: BlockRow) -> Self {
        Self { offset: 0, size: 0, page: PageRow(0), prev: BlockRow::NONE, next, role: Role::Spare }
    }

    #[inline]
    pub(crate) fn end(&self) -> u64 {
        self.offset + self.size
    }

    #[inline]
    pub(crate) fn is_hole(&self) -> bool {
        matches!(self.role, Role::Hole { .. })
    }

    #[inline]
    pub(crate) fn is_owned(&self) -> bool {
        matches!(self.role, Role::Taken { serial, .. } if serial & OWNED != 0)
    }

    #[inline]
    pub(crate) fn is_pinned(&self) -> bool {
        matches!(self.role, Role::Taken { pins: 1.., .. })
    }

    pub(crate) fn is_movable(&self) -> bool {
        matches!(self.role, Role::Taken { pins: 0, .. })
    }

    #[inline]
    pub(crate) fn owner(&self) -> u32 {
        if let Role::Taken { owner, .. } = self.role { owner } else { 0 }
    }

    #[inline]
    pub(crate) fn align(&self) -> u64 {
        if let Role::Taken { align_log2, .. } = self.role { 1 << align_log2 } else { 1 }
    }

    /// Whether its range has room for `size` bytes at a multiple of `align`, a power of two.
    #[inline]
    pub(crate) fn holds(&self, size: u64, align: u64) -> bool {
        let gap = self.offset.wrapping_neg() & (align - 1);
        self.size.checked_sub(gap).is_some_and(|room| size <= room)
    }

    /// The next hole in the bin of a hole.
    #[inline]
    pub(super) fn bin_next(&self) -> BlockRow {
        if let Role::Hole { bin_next, .. } = self.role { bin_next } else { BlockRow::NONE }
    }

    #[inline]
    pub(super) fn bin_prev(&self) -> BlockRow {
        if let Role::Hole { bin_prev, .. } = self.role { bin_prev } else { BlockRow::NONE }
    }
}

/// What a page's size was chosen for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cut {
    Unknown,
    /// A whole number of blocks of this size.
    For(u64),
    /// A whole number of slots. A block that suits them starts where one does, so the hole that it
    /// leaves holds any other such block.
    Slots(Slots),
}

/// Places of one size, for blocks from `least` bytes up to that size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Slots {
    pub(crate) size: u64,
    pub(crate) least: u64,
}

impl Slots {
    pub(crate) fn suit(self, size: u64) -> bool {
        (self.least..=self.size).contains(&size)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Page {
    pub(crate) id: PageId,
    pub(crate) size: u64,
    /// The sum of its holes.
    pub(crate) free: u64,
    pub(crate) first: BlockRow,
    pub(crate) last: BlockRow,
    /// How many of its blocks are pinned.
    pub(crate) pinned: u32,
    pub(crate) guards: u32,
    /// The blocks that it is meant for. [`Class::Closed`] takes no new ones.
    pub(crate) class: Class,
    pub(crate) cut: Cut,
    /// The count of allocations at which it last became empty.
    pub(crate) empty_since: u64,
    /// Whether it is on the space's list of pages that may be empty.
    pub(in crate::space) is_listed: bool,
}

impl Page {
    /// The class of the bins that its holes are in.
    #[inline]
    pub(super) fn offered_to(&self) -> Class {
        if self.guards == 0 { self.class } else { Class::Closed }
    }

    pub(crate) fn used(&self) -> u64 {
        self.size - self.free
    }

    /// Whether it takes new blocks.
    pub(crate) fn is_open(&self) -> bool {
        self.offered_to() != Class::Closed
    }

    /// Whether everything in it may move.
    pub(crate) fn is_loose(&self) -> bool {
        self.pinned == 0 && self.guards == 0
    }

    #[inline]
    pub(crate) fn is_releasable(&self) -> bool {
        self.free == self.size && self.guards == 0
    }

    /// The share of it that is used, as a key to sort by.
    pub(crate) fn density(&self) -> u64 {
        ((u128::from(self.used()) << 32) / u128::from(self.size.max(1))) as u64
    }
}
