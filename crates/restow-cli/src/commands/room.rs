//! Refuses a workload that is too large for its device before any memory is taken, and finds the
//! layout or the scale at which it would fit.

use std::num::NonZeroU64;

use restow::storage::Limits;
use restow::{Bytes, Layout};
use restow_trace::{Replay, Trace};

use crate::args::Policy;
use crate::backend::sim;
use crate::failure::Failure;

/// The room of a device that does not say, as `sim` does not. That is far above any real device, and
/// keeps the tables of a layout that gets its memory in small pieces to a few hundred MiB.
const MOST_BYTES: u64 = 32 << 40;

pub(super) struct Room<'a> {
    pub(super) limits: &'a Limits,
    /// The most that the device can give now, if that is known.
    pub(super) bytes: Option<u64>,
    pub(super) layout: Layout,
    pub(super) policy: &'a Policy,
}

impl Room<'_> {
    /// Refuses only a workload that is too large to be simulated at all.
    pub(super) fn check_peak(&self, trace: &Trace, scale: NonZeroU64) -> Result<(), Failure> {
        if trace.peak_live_bytes() > MOST_BYTES { self.check(trace, scale) } else { Ok(()) }
    }

    /// `trace` has already been divided by `scale`.
    pub(super) fn check(&self, trace: &Trace, scale: NonZeroU64) -> Result<(), Failure> {
        let addresses = match self.layout {
            Layout::Arena => self.limits.arena,
            Layout::Stable => self.limits.span,
            _ => None,
        };
        let largest = addresses.map_or(0, |it| it.max_size).max(self.limits.max_page_size).max(1);
        let room = self.bytes.unwrap_or(MOST_BYTES).max(1);
        let (peak, needed) = (trace.peak_live_bytes(), trace.largest_bytes());
        let reason = if peak > room {
            format!("its peak is {} live, and there is room for {}", Bytes(peak), Bytes(room))
        } else if needed > largest {
            format!(
                "it allocates {needed} bytes ({}) at once, and the limit is {largest}",
                Bytes(needed)
            )
        } else {
            return Ok(());
        };
        let least = peak.div_ceil(room).max(needed.div_ceil(largest));
        // Rounding up twice is rounding up once, so the two scales multiply.
        let advice =
            self.divisor(trace, least, room).and_then(|divisor| divisor.checked_mul(scale));
        let advice = advice
            .map_or("No scale would fit".into(), |scale| format!("--scale {scale} would fit"));
        let arena_fits = peak <= room && self.stays_within(trace, Layout::Arena, room);
        let arena = if arena_fits { "--layout arena would fit it whole. " } else { "" };
        Err(Failure::run(format!(
            "the workload is too large for this device: {reason}. {arena}{advice}"
        )))
    }

    /// Whether a replay with no budget stays within `room`, on a simulated device with the same limits.
    fn stays_within(&self, trace: &Trace, layout: Layout, room: u64) -> bool {
        // Free memory changes from one moment to the next, and staging takes some.
        let room = room - room / 16;
        let mut limits = self.limits.clone();
        limits.capacity = None;
        let run = sim::replay(
            Replay::new(trace),
            sim::storage(&limits, self.policy),
            super::config(layout, self.policy, None),
        );
        matches!(run, Ok(Ok(outcome)) if outcome.figures.peak_reserved_bytes <= room)
    }

    /// The first divisor from `least` on at which the layout stays within `room`.
    fn divisor(&self, trace: &Trace, least: u64, room: u64) -> Option<NonZeroU64> {
        let next = |&divisor: &u64| divisor.checked_add(divisor.div_ceil(4));
        let mut divisors =
            std::iter::successors(Some(least), next).take(32).filter_map(NonZeroU64::new);
        divisors
            .find(|&divisor| self.stays_within(&trace.clone().scaled(divisor), self.layout, room))
    }
}
