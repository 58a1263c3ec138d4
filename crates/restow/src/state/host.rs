//! The manager as a pool's host: pages within the budget, and moves ordered by stamps.

use alloc::vec::Vec;

use restow_pools::{BlockId, Host, Moves, Pool};
use restow_relocation::{Landed, Relocation};
use restow_storage::{
    CopyQueue, CopyRecorder, Memory, PageId, Storage, StorageError, StorageRange,
};

use super::stamps::{Point, Stamps, StreamId};
use super::{ArenaLock, Core, Slot, State, Status, flag};
use crate::PoolKind;
use crate::error::Result;

/// The copy queue of a call, if it was handed one.
pub(crate) type Queue<'a, 'q, S> = Option<&'a mut (dyn CopyQueue<S> + 'q)>;

/// How a call may move allocations.
pub(crate) enum Mover<'a, 'q, S: Storage> {
    None,
    Queue(&'a mut (dyn CopyQueue<S> + 'q), StreamId),
    /// Into the open batch that ends at this point.
    Recorder(&'a mut (dyn CopyRecorder<S> + 'q), Point),
}

impl<S: Storage> Mover<'_, '_, S> {
    /// The stream of its queue, if it has one.
    pub(super) fn stream(&self) -> Option<StreamId> {
        if let Self::Queue(_, stream) = self { Some(*stream) } else { None }
    }

    /// The queue of a call that is known to have one.
    pub(super) fn queue(&mut self) -> (&mut dyn CopyQueue<S>, StreamId) {
        let Self::Queue(queue, stream) = self else { unreachable!("the call has a queue") };
        (&mut **queue, *stream)
    }
}

/// What a call does about pages that are retiring, when it wants a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Patience {
    /// It waits until they are gone, with the lock released, and starts again.
    Wait,
    /// It goes ahead if the cap has room for both, and else gives up.
    Overlap,
    /// It gives up, to try again later.
    Later,
    /// It goes ahead if the cap has room for both, and else takes that as a refusal.
    None,
}

pub(crate) struct PoolHost<'h, 'a, 'q, S: Storage> {
    core: &'h mut Core<S>,
    pool: PoolKind,
    mover: &'h mut Mover<'a, 'q, S>,
    patience: Patience,
    /// Whether the pool has released a page, and whether it has moved anything, during this call.
    /// A call that waits then starts again before it takes or shrinks memory, even if the device is
    /// done already. So placements are the same on every device, however fast.
    has_released: bool,
    has_moved: bool,
}

impl<S: Storage> State<S> {
    /// Calls a pool with a host. Returns `None` if it gave up rather than wait.
    ///
    /// If it may move, all that open batches use is pinned meanwhile, since no copy may wait for them.
    /// Every other freed range is on offer, as copies wait for those on the device.
    pub(crate) fn with_host<R>(
        &mut self,
        kind: PoolKind,
        mover: &mut Mover<'_, '_, S>,
        patience: Patience,
        call: impl FnOnce(&mut Pool, &mut dyn Host) -> Result<R, StorageError>,
    ) -> Result<Option<R>> {
        let pinned =
            if matches!(mover, Mover::None) { Vec::new() } else { self.pin_open_work(kind) };
        let forbids_pages = self.core.pages_forbidden > 0 && kind.memory() == Memory::Device;
        let gives_up = patience != Patience::Wait || forbids_pages;
        let mut host = PoolHost {
            core: &mut self.core,
            pool: kind,
            mover,
            patience,
            has_released: false,
            has_moved: false,
        };
        let pool = self.pools.of(kind);
        let outcome = call(pool, &mut host);
        pinned.into_iter().for_each(|block| pool.unpin(block));
        match outcome {
            Err(StorageError::WouldBlock)
                if gives_up && self.core.arena_lock != ArenaLock::Wanted =>
            {
                Ok(None)
            }
            outcome => Ok(Some(outcome?)),
        }
    }

    pub(super) fn pin_open_work(&mut self, kind: PoolKind) -> Vec<BlockId> {
        self.let_go(|core, entry| !core.streams.any_open(&entry.stamps));
        let Core { busy, streams, pages, table, .. } = &mut self.core;
        let pool = self.pools.of(kind);

        let open =
            busy.all().filter(|entry| entry.held.is_none() && streams.any_open(&entry.stamps));
        let ranges: Vec<_> =
            open.map(|e| e.range).filter(|range| pages.get(range.page).pool == kind).collect();
        busy.set_held(&ranges, pool.hold(&ranges));

        let touched =
            streams.all().filter_map(|(_, clock)| clock.batch.as_ref()).flat_map(|b| &b.touched);
        let pinned: Vec<BlockId> = touched
            .map(|&slot| (table.record(slot), table.stamps(slot)))
            .filter(|(record, stamps)| {
                record.pool == kind && !record.has(flag::FREED) && streams.any_open(stamps)
            })
            .filter_map(|(record, _)| record.block)
            .collect();
        pinned.iter().for_each(|&block| pool.pin(block));
        pinned
    }
}

