//! Arenas: pages that grow and shrink at their end, by *pieces* of driver memory.
//!
//! There is one, unless it is guarded or as large as the device allows when more memory is wanted.
//! Growth always goes to the oldest arena that can take it.

use alloc::vec::Vec;

use restow_storage::StorageError;

use super::{Arena, Backing, Grant};
use crate::fit::Fit;
use crate::host::Host;
use crate::space::{Class, PageRow, Space};

/// A piece goes back to the driver only whole. So none is more than this fraction of the bytes before
/// it, and a packed arena wastes no more than that either.
const PIECE_FRACTION: u64 = 128;
/// Among several arenas, the unused end of one is lost to a request that goes to another. Pieces of
/// this many of the smallest pages keep that loss within the reserve that each arena may have.
const SMALL_PIECE_PAGES: u64 = 2;
/// A device that does not tell its capacity is taken to have at most this much.
const LARGEST_DEVICE: u64 = 256 << 30;

/// A way to make room for a block at the end of an arena.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extension {
    /// `None` for an arena that has yet to be made.
    page: Option<PageRow>,
    /// The arena's size now.
    size: u64,
    /// The least growth after which the block fits, and the most that the arena can take.
    pub(crate) least: u64,
    pub(crate) most: u64,
}

impl Extension {
    pub(crate) fn is_of(&self, page: PageRow) -> bool {
        self.page == Some(page)
    }
}

/// Whether the arenas have given back all that they were asked to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shrunk {
    Fully,
    /// Unfinished work still touches an arena's end.
    NotYet,
}

impl Backing {
    pub(super) fn arena(&self, page: PageRow) -> Option<&Arena> {
        self.arenas.list.iter().find(|arena| arena.page == page)
    }

    pub(crate) fn arena_pages(&self) -> impl Iterator<Item = PageRow> {
        self.arenas.list.iter().map(|arena| arena.page)
    }

    /// The offsets at which the pieces of an arena start, in rising order. `None` for a whole page.
    pub(crate) fn piece_starts(&self, page: PageRow) -> Option<&[u64]> {
        self.arena(page).map(|arena| &arena.pieces[..])
    }

    /// Forgets that the host refused a new arena. It may have address space again.
    pub(crate) fn allow_new_arenas(&mut self) {
        self.arenas.no_more = false;
    }

    /// Whether it has arenas, and no arena could ever hold a block of this size.
    pub(crate) fn is_too_large_for_arenas(&self, size: u64) -> bool {
        self.limits.arena.is_some_and(|arena| size > arena.max_size)
    }

    /// How an arena could make room for `fit`, if memory were no object.
    pub(crate) fn extension_for(&self, space: &Space, fit: Fit) -> Option<Extension> {
        let limits = self.limits.arena?;
        let open = self.arena_pages().filter(|&page| space.page(page).is_open()).map(Some);
        let new = (!self.arenas.no_more).then_some(None);
        open.chain(new).find_map(|page| {
            let (size, tail) =
                page.map_or((0, 0), |it| (space.page(it).size, space.index.tail(it)));
            let end = (size - tail).checked_next_multiple_of(fit.align)?.checked_add(fit.size)?;
            let least = end.saturating_sub(size).checked_next_multiple_of(limits.block_size)?;
            let most = limits.max_size - size;
            (least <= most).then_some(Extension { page, size, least, most })
        })
    }

    /// The most that its arenas may grow by under `limit`, and still be sure that they can slide.
    pub(crate) fn room_to_extend(&self, limit: u64) -> u64 {
        limit.saturating_sub(self.reserved + self.scratch_reserve(limit))
    }

    /// The driver's large page, as far as the limits tell.
    fn large_unit(&self) -> u64 {
        (1 << self.limits.min_page_size.ilog2()).max(self.unit())
    }

    /// The growth nearest below `wanted` that ends on one of the driver's large pages, or `wanted` in
    /// whole blocks if that would be under `least`.
    pub(crate) fn even_growth(&self, extension: Extension, least: u64, wanted: u64) -> u64 {
        let wanted = wanted.min(extension.most) & !(self.unit() - 1);
        let end = (extension.size + wanted) & !(self.large_unit() - 1);
        Some(end.saturating_sub(extension.size)).filter(|&even| even >= least).unwrap_or(wanted)
    }

