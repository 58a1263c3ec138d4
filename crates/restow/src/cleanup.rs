//! Explicit cleanups: whole, in passes, or recorded into the runtime's own batch.

use restow_pools::{Pass, PassLimits};
use restow_storage::{CopyQueue, CopyRecorder, Storage};

use crate::error::Result;
use crate::state::{Mover, Patience, Stamps, State, StreamId};
use crate::{Batch, Error, Event, Manager, PoolKind};

impl<S: Storage> Manager<S> {
    /// Packs the pools and returns the rest to the driver. Blocks until that is done.
    ///
    /// It works around what is bound, guarded or used by an open batch. The compact and arena layouts
    /// also forget their peak, so a steady workload is faster if it does not call this at every step.
    ///
    /// # Errors
    /// [`Error::Capturing`], or the back end's. Every allocation keeps its bytes, and a retry carries on.
    pub fn cleanup(&self, queue: &mut dyn CopyQueue<S>) -> Result<Pass> {
        let state = &mut *self.current();
        state.uncleaned.clear();
        state.with_queue(queue, |state, mover| {
            let pass = state.pass(PassLimits::NONE, mover, Patience::Wait)?;
            if let Mover::Queue(_, copies) = mover {
                state.finish_copies(*copies, None)?;
            }
            state.wait_for_retiring().map(|()| pass)
        })
    }

    /// Submits one pass of a cleanup, within `limits`, and does not wait for it. Call it now and
    /// then until a pass has [finished](Pass::finished). Pages go back to the driver in later
    /// passes, or when [`poll`](Self::poll) finds that their copies are done.
    ///
    /// The locations switch at once, and later users of what moved wait for the copy. A pass takes
    /// the host about a microsecond a move. An arena's last pass also blocks while the driver unbinds.
    ///
    /// # Errors
    /// As [`cleanup`](Self::cleanup).
    pub fn cleanup_pass(&self, limits: PassLimits, queue: &mut dyn CopyQueue<S>) -> Result<Pass> {
        self.current().with_queue(queue, |state, mover| state.pass(limits, mover, Patience::Later))
    }

    /// Records one pass of a cleanup into the runtime's own command buffer, which `batch` stands for.
    /// Never blocks or submits.
    ///
    /// The locations switch when the batch is [submitted](Self::submit). A move is cancelled, alone,
    /// if its allocation is written, bound or freed before then, or if another open batch uses it
    /// then. All are cancelled while a capture is being recorded. These passes only move allocations
    /// into holes and never slide them, so they may pack less tightly than [`cleanup_pass`](Self::cleanup_pass).
    ///
    /// A cancelled move's copy still runs, and what it reads is thrown away. It is ordered against
    /// the write that cancelled it, unless that is a [mapping](Self::map_mut) still held, or work
    /// that another thread submits while this batch is being submitted. No byte is lost then, but a
    /// tool that looks for races, such as the reordering device, reports one.
    ///
    /// # Errors
    /// [`Error::Capturing`], [`Error::ForeignStream`], or the back end's.
    pub fn record_pass(
        &self,
        limits: PassLimits,
        batch: &mut Batch,
        recorder: &mut dyn CopyRecorder<S>,
    ) -> Result<Pass> {
        let end = batch.end(&self.inbox)?;
        let mut state = self.current();
        state.check_device()?;
        state.pass(limits, &mut Mover::Recorder(recorder, end), Patience::Later)
    }
}

impl<S: Storage> State<S> {
    fn pass(
        &mut self,
        limits: PassLimits,
        mover: &mut Mover<'_, '_, S>,
        patience: Patience,
    ) -> Result<Pass> {
        if self.core.recordings > 0 {
            return Err(Error::Capturing);
        }
        if self.uncleaned.is_empty() {
            self.core.events.emit(PoolKind::Device, || Event::Cleanup);
            self.uncleaned = self.pools.kinds().collect();
        }
        self.catch_up()?;
        let mut total = Pass::default();
        // A pool that has finished is left alone, or it would start again while another carries on.
        while let Some(&kind) = self.uncleaned.first() {
            if total.moves > 0
                && limits != PassLimits::NONE
                && self.core.by_pool[kind as usize].count > 0
            {
                // With less than a whole pass, a pool would take a large allocation to be immovable.
                return Ok(total);
            }
            let before = self.core.planned;
            let pass =
                self.with_host(kind, mover, patience, |pool, host| pool.cleanup(limits, host))?;
            total.moved_bytes += self.core.planned.0.wrapping_sub(before.0);
            total.moves += self.core.planned.1 - before.1;
            if !pass.is_some_and(|pass| pass.finished) {
                return Ok(total);
            }
            self.uncleaned.remove(0);
        }
        total.finished = true;
        Ok(total)
    }

    /// Blocks until a copy queue's work has passed, and the stamps that a new allocation inherited.
    pub(crate) fn finish_copies(
        &mut self,
        copies: StreamId,
        inherited: Option<&Stamps>,
    ) -> Result<()> {
        let streams = &mut self.core.streams;
        if core::mem::take(&mut self.core.copies_unawaited) {
            streams.wait_for([streams.end(copies)].into_iter())?;
        } else if inherited.is_none_or(|stamps| streams.have_passed(stamps)) {
            return Ok(());
        }
        streams.wait_for(inherited.into_iter().flat_map(Stamps::uses))?;
        Ok(self.catch_up()?)
    }

    fn wait_for_retiring(&mut self) -> Result<()> {
        let core = &mut self.core;
        core.streams.wait_for(core.pages.retiring.iter().flat_map(|(_, stamps)| stamps.uses()))?;
        core.release_retired();
        Ok(())
    }
}
