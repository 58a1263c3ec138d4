//! A manager on the reordering device, beside a shadow copy of every byte.
//!
//! Each step panics if the manager gives an answer that it must not, misuses the device, emits an
//! invalid event, or blocks or moves where it promised not to.

mod checks;
mod copies;
mod expect;
mod host;
mod lane;
mod memory;
mod ops;
mod setup;
mod shadow;
mod spilling;
mod streams;
mod threads;
mod verdict;

use std::sync::Arc;

use restow::storage::faults::{Fault, Faults};
use restow::storage::reorder::{ReorderDevice, ReorderQueue, ReorderStorage, ReorderTimeline};
use restow::storage::{PageId, Probe, StorageError, Timeline};
use restow::{
    Access, Binding, Capture, Handle, HandleId, Location, Manager, Mapped, MappedMut, Memory,
    PageGuard, Recording, Resident, Resolved,
};

use crate::{Journal, Rng};
use copies::Copies;
use expect::{Expect, Refusal};
use lane::Lane;
pub use ops::{Kind, Mix, Op};
use setup::Device;
pub use setup::Setup;
use shadow::Shadow;

const LANES: usize = 3;

/// What a stream's open batch has to do with an allocation.
#[derive(Clone, Copy, Debug, Default)]
struct Claim {
    reads: bool,
    writes: bool,
    /// It was reserved while the batch was open, so it may lie in bytes that the batch uses.
    inherits: bool,
    /// Submitting the batch clears its failure mark.
    clears: bool,
}

#[derive(Debug)]
struct Allocation {
    mappings: Vec<Mapped<Device>>,
    mapping_mut: Option<MappedMut<Device>>,
    bindings: Vec<Binding>,
    handle: Handle,
    size: u64,
    align: u64,
    memory: Memory,
    shadow: Shadow,
    failed: bool,
    /// Whether it may have come back from the host without its bytes.
    may_be_unfilled: bool,
    claims: [Claim; LANES],
    /// Where it was at the last check, and whether it must still be there.
    seen: Option<Location>,
    fixed: bool,
}

impl Allocation {
    fn is_staging(&self) -> bool {
        matches!(self.memory, Memory::Upload | Memory::Readback)
    }

    /// The refusals that other streams' open batches cause, for the host or one lane.
    fn conflicts(&self, lane: Option<usize>, write: bool) -> Expect {
        let others = self.claims.iter().enumerate().filter(|&(other, _)| Some(other) != lane);
        others.fold(Expect::SUCCESS, |expect, (_, claim)| {
            expect
                .must(Refusal::Unsubmitted, claim.writes || (write && claim.reads))
                .may(Refusal::Unsubmitted, claim.inherits)
        })
    }

    /// The refusals that its mappings and failure mark cause.
    fn bars(&self, lane: Option<usize>, write: bool) -> Expect {
        let mapped = self.mapping_mut.is_some() || (write && !self.mappings.is_empty());
        let cleared = lane.is_some_and(|lane| self.claims[lane].clears);
        Expect::SUCCESS
            .must(Refusal::Mapped, mapped)
            .must(Refusal::Failed, !write && self.failed && !cleared)
    }
}

#[derive(Debug, Default)]
enum Stage {
    #[default]
    None,
    Recording(Recording),
    Finished(Capture),
}

