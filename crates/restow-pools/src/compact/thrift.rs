//! What keeps the compact layout from thrashing: moving and planning are paid for by allocating.

use restow_relocation::Move;

/// Over time, at most one byte is moved by choice for this many allocated.
const ALLOCATED_PER_MOVED: u64 = 2;
/// Unspent credit for moves is kept up to this many times the peak of live bytes.
const SAVED_PEAKS: u64 = 8;
/// Over time, at most one byte is got from the driver as a precaution for this many allocated.
const ALLOCATED_PER_TRADED: u64 = 256;
/// Over time, planners visit at most this many blocks for each allocation.
const VISITS_PER_ALLOCATION: u64 = 16;
/// Unspent visits are kept up to this: some tens of milliseconds of planning.
const SAVED_VISITS: u64 = 1 << 21;
/// Planning, describing and committing one move costs about as much as this many visits.
const VISITS_PER_MOVE: u64 = 16;

/// Three debts, which the pool's allocations pay off.
#[derive(Debug, Default)]
pub(crate) struct Thrift {
    moved: u64,
    traded: u64,
    visits: u64,
    /// The pool's totals when the debts were last paid down.
    allocations: u64,
    allocated_bytes: u64,
}

impl Thrift {
    /// Pays the debts down, given the pool's running totals.
    pub(crate) fn settle(&mut self, allocations: u64, allocated_bytes: u64) {
        let bytes = allocated_bytes.wrapping_sub(self.allocated_bytes);
        self.moved = self.moved.saturating_sub(bytes / ALLOCATED_PER_MOVED);
        self.traded = self.traded.saturating_sub(bytes / ALLOCATED_PER_TRADED);
        self.visits =
            self.visits.saturating_sub((allocations - self.allocations) * VISITS_PER_ALLOCATION);
        (self.allocations, self.allocated_bytes) = (allocations, allocated_bytes);
    }

    pub(crate) fn moved(&mut self, moves: &[Move]) {
        self.moved = self.moved.saturating_add(moves.iter().map(|step| step.source.size).sum());
        self.visited(moves.len() as u64 * VISITS_PER_MOVE);
    }

    pub(crate) fn traded(&mut self, bytes: u64) {
        self.traded = self.traded.saturating_add(bytes);
    }

    /// Whether pages may be traded as a precaution now.
    pub(crate) fn may_trade(&self, peak: u64) -> bool {
        self.traded < 2 * peak
    }

    pub(crate) fn visited(&mut self, blocks: u64) {
        // Capped, so that work which a budget forced is soon forgotten.
        self.visits = (self.visits + blocks).min(2 * SAVED_VISITS);
    }

    /// The bytes that may be moved by choice now.
    pub(crate) fn bytes(&self, peak: u64) -> u64 {
        peak.saturating_mul(SAVED_PEAKS).saturating_sub(self.moved)
    }

    /// The blocks that may be visited by choice now.
    pub(crate) fn visits(&self) -> u64 {
        SAVED_VISITS.saturating_sub(self.visits)
    }
}
