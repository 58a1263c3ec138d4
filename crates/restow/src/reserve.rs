//! Making allocations.

use alloc::boxed::Box;

use restow_handle::{Handle, Inbox};
use restow_pools::{BlockId, Fit};
use restow_storage::{CopyQueue, Memory, Storage};

use crate::error::Result;
use crate::state::{Effort, Lending, Order, Placed, Queue, Record, Slot, Stamps, State, flag};
use crate::sync::Thread;
use crate::{Error, Event, Lifetime, Manager, PoolKind, Request};

/// How far a request got under the lock.
enum Reserved {
    Done(Handle),
    /// It has its place, and is given a handle once the work on that has passed.
    Waiting(Order),
}

impl<S: Storage> Manager<S> {
    /// Allocates without moving anything.
    ///
    /// It finds a hole as [`FreeRanges`](restow_pools::FreeRanges) does, or asks the driver for memory. It
    /// blocks on device work only if the request says that it [may wait](Request::wait).
    ///
    /// # Errors
    /// [`Error::BufferTooBig`], [`Error::Full`], [`Error::Invalid`] for an alignment that is no power
    /// of two, [`Error::HasMemory`], [`Error::ForeignStream`], or the back end's.
    #[inline]
    pub fn reserve<'a>(&self, request: impl Into<Request<'a>>) -> Result<Handle> {
        self.reserve_with(&request.into(), None, || ())
    }

    /// Allocates, and moves other allocations through `queue` where that beats growing. It moves at
    /// most its own size and 8 GiB, unless it would otherwise fail.
    ///
    /// When no hole fits, a request with no stream blocks until the copies are done. One
    /// [for a stream](Request::stream) leaves that to the waits of later batches, and blocks only if
    /// it [may wait](Request::wait), or would otherwise fail and the manager
    /// [may park](crate::Config::park) or [spill](crate::Config::spill). While a capture is being
    /// recorded nothing moves.
    ///
    /// # Errors
    /// As [`reserve`](Self::reserve). Some allocations may have moved, with all their bytes.
    #[inline]
    pub fn reserve_moving<'a>(
        &self,
        request: impl Into<Request<'a>>,
        queue: &mut dyn CopyQueue<S>,
    ) -> Result<Handle> {
        self.reserve_with(&request.into(), Some(queue), || ())
    }

    /// As [`reserve_moving`](Self::reserve_moving), but calls `reclaim` once before it would move, grow or
    /// refuse. A runtime that learns of frees only by looking for them drops those handles there.
    /// `reclaim` runs without the manager's lock.
    ///
    /// # Errors
    /// As [`reserve_moving`](Self::reserve_moving).
    #[inline]
    pub fn reserve_reclaiming<'a>(
        &self,
        request: impl Into<Request<'a>>,
        queue: &mut dyn CopyQueue<S>,
        reclaim: impl FnOnce(),
    ) -> Result<Handle> {
        self.reserve_with(&request.into(), Some(queue), reclaim)
    }

    /// Allocates in the pages that are held, or returns `None`. Never moves, grows or blocks.
    ///
    /// Allocations that an open batch uses cannot move. So a runtime tries this first, and on `None`
    /// submits its batch before it calls [`reserve_moving`](Self::reserve_moving).
    ///
    /// # Errors
    /// As [`reserve`](Self::reserve), but never [`Error::Full`].
    pub fn try_reserve<'a>(&self, request: impl Into<Request<'a>>) -> Result<Option<Handle>> {
        let request = request.into();
        let state = &mut *self.current();
        let order = state.order(&self.inbox, &request, Effort::Held)?;
        let placed = state.place_without_driver(order);
        state.admit_or_cancel(&self.inbox, &request, &order, placed)
    }

    #[inline]
    pub(crate) fn reserve_with(
        &self,
        request: &Request<'_>,
        queue: Queue<'_, '_, S>,
        reclaim: impl FnOnce(),
    ) -> Result<Handle> {
        let mut locked = self.lock();
        let state = &mut *locked;
        if !state.puts_off_intake(request) {
            state.take_in(&self.inbox);
        }
        let order = state.order(&self.inbox, request, Effort::Prompt)?;
        if order.size > 0
            && state.is_quiet(order.pool)
            && let Some(block) = state.pools.of(order.pool).reserve_at_once(order.fit)
        {
            return state.admit(&self.inbox, request, &order, Some(block), None);
        }
        if let Some(handle) =
            state.reserve_in_a_hole(&self.inbox, request, order, queue.is_some())?
        {
            return Ok(handle);
        }
        drop(locked);
        reclaim();
        self.reserve_slowly(request, queue)
    }

    #[inline(never)]
    fn reserve_slowly(&self, request: &Request<'_>, queue: Queue<'_, '_, S>) -> Result<Handle> {
        let (reserved, waits) = self
            .retrying(queue, |state, queue| state.reserve_somehow(&self.inbox, request, queue))?;
        let order = match reserved {
            Reserved::Done(handle) => return Ok(handle),
            Reserved::Waiting(order) => order,
        };
        let waited = self.wait_unlocked(&waits);
        let state = &mut *self.current();
        let placed = state.stop_waiting(&order);
        if let Err(error) = waited.and_then(|()| Ok(state.catch_up()?)) {
            state.cancel(&order, Some(placed));
            return Err(error);
        }
        state.admit(&self.inbox, request, &order, Some(placed.block), Some(placed.stamps))
    }
}

