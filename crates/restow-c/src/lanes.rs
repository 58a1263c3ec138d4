//! Lanes: the program's streams, as streams of the manager.
//!
//! A lane's open batch stamps what the lane frees, so the manager gives that memory back to the same
//! lane at once and to nobody else. The batch counts as finished only when a [fence](crate::fences)
//! that follows it has passed.
//!
//! A graph goes on using the memory that was allocated during its capture, freed or not. So a stream has
//! a second lane for its captures, whose batch stays open until their graphs are gone.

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
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct LaneId(usize);

/// The graphs that use some memory. One whose life the driver will not tell of counts as immortal.
#[derive(Clone, Default)]
pub(crate) struct Graphs(Vec<Option<GraphLife>>);

impl Graphs {
    pub(crate) fn are_gone(&self) -> bool {
        self.0.iter().all(|life| life.as_ref().is_some_and(GraphLife::is_over))
    }
}

#[derive(Default)]
struct Captures {
    graphs: Graphs,
    /// The id of the last capture.
    last: Option<u64>,
    /// The [era](captures::era) of that capture, or `None` once it is known to have ended.
    era: Option<u64>,
}

pub(crate) struct Lane {
    /// `None` once the program's stream has been destroyed.
    name: Option<StreamName>,
    /// `None` for the lane of work that is not captured.
    captures: Option<Captures>,
    stream: Stream,
    /// Only the host raises its timeline.
    marker: CudaMarker,
    batch: Option<Batch>,
    /// The value of each closed batch, after the fence that finishes it.
    closed: VecDeque<(u64, u64)>,
    pub(crate) allocations: usize,
    /// What has been freed under the open batch.
    frees: u32,
    freed_bytes: u64,
    /// Whether the lane's last act was to free memory that a graph may have captured. A program can get
    /// away with that under PyTorch, which never gives one stream's memory to another. So that memory
    /// stays with the lane until the lane allocates again, or the memory is needed.
    pub(crate) has_freed_captured_memory: bool,
}

impl Lane {
    #[inline(always)]
    pub(crate) fn batch(&mut self, manager: &Manager<CudaStorage>) -> Result<&mut Batch> {
        #[cold]
        fn begin(manager: &Manager<CudaStorage>, stream: &Stream) -> Result<Batch> {
            Ok(manager.begin(stream)?)
        }
        match &mut self.batch {
            Some(batch) => Ok(batch),
            none => Ok(none.insert(begin(manager, &self.stream)?)),
        }
    }

    /// `stamped_by` is the value of a batch of this lane that has stamped the allocation already.
    #[inline]
    fn stamp(
        &mut self,
        manager: &Manager<CudaStorage>,
        (handle, size): (&Handle, u64),
        stamped_by: Option<u64>,
    ) -> Result {
        let batch = self.batch(manager)?;
        if stamped_by != Some(batch.value()) {
            manager.keep_for(batch, handle)?;
        }
        self.frees = self.frees.saturating_add(1);
        self.freed_bytes = self.freed_bytes.saturating_add(size);
        Ok(())
    }