/// What a run has done, to show that it tested something.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Allocations made.
    pub allocations: u64,
    /// Operations that were asked for.
    pub operations: u64,
    /// Calls that were rightly refused.
    pub refusals: u64,
    /// Moves of every kind.
    pub moves: u64,
    /// Moves whose target overlaps their source.
    pub slides: u64,
    /// The parts that stitched allocations had.
    pub stitched_parts: u64,
    /// Recorded moves that took effect.
    pub recorded_moves: u64,
    /// Allocations that were read back whole at the end.
    pub verified: u64,
    /// The bytes that went to the host to make room.
    pub parked_bytes: u64,
    /// The bytes that came back.
    pub fetched_bytes: u64,
    /// The plain bytes that the device packed, and those that it unpacked.
    pub packed_bytes: u64,
    /// See [`packed_bytes`](Self::packed_bytes).
    pub unpacked_bytes: u64,
    /// Captured allocations that a sleep sent to the host.
    pub sleeping_captures: u64,
    /// Operands that came back to be overwritten, by an operation that was then given up.
    pub given_up_overwrites: u64,
    /// Resizes that made an allocation larger.
    pub growths: u64,
    /// Resizes that moved anything. [`moves`](Self::moves) leaves out one move for each.
    pub moving_resizes: u64,
    /// A hash of every placement.
    pub digest: u64,
}

/// The manager under test, and all that is known of what it holds.
#[derive(Debug)]
pub struct Model {
    setup: Setup,
    live: Vec<Allocation>,
    lanes: Vec<Lane>,
    guards: Vec<(PageGuard, Option<u64>)>,
    /// The open operations, with their operands.
    operations: Vec<(Resident, Vec<HandleId>)>,
    stage: Stage,
    /// What the capture uses, with the addresses that it was given.
    captured: Vec<(HandleId, Resolved<PageId>, Access)>,
    budget: Option<u64>,
    manager: Arc<Manager<Device>>,
    /// Whether models on other threads share the manager just now.
    has_company: bool,
    /// Those models, between two runs. They are kept because `faults` never forgets a queue.
    companions: Vec<Self>,
    copies: [Copies; 2],
    /// For work with no stream.
    plain: (ReorderQueue, ReorderTimeline),
    device: ReorderDevice,
    probe: Probe,
    faults: Faults,
    journal: Journal,
    counts: Counts,
    generation: u64,
    /// Of the present step: the faults before it, and what it is allowed to do.
    struck_before: u64,
    may_block: bool,
    may_move: bool,
}

impl Model {
    /// A manager that holds nothing.
    pub fn new(setup: Setup) -> Self {
        let storage = ReorderStorage::with_options(setup.options());
        let (device, faults) = (storage.device(), Faults::new());
        let lost = device.clone();
        faults.on_loss(move || lost.lose());
        let mut manager = Manager::new(faults.storage(storage), setup.config()).unwrap();
        if setup.has_spill_queues {
            let [fetch, copy_out] = [(); 2].map(|()| faults.queue(device.queue()));
            manager = manager.with_spill_queues(fetch, copy_out).unwrap();
        }
        let journal = Journal::of(&manager);
        Self::of(Arc::new(manager), setup, device, faults, journal)
    }

    /// A model with streams and queues of its own, which knows of no allocation.
    fn of(
        manager: Arc<Manager<Device>>,
        setup: Setup,
        device: ReorderDevice,
        faults: Faults,
        journal: Journal,
    ) -> Self {
        let lane = |_| Lane::new(&manager, &faults, device.queue(), device.timeline()).unwrap();
        Self {
            live: Vec::new(),
            lanes: (0..LANES).map(lane).collect(),
            guards: Vec::new(),
            operations: Vec::new(),
            stage: Stage::None,
            captured: Vec::new(),
            budget: setup.budget,
            copies: [(); 2].map(|()| Copies::new(faults.queue(device.queue()))),
            plain: (device.queue(), device.timeline()),
            probe: device.probe(),
            has_company: false,
            companions: Vec::new(),
            counts: Counts::default(),
            generation: 0,
            struck_before: 0,
            may_block: false,
            may_move: false,
            setup,
            manager,
            device,
            faults,
            journal,
        }
    }

    /// Runs `ops` with a full [check](Self::check) after each, and [finishes](Self::finish).
    pub fn run(mut self, ops: impl IntoIterator<Item = Op>) -> Counts {
        for op in ops {
            self.step(op);
            self.check();
        }
        self.finish()
    }

    /// The controls that make the back end fail.
    pub fn faults(&self) -> Faults {
        self.faults.clone()
    }

