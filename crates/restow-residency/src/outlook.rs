//! Foresees how the live bytes will grow, from how they grew one period ago.
//!
//! A program's steps may differ in size, as when its inputs change their length. So all above the period's
//! lowest point is scaled by how much the program has lately allocated, beside one period ago.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use crate::history::REMEMBERED;

/// Bytes are remembered in units of this size, which keeps a sample small.
const UNIT: u64 = 64 << 10;
/// The outlook is made afresh this many times in a period, but no more often than every so many uses.
const UPDATES: u64 = 64;
const LEAST_USES_BETWEEN_UPDATES: u64 = 8;
/// The scale goes by this last fraction of a period, and is at most this far from 1.
const SCALING_FRACTION: u64 = 16;
const MOST_SCALE: f32 = 2.0;

/// The live bytes at one use, and all that had been allocated by then. The second wraps.
#[derive(Clone, Copy, Debug)]
struct Sample {
    live: u32,
    made: u32,
}

/// A moment at which more is expected to be live than at any before it.
#[derive(Clone, Copy, Debug)]
struct Peak {
    time: u64,
    live: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Outlook {
    /// One for each use, the latest last.
    samples: VecDeque<Sample>,
    made: u64,
    /// The longest lag that uses have lately repeated with, and when one last did. Inner loops have
    /// shorter ones.
    period: u64,
    confirmed_at: u64,
    /// Those of the coming period, in order.
    peaks: Vec<Peak>,
    updated_at: u64,
}

impl Outlook {
    pub(crate) fn note_allocation(&mut self, size: u64) {
        self.made = self.made.wrapping_add(size);
    }

    /// Notes the use before `now`. `lag` is the time since its counterpart, if it has one.
    pub(crate) fn note_use(&mut self, now: u64, live: u64, lag: Option<u64>) {
        if self.samples.len() == REMEMBERED {
            self.samples.pop_front();
        }
        self.samples
            .push_back(Sample { live: (live / UNIT) as u32, made: (self.made / UNIT) as u32 });
        let is_stale = now - self.confirmed_at > self.period;
        if let Some(lag) = lag.filter(|&lag| is_stale || lag >= self.period - self.period / 8) {
            (self.period, self.confirmed_at) = (lag, now);
        }
        if now - self.updated_at >= LEAST_USES_BETWEEN_UPDATES.max(self.period / UPDATES) {
            self.updated_at = now;
            self.peaks.clear();
            if now - self.confirmed_at <= self.period {
                self.find_peaks(now, live);
            }
        }
    }

    /// `None` if too little is remembered.
    fn find_peaks(&mut self, now: u64, live: u64) -> Option<()> {
        let latest = self.samples.len() - 1;
        let before = latest.checked_sub(self.period as usize)?;
        let lately = ((self.period / SCALING_FRACTION) as usize).min(before);
        let made =
            |end: usize| self.samples[end].made.wrapping_sub(self.samples[end - lately].made);
        let scale = (made(latest) as f32 + 1.0) / (made(before) as f32 + 1.0);
        let period = self.samples.range(before + 1..);
        let lowest = period.clone().map(|sample| sample.live).min()?;
        let scale = scale.clamp(1.0 / MOST_SCALE, MOST_SCALE);
        self.peaks.push(Peak { time: now - 1, live });
        let mut highest = live;
        for (time, sample) in (now..).zip(period) {
            let live = (u64::from(lowest) + ((sample.live - lowest) as f32 * scale) as u64) * UNIT;
            if live > highest {
                highest = live;
                self.peaks.push(Peak { time, live });
            }
        }
        Some(())
    }

    /// The first time at which `live` bytes are expected to be live, or else the time of the highest peak,
    /// and the bytes then.
    pub(crate) fn rise_to(&self, live: u64) -> Option<(u64, u64)> {
        let first = self.peaks.get(self.peaks.partition_point(|peak| peak.live < live));
        first.or(self.peaks.last()).map(|peak| (peak.time, peak.live.min(live)))
    }

    /// The most that is expected to be live until `time`, unless that is more than a period away.
    pub(crate) fn peak_before(&self, time: u64) -> Option<u64> {
        let count = self.peaks.partition_point(|peak| peak.time <= time);
        let is_foreseen = time < self.updated_at + self.period;
        self.peaks[..count].last().filter(|_| is_foreseen).map(|peak| peak.live)
    }
}
