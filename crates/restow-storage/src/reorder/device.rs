//! The state that the simulated device's parts share, and the test's controls over it.
//!
//! One lock guards it. A timeline's own lock is taken only under that one.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::ops::DerefMut;

use super::memory::Pages;
use super::schedule::{Clock, Schedule};
use super::{Commands, Options, Violation};
use crate::lock::Lock;
use crate::{Leases, Probe, StorageError, StorageRange};

/// The first few show the fault; keeping all would let a broken soak test fill the host.
const MAX_VIOLATIONS: usize = 64;

pub(super) struct State {
    pub(super) pages: Pages,
    pub(super) schedule: Schedule,
    pub(super) leases: Leases,
    /// The page of each slab of pinned host memory, by the slab's address.
    pub(super) slabs: BTreeMap<u64, StorageRange>,
    pub(super) steps_per_poll: u32,
    pub(super) host_waits: u64,
    violations: Vec<Violation>,
    lost: bool,
}

fn report(violations: &mut Vec<Violation>, violation: Violation) {
    if violations.len() < MAX_VIOLATIONS {
        violations.push(violation);
    }
}

impl State {
    pub(super) fn report(&mut self, violation: Violation) {
        report(&mut self.violations, violation);
    }

    /// Bytes on which the host's use of `range` conflicts with unfinished work.
    pub(super) fn in_use(&self, range: StorageRange, writes: bool) -> Option<StorageRange> {
        self.schedule.conflict(&self.schedule.host, range, writes)
    }

    /// Runs all that `clock` covers, and nothing else.
    pub(super) fn run_to(&mut self, clock: &Clock) {
        while self.step_within(clock) {}
    }

    pub(super) fn step(&mut self) -> bool {
        self.step_within(&self.schedule.submitted.clone())
    }

    fn step_within(&mut self, clock: &Clock) -> bool {
        let Some(commands) = self.schedule.next(clock) else { return false };
        self.run(commands);
        true
    }

    pub(super) fn run(&mut self, commands: Commands) {
        commands.run(&mut self.pages, |violation| report(&mut self.violations, violation));
    }
}

/// The test's hold on a [`ReorderStorage`](super::ReorderStorage), which it keeps when a manager takes
/// the storage. Clones are the same device. Calls share one lock, and none waits for another thread's work.
#[derive(Clone)]
pub struct ReorderDevice(Arc<Lock<State>>);

impl ReorderDevice {
    pub(super) fn new(options: &Options) -> Self {
        Self(Arc::new(Lock::new(State {
            pages: Pages::new(options.limits.clone(), options.one_heap),
            schedule: Schedule::new(options.order),
            leases: Leases::new(),
            slabs: BTreeMap::new(),
            steps_per_poll: options.steps_per_poll,
            host_waits: 0,
            violations: Vec::new(),
            lost: false,
        })))
    }

    /// Runs one submission, if any is left. The host does not learn of it until it polls or waits.
    pub fn step(&self) -> bool {
        self.state().step()
    }

    /// Runs every submission, and lets the host see that, like waiting for an idle device.
    pub fn finish(&self) {
        let mut state = self.state();
        let all = state.schedule.submitted.clone();
        state.run_to(&all);
        state.schedule.observe(&all);
    }

    /// How many submissions have not run.
    pub fn pending(&self) -> usize {
        self.state().schedule.waiting()
    }

    /// How many host waits found their value not yet reached, and so would have blocked.
    pub fn host_waits(&self) -> u64 {
        self.state().host_waits
    }

    /// Loses the device. Its work never runs, and every call that can fail gives
    /// [`StorageError::DeviceLost`].
    pub fn lose(&self) {
        let mut state = self.state();
        state.lost = true;
        state.schedule.abandon();
    }

    /// The bytes of a range as they are now, without running or checking anything.
    ///
    /// # Errors
    /// [`StorageError::Invalid`] if they do not exist.
    pub fn peek(&self, range: StorageRange) -> Result<Vec<u8>, StorageError> {
        let state = self.state();
        if range.end() > state.pages.get(range.page)?.size {
            return Err(StorageError::Invalid("the range leaves its page"));
        }
        Ok(state.pages.read(range))
    }

    /// A view of what the device holds.
    pub fn probe(&self) -> Probe {
        self.state().pages.ledger.probe.clone()
    }

    /// The violations since the last call, oldest first, up to 64.
    pub fn take_violations(&self) -> Vec<Violation> {
        core::mem::take(&mut self.state().violations)
    }

    /// Takes the violations so far.
    ///
    /// # Panics
    /// If there is one.
    #[track_caller]
    pub fn assert_clean(&self) {
        let violations = self.take_violations();
        if let Some(first) = violations.first() {
            panic!("the simulated device was misused: {first}\nall violations: {violations:?}");
        }
    }

    pub(super) fn state(&self) -> impl DerefMut<Target = State> + '_ {
        self.0.lock()
    }

    pub(super) fn alive(&self) -> Result<impl DerefMut<Target = State> + '_, StorageError> {
        let state = self.state();
        if state.lost { Err(StorageError::DeviceLost) } else { Ok(state) }
    }

    pub(super) fn check_same(&self, other: &Self) -> Result<(), StorageError> {
        if Arc::ptr_eq(&self.0, &other.0) {
            Ok(())
        } else {
            Err(StorageError::Invalid("a queue or timeline belongs to another device"))
        }
    }
}

impl fmt::Debug for ReorderDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReorderDevice").finish_non_exhaustive()
    }
}
