//! Making allocations.
//!
//! A request takes the first of three ways that works: the short path of a plain request, a hole whose
//! stamps allow it, or the [table of remedies](crate::placing::remedies).

use alloc::vec::Vec;
use core::ops::ControlFlow;

use restow_handle::{Handle, Inbox};
use restow_pools::Pool;
use restow_storage::{CopyQueue, Storage};

use crate::call::{Call, Drops, Step, Stop};
use crate::error::Result;
use crate::manager::{Locked, Manager};
use crate::placing::remedies::{Purpose, place, place_by_moves_alone};
use crate::pooling::holes;
use crate::records::{Placed, Stamps};
use crate::state::admission::{Application, reserve_plainly};
use crate::state::{State, intake};
use crate::{PoolKind, Request};

/// Once the drops that were taken in have freed this many times a request, it may move others to join their
/// holes, and leave any further drops to later calls.
const FREED_PER_ASKED: u64 = 8;

impl<S: Storage> Manager<S> {
    /// Allocates without moving anything.
    ///
    /// It finds a hole as [`FreeRanges`](restow_pools::FreeRanges) does, or asks the driver for memory. It
    /// blocks on device work only if the request says that it [may wait](Request::wait).
    ///
    /// # Errors
    /// [`BufferTooBig`](crate::Error::BufferTooBig), [`Full`](crate::Error::Full), [`Invalid`](crate::Error::Invalid) for an alignment that is no power
    /// of two, [`HasMemory`](crate::Error::HasMemory), [`ForeignStream`](crate::Error::ForeignStream), or the back end's.
    #[inline]
    pub fn reserve<'a>(&self, request: impl Into<Request<'a>>) -> Result<Handle> {
        self.reserve_with(&request.into(), None, || ())
    }

    /// Allocates, and moves other allocations through `queue` where that beats growing. It moves at
    /// most its own size and 8 GiB, unless it would otherwise fail.
    ///
    /// When no hole fits, a request with no stream blocks until the copies are done. One
    /// [for a stream](Request::stream) leaves that to the waits of later batches, and blocks only if
    /// it [may wait](Request::wait), or would otherwise fail, to [park](crate::Config::park) or
    /// [spill](crate::Config::spill). While a capture is being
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

    /// Allocates in the pages that are held, or returns `None`. Never moves, grows or blocks. It is also
    /// `None` while a lowered budget waits to be met by spilling, since that takes a call with a queue.
    ///
    /// Allocations that an open batch uses cannot move. So a runtime tries this first, and on `None`
    /// submits its batch before it calls [`reserve_moving`](Self::reserve_moving).
    ///
    /// # Errors
    /// As [`reserve`](Self::reserve), but never [`Full`](crate::Error::Full).
    pub fn try_reserve<'a>(&self, request: impl Into<Request<'a>>) -> Result<Option<Handle>> {
        let (request, state) = (request.into(), &mut *self.current());
        let application = Application::new(state, &self.inbox, &request)?;
        if state.cut.is_due {
            return Ok(None);
        }
        let found = application.in_a_hole(state, holes::take_any)?;
        found.map(|found| found.admit(&mut state.core)).transpose()
    }

    #[inline(always)]
    fn reserve_with(
        &self,
        request: &Request<'_>,
        queue: Option<&mut dyn CopyQueue<S>>,
        reclaim: impl FnOnce(),
    ) -> Result<Handle> {
        let mut locked = self.lock();
        if request.is_plain() {
            let state = &mut *locked;
            if !intake::may_put_off(state, request) {
                intake::take_in_for(state, &self.inbox, request);
            }
            if let Some(handle) = reserve_plainly(state, &self.inbox, request.size) {
                return Ok(handle);
            }
        }
        // A copy, so that the short path never has to put the request in memory.
        let request = &{ *request };
        let drops = match self.reserve_in_a_hole(locked, request, queue.is_some())? {
            ControlFlow::Break(handle) => return Ok(handle),
            ControlFlow::Continue(drops) => drops,
        };
        reclaim();
        self.reserve_by_remedies(request, queue, drops)
    }

    /// Takes a hole whose stamps allow it, if that needs no queue and so none of the queues' locks. If there
    /// is none, says whether the remedies must first take in all drops.
    #[inline(never)]
    fn reserve_in_a_hole(
        &self,
        mut locked: Locked<'_, S>,
        request: &Request<'_>,
        has_queue: bool,
    ) -> Result<ControlFlow<Handle, Drops>> {
        let state = &mut *locked;
        let idle_before = state.core.pools.idle_bytes(PoolKind::Device);
        loop {
            let has_drops_left = intake::take_in_for(state, &self.inbox, request);
            let application = Application::new(state, &self.inbox, request)?;
            let poisons = has_queue && state.core.config.poison && !state.core.is_settled();
            let must_do_more = poisons
                || state.has_chores()
                || (!has_drops_left && state.needs_upkeep(application.order.pool));
            let found = application.in_a_hole(state, |core, order| match must_do_more {
                true => Ok(None),
                false => holes::take(core, order, Pool::reserve_at_once),
            })?;
            if let Some(found) = found {
                return found.admit(&mut state.core).map(ControlFlow::Break);
            } else if !has_drops_left {
                return Ok(ControlFlow::Continue(Drops::TakeIn));
            }
            let freed = state.core.pools.idle_bytes(PoolKind::Device).saturating_sub(idle_before);
            if has_queue && !must_do_more && freed / FREED_PER_ASKED >= request.size {
                return Ok(ControlFlow::Continue(Drops::LeaveAtFirst));
            }
        }
    }

    #[inline(never)]
    fn reserve_by_remedies(
        &self,
        request: &Request<'_>,
        queue: Option<&mut dyn CopyQueue<S>>,
        drops: Drops,
    ) -> Result<Handle> {
        let blocks = request.wait || (queue.is_some() && request.stream.is_none());
        let (handle, waits) = self.retrying(queue, drops, |state, call| {
            call.is_snug = request.is_snug;
            let mut application = Application::new(state, &self.inbox, request)?;
            match find_block(state, call, &application, blocks) {
                Ok(placed) => application.placed = Some(placed),
                Err(stop) => {
                    application.cancel(&mut state.core);
                    return Err(stop);
                }
            }
            Ok(application.admit(&mut state.core)?)
        })?;
        match self.finish_call(&waits) {
            Err(error) if request.handle.is_none() => Err(error),
            // The caller's own handle cannot lose its memory again. Its first use waits instead.
            _ => Ok(handle),
        }
    }
}

