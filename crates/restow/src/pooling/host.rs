//! The manager as a pool's [`Host`]: pages within the budget, and moves ordered by stamps.

use alloc::vec::Vec;

use restow_pools::{BlockId, Host, Moves, Pool};
use restow_relocation::{Landed, Relocation};
use restow_storage::{Memory, PageId, Storage, StorageError, StorageRange};

use super::driver::{self, Result};
use super::moves;
use crate::PoolKind;
use crate::call::{Call, Mover, Step, Stop, running, wait_for};
use crate::records::{Core, Stamps, flag};

/// What a pool that wants a new page does about released pages, which device work still keeps from the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Patience {
    /// The call waits until they are gone, and starts again.
    Wait,
    /// The pool gives up, to try again in a later call.
    Later,
    /// The pool goes ahead if the cap has room for both, and else gives up.
    Overlap,
    /// The pool goes ahead if the cap has room for both, and else takes that as a refusal.
    None,
}

/// What a pool may do during one call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    /// Whether it may move allocations, if the call has the means.
    pub(crate) may_move: bool,
    pub(crate) patience: Patience,
    /// Whether it may take more than the driver estimates to be free.
    pub(crate) passes_estimate: bool,
}

impl Terms {
    /// It neither moves nor waits.
    pub(crate) const STILL: Self =
        Self { may_move: false, patience: Patience::Overlap, passes_estimate: false };

    pub(crate) fn moving(patience: Patience) -> Self {
        Self { may_move: true, patience, ..Self::STILL }
    }

    pub(crate) fn without_moves(self) -> Self {
        Self { may_move: false, ..self }
    }
}

/// Why the host cut a pool's call short.
enum Interruption {
    /// The pool cannot go on now. The manager's call does.
    GiveUp,
    /// The manager's call must start again.
    Restart(Stop),
}

/// Calls a pool with a host. Returns `None` if the pool had to give up.
///
/// If the pool may move, every range that an open batch uses is pinned meanwhile, since no copy may wait
/// for such a batch. Every other freed range is on offer, as copies wait for those on the device.
pub(crate) fn lend<S: Storage, R>(
    core: &mut Core<S>,
    call: &mut Call<S>,
    kind: PoolKind,
    mut terms: Terms,
    work: impl FnOnce(&mut Pool, &mut dyn Host) -> Result<R>,
) -> Step<Option<R>> {
    terms.may_move &=
        !matches!(call.mover, Mover::None) && !call.is_barred && kind != PoolKind::Host;
    let pinned = if terms.may_move { pin_open_work(core, kind) } else { Vec::new() };
    let mut pool = core.pools.take(kind);
    let (has_released, has_moved, interruption) = (false, false, None);
    let mut host = PoolHost { core, call, kind, terms, has_released, has_moved, interruption };
    let outcome = work(&mut pool, &mut host);
    pinned.into_iter().for_each(|block| pool.unpin(block));
    host.core.pools.put_back(kind, pool);
    match host.interruption {
        None => Ok(Some(outcome?)),
        Some(Interruption::GiveUp) => Ok(None),
        Some(Interruption::Restart(stop)) => Err(stop),
    }
}

/// Releases the pages of a pool that hold nothing.
pub(crate) fn trim<S: Storage>(
    core: &mut Core<S>,
    call: &mut Call<S>,
    kind: PoolKind,
    terms: Terms,
) -> Step {
    lend(core, call, kind, terms.without_moves(), |pool, host| pool.trim(host)).map(drop)
}

/// Without spilling, host memory is seldom needed, and goes back as soon as it is empty.
pub(crate) fn trim_host_pool<S: Storage>(core: &mut Core<S>, call: &mut Call<S>) -> Step {
    let is_held = core.pools.get(PoolKind::Host).is_some_and(|pool| pool.reserved_bytes() > 0);
    if is_held && !core.spills() { trim(core, call, PoolKind::Host, Terms::STILL) } else { Ok(()) }
}

/// The periodic cleanup of every pool that has one due. Only `moving` may move. It never waits.
pub(crate) fn maintain<S: Storage>(
    core: &mut Core<S>,
    call: &mut Call<S>,
    moving: PoolKind,
) -> Step {
    if core.recordings > 0 {
        return Ok(());
    }
    for kind in core.pools.kinds() {
        if core.pools.of(kind).wants_maintenance() {
            let terms = Terms { may_move: kind == moving, ..Terms::STILL };
            lend(core, call, kind, terms, |pool, host| pool.maintain(host))?;
        }
    }
    trim_host_pool(core, call)
}

