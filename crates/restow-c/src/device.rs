//! One device's allocations, and all that is done to them under its lock. Nothing here waits for the
//! device: [`waiting`](crate::waiting) does that, with no lock held.

use std::ffi::c_void;
use std::ops::Range;

use hashbrown::HashMap;
use restow::Bytes;
use restow::storage::paging::standard_piece;
use restow_cuda::{CudaDevice, CudaStorage, SpanMap};
use restow_pager::SetAside;
use restow_watch::captures;

use crate::failure::{Result, Status};
use crate::fences::Fences;
use crate::heap::{ALIGNMENT, Block, Heap, Keeper};
use crate::held::{Held, Use};
use crate::journal::Journal;
use crate::lanes::LaneId;
use crate::paging::books::{self, Books};
use crate::paging::paged::{self, Paged};
use crate::paging::tables;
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
/// A lane needs no fence to reuse its own memory. So while it is the only one, it holds back this fraction
/// of the room. A stream that comes later can then wait in vain only for the last bytes of the room.
const LONE_LANE_ROOM_FRACTION: u64 = 128;
/// The free of a block this large always sets a fence, since other processes may have most of the room.
const ALWAYS_FENCED_BYTES: u64 = 256 << 20;
/// A lone lane asks the driver about its fences only once in this many requests, or when one is refused.
const LONE_LANE_POLL_PERIOD: u32 = 32;

/// The function of `restow_on_pressure` is called once all but this fraction of the room is live.
const PRESSURE_FRACTION: u64 = 8;

/// What an allocation is listed under. For memory that is lent to a pool this is not its address, since
/// the pool's first block has that address too, and must not be taken for an allocation of restow's.
#[inline]
pub(crate) fn key_of(stream: StreamName, address: u64) -> u64 {
    address + u64::from(stream.is_for_pools)
}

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
    /// How many allocations came before it, and the [era](captures::era) in which it was made.
    serial: u64,
    era: u64,
}

