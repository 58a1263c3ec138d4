//! Explicit cleanups: whole, in passes, or recorded into the runtime's own batch.

use restow_pools::{Pass, PassLimits};
use restow_storage::{CopyQueue, CopyRecorder, Storage};

use crate::error::Result;
use crate::pooling::driver;
use crate::pooling::host::{self, Terms};
use crate::spilling::unpacking;
use crate::state::State;
use crate::swapping::Swapper;
use crate::{Batch, Manager};

impl<S: Storage> Manager<S> {
    /// Packs the pools and returns the rest to the driver. Blocks until that is done.
    ///
    /// It works around what is bound, guarded or used by an open batch. The compact and arena layouts
    /// also forget their peak, so a steady workload is faster if it does not call this at every step.
    ///
    /// # Errors
    /// [`Capturing`](crate::Error::Capturing), or the back end's. Every allocation keeps its bytes, and a retry carries on.
    pub fn cleanup(&self, queue: &mut dyn CopyQueue<S>) -> Result<Pass> {
        let (mut total, mut has_begun) = (Pass::default(), false);
        self.blocking(Some(queue), |state, call| {
            if !core::mem::replace(&mut has_begun, true) {
                state.cleanup.pools_left.clear();
                // Whatever kept a lowered budget from being met may be gone.
                state.cut.is_due |= state.core.spills();
                unpacking::drop_spare_copies(&mut state.core);
                state.swap.copies.drop_stale(&mut state.core);
            }
            state.do_chores(call)?;
            let State { core, swap, cleanup, .. } = state;
            cleanup.pass(Swapper { core, swap, call }, PassLimits::NONE, true, &mut total)?;
            call.await_copies(core);
            call.await_at_end(core, &core.pages.retiring_stamps());
            Ok(())
        })?;
        Ok(total)
    }

    /// Returns to the driver what holds no allocation and no unfinished work. It moves nothing, and
    /// never waits for that work: [`synchronize`](Self::synchronize) first to return all.
    ///
    /// # Errors
    /// The back end's.
    pub fn trim(&self) -> Result<()> {
        self.blocking(None, |State { core, .. }, call| {
            driver::catch_up(core)?;
            core.pools.kinds().try_for_each(|kind| host::trim(core, call, kind, Terms::STILL))
        })
    }

    /// Submits one pass of a cleanup, within `limits`, and does not wait for it. Call it now and
    /// then until a pass has [finished](Pass::finished), which comes whatever is allocated between
    /// passes and however late the device runs. Memory goes back to the driver in later passes, or
    /// when [`poll`](Self::poll) finds that the copies out of it are done.
    ///
    /// The locations switch at once, and later users of what moved wait for the copy. A pass takes
    /// the host about a microsecond a move. A pass that shrinks an arena also blocks while the driver unbinds.
    ///
    /// # Errors
    /// As [`cleanup`](Self::cleanup).
    pub fn cleanup_pass(&self, limits: PassLimits, queue: &mut dyn CopyQueue<S>) -> Result<Pass> {
        let mut total = Pass::default();
        self.blocking(Some(queue), |State { core, swap, cleanup, .. }, call| {
            cleanup.pass(Swapper { core, swap, call }, limits, false, &mut total)
        })?;
        Ok(total)
    }

    /// Records one pass of a cleanup into the runtime's own command buffer, which `batch` stands for.
    /// Never waits for the runtime's work, or submits.
    ///
    /// The locations switch when the batch is [submitted](Self::submit). A move is cancelled, alone,
    /// if its allocation is written, bound or freed before then, or if another open batch uses it
    /// then. All are cancelled while a capture is being recorded. These passes only move allocations
    /// into holes and never slide them, so they may pack less tightly than [`cleanup_pass`](Self::cleanup_pass).
    ///
    /// A cancelled move's copy still runs, and what it reads is thrown away. It is ordered against
    /// the write that cancelled it, unless that is work that another thread submits while this batch
    /// is being submitted. No byte is lost then, but a tool that looks for races, such as the
    /// reordering device, reports one.
    ///
    /// # Errors
    /// [`Capturing`](crate::Error::Capturing), [`ForeignStream`](crate::Error::ForeignStream), or the back end's.
    pub fn record_pass(
        &self,
        limits: PassLimits,
        batch: &mut Batch,
        recorder: &mut dyn CopyRecorder<S>,
    ) -> Result<Pass> {
        let end = batch.end(&self.inbox)?;
        let mut total = Pass::default();
        self.blocking(None, |State { core, swap, cleanup, .. }, call| {
            core.check_device()?;
            let call = &mut call.recording(recorder, end);
            cleanup.pass(Swapper { core, swap, call }, limits, false, &mut total)
        })?;
        Ok(total)
    }
}
