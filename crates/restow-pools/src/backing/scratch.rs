//! The room through which slides stage their bytes: a hole where there is one, else a page kept for it.

use restow_storage::{PageId, StorageError, StorageRange};

use super::{Backing, Grant};
use crate::host::Host;
use crate::space::{BlockRow, Class, Scratch, Space};

/// Scratch is this fraction of the peak of live bytes. Sliding all of them then takes at most a
/// thousand waves, for a fifth of a percent of memory.
const PEAK_FRACTION: u64 = 512;
/// Past this, a wave's bytes far outweigh its barrier.
const LARGEST: u64 = 7 << 20;
/// The most room that is kept free for the scratch page. It is part of an arena's reserve of 8 MiB.
const LARGEST_RESERVE: u64 = 3 << 20;
/// How many of the largest holes are tried. An arena's are all in one page, and so all fail alike.
const HOLES_TRIED: usize = 64;

impl Backing {
    /// The scratch that makes slides fast in a pool of `size` bytes.
    pub(crate) fn scratch_for(&self, size: u64) -> u64 {
        let unit = self.scratch_unit();
        let floor = (self.limits.min_page_size / 32).max(unit);
        self.page_at_most((size / PEAK_FRACTION).max(floor).min(LARGEST)) & !(unit - 1)
    }

    /// A scratch page has two aligned halves.
    fn scratch_unit(&self) -> u64 {
        self.unit().max(2 * self.limits.alignment)
    }

    pub(crate) fn scratch_size(&self) -> u64 {
        self.scratch.map_or(0, |range| range.size)
    }

    /// What its scratch page may yet add to a pool of `size` bytes. An arena has no other page to
    /// borrow a hole from, and some devices cannot slide without scratch.
    pub(crate) fn scratch_to_come(&self, size: u64) -> u64 {
        let needs_page = self.limits.arena.is_some() || !self.limits.copies_within_page;
        if needs_page { self.scratch_for(size).saturating_sub(self.scratch_size()) } else { 0 }
    }

    /// The part of that which a pool must leave free under its limit, to be sure that it can slide.
    pub(crate) fn scratch_reserve(&self, size: u64) -> u64 {
        self.scratch_to_come(size).min(LARGEST_RESERVE.saturating_sub(self.scratch_size()))
    }

    pub(crate) fn release_scratch(&mut self, space: &Space, host: &mut dyn Host) {
        if let Some(range) = self.scratch.take_if(|_| !space.has_outside_scratch()) {
            self.reserved -= range.size;
            host.release(range.page, range.size);
        }
    }

    /// Scratch for staging `bytes`: a hole in a page that is `allowed`, or else the scratch page.
    pub(crate) fn borrow_scratch(
        &mut self,
        space: &mut Space,
        host: &mut dyn Host,
        bytes: u64,
        allowed: impl Fn(PageId) -> bool,
    ) -> Result<Option<Scratch>, StorageError> {
        let unit = 2 * self.limits.alignment;
        let wanted = self.scratch_for(self.reserved).min(2 * bytes);
        let usable = |&hole: &BlockRow| {
            let page = space.page(space.block(hole).page);
            page.guards == 0 && allowed(page.id)
        };
        let hole = Class::ALL
            .into_iter()
            .filter_map(|class| space.index.holes_by_size(class).take(HOLES_TRIED).find(usable))
            .max_by_key(|&hole| space.block(hole).size);
        let in_hole = hole.map_or(0, |hole| space.block(hole).size.min(wanted) & !(unit - 1));
        if in_hole.max(self.scratch_size()) < wanted.div_ceil(4).max(unit) {
            self.replace_scratch(space, host, in_hole)?;
        }
        let page = self.scratch.filter(|page| !space.has_outside_scratch() && page.size >= in_hole);
        Ok(match (page, hole) {
            (Some(range), _) => Some(Scratch { range, block: None }),
            (None, Some(hole)) if in_hole > 0 => {
                let block = space.hold_front(hole, in_hole);
                Some(Scratch { range: space.range_of(space.block(block)), block: Some(block) })
            }
            _ => None,
        })
    }

    /// Gets a scratch page, if the limit has room for one larger than `at_least` and the present one.
    fn replace_scratch(
        &mut self,
        space: &Space,
        host: &mut dyn Host,
        at_least: u64,
    ) -> Result<(), StorageError> {
        let room = host.limit(self.reserved).saturating_sub(self.reserved - self.scratch_size());
        let size = self.page_at_most(self.scratch_for(self.reserved).min(room))
            & !(self.scratch_unit() - 1);
        if size > at_least.max(self.scratch_size()) {
            self.release_scratch(space, host);
            if self.scratch.is_none()
                && let Grant::Granted(page) = Grant::of(host.allocate(size))?
            {
                self.scratch = Some(StorageRange::new(page, 0, size));
                self.reserved += size;
            }
        }
        Ok(())
    }
}