pub(crate) struct Device {
    pub(crate) index: usize,
    pub(crate) cuda: CudaDevice,
    /// The device's own memory and then, once overflow has been allowed, the host's.
    heaps: Vec<Heap>,
    allocations: HashMap<u64, Allocation>,
    /// Of the device's own heap. There are none while a journal is kept, which must show every free.
    spares: Spares,
    set_aside: SetAside<Block>,
    held: Held,
    pub(crate) fences: Fences,
    requests_since_poll: u32,
    /// The devices that have been allowed to use the allocations.
    pub(crate) peers: Vec<usize>,
    statistics: Statistics,
    lent_bytes: u64,
    pub(crate) journal: Journal,
    pub(crate) listed: ListedSegments,
    pub(crate) paging: Books,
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
        Ok(Self {
            index,
            cuda,
            heaps: vec![own],
            allocations: HashMap::new(),
            spares: Spares::default(),
            set_aside: SetAside::default(),
            held: Held::default(),
            fences,
            requests_since_poll: 0,
            peers: Vec::new(),
            statistics: Statistics::default(),
            lent_bytes: 0,
            journal: Journal::default(),
            listed: ListedSegments::default(),
            paging: Books::default(),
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
        is_snug: bool,
    ) -> Result<u64> {
        // Both are powers of two, and a mask is far cheaper than a division.
        let mask = self.paging.granule.max(ALIGNMENT) - 1;
        let size = requested.checked_add(mask).map_or(u64::MAX, |size| size & !mask);
        let Heap { manager, lanes, .. } = &mut self.heaps[side as usize];
        // SAFETY: the caller vouches for the stream.
        let lane = unsafe { lanes.for_request(manager, stream) }?;
        lanes.get(lane).end_last_frees(&mut self.fences);
        if side == Side::Device {
            self.paging.end_last_frees(lane);
        }
        let spare = if side == Side::Device { self.spares.take(lane, size) } else { None };
        let block = match spare {
            Some(spare) => spare,
            None => self.allocate_anew(side, (stream, lane), size, is_snug)?,
        };
        let address = block.address;
        let serial = match stream.is_for_pools {
            true => self.note_loan(size),
            false => self.statistics.add(requested, size, side == Side::Host),
        };
        if side == Side::Device {
            self.paging.note_allocation(block.addresses());
            self.journal.note_allocation(&block);
        }
        let (other_uses, era) = (Vec::new(), captures::era());
        self.allocations.insert(
            key_of(stream, address),
            Allocation { block, side, requested, stream, other_uses, serial, era },
        );
        self.listed.note_allocation_at(address);
        Ok(address)
    }

    /// Counts memory that is lent to a pool, whose owner counts its own allocations. Returns a serial.
    #[cold]
    fn note_loan(&mut self, size: u64) -> u64 {
        self.lent_bytes += size;
        self.listed.note_loans();
        self.statistics.count()
    }

    /// The bytes of the allocations, and of what is lent to pools.
    fn live_bytes(&self) -> u64 {
        self.statistics.allocated_bytes.now + self.lent_bytes
    }

    #[inline]
    fn allocate_anew(
        &mut self,
        side: Side,
        (stream, lane): (StreamName, LaneId),
        size: u64,
        is_snug: bool,
    ) -> Result<Block> {
        if self.paging.cap > 0 || self.paging.paged().is_some() {
            self.admit_with_overflow(side, size)?;
        }
        self.heaps[side as usize].lanes.end_last_frees(&mut self.fences, |lane| {
            if side == Side::Device {
                self.paging.end_last_frees(lane);
            }
        });
        self.give_back_spares(Spares::take_large)?;
        if self.heap(side).lanes.others_hold_back(lane, BYTES_WORTH_A_FENCE) {
            self.close_lanes()?;
        }
        self.requests_since_poll = self.requests_since_poll.saturating_add(1);
        let is_due =
            || self.requests_since_poll >= LONE_LANE_POLL_PERIOD || !self.has_a_lone_lane(side);
        if (self.fences.are_pending() && is_due()) || self.held.follows_a_stream() {
            self.catch_up()?;
        }
        let is_snug = is_snug && self.may_wait_for_better_pieces();
        let placed = match self.paging.paged().filter(|_| side == Side::Device) {
            // A journal would show the blocks that are set aside, and a graph would keep them.
            Some(paged) if !self.journal.is_kept() && !captures::may_be_under_way() => {
                self.allocate_in_present_pieces(paged, lane, size)
            }
            _ => self.heap(side).allocate(lane, size, is_snug),
        };
        let heap = self.heap(side);
        let block = placed.or_else(|failure| {
            // As under PyTorch, a stream may take what its own graphs have freed.
            let other = heap.lanes.lane_for_captures(stream).filter(|&other| other != lane);
            other.and_then(|other| heap.allocate(other, size, is_snug).ok()).ok_or(failure)
        })?;
        tables::note_addresses(block.addresses());
        Ok(block)
    }

    /// Passes over the holes of pieces that are on the host.
    #[inline(never)]
    fn allocate_in_present_pieces(
        &mut self,
        paged: &Paged,
        lane: LaneId,
        size: u64,
    ) -> Result<Block> {
        let returned = self.set_aside.take_returned(&paged.pager);
        returned.into_iter().try_for_each(|block| self.give_back(Side::Device, block, &[]))?;
        let heap = &mut self.heaps[Side::Device as usize];
        let allocate = || heap.allocate(lane, size, false).map(|block| (block.addresses(), block));
        Ok(self.set_aside.place(&paged.pager, allocate)?.1)
    }

    /// Frees all that the program has freed or never had, and that the manager takes for live.
    fn give_back_unused_blocks(&mut self) -> Result {
        let set_aside = self.set_aside.take_all();
        set_aside.into_iter().try_for_each(|block| self.give_back(Side::Device, block, &[]))?;
        self.give_back_spares(Spares::take_oldest)
    }

    /// A wait would ruin a capture, and a pager can send the stranded part of a piece away.
    #[inline]
    fn may_wait_for_better_pieces(&self) -> bool {
        !self.fences.is_stalled() && self.paging.paged().is_none() && !captures::may_be_under_way()
    }

    /// Refuses a request that would take the overflow past its cap, or that paging cannot help.
    fn admit_with_overflow(&mut self, side: Side, size: u64) -> Result {
        let live = self.live_bytes().saturating_add(size);
        let Some(paged) = self.paging.paged() else {
            if live > self.room() - self.room() / PRESSURE_FRACTION {
                books::tell_of_pressure();
            }
            return Ok(());
        };
        let limit = paged.pager.limit();
        if live <= limit.saturating_add(self.paging.cap)
            && (side == Side::Host || size <= self.room())
        {
            return Ok(());
        }
        Err(Status::OutOfMemory.because(format_args!(
            "out of device memory: asked for {} with {} live, and the device holds {}",
            Bytes(size),
            Bytes(self.live_bytes()),
            Bytes(limit)
        )))
    }

    /// The most device memory that could be held.
    pub(crate) fn room(&self) -> u64 {
        self.heaps[Side::Device as usize].budget.min(self.cuda.capacity())
    }

    /// The device's pager, which is made if there is none.
    pub(crate) fn pager(&mut self) -> Result<&'static Paged> {
        let own = || {
            let mut own: Vec<_> =
                self.allocations.values().filter(|it| it.side == Side::Device).collect();
            own.sort_unstable_by_key(|it| it.serial);
            own.into_iter().map(|it| it.block.addresses()).collect()
        };
        let map = &self.span_maps()[Side::Device as usize];
        let paged = self.paging.pager((self.index, &self.cuda), map, own)?;
        self.set_budget(self.heaps[Side::Device as usize].budget).map(|()| paged)
    }