/// Finds a block by any remedy, and notes the work that the call must then wait for.
fn find_block<S: Storage>(
    state: &mut State<S>,
    call: &mut Call<S>,
    &Application { order, kind, .. }: &Application<'_>,
    blocks: bool,
) -> Step<Placed> {
    let placed = if call.has_drops_left {
        // The next attempt takes in the drops, before anything grows, spills or is refused.
        place_by_moves_alone(&mut state.swapper(call), order)?
            .ok_or(Stop::Wait(Stamps::default()))?
    } else {
        if blocks || state.core.spills() {
            state.do_chores(call)?;
        }
        let placed = place(&mut state.swapper(call), order, Purpose::New { blocks })?;
        placed.ok_or(Stop::Full(kind, order.size()))?
    };
    // With no stream, no later batch would wait for the moves or for the block's last user.
    if order.stream.is_none() && call.has_queue() {
        call.await_copies(&mut state.core);
        call.await_at_end(&state.core, &placed.stamps);
    }
    Ok(placed)
}

/// Reserves all of `requests` in the pages that are held, or none of them.
pub(crate) fn try_reserve_all<S: Storage>(
    state: &mut State<S>,
    inbox: &Inbox,
    requests: &[Request<'_>],
) -> Result<Option<Vec<Handle>>> {
    let mut found = Vec::with_capacity(requests.len());
    for request in requests {
        let application = Application::new(state, inbox, request);
        match application.and_then(|it| it.in_a_hole(state, holes::take_any)) {
            Ok(Some(application)) => found.push(application),
            refused => {
                found.into_iter().for_each(|application| application.cancel(&mut state.core));
                return refused.map(|_| None);
            }
        }
    }
    // Each is admitted or cancelled, whatever happens to the others.
    let handles: Vec<_> = found.into_iter().map(|found| found.admit(&mut state.core)).collect();
    handles.into_iter().collect::<Result<_>>().map(Some)
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use restow_storage::sim::SimStorage;

    use crate::{Config, Layout, Manager};

    #[test]
    fn after_very_many_drops_a_request_takes_in_only_as_many_as_its_size_needs() {
        const SMALL: u64 = 64 << 10;
        for config in [Config::new(), Config::new().layout(Layout::Arena), Config::new().spill(1)] {
            let storage = SimStorage::new();
            let (mut queue, manager) = (storage.queue(), Manager::new(storage, config).unwrap());
            let all: Vec<_> = (0..100_000).map(|_| manager.reserve(SMALL).unwrap()).collect();
            let held = manager.report().reserved_bytes;
            manager.set_budget(Some(held)).unwrap();
            let mut kept: Vec<_> = all.into_iter().step_by(2).collect();
            let counted = || manager.lock().core.tallies.live().count;
            for size in [SMALL, 256 * SMALL].repeat(20) {
                let before = counted();
                kept.push(manager.reserve_moving(size, &mut queue).unwrap());
                assert!(before + 1 - counted() <= 5 * 1024, "{before} and then {}", counted());
            }
            let report = manager.report();
            assert_eq!((counted(), report.peak_reserved_bytes), (kept.len() as u64, held));
            assert!(report.moves > 0 && report.peak_live_bytes == 100_000 * SMALL);
        }
    }
}
