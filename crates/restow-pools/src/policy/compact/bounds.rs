//! How much the compact policy may hold.
//!
//! `peak <= ceiling <= top <= usable <= limit`, except that neither the ceiling nor the top is ever
//! below what the pool held to begin with.

use super::tuning::{LEAST_SLACK_PAGES, share};
use crate::backing::Backing;

#[derive(Clone, Copy, Debug)]
pub(super) struct Bounds {
    /// The peak of live bytes, with the request.
    pub(super) peak: u64,
    /// What the pool aims to hold over that, as a share of it and in bytes.
    pub(super) slack_share: f64,
    pub(super) slack: u64,
    pub(super) least_slack: u64,
    /// The share of the slack that is kept free to work in.
    pub(super) working_share: f64,
    /// What the pool held when the request began.
    pub(super) held: u64,
    /// The most that the host will give.
    pub(super) limit: u64,
}

impl Bounds {
    pub(super) fn new(
        backing: &Backing,
        peak: u64,
        slack_share: f64,
        working_share: f64,
        limit: u64,
    ) -> Self {
        let least_slack = LEAST_SLACK_PAGES * backing.limits.min_page_size;
        let bounds = Self {
            peak,
            slack_share,
            slack: 0,
            least_slack,
            working_share,
            held: backing.reserved,
            limit,
        };
        Self { slack: bounds.slack_without_headroom(), ..bounds }
    }

    /// The slack as it is before any is added for blocks that keep growing.
    pub(super) fn slack_without_headroom(&self) -> u64 {
        // Capped, so that sums with it cannot overflow.
        share(self.peak, self.slack_share).clamp(self.least_slack, 1 << 60)
    }

    /// The peak and all of the slack, whatever the pool holds and the host allows.
    pub(super) fn aim(&self) -> u64 {
        self.peak.saturating_add(self.slack)
    }

    /// The limit, less the room that slides need for scratch.
    pub(super) fn usable(&self, backing: &Backing) -> u64 {
        self.limit.saturating_sub(backing.scratch_reserve(self.limit))
    }

    /// The most to hold for a moment, while one page is swapped for another.
    pub(super) fn top(&self, backing: &Backing) -> u64 {
        self.adjusted(backing, self.aim())
    }

    /// The most to hold by choice.
    pub(super) fn ceiling(&self, backing: &Backing) -> u64 {
        let top = self.aim().min(self.limit);
        let working = share(top.saturating_sub(self.peak), self.working_share);
        self.adjusted(backing, top - working.min(self.slack - self.least_slack))
    }

    fn adjusted(&self, backing: &Backing, bytes: u64) -> u64 {
        let beside_scratch = bytes.saturating_sub(backing.scratch_to_come(bytes));
        beside_scratch.max(self.held.max(backing.reserved)).min(self.usable(backing))
    }
}
