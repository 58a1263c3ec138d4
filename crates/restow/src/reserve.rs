//! Making allocations.
//!
//! A request takes the first of three ways that works: the short path of a plain request, a hole whose
//! stamps allow it, or the [table of remedies](crate::placing::remedies).

use alloc::vec::Vec;

use restow_handle::{Handle, Inbox};
use restow_pools::Pool;
use restow_storage::{CopyQueue, Storage};

use crate::Request;
use crate::call::{Call, Step, Stop};
use crate::error::Result;
use crate::manager::{Locked, Manager};
use crate::placing::remedies::{Purpose, place};
use crate::pooling::{driver, holes};
use crate::state::admission::{Application, reserve_plainly};
use crate::state::{State, intake};

/// How far a request got under the lock.
enum Reserved<'r> {
    Done(Handle),
    /// It has its block, and is given a handle once the work on that block has passed.
    Waiting(Application<'r>),
}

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

    /// Allocates in the pages that are held, or returns `None`. Never moves, grows or blocks.
    ///
    /// Allocations that an open batch uses cannot move. So a runtime tries this first, and on `None`
    /// submits its batch before it calls [`reserve_moving`](Self::reserve_moving).
    ///
    /// # Errors
    /// As [`reserve`](Self::reserve), but never [`Full`](crate::Error::Full).
    pub fn try_reserve<'a>(&self, request: impl Into<Request<'a>>) -> Result<Option<Handle>> {
        let (request, state) = (request.into(), &mut *self.current());
        let found =
            Application::new(state, &self.inbox, &request)?.in_a_hole(state, holes::take_any)?;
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
            if !intake::may_put_off(state, request.size) {
                intake::take_in(state, &self.inbox);
            }
            if let Some(handle) = reserve_plainly(state, &self.inbox, request.size) {
                return Ok(handle);
            }
        }
        // A copy, so that the short path never has to put the request in memory.
        let request = &{ *request };
        if let Some(handle) = self.reserve_in_a_hole(locked, request, queue.is_some())? {
            return Ok(handle);
        }
        reclaim();
        self.reserve_by_remedies(request, queue)
    }

    /// Takes a hole whose stamps allow it, if that needs no queue and so none of the queues' locks.
    #[inline(never)]
    fn reserve_in_a_hole(
        &self,
        mut locked: Locked<'_, S>,
        request: &Request<'_>,
        has_queue: bool,
    ) -> Result<Option<Handle>> {
        let state = &mut *locked;
        intake::take_in(state, &self.inbox);
        let application = Application::new(state, &self.inbox, request)?;
        let poisons = has_queue && state.core.config.poison && !state.core.is_settled();
        let must_do_more = poisons || state.needs_upkeep(application.order.pool);
        let found = application.in_a_hole(state, |core, order| match must_do_more {
            true => Ok(None),
            false => holes::take(core, order, Pool::reserve_at_once),
        })?;
        found.map(|found| found.admit(&mut state.core)).transpose()
    }

    #[inline(never)]
    fn reserve_by_remedies(
        &self,
        request: &Request<'_>,
        queue: Option<&mut dyn CopyQueue<S>>,
    ) -> Result<Handle> {
        let blocks = request.wait || (queue.is_some() && request.stream.is_none());
        let (reserved, waits) = self.retrying(queue, |state, call| {
            call.is_snug = request.is_snug;
            let mut application = Application::new(state, &self.inbox, request)?;
            if let Err(stop) = find_block(state, call, &mut application, blocks) {
                application.cancel(&mut state.core);
                return Err(stop);
            }
            if call.awaited.is_empty() {
                return Ok(Reserved::Done(application.admit(&mut state.core)?));
            }
            application.start_waiting(&mut state.core);
            Ok(Reserved::Waiting(application))
        })?;
        let waited = self.wait_unlocked(&waits);
        let mut application = match reserved {
            // It has waited only for poison, whose failure is no reason to refuse.
            Reserved::Done(handle) => return Ok(handle),
            Reserved::Waiting(application) => application,
        };
        let core = &mut self.current().core;
        application.stop_waiting(core);
        if let Err(error) = waited.and_then(|()| Ok(driver::catch_up(core)?)) {
            application.cancel(core);
            return Err(error);
        }
        let handle = application.admit(core)?;
        // Another thread may have guarded the page meanwhile.
        core.follow_page_guard(self.slot(&handle)?);
        Ok(handle)
    }
}

/// Gives an application a block by any remedy, and notes the work that the call must then wait for.
fn find_block<S: Storage>(
    state: &mut State<S>,
    call: &mut Call<S>,
    application: &mut Application<'_>,
    blocks: bool,
) -> Step {
    let order = application.order;
    if blocks || state.core.spills() {
        state.do_chores(call)?;
    }
    let placed = place(&mut state.swapper(call), order, Purpose::New { blocks })?;
    let placed = placed.ok_or(Stop::Full(application.kind, order.size))?;
    // With no stream, no later batch would wait for the moves or for the block's last user.
    if order.stream.is_none() && call.has_queue() {
        call.await_copies(&mut state.core);
        call.await_at_end(&state.core, &placed.stamps);
    }
    application.placed = Some(placed);
    Ok(())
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