    /// Lets the pager evict. The watcher reports every launch by now, and all earlier work has finished.
    pub(crate) fn start_paging(&mut self) -> Result {
        let budget = self.heap(Side::Device).budget;
        self.paging.start(budget)?;
        self.set_budget(budget)
    }

    /// The allocation or loan that an address lies in. It searches them all, unless that is the start.
    pub(crate) fn around(&self, address: u64) -> Option<(Range<u64>, &Heap)> {
        let search =
            || self.allocations.values().find(|it| it.block.addresses().contains(&address));
        let Allocation { block, side, .. } = self.allocations.get(&address).or_else(search)?;
        Some((block.addresses(), &self.heaps[*side as usize]))
    }

    /// Whether an address lies in an allocation or loan that a pager would know of.
    pub(crate) fn has_in_own_heap(&self, address: u64) -> bool {
        let own = &self.heaps[Side::Device as usize];
        self.around(address).is_some_and(|(_, heap)| std::ptr::eq(heap, own))
    }

    /// `None`, here and below, if the address is not one of this device's allocations.
    #[inline]
    pub(crate) fn free(&mut self, address: u64) -> Option<Result> {
        let Allocation { block, side, requested, stream, mut other_uses, era, .. } =
            self.allocations.remove(&address)?;
        if stream.is_for_pools {
            self.lent_bytes -= block.size;
            self.listed.note_loans();
            other_uses.push(Use { stream, stream_lasts: false });
        } else {
            self.statistics.remove(requested, block.size, side == Side::Host);
        }
        self.listed.note_allocation_at(address);
        self.journal.note_free(address);
        let lanes = &mut self.heaps[side as usize].lanes;
        // The default stream allocates all the time, so no graph can count on its freed memory.
        let may_be_captured = era != captures::era() && !stream.handle().is_null();
        lanes.get(block.lane).last_frees.add(may_be_captured);
        let graphs = lanes.graphs_using(block.lane).cloned();
        let is_spare = side == Side::Device
            && Spares::suits(block.size)
            && other_uses.is_empty()
            && graphs.is_none()
            && !self.journal.is_kept();
        let graphs = graphs.filter(|_| side == Side::Device);
        self.paging.note_free(block.addresses(), block.lane, graphs, &mut self.fences);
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
        let (lane, bytes) = (block.lane, self.most_without_a_fence(side, block.size));
        drop(block);
        if self.heap(side).lanes.holds_back(lane, bytes) {
            self.close_lanes()?;
        }
        if self.fences.is_requested() {
            // The fence stays requested, and the next request reports the failure.
            _ = self.catch_up();
        }
        Ok(())
    }

    /// How much a lane may have freed before it sets a fence, when it has just freed a block of `size`.
    #[inline]
    fn most_without_a_fence(&self, side: Side, size: u64) -> u64 {
        let least = match self.has_a_lone_lane(side) {
            _ if size >= ALWAYS_FENCED_BYTES => 0,
            true => self.room() / LONE_LANE_ROOM_FRACTION,
            false => self.statistics.allocated_bytes.now / PROMPT_FENCE_LIVE_FRACTION,
        };
        let most = self.heaps[side as usize].budget / PROMPT_FENCE_BUDGET_FRACTION;
        PROMPT_FENCE_BYTES.min(most).max(least)
    }

