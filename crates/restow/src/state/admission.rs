//! Turns a request into an order for a block, and a block into a handle.

use restow_handle::{Handle, HandleId, Inbox};
use restow_pools::{BlockId, Fit};
use restow_storage::{Memory, Storage, StorageError};

use super::{State, uses};
use crate::error::Result;
use crate::placing::room;
use crate::pooling::holes::Order;
use crate::pooling::views::{Lending, tell_lent};
use crate::records::{Core, Ordering, Placed, Point, Record, Slot, Stamps, Status, TallyId, flag};
use crate::spilling::operands;
use crate::sync::Thread;
use crate::{Access, Error, Event, Lifetime, PoolKind, Request, Resolved};

/// The whole of the common request: `size` bytes of transient device memory, which a hole fits, while no
/// stamp, hook, scope, operation or spilling needs to hear of it. Returns `None` for any other case.
#[inline(always)]
pub(crate) fn reserve_plainly<S: Storage>(
    state: &mut State<S>,
    inbox: &Inbox,
    size: u64,
) -> Option<Handle> {
    state.core.is_settled().then(|| reserve_any_hole(state, inbox, size))?.map(|(handle, _)| handle)
}

/// The same for the first use by the open batch that ends at `end`, while no other stream has work on any
/// freed range.
#[inline(always)]
pub(crate) fn reserve_plainly_in<S: Storage>(
    state: &mut State<S>,
    inbox: &Inbox,
    size: u64,
    (tally, end): (TallyId, Point),
) -> Option<(Handle, Resolved<S::Buffer>)> {
    let Core { busy, config, .. } = &state.core;
    let is_in_order = busy.is_empty() || (busy.has_only(end.stream) && !busy.wants_sweep());
    if !is_in_order || config.poison || config.lazy {
        return None;
    }
    let (handle, slot) = reserve_any_hole(state, inbox, size)?;
    let core = &mut state.core;
    let range = core.range(slot).expect("the allocation has a block");
    // The batch comes after all of the range's stamps.
    core.busy.take_for(Some(end.stream), range);
    *core.table.ordering_mut(slot) =
        Ordering { stamps: Stamps::written_at(end), tally: Some(tally) };
    core.table.record_mut(slot).note_write();
    core.streams.open_batch(end.stream).touched.push(slot);
    core.tallies.by_stream.entry(tally).or_default().add(size);
    Some((handle, uses::resolved_at(core, slot, range).expect("only a lazy page lacks memory")))
}

/// Makes an allocation in a hole, whatever the hole's stamps, unless anything else needs to hear of it.
#[inline(always)]
fn reserve_any_hole<S: Storage>(
    state: &mut State<S>,
    inbox: &Inbox,
    size: u64,
) -> Option<(Handle, Slot)> {
    const POOL: PoolKind = PoolKind::Device;
    let core = &state.core;
    let is_plain = !core.streams.lost
        && core.events.0.is_none()
        && !core.tracks_allocations()
        && core.operations.is_empty()
        && state.scopes.is_empty()
        && !state.needs_upkeep(POOL);
    if !is_plain {
        return None;
    }
    let core = &mut state.core;
    let slot = core.table.next_slot();
    let block = core.pools.of(POOL).reserve_at_once(Fit::new(size).owner(slot.0))?;
    let handle = inbox.issue_from(&mut core.spare_handles, slot.0);
    core.table.insert(new_record(core, handle.id(), size, Some(block), [POOL; 2]));
    core.tallies.add(POOL, size);
    Some((handle, slot))
}

#[inline(always)]
fn new_record<S: Storage>(
    core: &Core<S>,
    id: HandleId,
    size: u64,
    block: Option<BlockId>,
    [pool, kind]: [PoolKind; 2],
) -> Record {
    let (generation, flags) =
        (core.generations.current(), if core.spills() { flag::BLANK } else { 0 });
    Record { id, size, generation, block, bindings: 0, keepers: 0, pool, kind, flags }
}

/// A request that has been checked and has a row of the table. It must be admitted or cancelled.
#[derive(Debug)]
pub(crate) struct Application<'r> {
    inbox: &'r Inbox,
    request: &'r Request<'r>,
    pub(crate) order: Order,
    /// The pool that reports count the allocation in.
    pub(crate) kind: PoolKind,
    /// The block that was found for it. An empty request has none.
    pub(crate) placed: Option<Placed>,
}