    /// Runs one operation, with the checks that take constant time.
    pub fn step(&mut self, op: Op) {
        // Equal operations write different bytes, and choose differently as the run goes on.
        let rng = &mut Rng::new(u64::from(op.seed) | self.counts.allocations << 16);
        let (waits, moves) = (self.device.host_waits(), self.journal.moves());
        (self.struck_before, self.may_block, self.may_move) = (self.faults.struck(), false, false);
        // The newest allocations are the likeliest to have work in flight.
        let among = if rng.one_in(2) { self.live.len() } else { self.live.len().min(4) };
        let chosen = self.live.len().checked_sub(1 + rng.index(among));
        let lane = rng.index(LANES);
        match (op.kind, chosen) {
            (Kind::Use | Kind::Write, _) if self.setup.lazy && !rng.one_in(8) => {}
            (Kind::Reserve, _) => self.reserve(lane, rng),
            (Kind::Free, Some(index)) => self.free(index),
            (Kind::FreeMany, _) => {
                (0..self.live.len()).rev().filter(|_| rng.one_in(2)).for_each(|i| self.free(i));
            }
            (Kind::Write, Some(index)) => self.write(index, rng),
            (Kind::Read, Some(index)) => self.read(index, rng),
            (Kind::Resolve, Some(index)) => self.resolve(index, rng),
            (Kind::Use, Some(index)) => self.use_in(lane, index, rng),
            (Kind::Submit, _) => self.submit(lane),
            (Kind::GiveUp, _) => self.give_up(lane, rng.one_in(2)),
            (Kind::Restream, _) => self.restream(lane, rng),
            (Kind::Bind, Some(index)) => self.bind(index, rng),
            (Kind::Guard, Some(index)) => self.guard(index, rng),
            (Kind::Map, Some(index)) => self.map(index, rng),
            (Kind::Mark, Some(index)) => self.mark(index),
            (Kind::Capture, Some(index)) => self.capture(index, rng),
            (Kind::Replay, _) => self.replay(lane, rng),
            (Kind::Budget, _) => self.set_budget(self.setup.some_budget(rng)),
            (Kind::Cleanup, _) => self.cleanup(rng),
            (Kind::Pass, _) => self.pass(rng),
            (Kind::Record, _) => self.record(lane, rng),
            (Kind::Poll, _) => self.poll(chosen, rng),
            (Kind::Run, _) => (0..rng.below(6)).for_each(|_| _ = self.device.step()),
            (Kind::Fault, _) => {
                let error =
                    [StorageError::OutOfMemory, StorageError::TimedOut][rng.index(2)].clone();
                self.faults.heal();
                self.faults.inject(Fault::once(error).after(rng.below(12)));
            }
            (Kind::Operate, Some(index)) => self.operate(lane, index, rng),
            (Kind::Hint, Some(index)) => self.hint(index, rng),
            (Kind::Sleep, _) => self.sleep_or_wake(rng),
            (Kind::Resize, Some(index)) => self.resize(index, rng),
            (_, None) => {}
        }
        self.device.assert_clean();
        self.journal.assert_valid();
        if self.has_company {
            // The waits and moves may be another thread's.
            return;
        }
        assert!(self.may_block || self.device.host_waits() == waits, "{op:?} blocked");
        assert!(self.may_move || self.journal.moves() == moves, "{op:?} moved an allocation");
    }

    /// Picks a copy queue. Poisoning blocks any call that is handed one.
    fn copy_queue(&mut self, rng: &mut Rng) -> usize {
        self.may_block |= self.setup.poison;
        usize::from(rng.one_in(4))
    }

    fn is_recording(&self) -> bool {
        matches!(self.stage, Stage::Recording(_))
    }

    fn is_lost(&self) -> bool {
        self.plain.1.reached().is_err()
    }

    fn index_of(&self, id: HandleId) -> Option<usize> {
        self.live.binary_search_by_key(&id, |allocation| allocation.handle.id()).ok()
    }
}
