//! The figures of a refusal, and the freed bytes that work still holds.

use alloc::boxed::Box;
use alloc::vec::Vec;

use restow_storage::Storage;

use super::State;
use crate::call::Call;
use crate::pool_kind::Cap;
use crate::records::{Core, RESERVE, Stamps, Status, StreamId, flag};
use crate::{Error, Layout, PoolKind, Shortage};

/// How many holders an error names.
const LARGEST_HOLDERS: usize = 5;

/// The freed bytes under the same cap as `pool` that work still holds: any, or one stream's.
pub(crate) fn pending_bytes<S: Storage>(
    core: &Core<S>,
    freed: &[(u64, Stamps)],
    stream: Option<StreamId>,
) -> u64 {
    let holds = |stamps: &Stamps| {
        let mut own =
            stamps.uses().filter(|point| stream.is_none_or(|stream| stream == point.stream));
        own.any(|point| core.streams.status(point) != Status::Passed)
    };
    freed.iter().filter(|(_, stamps)| holds(stamps)).map(|(size, _)| size).sum()
}

/// The refusal of `asked` bytes of `pool`. It takes time in proportion to the pending frees and to what
/// is in use, but not to what is live.
pub(crate) fn full<S: Storage>(
    state: &mut State<S>,
    call: &Call<S>,
    pool: PoolKind,
    asked: u64,
) -> Error {
    let freed = state.core.pending_frees(pool);
    let (core, cap) = (&state.core, pool.cap() as usize);
    let mut in_use: Vec<_> = core.streams.touched_by_open_batches().collect();
    in_use.retain(|&slot| core.streams.any_open(core.table.stamps(slot)));
    in_use.extend(core.operations.all_kept(&core.table));
    in_use.sort_unstable();
    in_use.dedup();
    let in_use = in_use.into_iter().map(|slot| core.table.record(slot)).filter(|record| {
        record.pool.cap() == pool.cap() && !record.has(flag::FREED) && !record.is_fixed()
    });
    let reserves = match core.config.layout {
        _ if pool.cap() != Cap::Budget => 0,
        Layout::Arena => core.pools.device().arenas().max(1),
        layout => u64::from(layout == Layout::Compact && core.config.may_trade()),
    };
    let live = core.tallies.by_cap[cap];
    Error::Full(Box::new(Shortage {
        pool,
        asked,
        live: live.bytes,
        reserved: core.pages.account(pool).reserved,
        pinned: core.tallies.fixed[cap] + in_use.map(|record| record.size).sum::<u64>(),
        pending: pending_bytes(core, &freed, None),
        budget: core.pages.account(pool).cap,
        reserve: reserves * RESERVE,
        parked: if pool.is_staging() { 0 } else { core.tallies.parked() },
        host_cap: core.config.spill,
        host_reserved: core.pages.account(PoolKind::Host).reserved,
        host_is_full: call.host_is_full && !pool.is_staging(),
        new_pages_forbidden: core.pages_forbidden > 0,
        holders: core.tallies.labels[cap].largest(LARGEST_HOLDERS, live),
    }))
}
