//! All that is known of one allocation, and the step that would next free memory of it.

use crate::allocation::Standing;
use crate::cost::{Cost, Lane, Step};
use crate::history::{Prediction, Trail};
use crate::packing::Packs;
use crate::ranking::{Due, Entry};
use crate::rules::{Guide, Rules};

/// The reason why an allocation is not ranked by its uses. Each lasts until its next use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Override {
    /// It is due at this time.
    Due(u64),
    /// It was hinted at this time to be needed before any other.
    Urgent(u64),
}

/// A figure for each of the two things that are done ahead of a use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Early<T = u64> {
    pub(crate) fetched: T,
    pub(crate) unpacked: T,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Track {
    pub(crate) trail: Trail,
    pub(crate) prediction: Prediction,
    pub(crate) size: u64,
    pub(crate) standing: Standing,
    /// Whether a search has taken it out of the queues.
    pub(crate) is_taken: bool,
    pub(crate) overridden: Option<Override>,
    /// Whether it has been on the host since its last use.
    pub(crate) was_away: bool,
    /// Whether it was saved ahead while uses were not foreseen, and has neither left nor been written since.
    /// It keeps the rank of a dirty allocation meanwhile, or the save itself would make it leave sooner.
    pub(crate) is_saved_on_a_guess: bool,
    /// Whether it has been written since it was loaded.
    pub(crate) is_rewritten: bool,
    /// How often the contest's leader has had to fetch it. It saturates.
    pub(crate) misses: u8,
    /// Whether it has lasted from one period to the next.
    pub(crate) is_lasting: bool,
    /// The device memory that it has been given ahead of its next use.
    pub(crate) early: Early,
    /// When it was last given any.
    pub(crate) early_at: u64,
    pub(crate) packs: Packs,
    /// It gets a lane when it is first packed.
    pub(crate) lane: Option<Lane>,
    /// Whether its packed copy has outlasted a use. Such a copy is saved once, however often it leaves.
    pub(crate) is_constant: bool,
    /// When it was last unpacked.
    pub(crate) unpacked_at: u64,
    /// Whether its plain copy has stayed so long that the packed one beside it is a waste.
    pub(crate) stays_plain: bool,
}

impl Track {
    pub(crate) fn new(trail: Trail, prediction: Prediction, size: u64, standing: Standing) -> Self {
        Self {
            trail,
            prediction,
            size,
            standing,
            is_taken: false,
            overridden: None,
            was_away: standing.is_on_host(),
            is_saved_on_a_guess: false,
            is_rewritten: false,
            misses: 0,
            is_lasting: false,
            early: Early::default(),
            early_at: 0,
            packs: Packs::Unknown,
            lane: None,
            is_constant: false,
            unpacked_at: trail.last,
            stays_plain: false,
        }
    }

    /// Whether it lasts from step to step, and has not been seen to be written.
    pub(crate) fn never_changes(&self) -> bool {
        self.is_lasting && !self.is_rewritten
    }

    pub(crate) fn packed_size(&self) -> u64 {
        self.packs.size(self.size)
    }

    /// Whether its rank counts a copy to the host.
    pub(crate) fn needs_saving(&self) -> bool {
        let is_fresh = self.standing == Standing::Packed && !self.is_constant;
        self.standing == Standing::Dirty || is_fresh || self.is_saved_on_a_guess
    }

    pub(crate) fn predicted_time(&self) -> u64 {
        self.trail.last + self.prediction.gap.uses
    }

    /// Whether its next use is foreseen at this time, to within a `fraction` of the gap.
    pub(crate) fn is_foreseen_at(&self, time: u64, fraction: u64) -> bool {
        self.prediction.gap.is_foreseen
            && time.abs_diff(self.predicted_time()) <= (time - self.trail.last) / fraction
    }

