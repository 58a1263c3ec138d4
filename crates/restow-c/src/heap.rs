//! A manager whose allocations never move, for a program that launches its own work. It never waits.

use std::ops::Range;

use restow::{Config, Error, Handle, Layout, Manager, Request};
use restow_cuda::{CudaDevice, CudaStorage, PeerAccess, SpanMap};

use crate::failure::Result;
use crate::lanes::{LaneId, Lanes};

/// What PyTorch's allocator gives, so that libraries choose the same kernels. Every size is a multiple
/// of it, and so every address is.
pub(crate) const ALIGNMENT: u64 = 512;

/// An allocation of a heap.
pub(crate) struct Block {
    pub(crate) handle: Handle,
    pub(crate) address: u64,
    pub(crate) size: u64,
    pub(crate) lane: LaneId,
    /// The value of the lane's batch that it was allocated in.
    batch: u64,
}

impl Block {
    #[inline]
    pub(crate) fn addresses(&self) -> Range<u64> {
        self.address..self.address + self.size
    }
}

/// Who keeps a heap within its budget.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Keeper {
    Manager,
    /// Once pieces can sleep, the manager would count memory that they do not have.
    Storage,
    Pager,
}

pub(crate) struct Heap {
    pub(crate) manager: Manager<CudaStorage>,
    pub(crate) lanes: Lanes,
    /// These two are `None` for a heap of plain pages, which every device can reach.
    pub(crate) peers: Option<PeerAccess>,
    pub(crate) map: Option<SpanMap>,
    pub(crate) budget: u64,
}

impl Heap {
    /// A storage without spans gets pages. Those never move either, since the manager is given no queue.
    pub(crate) fn new(device: &CudaDevice, storage: CudaStorage) -> Result<Self> {
        let (peers, map) = (storage.peer_access(), storage.span_map());
        let layout = if map.is_some() { Layout::Stable } else { Layout::Compact };
        let manager = Manager::new(storage, Config::new().layout(layout))?;
        Ok(Self { manager, lanes: Lanes::new(device), peers, map, budget: u64::MAX })
    }

    #[inline]
    pub(crate) fn allocate(&mut self, id: LaneId, size: u64, is_snug: bool) -> Result<Block> {
        let (manager, lane) = (&self.manager, self.lanes.get(id));
        let request = Request::new(size).snug(is_snug);
        let batch = lane.batch(manager)?;
        let ((handle, place), batch) = (manager.reserve_in(batch, request)?, batch.value());
        let address = place.address.ok_or_else(|| Error::Invalid("a CUDA page has no address"))?;
        lane.allocations += 1;
        Ok(Block { handle, address, size, lane: id, batch })
    }

    /// Fails only on a device that is lost, where no work is left to wait for.
    #[inline]
    pub(crate) fn free(&mut self, block: &Block) -> Result {
        self.lanes.free(&self.manager, block.lane, (&block.handle, block.size), block.batch)
    }

    pub(crate) fn set_budget(&mut self, bytes: u64, keeper: Keeper) -> Result {
        self.budget = bytes;
        let given_to = |it| Some(bytes).filter(|&bytes| bytes < u64::MAX && keeper == it);
        self.map
            .iter()
            .for_each(|map| map.set_limit(given_to(Keeper::Storage).unwrap_or(u64::MAX)));
        Ok(self.manager.set_budget(given_to(Keeper::Manager))?)
    }

    pub(crate) fn reserved_bytes(&self) -> u64 {
        self.map.as_ref().map_or_else(|| self.manager.report().reserved_bytes, SpanMap::bytes)
    }
}
