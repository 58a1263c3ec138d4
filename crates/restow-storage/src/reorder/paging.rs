//! The simulated device as a pager's back end.
//!
//! A frame and a slab are each a page that the storage's owner never sees, so the device finds races and
//! early releases on them as on any other. A backed piece keeps its bytes in its span.

use alloc::vec::Vec;
use core::fmt;
use core::ops::Range;

use super::device::State;
use super::frame_jobs::FrameJob;
use super::memory::CHUNK;
use super::{Commands, ReorderDevice, ReorderQueue, ReorderTimeline, Violation};
use crate::paging::{FINGERPRINT_CHUNK, FrameSide, Paging, PieceId, UnpinnedSlab};
use crate::{StorageError, StorageRange, Timeline, Wait};

type Result<T = ()> = core::result::Result<T, StorageError>;
type Event = Wait<ReorderTimeline>;

/// The [`Paging`] of a [`ReorderStorage`](super::ReorderStorage), whose spans must have blocks of whole
/// [fingerprint chunks](FINGERPRINT_CHUNK). Each kind of work has a queue that is ordered against no other.
pub struct ReorderPaging<H> {
    device: ReorderDevice,
    saves: ReorderQueue,
    loads: ReorderQueue,
    examinations: ReorderQueue,
    packings: ReorderQueue,
    unpackings: ReorderQueue,
    /// How many eighths of their size frames claim to pack to.
    packed_eighths: Vec<u64>,
    hook: H,
}

/// A point in a call of [`ReorderPaging`] at which a real driver could fail, or another thread could act.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PagingCall {
    /// A piece is about to be unmapped.
    Unmap,
    /// The piece has been unmapped, and its memory is about to be taken.
    Detach,
    /// A piece is about to get memory. This cannot fail.
    Attach,
    /// Addresses are about to be mapped.
    Open,
    /// A frame of this size is about to be made.
    CreateFrame(u64, FrameSide),
    /// A copy to or from this many ranges of the host is about to start.
    Copy(usize),
    /// A frame is about to be examined.
    Examine,
    /// A frame is about to be packed.
    Pack,
    /// A frame is about to be unpacked.
    Unpack,
    /// An event is about to be polled.
    Poll,
}

/// Memory of the simulated device that backs no piece.
#[derive(Debug)]
pub struct ReorderFrame {
    device: ReorderDevice,
    range: StorageRange,
    /// `None` once a piece has taken the memory.
    side: Option<FrameSide>,
}

/// Host memory that the simulated device can reach.
#[derive(Debug)]
pub struct ReorderSlab {
    device: ReorderDevice,
    memory: UnpinnedSlab,
}

impl ReorderDevice {
    /// A pager's back end that does not pack. It calls `hook` with no lock held, and fails with its error.
    pub fn paging<H: Fn(PagingCall) -> Result>(&self, hook: H) -> ReorderPaging<H> {
        let [saves, loads, examinations, packings, unpackings] = [(); 5].map(|()| self.queue());
        let (device, packed_eighths) = (self.clone(), Vec::new());
        ReorderPaging {
            device,
            saves,
            loads,
            examinations,
            packings,
            unpackings,
            packed_eighths,
            hook,
        }
    }

    /// Pins `size` bytes of host memory for a pager, rounded up to whole pages of 4 KiB.
    ///
    /// # Errors
    /// [`StorageError::OutOfMemory`].
    pub fn pin(&self, size: u64) -> Result<ReorderSlab> {
        let (memory, mut state) = (UnpinnedSlab::new(size)?, self.state());
        let Range { start, end } = memory.addresses();
        let range = state.pages.add_hidden(end - start);
        state.slabs.insert(start, range);
        Ok(ReorderSlab { device: self.clone(), memory })
    }

    /// Runs commands at once, ordered against nothing, as work that no pager was told of.
    ///
    /// # Errors
    /// [`StorageError::Invalid`] if they fault, since an address is not mapped. None has run then.
    pub fn run_unannounced(&self, commands: Commands) -> Result {
        let mut state = self.alive()?;
        commands.footprint(&state.pages)?;
        state.run(commands);
        Ok(())
    }

    /// The bytes of the frames on the host's side, whether or not they back pieces.
    pub fn host_frame_bytes(&self) -> u64 {
        self.state().pages.ledger.host_frame_bytes
    }
}

