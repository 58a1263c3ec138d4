//! What `restow fit` says about speed: the time that the stable layout would spend in the driver,
//! beside the time that PyTorch's own allocator spent there.
//!
//! The costs were measured on an H100. Each includes undoing the call later.

use restow_trace::{DriverUse, Event, Outcome, Trace};
use serde_json::{Value, json};

use crate::output::count;

/// `cuMemCreate` and `cuMemRelease`, of a piece of any size.
const PIECE_SECONDS: f64 = 29e-6;
/// `cuMemMap`, `cuMemSetAccess` and `cuMemUnmap`, of one piece at one address.
const MAPPING_SECONDS: f64 = 63e-6;
/// `cuMemAlloc` and `cuMemFree`.
const SEGMENT_SECONDS: f64 = 165e-6;

/// restow counts as slower once it adds this much time, and this share of the recording. Timings of
/// real programs vary by more.
const NOTICEABLE_SECONDS: f64 = 0.02;
const NOTICEABLE_SHARE: f64 = 0.02;

/// The driver allocations and the mappings of a replay.
pub(super) fn calls(outcome: &Outcome) -> u64 {
    outcome.figures.driver_allocations + outcome.driver_mappings
}

/// The same for PyTorch, which creates and maps each piece of an expandable segment.
pub(super) fn pytorch_calls(recorded: DriverUse) -> u64 {
    recorded.pieces.saturating_mul(2).saturating_add(recorded.segments)
}

pub(super) fn cleanups(trace: &Trace) -> u64 {
    trace.events().filter(|event| matches!(event, Event::Cleanup)).count() as u64
}

fn seconds(pieces: u64, mappings: u64) -> f64 {
    pieces as f64 * PIECE_SECONDS + mappings as f64 * MAPPING_SECONDS
}

/// A replay in the stable layout, beside what PyTorch recorded.
pub(super) struct DriverTime {
    pub(super) stable: Outcome,
    pub(super) pytorch: DriverUse,
}

impl DriverTime {
    fn stable_seconds(&self) -> f64 {
        seconds(self.stable.figures.driver_allocations, self.stable.driver_mappings)
    }

    fn pytorch_seconds(&self) -> f64 {
        let DriverUse { segments, pieces, .. } = self.pytorch;
        segments as f64 * SEGMENT_SECONDS + seconds(pieces, pieces)
    }

    fn recorded_seconds(&self) -> Option<f64> {
        self.pytorch.duration.map(|duration| duration.as_secs_f64()).filter(|&length| length > 0.0)
    }

    /// What restow would add to the program, without the pool's first growth to its peak. A program
    /// pays for that once, and a recording that begins mid-run does not show what PyTorch paid.
    fn added_seconds(&self) -> f64 {
        let figures = self.stable.figures;
        let first_share = figures.peak_reserved_bytes as f64 / figures.driver_bytes.max(1) as f64;
        let pieces = figures.driver_allocations;
        self.stable_seconds() - first_share * seconds(pieces, pieces) - self.pytorch_seconds()
    }

    pub(super) fn is_slower(&self) -> bool {
        let share = self.recorded_seconds().unwrap_or(0.0) * NOTICEABLE_SHARE;
        self.added_seconds() > share.max(NOTICEABLE_SECONDS)
    }

    /// A paragraph, with a blank line after it, that says by how much restow would be slower and why.
    /// `uncleaned` is a replay of the workload without its cleanups, if it has any.
    pub(super) fn warning(&self, cleanups: u64, uncleaned: Option<Outcome>) -> String {
        let recorded =
            self.recorded_seconds().map(|length| format!(" The recording lasts {length:.2} s."));
        let cause = match uncleaned.filter(|uncleaned| calls(uncleaned) < calls(&self.stable) / 2) {
            Some(uncleaned) => format!(
                "The cause is `empty_cache`, which gave memory back {} time{}. Without it, stable makes {} calls.",
                count(cleanups),
                if cleanups == 1 { "" } else { "s" },
                count(calls(&uncleaned)),
            ),
            None => "Each new arrangement of holes costs calls. Steps that repeat soon make none, \
                     but large sizes that keep changing keep paying."
                .into(),
        };
        format!(
            "restow would be slower over this recording: stable makes {} driver calls, about {:.2} s on an H100,\n\
             where PyTorch made {}, about {:.2} s.{}\n{cause}\n\n",
            count(calls(&self.stable)),
            self.stable_seconds(),
            count(pytorch_calls(self.pytorch)),
            self.pytorch_seconds(),
            recorded.unwrap_or_default(),
        )
    }

    pub(super) fn json(&self) -> Value {
        json!({
            "stable_seconds": self.stable_seconds(),
            "pytorch_seconds": self.pytorch_seconds(),
            "pytorch_driver_calls": pytorch_calls(self.pytorch),
            "recorded_seconds": self.recorded_seconds(),
            "slower": self.is_slower(),
        })
    }
}
