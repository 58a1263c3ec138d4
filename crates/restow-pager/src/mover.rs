//! Works through the queues of the [piece table](crate::pieces): takes frames from pieces that leave or
//! are idle, and gives frames to pieces that are wanted. It does not choose what leaves.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use restow_storage::StorageError;
use restow_storage::paging::{FrameSide, Paging};

use crate::frames::SpareFrames;
use crate::host::HostMemory;
use crate::pieces::{HostCopy, Pieces, Place, Queue, Row};
use crate::trips::{Arrival, Departure, Progress};

type Result<T = ()> = core::result::Result<T, StorageError>;

/// Pieces leave in about the order of their last uses, so a search ends after this many that are in use.
const MOST_BUSY: usize = 8;
/// So many of the oldest idle pieces are searched for one of the size that is needed.
const IDLE_CANDIDATES: usize = 64;

pub(crate) struct Mover<P: Paging> {
    pub(crate) back_end: P,
    pub(crate) pieces: Pieces<P::Event>,
    pub(crate) host: HostMemory,
    spares: SpareFrames<P::Frame>,
    departures: Vec<Departure<P>>,
    /// In the order in which they will finish.
    arrivals: VecDeque<Arrival<P>>,
    /// The most device memory to hold.
    pub(crate) limit: u64,
    /// The host memory that departures are waiting for.
    pub(crate) lacking_host_bytes: u64,
    /// Whether departures wait for host memory that will not come.
    is_host_full: bool,
    /// The back end's count of changes when removed pieces were last looked for.
    changes: u64,
    pub(crate) saved_bytes: u64,
    pub(crate) fetched_bytes: u64,
}

impl<P: Paging> Mover<P> {
    pub(crate) fn new(mut back_end: P) -> Self {
        let mut pieces = Pieces::new();
        for id in back_end.start() {
            let row = pieces.row_of(id);
            pieces.change(row, |piece| piece.place = Place::Backed(FrameSide::Device));
        }
        Self {
            changes: back_end.changes(),
            back_end,
            pieces,
            host: HostMemory::default(),
            spares: SpareFrames::new(),
            departures: Vec::new(),
            arrivals: VecDeque::new(),
            limit: u64::MAX,
            lacking_host_bytes: 0,
            is_host_full: false,
            saved_bytes: 0,
            fetched_bytes: 0,
        }
    }

    /// Does all that can be done now.
    pub(crate) fn advance(&mut self) -> Result {
        self.forget_removed_pieces();
        self.end_arrivals()?;
        self.start_departures()?;
        self.advance_departures()?;
        self.shrink_to(self.limit)?;
        for queue in [Queue::Urgent, Queue::Early] {
            while let Some(row) = { self.pieces.queue(queue).next() } {
                let Some(frame) = self.find_frame(self.pieces[row].id.size)? else {
                    return Ok(());
                };
                self.start_arrival(row, frame, FrameSide::Device)?;
            }
        }
        Ok(())
    }

    /// Whether a trip is under way, or a piece is waiting to start one.
    pub(crate) fn is_moving(&self) -> bool {
        let is_departing = !self.departures.is_empty() && !self.is_host_full;
        is_departing || !self.arrivals.is_empty() || self.pieces.bytes_in(Queue::Leaving) > 0
    }

    /// Whether memory is at hand to give back over the limit, or to give to the next piece that waits.
    pub(crate) fn has_memory_to_move(&self) -> bool {
        let (held, idle) = (self.back_end.device_bytes(), self.pieces.bytes_in(Queue::Idle));
        let next = self.pieces.queue(Queue::Urgent).chain(self.pieces.queue(Queue::Early)).next();
        let fits = |row| held - self.spares.bytes + self.pieces[row].id.size <= self.limit;
        (held > self.limit && self.has_unused_memory())
            || next.is_some_and(|row| idle > 0 || fits(row))
    }

    /// Whether there are spare frames or idle pieces.
    pub(crate) fn has_unused_memory(&self) -> bool {
        self.spares.bytes + self.pieces.bytes_in(Queue::Idle) > 0
    }

    /// How much more must leave before a launch can go on or the limit is met, if waiting will not help.
    pub(crate) fn shortfall(&self) -> Option<u64> {
        let urgent =
            self.pieces.queue(Queue::Urgent).next().map_or(0, |it| self.pieces[it].id.size);
        let held = self.back_end.device_bytes() - self.spares.bytes;
        let lacking = (held + urgent).saturating_sub(self.limit);
        let may_wait = self.is_moving() || self.pieces.bytes_in(Queue::Idle) > 0;
        (lacking > 0 && !may_wait).then_some(lacking)
    }