impl ReorderSlab {
    /// Its addresses.
    pub fn addresses(&self) -> Range<u64> {
        self.memory.addresses()
    }
}

/// Reports unfinished work on memory that is being taken away.
fn check_idle(state: &mut State, range: StorageRange) {
    if let Some(range) = state.in_use(range, true) {
        state.report(Violation::ReleasedInUse { range });
    }
}

impl Drop for ReorderSlab {
    fn drop(&mut self) {
        let mut state = self.device.state();
        if let Some(range) = state.slabs.remove(&self.memory.addresses().start) {
            check_idle(&mut state, range);
            state.pages.release(range.page);
        }
    }
}

impl Drop for ReorderFrame {
    fn drop(&mut self) {
        let mut state = self.device.state();
        check_idle(&mut state, self.range);
        state.pages.release(self.range.page);
        state.pages.ledger.release_frame(self.range.size, self.side);
    }
}

impl<H> fmt::Debug for ReorderPaging<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReorderPaging").finish_non_exhaustive()
    }
}

impl<H: Fn(PagingCall) -> Result> ReorderPaging<H> {
    /// Lets it pack. The bytes of a frame choose how many eighths of its size it packs to, among these. A frame
    /// takes more if it has been written in more of its pages of 4 KiB.
    #[must_use]
    pub fn packing_to(self, packed_eighths: Vec<u64>) -> Self {
        Self { packed_eighths, ..self }
    }

    /// The whole chunks of a slab that a range of host addresses touches.
    fn in_a_slab(&self, addresses: &Range<u64>) -> Result<StorageRange> {
        let (state, chunk) = (self.device.state(), CHUNK as u64);
        let slab = state.slabs.range(..=addresses.start).next_back();
        let (&start, slab) = (slab.filter(|&(start, slab)| addresses.end <= start + slab.size))
            .ok_or(StorageError::Invalid("a range of host memory is not within one pinned slab"))?;
        let offset = (addresses.start - start) / chunk * chunk;
        let size = (addresses.end - start).next_multiple_of(chunk) - offset;
        Ok(StorageRange::new(slab.page, offset, size))
    }

    /// Each range of the host, after the part of the frame that it stands for.
    fn parts(&self, frame: &ReorderFrame, host: &[Range<u64>]) -> Result<Vec<[StorageRange; 2]>> {
        let mut offset = 0;
        let part = |addresses: &Range<u64>| {
            let on_host = self.in_a_slab(addresses)?;
            if on_host.size != addresses.end - addresses.start {
                return Err(StorageError::Invalid("a range of host memory is not whole pages"));
            }
            offset += on_host.size;
            Ok([StorageRange::new(frame.range.page, offset - on_host.size, on_host.size), on_host])
        };
        host.iter().map(part).collect()
    }

    fn submit(
        &self,
        (call, queue): (PagingCall, &ReorderQueue),
        jobs: impl IntoIterator<Item = FrameJob>,
    ) -> Result<Event> {
        (self.hook)(call)?;
        let end = Wait { timeline: queue.timeline.clone(), value: queue.timeline.submitted() + 1 };
        queue.execute(Commands::of_frame_jobs(jobs), &[], &end).map(|()| end)
    }

    fn frame(&self, state: &mut State, size: u64, side: Option<FrameSide>) -> ReorderFrame {
        ReorderFrame { device: self.device.clone(), range: state.pages.add_hidden(size), side }
    }
}

impl<H: Fn(PagingCall) -> Result> Paging for ReorderPaging<H> {
    type Frame = ReorderFrame;
    type Event = Event;

    fn start(&self) -> Vec<PieceId> {
        self.device.state().pages.ledger.start_paging()
    }

    fn pieces_behind(&self, addresses: Range<u64>) -> Vec<PieceId> {
        self.device.state().pages.ledger.spans.pieces_behind(&addresses)
    }

    fn is_backed(&self, piece: PieceId) -> bool {
        self.device.state().pages.ledger.spans.piece(piece).is_some_and(|it| it.side.is_some())
    }

    fn changes(&self) -> u64 {
        self.device.state().pages.ledger.spans.changes
    }

    fn device_bytes(&self) -> u64 {
        self.device.state().pages.ledger.frame_bytes
    }

    fn unit(&self) -> u64 {
        self.device.state().pages.ledger.span_unit()
    }

    fn can_pack(&self) -> bool {
        !self.packed_eighths.is_empty()
    }

