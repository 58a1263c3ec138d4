//! Checks a use of an allocation against its mappings, marks and stamps, and notes the use.

use core::ops::Range;

use restow_handle::{Binding, Handle, Inbox};
use restow_residency::Key;
use restow_storage::{Storage, StorageRange};

use super::State;
use super::intake::take_in;
use crate::error::Result;
use crate::marks::WHOLE;
use crate::pooling::driver;
use crate::records::{Core, Point, Slot, Status, flag};
use crate::{Access, Error, Event, Resolved};

/// A use of an allocation, to be checked. Before it is refused, the drops so far are taken in.
pub(crate) struct Use<'a> {
    pub(crate) inbox: &'a Inbox,
    pub(crate) slot: Slot,
    pub(crate) access: Access,
}

impl Use<'_> {
    /// Refuses a use that a mapping excludes, or a read of marked bytes in `span`.
    #[inline]
    pub(crate) fn check_bytes<S: Storage>(
        &self,
        state: &mut State<S>,
        span: &Range<u64>,
    ) -> Result {
        if !state.core.table.record(self.slot).has(flag::RESTRICTED) {
            return Ok(());
        }
        take_in(state, self.inbox);
        let Some(extras) = state.core.table.extras(self.slot) else { return Ok(()) };
        let write = self.access != Access::Read;
        match extras.marks.part_in(span) {
            _ if extras.mappings > 0 && (write || extras.mapped_mut) => Err(Error::Mapped),
            Some(part) if !write => Err(Error::FailedWith(part.clone())),
            _ => Ok(()),
        }
    }

    /// Refuses a use of an unfilled block, which holds another allocation's old bytes, unless the use
    /// overwrites all of the block.
    #[inline]
    pub(crate) fn check_filled<S: Storage>(&self, state: &State<S>) -> Result {
        let is_unfilled = state.core.table.record(self.slot).has(flag::UNFILLED);
        if is_unfilled && self.access != Access::Overwrite { Err(Error::Parked) } else { Ok(()) }
    }

    /// Makes both checks for all of the allocation, and says where it lies.
    #[inline]
    pub(crate) fn resolve<S: Storage>(&self, state: &mut State<S>) -> Result<Resolved<S::Buffer>> {
        self.check_bytes(state, &WHOLE)?;
        self.check_filled(state)?;
        resolved(&mut state.core, self.slot)
    }

    /// Makes both checks for the open batch that ends at `end`, and refuses a use that cannot be ordered.
    #[inline]
    pub(crate) fn check_in<S: Storage>(&self, state: &mut State<S>, end: Point) -> Result {
        let Self { inbox, slot, access } = *self;
        state.core.check_device()?;
        // The batch may itself have overwritten what is marked or unfilled.
        match self.check_bytes(state, &WHOLE) {
            Err(Error::FailedWith(_))
                if state
                    .core
                    .table
                    .extras(slot)
                    .is_some_and(|it| it.overwritten_at == Some(end)) => {}
            checked => checked?,
        }
        let is_blocked = |Core { table, streams, .. }: &Core<S>| {
            let mut before = table.stamps(slot).before(access != Access::Read);
            before.any(|point| point.stream != end.stream && streams.status(point) == Status::Open)
        };
        if is_blocked(&state.core) {
            take_in(state, inbox);
            if is_blocked(&state.core) {
                return Err(Error::Unsubmitted);
            }
        }
        match self.check_filled(state) {
            Err(_) if state.core.table.stamps(slot).is_written_at(end) => Ok(()),
            checked => checked,
        }
    }
}