/// Holds the freed ranges that open batches use, and pins their live blocks. The caller unpins those.
pub(crate) fn pin_open_work<S: Storage>(core: &mut Core<S>, kind: PoolKind) -> Vec<BlockId> {
    core.let_go(|streams, stamps| !streams.any_open(stamps));
    let Core { busy, streams, pages, table, pools, .. } = core;
    let pool = pools.of(kind);

    let open = busy.all().filter(|entry| streams.any_open(&entry.stamps) && entry.held.is_none());
    let ranges: Vec<_> =
        open.map(|entry| entry.range).filter(|range| pages.get(range.page).pool == kind).collect();
    busy.set_held(&ranges, pool.hold(&ranges));

    let mut touched: Vec<_> = streams.touched_by_open_batches().collect();
    touched.sort_unstable();
    touched.dedup();
    let pinned: Vec<BlockId> = (touched.into_iter())
        .map(|slot| (table.record(slot), table.stamps(slot)))
        .filter(|(record, stamps)| {
            record.pool == kind && !record.has(flag::FREED) && streams.any_open(stamps)
        })
        .filter_map(|(record, _)| record.block)
        .collect();
    pinned.iter().for_each(|&block| pool.pin(block));
    pinned
}

struct PoolHost<'h, 'q, S: Storage> {
    core: &'h mut Core<S>,
    call: &'h mut Call<'q, S>,
    kind: PoolKind,
    terms: Terms,
    /// Whether the pool has released a page, and whether it has moved anything, during this call.
    /// A call that waits then starts again before it takes or shrinks memory, even if the device is
    /// done already. So placements are the same on every device, however fast.
    has_released: bool,
    has_moved: bool,
    interruption: Option<Interruption>,
}

impl<S: Storage> PoolHost<'_, '_, S> {
    /// Ends the pool's call. The pool knows only that it may be called again; [`lend`] reads the reason.
    fn interrupt(&mut self, why: Interruption) -> StorageError {
        self.interruption = Some(why);
        StorageError::WouldBlock
    }

    fn unless_stopped(&mut self, step: Step) -> Result {
        step.map_err(|stop| self.interrupt(Interruption::Restart(stop)))
    }

    /// Makes the call start again once `stamps` have passed, if it waits at all. With `always`, it starts
    /// again even if they have passed.
    fn restart_after(&mut self, stamps: &Stamps, always: bool) -> Result {
        self.unless_stopped(match self.terms.patience {
            Patience::Wait if always => Err(Stop::Wait(running(self.core, stamps))),
            Patience::Wait => wait_for(self.core, stamps),
            _ => Ok(()),
        })
    }

    fn estimate(&self) -> u64 {
        if self.terms.passes_estimate { u64::MAX } else { self.core.estimate_for(self.kind) }
    }

    /// The bytes of the retiring pages that waiting would release, and the work on them.
    fn retiring(&self) -> (u64, Stamps) {
        let retiring = || {
            let all = self.core.pages.retiring_beside(self.kind);
            all.filter(|(_, stamps)| !self.core.streams.any_open(stamps))
        };
        (retiring().map(|(size, _)| size).sum(), Stamps::after(retiring().map(|(_, work)| work)))
    }

    /// Only device memory can be forbidden to grow. Staging and host copies always may.
    fn may_not_grow(&self) -> bool {
        self.core.pages_forbidden > 0 && self.kind.memory() == Memory::Device
    }

    /// Takes more memory, once retiring pages have been dealt with as the pool's patience says.
    fn take<R>(&mut self, take: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        if self.may_not_grow() {
            return Err(self.interrupt(Interruption::GiveUp));
        }
        let (_, work) = self.retiring();
        if self.call.is_patient() {
            self.restart_after(&work, self.has_released)?;
        }
        self.core.streams.poll_for(work.uses())?;
        driver::release_retired(self.core);
        let (retiring, work) = self.retiring();
        if retiring > 0 && self.terms.patience == Patience::Later {
            return Err(self.interrupt(Interruption::GiveUp));
        }
        match take(self) {
            // A refusal would make the pool release still more, when all that it lacks is time.
            Err(StorageError::OutOfMemory)
                if retiring > 0 && self.terms.patience != Patience::None =>
            {
                self.restart_after(&work, true)?;
                Err(self.interrupt(Interruption::GiveUp))
            }
            outcome => outcome,
        }
    }