    fn detach(&self, id: PieceId) -> Result<Option<ReorderFrame>> {
        (self.hook)(PagingCall::Unmap)?;
        let mut state = self.device.alive()?;
        let Some(piece) = state.pages.ledger.spans.piece_mut(id) else { return Ok(None) };
        piece.unmappings += 1;
        let range = piece.range;
        check_idle(&mut state, range);
        drop(state);
        // A failure here leaves the piece with its memory, and unmapped.
        (self.hook)(PagingCall::Detach)?;
        let mut state = self.device.alive()?;
        let Some(piece) = state.pages.ledger.spans.piece_mut(id) else { return Ok(None) };
        // The storage's owner may have made a view of the piece meanwhile.
        piece.unmappings += 1;
        let side = piece.side.take().expect("only a backed piece is detached");
        let frame = self.frame(&mut state, id.size, Some(side));
        state.pages.move_chunks(range, frame.range);
        Ok(Some(frame))
    }

    fn attach(&self, id: PieceId, mut frame: ReorderFrame) -> Option<ReorderFrame> {
        assert_eq!(frame.range.size, id.size, "a frame has the size of its piece");
        _ = (self.hook)(PagingCall::Attach);
        let mut state = self.device.state();
        let Some(piece) = state.pages.ledger.spans.piece_mut(id) else { return Some(frame) };
        let (range, old_side) =
            (piece.range, core::mem::replace(&mut piece.side, frame.side.take()));
        state.pages.move_chunks(frame.range, range);
        drop(state);
        assert_eq!(old_side, None, "only a vacant piece is given a frame");
        None
    }

    fn open(&self, addresses: Range<u64>) -> Result {
        (self.hook)(PagingCall::Open)?;
        self.device.alive()?.pages.ledger.spans.open(&addresses)
    }

    fn create_frame(&self, size: u64, side: FrameSide) -> Result<ReorderFrame> {
        (self.hook)(PagingCall::CreateFrame(size, side))?;
        let mut state = self.device.alive()?;
        state.pages.ledger.create_frame(size, side)?;
        Ok(self.frame(&mut state, size, Some(side)))
    }

    unsafe fn save(&self, frame: &ReorderFrame, host: &[Range<u64>]) -> Result<Event> {
        let copy = |[source, target]: [_; 2]| FrameJob::Copy { source, target };
        self.submit(
            (PagingCall::Copy(host.len()), &self.saves),
            self.parts(frame, host)?.into_iter().map(copy),
        )
    }

    unsafe fn load(&self, frame: &ReorderFrame, host: &[Range<u64>]) -> Result<Event> {
        let copy = |[target, source]: [_; 2]| FrameJob::Copy { source, target };
        self.submit(
            (PagingCall::Copy(host.len()), &self.loads),
            self.parts(frame, host)?.into_iter().map(copy),
        )
    }

    unsafe fn examine(
        &self,
        frame: &ReorderFrame,
        prints: u64,
        size_at: Option<u64>,
    ) -> Result<Event> {
        let prints_size = frame.range.size.div_ceil(FINGERPRINT_CHUNK) * size_of::<u128>() as u64;
        let written = [Some(prints..prints + prints_size), size_at.map(|at| at..at + 8)];
        let results =
            written.iter().flatten().map(|it| self.in_a_slab(it)).collect::<Result<_>>()?;
        let measure = size_at.map(|at| (at, self.packed_eighths.clone()));
        let job = FrameJob::Examine { frame: frame.range, results, prints, measure };
        self.submit((PagingCall::Examine, &self.examinations), [job])
    }

    unsafe fn pack(&self, plain: &ReorderFrame, packed: &ReorderFrame) -> Result<Event> {
        let eighths = self.packed_eighths.clone();
        let job = FrameJob::Pack { plain: plain.range, packed: packed.range, eighths };
        self.submit((PagingCall::Pack, &self.packings), [job])
    }

    unsafe fn unpack(&self, packed: &ReorderFrame, plain: &ReorderFrame) -> Result<Event> {
        let job = FrameJob::Unpack { packed: packed.range, plain: plain.range };
        self.submit((PagingCall::Unpack, &self.unpackings), [job])
    }

    fn has_passed(&self, end: &Event) -> Result<bool> {
        (self.hook)(PagingCall::Poll)?;
        Ok(end.timeline.reached()? >= end.value)
    }
}
