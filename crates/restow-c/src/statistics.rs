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
    pub(crate) reserved_bytes: Counter,
    pub(crate) overflow_bytes: Counter,
    driver_allocations: u64,
    driver_mappings: u64,
    pub(crate) retries: u64,
}

impl Statistics {
    /// Counts a new allocation, and returns how many there have been.
    #[inline]
    pub(crate) fn add(&mut self, requested: u64, size: u64, is_on_host: bool) -> u64 {
        self.allocations.add(1);
        self.requested_bytes.add(requested);
        self.allocated_bytes.add(size);
        self.overflow_bytes.add(if is_on_host { size } else { 0 });
        self.allocations.total
    }

    #[inline]
    pub(crate) fn remove(&mut self, requested: u64, size: u64, is_on_host: bool) {
        self.allocations.now -= 1;
        self.requested_bytes.now -= requested;
        self.allocated_bytes.now -= size;
        self.overflow_bytes.now -= if is_on_host { size } else { 0 };
    }

    /// How many allocations there have ever been.
    pub(crate) fn count(&self) -> u64 {
        self.allocations.total
    }

    /// The figures with the bytes that a pager has on the host among the overflow.
    pub(crate) fn with_paged_out(mut self, host_bytes: u64, spilled_bytes: u64) -> Self {
        let overflow = &mut self.overflow_bytes;
        overflow.now = (overflow.now + host_bytes).min(self.allocated_bytes.now);
        (overflow.peak, overflow.total) =
            (overflow.peak.max(overflow.now), overflow.total + spilled_bytes);
        self
    }

    /// Takes in the manager's own figures, what is reserved now, and the most that was since the last call.
    pub(crate) fn update(&mut self, report: &Report, (now, recent_peak): (u64, u64)) {
        let peak = self.reserved_bytes.peak.max(recent_peak);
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