    pub(crate) fn is_host_full(&self) -> bool {
        self.is_host_full
    }

    /// Backs the most urgent piece with host memory.
    pub(crate) fn serve_from_host(&mut self) -> Result {
        let Some(row) = self.pieces.queue(Queue::Urgent).next() else { return Ok(()) };
        let frame = self.back_end.create_frame(self.pieces[row].id.size, FrameSide::Host)?;
        self.start_arrival(row, frame, FrameSide::Host)
    }

    /// Gives spare frames and idle pieces' memory back to the driver, until at most `bytes` are held.
    pub(crate) fn shrink_to(&mut self, bytes: u64) -> Result {
        loop {
            self.spares.release(self.back_end.device_bytes().saturating_sub(bytes));
            if self.back_end.device_bytes() <= bytes || !self.reclaim_idle(0)? {
                return Ok(());
            }
        }
    }

    /// Gives up the copy of a piece, if it has one.
    pub(crate) fn drop_copy(&mut self, row: Row) {
        let copy = self.pieces.change(row, |piece| piece.copy.take());
        self.host.give(copy.into_iter().flat_map(|copy| copy.ranges));
    }

    /// Gives up copies of pieces that are on the device, until this much host memory is free.
    pub(crate) fn drop_spare_copies(&mut self, free_bytes: u64) {
        let backed = self.pieces.iter().filter(|(_, it)| matches!(it.place, Place::Backed(_)));
        let rows: Vec<_> = backed.filter(|(_, it)| it.copy.is_some()).map(|(row, _)| row).collect();
        for row in rows {
            if self.host.free_bytes < free_bytes {
                self.drop_copy(row);
            }
        }
    }

    fn forget_removed_pieces(&mut self) {
        if core::mem::replace(&mut self.changes, self.back_end.changes()) != self.changes {
            let idle = self.pieces.queue(Queue::Idle);
            let removed: Vec<_> =
                idle.filter(|&it| !self.back_end.exists(self.pieces[it].id)).collect();
            for row in removed {
                self.pieces.change(row, |piece| piece.place = Place::Vacant);
            }
        }
    }

    fn start_departures(&mut self) -> Result {
        let mut busy = 0;
        while busy < MOST_BUSY
            && let Some(row) = { self.pieces.queue(Queue::Leaving).nth(busy) }
        {
            if self.pieces.stamps_mut(row).have_passed(&mut self.back_end)? {
                self.detach(row)?;
            } else {
                busy += 1;
            }
        }
        Ok(())
    }

    /// Takes the frame of a piece whose uses have finished. The piece's bytes are saved if it has owners.
    fn detach(&mut self, row: Row) -> Result {
        let (id, place, owners) =
            { (self.pieces[row].id, self.pieces[row].place, self.pieces[row].owners) };
        let Place::Backed(side) = place else { unreachable!("only a backed piece is detached") };
        let frame = self.back_end.detach(id)?;
        let copy = self.pieces.change(row, |piece| {
            piece.place = if owners > 0 { Place::Travelling } else { Place::Vacant };
            piece.must_leave = false;
            piece.copy.take()
        });
        match frame {
            Some(frame) if owners > 0 => {
                self.departures.push(Departure::new(row, (frame, side, id.size), copy));
            }
            Some(frame) => self.keep_spare(frame, side, id.size),
            None => assert_eq!(owners, 0, "a piece was removed with an allocation in it"),
        }
        Ok(())
    }

