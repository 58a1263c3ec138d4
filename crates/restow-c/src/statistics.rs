//! The figures of a device, as the header lays them out.

use restow::Report;

/// `struct restow_counter`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Counter {
    pub(crate) now: u64,
    peak: u64,
    total: u64,
}

impl Counter {
    #[inline]
    pub(crate) fn add(&mut self, amount: u64) {
        self.now += amount;
        self.peak = self.peak.max(self.now);
        self.total = self.total.wrapping_add(amount);
    }
}

/// `struct restow_statistics`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Statistics {
    pub(crate) allocations: Counter,
    pub(crate) requested_bytes: Counter,
    pub(crate) allocated_bytes: Counter,
    reserved_bytes: Counter,
    pub(crate) overflow_bytes: Counter,
    driver_allocations: u64,
    driver_mappings: u64,
    pub(crate) retries: u64,
}

impl Statistics {
    /// Takes the manager's own figures. The reserved bytes' peak is seen only if this is called
    /// before each trim.
    pub(crate) fn update(&mut self, report: &Report) {
        let (now, peak) = (report.reserved_bytes, self.reserved_bytes.peak);
        self.reserved_bytes = Counter { now, peak: peak.max(now), total: report.driver_bytes };
        self.driver_allocations = report.driver_allocations;
        self.driver_mappings = report.driver_mappings;
    }

    pub(crate) fn reset_peaks(&mut self) {
        for counter in [
            &mut self.allocations,
            &mut self.requested_bytes,
            &mut self.allocated_bytes,
            &mut self.reserved_bytes,
            &mut self.overflow_bytes,
        ] {
            counter.peak = counter.now;
        }
    }
}
