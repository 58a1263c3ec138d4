//! The back end and the ledger, and the steps that need both: taking frames from pieces, giving frames to
//! pieces, and opening allocations. Each lets go of the ledger's lock while it calls the back end.

use std::ops::RangeInclusive;
use std::sync::{Mutex, MutexGuard, PoisonError};

use restow_storage::StorageError;
use restow_storage::paging::{FrameSide, Paging};

use crate::allocations::AllocationId;
use crate::frames::Frame;
use crate::ledger::Ledger;
use crate::piece::{Place, Queue, Saved};
use crate::pieces::Row;

pub(crate) type Result<T = ()> = std::result::Result<T, StorageError>;

/// So many of the oldest idle pieces are searched for one of the size that is needed.
const IDLE_CANDIDATES: usize = 64;

pub(crate) struct Shared<P: Paging> {
    /// It is dropped first, with its frames.
    ledger: Mutex<Ledger<P>>,
    pub(crate) back_end: P,
}

/// The earliest launch on each stream that one search has found unfinished. It asks about no later one.
#[derive(Default)]
pub(crate) struct Unfinished(Vec<(u64, u64)>);

/// A frame that has been taken from a piece, with the piece's copy.
pub(crate) type Detached<F> = (Frame<F>, Option<Saved<F>>);

impl<P: Paging> Shared<P> {
    pub(crate) fn new(back_end: P) -> Self {
        Self { ledger: Mutex::new(Ledger::new(&back_end)), back_end }
    }

