//! A cleanup, which may take many passes and calls.

use alloc::vec::Vec;

use restow_pools::{Pass, PassLimits};
use restow_storage::Storage;

use crate::call::Step;
use crate::pooling::host::{Patience, Terms, lend};
use crate::pooling::{driver, headroom};
use crate::records::{Core, Slot};
use crate::swapping::{Swap, Swapper};
use crate::{Error, Event, PoolKind};

/// A pass that wants a page first lets the pages that it released go back, so that the pool holds no
/// more than before. After this many passes have ended for that, the cleanup stops waiting.
const MOST_IDLE_PASSES: u32 = 64;

#[derive(Debug, Default)]
pub(crate) struct Cleanup {
    /// The pools that it has yet to finish. There are none between cleanups.
    pub(crate) pools_left: Vec<PoolKind>,
    /// How many of its passes have ended to let released pages go back.
    idle_passes: u32,
}

impl Cleanup {
    /// Runs one pass, which waits for the device only if it `blocks`. Adds its moves to `total`, also
    /// when it is stopped.
    pub(crate) fn pass<S: Storage>(
        &mut self,
        Swapper { core, swap, call }: Swapper<S>,
        limits: PassLimits,
        blocks: bool,
        total: &mut Pass,
    ) -> Step {
        if core.recordings > 0 {
            return Err(Error::Capturing.into());
        }
        if self.pools_left.is_empty() {
            core.events.emit(PoolKind::Device, || Event::Cleanup);
            headroom::give_up(core);
            self.pools_left = core.pools.kinds().collect();
        }
        driver::catch_up(core)?;
        let terms = Terms::moving(match self.idle_passes {
            _ if blocks => Patience::Wait,
            ..MOST_IDLE_PASSES => Patience::Later,
            _ => Patience::None,
        });
        // A pool that has finished is left alone, or it would start again while another carries on.
        while let Some(&kind) = self.pools_left.first() {
            let has_blocks =
                kind != PoolKind::Host && core.tallies.by_pool[kind as usize].count > 0;
            if total.moves > 0 && limits != PassLimits::NONE && has_blocks {
                // With less than a whole pass, a pool would take a large allocation to be immovable.
                return Ok(());
            }
            (call.moved_bytes, call.moves) = (0, 0);
            let pass = lend(core, call, kind, terms, |pool, host| pool.cleanup(limits, host));
            total.moved_bytes = total.moved_bytes.saturating_add(call.moved_bytes);
            total.moves += call.moves;
            let pass = pass?;
            self.idle_passes += u32::from(pass.is_none());
            if !pass.is_some_and(|pass| pass.finished) {
                return Ok(());
            }
            self.pools_left.remove(0);
        }
        (self.idle_passes, swap.traded_bytes, total.finished) = (0, 0, true);
        release_spare_rows(core, swap);
        Ok(())
    }
}

/// Shrinks the tables on the host, if they once held many more allocations than are left.
fn release_spare_rows<S: Storage>(core: &mut Core<S>, swap: &mut Swap<S>) {
    // The blocks of the host pool are pieces, which no record names.
    for kind in core.pools.kinds().filter(|&kind| kind != PoolKind::Host) {
        core.pools.of(kind).release_host_memory(|owner, block| {
            match swap.parked.get_mut(&Slot(owner)) {
                Some(parked) => parked.anchor = Some(block),
                None => core.table.record_mut(Slot(owner)).block = Some(block),
            }
        });
    }
    core.table.release_spare_rows();
    core.tallies.release_spare_rows();
    core.spare_handles = restow_handle::Spares::default();
}