    /// Whether the work among `stamps` has passed, after a poll.
    fn has_passed(&mut self, stamps: &Stamps) -> Result<bool> {
        self.core.streams.poll_for(stamps.uses())?;
        Ok(self.core.streams.have_passed(stamps))
    }
}

impl<S: Storage> Host for PoolHost<'_, '_, S> {
    fn limit(&mut self, held: u64) -> u64 {
        let (account, own) = (self.core.pages.account(self.kind), held + self.retiring().0);
        let others = account.reserved.saturating_sub(own);
        let budget = account.cap.map_or(u64::MAX, |cap| cap.saturating_sub(others));
        let limit = budget.min(self.estimate().saturating_add(own));
        if self.may_not_grow() { limit.min(held) } else { limit }
    }

    fn largest_shared_page(&self) -> u64 {
        if self.kind == PoolKind::Device { self.core.largest_shared_page() } else { u64::MAX }
    }

    fn allocate(&mut self, size: u64) -> Result<PageId> {
        self.take(|host| {
            let room = host.core.pages.account(host.kind).room().min(host.estimate());
            driver::add_page(host.core, host.kind, host.kind.memory(), size, room)
        })
    }

    fn release(&mut self, page: PageId, _: u64) {
        self.has_released = true;
        driver::retire_page(self.core, page);
    }

    fn create_arena(&mut self) -> Result<PageId> {
        Ok(driver::add_arena(self.core, self.kind))
    }

    fn grow(&mut self, arena: PageId, pieces: &[u64]) -> Result {
        self.unless_stopped(self.call.prepare_to_bind(self.core))?;
        self.take(|host| driver::grow_arena(host.core, arena, pieces))
    }

    fn shrink(&mut self, arena: PageId, old: u64, new: u64) -> Result<bool> {
        let end = StorageRange::new(arena, new, old - new);
        let stamps = self.core.busy.stamps_on(end);
        self.restart_after(&stamps, self.has_moved && self.call.is_patient())?;
        let may_go = self.has_passed(&stamps)?;
        if may_go {
            self.unless_stopped(self.call.prepare_to_bind(self.core))?;
            driver::shrink_arena(self.core, arena, new)?;
            self.core.busy.take(end);
        }
        Ok(may_go)
    }

    fn create_span(&mut self) -> Result<PageId> {
        driver::add_span(self.core)
    }

    fn add_piece(&mut self, piece: StorageRange) -> Result {
        self.take(|host| driver::add_piece(host.core, piece))
    }

    fn remove_piece(&mut self, piece: StorageRange) -> Result<bool> {
        let stamps = self.core.busy.stamps_on(piece);
        self.restart_after(&stamps, false)?;
        let may_go = self.has_passed(&stamps)? && self.core.pages_forbidden == 0;
        if may_go {
            driver::remove_piece(self.core, piece)?;
        }
        Ok(may_go)
    }

    fn create_view(&mut self, pieces: &[StorageRange]) -> Result<PageId> {
        if self.core.pages_forbidden > 0 {
            return Err(self.interrupt(Interruption::GiveUp));
        }
        driver::add_view(self.core, pieces)
    }

    fn moves(&self) -> Moves {
        match self.call.mover {
            Mover::Queue(..) if self.terms.may_move => Moves::Now,
            Mover::Recorder(..) if self.terms.may_move => Moves::Deferred,
            _ => Moves::Never,
        }
    }

    fn relocate(&mut self, plan: Relocation) -> Result<Option<Landed>> {
        self.has_moved = true;
        let sizes = plan.moves().iter().map(|step| step.source.size);
        self.call.moved_bytes = sizes.fold(self.call.moved_bytes, u64::saturating_add);
        self.call.moves += plan.moves().len() as u64;
        match &mut self.call.mover {
            Mover::None => Err(StorageError::Invalid("this call may not move")),
            Mover::Queue(queue, stream) => {
                moves::submit(self.core, plan, *queue, *stream).map(Some)
            }
            Mover::Recorder(recorder, end) => {
                moves::record(self.core, self.kind, plan, *recorder, *end).map(|()| None)
            }
        }
    }
}