    /// Whether nobody wants a side's freed memory so far but the lane that freed it.
    #[inline]
    fn has_a_lone_lane(&self, side: Side) -> bool {
        side == Side::Device && self.heaps[side as usize].lanes.are_one() && self.held.is_empty()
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

    /// Ends all [last frees](crate::last_frees), because their memory is needed.
    pub(crate) fn give_up_last_frees(&mut self) {
        self.paging.end_all_last_frees();
        self.heaps.iter_mut().for_each(|heap| heap.lanes.give_up_last_frees());
    }

    /// Whether the device's own heap could surely grow for a request of this size.
    pub(crate) fn can_grow_by(&self, size: u64) -> Result<bool> {
        // Growth is in whole pieces, so it may exceed the request by the largest of them.
        let size = size.saturating_add(standard_piece(u64::MAX));
        let own = &self.heaps[Side::Device as usize];
        let is_allowed = own.reserved_bytes().saturating_add(size) <= own.budget;
        Ok(is_allowed && self.paging.paged().is_none() && size <= self.cuda.free_bytes()?)
    }

    /// Requests a fence for all that has been freed so far, and returns the number of the last fence.
    pub(crate) fn fence_all_frees(&mut self) -> Result<u64> {
        self.give_back_unused_blocks()?;
        self.close_lanes()?;
        Ok(self.fences.last())
    }

    /// Passes on the memory whose work has finished, and returns the last fence that has passed.
    pub(crate) fn catch_up(&mut self) -> Result<u64> {
        self.requests_since_poll = 0;
        let passed = self.fences.poll()?;
        self.paging.catch_up(passed);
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

    pub(crate) fn size_of(&self, address: u64) -> Option<u64> {
        Some(self.allocations.get(&address)?.block.size)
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
        let (all, on_host) = (self.live_bytes(), self.statistics.overflow_bytes.now);
        let asleep = paged::of(self.index).map_or(0, |it| it.pager.figures().vacant);
        let live =
            if side == Side::Host { on_host } else { (all - on_host).saturating_sub(asleep) };
        let heap = &self.heaps[side as usize];
        // Memory that is already held may be reused above a budget that has been lowered. Under a pager,
        // what is freed is no reason to refuse a request.
        (side == Side::Host || self.paging.paged().is_none())
            && live.saturating_add(size) <= heap.budget.max(heap.reserved_bytes())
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

    pub(crate) fn set_budget(&mut self, bytes: u64) -> Result {
        let keeper = match self.paging.paged() {
            Some(_) => Keeper::Pager,
            None if self.paging.has_pager() => Keeper::Storage,
            None => Keeper::Manager,
        };
        self.heap(Side::Device).set_budget(bytes, keeper)
    }

    /// Sets the cap on host memory. What cannot be paged lies in a heap of its own.
    pub(crate) fn set_overflow(&mut self, bytes: u64, is_watched: bool) -> Result {
        if self.heaps.len() == Side::Host as usize {
            self.heaps.push(self.new_heap(self.cuda.storage_on_host())?);
        }
        self.paging.allow(bytes, is_watched);
        self.heaps[Side::Host as usize].set_budget(self.paging.cap, Keeper::Manager)?;
        self.prepare_to_page()
    }

    /// Gets ready to page while the device has room for that. A heap that has not been used is replaced by one
    /// whose pieces suit the budget.
    pub(crate) fn prepare_to_page(&mut self) -> Result {
        let is_new = self.paging.may_start() && self.is_unused();
        if is_new {
            let limit = if self.paging.must_start() { 0 } else { self.room() };
            let mut own = self.new_heap(self.cuda.storage_for_paging(limit))?;
            own.set_budget(self.heap(Side::Device).budget, Keeper::Manager)?;
            *self.heap(Side::Device) = own;
        }
        self.paging.prepare(&self.span_maps()[Side::Device as usize], is_new)
    }

    /// Whether the device's own heap can still be replaced.
    fn is_unused(&self) -> bool {
        let has_history = self.journal.is_kept() || self.paging.has_pager();
        self.statistics.count() == 0
            && self.heaps[Side::Device as usize].reserved_bytes() == 0
            && !has_history
    }

    fn new_heap(&self, storage: CudaStorage) -> Result<Heap> {
        let heap = Heap::new(&self.cuda, storage)?;
        if let Some(access) = &heap.peers {
            self.peers.iter().try_for_each(|&peer| access.allow(peer))?;
        }
        Ok(heap)
    }

    /// Whether a side holds more than its budget.
    pub(crate) fn is_over_budget(&self, side: Side) -> bool {
        self.heaps[side as usize].reserved_bytes() > self.heaps[side as usize].budget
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
        let reserved = map.as_ref().map_or((0, 0), |map| (map.bytes(), map.take_peak_bytes()));
        self.statistics.update(&manager.report(), reserved);
        &mut self.statistics
    }

    pub(crate) fn record(&mut self, path: Option<&str>) -> Result {
        self.give_back_unused_blocks()?;
        let own = self.allocations.values().filter(|it| it.side == Side::Device);
        let manager = &self.heaps[Side::Device as usize].manager;
        self.journal.replace(manager, path, own.map(|it| &it.block))
    }

    /// The live allocations, in no order.
    pub(crate) fn placed(&self) -> impl Iterator<Item = Placed> {
        self.allocations.values().map(|Allocation { block, requested, stream, .. }| Placed {
            addresses: block.addresses(),
            requested: *requested,
            stream: stream.handle(),
            is_lent: stream.is_for_pools,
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
