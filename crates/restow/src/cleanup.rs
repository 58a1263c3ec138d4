//! Explicit cleanups: whole, in passes, or recorded into the runtime's own batch.

use restow_pools::{Pass, PassLimits};
use restow_storage::{CopyQueue, CopyRecorder, Storage};

use crate::error::Result;
use crate::state::{Core, Mover, Patience, Slot, State};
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
        let mut total = Pass::default();
        self.blocking(Some(queue), |state, queue| {
            if state.core.retries == 0 {
                state.uncleaned.clear();
                // What kept a lowered budget from being met may be gone.
                state.spill.has_chores |= state.core.config.spill.is_some();
                state.drop_stale_copies();
            }
            state.with_queue(queue.expect("it was handed one"), |state, mover| {
                state.do_chores(mover)?;
                state.pass(PassLimits::NONE, mover, Patience::Wait, &mut total)?;
                if let Mover::Queue(_, copies) = mover {
                    state.core.await_copies(*copies);
                }
                let retiring = state.core.pages.retiring_stamps();
                state.core.await_later(&retiring);
                Ok(())
            })
        })?;
        Ok(total)
    }

    /// Returns to the driver what holds no allocation and no unfinished work. It moves nothing, and
    /// never waits for that work: [`synchronize`](Self::synchronize) first to return all.
    ///
    /// # Errors
    /// The back end's.
    pub fn trim(&self) -> Result<()> {
        self.blocking(None, |state, _| {
            state.catch_up()?;
            state.pools.kinds().try_for_each(|kind| state.trim(kind, Patience::Overlap))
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
        self.blocking(Some(queue), |state, queue| {
            let queue = queue.expect("it was handed one");
            state.with_queue(queue, |state, mover| {
                state.pass_without_waiting(limits, mover, &mut total)
            })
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
    /// [`Error::Capturing`], [`Error::ForeignStream`], or the back end's.
    pub fn record_pass(
        &self,
        limits: PassLimits,
        batch: &mut Batch,
        recorder: &mut dyn CopyRecorder<S>,
    ) -> Result<Pass> {
        let end = batch.end(&self.inbox)?;
        let mut total = Pass::default();
        self.blocking(None, |state, _| {
            state.check_device()?;
            state.pass_without_waiting(limits, &mut Mover::Recorder(recorder, end), &mut total)
        })?;
        Ok(total)
    }
}

/// A pass that wants a page first lets the ones that it released go back, so that the pool holds no
/// more than before. After this many passes have ended for that, the cleanup stops waiting.
const MOST_IDLE_PASSES: u32 = 64;

impl<S: Storage> State<S> {
    fn pass_without_waiting(
        &mut self,
        limits: PassLimits,
        mover: &mut Mover<'_, '_, S>,
        total: &mut Pass,
    ) -> Result<()> {
        let patience =
            if self.idle_passes < MOST_IDLE_PASSES { Patience::Later } else { Patience::None };
        self.pass(limits, mover, patience, total)
    }

    /// Adds what it moves to `total`, also if it then has to wait.
    fn pass(
        &mut self,
        limits: PassLimits,
        mover: &mut Mover<'_, '_, S>,
        patience: Patience,
        total: &mut Pass,
    ) -> Result<()> {
        if self.core.recordings > 0 {
            return Err(Error::Capturing);
        }
        if self.uncleaned.is_empty() {
            self.core.events.emit(PoolKind::Device, || Event::Cleanup);
            self.uncleaned = self.pools.kinds().collect();
        }
        self.catch_up()?;
        // A pool that has finished is left alone, or it would start again while another carries on.
        while let Some(&kind) = self.uncleaned.first() {
            let has_blocks =
                kind != PoolKind::Host && self.core.tallies.by_pool[kind as usize].count > 0;
            if total.moves > 0 && limits != PassLimits::NONE && has_blocks {
                // With less than a whole pass, a pool would take a large allocation to be immovable.
                return Ok(());
            }
            let before = self.core.planned;
            let pass =
                self.with_host(kind, mover, patience, |pool, host| pool.cleanup(limits, host));
            total.moved_bytes += self.core.planned.0.wrapping_sub(before.0);
            total.moves += self.core.planned.1 - before.1;
            let pass = pass?;
            self.idle_passes += u32::from(pass.is_none());
            if !pass.is_some_and(|pass| pass.finished) {
                return Ok(());
            }
            self.uncleaned.remove(0);
        }
        (self.idle_passes, self.spill.traded_bytes, total.finished) = (0, 0, true);
        self.release_host_memory();
        Ok(())
    }

    /// Frees the rows of the tables that many more allocations than are left once took.
    fn release_host_memory(&mut self) {
        let Core { table, tallies, .. } = &mut self.core;
        // The blocks of the host pool are pieces, which no record names.
        for kind in self.pools.kinds().filter(|&kind| kind != PoolKind::Host) {
            let renumbered = |owner, block| table.record_mut(Slot(owner)).block = Some(block);
            self.pools.of(kind).release_host_memory(renumbered);
        }
        table.release_spare_rows();
        tallies.release_spare_rows();
    }
}
