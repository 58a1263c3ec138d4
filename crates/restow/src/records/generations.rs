//! The counter that tells caches when an address may have gone stale, and the log of what moved.

use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicU64, Ordering};

use restow_handle::HandleId;

/// The moves remembered. A cache that is further behind does as well to start afresh.
const LOG_LENGTH: usize = 16_384;

#[derive(Debug, Default)]
pub(crate) struct Generations {
    /// Written under the manager's lock, and read without it.
    pub(crate) shared: Arc<AtomicU64>,
    log: VecDeque<(u64, HandleId)>,
    /// The last generation of which some move has been forgotten.
    forgotten: u64,
}

impl Generations {
    #[inline]
    pub(crate) fn current(&self) -> u64 {
        self.shared.load(Ordering::Relaxed)
    }

    pub(crate) fn advance(&mut self) {
        self.shared.store(self.current() + 1, Ordering::Release);
    }

    /// Notes a move that belongs to the present generation.
    pub(crate) fn log(&mut self, id: HandleId) {
        if self.log.len() == LOG_LENGTH
            && let Some((generation, _)) = self.log.pop_front()
        {
            self.forgotten = generation;
        }
        self.log.push_back((self.current(), id));
    }

    pub(crate) fn moved_since(&self, generation: u64) -> Option<Vec<HandleId>> {
        let first = self.log.partition_point(|&(at, _)| at <= generation);
        let mut moved: Vec<_> = self.log.range(first..).map(|&(_, id)| id).collect();
        moved.sort_unstable();
        moved.dedup();
        (generation >= self.forgotten).then_some(moved)
    }
}
