//! restow as a [`Subject`]: the whole manager through its public API, and its free-range index alone.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use restow::storage::sim::{SimQueue, SimStorage};
use restow::storage::{CopyQueue, Storage};
use restow::{Binding, Config, Error, Event, Handle, Layout, Manager};
use restow_pools::{BlockId, FreeRanges};

use crate::{ALIGNMENT, Subject, Usage};

/// Whether an allocation is handed a copy queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moves {
    /// It is, and may move others.
    Allowed,
    /// It is not. Only a cleanup moves.
    Forbidden,
}

/// A manager and its copy queue.
#[derive(Debug)]
pub struct Restow<S: Storage, Q> {
    manager: Manager<S>,
    queue: Q,
    moves: Moves,
    /// The peak since [`Subject::restart_peak`], which the manager's report cannot give.
    peak: Option<Arc<AtomicU64>>,
}

impl<S: Storage, Q> Restow<S, Q> {
    /// Measures `manager`, whose copies go to `queue`.
    pub fn new(manager: Manager<S>, queue: Q, moves: Moves) -> Self {
        Self { manager, queue, moves, peak: None }
    }
}

impl Restow<SimStorage, SimQueue> {
    /// A manager on the simulated back end, with the default configuration of `layout`.
    pub fn simulated(layout: Layout, moves: Moves, budget: Option<u64>) -> Self {
        let storage = SimStorage::new();
        let queue = storage.queue();
        let config =
            budget.into_iter().fold(Config::new().layout(layout).park(false), Config::budget);
        Self::new(Manager::new(storage, config).expect("it has every layout"), queue, moves)
    }
}

impl<S: Storage, Q: CopyQueue<S>> Subject for Restow<S, Q> {
    type Allocation = Handle;
    type Binding = Binding;

    fn allocate(&mut self, size: u64) -> Option<Handle> {
        let result = match self.moves {
            Moves::Allowed => self.manager.reserve_moving(size, &mut self.queue),
            Moves::Forbidden => self.manager.reserve(size),
        };
        match result {
            Err(Error::Full(_) | Error::BufferTooBig { .. }) => None,
            other => Some(other.expect("restow allocates")),
        }
    }

    fn free(&mut self, _: Handle) {}

    fn bind(&mut self, handle: &mut Handle) -> Binding {
        self.manager.bind(handle).expect("a live handle binds")
    }

    fn step(&mut self) {
        self.manager.mark_step();
    }

    fn cleanup(&mut self) {
        self.manager.cleanup(&mut self.queue).expect("restow cleans up");
    }

    fn settle(&mut self) {
        self.manager.poll().expect("the device is not lost");
    }

    fn restart_peak(&mut self) {
        // A new hook is first told of all that is held already.
        let mut held = 0;
        let peak = Arc::clone(self.peak.insert(Arc::default()));
        self.manager.set_event_hook(move |event| {
            match event {
                Event::Backed { size, .. } => held += size,
                Event::Unbacked { size, .. } => held -= size,
                _ => return,
            }
            peak.fetch_max(held, Relaxed);
        });
    }

    fn usage(&mut self) -> Usage {
        let report = self.manager.report();
        Usage {
            reserved: report.reserved_bytes,
            peak_reserved: self
                .peak
                .as_ref()
                .map_or(report.peak_reserved_bytes, |p| p.load(Relaxed)),
            from_driver: report.driver_bytes,
            driver_calls: report.driver_allocations,
            moved: report.moved_bytes,
        }
    }
}

/// The free-range index over one page, with no handles, lock or driver.
#[derive(Debug)]
pub struct Index {
    ranges: FreeRanges,
    size: u64,
}

impl Index {
    /// An index over one page of `size` bytes, a multiple of [`ALIGNMENT`].
    pub fn new(size: u64) -> Self {
        let mut ranges = FreeRanges::new(ALIGNMENT);
        ranges.add_page(size);
        Self { ranges, size }
    }
}

impl Subject for Index {
    type Allocation = BlockId;
    type Binding = ();

    #[inline]
    fn allocate(&mut self, size: u64) -> Option<BlockId> {
        self.ranges.allocate(size)
    }

    #[inline]
    fn free(&mut self, block: BlockId) {
        self.ranges.free(block);
    }

    fn bind(&mut self, _: &mut BlockId) {}

    fn usage(&mut self) -> Usage {
        Usage { reserved: self.size, peak_reserved: self.size, ..Usage::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restarted_peak_starts_from_what_is_held() {
        let mut restow = Restow::simulated(Layout::Compact, Moves::Allowed, None);
        let _kept = restow.allocate(8 << 20).unwrap();
        drop(restow.allocate(1 << 30).unwrap());
        restow.cleanup();
        restow.restart_peak();
        let usage = restow.usage();
        assert!((8 << 20..1 << 30).contains(&usage.reserved), "{usage:?}");
        assert_eq!(usage.peak_reserved, usage.reserved);
    }
}
