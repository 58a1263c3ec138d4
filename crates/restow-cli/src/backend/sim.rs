//! Replays on the simulated back end, for the commands that need no device.

use std::ops::Range;

use restow::Manager;
use restow::storage::paging::UnpinnedSlab;
use restow::storage::sim::{SimPaging, SimStorage};
use restow::storage::{Limits, Probe, StorageError};
use restow_trace::{Outcome, Replay, ReplayError, ReplayPager};

use super::pager::{Caps, Driver, Platform, Setup};
use crate::args::Policy;
use crate::failure::Failure;

pub(crate) fn limits(block_size: Option<u64>) -> Limits {
    let mut limits = SimStorage::default_limits();
    if let Some(size) = block_size {
        limits.min_page_size = size;
        limits.arena.iter_mut().for_each(|arena| arena.block_size = size);
    }
    limits
}

pub(crate) fn storage(limits: &Limits, policy: &Policy) -> SimStorage {
    SimStorage::with_limits(limits.clone()).with_contents(policy.contents.into())
}

/// The inner error is the workload's, and the outer says that no manager could be made.
pub(crate) fn replay(
    replay: Replay<'_, SimStorage>,
    storage: SimStorage,
    Setup { config, paging }: Setup,
) -> Result<Result<Outcome, ReplayError>, Failure> {
    let storage = paging.iter().fold(storage, |storage, caps| storage.for_paging(caps.device));
    let [mut queue, fetch, copy_out] = [(); 3].map(|()| storage.queue());
    let replay = paging.map(opener_of_pager(&storage)).into_iter().fold(replay, Replay::pager);
    let mut manager = Manager::new(storage, config).map_err(Failure::input)?;
    if manager.report().host_cap.is_some() {
        manager = manager.with_spill_queues(fetch, copy_out)?;
    }
    Ok(replay.run(&manager, &mut queue))
}

pub(crate) fn opener_of_pager(
    storage: &SimStorage,
) -> impl FnOnce(Caps) -> Box<dyn ReplayPager> + use<> {
    let (platform, paging) =
        (Simulated { probe: storage.probe(), slabs: Vec::new() }, storage.paging());
    |caps| Box::new(Driver::new(platform, paging, caps))
}

struct Simulated {
    probe: Probe,
    slabs: Vec<UnpinnedSlab>,
}

// SAFETY: each slab is new memory that lasts until the drop, and the simulated device needs no pinning.
unsafe impl Platform for Simulated {
    type Paging = SimPaging;

    fn pin(&mut self, size: u64) -> Result<Range<u64>, StorageError> {
        Ok(self.slabs.push_mut(UnpinnedSlab::new(size)?).addresses())
    }

    fn peak_bytes(&self) -> u64 {
        self.probe.usage().peak_bytes
    }

    fn note_write(&self, paging: &SimPaging, addresses: Range<u64>) {
        paging.note_write(addresses);
    }
}