impl<'r> Application<'r> {
    #[inline]
    pub(crate) fn new<S: Storage>(
        state: &mut State<S>,
        inbox: &'r Inbox,
        request: &'r Request<'r>,
    ) -> Result<Self> {
        let (core, Request { size, align, .. }) = (&mut state.core, *request);
        core.check_device()?;
        if !align.is_power_of_two() {
            return Err(Error::Invalid("an alignment must be a power of two"));
        }
        if request.handle.is_some_and(Handle::has_memory) {
            return Err(Error::HasMemory);
        }
        let stream = request.stream.map(|stream| stream.row(inbox)).transpose()?;
        let scoped = || state.scopes.iter().rfind(|it| it.1 == Thread::current()).map(|it| it.2);
        let kind = match request.memory {
            Memory::Device => match request.lifetime.or_else(scoped).unwrap_or_default() {
                Lifetime::Transient => PoolKind::Device,
                Lifetime::Persistent => PoolKind::Persistent,
                Lifetime::Dedicated => PoolKind::Dedicated,
            },
            Memory::Upload => PoolKind::Upload,
            Memory::Readback => PoolKind::Readback,
            Memory::Uniform => PoolKind::Uniform,
            _ => return Err(Error::Invalid("this manager has no pool for that kind of memory")),
        };
        let is_shared = kind == PoolKind::Persistent && core.config.shares_one_pool();
        let pool = if is_shared { PoolKind::Device } else { kind };
        let limit = core.pools.make(pool, &core.config, core.storage.limits())?.max_size();
        if size > limit {
            let is_staging_cap = pool.is_staging()
                && limit + core.storage.limits().alignment > core.config.staging_cap;
            return Err(Error::BufferTooBig { size, limit, is_staging_cap });
        }
        let fit = Fit::new(size).align(align).owner(core.table.reserve().0);
        Ok(Self { inbox, request, order: Order { pool, fit, stream }, kind, placed: None })
    }

    fn slot(&self) -> Slot {
        Slot(self.order.fit.owned_by())
    }

    /// Gets the hole that `take` finds, or else is cancelled. An empty request needs no hole.
    #[inline]
    pub(crate) fn in_a_hole<S: Storage>(
        self,
        State { core, swap, .. }: &mut State<S>,
        take: impl FnOnce(&mut Core<S>, Order) -> Result<Option<Placed>, StorageError>,
    ) -> Result<Option<Self>> {
        let (pool, size) = (self.order.pool, self.order.size());
        let may_take = size > 0 && (pool.is_staging() || room::may_take_a_hole(core, swap, size));
        match if may_take { take(core, self.order) } else { Ok(None) } {
            Ok(placed) if placed.is_some() || size == 0 => Ok(Some(Self { placed, ..self })),
            refused => {
                self.cancel(core);
                Ok(refused.map(|_| None)?)
            }
        }
    }

    pub(crate) fn cancel<S: Storage>(self, core: &mut Core<S>) {
        core.table.remove(self.slot());
        self.placed.into_iter().for_each(|placed| core.free_block(placed));
    }

    /// Makes the allocation, and tells all that must hear of it.
    #[inline]
    pub(crate) fn admit<S: Storage>(self, core: &mut Core<S>) -> Result<Handle> {
        let (inbox, request, slot, size) =
            (self.inbox, self.request, self.slot(), self.order.size());
        let handle = match request.handle {
            None => inbox.issue_from(&mut core.spare_handles, slot.0),
            Some(handle) if inbox.assign(handle, slot.0).is_ok() => handle.clone(),
            // Another request has won a race for the handle.
            Some(_) => {
                self.cancel(core);
                return Err(Error::HasMemory);
            }
        };
        // It counts in the pool of the other lifetime if that is where it found room.
        let pool = self.placed.as_ref().map_or(self.order.pool, |placed| placed.pool);
        let (id, kind) = (handle.id(), if pool == self.order.pool { self.kind } else { pool });
        let block = self.placed.as_ref().map(|placed| placed.block);
        let mut record = new_record(core, id, size, block, [pool, kind]);
        record.flags |= if request.is_placeholder { flag::EMPTY } else { 0 };
        *core.table.record_mut(slot) = record;
        core.tallies.add(kind, size);
        if let Some(stream) = request.stream {
            core.tallies.by_stream.entry(stream.id()).or_default().add(size);
            core.table.ordering_mut(slot).tally = Some(stream.id());
        }
        if let Some(placed) = self.placed.filter(|placed| !placed.stamps.is_empty()) {
            inherit(core, slot, placed.stamps);
        }
        if let Some(label) = request.label {
            let label = core.tallies.labels[kind.cap() as usize].add(label, size);
            core.table.update_extras(slot, |extras| extras.label = Some(label));
        }
        if core.events.0.is_some() {
            tell_lent(core, &record, Lending::ToView);
            let ((page, offset), label) = (core.position_of(slot), request.label);
            core.events.emit(kind, || Event::Allocated { id, size, page, offset, label });
        }
        match request.operation {
            Some(key) => core.operations.keep(key, &mut core.table, slot, Access::Overwrite),
            None if core.operations.is_empty() => {}
            None => operands::keep_for_thread(core, slot),
        }
        core.track_new(slot);
        Ok(handle)
    }
}

/// Gives a new allocation the stamps of the range that it took.
fn inherit<S: Storage>(core: &mut Core<S>, slot: Slot, mut stamps: Stamps) {
    stamps.retain(|point| core.streams.status(point) != Status::Passed);
    for point in stamps.uses() {
        // An open batch has used these bytes, so they are pinned like all else that it touched.
        if core.streams.status(point) == Status::Open {
            core.streams.open_batch(point.stream).touched.push(slot);
        }
    }
    core.table.replace_stamps(slot, stamps);
}
