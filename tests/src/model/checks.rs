//! The checks that walk everything, and the end of a run.

use std::sync::Arc;

use restow::Report;

use super::{Counts, LANES, Model};
use crate::Rng;

impl Model {
    /// Checks the manager's invariants, its figures against the driver's own and the journal's,
    /// and the location, generation and failure mark of every allocation.
    pub fn check(&mut self) {
        self.manager.check_invariants();
        self.journal.assert_valid();
        if !self.has_company {
            self.check_figures();
        }
        self.check_allocations();
    }

    fn check_figures(&self) {
        let report = self.manager.report();
        let held = report.reserved_bytes + report.staging.reserved_bytes - report.unbacked_bytes;
        assert_eq!(
            held + report.host_bytes,
            self.probe.usage().held_bytes,
            "the driver counts otherwise"
        );
        assert_eq!(report.reserved_bytes, self.journal.reserved());
        assert_eq!(report.moves, self.journal.moves());
        assert!(report.peak_host_bytes <= self.setup.spill.unwrap_or(u64::MAX));
        assert!(report.staging.peak_reserved_bytes <= self.setup.staging_cap);
        let live = |staging| {
            self.live.iter().filter(|it| it.is_staging() == staging).map(|it| it.size).sum::<u64>()
        };
        assert_eq!((report.live_bytes, report.staging.live_bytes), (live(false), live(true)));
    }

    fn check_allocations(&mut self) {
        // In this order, a move by another thread is listed no later than it is seen.
        let generation = self.manager.generation();
        let locations: Vec<_> =
            self.live.iter().map(|it| self.manager.location(&it.handle).ok()).collect();
        let moved = self.manager.moved_since(self.generation);
        for (it, now) in self.live.iter_mut().zip(locations) {
            let id = it.handle.id();
            if let Some(now) = now.filter(|_| !it.is_staging() && !self.has_company) {
                assert_eq!(self.journal.position(id), Some((now.page, now.offset)));
            }
            if it.seen.is_some() && it.seen != now {
                assert!(!it.fixed, "{id} moved under an open batch");
                assert!(self.manager.generation() > self.generation);
                assert!(
                    moved.as_ref().is_none_or(|moved| moved.contains(&id)),
                    "{id} is not listed"
                );
            }
            (it.seen, it.fixed) = (now, it.claims.iter().any(|claim| claim.reads));
            assert_eq!(self.manager.failures(&it.handle).unwrap().len(), usize::from(it.failed));
        }
        self.generation = generation;
        self.check_operands();
    }

    /// Ends every fault, batch, capture and guard.
    pub(super) fn settle(&mut self) {
        self.faults.heal();
        self.struck_before = self.faults.struck();
        (0..LANES).for_each(|lane| self.submit(lane));
        self.drop_capture();
        self.guards.clear();
        self.end_operations();
        self.journal.set_guarded(Vec::new());
    }

    /// Ends every fault, reads every allocation back, and checks that freeing them all leaves the
    /// driver with nothing.
    pub fn finish(mut self) -> Counts {
        let rng = &mut Rng::new(0);
        self.companions.clear();
        self.settle();
        self.check();

        // The staging that the model holds goes first, to leave room for reading the rest.
        self.live.sort_by_key(|it| it.is_staging());
        while let Some(it) = self.live.last_mut() {
            (it.mappings, it.mapping_mut) = (Vec::new(), None);
            let whole = it.shadow.whole();
            self.counts.verified += u64::from(self.read_span(self.live.len() - 1, whole, rng));
            self.live.pop();
        }
        if !self.is_lost() {
            assert!(self.manager.cleanup(&mut self.copies[0]).unwrap().finished);
            self.check();
            assert_eq!(self.probe.usage().held_bytes, 0, "{}", self.manager.report());
        }
        let Report { spilled_bytes: parked_bytes, fetched_bytes, .. } = self.manager.report();
        let Self { manager, device, probe, journal, counts, .. } = self;
        let manager = Arc::into_inner(manager).expect("the other threads have ended");
        assert_eq!(manager.shutdown().unwrap().holders, []);
        assert_eq!(probe.usage().held_allocations, 0);
        device.finish();
        device.assert_clean();
        Counts {
            moves: journal.moves() - counts.moving_resizes,
            slides: journal.slides(),
            stitched_parts: journal.stitched_parts(),
            digest: journal.digest(),
            parked_bytes,
            fetched_bytes,
            packed_bytes: probe.usage().packed_bytes,
            unpacked_bytes: probe.usage().unpacked_bytes,
            ..counts
        }
    }
}
