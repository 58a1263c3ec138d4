//! The refusals that the model predicts for a call.

#[derive(Clone, Copy, Debug)]
pub(super) enum Refusal {
    Unsubmitted,
    Mapped,
    Failed,
    Empty,
    Busy,
    Full,
    TooBig,
    Capturing,
    Unsupported,
    Invalid,
}

/// Sets of refusals: a call must fail if the first has any, and may fail only with the second.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Expect {
    pub(super) must: u16,
    pub(super) may: u16,
}

impl Expect {
    pub(super) const SUCCESS: Self = Self { must: 0, may: 0 };

    pub(super) fn must(self, refusal: Refusal, holds: bool) -> Self {
        Self { must: self.must | u16::from(holds) << refusal as u16, ..self.may(refusal, holds) }
    }

    pub(super) fn may(self, refusal: Refusal, holds: bool) -> Self {
        Self { may: self.may | u16::from(holds) << refusal as u16, ..self }
    }

    pub(super) fn without(self, refusal: Refusal) -> Self {
        let others = !(1 << refusal as u16);
        Self { must: self.must & others, may: self.may & others }
    }

    pub(super) fn and(self, other: Self) -> Self {
        Self { must: self.must | other.must, may: self.may | other.may }
    }
}
