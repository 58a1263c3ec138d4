//! The simulated device as a pager's back end. All its work finishes at once.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;

use crate::StorageError;
use crate::ledger::Ledger;
use crate::lock::Lock;
use crate::packing::Contents;
use crate::paging::{FINGERPRINT_CHUNK, FrameSide, Paging, PieceId};
use crate::unpinned::write_findings;

type Result<T = ()> = core::result::Result<T, StorageError>;

/// The [`Paging`] of a [`SimStorage`](crate::sim::SimStorage). It holds no bytes, so it must be
/// [told](Self::note_write) which have changed. Its host memory can be an
/// [`UnpinnedSlab`](crate::paging::UnpinnedSlab).
#[derive(Debug)]
pub struct SimPaging {
    pub(crate) ledger: Arc<Lock<Ledger<()>>>,
    pub(crate) contents: Contents,
}

/// Simulated memory that backs no piece.
#[derive(Debug)]
pub struct SimFrame {
    ledger: Arc<Lock<Ledger<()>>>,
    size: u64,
    /// `None` once a piece has taken the memory.
    side: Option<FrameSide>,
    /// The version of the piece that it was taken from.
    version: u64,
}

impl Drop for SimFrame {
    fn drop(&mut self) {
        self.ledger.lock().release_frame(self.size, self.side);
    }
}

impl SimPaging {
    /// Changes the fingerprints of the pieces behind a range of addresses.
    pub fn note_write(&self, addresses: Range<u64>) {
        let spans = &mut self.ledger.lock().spans;
        for id in spans.pieces_behind(&addresses) {
            spans.piece_mut(id).into_iter().for_each(|piece| piece.version += 1);
        }
    }

    fn frame(&self, size: u64, side: Option<FrameSide>, version: u64) -> SimFrame {
        SimFrame { ledger: self.ledger.clone(), size, side, version }
    }
}

impl Paging for SimPaging {
    type Frame = SimFrame;
    type Event = ();

    fn start(&self) -> Vec<PieceId> {
        self.ledger.lock().start_paging()
    }

    fn pieces_behind(&self, addresses: Range<u64>) -> Vec<PieceId> {
        self.ledger.lock().spans.pieces_behind(&addresses)
    }

    fn is_backed(&self, piece: PieceId) -> bool {
        self.ledger.lock().spans.piece(piece).is_some_and(|piece| piece.side.is_some())
    }

    fn changes(&self) -> u64 {
        self.ledger.lock().spans.changes
    }

    fn device_bytes(&self) -> u64 {
        self.ledger.lock().frame_bytes
    }

    fn unit(&self) -> u64 {
        self.ledger.lock().span_unit()
    }

    fn can_pack(&self) -> bool {
        true
    }

    fn detach(&self, id: PieceId) -> Result<Option<SimFrame>> {
        Ok(self.ledger.lock().spans.piece_mut(id).map(|piece| {
            piece.unmappings += 1;
            self.frame(id.size, piece.side.take(), piece.version)
        }))
    }

    fn attach(&self, id: PieceId, mut frame: SimFrame) -> Option<SimFrame> {
        let is_taken =
            self.ledger.lock().spans.piece_mut(id).map(|piece| piece.side = frame.side.take());
        is_taken.is_none().then_some(frame)
    }

    fn open(&self, addresses: Range<u64>) -> Result {
        self.ledger.lock().spans.open(&addresses)
    }

    fn create_frame(&self, size: u64, side: FrameSide) -> Result<SimFrame> {
        self.ledger.lock().create_frame(size, side)?;
        Ok(self.frame(size, Some(side), 0))
    }

    unsafe fn save(&self, _: &SimFrame, _: &[Range<u64>]) -> Result {
        Ok(())
    }

    unsafe fn load(&self, _: &SimFrame, _: &[Range<u64>]) -> Result {
        Ok(())
    }

    unsafe fn examine(&self, frame: &SimFrame, prints: u64, packed_size: Option<u64>) -> Result {
        let all = (0..frame.size.div_ceil(FINGERPRINT_CHUNK)).map(|_| frame.version.into());
        let packed_size = packed_size.map(|at| (at, self.contents.packed_size(frame.size)));
        // SAFETY: the caller vouches for both addresses.
        unsafe { write_findings(prints, all, packed_size) };
        Ok(())
    }

    unsafe fn pack(&self, _: &SimFrame, _: &SimFrame) -> Result {
        Ok(())
    }

    unsafe fn unpack(&self, _: &SimFrame, _: &SimFrame) -> Result {
        Ok(())
    }

    fn has_passed(&self, (): &()) -> Result<bool> {
        Ok(true)
    }
}