    /// A panic under the lock has ended the call that it was in already.
    pub(crate) fn ledger(&self) -> MutexGuard<'_, Ledger<P>> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Maps an allocation whose pieces are settled. The caller holds it as a launch does.
    pub(crate) fn open<'a>(
        &'a self,
        ledger: MutexGuard<'a, Ledger<P>>,
        id: AllocationId,
    ) -> (MutexGuard<'a, Ledger<P>>, Result) {
        let addresses = ledger.table.allocations.addresses(id);
        drop(ledger);
        let opened = self.back_end.open(addresses);
        let mut ledger = self.ledger();
        // A piece that never leaves would keep a stamp of every stream that there has ever been.
        let has_passed = |event: &P::Event| self.back_end.has_passed(event) == Ok(true);
        if ledger.table.pieces_of(id).any(|piece| piece.stamps.is_long()) {
            ledger.table.change_pieces(id, |piece| piece.stamps.prune(has_passed));
        }
        let allocation = ledger.table.allocations.get_mut(id);
        allocation.is_open |= opened.is_ok();
        // If it has been freed meanwhile, its pieces may have gone, and nothing will use it.
        let opened = if allocation.is_freed { Ok(()) } else { opened };
        (ledger, opened)
    }

    /// Takes the frame of a piece, if the piece is still in `queue` and its uses have finished. The piece
    /// then travels until [`end_trip`](Self::end_trip).
    pub(crate) fn detach(
        &self,
        (queue, row): (Queue, Row),
        unfinished: &mut Unfinished,
    ) -> Result<Option<Detached<P::Frame>>> {
        let mut ledger = self.ledger();
        while ledger.table.pieces.is_in(queue, row)
            && let Some(stamp) = ledger.table.pieces[row].stamps.first().cloned()
        {
            drop(ledger);
            let (stream, launch) = (stamp.stream, stamp.launch);
            let is_later = unfinished.0.iter().any(|it| it.0 == stream && it.1 <= launch);
            if is_later || !self.back_end.has_passed(&stamp.event)? {
                unfinished.0.extend((!is_later).then_some((stream, launch)));
                return Ok(None);
            }
            ledger = self.ledger();
            ledger.table.pieces.change(row, |piece| {
                piece.stamps.forget(|it| it.stream == stream && it.launch <= launch);
            });
        }
        if !ledger.table.pieces.is_in(queue, row) {
            return Ok(None);
        }
        let (id, place, copy) = ledger.table.pieces.change(row, |piece| {
            (piece.id, std::mem::replace(&mut piece.place, Place::Travelling), piece.copy.take())
        });
        let Place::Backed(side) = place else { unreachable!("only a backed piece is detached") };
        drop(ledger);
        match self.back_end.detach(id) {
            Ok(Some(memory)) => Ok(Some((Frame { memory, size: id.size, side }, copy))),
            gone_or_failed => {
                let place = if gone_or_failed.is_ok() { Place::Vacant } else { place };
                let pieces = &mut self.ledger().table.pieces;
                pieces.change(row, |piece| (piece.place, piece.copy) = (place, copy));
                gone_or_failed.map(|_| None)
            }
        }
    }

    /// Gives a travelling piece its copy, and a frame with its bytes in it if it is to be backed.
    pub(crate) fn end_trip(
        &self,
        row: Row,
        frame: Option<Frame<P::Frame>>,
        copy: Option<Saved<P::Frame>>,
    ) {
        let (mut place, mut unused) = (Place::Vacant, None);
        if let Some(Frame { memory, size, side }) = frame {
            let id = self.ledger().table.pieces[row].id;
            unused = self.back_end.attach(id, memory).map(|memory| Frame { memory, size, side });
            place = if unused.is_none() { Place::Backed(side) } else { Place::Vacant };
        }
        let pieces = &mut self.ledger().table.pieces;
        unused.into_iter().for_each(|frame| pieces.spares.add(frame));
        pieces.change(row, |piece| {
            (piece.place, piece.copy, piece.must_leave) = (place, copy, false)
        });
    }

    /// A device frame of one of these sizes, if there is room now. A new one has the smallest size.
    pub(crate) fn find_frame(&self, sizes: RangeInclusive<u64>) -> Result<Option<Frame<P::Frame>>> {
        let size = *sizes.start();
        loop {
            let mut ledger = self.ledger();
            let (limit, spares) = (ledger.limit, &mut ledger.table.pieces.spares);
            if let Some(frame) = spares.take(sizes.clone()) {
                return Ok(Some(frame));
            }
            let excess = (self.back_end.device_bytes() + size).saturating_sub(limit);
            let in_the_way = (1..=spares.bytes).contains(&excess);
            let in_the_way = in_the_way.then(|| spares.take_to_release(excess));
            drop(ledger);
            if excess == 0 {
                match self.create_frame(size, FrameSide::Device) {
                    // Something else has taken the memory. The owner raises the limit once it is back.
                    Err(StorageError::OutOfMemory) => {
                        let mut ledger = self.ledger();
                        ledger.limit = ledger.limit.min(self.back_end.device_bytes() + size - 1);
                    }
                    created => return created.map(Some),
                }
            } else if in_the_way.is_none() && !self.reclaim_idle(size)? {
                return Ok(None);
            }
        }
    }

    pub(crate) fn create_frame(&self, size: u64, side: FrameSide) -> Result<Frame<P::Frame>> {
        self.back_end.create_frame(size, side).map(|memory| Frame { memory, size, side })
    }

    /// Gives spare frames and idle pieces' memory back to the driver, until at most `bytes` are held.
    pub(crate) fn shrink_to(&self, bytes: u64) -> Result {
        while let excess @ 1.. = self.back_end.device_bytes().saturating_sub(bytes) {
            let spare = self.ledger().table.pieces.spares.take_to_release(excess);
            if spare.is_none() && !self.reclaim_idle(0)? {
                break;
            }
        }
        Ok(())
    }

    /// Makes a spare frame of one idle piece whose uses have finished, if possible one of this size.
    fn reclaim_idle(&self, size: u64) -> Result<bool> {
        let ledger = self.ledger();
        let pieces = &ledger.table.pieces;
        let mut rows: Vec<_> =
            pieces.queue(Queue::Idle).take(IDLE_CANDIDATES).map(|it| it.row).collect();
        rows.sort_by_key(|&row| pieces[row].id.size != size);
        drop(ledger);
        let mut unfinished = Unfinished::default();
        for row in rows {
            let Some((frame, copy)) = self.detach((Queue::Idle, row), &mut unfinished)? else {
                continue;
            };
            let mut ledger = self.ledger();
            // An allocation may have been placed in the piece, and written, just before the unmapping.
            if ledger.table.pieces[row].keepers > 0 {
                drop(ledger);
                self.end_trip(row, Some(frame), copy);
                continue;
            }
            ledger.table.pieces.spares.add(frame);
            drop(ledger);
            self.end_trip(row, None, copy);
            return Ok(true);
        }
        Ok(false)
    }
}
