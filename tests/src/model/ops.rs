//! The operations that drive the model. Every list of them is valid.

use crate::Rng;

/// What an operation does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Any form of reserve.
    Reserve,
    /// Drops one allocation, with its bindings and mappings.
    Free,
    /// Drops about half of them.
    FreeMany,
    /// The host writes through `write`.
    Write,
    /// The host reads through `read`.
    Read,
    /// Work with no stream reads and writes.
    Resolve,
    /// Work in a stream's batch, which is opened if need be, reads or writes.
    Use,
    /// Submits a batch.
    Submit,
    /// Drops a batch, or has its submission refused.
    GiveUp,
    /// Replaces a stream.
    Restream,
    /// Binds or unbinds.
    Bind,
    /// Guards a page, or stops.
    Guard,
    /// Maps or unmaps.
    Map,
    /// Marks an allocation as failed.
    Mark,
    /// Takes a capture one stage further: begin, use, finish, drop.
    Capture,
    /// Replays the capture in a batch.
    Replay,
    /// Changes the budget.
    Budget,
    /// A whole cleanup.
    Cleanup,
    /// A pass that the manager submits.
    Pass,
    /// A pass that is recorded into a batch.
    Record,
    /// Polls, or waits.
    Poll,
    /// The device runs some of its work.
    Run,
    /// One of the back end's next calls fails.
    Fault,
    /// Makes a few allocations resident and uses them, or ends the operations that are open.
    Operate,
    /// Says that an allocation is needed soon, or is cold.
    Hint,
    /// Sleeps, or wakes.
    Sleep,
    /// Grows or shrinks an allocation.
    Resize,
}

/// How common each kind is, before a [`Mix`] varies that. Kinds that block are rare, since the
/// host's waits hide a missing one on the device.
const WEIGHTS: [(Kind, u64); 27] = [
    (Kind::Reserve, 50),
    (Kind::Free, 26),
    (Kind::FreeMany, 1),
    (Kind::Write, 10),
    (Kind::Read, 3),
    (Kind::Resolve, 3),
    (Kind::Use, 50),
    (Kind::Submit, 30),
    (Kind::GiveUp, 4),
    (Kind::Restream, 1),
    (Kind::Bind, 4),
    (Kind::Guard, 2),
    (Kind::Map, 5),
    (Kind::Mark, 2),
    (Kind::Capture, 4),
    (Kind::Replay, 3),
    (Kind::Budget, 1),
    (Kind::Cleanup, 1),
    (Kind::Pass, 4),
    (Kind::Record, 5),
    (Kind::Poll, 3),
    (Kind::Run, 6),
    (Kind::Fault, 2),
    (Kind::Operate, 22),
    (Kind::Hint, 2),
    (Kind::Sleep, 1),
    (Kind::Resize, 10),
];

/// One step of the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Op {
    /// What it does.
    pub kind: Kind,
    /// Decides the rest: which allocation, stream, size and so on.
    pub seed: u16,
}

impl Op {
    /// The operation that any three bytes stand for, in the usual mix.
    pub fn from_bytes([kind, low, high]: [u8; 3]) -> Self {
        Self { kind: choose(&WEIGHTS, kind.into()), seed: u16::from_le_bytes([low, high]) }
    }
}

fn choose(weights: &[(Kind, u64)], draw: u64) -> Kind {
    let mut left = draw % weights.iter().map(|(_, weight)| weight).sum::<u64>();
    let mut kinds = weights.iter();
    let found =
        kinds.find(|(_, weight)| left.checked_sub(*weight).map(|rest| left = rest).is_none());
    found.expect("the draw is under the sum").0
}

/// Endless operations, of which each seed leaves some kinds out and favours others. A fault that
/// one kind would hide then shows under some seed.
#[derive(Clone, Debug)]
pub struct Mix {
    weights: [(Kind, u64); WEIGHTS.len()],
    rng: Rng,
}

impl Mix {
    /// The mix of this seed.
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::new(!seed);
        let weights = WEIGHTS.map(|(kind, weight)| match kind {
            Kind::Reserve | Kind::Free | Kind::Use | Kind::Submit | Kind::Operate => (kind, weight),
            _ => (kind, weight * rng.pick(&[0, 0, 1, 1, 3])),
        });
        Self { weights, rng }
    }

    /// The same with more operations, and less of what keeps allocations on the device.
    pub fn spilling(seed: u64) -> Self {
        let mut mix = Self::new(seed);
        for (kind, weight) in &mut mix.weights {
            match kind {
                Kind::Operate => *weight *= 5,
                Kind::Reserve | Kind::Submit | Kind::Write => *weight *= 2,
                Kind::Guard | Kind::Capture | Kind::FreeMany => *weight /= 3,
                _ => {}
            }
        }
        mix
    }
}

impl Iterator for Mix {
    type Item = Op;

    fn next(&mut self) -> Option<Op> {
        Some(Op { kind: choose(&self.weights, self.rng.any()), seed: self.rng.any() as u16 })
    }
}
