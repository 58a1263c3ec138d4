//! Decides whether packing is worth its processor time, from how long the program waits for the link.
//!
//! Packing starts once the program has really waited. It must not stop just because the waits have, so it
//! stops only when the program has changed: when it works much longer for each byte that would cross
//! without packing. Those bytes are the misses of the [contest's](crate::contest) device, which never
//! packs, so the decision does not feed back into itself.
//!
//! All times are in nanoseconds.

use core::time::Duration;

/// The bytes that cross the link in a nanosecond. It is a little above the rate of PCIe 5.
const LINK_RATE: u64 = 60;
/// The program may wait for this fraction of the link's time. Packing would cost it 12 to 15% of that time.
const TOLERATED_FRACTION: u64 = 4;
/// It may also wait for this fraction of its working time. Packing could gain no more, and might cost as much.
const NEGLIGIBLE_FRACTION: u64 = 64;
/// Packing starts when the further waits come to this fraction of the time to fetch all that does not fit.
const DECISIVE_FRACTION: u64 = 4;
/// The link bounds a program once it is this many times as far behind as would start packing. With less, a
/// burst of misses is enough, where the host runs ahead of the device.
const BOUND_TIMES: u64 = 4;
/// Constants bound a program only if they are this share of its peak. With fewer, a caller that remaps spends
/// longer on mappings than the fetches would take.
const LEAST_CONSTANT_SHARE: f32 = 0.75;
/// Packing is expected to free this fraction of their bytes, besides the room to unpack in.
const SAVED_FRACTION: u64 = 4;
/// A *stretch* lasts until all that does not fit has been missed this many times.
const STRETCH_PASSES: u64 = 2;
/// A program's *pace* is its working time over the link's. It may hide the link from this pace up.
const HIDING_PACE: f32 = 1.5;
/// The program has changed if its pace is this many times the usual one. The factor doubles
/// each time that packing stops, so a program that keeps changing ends up with packing on.
const CHANGED_PACE: f32 = 3.0;
/// The usual pace is known after this many stretches. A single one may lie within a burst of misses.
const USUAL_STRETCHES: u8 = 3;
/// Packing stops after this many such stretches in a row. An idle spell inflates only one.
const CHANGED_STRETCHES: u8 = 2;

/// A fetch that a device without packing would have needed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Miss {
    pub(crate) bytes: u64,
    /// How many bytes do not fit that device.
    pub(crate) excess: u64,
    /// Whether it is too early to expect that the fetch was foreseen.
    pub(crate) is_learning: bool,
    /// Whether the allocation has never been missed before. Loading a model misses all of it once.
    pub(crate) is_first: bool,
    /// The bytes that last and never change, and those that the device holds.
    pub(crate) constants: u64,
    pub(crate) capacity: u64,
}

#[derive(Debug, Default)]
struct Stretch {
    worked: u64,
    missed_bytes: u64,
    most_excess: u64,
}

#[derive(Debug)]
pub(crate) struct Exposure {
    is_exposed: bool,
    is_link_bound: bool,
    /// As `backlog`, for the misses of constants after learning, and at the pace that would hide them.
    lasting_backlog: u64,
    /// The waits, less those that are tolerated.
    waits: u64,
    /// The link's time, less the work that could have hidden it. No foresight would spare these waits, so
    /// they are the only ones that count while the forecast is learning.
    backlog: u64,
    is_learning: bool,
    /// The tolerated waits that the program has not used yet.
    allowance: u64,
    /// The value of `waits` at which packing starts.
    decisive: u64,
    stretch: Stretch,
    /// The greatest excess of the stretch before.
    earlier_excess: u64,
    /// The mean pace since packing started, and the number of stretches that it is taken over.
    usual_pace: f32,
    usual_stretches: u8,
    changed_pace: f32,
    changed_stretches: u8,
}

impl Default for Exposure {
    fn default() -> Self {
        Self {
            is_exposed: false,
            is_link_bound: false,
            lasting_backlog: 0,
            waits: 0,
            backlog: 0,
            is_learning: true,
            allowance: 0,
            decisive: 0,
            stretch: Stretch::default(),
            earlier_excess: 0,
            usual_pace: 0.0,
            usual_stretches: 0,
            changed_pace: CHANGED_PACE,
            changed_stretches: 0,
        }
    }
}

