//! Captures: command buffers or graphs that are recorded once and run many times.

use alloc::collections::btree_map::{BTreeMap, Entry};

use restow_handle::{Binding, Handle, HandleId, Ticket};
use restow_storage::{CopyQueue, Storage};

use crate::error::Result;
use crate::pooling::host::{Patience, Terms, lend};
use crate::pooling::poison;
use crate::records::{Stamps, flag};
use crate::state::{Loan, uses};
use crate::{Access, Batch, Error, Manager, Resolved};

/// Whether device memory may grow while a capture is being recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NewPages {
    /// It may.
    Allow,
    /// It may not, as some drivers cannot allocate then. A request that no held page has room for
    /// fails with [`Error::Full`].
    Forbid,
}

/// A capture that is being recorded. While any exists nothing moves, and cleanups are refused.
#[derive(Debug)]
#[must_use = "the recording ends when this is dropped"]
pub struct Recording {
    capture: Capture,
    ticket: Ticket,
}

impl Recording {
    /// Whether the capture may work on an allocation in place: it has one handle and no binding but
    /// this recording's, and the capture began by [overwriting](Access::Overwrite) it. Anything that
    /// the capture takes as an input must be there again for the next replay.
    pub fn can_mut(&self, handle: &Handle) -> bool {
        let used = self.capture.uses.get(&handle.id());
        used.is_some_and(|used| {
            used.first == Access::Overwrite && used.binding.is_only_other_owner()
        })
    }

    /// Ends the recording. Never blocks.
    pub fn finish(self) -> Capture {
        self.capture
    }
}

/// Keeps all that a recorded command buffer touches alive and at its address, until it is dropped. In an
/// arena, those allocations leave for a [sleep](Manager::sleep), and come back to the same addresses.
/// Dropping it never blocks, and is safe while replays are in flight.
#[derive(Debug)]
#[must_use = "what it touches may move or be freed once this is dropped"]
pub struct Capture {
    uses: BTreeMap<HandleId, Use>,
}

#[derive(Debug)]
struct Use {
    /// Counts the binding as a capture's. It is dropped first, while the allocation is sure to live.
    _ticket: Ticket,
    binding: Binding,
    first: Access,
    /// What all the accesses amount to.
    access: Access,
}

impl<S: Storage> Manager<S> {
    /// Begins a capture. First it moves allocations together, since many are about to be fixed in
    /// place, and blocks until that is done. It keeps the pages that new allocations could use.
    ///
    /// # Errors
    /// The back end's.
    pub fn begin_capture(
        &self,
        new_pages: NewPages,
        queue: &mut dyn CopyQueue<S>,
    ) -> Result<Recording> {
        let forbids_pages = new_pages == NewPages::Forbid;
        let ticket = self.blocking(Some(queue), |state, call| {
            if call.has_queue() {
                state.do_chores(call)?;
                // The capture may run at any time, unseen, so no block that it could use may be unfilled.
                state.swapper(call).fill_all()?;
                let (core, terms) = (&mut state.core, Terms::moving(Patience::Wait));
                for kind in core.pools.kinds() {
                    lend(core, call, kind, terms, |pool, host| pool.consolidate(host))?;
                }
                poison::fill_freed(core, call)?;
                call.await_copies(core);
                for &(_, stream) in &state.swap.link.queues {
                    call.await_at_end(core, &Stamps::written_at(core.streams.end(stream)));
                }
            }
            state.core.recordings += 1;
            state.core.pages_forbidden += u32::from(forbids_pages);
            Ok(state.lend(&self.inbox, Loan::Recording { forbids_pages }))
        })?;
        Ok(Recording { capture: Capture { uses: BTreeMap::new() }, ticket })
    }

    /// Where an allocation lies, and will for as long as the capture exists. Never blocks.
    ///
    /// # Errors
    /// [`Error::ForeignStream`], [`Error::Empty`], [`Error::Parked`], an error of the handle, or the
    /// back end's.
    pub fn resolve_captured(
        &self,
        recording: &mut Recording,
        handle: &Handle,
        access: Access,
    ) -> Result<Resolved<S::Buffer>> {
        if !self.inbox.owns(&recording.ticket) {
            return Err(Error::ForeignStream);
        }
        let slot = self.slot(handle)?;
        self.backing(|| {
            let state = &mut *self.current();
            state.core.check_device()?;
            if state.core.table.record(slot).has(flag::UNFILLED) {
                return Err(Error::Parked);
            }
            let resolved = uses::resolved(&mut state.core, slot)?;
            match recording.capture.uses.entry(handle.id()) {
                Entry::Occupied(used)
                    if access == Access::Read || used.get().access == Access::Overwrite => {}
                Entry::Occupied(used) => used.into_mut().access = access,
                Entry::Vacant(entry) => {
                    let binding = uses::bind(&mut state.core, &self.inbox, handle, Access::Write)?;
                    state.core.table.update_extras(slot, |extras| extras.captures += 1);
                    let _ticket = state.lend(&self.inbox, Loan::Captured(slot));
                    entry.insert(Use { _ticket, binding, first: access, access });
                }
            }
            Ok(resolved)
        })
    }

    /// Says that `batch` runs the capture, as if all that it touches were [resolved](Self::resolve_in)
    /// through it. Takes time in proportion to those allocations, and never blocks.
    ///
    /// # Errors
    /// As [`resolve_in`](Self::resolve_in), so [`Error::Parked`] between a sleep and a wake. The batch is
    /// then as it was.
    pub fn replay(&self, batch: &mut Batch, capture: &Capture) -> Result<()> {
        let end = batch.end(&self.inbox)?;
        let state = &mut *self.current();
        let slot = |used: &Use| self.slot(used.binding.handle()).map_err(|_| Error::ForeignStream);
        for used in capture.uses.values() {
            state.core.range(slot(used)?)?;
            if used.first == Access::Read {
                self.use_of(slot(used)?, Access::Read).check_in(state, end)?;
            }
            self.use_of(slot(used)?, used.access).check_in(state, end)?;
        }
        for used in capture.uses.values() {
            uses::stamp(&mut state.core, slot(used)?, end, used.access);
        }
        Ok(())
    }
}
