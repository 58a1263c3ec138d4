//! One device's allocations, and all that is done to them under its lock. Nothing here waits for the
//! device: [`waiting`](crate::waiting) does that, with no lock held.

use std::ffi::c_void;

use hashbrown::HashMap;
use restow_cuda::{CudaDevice, SpanMap};

use crate::failure::{Result, Status};
use crate::fences::Fences;
use crate::heap::{ALIGNMENT, Block, Heap};
use crate::held::{Held, Use};
use crate::journal::Journal;
use crate::lanes::LaneId;
use crate::segments::{ListedSegments, Placed, Segments};
use crate::spares::Spares;
use crate::statistics::Statistics;
use crate::stream_name::StreamName;

/// A request sets a fence if another lane has freed this much since the last one.
const BYTES_WORTH_A_FENCE: u64 = 1 << 20;
/// A free sets a fence at once if its lane has freed this much, because a later fence would also cover
/// whatever long kernel the program launches next. A fence costs about a microsecond, and a kernel that
/// touches this much memory takes over ten.
const PROMPT_FENCE_BYTES: u64 = 32 << 20;
/// That amount is at most this fraction of the budget, and at least this fraction of the live bytes.
const PROMPT_FENCE_BUDGET_FRACTION: u64 = 16;
const PROMPT_FENCE_LIVE_FRACTION: u64 = 128;

/// A row of [`Device::heaps`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Device,
    Host,
}

struct Allocation {
    block: Block,
    side: Side,
    requested: u64,
    stream: StreamName,
    other_uses: Vec<Use>,
}

pub(crate) struct Device {
    pub(crate) index: usize,
    pub(crate) cuda: CudaDevice,
    /// The device's own memory and then, once overflow has been allowed, the host's.
    heaps: Vec<Heap>,
    allocations: HashMap<u64, Allocation>,
    /// Of the device's own heap. There are none while a journal is kept, which must show every free.
    spares: Spares,
    held: Held,
    pub(crate) fences: Fences,
    /// The devices that have been allowed to use the allocations.
    pub(crate) peers: Vec<usize>,
    statistics: Statistics,
    journal: Journal,
    pub(crate) listed: ListedSegments,
}

impl Device {
    pub(crate) fn open(index: usize) -> Result<Self> {
        let cuda = CudaDevice::open(index)?;
        let own = Heap::new(&cuda, cuda.storage())?;
        if own.map.is_none() {
            return Err(Status::Unsupported.because(format_args!(
                "device {index} ({}) has no virtual memory, which stable addresses need: run without restow there",
                cuda.name()
            )));
        }
        cuda.postpone_waiting_frees();
        let mut fences = Fences::default();
        fences.cover(index);
        let (allocations, spares, held, peers, statistics, journal, listed) = Default::default();
        let heaps = vec![own];
        Ok(Self {
            index,
            cuda,
            heaps,
            allocations,
            spares,
            held,
            fences,
            peers,
            statistics,
            journal,
            listed,
        })
    }

    /// Returns the new allocation's address.
    ///
    /// # Safety
    /// If a capture may be under way, the stream exists.
    #[inline]
    pub(crate) unsafe fn allocate(
        &mut self,
        side: Side,
        stream: StreamName,
        requested: u64,
    ) -> Result<u64> {
        let size = requested.checked_next_multiple_of(ALIGNMENT).unwrap_or(u64::MAX);
        let Heap { manager, lanes, .. } = &mut self.heaps[side as usize];
        // SAFETY: the caller vouches for the stream.
        let lane = unsafe { lanes.for_request(manager, stream) }?;
        let spare = if side == Side::Device { self.spares.take(lane, size) } else { None };
        let block = match spare {
            Some(spare) => spare,
            None => self.allocate_anew(side, lane, size)?,
        };
        let address = block.address;
        let allocation = Allocation { block, side, requested, stream, other_uses: Vec::new() };
        self.allocations.insert(address, allocation);
        self.statistics.add(requested, size, side == Side::Host);
        self.listed.note_allocation_at(address);
        Ok(address)
    }

