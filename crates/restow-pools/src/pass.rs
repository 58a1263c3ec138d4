//! Counting moves against a limit.

use restow_relocation::PassLimits;

use crate::fit::Fit;

/// A request moves at most its own size and this much, unless it would otherwise fail. Room for a
/// block of the largest page's size can take two such blocks to move, which is 6 ms on a large GPU.
pub(crate) const REQUEST_MOVES: u64 = 8 << 30;

/// What one pass of a cleanup did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pass {
    /// The bytes that it moved or planned to move, padding included.
    pub moved_bytes: u64,
    /// How many allocations those are.
    pub moves: u64,
    /// Whether the cleanup is over. If not, a later pass has more to do.
    pub finished: bool,
}

/// Whether a cleanup is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Finished,
    Unfinished,
}

/// What a pass may still move.
#[derive(Debug)]
pub(crate) struct Allowance {
    limits: PassLimits,
    spent: Pass,
}

impl Allowance {
    pub(crate) fn new(limits: PassLimits) -> Self {
        Self { limits, spent: Pass::default() }
    }

    pub(crate) fn unlimited() -> Self {
        Self::new(PassLimits::NONE)
    }

    pub(crate) fn for_request(fit: Fit) -> Self {
        Self::new(PassLimits::bytes(fit.size + REQUEST_MOVES))
    }

    pub(crate) fn is_limited(&self) -> bool {
        self.limits != PassLimits::NONE
    }

    pub(crate) fn covers(&self, bytes: u64, moves: u64) -> bool {
        self.ever_covers(self.spent.moved_bytes.saturating_add(bytes), self.spent.moves + moves)
    }

    /// Whether a fresh pass could move this much.
    pub(crate) fn ever_covers(&self, bytes: u64, moves: u64) -> bool {
        bytes <= self.limits.bytes && moves <= self.limits.moves
    }

    pub(crate) fn spend(&mut self, bytes: u64, moves: u64) {
        self.spent.moved_bytes = self.spent.moved_bytes.saturating_add(bytes);
        self.spent.moves += moves;
    }

    pub(crate) fn into_pass(self, progress: Progress) -> Pass {
        Pass { finished: progress == Progress::Finished, ..self.spent }
    }
}
