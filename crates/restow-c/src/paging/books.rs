//! A device's side of paging. It lies under the device's lock.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Mutex;

use hashbrown::HashMap;
use restow::storage::paging::FINGERPRINT_CHUNK;
use restow_cuda::{CudaDevice, CudaPaging, SpanMap};
use restow_pager::{AllocationId, Stay, Tag};

use super::paged::Paged;
use super::slabs::spare_on_the_machine;
use super::{operations, tables, tags};
use crate::failure::{Result, Status};
use crate::fences::Fences;
use crate::lanes::{Graphs, LaneId};

/// Setting this variable makes every launch evict all that it does not name, to test a program.
const EVICT_ALL: &str = "RESTOW_EVICT_ALL";
/// Setting this variable to 0 leaves packing out, to measure what it gains.
const PACKING: &str = "RESTOW_PACKING";
const SMALLEST_PIECE: u64 = 2 << 20;

/// The function of `restow_on_pressure`, until it is called.
pub(crate) static ON_PRESSURE: Mutex<Option<extern "C" fn()>> = Mutex::new(None);

/// Memory that the program has freed and graphs still use.
struct GraphBlock {
    graphs: Graphs,
    addresses: Range<u64>,
    tag: Option<Tag>,
    id: Option<AllocationId>,
}

/// An allocation that the program has freed, and that the pager still follows.
type Freed = (Range<u64>, AllocationId);

#[derive(Default)]
pub(crate) struct Books {
    /// The most that may lie on the host.
    pub(crate) cap: u64,
    /// Sizes are rounded up to this. Under [`EVICT_ALL`] no two allocations share a piece, since naming one
    /// would keep the other.
    pub(crate) granule: u64,
    /// Whether overflow is allowed and launches can be seen.
    may_page: bool,
    /// What a pager will need, from when overflow is allowed until there is one.
    back_end: Option<CudaPaging>,
    paged: Option<&'static Paged>,
    is_paging: bool,
    /// Each allocation by its address, once there is a pager.
    ids: HashMap<u64, AllocationId>,
    /// Until then, the tags of the allocations that have any.
    tags: HashMap<u64, Tag>,
    /// The allocations that work may reach unseen, and how firmly each must stay.
    stays: HashMap<u64, Stay>,
    /// Such allocations that the program has freed, each with the fence after which no work can use it.
    freed_stays: VecDeque<(u64, AllocationId)>,
    graph_blocks: Vec<GraphBlock>,
    /// The [last frees](crate::last_frees) of the lanes of the device's own heap, which launches may name.
    last_frees: HashMap<LaneId, Vec<Freed>>,
}

fn new_back_end(map: &SpanMap) -> Result<CudaPaging> {
    let mut key = Box::new([0; FINGERPRINT_CHUNK as usize]);
    getrandom::fill(&mut *key).map_err(|error| Status::Unsupported.because(error))?;
    let back_end = CudaPaging::new(map, &key)?.with_spare_host_bytes(spare_on_the_machine);
    let packing = std::env::var_os(PACKING);
    Ok(if packing.is_some_and(|it| it == "0") { back_end.without_packing() } else { back_end })
}

fn forget(paged: &Paged, freed: &mut Vec<Freed>) {
    for (addresses, id) in freed.drain(..) {
        tables::forget(addresses);
        paged.pager.remove(id);
    }
}

impl Books {
    /// Sets the cap, and says whether launches can be watched.
    pub(crate) fn allow(&mut self, cap: u64, is_watched: bool) {
        self.cap = if cap == u64::MAX { spare_on_the_machine() } else { cap };
        self.may_page = is_watched;
        self.pass_on_the_cap();
    }

    /// Makes what a pager will need, if one may come. What was made before is of no use if the map `is_new`.
    pub(crate) fn prepare(&mut self, map: &SpanMap, is_new: bool) -> Result {
        self.back_end.take_if(|_| is_new);
        if self.may_page && self.paged.is_none() && self.back_end.is_none() {
            self.back_end = Some(new_back_end(map)?);
        }
        Ok(())
    }

    /// Without overflow, only the machine limits what sleeps.
    fn pass_on_the_cap(&self) {
        let cap = if self.may_page || self.is_paging { self.cap } else { u64::MAX };
        self.paged.into_iter().for_each(|paged| paged.set_cap(cap));
    }

    #[inline]
    pub(crate) fn has_pager(&self) -> bool {
        self.paged.is_some()
    }