impl<S: Storage> Core<S> {
    /// The points that a plan's copies must come after: every use of its sources, targets and scratch.
    pub(super) fn uses_of(&self, plan: &Relocation) -> Stamps {
        let mut uses = Stamps::default();
        plan.moves().iter().for_each(|step| uses.inherit(self.table.stamps(Slot(step.owner))));
        if !self.busy.is_empty() {
            let written = plan.moves().iter().map(|step| step.target).chain(plan.scratch());
            joined(written).for_each(|range| uses.inherit(&self.busy.stamps_on(range)));
        }
        uses.retain(|point| self.streams.status(point) != Status::Passed);
        uses
    }

    /// A plan in the back end's terms, with memory behind all that it writes.
    pub(super) fn located(&mut self, plan: Relocation) -> Result<Relocation, StorageError> {
        // Backing one move's target may give another move's source bytes, so this repeats.
        let mut changed = self.config.lazy;
        while core::mem::take(&mut changed) {
            for step in plan.moves() {
                if self.pages.locate(step.source.page).is_some() {
                    for range in [step.source, step.target].into_iter().chain(plan.scratch()) {
                        changed |= self.pages.locate(range.page).is_none();
                        self.back(range.page)?;
                    }
                }
            }
        }
        plan.located(|page| self.pages.locate(page))
    }

    /// Submits a plan and switches its allocations at once. Later users wait on the copy's stamp.
    fn submit_plan(
        &mut self,
        plan: Relocation,
        queue: &mut dyn CopyQueue<S>,
        stream: StreamId,
    ) -> Result<Landed, StorageError> {
        let (uses, scratch) = (self.uses_of(&plan), plan.scratch());
        let waits = self.streams.waits(uses.uses(), Some(stream));
        let waits =
            waits.map_err(|_| StorageError::Invalid("a move would wait for an open batch"))?;
        let plan = self.located(plan)?;
        let (landed, copy) = match if uses.is_empty() { plan.skip() } else { Err(plan) } {
            Ok(landed) => (landed, Stamps::default()),
            Err(plan) => {
                let flight = self.streams.note(plan.submit(&self.storage, queue, &waits))?;
                let mut copy =
                    Stamps::written_at(self.streams.copied(stream, flight.until().value));
                // A back end that copies on the host is done already. If the poll fails, the stamp stays.
                if self.streams.poll_for(copy.uses()).is_ok() && self.streams.have_passed(&copy) {
                    copy = Stamps::default();
                }
                (flight.ordered(), copy)
            }
        };
        // The copy comes after every earlier use, so its stamp stands for them all.
        self.generations.advance();
        self.copies_unawaited |= !copy.is_empty();
        let tracked = !(copy.is_empty() && self.busy.is_empty()) || self.config.poison;
        if tracked {
            // A slide's targets overlap its sources, so those are all noted first.
            joined(landed.moves().map(|step| step.source))
                .for_each(|range| self.note_freed(range, copy.clone()));
            joined(landed.moves().map(|step| step.target))
                .for_each(|range| drop(self.busy.take(range)));
        }
        for step in landed.moves() {
            self.table.replace_stamps(Slot(step.owner), copy.clone());
            self.note_moved(Slot(step.owner), step.target);
        }
        if let Some(scratch) = scratch {
            self.busy.take(scratch);
            self.note_freed(scratch, copy);
        }
        Ok(landed)
    }
}

impl<S: Storage> PoolHost<'_, '_, '_, S> {
    /// The retiring pages that waiting would release.
    fn awaited(&self) -> (u64, Stamps) {
        let (mut bytes, mut all) = (0, Stamps::default());
        for (size, stamps) in self.core.pages.retiring_beside(self.pool) {
            if !self.core.streams.any_open(stamps) {
                bytes += size;
                all.inherit(stamps);
            }
        }
        (bytes, all)
    }

    /// Takes more memory, once retiring pages have been dealt with as the call's patience says.
    fn take<R>(
        &mut self,
        take: impl FnOnce(&mut Core<S>) -> Result<R, StorageError>,
    ) -> Result<R, StorageError> {
        if self.core.pages_forbidden > 0 && self.pool.memory() == Memory::Device {
            return Err(StorageError::WouldBlock);
        }
        let (_, awaited) = self.awaited();
        if self.patience == Patience::Wait && self.core.is_patient() {
            self.core.await_now(&awaited)?;
            if self.has_released {
                return Err(StorageError::WouldBlock);
            }
        }
        self.core.streams.poll_for(awaited.uses())?;
        self.core.release_retired();
        let (retiring, awaited) = self.awaited();
        if retiring > 0 && self.patience == Patience::Later {
            return Err(StorageError::WouldBlock);
        }
        match take(self.core) {
            // A refusal would make the pool release still more, when all it lacks is time.
            Err(StorageError::OutOfMemory) if retiring > 0 && self.patience != Patience::None => {
                if self.patience == Patience::Wait {
                    self.core.await_later(&awaited);
                }
                Err(StorageError::WouldBlock)
            }
            outcome => outcome,
        }
    }
}