    pub(crate) fn due(&self, guide: Guide) -> Due {
        let last = self.trail.last;
        match (self.overridden, guide, self.prediction.grace) {
            (Some(Override::Due(time) | Override::Urgent(time)), ..) => Due::at(time),
            (None, Guide::Recency, _) => Due::at(last),
            (None, Guide::Forecast, None) => Due::at(self.predicted_time()),
            (None, Guide::Forecast, Some(grace)) => {
                Due { time: last + grace.uses, otherwise: Some(last + grace.otherwise.uses) }
            }
        }
    }

    /// Notes that the allocation's bytes have moved.
    pub(crate) fn move_to(&mut self, standing: Standing, now: u64) {
        let before = core::mem::replace(&mut self.standing, standing);
        self.is_taken = false;
        self.was_away |= standing.is_on_host();
        self.is_saved_on_a_guess &= !standing.is_on_host();
        if before == standing {
            return;
        }
        match standing {
            Standing::Unpacked => (self.unpacked_at, self.stays_plain) = (now, false),
            Standing::Packed if before.is_plain() => self.is_constant = before != Standing::Dirty,
            Standing::Dirty if before == Standing::Clean => self.is_rewritten = true,
            Standing::OnHost => self.packs = self.packs.after_trip(before == Standing::Dirty),
            _ => {}
        }
        if standing.is_on_host() || (before.is_plain() && !standing.is_plain()) {
            // It may be fetched ahead again, but not twice between two uses. Two allocations could otherwise
            // take each other's place for ever.
            let may_return = self.early.fetched > 0 && self.early_at < now;
            self.overridden.take_if(|it| may_return && matches!(it, Override::Due(_)));
            self.early = Early::default();
            // Its run has ended, so the use to bring it back for is the first of the next run.
            if let Some(grace) = self.prediction.grace.filter(|_| self.predicted_time() < now) {
                self.prediction = Prediction { gap: grace.otherwise, grace: None };
            }
            // Doubt is a reason to keep it, and none not to bring it back.
            if !self.prediction.gap.is_foreseen && self.trail.predicted().is_foreseen {
                self.prediction = Prediction { gap: self.trail.predicted(), grace: None };
            }
        }
    }

    /// The cheapest step that frees memory of an allocation on the device, and its cost.
    pub(crate) fn next_step(&self, rules: Rules) -> (Step, Cost) {
        let (guide, is_packing) = (
            rules.guide,
            rules.is_packing && (self.never_changes() || !rules.packs_only_constants),
        );
        let (size, packed) = (self.size, self.packed_size());
        let sending = Cost::of_sending(size, self.needs_saving(), guide);
        match self.standing {
            Standing::Unpacked if self.stays_plain || !is_packing => (Step::KeepPlain, sending),
            // Dropping it again would leave the program waiting.
            Standing::Unpacked if self.early.unpacked > 0 => (Step::Pack, sending),
            Standing::Unpacked => (Step::Pack, Cost::of_unpacking(size)),
            Standing::Packed => {
                let lane = self
                    .lane
                    .filter(|_| guide == Guide::Forecast && self.prediction.gap.is_foreseen)
                    .unwrap_or_default();
                (Step::SendAway, Cost::of_sending(packed, self.needs_saving(), guide).in_lane(lane))
            }
            _ if is_packing
                && size >= rules.smallest
                && self.packs.is_worth_trying()
                && packed < size =>
            {
                let packing = Cost::of_packing(size, packed, self.is_rewritten);
                match packing.per_byte < sending.per_byte {
                    true if self.early != Early::default() => (Step::Pack, sending),
                    true => (Step::Pack, packing),
                    false => (Step::SendAway, sending),
                }
            }
            _ => (Step::SendAway, sending),
        }
    }

    /// Its entry in the ranking of the real device.
    pub(crate) fn entry(&self, rules: Rules) -> Entry {
        let (step, cost) = self.next_step(rules);
        let due = if step == Step::KeepPlain { Due::at(0) } else { self.due(rules.guide) };
        Entry { due, cost, size: self.size, is_dirty: self.standing == Standing::Dirty }
    }
}