    fn advance_departures(&mut self) -> Result {
        let (mut index, mut lacking, mut is_any_running) = (0, 0, false);
        while let Some(departure) = self.departures.get_mut(index) {
            let progress =
                departure.advance(&mut self.back_end, &mut self.host, &mut self.saved_bytes)?;
            let piece = &self.pieces[departure.row];
            // A piece that is wanted again keeps its frame, unless it is on its way from the host's side.
            let stays = piece.wanted_by > 0 && departure.side == FrameSide::Device;
            let may_give_up =
                stays || piece.owners == 0 || (piece.wanted_by > 0 && self.is_host_full);
            match progress {
                Progress::Running => (index, is_any_running) = (index + 1, true),
                Progress::NeedsHostMemory(bytes) if !may_give_up => {
                    (index, lacking) = (index + 1, lacking + bytes);
                }
                Progress::NeedsHostMemory(_) | Progress::Done => {
                    let departure = self.departures.remove(index);
                    let (row, side) = (departure.row, departure.side);
                    let (frame, copy) = departure.end(progress, &mut self.host);
                    let keeps_frame = stays || (copy.is_none() && self.pieces[row].owners > 0);
                    self.end_trip(row, (frame, side), keeps_frame, copy);
                }
            }
        }
        let free_before = self.host.free_bytes;
        if lacking > 0 && self.host.is_capped {
            self.drop_spare_copies(free_before + lacking);
        }
        let is_stuck =
            !is_any_running && self.arrivals.is_empty() && self.host.free_bytes == free_before;
        self.lacking_host_bytes = lacking;
        self.is_host_full = lacking > 0 && self.host.is_capped && is_stuck;
        Ok(())
    }

    /// A frame for a piece, if there is room now.
    fn find_frame(&mut self, size: u64) -> Result<Option<P::Frame>> {
        loop {
            if let Some(frame) = self.spares.take(size) {
                return Ok(Some(frame));
            }
            let excess = (self.back_end.device_bytes() + size).saturating_sub(self.limit);
            if excess <= self.spares.bytes {
                self.spares.release(excess);
                match self.back_end.create_frame(size, FrameSide::Device) {
                    // Something else has taken the memory. The owner raises the limit once it is back.
                    Err(StorageError::OutOfMemory) => {
                        self.limit = self.back_end.device_bytes() + size - 1;
                    }
                    created => return created.map(Some),
                }
            } else if !self.reclaim_idle(size)? {
                return Ok(None);
            }
        }
    }

    /// Makes a spare frame of one idle piece whose uses have finished, if possible one of this size.
    fn reclaim_idle(&mut self, size: u64) -> Result<bool> {
        let mut rows: Vec<_> = self.pieces.queue(Queue::Idle).take(IDLE_CANDIDATES).collect();
        rows.sort_by_key(|&row| self.pieces[row].id.size != size);
        for row in rows {
            if self.pieces.stamps_mut(row).have_passed(&mut self.back_end)? {
                return self.detach(row).map(|()| true);
            }
        }
        Ok(false)
    }

    fn start_arrival(&mut self, row: Row, frame: P::Frame, side: FrameSide) -> Result {
        let Some(copy) = &self.pieces[row].copy else {
            // Nothing has been written to the piece yet.
            self.end_trip(row, (frame, side), true, None);
            return Ok(());
        };
        // SAFETY: the arrival holds the copy until the event has passed.
        let loading = unsafe { self.back_end.load(&frame, &copy.ranges) }?;
        self.fetched_bytes += self.pieces[row].id.size;
        let copy = self.pieces.change(row, |piece| {
            piece.place = Place::Travelling;
            piece.copy.take()
        });
        self.arrivals.extend(copy.map(|copy| Arrival { row, frame, side, copy, loading }));
        Ok(())
    }

    fn end_arrivals(&mut self) -> Result {
        while let Some(first) = self.arrivals.front()
            && self.back_end.has_passed(&first.loading)?
            && let Some(Arrival { row, frame, side, copy, .. }) = self.arrivals.pop_front()
        {
            self.end_trip(row, (frame, side), true, Some(copy));
        }
        Ok(())
    }

    /// Gives a piece its copy, and its frame too if it `keeps_frame`.
    fn end_trip(
        &mut self,
        row: Row,
        (frame, side): (P::Frame, FrameSide),
        keeps_frame: bool,
        mut copy: Option<HostCopy>,
    ) {
        let id = self.pieces[row].id;
        let unowned = copy.take_if(|_| self.pieces[row].owners == 0);
        self.host.give(unowned.into_iter().flat_map(|copy| copy.ranges));
        let spare = if keeps_frame { self.back_end.attach(id, frame) } else { Some(frame) };
        let place = if spare.is_some() { Place::Vacant } else { Place::Backed(side) };
        spare.into_iter().for_each(|frame| self.keep_spare(frame, side, id.size));
        self.pieces.change(row, |piece| (piece.place, piece.copy) = (place, copy));
    }

    fn keep_spare(&mut self, frame: P::Frame, side: FrameSide, size: u64) {
        if side == FrameSide::Device {
            self.spares.add(size, frame);
        }
    }
}