impl<S: Storage> Host for PoolHost<'_, '_, '_, S> {
    fn limit(&mut self, held: u64) -> u64 {
        let account = self.core.pages.account(self.pool);
        let awaited = self.awaited().0;
        let others = account.reserved.saturating_sub(held + awaited);
        let budget = account.cap.map_or(u64::MAX, |cap| cap.saturating_sub(others));
        let driver = self.core.estimate_for(self.pool).saturating_add(held + awaited);
        budget.min(driver).min(if self.core.pages_forbidden > 0 { held } else { u64::MAX })
    }

    fn allocate(&mut self, size: u64) -> Result<PageId, StorageError> {
        let pool = self.pool;
        self.take(|core| core.add_page(pool, size))
    }

    fn release(&mut self, page: PageId, _: u64) {
        self.has_released = true;
        self.core.retire_page(page);
    }

    fn create_arena(&mut self) -> Result<PageId, StorageError> {
        Ok(self.core.add_arena(self.pool))
    }

    fn grow(&mut self, arena: PageId, pieces: &[u64]) -> Result<(), StorageError> {
        self.core.need_arena_lock()?;
        self.take(|core| core.grow_arena(arena, pieces))
    }

    fn shrink(&mut self, arena: PageId, old: u64, new: u64) -> Result<bool, StorageError> {
        let end = StorageRange::new(arena, new, old - new);
        let stamps = self.core.busy.stamps_on(end);
        if self.patience == Patience::Wait {
            self.core.await_now(&stamps)?;
            if self.has_moved && self.core.is_patient() {
                return Err(StorageError::WouldBlock);
            }
        }
        self.core.streams.poll_for(stamps.uses())?;
        let passed = self.core.streams.have_passed(&stamps);
        if passed {
            self.core.need_arena_lock()?;
            self.core.shrink_arena(arena, new)?;
            self.core.busy.take(end);
        }
        Ok(passed)
    }

    fn create_span(&mut self) -> Result<PageId, StorageError> {
        self.core.add_span()
    }

    fn add_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        self.take(|core| core.add_piece(piece))
    }

    fn remove_piece(&mut self, piece: StorageRange) -> Result<bool, StorageError> {
        let stamps = self.core.busy.stamps_on(piece);
        if self.patience == Patience::Wait {
            self.core.await_now(&stamps)?;
        }
        self.core.streams.poll_for(stamps.uses())?;
        let may_go = self.core.streams.have_passed(&stamps) && self.core.pages_forbidden == 0;
        if may_go {
            self.core.remove_piece(piece)?;
        }
        Ok(may_go)
    }

    fn create_view(&mut self, pieces: &[StorageRange]) -> Result<PageId, StorageError> {
        if self.core.pages_forbidden > 0 {
            return Err(StorageError::WouldBlock);
        }
        self.core.add_view(pieces)
    }

    fn moves(&self) -> Moves {
        match self.mover {
            _ if self.pool == PoolKind::Host => Moves::Never,
            Mover::None => Moves::Never,
            Mover::Queue(..) => Moves::Now,
            Mover::Recorder(..) => Moves::Deferred,
        }
    }

    fn relocate(&mut self, plan: Relocation) -> Result<Option<Landed>, StorageError> {
        self.has_moved = true;
        let (bytes, moves) = &mut self.core.planned;
        *bytes =
            plan.moves().iter().fold(*bytes, |bytes, step| bytes.wrapping_add(step.source.size));
        *moves += plan.moves().len() as u64;
        match self.mover {
            Mover::None => Err(StorageError::Invalid("this call may not move")),
            Mover::Queue(queue, stream) => {
                self.core.submit_plan(plan, &mut **queue, *stream).map(Some)
            }
            Mover::Recorder(recorder, end) => {
                self.core.record_plan(self.pool, plan, &mut **recorder, *end).map(|()| None)
            }
        }
    }
}

/// Joins ranges that follow one another in a page.
fn joined(ranges: impl Iterator<Item = StorageRange>) -> impl Iterator<Item = StorageRange> {
    let mut ranges = ranges.peekable();
    core::iter::from_fn(move || {
        let mut run = ranges.next()?;
        while let Some(next) =
            ranges.next_if(|next| next.page == run.page && next.offset == run.end())
        {
            run.size += next.size;
        }
        Some(run)
    })
}