    #[inline(never)]
    fn allocate_anew(&mut self, side: Side, lane: LaneId, size: u64) -> Result<Block> {
        if self.heap(side).lanes.others_hold_back(lane, BYTES_WORTH_A_FENCE) {
            self.close_lanes()?;
        }
        if self.fences.are_pending() || self.held.follows_a_stream() {
            self.catch_up()?;
        }
        self.heap(side).allocate(lane, size)
    }

    /// `None`, here and below, if the address is not one of this device's allocations.
    #[inline]
    pub(crate) fn free(&mut self, address: u64) -> Option<Result> {
        let Allocation { block, side, requested, other_uses, .. } =
            self.allocations.remove(&address)?;
        self.statistics.remove(requested, block.size, side == Side::Host);
        self.listed.note_allocation_at(address);
        let is_spare = side == Side::Device
            && Spares::suits(&block)
            && other_uses.is_empty()
            && !self.journal.is_kept()
            && self.heap(side).lanes.capture_around(block.lane).is_none();
        if !is_spare {
            return Some(self.give_back(side, block, &other_uses));
        }
        self.spares.add(block);
        Some(self.give_back_spares(Spares::take_excess))
    }

    #[inline(never)]
    fn give_back(&mut self, side: Side, block: Block, other_uses: &[Use]) -> Result {
        self.heap(side).free(&block)?;
        other_uses.iter().for_each(|&used| self.held.hold(&block.handle, used, &mut self.fences));
        let lane = block.lane;
        drop(block);
        let least = self.statistics.allocated_bytes.now / PROMPT_FENCE_LIVE_FRACTION;
        let heap = self.heap(side);
        let most = heap.budget / PROMPT_FENCE_BUDGET_FRACTION;
        if heap.lanes.holds_back(lane, PROMPT_FENCE_BYTES.min(most).max(least)) {
            self.close_lanes()?;
        }
        if self.fences.is_requested() {
            // The fence stays requested, and the next request reports the failure.
            _ = self.catch_up();
        }
        Ok(())
    }

    #[inline]
    fn give_back_spares(&mut self, take: impl Fn(&mut Spares) -> Option<Block>) -> Result {
        while let Some(block) = take(&mut self.spares) {
            self.give_back(Side::Device, block, &[])?;
        }
        Ok(())
    }

    fn close_lanes(&mut self) -> Result {
        self.heaps.iter_mut().try_for_each(|heap| heap.lanes.close(&heap.manager, &mut self.fences))
    }

    /// Requests a fence for all that has been freed so far, and returns the number of the last fence.
    pub(crate) fn fence_all_frees(&mut self) -> Result<u64> {
        self.give_back_spares(Spares::take_oldest)?;
        self.close_lanes()?;
        Ok(self.fences.last())
    }

    /// Passes on the memory whose work has finished, and returns the last fence that has passed.
    pub(crate) fn catch_up(&mut self) -> Result<u64> {
        let passed = self.fences.poll()?;
        self.heaps.iter_mut().for_each(|heap| heap.lanes.catch_up(passed));
        self.held.catch_up(passed)?;
        Ok(passed)
    }

    pub(crate) fn note_use(&mut self, address: u64, used: Use) -> Option<()> {
        let Allocation { stream, other_uses, .. } = self.allocations.get_mut(&address)?;
        if used.stream != *stream && !other_uses.contains(&used) {
            other_uses.push(used);
            self.fences.cover(used.stream.device);
        }
        Some(())
    }

    /// The allocation's size, and its heap.
    pub(crate) fn find(&self, address: u64) -> Option<(u64, &Heap)> {
        let Allocation { block, side, .. } = self.allocations.get(&address)?;
        Some((block.size, &self.heaps[*side as usize]))
    }

    /// Whether a stream has or uses a live allocation.
    pub(crate) fn is_used_by(&self, stream: StreamName) -> bool {
        let mut all = self.allocations.values();
        all.any(|it| it.stream == stream || it.other_uses.iter().any(|it| it.stream == stream))
    }

