//! The arena: the compact layout's one page that grows and shrinks at its end.
//!
//! Where the arena cannot grow, because it is guarded or as large as the device allows, the pool
//! adds plain pages beside it.

use alloc::vec::Vec;

use restow_storage::{ArenaLimits, StorageError};

use crate::index::Class;
use crate::pages::granted;
use crate::{Fit, Host, Pool};

/// A piece goes back to the driver only whole. So none is more than this fraction of the bytes before
/// it, and a packed arena wastes no more than that either.
const PIECE_FRACTION: u64 = 128;

#[derive(Debug)]
pub(crate) struct Arena {
    limits: ArenaLimits,
    /// Made at the first allocation.
    page: Option<u32>,
    /// Where each piece starts.
    pieces: Vec<u64>,
}

impl Arena {
    pub(crate) fn block_size(&self) -> u64 {
        self.limits.block_size
    }

    pub(crate) fn new(limits: ArenaLimits) -> Self {
        Self { limits, page: None, pieces: Vec::new() }
    }
}

impl Pool {
    pub(crate) fn arena_page(&self) -> Option<u32> {
        self.compact.arena.as_ref()?.page
    }

    pub(crate) fn is_arena(&self, page: u32) -> bool {
        self.arena_page() == Some(page)
    }

    /// How many more bytes the arena could take, if memory were no object, and its block size.
    pub(crate) fn arena_room(&self) -> Option<(u64, u64)> {
        let arena = self.compact.arena.as_ref()?;
        let page = arena.page.map(|page| self.ranges.page(page));
        let room = arena.limits.max_size - page.map_or(0, |page| page.size);
        (room > 0 && page.is_none_or(|page| page.is_open()))
            .then_some((room, arena.limits.block_size))
    }

    /// The growth after which `fit` has room at the arena's end, if the arena can grow that far.
    pub(crate) fn arena_growth_for(&self, fit: Fit) -> Option<u64> {
        let (room, block) = self.arena_room()?;
        let (size, tail) = self
            .arena_page()
            .map_or((0, 0), |page| (self.ranges.page(page).size, self.ranges.tail(page)));
        let end = (size - tail).checked_next_multiple_of(fit.align)?.checked_add(fit.size)?;
        Some(end.saturating_sub(size).checked_next_multiple_of(block)?)
            .filter(|&growth| growth <= room)
    }

    /// A block at the very end of the arena, if it fills most of the hole there. What is left of the
    /// hole then lies below it, and joins the next range that is freed: a buffer that is replaced by
    /// a larger one again and again does not need a slide each time.
    pub(crate) fn take_arena_end(&mut self, fit: Fit) -> Option<u32> {
        let page = self.arena_page().filter(|&page| self.ranges.page(page).is_open())?;
        let (record, spare) =
            (self.ranges.page(page), self.ranges.tail(page).checked_sub(fit.size)?);
        let (hole, offset) = (record.last, record.size - fit.size);
        (spare < fit.size && fit.align <= self.limits.alignment)
            .then(|| self.ranges.take(hole, offset, fit.size))
    }

    /// The driver's large page, as far as the limits tell.
    fn large_unit(&self) -> u64 {
        (1 << self.limits.min_page_size.ilog2()).max(self.page_unit())
    }

    /// The growth of at most `most` that ends on a large page, unless that is under `least`.
    pub(crate) fn even_growth(&self, least: u64, most: u64) -> u64 {
        let size = self.arena_page().map_or(0, |page| self.ranges.page(page).size);
        let even = (size.saturating_add(most) & !(self.large_unit() - 1)).saturating_sub(size);
        if even >= least { even } else { most }
    }

    /// Grows by `bytes`, rounded down to blocks and to the arena's room. Returns false if refused.
    pub(crate) fn grow_arena(
        &mut self,
        bytes: u64,
        host: &mut dyn Host,
    ) -> Result<bool, StorageError> {
        let Some((room, block)) = self.arena_room() else { return Ok(true) };
        let bytes = bytes.min(room) & !(block - 1);
        let large = self.large_unit();
        let Some(arena) = self.compact.arena.as_mut().filter(|_| bytes > 0) else {
            return Ok(true);
        };
        let page = match arena.page {
            Some(page) => page,
            None => {
                let Some(id) = granted(host.create_arena())? else { return Ok(false) };
                *arena.page.insert(self.ranges.insert_page(id, 0, Class::Large))
            }
        };
        let (start, mut pieces) = (self.ranges.page(page).size, Vec::new());
        let mut at = start;
        while at < start + bytes {
            let most =
                (at / PIECE_FRACTION).clamp(self.limits.min_page_size, self.limits.max_page_size);
            // Drivers map a piece with their large pages only if it starts and ends on one.
            let end = (at + most) & !(large - 1);
            let piece = (end.saturating_sub(at) & !(block - 1)).max(block).min(start + bytes - at);
            pieces.push(piece);
            at += piece;
        }
        if granted(host.grow(self.ranges.page(page).id, &pieces))?.is_none() {
            return Ok(false);
        }
        arena.pieces.extend(
            pieces.iter().scan(start, |at, piece| Some(core::mem::replace(at, *at + piece))),
        );
        self.ranges.extend_page(page, bytes);
        self.reserved += bytes;
        Ok(true)
    }

    /// Returns the free pieces at the arena's end, as long as the pool holds more than `target`.
    /// Returns false if the host cannot take them yet.
    pub(crate) fn shrink_arena(
        &mut self,
        target: u64,
        host: &mut dyn Host,
    ) -> Result<bool, StorageError> {
        let Some(Arena { page: Some(page), pieces, .. }) = &mut self.compact.arena else {
            return Ok(true);
        };
        let record = self.ranges.page(*page);
        let (old, in_use) = (record.size, record.size - self.ranges.tail(*page));
        let enough = old.saturating_sub(self.reserved.saturating_sub(target));
        let first_free = pieces.partition_point(|&start| start < in_use);
        let keep =
            first_free.max(pieces.partition_point(|&start| start <= enough).saturating_sub(1));
        let Some(&new) = pieces.get(keep).filter(|_| record.guards == 0 && enough < old) else {
            return Ok(true);
        };
        if !host.shrink(record.id, old, new)? {
            return Ok(false);
        }
        pieces.truncate(keep);
        self.ranges.truncate_page(*page, new);
        self.reserved -= old - new;
        Ok(true)
    }
}
