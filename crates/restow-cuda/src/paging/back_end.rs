//! A storage's spans and views, with the streams and the kernel that a pager needs.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use restow_storage::StorageError;
use restow_storage::paging::{FINGERPRINT_CHUNK, FrameSide, Paging, PieceId};

use super::events::{CudaEvent, Events};
use super::fingerprint::Fingerprinter;
use super::lane::Lane;
use crate::context::call;
use crate::driver::Raw;
use crate::frame::{CudaFrame, FrameBytes};
use crate::marker::record_on_context;
use crate::side::Side;
use crate::spans::Spans;
use crate::{CudaDevice, SpanMap, lock, require};

/// restow's [`Paging`] on a CUDA device. It takes one piece of device memory outside any budget.
#[derive(Debug)]
pub struct CudaPaging {
    device: CudaDevice,
    spans: Arc<Mutex<Spans>>,
    bytes: Arc<FrameBytes>,
    events: Arc<Events>,
    /// Each direction has a stream, so that both run at once.
    to_host: Lane,
    to_device: Lane,
    fingerprinter: Fingerprinter,
}

impl CudaPaging {
    /// Prepares to page the spans of a storage. Nothing changes for those before [`Paging::start`].
    /// `key` must be random, since the promise of [`Paging::fingerprint`] is over its choice.
    ///
    /// # Errors
    /// The driver's.
    pub fn new(
        map: &SpanMap,
        key: &[u8; FINGERPRINT_CHUNK as usize],
    ) -> Result<Self, StorageError> {
        let spans = lock(&map.0);
        let (device, bytes) = (spans.device.clone(), spans.bytes.clone());
        require(spans.kind.unit.is_multiple_of(FINGERPRINT_CHUNK), "a piece is not whole chunks")?;
        drop(spans);
        let events = Events::new(&device);
        let lane = || Lane::new(&device, &events);
        let fingerprinter = Fingerprinter::new(&device, lane()?, key)?;
        let (to_host, to_device) = (lane()?, lane()?);
        Ok(Self { device, spans: map.0.clone(), bytes, events, to_host, to_device, fingerprinter })
    }

    /// An event after the work that is now on one of the program's streams. For a stream of another
    /// context, it waits for that work instead.
    ///
    /// # Safety
    /// The stream exists, and is not capturing.
    ///
    /// # Errors
    /// The driver's.
    pub unsafe fn event_after(&self, stream: *mut c_void) -> Result<CudaEvent, StorageError> {
        // SAFETY: the caller vouches for the stream.
        unsafe { self.events.after(&self.device.context().enter()?, Raw(stream)) }
    }

    /// An event after the work that is now on any stream of the context. It ruins a capture under way.
    ///
    /// # Errors
    /// [`StorageError::Unsupported`] on a driver before CUDA 12.5, or the driver's.
    pub fn event_after_all_streams(&self) -> Result<CudaEvent, StorageError> {
        let context = self.device.context();
        let entered = context.enter()?;
        self.events.record(&entered, |event| record_on_context(&entered, context.raw, event))
    }
}

/// Copies between a frame and ranges of the host. `ends` orders the two addresses as target and source.
///
/// # Safety
/// As [`Paging::save`].
unsafe fn copy(
    lane: &Lane,
    frame: &CudaFrame,
    host: &[Range<u64>],
    ends: fn(u64, u64) -> (u64, u64),
) -> Result<CudaEvent, StorageError> {
    let total: u64 = host.iter().map(|range| range.end - range.start).sum();
    require(total == frame.size, "the host's ranges do not add up to the frame")?;
    lane.run(|entered, stream| {
        let copied = host.iter().try_fold(frame.own_address(), |in_frame, range| {
            let ((target, source), size) = (ends(in_frame, range.start), range.end - range.start);
            // SAFETY: the part lies within the frame, and the caller vouches for the host's range.
            unsafe { call!(entered, cuMemcpyAsync(target, source, size as usize, stream)) }?;
            Ok(in_frame + size)
        });
        copied.map(drop)
    })
}

impl Paging for CudaPaging {
    type Frame = CudaFrame;
    type Event = CudaEvent;

    fn start(&mut self) -> Vec<PieceId> {
        let mut spans = lock(&self.spans);
        spans.is_paged = true;
        spans.all_pieces().map(|(id, _)| id).collect()
    }

    fn pieces_behind(&self, addresses: Range<u64>) -> Vec<PieceId> {
        lock(&self.spans).pieces_behind(addresses).map(|(_, (id, _))| id).collect()
    }

    fn exists(&self, piece: PieceId) -> bool {
        lock(&self.spans).has(piece)
    }

    fn changes(&self) -> u64 {
        lock(&self.spans).changes
    }

    fn device_bytes(&self) -> u64 {
        self.bytes.now()
    }

    fn detach(&mut self, piece: PieceId) -> Result<Option<CudaFrame>, StorageError> {
        lock(&self.spans).detach(&self.device.context().enter()?, piece)
    }

    fn attach(&mut self, piece: PieceId, frame: CudaFrame) -> Option<CudaFrame> {
        lock(&self.spans).attach(piece, frame)
    }

    fn open(&mut self, addresses: Range<u64>) -> Result<(), StorageError> {
        lock(&self.spans).open(&self.device.context().enter()?, addresses)
    }

    fn create_frame(&mut self, size: u64, side: FrameSide) -> Result<CudaFrame, StorageError> {
        let entered = self.device.context().enter()?;
        let mut frame = match side {
            FrameSide::Device => lock(&self.spans).create_frame(&entered, size)?,
            FrameSide::Host => {
                let pieces = self.device.pieces(Side::Host).ok_or(StorageError::OutOfMemory)?;
                CudaFrame::create((&self.device, &entered), &pieces.kind, size)?
            }
        };
        frame.map_privately(&entered).map(|()| frame)
    }

    unsafe fn save(
        &mut self,
        frame: &CudaFrame,
        host: &[Range<u64>],
    ) -> Result<CudaEvent, StorageError> {
        // SAFETY: the caller's promise.
        unsafe { copy(&self.to_host, frame, host, |frame, host| (host, frame)) }
    }

    unsafe fn load(
        &mut self,
        frame: &CudaFrame,
        host: &[Range<u64>],
    ) -> Result<CudaEvent, StorageError> {
        // SAFETY: the caller's promise.
        unsafe { copy(&self.to_device, frame, host, |frame, host| (frame, host)) }
    }

    unsafe fn fingerprint(
        &mut self,
        frame: &CudaFrame,
        prints: u64,
    ) -> Result<CudaEvent, StorageError> {
        // SAFETY: the caller keeps the frame and the prints' memory until the event has passed.
        unsafe { self.fingerprinter.start(frame.own_address(), frame.size, prints) }
    }

    fn has_passed(&mut self, event: &CudaEvent) -> Result<bool, StorageError> {
        event.has_passed()
    }
}
