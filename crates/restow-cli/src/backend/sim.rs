//! Replays on the simulated back end, for the commands that need no device.

use restow::storage::Limits;
use restow::storage::sim::SimStorage;
use restow::{Config, Manager};
use restow_trace::{Outcome, Replay, ReplayError};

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
    config: Config,
) -> Result<Result<Outcome, ReplayError>, Failure> {
    let [mut queue, fetch, copy_out] = [(); 3].map(|()| storage.queue());
    let mut manager = Manager::new(storage, config).map_err(Failure::input)?;
    if manager.report().host_cap.is_some() {
        manager = manager.with_spill_queues(fetch, copy_out)?;
    }
    Ok(replay.run(&manager, &mut queue))
}