    /// The pager, if it evicts to meet a limit.
    #[inline]
    pub(crate) fn paged(&self) -> Option<&'static Paged> {
        self.paged.filter(|_| self.is_paging)
    }

    pub(crate) fn may_page(&self) -> bool {
        self.may_page
    }

    pub(crate) fn may_start(&self) -> bool {
        self.may_page && !self.is_paging
    }

    pub(crate) fn must_start(&self) -> bool {
        self.may_start() && std::env::var_os(EVICT_ALL).is_some()
    }

    /// The device's pager. If there is none yet, a new one is given the allocations, oldest first.
    pub(crate) fn pager(
        &mut self,
        device: (usize, &CudaDevice),
        map: &SpanMap,
        allocations: impl FnOnce() -> Vec<Range<u64>>,
    ) -> Result<&'static Paged> {
        if let Some(paged) = self.paged {
            return Ok(paged);
        }
        let paged =
            Paged::new(device, self.back_end.take().map_or_else(|| new_back_end(map), Ok)?)?;
        let pager = &paged.pager;
        if self.must_start() {
            pager.evict_all_at_each_launch();
            self.granule = SMALLEST_PIECE;
        }
        for block in &mut self.graph_blocks {
            pager.keep_freed(*block.id.insert(pager.add(block.addresses.clone(), block.tag)));
        }
        for addresses in allocations() {
            let start = addresses.start;
            let id = pager.add(addresses, self.tags.remove(&start));
            self.stays.get(&start).into_iter().for_each(|&stay| pager.keep(id, stay));
            self.ids.insert(start, id);
        }
        self.paged = Some(paged);
        self.pass_on_the_cap();
        paged.publish();
        Ok(paged)
    }

    /// Lets the pager evict, unless it does already. See [`Paged::start`].
    pub(crate) fn start(&mut self, budget: u64) -> Result {
        if let Some(paged) = self.paged.filter(|_| !self.is_paging) {
            paged.start(budget)?;
            self.is_paging = true;
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn note_allocation(&mut self, addresses: Range<u64>) {
        let (start, tag) = (addresses.start, tags::current());
        if self.may_page {
            operations::note_allocation(start);
        }
        match (self.paged, tag) {
            (Some(paged), _) => _ = self.ids.insert(start, paged.pager.add(addresses, tag)),
            (None, Some(tag)) => _ = self.tags.insert(start, tag),
            (None, None) => {}
        }
    }

    /// Notes a free. `graphs` are those that go on using the memory, if any do.
    #[inline]
    pub(crate) fn note_free(
        &mut self,
        addresses: Range<u64>,
        lane: LaneId,
        graphs: Option<Graphs>,
        fences: &mut Fences,
    ) {
        let was_kept = !self.stays.is_empty() && self.stays.remove(&addresses.start).is_some();
        let tag = (!self.tags.is_empty()).then(|| self.tags.remove(&addresses.start)).flatten();
        let id = self.paged.and_then(|_| self.ids.remove(&addresses.start));
        if let Some(id) = id.filter(|_| self.is_paging && graphs.is_none() && !was_kept) {
            return self.last_frees.entry(lane).or_default().push((addresses, id));
        }
        tables::forget(addresses.clone());
        if let Some((Paged { pager, .. }, id)) = self.paged.zip(id) {
            if graphs.is_some() {
                pager.keep_freed(id);
            } else if was_kept && self.is_paging && fences.pass_without_a_wait() {
                pager.keep_freed(id);
                self.freed_stays.push_back((fences.request(), id));
            } else {
                pager.remove(id);
            }
        }
        self.graph_blocks.extend(graphs.map(|graphs| GraphBlock { graphs, addresses, tag, id }));
    }

    /// Lets the pager forget a lane's last frees. That must come before the manager may reuse them.
    #[inline]
    pub(crate) fn end_last_frees(&mut self, lane: LaneId) {
        if let Some(paged) = self.paged
            && let Some(freed) = self.last_frees.get_mut(&lane)
        {
            forget(paged, freed);
        }
    }

    pub(crate) fn end_all_last_frees(&mut self) {
        if let Some(paged) = self.paged {
            self.last_frees.values_mut().for_each(|freed| forget(paged, freed));
        }
    }

    pub(crate) fn last_frees(&self) -> impl Iterator<Item = AllocationId> {
        self.last_frees.values().flatten().map(|&(_, id)| id)
    }

    /// Lets the pager forget the freed memory that graphs and unseen work have finished with. That must come
    /// before the manager may give that memory back.
    pub(crate) fn catch_up(&mut self, passed_fence: u64) {
        let remove = |id| self.paged.into_iter().for_each(|paged| paged.pager.remove(id));
        let is_over = |block: &mut GraphBlock| block.graphs.are_gone();
        self.graph_blocks.extract_if(.., is_over).filter_map(|block| block.id).for_each(remove);
        while let Some((_, id)) = self.freed_stays.pop_front_if(|it| it.0 <= passed_fence) {
            remove(id);
        }
    }

    /// Keeps the allocation that starts at an address on the device.
    pub(crate) fn keep(&mut self, address: u64, stay: Stay) {
        self.stays.entry(address).and_modify(|it| *it = stay.max(*it)).or_insert(stay);
        if let Some((paged, &id)) = self.paged.zip(self.ids.get(&address)) {
            paged.pager.keep(id, stay);
        }
    }
}

/// Calls the function of `restow_on_pressure`, unless that has been done.
pub(crate) fn tell_of_pressure() {
    if let Some(tell) = ON_PRESSURE.lock().ok().and_then(|mut tell| tell.take()) {
        tell();
    }
}
