//! Host copies: the host memory that holds an allocation's bytes.
//!
//! A copy is a list of pieces, so the host pool never has to move anything to use all of its cap.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;

use hashbrown::HashMap;
use restow_pools::{BlockId, Layout, Pool};
use restow_storage::{Limits, StorageError};

use crate::state::{Slot, Stamps};

/// Pinning host memory takes about 0.6 s a GiB, so one page keeps a call waiting for 0.15 s.
const LARGEST_PAGE: u64 = 256 << 20;
/// Pages are slow to get, so the pool asks for them well ahead of its need.
const SLACK: f64 = 0.25;

#[derive(Debug, Default)]
pub(super) struct HostCopy {
    /// Each with the bytes that it holds, which may be fewer than its block has.
    pub(super) pieces: Vec<(BlockId, u64)>,
    /// The copies that touch it, while its allocation is on the device.
    pub(super) stamps: Stamps,
}

#[derive(Debug, Default)]
pub(super) struct Copies {
    pub(super) all: HashMap<Slot, HostCopy>,
    /// Those that can be dropped for room, because their allocations are on the device.
    pub(super) spare: BTreeSet<Slot>,
}

impl Copies {
    pub(super) fn stamps_mut(&mut self, slot: Slot) -> &mut Stamps {
        &mut self.all.get_mut(&slot).expect("the allocation has a host copy").stamps
    }
}

pub(crate) fn host_pool(limits: &Limits) -> Result<Pool, StorageError> {
    let mut limits = limits.clone();
    limits.max_page_size = limits.max_page_size.min(LARGEST_PAGE.max(limits.min_page_size));
    let layout = if limits.plain_readback { Layout::Compact } else { Layout::Exclusive };
    let mut pool = Pool::new(layout, &limits)?;
    pool.set_slack(SLACK);
    Ok(pool)
}
