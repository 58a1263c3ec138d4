//! Keeps the pool from painting itself into a corner near its limit.
//!
//! When a large block lies in a page that fits it badly, getting the rest of that page back means
//! moving the block, which takes room of its size. Once there is no such room those bytes are
//! *trapped*. So before the last of it is spent, ill-fitting pages are traded for tight ones.

use restow_storage::StorageError;

use super::repack::{Effort, Goal};
use crate::index::Class;
use crate::{Host, Pool};

/// The fraction of the limit that may be left trapped.
const TOLERATED: u64 = 100;
/// A trade aims at room for this many more such requests. Less leaves the next one as close to stuck.
const SPARE_REQUESTS: u64 = 4;

impl Pool {
    /// Whether placing `size` bytes would trap too much. Constant time, unless the pool is near its
    /// limit and the request would take an empty page or a new one.
    #[inline]
    pub(crate) fn would_trap(&self, size: u64) -> bool {
        let limit = self.compact.last_limit;
        size > limit / TOLERATED
            && self.reserved > limit / 2
            && self.trapped_by(size) > limit / TOLERATED
    }

    fn trapped_by(&self, size: u64) -> u64 {
        let taken = match self.ranges.find(Class::Large, size).map(|hole| self.ranges.block(hole)) {
            Some(hole) if hole.size < self.ranges.page(hole.page).size => return 0,
            Some(empty) => empty.size,
            None => size,
        };
        if self.compact.arena.is_some() || !self.compact.thrift.may_trade(self.high()) {
            return 0;
        }
        let open = || self.ranges.all_pages().filter(|(_, page)| page.is_open() && page.is_loose());
        let empty: u64 =
            open().filter(|(_, page)| page.used() == 0).map(|(_, page)| page.size).sum();
        let before = self.compact.last_limit.saturating_sub(self.reserved) + empty;
        let Some(after) = before.checked_sub(taken) else { return 0 };
        let trapped = |largest: u64, free: u64| {
            if largest > after && largest <= before { free % largest } else { 0 }
        };
        let poor = open().filter(|(_, page)| page.used() > after && page.free > page.size / 64);
        let elsewhere = poor.map(|(number, page)| {
            let blocks = self.ranges.blocks_of(number).filter(|(_, block)| !block.is_hole());
            trapped(blocks.map(|(_, block)| block.size).max().unwrap_or(0), page.free)
        });
        elsewhere.sum::<u64>() + trapped(size, taken - size)
    }

    /// Trades pages until there is room for the request and some more, or as near as can be had.
    pub(super) fn untrap(
        &mut self,
        size: u64,
        limit: u64,
        host: &mut dyn Host,
    ) -> Result<(), StorageError> {
        let least = limit.saturating_sub(size);
        let goal = Goal {
            hole: None,
            target: least.saturating_sub(size.saturating_mul(SPARE_REQUESTS)),
            least,
            passing: limit,
        };
        if let Some(plan) = self.plan_repack(goal, Effort::Thrifty) {
            self.compact.thrift.traded(plan.added + size);
            self.execute(plan, host)?;
        }
        Ok(())
    }
}