/// Notes a use by the open batch that ends at `end`, which then waits for the uses before it.
#[inline]
pub(crate) fn stamp<S: Storage>(core: &mut Core<S>, slot: Slot, end: Point, access: Access) {
    let (write, record) = (access != Access::Read, core.table.record_mut(slot));
    if write {
        record.note_write();
    }
    let fills = write && record.has(flag::UNFILLED);
    let clears = access == Access::Overwrite
        && core.table.extras(slot).is_some_and(|extras| !extras.marks.is_empty());
    if clears {
        core.table.update_extras(slot, |extras| extras.overwritten_at = Some(end));
    }
    let stamps = core.table.stamps_mut(slot);
    if stamps.uses().any(|point| point.stream != end.stream) {
        stamps.retain(|point| core.streams.status(point) != Status::Passed);
    }
    let batch = core.streams.open_batch(end.stream);
    for point in stamps.before(write).filter(|point| point.stream != end.stream) {
        batch.after.add(point, true);
    }
    if stamps.add(end, write) {
        batch.touched.push(slot);
    }
    if clears || fills {
        batch.overwritten.push(slot);
    }
}

/// Tells the policy that an allocation was resolved, unless an operation has told of that use.
#[inline]
pub(crate) fn note_resolved<S: Storage>(core: &mut Core<S>, slot: Slot) {
    if let Some(policy) = &mut core.policy
        && core.table.record(slot).keepers == 0
    {
        policy.note_use(Key(slot.0));
    }
}

/// Notes a use by work without a stream, which counts as submitted at once.
#[inline]
pub(crate) fn note_without_stream<S: Storage>(state: &mut State<S>, slot: Slot, access: Access) {
    state.swap.link.is_fence_stale = true;
    note_resolved(&mut state.core, slot);
    let table = &mut state.core.table;
    match access {
        Access::Read => table.record_mut(slot).cancel_move(),
        Access::Write | Access::Overwrite => table.record_mut(slot).note_filled(),
    }
    if access == Access::Overwrite {
        table.clear_marks(slot, &WHOLE);
    }
}

/// Whether the host, or work without a stream, may read or write an allocation now.
#[inline]
pub(crate) fn is_idle<S: Storage>(core: &Core<S>, slot: Slot, write: bool) -> bool {
    let has_passed = |point| core.streams.status(point) == Status::Passed;
    !core.streams.lost
        && (!core.table.record(slot).has(flag::ORDERED)
            || core.table.stamps(slot).before(write).all(has_passed))
}

/// Where an allocation lies, with memory behind it.
#[inline]
pub(crate) fn resolved<S: Storage>(core: &mut Core<S>, slot: Slot) -> Result<Resolved<S::Buffer>> {
    let range = core.range(slot)?;
    loop {
        if let Some(resolved) = resolved_at(core, slot, range) {
            return Ok(resolved);
        }
        driver::back(core, range.page)?;
    }
}

/// The same for an allocation's `range`, or `None` if its page has no memory yet.
#[inline]
pub(crate) fn resolved_at<S: Storage>(
    core: &Core<S>,
    slot: Slot,
    range: StorageRange,
) -> Option<Resolved<S::Buffer>> {
    let (page, record) = (core.pages.backed(range.page)?, core.table.record(slot));
    Some(Resolved {
        buffer: page.buffer.clone(),
        offset: range.offset,
        size: record.asked(),
        address: page.address.map(|base| base + range.offset),
        generation: record.generation,
        page: page.id,
    })
}

/// Whoever holds the binding may write the allocation, unless the access is to read.
pub(crate) fn bind<S: Storage>(
    core: &mut Core<S>,
    inbox: &Inbox,
    handle: &Handle,
    access: Access,
) -> Result<Binding> {
    let slot = Slot(inbox.slot(handle).map_err(Error::of_handle)?);
    let record = *core.table.record(slot);
    if record.is_parked() {
        return Err(Error::Parked);
    }
    if record.bindings == u32::MAX {
        return Err(Error::Invalid("an allocation has too many bindings"));
    }
    let binding = inbox.bind(handle).map_err(Error::of_handle)?;
    core.set_fixed(slot, |record| record.bindings += 1);
    match access {
        Access::Read => core.table.record_mut(slot).cancel_move(),
        Access::Write | Access::Overwrite => core.table.record_mut(slot).expose(),
    }
    // One pin stands for all the bindings.
    if let Some(block) = record.block.filter(|_| record.bindings == 0) {
        core.pools.of(record.pool).pin(block);
    }
    core.events.emit(record.kind, || Event::Bound { id: record.id });
    Ok(binding)
}
