//! Making allocations.

use alloc::boxed::Box;

use restow_handle::{Handle, Inbox};
use restow_pools::{BlockId, Fit};
use restow_storage::{CopyQueue, Memory, Storage};

use crate::error::Result;
use crate::state::{Effort, Mover, Order, Record, Stamps, State};
use crate::sync::Thread;
use crate::{Error, Event, Lifetime, Manager, PoolKind, Request};

impl<S: Storage> Manager<S> {
    /// Allocates without moving anything.
    ///
    /// It takes constant time when a hole fits. Otherwise it may ask the driver for a page. It
    /// blocks on device work only if the request says that it [may wait](Request::wait).
    ///
    /// # Errors
    /// [`Error::BufferTooBig`], [`Error::Full`], [`Error::Invalid`] for an alignment that is no power
    /// of two, [`Error::HasMemory`], [`Error::ForeignStream`], or the back end's.
    #[inline]
    pub fn reserve<'a>(&self, request: impl Into<Request<'a>>) -> Result<Handle> {
        self.reserve_with(&request.into(), None)
    }

    /// Allocates, and moves other allocations through `queue` where that beats growing.
    ///
    /// It takes constant time when a hole fits. Otherwise, a request with no stream blocks until
    /// the copies are done. One [for a stream](Request::stream) leaves that to the waits of later
    /// batches, and blocks only if it [may wait](Request::wait). While a capture is being recorded
    /// nothing moves.
    ///
    /// # Errors
    /// As [`reserve`](Self::reserve). Some allocations may have moved, with all their bytes.
    #[inline]
    pub fn reserve_moving<'a>(
        &self,
        request: impl Into<Request<'a>>,
        queue: &mut dyn CopyQueue<S>,
    ) -> Result<Handle> {
        self.reserve_with(&request.into(), Some(queue))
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
        if order.size == 0 {
            return state.admit(&self.inbox, &request, &order, None, None).map(Some);
        }
        let Some((block, stamps)) = state.place(order, &mut Mover::None)? else { return Ok(None) };
        state.admit(&self.inbox, &request, &order, Some(block), Some(stamps)).map(Some)
    }

    #[inline]
    fn reserve_with(
        &self,
        request: &Request<'_>,
        queue: Option<&mut dyn CopyQueue<S>>,
    ) -> Result<Handle> {
        let state = &mut *self.lock();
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
        state.reserve_slowly(&self.inbox, request, queue)
    }
}

impl<S: Storage> State<S> {
    /// Checks a request, and picks its pool.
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
        let pool = match request.memory {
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
        if self.pools.get(pool).is_none() {
            self.make_pool(pool)?;
        }
        let limit = self.pools.of(pool).max_size();
        if size > limit {
            return Err(Error::BufferTooBig { size, limit });
        }
        let fit = Fit::new(size).align(align).owner(self.core.table.next_slot());
        Ok(Order { pool, size, fit, stream, effort })
    }

    #[inline]
    fn scoped_lifetime(&self) -> Option<Lifetime> {
        let mut scopes = self.scopes.iter().rev();
        scopes.find(|(_, thread, _)| *thread == Thread::current()).map(|&(.., lifetime)| lifetime)
    }

    /// Whether any hole of the pool may be handed out with no further thought.
    #[inline]
    fn is_quiet(&self, pool: PoolKind) -> bool {
        let due = |kind| self.pools.get(kind).is_some_and(restow_pools::Pool::wants_maintenance);
        self.core.busy.is_empty()
            && self.core.pages.retiring.is_empty()
            && !due(pool)
            && !due(PoolKind::Dedicated)
    }

    #[inline(never)]
    pub(crate) fn reserve_slowly(
        &mut self,
        inbox: &Inbox,
        request: &Request<'_>,
        mut queue: Option<&mut dyn CopyQueue<S>>,
    ) -> Result<Handle> {
        self.take_in(inbox);
        let blocks = request.wait || (queue.is_some() && request.stream.is_none());
        let asked =
            self.order(inbox, request, if blocks { Effort::Blocking } else { Effort::Prompt })?;
        if asked.size == 0 {
            return self.admit(inbox, request, &asked, None, None);
        }
        for pool in [Some(asked.pool), self.fallback_for(&asked)].into_iter().flatten() {
            let order = Order { pool, ..asked };
            let queue = queue.as_mut().map(|queue| &mut **queue as &mut dyn CopyQueue<S>);
            if let Some((block, stamps)) = self.place_through(order, queue)? {
                return self.admit(inbox, request, &order, Some(block), Some(stamps));
            }
        }
        Err(Error::Full(Box::new(self.shortage(asked.pool, asked.size))))
    }

    /// Lifetimes are kept apart only by choice: the other one's pool beats a refusal.
    fn fallback_for(&self, order: &Order) -> Option<PoolKind> {
        let other = match order.pool {
            PoolKind::Device => PoolKind::Persistent,
            PoolKind::Persistent => PoolKind::Device,
            _ => return None,
        };
        self.pools.get(other).filter(|pool| order.size <= pool.max_size()).map(|_| other)
    }

    fn place_through(
        &mut self,
        order: Order,
        queue: Option<&mut dyn CopyQueue<S>>,
    ) -> Result<Option<(BlockId, Stamps)>> {
        let mut placed = None;
        let outcome = match queue {
            None => self.place(order, &mut Mover::None).map(|found| placed = found),
            Some(queue) => self.with_queue(queue, |state, mover| {
                placed = state.place(order, mover)?;
                match (order.stream, mover) {
                    (None, Mover::Queue(_, copies)) => {
                        state.finish_copies(*copies, placed.as_ref().map(|p| &p.1))
                    }
                    _ => Ok(()),
                }
            }),
        };
        if let Some((block, stamps)) = placed.take_if(|_| outcome.is_err()) {
            self.unplace(order.pool, block, stamps);
        }
        outcome.map(|()| placed)
    }

    fn unplace(&mut self, pool: PoolKind, block: BlockId, stamps: Stamps) {
        let pool = self.pools.of(pool);
        self.core.note_freed(pool.range(block), stamps);
        pool.free(block);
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
        let Order { pool, size, stream, .. } = *order;
        let slot = self.core.table.next_slot();
        let handle = match request.handle {
            None => inbox.issue(slot),
            Some(handle) if inbox.assign(handle, slot).is_ok() => handle.clone(),
            // Another manager won a race for it.
            Some(_) => {
                block.into_iter().for_each(|block| {
                    self.unplace(pool, block, stamps.clone().unwrap_or_default())
                });
                return Err(Error::HasMemory);
            }
        };
        let (core, id) = (&mut self.core, handle.id());
        let generation = core.generations.current();
        core.table.insert(Record {
            id,
            size,
            generation,
            block,
            bindings: 0,
            stream,
            pool,
            flags: 0,
        });
        core.by_pool[pool as usize].add(size);
        if !pool.is_staging() {
            core.totals.live.add(size);
            core.totals.allocations += 1;
            core.totals.allocated_bytes = core.totals.allocated_bytes.saturating_add(size);
        }
        if let Some(stream) = stream {
            core.streams.clock_mut(stream).tally.add(size);
        }
        if let Some(stamps) = stamps {
            core.inherit(slot, stamps);
        }
        if let Some(label) = request.label {
            core.table.update_extras(slot, |extras| extras.label = Some(label.into()));
        }
        if core.events.0.is_some() {
            let (page, offset) = self.position(slot);
            self.core.events.emit(pool, || Event::Allocated {
                id,
                size,
                page,
                offset,
                label: request.label,
            });
        }
        Ok(handle)
    }
}
