//! Lanes: the program's streams, as streams of the manager.
//!
//! A lane's open batch stamps what the lane frees, so the manager gives that memory back to the same
//! lane at once and to nobody else. The batch counts as finished only when a [fence](crate::fences)
//! that follows it has passed.
//!
//! A graph goes on using the memory that was allocated during its capture, freed or not. So a capture
//! has a lane of its own, whose batch stays open until the graph is gone.

use std::collections::VecDeque;

use restow::{Batch, Handle, Manager, Stream};
use restow_cuda::{CudaDevice, CudaMarker, CudaStorage, ForeignCapture, GraphLife};
use restow_watch::captures;
use slab::Slab;

use crate::failure::Result;
use crate::fences::Fences;
use crate::stream_name::StreamName;

/// A batch is closed after this many frees, so that unused views can be unmapped.
const MOST_FREES: u32 = 1024;

/// Names a lane for as long as the lane has an allocation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct LaneId(usize);

struct Graph {
    capture: u64,
    /// The [era](captures::era) of the capture, or `None` once it is known to have ended.
    era: Option<u64>,
    /// `None` if the driver will not tell, and then the graph's memory is kept for good.
    life: Option<GraphLife>,
}

pub(crate) struct Lane {
    /// `None` once the program's stream has been destroyed.
    name: Option<StreamName>,
    graph: Option<Graph>,
    pub(crate) stream: Stream,
    /// Only the host raises its timeline.
    marker: CudaMarker,
    batch: Option<Batch>,
    /// The value of each closed batch, after the fence that finishes it.
    closed: VecDeque<(u64, u64)>,
    pub(crate) allocations: usize,
    /// What has been freed under the open batch.
    frees: u32,
    freed_bytes: u64,
}

impl Lane {
    #[inline]
    pub(crate) fn batch(&mut self, manager: &Manager<CudaStorage>) -> Result<&mut Batch> {
        match &mut self.batch {
            Some(batch) => Ok(batch),
            none => Ok(none.insert(manager.begin(&self.stream)?)),
        }
    }

    #[inline]
    fn stamp(&mut self, manager: &Manager<CudaStorage>, handle: &Handle, size: u64) -> Result {
        manager.keep_for(self.batch(manager)?, handle)?;
        self.frees = self.frees.saturating_add(1);
        self.freed_bytes = self.freed_bytes.saturating_add(size);
        Ok(())
    }

    /// Whether a fence would let others have at least this much of what the lane has freed.
    #[inline]
    fn holds_back(&self, bytes: u64) -> bool {
        let is_over = |graph: &Graph| graph.life.as_ref().is_some_and(GraphLife::is_over);
        (self.freed_bytes >= bytes || self.frees >= MOST_FREES)
            && self.graph.as_ref().is_none_or(is_over)
    }

    fn close(&mut self, manager: &Manager<CudaStorage>, fence: u64) -> Result {
        let Some(batch) = self.batch.take() else { return Ok(()) };
        self.closed.pop_back_if(|(last, _)| *last == fence);
        self.closed.push_back((fence, batch.value()));
        (self.frees, self.freed_bytes) = (0, 0);
        Ok(manager.submit(batch, |_, _| Ok(()))?)
    }
}

pub(crate) struct Lanes {
    device: CudaDevice,
    lanes: Slab<Lane>,
}

impl Lanes {
    pub(crate) fn new(device: &CudaDevice) -> Self {
        Self { device: device.clone(), lanes: Slab::new() }
    }

    #[inline]
    pub(crate) fn get(&mut self, id: LaneId) -> &mut Lane {
        &mut self.lanes[id.0]
    }

    /// The lane for a request on a stream.
    ///
    /// # Safety
    /// If a capture may be under way, the stream exists.
    #[inline]
    pub(crate) unsafe fn for_request(
        &mut self,
        manager: &Manager<CudaStorage>,
        name: StreamName,
    ) -> Result<LaneId> {
        if !name.handle().is_null() && captures::may_be_under_way() {
            // SAFETY: the caller vouches for the stream, and its own capture outlasts its request.
            match unsafe { ForeignCapture::of(&self.device, name.handle()) }? {
                Some(capture) => return self.for_capture(manager, name, &capture),
                None => self.graphs_of(name).for_each(|graph| graph.era = None),
            }
        }
        match self.find(|lane| lane.name == Some(name) && lane.graph.is_none()) {
            Some(id) => Ok(id),
            None => self.add(manager, name, None),
        }
    }