impl<S: Storage> State<S> {
    /// Checks a request, picks its pool, and reserves its slot. It must then be admitted or cancelled.
    #[inline]
    fn order(&mut self, inbox: &Inbox, request: &Request<'_>, effort: Effort) -> Result<Order> {
        self.check_device()?;
        let Request { size, align, .. } = *request;
        if !align.is_power_of_two() {
            return Err(Error::Invalid("an alignment must be a power of two"));
        }
        if request.handle.is_some_and(Handle::has_memory) {
            return Err(Error::HasMemory);
        }
        let stream = request.stream.map(|stream| stream.row(inbox)).transpose()?;
        let kind = match request.memory {
            Memory::Device => {
                match request.lifetime.or_else(|| self.scoped_lifetime()).unwrap_or_default() {
                    Lifetime::Transient => PoolKind::Device,
                    Lifetime::Persistent => PoolKind::Persistent,
                    Lifetime::Dedicated => PoolKind::Dedicated,
                }
            }
            Memory::Upload => PoolKind::Upload,
            Memory::Readback => PoolKind::Readback,
            Memory::Uniform => PoolKind::Uniform,
            _ => return Err(Error::Invalid("this manager has no pool for that kind of memory")),
        };
        let is_shared = kind == PoolKind::Persistent && self.core.config.shares_one_pool();
        let pool = if is_shared { PoolKind::Device } else { kind };
        if self.pools.get(pool).is_none() {
            self.make_pool(pool)?;
        }
        let limit = self.pools.of(pool).max_size();
        if size > limit {
            return Err(Error::BufferTooBig { size, limit });
        }
        let slot = self.core.table.reserve();
        let fit = Fit::new(size).align(align).owner(slot.0);
        Ok(Order { slot, pool, kind, size, fit, stream, effort })
    }

    #[inline]
    fn scoped_lifetime(&self) -> Option<Lifetime> {
        let mut scopes = self.scopes.iter().rev();
        scopes.find(|(_, thread, _)| *thread == Thread::current()).map(|&(.., lifetime)| lifetime)
    }

    /// Whether any hole of the pool may be handed out with no further thought.
    #[inline]
    fn is_quiet(&self, pool: PoolKind) -> bool {
        self.core.busy.is_empty() && self.core.pages.retiring.is_empty() && !self.has_chores(pool)
    }

    /// Whether a request should first do what needs the driver or a queue.
    #[inline]
    fn has_chores(&self, pool: PoolKind) -> bool {
        let due = |kind| self.pools.get(kind).is_some_and(restow_pools::Pool::wants_maintenance);
        due(pool) || due(PoolKind::Dedicated) || self.spill.has_chores
    }

    /// Takes a hole whose stamps allow it, if that needs no queue and so none of their locks.
    #[inline(never)]
    fn reserve_in_a_hole(
        &mut self,
        inbox: &Inbox,
        request: &Request<'_>,
        order: Order,
        has_queue: bool,
    ) -> Result<Option<Handle>> {
        self.take_in(inbox);
        let needs_queue = self.has_chores(order.pool) || (has_queue && self.core.config.poison);
        let placed = if needs_queue { Ok(None) } else { self.place_in_a_hole(order) };
        self.admit_or_cancel(inbox, request, &order, placed)
    }

    fn reserve_somehow(
        &mut self,
        inbox: &Inbox,
        request: &Request<'_>,
        queue: Queue<'_, '_, S>,
    ) -> Result<Reserved> {
        let blocks = request.wait || (queue.is_some() && request.stream.is_none());
        let order =
            self.order(inbox, request, if blocks { Effort::Blocking } else { Effort::Prompt })?;
        let placed = match self.place_through(order, queue) {
            Ok(Some(placed)) => placed,
            refused => {
                self.cancel(&order, None);
                return Err(refused.err().unwrap_or_else(|| {
                    Error::Full(Box::new(self.shortage(order.kind, order.size)))
                }));
            }
        };
        // Lifetimes are kept apart only by choice, so it may have been placed in the other's pool.
        let kind = if placed.pool == order.pool { order.kind } else { placed.pool };
        let order = Order { pool: placed.pool, kind, ..order };
        if self.core.has_waits() {
            self.start_waiting(&order, placed);
            return Ok(Reserved::Waiting(order));
        }
        self.admit(inbox, request, &order, Some(placed.block), Some(placed.stamps))
            .map(Reserved::Done)
    }