    /// Adds `bytes`, in whole blocks, to an arena, which it makes if need be. `limit` is the most that
    /// the pool may ever hold, as far as is known.
    pub(crate) fn extend(
        &mut self,
        space: &mut Space,
        host: &mut dyn Host,
        extension: Extension,
        bytes: u64,
        limit: u64,
    ) -> Result<Grant<PageRow>, StorageError> {
        let page = match extension.page {
            Some(page) => page,
            None => {
                let Grant::Granted(id) = Grant::of(host.create_arena())? else {
                    self.arenas.no_more = true;
                    return Ok(Grant::Refused);
                };
                let page = space.add_page(id, 0, Class::Large);
                self.arenas.list.push(Arena { page, pieces: Vec::new() });
                page
            }
        };
        let start = extension.size;
        let sizes = self.cut_into_pieces(space, page, bytes, limit);
        if Grant::of(host.grow(space.page(page).id, &sizes))? == Grant::Refused {
            // A host may put off making an arena until its first piece, and refuse it only then.
            if extension.page.is_none() && self.arenas.list.len() > 1 {
                self.arenas.list.pop();
                self.arenas.no_more = true;
                self.release_page(space, host, page);
            }
            return Ok(Grant::Refused);
        }
        let starts = sizes.iter().scan(start, |at, size| Some(core::mem::replace(at, *at + size)));
        let arena = self.arenas.list.iter_mut().find(|arena| arena.page == page);
        arena.expect("an extension names an arena").pieces.extend(starts);
        space.resize_page(page, start + bytes);
        self.reserved += bytes;
        Ok(Grant::Granted(page))
    }

    fn cut_into_pieces(&self, space: &Space, page: PageRow, bytes: u64, limit: u64) -> Vec<u64> {
        let (start, mut sizes) = (space.page(page).size, Vec::new());
        let held = self.driver_allocations(space);
        let mut done = 0;
        while done < bytes {
            let most =
                self.piece_size(page, self.reserved + done, held + sizes.len() as u64, limit);
            // Drivers map a piece with their large pages only if it starts and ends on one.
            let end = (start + done + most) & !(self.large_unit() - 1);
            let size = end.saturating_sub(start + done).max(self.unit()).min(bytes - done);
            sizes.push(size);
            done += size;
        }
        sizes
    }

    /// The size of the next piece, when the pool holds `bytes` in `count` driver allocations.
    fn piece_size(&self, page: PageRow, bytes: u64, count: u64, limit: u64) -> u64 {
        let limits = &self.limits;
        let device = limits.capacity.unwrap_or(LARGEST_DEVICE);
        let is_alone = self.arena_pages().next() == Some(page)
            && limits.arena.is_some_and(|arena| arena.max_size >= device);
        let small = if is_alone { u64::MAX } else { SMALL_PIECE_PAGES * limits.min_page_size };
        let chosen = (bytes / PIECE_FRACTION).min(small);
        let needed = self.share_of_count(bytes, count, limit).next_multiple_of(self.large_unit());
        chosen.max(needed).clamp(limits.min_page_size, limits.max_page_size)
    }

    /// Returns the free pieces at the ends of the arenas, newest arena first, as long as the pool
    /// holds more than `target`. Any arena but the first is released with its last piece.
    pub(crate) fn shrink_arenas(
        &mut self,
        space: &mut Space,
        host: &mut dyn Host,
        target: u64,
    ) -> Result<Shrunk, StorageError> {
        let mut shrunk = Shrunk::Fully;
        for index in (0..self.arenas.list.len()).rev() {
            let Arena { page, ref mut pieces } = self.arenas.list[index];
            let record = space.page(page);
            if record.guards > 0 || self.reserved <= target {
                continue;
            }
            let (old, in_use) = (record.size, record.size - space.index.tail(page));
            let enough = old.saturating_sub(self.reserved - target);
            let needed = pieces.partition_point(|&start| start < in_use);
            let keep =
                needed.max(pieces.partition_point(|&start| start <= enough).saturating_sub(1));
            if let Some(&new) = pieces.get(keep) {
                if !host.shrink(record.id, old, new)? {
                    shrunk = Shrunk::NotYet;
                    continue;
                }
                pieces.truncate(keep);
                space.resize_page(page, new);
                self.reserved -= old - new;
            }
            if keep == 0 && index > 0 {
                self.arenas.list.remove(index);
                self.release_page(space, host, page);
            }
        }
        Ok(shrunk)
    }
}
