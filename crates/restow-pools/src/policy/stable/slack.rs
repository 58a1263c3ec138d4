//! How much more than the peak of live bytes the stable layout may hold, to save stitching.
//!
//! The slack is small as long as views are reused. A program whose large sizes never repeat would map
//! a new view for most requests. So allocations earn *credit*, a new view's mappings are paid from it
//! when its first block is freed, and each mapping that is not covered widens the slack.

use crate::backing::ViewKey;
use crate::job::Job;

/// Stitching maps memory a second time. With less slack, it does so to save next to nothing.
const FRACTION: f64 = 0.01;
/// The slack is at least this many units, for the same reason.
const LEAST_UNITS: u64 = 2;
/// The credit that one mapping costs. Making and undoing it takes an H100's driver 64 µs.
const MAPPING: u64 = 64;
/// What an allocation earns. That is over twice what the recorded traces spend, and under a sixth of
/// what programs with ever-changing sizes would. Once the slack is wide, memory has been chosen over time.
const EARNED: u64 = 8;
const EARNED_WHEN_WIDE: u64 = 1;
/// The first credit takes the driver 16 ms to use up. The most covers a model's change of phase.
const FIRST_CREDIT: u64 = 256 * MAPPING;
const MOST_CREDIT: u64 = 2048 * MAPPING;
/// The first steps of a deep model make many views of a few sizes, which its later steps reuse. So
/// mappings for a size that has been stitched before are free, up to this many for each block and hole.
const EXCUSES_PER_BLOCK: u64 = 3;
/// This many mappings that are not covered widen the slack to its most. That is the peak itself, or
/// less in proportion if the slack was set below its default.
const MAPPINGS_TO_WIDEST: u64 = 128;

#[derive(Debug)]
pub(crate) struct Slack {
    /// The share of the peak that is always allowed.
    pub(crate) fraction: f64,
    /// The bytes that costly stitching has added to that.
    widening: u64,
    credit: u64,
    /// How many mappings have been [excused](Self::excuse).
    excused: u64,
    /// The pool's running totals when they were last read.
    allocations: u64,
    spent_mappings: u64,
}

impl Slack {
    pub(super) fn new() -> Self {
        Self {
            fraction: FRACTION,
            widening: 0,
            credit: FIRST_CREDIT,
            excused: 0,
            allocations: 0,
            spent_mappings: 0,
        }
    }

    /// Accounts for the allocations and the mappings since the last call.
    pub(super) fn settle(&mut self, job: &Job<'_>) {
        let (allocations, spent) =
            (job.space.traffic.allocations, job.backing.views.spent_mappings);
        let rate = if self.widening == 0 { EARNED } else { EARNED_WHEN_WIDE };
        let credit = (self.credit + (allocations - self.allocations) * rate).min(MOST_CREDIT);
        let cost = (spent - self.spent_mappings) * MAPPING;
        let uncovered = (cost.saturating_sub(credit) / MAPPING).min(MAPPINGS_TO_WIDEST);
        let widest = (job.space.peak as f64 * (self.fraction / FRACTION).min(1.0)) as u64;
        self.widening = (self.widening + widest / MAPPINGS_TO_WIDEST * uncovered).min(widest);
        self.credit = credit.saturating_sub(cost);
        (self.allocations, self.spent_mappings) = (allocations, spent);
    }

    /// Pays for a new view of a size that has been stitched before, as far as the excuses last.
    pub(super) fn excuse(&mut self, job: &Job<'_>, view: ViewKey) {
        let most = EXCUSES_PER_BLOCK * job.space.index.block_count() as u64;
        let excused = job.backing.views.fresh_mappings(view).min(most.saturating_sub(self.excused));
        self.excused += excused;
        self.credit += excused * MAPPING;
    }

    /// The bytes that are allowed over a peak without any widening.
    pub(super) fn least(&self, job: &Job<'_>, peak: u64) -> u64 {
        ((peak as f64 * self.fraction) as u64).max(LEAST_UNITS * job.backing.unit())
    }

    /// Whether the pool may grow by `bytes` for a block of `size`, although it has idle memory.
    pub(super) fn allows(&mut self, job: &mut Job<'_>, size: u64, bytes: u64) -> bool {
        let (peak, held) = (job.space.peak.max(job.space.live + size), job.reserved());
        let allowed = peak.saturating_add(self.least(job, peak));
        let over = (held + bytes).saturating_sub(allowed);
        if over > 0 && over <= self.widening {
            // Other libraries need the device's memory too, so widening takes at most half of the room.
            self.widening = self.widening.min(job.host.limit(held).saturating_sub(allowed) / 2);
        }
        over <= self.widening
    }

    /// Undoes all widening.
    pub(super) fn narrow(&mut self) {
        self.widening = 0;
    }
}
