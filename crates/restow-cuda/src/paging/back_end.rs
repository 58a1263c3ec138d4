//! A storage's spans and views, with the streams and the kernels that a pager needs.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use restow_storage::StorageError;
use restow_storage::paging::{FINGERPRINT_CHUNK, FrameSide, Paging, PieceId};

use super::events::{CudaEvent, Events};
use super::fingerprint::Fingerprinter;
use super::lane::Lane;
use crate::context::{Context, call};
use crate::driver::Raw;
use crate::frame::{CudaFrame, FrameBytes};
use crate::marker::record_on_context;
use crate::packing::Packer;
use crate::pieces::Pieces;
use crate::side::Side;
use crate::spans::SharedSpans;
use crate::{CudaDevice, SpanMap, lock, require};

/// restow's [`Paging`] on a CUDA device. It takes a few MiB of device memory outside any budget.
#[derive(Debug)]
pub struct CudaPaging {
    device: CudaDevice,
    spans: SharedSpans,
    pieces: Pieces,
    bytes: Arc<FrameBytes>,
    events: Arc<Events>,
    /// An event must belong to its stream's context, so each peer that uses the memory has its own.
    peers_events: Mutex<Vec<Arc<Events>>>,
    /// Each direction has a stream, so that both run at once.
    to_host: Lane,
    to_device: Lane,
    /// Fingerprinting, measuring and packing share one stream. Unpacking has another, so that a piece that
    /// a launch needs does not wait behind them.
    leaving: Lane,
    unpacking: Lane,
    fingerprinter: Fingerprinter,
    /// `None` if the device cannot run the kernels.
    packer: Option<Packer>,
    spare_host_bytes: fn() -> u64,
}

impl CudaPaging {
    /// Prepares to page the spans of a storage. Nothing changes for those before [`Paging::start`].
    /// `key` must be random, since the promise of [`Paging::examine`] is over its choice.
    ///
    /// # Errors
    /// The driver's.
    pub fn new(
        map: &SpanMap,
        key: &[u8; FINGERPRINT_CHUNK as usize],
    ) -> Result<Self, StorageError> {
        let spans = map.0.read();
        let (device, pieces, bytes) = (spans.device.clone(), spans.kind, spans.bytes.clone());
        drop(spans);
        require(pieces.unit.is_multiple_of(FINGERPRINT_CHUNK), "a piece is not whole chunks")?;
        let events = Events::new(&device);
        let lane = || Lane::new(&device, &events);
        let leaving = lane()?;
        Ok(Self {
            spans: map.0.clone(),
            pieces,
            bytes,
            to_host: lane()?,
            to_device: lane()?,
            unpacking: lane()?,
            fingerprinter: Fingerprinter::new(&device, &leaving, key)?,
            leaving,
            packer: match Packer::new(&device) {
                Err(StorageError::Unsupported(_)) => None,
                made => Some(made?),
            },
            events,
            peers_events: Mutex::default(),
            spare_host_bytes: || u64::MAX,
            device,
        })
    }

    /// Leaves packing out, to measure what it gains.
    #[must_use]
    pub fn without_packing(self) -> Self {
        Self { packer: None, ..self }
    }

    /// Has `spare` asked before each frame on the host, which is refused if it is larger than the answer.
    /// The driver would pin memory until the machine kills the process.
    #[must_use]
    pub fn with_spare_host_bytes(self, spare: fn() -> u64) -> Self {
        Self { spare_host_bytes: spare, ..self }
    }

    fn packer(&self) -> Result<&Packer, StorageError> {
        self.packer.as_ref().ok_or(StorageError::Unsupported("packing on this device"))
    }

    /// An event after the work that is now on one of the program's streams, which may be a peer's. A
    /// default stream is that of the context that is current on this thread, and that context is returned
    /// too. For a stream that is not of a primary context, this waits for the work instead.
    ///
    /// # Safety
    /// The stream exists, and is not capturing.
    ///
    /// # Errors
    /// The driver's.
    pub unsafe fn event_after(
        &self,
        stream: *mut c_void,
    ) -> Result<(*mut c_void, CudaEvent), StorageError> {
        let (own, stream) = (self.device.context(), Raw(stream));
        let current = own.current()?.unwrap_or(own.raw);
        // SAFETY: the caller vouches for the stream.
        let event = unsafe {
            if current == own.raw {
                self.events.after(&own.enter()?, stream)
            } else if let Some(events) = self.events_of_peer(current) {
                events.after(&events.device.context().enter()?, stream)
            } else {
                // The program may destroy this context, so no event of restow's may belong to it.
                self.events.after_waiting(&Context::new(own.driver, current, None).enter()?, stream)
            }
        };
        Ok((current.0, event?))
    }