impl Exposure {
    /// Whether the program would wait for the link if nothing were packed.
    pub(crate) fn is_exposed(&self) -> bool {
        self.is_exposed
    }

    /// Whether fetching constants would take longer than the program's work, however early it began, or
    /// keeps the program waiting and could stop altogether.
    pub(crate) fn is_link_bound(&self) -> bool {
        self.is_link_bound
    }

    pub(crate) fn note_miss(&mut self, miss: Miss) {
        let Miss { bytes, excess, is_learning, is_first, constants, capacity } = miss;
        let (time, excess) = (bytes / LINK_RATE, excess.max(bytes));
        self.is_learning = is_learning;
        self.backlog = self.backlog.saturating_add(if is_first { 0 } else { time });
        self.stretch.missed_bytes = self.stretch.missed_bytes.saturating_add(bytes);
        self.stretch.most_excess = self.stretch.most_excess.max(excess);
        // The excess rises and falls within a step, so its peak is taken over a whole stretch at least.
        let excess = self.stretch.most_excess.max(self.earlier_excess);
        self.decisive = excess / LINK_RATE / DECISIVE_FRACTION;
        let peak = capacity.saturating_add(excess);
        let is_mostly_constant = constants as f32 >= LEAST_CONSTANT_SHARE * peak as f32;
        let counts = is_mostly_constant && !is_learning;
        let lasting = self.lasting_backlog.saturating_add((time as f32 * HIDING_PACE) as u64);
        self.lasting_backlog = if counts { lasting } else { 0 };
        self.is_link_bound &= is_mostly_constant;
        self.is_link_bound |= counts && self.is_exposed && excess <= constants / SAVED_FRACTION;
        self.tolerate(time / TOLERATED_FRACTION);
        if self.stretch.missed_bytes / STRETCH_PASSES >= excess {
            self.end_stretch();
        }
    }

    pub(crate) fn note_time(&mut self, worked: Duration, waited: Duration) {
        let [worked, waited] =
            [worked, waited].map(|it| it.as_nanos().try_into().unwrap_or(u64::MAX));
        self.stretch.worked = self.stretch.worked.saturating_add(worked);
        self.backlog = self.backlog.saturating_sub(worked);
        self.lasting_backlog = self.lasting_backlog.saturating_sub(worked);
        self.tolerate(worked / NEGLIGIBLE_FRACTION);
        let waits = self.waits.saturating_add(waited);
        (self.waits, self.allowance) =
            (waits.saturating_sub(self.allowance), self.allowance.saturating_sub(waits));
        if self.is_learning {
            self.waits = self.waits.min(self.backlog);
        }
        self.is_exposed |= self.waits > self.decisive;
        self.is_link_bound |= self.is_exposed && self.lasting_backlog > BOUND_TIMES * self.decisive;
    }

    /// Allows for more waits. No more is saved up than one burst of fetches could use.
    fn tolerate(&mut self, waits: u64) {
        self.allowance = self.allowance.saturating_add(waits).min(self.decisive.saturating_mul(2));
    }

    fn end_stretch(&mut self) {
        let Stretch { worked, missed_bytes, most_excess } = core::mem::take(&mut self.stretch);
        self.earlier_excess = most_excess;
        if !self.is_exposed {
            // Waits that are barely over the tolerance must not add up, and start packing many steps late.
            self.waits = 0;
            return;
        }
        let pace = worked as f32 * LINK_RATE as f32 / missed_bytes as f32;
        let has_changed = self.usual_stretches >= USUAL_STRETCHES
            && pace > HIDING_PACE.max(self.changed_pace * self.usual_pace);
        if has_changed {
            self.changed_stretches += 1;
        } else {
            self.changed_stretches = 0;
            self.usual_stretches = self.usual_stretches.saturating_add(1);
            self.usual_pace += (pace - self.usual_pace) / f32::from(self.usual_stretches);
        }
        if self.changed_stretches == CHANGED_STRETCHES {
            // Allocations change their form for a step, and that is no sign of exposure.
            let (changed_pace, decisive) = (2.0 * self.changed_pace, self.decisive);
            *self = Self { changed_pace, decisive, allowance: decisive, ..Self::default() };
        }
    }
}
