//! Lanes: the program's streams, as streams of the manager.
//!
//! A lane's open batch stamps what the lane frees, so the manager gives that memory back to the same
//! lane at once and to nobody else. The batch counts as finished only when a [fence](crate::fences)
//! that follows it has passed. If the batch has [last frees](crate::last_frees), that fence follows their end.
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
use crate::last_frees::LastFrees;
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

/// A batch that takes no more frees.
struct Closed {
    value: u64,
    /// The fence after its frees. It is enough when memory is short.
    early_fence: u64,
    /// The fence that finishes it. There is none while it has last frees.
    fence: Option<u64>,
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
    closed: VecDeque<Closed>,
    pub(crate) allocations: usize,
    /// What has been freed under the open batch.
    frees: u32,
    freed_bytes: u64,
    pub(crate) last_frees: LastFrees,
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
            && !self.last_frees.may_be_captured()
            && self.captures.as_ref().is_none_or(|captures| captures.graphs.are_gone())
    }

    fn close(&mut self, manager: &Manager<CudaStorage>, fence: u64) -> Result {
        let Some(batch) = self.batch.take() else { return Ok(()) };
        self.closed.pop_back_if(|last| last.early_fence == fence);
        let (early_fence, fence) = (fence, (!self.last_frees.exist()).then_some(fence));
        self.closed.push_back(Closed { value: batch.value(), early_fence, fence });
        (self.frees, self.freed_bytes) = (0, 0);
        Ok(manager.submit(batch, |_, _| Ok(()))?)
    }

    /// Lets the last frees pass on after all the work that has been launched so far.
    #[inline]
    pub(crate) fn end_last_frees(&mut self, fences: &mut Fences) {
        self.last_frees.clear();
        for closed in self.closed.iter_mut().rev().take_while(|closed| closed.fence.is_none()) {
            closed.fence = Some(fences.request());
        }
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

    /// Ends the last frees that a request of this thread leaves behind, and tells `ended` of their lanes.
    #[inline]
    pub(crate) fn end_last_frees(&mut self, fences: &mut Fences, mut ended: impl FnMut(LaneId)) {
        for (row, lane) in &mut self.lanes {
            if lane.last_frees.are_left_behind(lane.name.is_some()) {
                lane.end_last_frees(fences);
                ended(LaneId(row));
            }
        }
    }

    /// Lets all that has been freed pass on after the work that was launched before its free.
    pub(crate) fn give_up_last_frees(&mut self) {
        for (_, lane) in &mut self.lanes {
            lane.last_frees.clear();
            lane.closed.iter_mut().for_each(|closed| closed.fence = Some(closed.early_fence));
        }
    }

    /// Finishes the batches that the fences up to `passed` cover.
    pub(crate) fn catch_up(&mut self, passed: u64) {
        let is_finished = |closed: &mut Closed| closed.fence.is_some_and(|fence| fence <= passed);
        for (_, lane) in &mut self.lanes {
            while let Some(closed) = lane.closed.pop_front_if(is_finished) {
                lane.marker.mark_finished(closed.value);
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
            last_frees: LastFrees::default(),
        };
        Ok(LaneId(self.lanes.insert(lane)))
    }
}
