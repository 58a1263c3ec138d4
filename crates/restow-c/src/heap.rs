//! A manager with the stable layout, for a program that launches its own work.
//!
//! Each of the program's streams has a batch that is always open, which stamps what is freed. Closing
//! it records an event, which costs more than many allocations do. So that is put off until another
//! stream could gain by it. An event that is recorded late covers more work, which is safe.

use std::ffi::c_void;
use std::time::Duration;

use restow::storage::StorageError;
use restow::{Access, Batch, Config, Error, Handle, Layout, Manager, Request, Stream};
use restow_cuda::{CudaDevice, CudaMarker, CudaStorage, PeerAccess};

use crate::failure::{Result, Status};

/// A batch is closed after this many frees, so that unused views can be unmapped.
const MOST_FREES: u32 = 1024;
/// It is also closed when another stream allocates, if it holds back at least this many bytes.
const BYTES_WORTH_AN_EVENT: u64 = 1 << 20;
/// The program's kernels may run for any time, and a driver's own allocator would wait them out.
const TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

/// One of the program's streams. Each device has a default stream, which is null.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StreamName {
    device: usize,
    address: usize,
}

impl StreamName {
    /// # Safety
    /// It is a stream of that device, which is not destroyed before every heap has forgotten it.
    pub(crate) unsafe fn new(device: usize, stream: *mut c_void) -> Self {
        Self { device, address: stream.expose_provenance() }
    }
}

struct Lane {
    name: StreamName,
    marker: CudaMarker,
    stream: Stream,
    batch: Option<Batch>,
    /// The live allocations that it has or uses.
    allocations: usize,
    /// What has been freed under the open batch.
    frees: u32,
    freed_bytes: u64,
}

impl Lane {
    #[inline]
    fn batch(&mut self, manager: &Manager<CudaStorage>) -> Result<&mut Batch> {
        match &mut self.batch {
            Some(batch) => Ok(batch),
            none => Ok(none.insert(manager.begin(&self.stream)?)),
        }
    }

    /// Closes the batch, unless the stream is capturing. If that fails it stays open, since one
    /// that is given up would count as passed.
    fn close(&mut self, manager: &Manager<CudaStorage>) -> Result {
        let Some(value) = self.batch.as_ref().map(Batch::value) else { return Ok(()) };
        match self.marker.mark(value) {
            Err(StorageError::WouldBlock) => return Ok(()),
            marked => marked?,
        }
        (self.frees, self.freed_bytes) = (0, 0);
        Ok(self.batch.take().map_or(Ok(()), |batch| manager.submit(batch, |_, _| Ok(())))?)
    }
}

/// An allocation, and the streams that use it.
pub(crate) struct Block {
    handle: Handle,
    pub(crate) size: u64,
    stream: StreamName,
    other_streams: Vec<StreamName>,
}

impl Block {
    /// Its stream, unless others use it too.
    #[inline]
    pub(crate) fn only_stream(&self) -> Option<StreamName> {
        self.other_streams.is_empty().then_some(self.stream)
    }
}

/// Whether a request may wait for the work on freed memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Waiting {
    Never,
    IfNeeded,
}

pub(crate) struct Heap {
    pub(crate) manager: Manager<CudaStorage>,
    pub(crate) peers: PeerAccess,
    lanes: Vec<Lane>,
}

impl Heap {
    /// `None` if the storage has no virtual memory.
    pub(crate) fn new(storage: CudaStorage) -> Result<Option<Self>> {
        let Some(peers) = storage.peer_access() else { return Ok(None) };
        let manager = Manager::new(storage, Config::new().layout(Layout::Stable).timeout(TIMEOUT))?;
        Ok(Some(Self { manager, peers, lanes: Vec::new() }))
    }

    /// A block and its address.
    #[inline]
    pub(crate) fn allocate(
        &mut self,
        name: StreamName,
        size: u64,
        waiting: Waiting,
    ) -> Result<(Block, u64)> {
        let row = self.row(name)?;
        let Self { manager, lanes, .. } = self;
        for lane in lanes.iter_mut() {
            let holds_back = lane.name != name && lane.freed_bytes >= BYTES_WORTH_AN_EVENT;
            if holds_back || waiting == Waiting::IfNeeded {
                lane.close(manager)?;
            }
        }
        let lane = &mut lanes[row];
        let request = Request::new(size).stream(&lane.stream).wait(waiting == Waiting::IfNeeded);
        let handle = manager.reserve(request)?;
        let address = manager.resolve_in(lane.batch(manager)?, &handle, Access::Read)?.address;
        let address = address.ok_or(Error::Invalid("a CUDA page has no address"))?;
        lane.allocations += 1;
        Ok((Block { handle, size, stream: name, other_streams: Vec::new() }, address))
    }

    pub(crate) fn note_use(&mut self, block: &mut Block, name: StreamName) -> Result {
        if name != block.stream && !block.other_streams.contains(&name) {
            let row = self.row(name)?;
            self.lanes[row].allocations += 1;
            block.other_streams.push(name);
        }
        Ok(())
    }

    /// Fails only on a device that is lost, where no work is left to wait for.
    #[inline]
    pub(crate) fn free(&mut self, block: Block) -> Result {
        for &name in [&block.stream].into_iter().chain(&block.other_streams) {
            let row = self.row(name)?;
            let (manager, lane) = (&self.manager, &mut self.lanes[row]);
            manager.keep_for(lane.batch(manager)?, &block.handle)?;
            lane.allocations -= 1;
            lane.frees = lane.frees.saturating_add(1);
            lane.freed_bytes = lane.freed_bytes.saturating_add(block.size);
            if name != block.stream || lane.frees >= MOST_FREES {
                // The batch stays open, and the next request that needs it closed reports the failure.
                _ = lane.close(manager);
            }
        }
        Ok(())
    }

    pub(crate) fn forget(&mut self, name: StreamName) -> Result {
        let Some(row) = self.lanes.iter().position(|lane| lane.name == name) else { return Ok(()) };
        let lane = &mut self.lanes[row];
        lane.close(&self.manager)?;
        if lane.allocations > 0 || lane.batch.is_some() {
            return Err(
                Status::Invalid.because("the stream has a live allocation, or is capturing")
            );
        }
        self.lanes.swap_remove(row);
        Ok(())
    }

    pub(crate) fn trim(&mut self) -> Result {
        self.lanes.iter_mut().try_for_each(|lane| lane.close(&self.manager))?;
        self.manager.synchronize()?;
        Ok(self.manager.trim()?)
    }

    #[inline]
    fn row(&mut self, name: StreamName) -> Result<usize> {
        self.lanes.iter().position(|lane| lane.name == name).map_or_else(|| self.add_lane(name), Ok)
    }

    #[cold]
    fn add_lane(&mut self, name: StreamName) -> Result<usize> {
        let raw = std::ptr::with_exposed_provenance_mut(name.address);
        // SAFETY: whoever made the name vouched for the stream.
        let marker = unsafe { CudaMarker::borrow(&CudaDevice::open(name.device)?, raw) }?;
        let stream = self.manager.stream(marker.timeline().clone())?;
        let (batch, allocations, frees, freed_bytes) = Default::default();
        self.lanes.push(Lane { name, marker, stream, batch, allocations, frees, freed_bytes });
        Ok(self.lanes.len() - 1)
    }
}
