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
    fn add(&mut self, amount: u64) {
        self.now += amount;
        self.peak = self.peak.max(self.now);
        self.total = self.total.wrapping_add(amount);
    }
}

/// `struct restow_statistics`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Statistics {
    allocations: Counter,
    requested_bytes: Counter,
    pub(crate) allocated_bytes: Counter,
    reserved_bytes: Counter,
    pub(crate) overflow_bytes: Counter,
    driver_allocations: u64,
    driver_mappings: u64,
    pub(crate) retries: u64,
}

impl Statistics {
    #[inline]
    pub(crate) fn add(&mut self, requested: u64, size: u64, is_on_host: bool) {
        self.allocations.add(1);
        self.requested_bytes.add(requested);
        self.allocated_bytes.add(size);
        self.overflow_bytes.add(if is_on_host { size } else { 0 });
    }

    #[inline]
    pub(crate) fn remove(&mut self, requested: u64, size: u64, is_on_host: bool) {
        self.allocations.now -= 1;
        self.requested_bytes.now -= requested;
        self.allocated_bytes.now -= size;
        self.overflow_bytes.now -= if is_on_host { size } else { 0 };
    }

    /// Takes in the manager's own figures, and the most that was reserved since the last call.
    pub(crate) fn update(&mut self, report: &Report, peak_reserved: u64) {
        let (now, peak) = (report.reserved_bytes, self.reserved_bytes.peak.max(peak_reserved));
        self.reserved_bytes = Counter { now, peak, total: report.driver_bytes };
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