    /// Each stream of a capture has its own lane, since the graph may run their work side by side.
    #[cold]
    fn for_capture(
        &mut self,
        manager: &Manager<CudaStorage>,
        name: StreamName,
        capture: &ForeignCapture,
    ) -> Result<LaneId> {
        let is_its = |graph: &Graph| graph.capture == capture.id();
        if let Some(id) =
            self.find(|it| it.name == Some(name) && it.graph.as_ref().is_some_and(is_its))
        {
            return Ok(id);
        }
        self.graphs_of(name).for_each(|graph| graph.era = None);
        let (era, life) = (Some(captures::era()), capture.graph_life().ok());
        self.add(manager, name, Some(Graph { capture: capture.id(), era, life }))
    }

    /// The lane of the capture that a lane's stream is in now, if that is another lane.
    #[inline]
    pub(crate) fn capture_around(&self, id: LaneId) -> Option<LaneId> {
        let name = self.lanes[id.0].name.filter(|_| captures::may_be_under_way())?;
        let is_under_way = |graph: &Graph| graph.era == Some(captures::era());
        self.find(|lane| lane.name == Some(name) && lane.graph.as_ref().is_some_and(is_under_way))
            .filter(|&found| found != id)
    }

    /// Stamps an allocation that the program has freed.
    #[inline]
    pub(crate) fn free(
        &mut self,
        manager: &Manager<CudaStorage>,
        id: LaneId,
        handle: &Handle,
        size: u64,
    ) -> Result {
        if let Some(capture) = self.capture_around(id) {
            self.get(capture).stamp(manager, handle, size)?;
        }
        self.get(id).allocations -= 1;
        self.get(id).stamp(manager, handle, size)
    }

    #[inline]
    pub(crate) fn holds_back(&self, id: LaneId, bytes: u64) -> bool {
        self.lanes[id.0].holds_back(bytes)
    }

    #[inline]
    pub(crate) fn others_hold_back(&self, id: LaneId, bytes: u64) -> bool {
        self.lanes.iter().any(|(row, lane)| row != id.0 && lane.holds_back(bytes))
    }

    /// Requests a fence for all that has been freed, except what a graph still uses.
    pub(crate) fn close(&mut self, manager: &Manager<CudaStorage>, fences: &mut Fences) -> Result {
        let mut lanes = self.lanes.iter_mut().filter(|(_, lane)| lane.holds_back(1));
        lanes.try_for_each(|(_, lane)| lane.close(manager, fences.request()))
    }

    /// Finishes the batches that the fences up to `passed` cover.
    pub(crate) fn catch_up(&mut self, passed: u64) {
        for (_, lane) in &mut self.lanes {
            while let Some((_, value)) = lane.closed.pop_front_if(|(fence, _)| *fence <= passed) {
                lane.marker.mark_finished(value);
            }
        }
    }

    /// Keeps a later stream with the same handle from using this stream's lanes.
    pub(crate) fn forget(&mut self, name: StreamName) {
        self.lanes.iter_mut().for_each(|(_, lane)| _ = lane.name.take_if(|it| *it == name));
    }

    #[inline]
    fn find(&self, is_wanted: impl Fn(&Lane) -> bool) -> Option<LaneId> {
        self.lanes.iter().find(|(_, lane)| is_wanted(lane)).map(|(row, _)| LaneId(row))
    }

    fn graphs_of(&mut self, name: StreamName) -> impl Iterator<Item = &mut Graph> {
        let lanes = self.lanes.iter_mut().filter(move |(_, lane)| lane.name == Some(name));
        lanes.filter_map(|(_, lane)| lane.graph.as_mut())
    }

    #[cold]
    fn add(
        &mut self,
        manager: &Manager<CudaStorage>,
        name: StreamName,
        graph: Option<Graph>,
    ) -> Result<LaneId> {
        // A program may make any number of streams, one after another.
        self.lanes.retain(|_, it| it.allocations > 0 || it.frees > 0 || !it.closed.is_empty());
        let marker = CudaMarker::for_all_streams(&self.device);
        let stream = manager.stream(marker.timeline().clone())?;
        let (name, (batch, closed, allocations, frees, freed_bytes)) =
            (Some(name), Default::default());
        let lane =
            Lane { name, graph, stream, marker, batch, closed, allocations, frees, freed_bytes };
        Ok(LaneId(self.lanes.insert(lane)))
    }
}