    /// Keeps a later stream with the same handle from taking over the memory that this one freed.
    pub(crate) fn forget_stream(&mut self, stream: *mut c_void) {
        let name = StreamName::new(self.index, stream);
        self.heaps.iter_mut().for_each(|heap| heap.lanes.forget(name));
    }

    /// Whether the budget of a side would allow a request, if all that is not live were given back.
    pub(crate) fn budget_allows(&self, side: Side, size: u64) -> bool {
        let Statistics { allocated_bytes, overflow_bytes, .. } = self.statistics;
        let (all, on_host) = (allocated_bytes.now, overflow_bytes.now);
        let live = if side == Side::Host { on_host } else { all - on_host };
        let heap = &self.heaps[side as usize];
        // Memory that is already held may be reused above a budget that has been lowered.
        live.saturating_add(size) <= heap.budget.max(heap.reserved_bytes())
    }

    /// Returns to the driver what holds no allocation and no unfinished work. True if that is all of the
    /// memory that holds no allocation.
    pub(crate) fn trim(&mut self) -> Result<bool> {
        self.heaps.iter().try_for_each(|heap| heap.manager.trim())?;
        let has_idle_memory = |heap: &Heap| match &heap.map {
            Some(map) => Segments::has_idle_piece(map, self.placed()),
            None => heap.reserved_bytes() > 0,
        };
        Ok(!self.fences.are_pending() || !self.heaps.iter().any(has_idle_memory))
    }

    /// Sets the budget of a side, and says whether more than that is held.
    pub(crate) fn set_budget(&mut self, side: Side, bytes: u64) -> Result<bool> {
        if side as usize == self.heaps.len() {
            let heap = Heap::new(&self.cuda, self.cuda.storage_on_host())?;
            heap.peers
                .iter()
                .try_for_each(|it| self.peers.iter().try_for_each(|&peer| it.allow(peer)))?;
            self.heaps.push(heap);
        }
        self.heap(side).set_budget(bytes)?;
        Ok(self.heap(side).reserved_bytes() > bytes)
    }

    /// The most host memory that requests may take when the device is full.
    pub(crate) fn overflow_cap(&self) -> u64 {
        self.heaps.get(Side::Host as usize).map_or(0, |heap| heap.budget)
    }

    pub(crate) fn allow_peer(&mut self, peer: usize) -> Result {
        if peer != self.index && !self.peers.contains(&peer) {
            self.heaps.iter().flat_map(|heap| &heap.peers).try_for_each(|it| it.allow(peer))?;
            self.peers.push(peer);
            self.fences.cover(peer);
        }
        Ok(())
    }

    pub(crate) fn statistics(&mut self) -> &mut Statistics {
        let Heap { manager, map, .. } = &self.heaps[Side::Device as usize];
        let peak = map.as_ref().map_or(0, |map| map.take_peak_bytes());
        self.statistics.update(&manager.report(), peak);
        &mut self.statistics
    }

    pub(crate) fn record(&mut self, path: Option<&str>) -> Result {
        self.give_back_spares(Spares::take_oldest)?;
        self.journal.replace(&self.heaps[Side::Device as usize].manager, path)
    }

    /// The live allocations, in no order.
    pub(crate) fn placed(&self) -> impl Iterator<Item = Placed> {
        self.allocations.values().map(|Allocation { block, requested, stream, .. }| Placed {
            addresses: block.address..block.address + block.size,
            requested: *requested,
            stream: stream.handle(),
        })
    }

    pub(crate) fn segments(&self) -> Segments {
        Segments::of(&self.span_maps(), self.placed())
    }

    pub(crate) fn span_maps(&self) -> Vec<SpanMap> {
        self.heaps.iter().filter_map(|heap| heap.map.clone()).collect()
    }

    #[inline]
    fn heap(&mut self, side: Side) -> &mut Heap {
        &mut self.heaps[side as usize]
    }
}
