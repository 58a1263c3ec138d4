//! Which calls fail, and the count of calls so far.
//!
//! Invariant: once [`StorageError::DeviceLost`] has been injected, every later call gives it.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;

use crate::StorageError;
use crate::lock::Lock;

/// A kind of call into a back end that can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Call {
    /// `Storage::allocate`, `create_arena`, `create_span` and `create_view`.
    Allocate,
    /// `Storage::grow` and `add_piece`.
    Grow,
    /// `Storage::shrink` and `remove_piece`.
    Shrink,
    /// `Storage::map` and `Storage::map_mut`.
    Map,
    /// `MappingMut::finish`. The writes may arrive even so.
    Flush,
    /// `CopyQueue::submit` and `submit_packing`.
    Submit,
    /// `CopyRecorder::record`.
    Record,
    /// `Timeline::wait`.
    Wait,
    /// `Timeline::reached`.
    Poll,
}

/// A failure to inject. By default it strikes the next call, of any kind.
#[derive(Clone, Debug)]
#[must_use]
pub struct Fault {
    error: StorageError,
    lasts: bool,
    kind: Option<Call>,
    spared: u64,
}

impl Fault {
    /// Fails one call. [`StorageError::DeviceLost`] fails all later calls too, of every kind.
    pub fn once(error: StorageError) -> Self {
        Self { error, lasts: false, kind: None, spared: 0 }
    }

    /// Fails every call until [`Faults::heal`].
    pub fn for_good(error: StorageError) -> Self {
        Self { lasts: true, ..Self::once(error) }
    }

    /// Counts and fails only calls of this kind.
    pub fn on(self, kind: Call) -> Self {
        Self { kind: Some(kind), ..self }
    }

    /// Lets this many calls through first, counted from its injection.
    pub fn after(self, calls: u64) -> Self {
        Self { spared: calls, ..self }
    }
}

#[derive(Default)]
struct Plan {
    faults: Vec<Fault>,
    /// The submissions of copies to spare before one is corrupted.
    corruption: Option<u64>,
    /// The calls to spare before the device is reset.
    coming_reset: Option<u64>,
    was_reset: bool,
    calls: BTreeMap<Call, u64>,
    struck: u64,
    lost: bool,
    on_loss: Vec<Box<dyn FnOnce() + Send>>,
}

/// The test's controls, and the maker of wrappers. Clones are the same controls. Each call takes a
/// short lock.
#[derive(Clone, Default)]
pub struct Faults(Arc<Lock<Plan>>);

impl Faults {
    /// Controls that fail nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a fault. Where several strike one call, the oldest gives the error.
    pub fn inject(&self, fault: Fault) {
        self.0.lock().faults.push(fault);
    }

    /// Lets `after` submissions of copies through, and then flips the first byte that the next one's
    /// last copy writes. That submission blocks, and needs a back end that holds bytes.
    pub fn corrupt_copy(&self, after: u64) {
        self.0.lock().corruption = Some(after);
    }

    /// Lets `after` calls through, and then plays a GPU reset as Windows reports it: no call fails,
    /// but every timeline reads `u64::MAX`, every wait succeeds at once, and no later copy runs.
    /// What was given to [`on_loss`](Self::on_loss) runs first.
    pub fn reset_device(&self, after: u64) {
        self.0.lock().coming_reset = Some(after);
    }

    /// Removes every fault. A device that was lost or reset stays so.
    pub fn heal(&self) {
        let mut plan = self.0.lock();
        plan.faults.clear();
        plan.corruption = None;
        plan.coming_reset = None;
    }

    /// Runs `stop` when device loss is injected, before any caller learns of it.
    ///
    /// Callers then take it that nothing is running. Wrapped queues wait for their own copies, and
    /// `stop` must end the test's own work, for instance with
    /// [`ReorderDevice::lose`](crate::reorder::ReorderDevice::lose). It must not call the wrappers.
    pub fn on_loss(&self, stop: impl FnOnce() + Send + 'static) {
        self.0.lock().on_loss.push(Box::new(stop));
    }

    /// The calls so far, failed ones included.
    pub fn calls(&self) -> u64 {
        self.0.lock().calls.values().sum()
    }

    /// The calls of one kind so far, failed ones included.
    pub fn calls_of(&self, kind: Call) -> u64 {
        self.0.lock().calls.get(&kind).copied().unwrap_or(0)
    }

    /// How many calls were failed or corrupted.
    pub fn struck(&self) -> u64 {
        self.0.lock().struck
    }

    /// Counts a call, and says whether it may go on to the back end.
    pub(super) fn pass(&self, kind: Call) -> Result<(), StorageError> {
        let mut plan = self.0.lock();
        *plan.calls.entry(kind).or_default() += 1;
        if plan.coming_reset.take_if(|spared| !spare(spared)).is_some() {
            plan.was_reset = true;
            plan.struck += 1;
            plan.on_loss.drain(..).for_each(|stop| stop());
        }
        let mut error = plan.lost.then_some(StorageError::DeviceLost);
        plan.faults.retain_mut(|fault| {
            if fault.kind.is_some_and(|only| only != kind) || spare(&mut fault.spared) {
                return true;
            }
            error.get_or_insert_with(|| fault.error.clone());
            fault.lasts
        });
        let Some(error) = error else { return Ok(()) };
        plan.struck += 1;
        if error == StorageError::DeviceLost {
            plan.lost = true;
            // Under the lock, so that no other thread sees the loss while work still runs.
            plan.on_loss.drain(..).for_each(|stop| stop());
        }
        Err(error)
    }

    pub(super) fn was_reset(&self) -> bool {
        self.0.lock().was_reset
    }

    /// Counts a submission of copies, and says whether to corrupt it.
    pub(super) fn corrupts(&self) -> bool {
        let mut plan = self.0.lock();
        let due = plan.corruption.take_if(|spared| !spare(spared)).is_some();
        plan.struck += u64::from(due);
        due
    }
}

/// Uses up one of the calls left to spare, if there is one.
fn spare(left: &mut u64) -> bool {
    let spared = *left > 0;
    *left -= u64::from(spared);
    spared
}

impl fmt::Debug for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Faults").finish_non_exhaustive()
    }
}
