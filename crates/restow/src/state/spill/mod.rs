//! Allocations that leave the device and wait in host memory.
//!
//! | file | job |
//! |---|---|
//! | [`copies`], [`host_memory`] | the host memory that holds an allocation's bytes |
//! | [`carrying`], [`link`], [`queues`] | saving, evicting and fetching, and the submissions that do it |
//! | [`parking`] | trading whole pages through the host, so that whatever fits is placed |
//! | [`room`] | spilling cold allocations, so that more than fits is placed |
//! | [`operations`], [`operands`] | the operands that must be on the device together |
//! | [`ahead`] | copying before it is needed |
//! | [`history`], [`forecast`] | when each allocation will next be used |
//! | [`check`] | the invariants below |
//!
//! An allocation is *saved* while its host copy has the same bytes as its block. Only a saved one is
//! *evicted*, and it is then *parked*: its record names the host pool, and its stamps are its copy's.
//! So at every step its bytes are whole in the place that its record names.

mod ahead;
mod carrying;
mod check;
mod copies;
mod forecast;
mod history;
mod host_memory;
mod link;
mod operands;
mod operations;
mod parking;
mod queues;
mod room;

use alloc::boxed::Box;
use alloc::collections::BTreeMap;

use restow_pools::Fit;
use restow_storage::Storage;

use super::{Record, Slot, Stamps, flag};
use crate::PoolKind;
use copies::Copies;
pub(super) use copies::host_pool;
use forecast::Forecast;
use operations::Operations;
pub(crate) use queues::OwnQueues;

/// Where a parked allocation belongs.
#[derive(Clone, Copy, Debug)]
struct Parked {
    pool: PoolKind,
    fit: Fit,
    reason: Reason,
}

/// Why an allocation left the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reason {
    /// To make room. It comes back for an operation that needs it.
    Cold,
    /// For a trade or a sleep, after which all come back.
    Interlude,
}

pub(crate) struct Spill<S: Storage> {
    parked: BTreeMap<Slot, Parked>,
    /// The sizes of the parked allocations, by the pool that they left.
    pub(crate) parked_bytes: [u64; PoolKind::ALL.len()],
    copies: Copies,
    pub(crate) queues: Option<OwnQueues<S>>,
    pub(crate) operations: Operations,
    /// Made when the first allocation has to leave, so that a workload which fits pays nothing for it.
    forecast: Option<Box<Forecast>>,
    /// The bytes that have left since any were last saved ahead.
    left_since_saving: u64,
    /// A point after all work without a stream, unless more has been resolved since.
    fence: Stamps,
    pub(crate) is_past_fence: bool,
    /// Whether the next call with a queue has parked allocations to bring back, or a budget to meet.
    pub(crate) has_chores: bool,
    /// The bytes that were bound or guarded when a lowered budget could not be met, or else 0.
    fixed_when_over_budget: u64,
    /// Whether an allocation that had to leave found no room on the host, in the present call.
    pub(crate) host_is_full: bool,
    /// The bytes that were parked for trades since the last cleanup.
    pub(crate) traded_bytes: u64,
}

impl<S: Storage> Spill<S> {
    pub(super) fn new() -> Self {
        Self {
            parked: BTreeMap::new(),
            parked_bytes: Default::default(),
            copies: Copies::default(),
            queues: None,
            operations: Operations::default(),
            forecast: None,
            left_since_saving: 0,
            fence: Stamps::default(),
            is_past_fence: false,
            has_chores: false,
            fixed_when_over_budget: 0,
            host_is_full: false,
            traded_bytes: 0,
        }
    }

    /// Whether it must hear of each new allocation.
    #[inline]
    pub(crate) fn is_watching(&self) -> bool {
        self.forecast.is_some() || !self.operations.is_empty()
    }
}

impl Record {
    /// Whether it can leave the device with no copy.
    pub(crate) fn is_clean(&self) -> bool {
        self.has(flag::BLANK | flag::SAVED) && !self.has(flag::EXPOSED)
    }
}