    /// Whether a fence would let others have at least this much of what the lane has freed.
    #[inline]
    fn holds_back(&self, bytes: u64) -> bool {
        (self.freed_bytes >= bytes || self.frees >= MOST_FREES)
            && !self.has_freed_captured_memory
            && self.captures.as_ref().is_none_or(|captures| captures.graphs.are_gone())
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
                None => self.captures_of(name).into_iter().for_each(|(_, it)| it.era = None),
            }
        }
        match self.find(|lane| lane.name == Some(name) && lane.captures.is_none()) {
            Some(id) => Ok(id),
            None => self.add(manager, name, None),
        }
    }

    /// As under PyTorch, the graphs that one stream captures share their temporaries.
    #[cold]
    fn for_capture(
        &mut self,
        manager: &Manager<CudaStorage>,
        name: StreamName,
        capture: &ForeignCapture,
    ) -> Result<LaneId> {
        if self.captures_of(name).is_none() {
            self.add(manager, name, Some(Captures::default()))?;
        }
        let (id, captures) = self.captures_of(name).expect("the lane exists now");
        if captures.last.replace(capture.id()) != Some(capture.id()) {
            captures.graphs.0.retain(|life| !life.as_ref().is_some_and(GraphLife::is_over));
            captures.graphs.0.push(capture.graph_life().ok());
        }
        captures.era = Some(captures::era());
        Ok(id)
    }

    /// A stream's lane for captures, if it has one.
    pub(crate) fn lane_for_captures(&mut self, name: StreamName) -> Option<LaneId> {
        self.captures_of(name).map(|(id, _)| id)
    }

    /// The lane for captures that must stamp a block of this lane when it is freed: the lane itself, or
    /// that of the capture that its stream is in now.
    #[inline]
    fn capturing(&self, id: LaneId) -> Option<LaneId> {
        let lane = &self.lanes[id.0];
        if lane.captures.is_some() {
            return Some(id);
        }
        let name = lane.name.filter(|_| captures::may_be_under_way())?;
        let is_under_way = |captures: &Captures| captures.era == Some(captures::era());
        self.find(|it| it.name == Some(name) && it.captures.as_ref().is_some_and(is_under_way))
    }

    /// The graphs that would go on using a block of this lane if it were freed now.
    #[inline]
    pub(crate) fn graphs_using(&self, id: LaneId) -> Option<&Graphs> {
        Some(&self.lanes[self.capturing(id)?.0].captures.as_ref()?.graphs)
    }

    /// Stamps an allocation of the given size that the program has freed. It was made in the lane's `batch`.
    #[inline]
    pub(crate) fn free(
        &mut self,
        manager: &Manager<CudaStorage>,
        id: LaneId,
        allocation: (&Handle, u64),
        batch: u64,
    ) -> Result {
        if let Some(capture) = self.capturing(id).filter(|&lane| lane != id) {
            self.get(capture).stamp(manager, allocation, None)?;
        }
        self.get(id).allocations -= 1;
        self.get(id).stamp(manager, allocation, Some(batch))
    }

    #[inline]
    pub(crate) fn holds_back(&self, id: LaneId, bytes: u64) -> bool {
        self.lanes[id.0].holds_back(bytes)
    }

    #[inline]
    pub(crate) fn are_one(&self) -> bool {
        self.lanes.len() == 1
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

    /// Lets the next [`close`](Self::close) cover what was only kept out of caution.
    pub(crate) fn give_up_caution(&mut self) {
        self.lanes.iter_mut().for_each(|(_, lane)| lane.has_freed_captured_memory = false);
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

    fn captures_of(&mut self, name: StreamName) -> Option<(LaneId, &mut Captures)> {
        let mut lanes = self.lanes.iter_mut().filter(|(_, lane)| lane.name == Some(name));
        lanes.find_map(|(row, lane)| Some((LaneId(row), lane.captures.as_mut()?)))
    }

    #[cold]
    fn add(
        &mut self,
        manager: &Manager<CudaStorage>,
        name: StreamName,
        captures: Option<Captures>,
    ) -> Result<LaneId> {
        // A program may make any number of streams, one after another.
        self.lanes.retain(|_, it| it.allocations > 0 || it.frees > 0 || !it.closed.is_empty());
        let marker = CudaMarker::for_all_streams(&self.device);
        let stream = manager.stream(marker.timeline().clone())?;
        let lane = Lane {
            name: Some(name),
            captures,
            stream,
            marker,
            batch: None,
            closed: VecDeque::new(),
            allocations: 0,
            frees: 0,
            freed_bytes: 0,
            has_freed_captured_memory: false,
        };
        Ok(LaneId(self.lanes.insert(lane)))
    }
}