    /// The events of the current context, if that is a device's primary one.
    #[cold]
    fn events_of_peer(&self, current: Raw) -> Option<Arc<Events>> {
        let mut peers = lock(&self.peers_events);
        if let Some(known) = peers.iter().find(|it| it.device.raw() == current.0) {
            return Some(known.clone());
        }
        let peer = CudaDevice::open_if_started(CudaDevice::current()?).ok()??;
        let events = (peer.raw() == current.0).then(|| Events::new(&peer))?;
        peers.push(events.clone());
        Some(events)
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

/// Copies between a frame and ranges of the host. `ends` is given the address in the frame and the address on
/// the host, and returns them as the target and the source.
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
    require(total <= frame.size, "the host's ranges are larger than the frame")?;
    lane.run(|entered, stream| {
        let copied = host.iter().try_fold(frame.own_addresses().start, |in_frame, range| {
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

    fn start(&self) -> Vec<PieceId> {
        let mut spans = self.spans.write();
        spans.is_paged = true;
        spans.all_pieces().map(|(id, _)| id).collect()
    }

    fn pieces_behind(&self, addresses: Range<u64>) -> Vec<PieceId> {
        self.spans.read().pieces_behind(addresses).map(|(_, (id, _))| id).collect()
    }

    fn is_backed(&self, piece: PieceId) -> bool {
        self.spans.read().is_backed(piece)
    }

    fn changes(&self) -> u64 {
        self.spans.read().changes
    }

    fn device_bytes(&self) -> u64 {
        self.bytes.now()
    }

    fn unit(&self) -> u64 {
        self.pieces.unit
    }

    fn can_pack(&self) -> bool {
        self.packer.is_some()
    }

    fn detach(&self, piece: PieceId) -> Result<Option<CudaFrame>, StorageError> {
        self.spans.read().detach(&self.device.context().enter()?, piece)
    }

    fn attach(&self, piece: PieceId, frame: CudaFrame) -> Option<CudaFrame> {
        self.spans.read().attach(piece, frame)
    }

    fn open(&self, addresses: Range<u64>) -> Result<(), StorageError> {
        self.spans.read().open(&self.device.context().enter()?, addresses)
    }

    fn create_frame(&self, size: u64, side: FrameSide) -> Result<CudaFrame, StorageError> {
        let entered = self.device.context().enter()?;
        let mut frame = match side {
            FrameSide::Device => {
                self.bytes.create((&self.device, &entered), &self.pieces.kind, size)?
            }
            FrameSide::Host => {
                let pieces = self.device.pieces(Side::Host);
                let pieces = pieces.filter(|_| size <= (self.spare_host_bytes)());
                let pieces = pieces.ok_or(StorageError::OutOfMemory)?;
                CudaFrame::create((&self.device, &entered), &pieces.kind, size)?
            }
        };
        frame.map_privately(&entered).map(|()| frame)
    }

    unsafe fn save(
        &self,
        frame: &CudaFrame,
        host: &[Range<u64>],
    ) -> Result<CudaEvent, StorageError> {
        // SAFETY: the caller's promise.
        unsafe { copy(&self.to_host, frame, host, |frame, host| (host, frame)) }
    }

    unsafe fn load(
        &self,
        frame: &CudaFrame,
        host: &[Range<u64>],
    ) -> Result<CudaEvent, StorageError> {
        // SAFETY: the caller's promise.
        unsafe { copy(&self.to_device, frame, host, |frame, host| (frame, host)) }
    }

    unsafe fn examine(
        &self,
        frame: &CudaFrame,
        prints: u64,
        packed_size: Option<u64>,
    ) -> Result<CudaEvent, StorageError> {
        // SAFETY: the caller keeps the frame and the host's memory until the event has passed.
        self.leaving.run(|entered, stream| unsafe {
            self.fingerprinter.start(entered, stream, frame.own_addresses(), prints)?;
            packed_size.map_or(Ok(()), |size_at| {
                self.packer()?.measure(entered, stream, frame.own_addresses(), size_at)
            })
        })
    }

    unsafe fn pack(
        &self,
        plain: &CudaFrame,
        packed: &CudaFrame,
    ) -> Result<CudaEvent, StorageError> {
        let (plain, packed) = (plain.own_addresses(), packed.own_addresses());
        // SAFETY: the caller keeps both frames until the event has passed.
        self.leaving
            .run(|it, stream| unsafe { self.packer()?.pack(it, stream, plain, packed, None) })
    }

    unsafe fn unpack(
        &self,
        packed: &CudaFrame,
        plain: &CudaFrame,
    ) -> Result<CudaEvent, StorageError> {
        let (plain, packed) = (plain.own_addresses(), packed.own_addresses());
        // SAFETY: the caller keeps both frames until the event has passed.
        self.unpacking.run(|it, stream| unsafe { self.packer()?.unpack(it, stream, packed, plain) })
    }

    fn has_passed(&self, event: &CudaEvent) -> Result<bool, StorageError> {
        event.has_passed()
    }
}
