//! A device's side of paging. It lies under the device's lock.

use std::ops::Range;
use std::sync::Mutex;

use hashbrown::{HashMap, HashSet};
use restow::Bytes;
use restow::storage::paging::FINGERPRINT_CHUNK;
use restow_cuda::{CudaDevice, CudaPaging, SpanMap};
use restow_pager::{AllocationId, Pager};

use super::paged::{self, Paged};
use super::slabs::spare_on_the_machine;
use super::{operations, tables};
use crate::failure::{Result, Status, say};
use crate::lanes::Graphs;

/// Setting this variable makes every launch evict all that it does not name, to test a program.
const EVICT_ALL: &str = "RESTOW_EVICT_ALL";
const SMALLEST_PIECE: u64 = 2 << 20;

/// The function of `restow_on_pressure`, until it is called.
pub(crate) static ON_PRESSURE: Mutex<Option<extern "C" fn()>> = Mutex::new(None);

/// Memory that the program has freed and graphs still use.
struct GraphBlock {
    graphs: Graphs,
    addresses: Range<u64>,
    id: Option<AllocationId>,
}

#[derive(Default)]
pub(crate) struct Books {
    /// The most that may lie on the host.
    pub(crate) cap: u64,
    /// Sizes are rounded up to this. Under [`EVICT_ALL`] no two allocations share a piece, since naming one
    /// would keep the other.
    pub(crate) granule: u64,
    /// What a pager will need, from when overflow is allowed until paging begins.
    back_end: Option<CudaPaging>,
    paged: Option<&'static Paged>,
    /// Each allocation by its address, once paging has begun.
    ids: HashMap<u64, AllocationId>,
    /// The allocations that were kept before then.
    kept: HashSet<u64>,
    graph_blocks: Vec<GraphBlock>,
}

impl Books {
    /// Sets the cap. If launches can be watched, it also prepares to page, while the device has room for that.
    pub(crate) fn allow(&mut self, cap: u64, map: &SpanMap, is_watched: bool) -> Result {
        self.cap = if cap == u64::MAX { spare_on_the_machine() } else { cap };
        match self.paged {
            Some(paged) => paged.set_cap(self.cap),
            None if cap == 0 => self.back_end = None,
            None if is_watched && self.back_end.is_none() => {
                let mut key = Box::new([0; FINGERPRINT_CHUNK as usize]);
                getrandom::fill(&mut *key).map_err(|error| Status::Unsupported.because(error))?;
                self.back_end = Some(CudaPaging::new(map, &key)?);
            }
            None => {}
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn paged(&self) -> Option<&'static Paged> {
        self.paged
    }

    #[inline]
    pub(crate) fn may_start(&self) -> bool {
        self.back_end.is_some()
    }

    pub(crate) fn must_start(&self) -> bool {
        self.may_start() && std::env::var_os(EVICT_ALL).is_some()
    }

    /// Hands the allocations to a new pager, oldest first. Nothing moves until that is started.
    pub(crate) fn begin(
        &mut self,
        (index, cuda): (usize, &CudaDevice),
        (budget, held): (u64, u64),
        allocations: Vec<Range<u64>>,
    ) -> Result<Option<&'static Paged>> {
        let (limit, evicts_all) = (paged::limit_for(cuda, budget, held)?, self.must_start());
        let Some(back_end) = self.back_end.take() else { return Ok(None) };
        let mut pager = Pager::new(back_end);
        if evicts_all {
            pager.evict_all_at_each_launch();
            self.granule = SMALLEST_PIECE;
        }
        for block in &mut self.graph_blocks {
            let id = *block.id.insert(pager.add(block.addresses.clone()));
            pager.keep_freed(id);
        }
        self.ids = allocations.into_iter().map(|it| (it.start, pager.add(it))).collect();
        self.kept.drain().filter_map(|it| self.ids.get(&it)).for_each(|&id| pager.keep(id));
        tell_of_pressure();
        self.paged = Some(Paged::publish((index, cuda), pager, (budget, limit), self.cap));
        say(format_args!(
            "device {index} is full at {}, so restow now pages to host memory, up to {}",
            Bytes(limit),
            Bytes(self.cap)
        ));
        Ok(self.paged)
    }

    #[inline]
    pub(crate) fn note_allocation(&mut self, addresses: Range<u64>) {
        if let Some(paged) = self.paged {
            operations::note_allocation(addresses.start);
            self.ids.insert(addresses.start, paged.lock().pager.add(addresses));
        }
    }

    /// Notes a free. `graphs` are those that go on using the memory, if any do.
    #[inline]
    pub(crate) fn note_free(&mut self, addresses: Range<u64>, graphs: Option<Graphs>) {
        tables::forget(addresses.clone());
        if !self.kept.is_empty() {
            self.kept.remove(&addresses.start);
        }
        let id = self.paged.and_then(|_| self.ids.remove(&addresses.start));
        if let Some((paged, id)) = self.paged.zip(id) {
            let pager = &mut paged.lock().pager;
            if graphs.is_some() { pager.keep_freed(id) } else { pager.remove(id) }
        }
        self.graph_blocks.extend(graphs.map(|graphs| GraphBlock { graphs, addresses, id }));
    }

    /// Lets the pager forget the memory of graphs that are gone. That must come before the manager may
    /// give that memory back.
    pub(crate) fn forget_ended_graphs(&mut self) {
        let is_over = |block: &mut GraphBlock| block.graphs.are_gone();
        for GraphBlock { id, .. } in self.graph_blocks.extract_if(.., is_over) {
            self.paged.zip(id).into_iter().for_each(|(paged, id)| paged.lock().pager.remove(id));
        }
    }

    /// Keeps the allocation that starts at an address on the device.
    pub(crate) fn keep(&mut self, address: u64) {
        match (self.paged, self.ids.get(&address)) {
            (Some(paged), Some(&id)) => paged.lock().pager.keep(id),
            (None, _) => _ = self.kept.insert(address),
            _ => {}
        }
    }
}

/// Calls the function of `restow_on_pressure`, unless that has been done.
pub(crate) fn tell_of_pressure() {
    if let Some(tell) = ON_PRESSURE.lock().ok().and_then(|mut tell| tell.take()) {
        tell();
    }
}
