//! What keeps the compact policy from thrashing: moves, planning and pages are paid for by allocating.
//!
//! Over any run, the bytes moved by choice are at most `MOVED_PER_ALLOCATED` of those allocated.

use super::tuning::{
    DRIVER_PEAKS, DRIVER_PER_ALLOCATED, FINE_SHARE, MOVED_PER_ALLOCATED, SAVED_VISITS,
    VISITS_PER_ALLOCATION, WIDEST, share,
};
use crate::fit::Fit;
use crate::job::Work;
use crate::pass::REQUEST_MOVES;
use crate::space::Traffic;

#[derive(Debug, Default)]
pub(super) struct Credit {
    /// The bytes that may be moved by choice.
    bytes: u64,
    visits_owed: u64,
    driver_bytes_owed: u64,
    /// The pool's totals when they were last turned into credit.
    counted: Traffic,
}

impl Credit {
    pub(super) fn earn(&mut self, traffic: Traffic) {
        let bytes = traffic.bytes.wrapping_sub(self.counted.bytes);
        let visits = (traffic.allocations - self.counted.allocations) * VISITS_PER_ALLOCATION;
        self.counted = traffic;
        self.bytes = self.bytes.saturating_add(share(bytes, MOVED_PER_ALLOCATED));
        self.visits_owed = self.visits_owed.saturating_sub(visits);
        self.driver_bytes_owed =
            self.driver_bytes_owed.saturating_sub(share(bytes, DRIVER_PER_ALLOCATED));
    }

    /// What one request may do by choice.
    pub(super) fn for_request(&self, fit: Fit) -> Work {
        Work {
            moved_bytes: self.bytes.min(fit.size + REQUEST_MOVES),
            visits: SAVED_VISITS.saturating_sub(self.visits_owed),
        }
    }

    pub(super) fn spend(&mut self, work: Work, driver_bytes: u64) {
        self.bytes = self.bytes.saturating_sub(work.moved_bytes);
        // Capped, so that work which a budget forced is soon forgotten.
        self.visits_owed = (self.visits_owed + work.visits).min(2 * SAVED_VISITS);
        self.driver_bytes_owed = self.driver_bytes_owed.saturating_add(driver_bytes);
    }

    /// For when the peak that they were measured against is forgotten.
    pub(super) fn forget_driver_bytes(&mut self) {
        self.driver_bytes_owed = 0;
    }

    /// How many times its usual slack the pool may hold for a request, so as to ask the driver for less.
    pub(super) fn widening(&self, peak: u64, request: u64) -> f64 {
        let [owed, request] =
            [self.driver_bytes_owed, request].map(|it| it as f64 / peak.max(1) as f64);
        (owed / DRIVER_PEAKS).min(request / FINE_SHARE).clamp(1.0, WIDEST)
    }
}
