//! The room through which slides stage their bytes: a hole where there is one, else a page kept for it.

use restow_relocation::Relocation;
use restow_storage::{PageId, StorageError, StorageRange};

use crate::index::Class;
use crate::{BlockId, Host, Pool};

/// A range lent to one plan.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scratch {
    pub(crate) range: StorageRange,
    /// The block that holds it, unless it is the scratch page.
    held: Option<u32>,
}

impl Pool {
    /// The scratch that makes slides fast, while costing a fifth of a percent at most.
    pub(crate) fn scratch_wanted(&self) -> u64 {
        self.scratch_for(self.high())
    }

    pub(crate) fn scratch_for(&self, peak: u64) -> u64 {
        // Past 7 MiB a wave's bytes far outweigh its barrier. It also leaves the arena a block of
        // the 8 MiB that it may keep in reserve.
        let unit = self.scratch_unit();
        let floor = (self.limits.min_page_size / 32).max(unit);
        let size = (peak / 512).max(floor).min(7 << 20).min(self.limits.max_page_size);
        size & !(unit - 1)
    }

    /// A scratch page has two aligned halves.
    fn scratch_unit(&self) -> u64 {
        self.page_unit().max(2 * self.limits.alignment)
    }

    pub(crate) fn scratch_size(&self) -> u64 {
        self.compact.scratch.map_or(0, |range| range.size)
    }

    pub(crate) fn release_scratch(&mut self, host: &mut dyn Host) {
        let lent =
            self.outstanding.iter().any(|plan| plan.scratch.is_some_and(|s| s.held.is_none()));
        if let Some(range) = self.compact.scratch.take_if(|_| !lent) {
            self.reserved -= range.size;
            host.release(range.page, range.size);
        }
    }

    /// Scratch for staging `bytes`: a hole in a page that is `allowed`, or else the scratch page.
    pub(crate) fn borrow_scratch(
        &mut self,
        bytes: u64,
        allowed: impl Fn(PageId) -> bool,
        host: &mut dyn Host,
    ) -> Result<Option<Scratch>, StorageError> {
        let unit = 2 * self.limits.alignment;
        let wanted = self.scratch_wanted().min(2 * bytes);
        let usable = |&hole: &u32| {
            let page = self.ranges.page(self.ranges.block(hole).page);
            page.guards == 0 && allowed(page.id)
        };
        // An arena's holes are all in one page, so the search is cut short.
        let hole = [Class::Large, Class::Small, Class::Closed]
            .into_iter()
            .filter_map(|class| self.ranges.holes_by_size(class).take(64).find(usable))
            .max_by_key(|&hole| self.ranges.block(hole).size);
        let in_hole = hole.map_or(0, |hole| self.ranges.block(hole).size.min(wanted) & !(unit - 1));
        if in_hole.max(self.scratch_size()) < wanted.div_ceil(4).max(unit) {
            self.replace_scratch(in_hole, host)?;
        }
        let busy = self.outstanding.iter().any(|plan| plan.scratch.is_some());
        let page = self.compact.scratch.filter(|page| !busy && page.size >= in_hole);
        Ok(match (page, hole) {
            (Some(range), _) => Some(Scratch { range, held: None }),
            (None, Some(hole)) if in_hole > 0 => {
                let block = self.ranges.take_front(hole, in_hole);
                let held = Some(self.ranges.hold(block));
                Some(Scratch { range: self.range_of(self.ranges.block(block)), held })
            }
            _ => None,
        })
    }

    /// Gets a scratch page, if the limit has room for one larger than `at_least` and the present one.
    fn replace_scratch(&mut self, at_least: u64, host: &mut dyn Host) -> Result<(), StorageError> {
        let limit = host.limit(self.reserved).min(self.scratch_ceiling());
        let room = limit.saturating_sub(self.reserved - self.scratch_size());
        let size = self.scratch_wanted().min(room) & !(self.scratch_unit() - 1);
        if size > at_least.max(self.scratch_size()) {
            self.release_scratch(host);
            if self.compact.scratch.is_none()
                && let Some(page) = crate::pages::granted(host.allocate(size))?
            {
                self.compact.scratch = Some(StorageRange::new(page, 0, size));
                self.reserved += size;
            }
        }
        Ok(())
    }

    pub(crate) fn return_scratch(&mut self, scratch: Option<Scratch>) {
        if let Some(block) = scratch.and_then(|scratch| scratch.held) {
            self.unpin(BlockId(block));
        }
    }
}

pub(crate) fn with_scratch(plan: Relocation, scratch: Option<Scratch>) -> Relocation {
    match scratch {
        Some(scratch) => plan.with_scratch(scratch.range),
        None => plan,
    }
}