    /// Keeps a request's place while the lock is released. It is pinned, as it has no handle to move.
    fn start_waiting(&mut self, order: &Order, placed: Placed) {
        self.pools.of(placed.pool).pin(placed.block);
        self.core.table.record_mut(order.slot).block = Some(placed.block);
        self.core.table.replace_stamps(order.slot, placed.stamps);
        self.waiting_requests += 1;
    }

    fn stop_waiting(&mut self, order: &Order) -> Placed {
        let block =
            self.core.table.record(order.slot).block.expect("a waiting request has a block");
        self.pools.of(order.pool).unpin(block);
        self.waiting_requests -= 1;
        let stamps = self.core.table.replace_stamps(order.slot, Stamps::default());
        Placed { pool: order.pool, block, stamps }
    }

    /// Admits a request that was placed or is empty, and cancels any other.
    fn admit_or_cancel(
        &mut self,
        inbox: &Inbox,
        request: &Request<'_>,
        order: &Order,
        placed: Result<Option<Placed>>,
    ) -> Result<Option<Handle>> {
        match placed {
            Ok(Some(Placed { block, stamps, .. })) => {
                self.admit(inbox, request, order, Some(block), Some(stamps)).map(Some)
            }
            Ok(None) if order.size == 0 => self.admit(inbox, request, order, None, None).map(Some),
            refused => {
                self.cancel(order, None);
                refused.map(|_| None)
            }
        }
    }

    fn cancel(&mut self, order: &Order, placed: Option<Placed>) {
        placed.into_iter().for_each(|placed| self.unplace(placed));
        self.core.table.remove(order.slot);
    }

    /// Gives a block to a handle.
    #[inline(always)]
    fn admit(
        &mut self,
        inbox: &Inbox,
        request: &Request<'_>,
        order: &Order,
        block: Option<BlockId>,
        stamps: Option<Stamps>,
    ) -> Result<Handle> {
        let Order { slot, pool, kind, size, .. } = *order;
        let handle = match request.handle {
            None => inbox.issue(slot.0),
            Some(handle) if inbox.assign(handle, slot.0).is_ok() => handle.clone(),
            // Another thread won a race for it.
            Some(_) => {
                let stamps = stamps.unwrap_or_default();
                self.cancel(order, block.map(|block| Placed { pool, block, stamps }));
                return Err(Error::HasMemory);
            }
        };
        let (core, id) = (&mut self.core, handle.id());
        let generation = core.generations.current();
        let flags = self.new_flags | if request.is_placeholder { flag::EMPTY } else { 0 };
        *core.table.record_mut(slot) =
            Record { id, size, generation, block, bindings: 0, pool, kind, flags };
        core.tallies.add(kind, size);
        if stamps.is_some()
            || request.stream.is_some()
            || request.label.is_some()
            || core.events.0.is_some()
            || self.spill.is_watching()
        {
            self.note_particulars(slot, request, stamps);
        }
        Ok(handle)
    }

    /// All that a plain request on a manager with no hook does without.
    #[inline(never)]
    fn note_particulars(&mut self, slot: Slot, request: &Request<'_>, stamps: Option<Stamps>) {
        let core = &mut self.core;
        let Record { id, size, kind, pool, block, .. } = *core.table.record(slot);
        if let Some(stream) = request.stream {
            core.tallies.by_stream.entry(stream.id()).or_default().add(size);
            core.table.ordering_mut(slot).tally = Some(stream.id());
        }
        if let Some(stamps) = stamps {
            core.inherit(slot, stamps);
        }
        if let Some(label) = request.label {
            let label = core.tallies.labels[kind.cap() as usize].add(label, size);
            core.table.update_extras(slot, |extras| extras.label = Some(label));
        }
        if core.events.0.is_some() {
            if let Some(block) = block {
                core.tell_lent(self.pools.of(pool), block, Lending::ToView);
            }
            let ((page, offset), label) = (self.position(slot), request.label);
            self.core.events.emit(kind, || Event::Allocated { id, size, page, offset, label });
        }
        self.watch(slot);
        // Another thread may have guarded its page while it waited.
        if self.range(slot).is_ok_and(|range| self.core.pages.get(range.page).guards > 0) {
            self.core.set_fixed(slot, |record| record.flags |= flag::GUARDED);
            self.core.table.record_mut(slot).expose();
        }
    }
}
