//! Works through the queues of the [piece table](crate::pieces): takes frames from pieces that leave, and
//! gives frames to pieces that are wanted. It does not choose what leaves. One thread runs it at a time.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use restow_storage::paging::{FrameSide, Paging};

use crate::departure::{Departure, Progress};
use crate::frames::Frame;
use crate::ledger::Ledger;
use crate::piece::{Piece, Place, Queue, Saved};
use crate::pieces::{Row, Ticket};
use crate::shared::{Result, Shared, Unfinished};

/// One round starts at most this many trips of each kind, so that neither way of the link runs dry while
/// the driver is busy with the other's mappings.
const MOST_STARTS: usize = 8;
/// Pieces leave in about the order of their last uses, so only this many are looked at.
const MOST_CANDIDATES: usize = 32;
/// While so many pieces are being packed, one on its way to the host waits for a frame that they leave.
const MOST_PACKING: usize = 4;
/// No more crosses each way at once. It keeps the link busy for a millisecond or two, and lets an urgent piece
/// pass, or one that is wanted again stay.
const MOST_ON_THE_LINK: u64 = 96 << 20;

/// Each kind of transfer runs in order, beside the other kinds.
#[derive(Clone, Copy)]
enum Kind {
    Load,
    Unpack,
    Send,
}

/// A trip of one step, which starts from a piece's copy.
struct Transfer<P: Paging> {
    row: Row,
    size: u64,
    /// The frame that will back the piece, if this step fills it.
    frame: Option<Frame<P::Frame>>,
    copy: Saved<P::Frame>,
    end: P::Event,
}

pub(crate) struct Mover<P: Paging> {
    departures: Vec<Departure<P>>,
    transfers: [VecDeque<Transfer<P>>; 3],
    /// The back end's count of changes when removed pieces were last looked for.
    changes: u64,
}

/// The next step of a vacant piece that is due on the device.
pub(crate) struct Arrival {
    queue: Queue,
    pub(crate) ticket: Ticket,
    /// The frames that would do for the step.
    pub(crate) sizes: RangeInclusive<u64>,
    /// Whether that frame only holds packed bytes.
    pub(crate) is_packed: bool,
}

impl Arrival {
    fn first_in<P: Paging>(ledger: &Ledger<P>, queue: Queue) -> Option<Self> {
        let ticket = ledger.table.pieces.queue(queue).next()?;
        let piece = &ledger.table.pieces[ticket.row];
        let is_packed = queue == Queue::Loading
            && piece.copy.as_ref().is_some_and(|copy| copy.packed_size.is_some());
        let least = piece.packed_frame_size.filter(|_| is_packed).unwrap_or(piece.id.size);
        let most = if piece.packed_by > 0 { least } else { piece.id.size };
        Some(Self { queue, ticket, sizes: least..=most, is_packed })
    }

    /// The one whose turn is next.
    pub(crate) fn next<P: Paging>(ledger: &Ledger<P>) -> Option<Self> {
        let firsts = [Queue::Filling, Queue::Loading].map(|queue| Self::first_in(ledger, queue));
        firsts.into_iter().flatten().min_by_key(|arrival| arrival.ticket)
    }
}

impl<P: Paging> Mover<P> {
    pub(crate) fn new() -> Self {
        Self { departures: Vec::new(), transfers: Default::default(), changes: 0 }
    }

    /// Does one round of all that can be done now.
    pub(crate) fn advance(&mut self, shared: &Shared<P>) -> Result {
        let slabs_before = shared.ledger().table.pieces.host.slabs_added;
        self.forget_removed_pieces(shared);
        self.end_transfers(shared)?;
        self.start_departures(shared)?;
        let (mut lacking, is_any_running) = self.advance_departures(shared)?;
        lacking += self.start_sending(shared)?;
        let limit = shared.ledger().limit;
        shared.shrink_to(limit)?;
        self.start_arrivals(shared)?;

        let mut ledger = shared.ledger();
        let pieces = &mut ledger.table.pieces;
        // A slab that has come during the round may be all that was lacking.
        let lacking = if pieces.host.slabs_added == slabs_before { lacking } else { 0 };
        let (free_before, is_short) =
            (pieces.host.free_bytes, lacking > 0 && pieces.host.is_capped);
        if is_short {
            pieces.drop_host_copies(free_before + lacking);
        }
        let is_stuck = !is_any_running && !self.is_transferring();
        ledger.is_host_full = is_short && is_stuck && pieces.host.free_bytes == free_before;
        ledger.lacking_host_bytes = lacking;
        ledger.is_crossing =
            self.bytes_in(Kind::Load) + self.bytes_in(Kind::Send) + self.saving() > 0;
        Ok(())
    }

    fn bytes_in(&self, kind: Kind) -> u64 {
        self.transfers[kind as usize].iter().map(|transfer| transfer.size).sum()
    }

    fn saving(&self) -> u64 {
        self.departures.iter().map(Departure::bytes_being_saved).sum()
    }

    fn is_transferring(&self) -> bool {
        self.transfers.iter().any(|transfers| !transfers.is_empty())
    }

    pub(crate) fn forget_removed_pieces(&mut self, shared: &Shared<P>) {
        let changes = shared.back_end.changes();
        if std::mem::replace(&mut self.changes, changes) != changes {
            let pieces = &mut shared.ledger().table.pieces;
            let unused = pieces.queue(Queue::Idle).chain(pieces.queue(Queue::Lingering));
            let is_removed = |&row: &Row| !shared.back_end.is_backed(pieces[row].id);
            for row in unused.map(|it| it.row).filter(is_removed).collect::<Vec<_>>() {
                pieces.change(row, |piece| piece.place = Place::Vacant);
            }
        }
    }

    fn start_departures(&mut self, shared: &Shared<P>) -> Result {
        let leaving: Vec<_> =
            shared.ledger().table.pieces.queue(Queue::Leaving).take(MOST_CANDIDATES).collect();
        let most =
            self.departures.len() + if self.saving() < MOST_ON_THE_LINK { MOST_STARTS } else { 0 };
        let mut unfinished = Unfinished::default();
        for Ticket { row, .. } in leaving {
            if self.departures.len() < most
                && let Some(detached) = shared.detach((Queue::Leaving, row), &mut unfinished)?
            {
                self.departures.push(Departure::new(row, detached));
            }
        }
        Ok(())
    }

    /// Returns the host memory that departures lack, and whether any is running.
    fn advance_departures(&mut self, shared: &Shared<P>) -> Result<(u64, bool)> {
        let (mut index, mut lacking, mut is_any_running) = (0, 0, false);
        // A frame to pack into will soon be free if a trip holds two, or is taking one's bytes to the host.
        let mut may_wait = self.departures.iter().any(Departure::is_writing)
            || !self.transfers[Kind::Send as usize].is_empty()
            || shared.ledger().table.pieces.bytes_in(Queue::Sending) > 0;
        may_wait &= !shared.ledger().is_host_full;
        let mut packing = self.departures.iter().filter(|it| it.is_packing()).count();
        while let Some(departure) = self.departures.get_mut(index) {
            departure.may_take_room = packing < MOST_PACKING;
            packing -= usize::from(departure.is_packing());
            let progress = departure.advance(shared)?;
            packing += usize::from(departure.is_packing());
            match progress {
                Progress::NeedsFrame if !may_wait => departure.crosses_plain = true,
                Progress::NeedsFrame => index += 1,
                Progress::NeedsHostMemory(bytes) => (index, lacking) = (index + 1, lacking + bytes),
                Progress::Running => {
                    may_wait |= departure.is_writing();
                    (index, is_any_running) = (index + 1, true);
                }
                progress => self.departures.remove(index).end(shared, progress),
            }
        }
        Ok((lacking, is_any_running))
    }

    /// Starts to copy packed frames to the host. Returns the host memory that the rest of them lack.
    fn start_sending(&mut self, shared: &Shared<P>) -> Result<u64> {
        while self.bytes_in(Kind::Send) < MOST_ON_THE_LINK {
            let mut ledger = shared.ledger();
            let pieces = &mut ledger.table.pieces;
            let Some(Ticket { row, .. }) = pieces.queue(Queue::Sending).next() else {
                return Ok(0);
            };
            let size = pieces[row].copy.as_ref().and_then(|it| it.packed_size).unwrap_or_default();
            let Some(on_host) = pieces.host.take(size) else { return Ok(size) };
            let (plain, copy) = pieces.change(row, set_out);
            drop(ledger);
            let mut copy = copy.expect("a piece that is sent has a copy");
            let packed = &copy.on_device.as_ref().expect("and that is on the device").memory;
            // SAFETY: the transfer holds the frame and the ranges until the event has passed.
            let started = unsafe { shared.back_end.save(packed, &on_host) };
            let mut ledger = shared.ledger();
            if started.is_ok() {
                ledger.traffic.saved += plain;
                ledger.traffic.crossed += size;
                copy.on_host = on_host;
            } else {
                ledger.table.pieces.host.give(on_host);
            }
            drop(ledger);
            self.follow(shared, Kind::Send, (row, size), (None, copy), started)?;
        }
        Ok(0)
    }

    fn start_arrivals(&mut self, shared: &Shared<P>) -> Result {
        // Once one queue has found no room, the other may only take frames that are spare.
        let (mut queues, mut has_room) = (vec![Queue::Filling, Queue::Loading], true);
        for _ in 0..2 * MOST_STARTS {
            let loading = self.bytes_in(Kind::Load);
            queues.retain(|&queue| queue != Queue::Loading || loading < MOST_ON_THE_LINK);
            let mut ledger = shared.ledger();
            let firsts = queues.iter().filter_map(|&queue| Arrival::first_in(&ledger, queue));
            let Some(arrival) = firsts.min_by_key(|it| it.ticket) else { break };
            let mut frame = ledger.table.pieces.spares.take(arrival.sizes.clone());
            drop(ledger);
            if frame.is_none() && has_room {
                frame = shared.find_frame(arrival.sizes.clone())?;
            }
            match frame {
                Some(frame) => self.start_arrival(shared, &arrival, frame)?,
                None => {
                    has_room = false;
                    queues.retain(|&queue| queue != arrival.queue);
                }
            }
        }
        Ok(())
    }

    /// For a device that has no room for a wanted piece: gives up a frame of packed bytes that wait to be
    /// unpacked, and has those unpacked from the host's side instead. False if there is no such frame.
    pub(crate) fn stage_on_host(&mut self, shared: &Shared<P>) -> Result<bool> {
        let mut ledger = shared.ledger();
        let pieces = &mut ledger.table.pieces;
        let is_staged = |copy: &Saved<P::Frame>| {
            let is_on_device =
                copy.on_device.as_ref().is_some_and(|it| it.side == FrameSide::Device);
            is_on_device && !copy.on_host.is_empty()
        };
        let is_found = |&row: &Row| pieces[row].copy.as_ref().is_some_and(is_staged);
        let Some(row) = pieces.queue(Queue::Filling).map(|it| it.row).find(is_found) else {
            return Ok(false);
        };
        let frame = pieces.change(row, |piece| piece.copy.as_mut()?.on_device.take());
        frame.into_iter().for_each(|frame| pieces.spares.add(frame));
        let arrival = Arrival::first_in(&ledger, Queue::Loading).filter(|it| it.is_packed);
        drop(ledger);
        arrival.map_or(Ok(()), |it| self.serve_from_host(shared, &it)).map(|()| true)
    }

    /// Takes an arrival's step with a frame on the host.
    pub(crate) fn serve_from_host(&mut self, shared: &Shared<P>, arrival: &Arrival) -> Result {
        let frame = shared.create_frame(*arrival.sizes.start(), FrameSide::Host)?;
        self.start_arrival(shared, arrival, frame)
    }

    fn start_arrival(
        &mut self,
        shared: &Shared<P>,
        &Arrival { queue, ticket: Ticket { row, .. }, is_packed, .. }: &Arrival,
        frame: Frame<P::Frame>,
    ) -> Result {
        let mut ledger = shared.ledger();
        // The program has gone on while the frame was found.
        let is_due = |it: Arrival| it.ticket.row == row && it.sizes.contains(&frame.size);
        if !Arrival::first_in(&ledger, queue)
            .is_some_and(|it| it.is_packed == is_packed && is_due(it))
        {
            ledger.table.pieces.spares.add(frame);
            return Ok(());
        }
        let (plain, copy) = ledger.table.pieces.change(row, set_out);
        drop(ledger);
        let Some(mut copy) = copy else {
            // Nothing has been written to the piece yet.
            shared.end_trip(row, Some(frame), None);
            return Ok(());
        };
        if let Some(packed) = &copy.on_device {
            // SAFETY: the transfer holds both frames until the event has passed.
            let started = unsafe { shared.back_end.unpack(&packed.memory, &frame.memory) };
            return self.follow(shared, Kind::Unpack, (row, plain), (Some(frame), copy), started);
        }
        // SAFETY: the transfer holds the frame and the copy until the event has passed.
        let started = unsafe { shared.back_end.load(&frame.memory, &copy.on_host) };
        let (size, mut frame) = (copy.packed_size.unwrap_or(plain), Some(frame));
        if started.is_ok() {
            copy.on_device = frame.take_if(|_| is_packed);
            let traffic = &mut shared.ledger().traffic;
            traffic.fetched += plain;
            traffic.crossed += size;
        }
        self.follow(shared, Kind::Load, (row, size), (frame, copy), started)
    }

    /// Follows a transfer that has started, or leaves its piece as it was.
    fn follow(
        &mut self,
        shared: &Shared<P>,
        kind: Kind,
        (row, size): (Row, u64),
        (frame, copy): (Option<Frame<P::Frame>>, Saved<P::Frame>),
        started: Result<P::Event>,
    ) -> Result {
        match started {
            Ok(end) => {
                self.transfers[kind as usize].push_back(Transfer { row, size, frame, copy, end });
                Ok(())
            }
            Err(error) => {
                frame.into_iter().for_each(|it| shared.ledger().table.pieces.spares.add(it));
                shared.end_trip(row, None, Some(copy));
                Err(error)
            }
        }
    }

    fn end_transfers(&mut self, shared: &Shared<P>) -> Result {
        for transfers in &mut self.transfers {
            while let Some(first) = transfers.front()
                && shared.back_end.has_passed(&first.end)?
                && let Some(Transfer { row, frame, mut copy, .. }) = transfers.pop_front()
            {
                // Packed bytes that were staged on the host's side have done their job once unpacked.
                copy.on_device.take_if(|it| frame.is_some() && it.side == FrameSide::Host);
                shared.end_trip(row, frame, Some(copy));
            }
        }
        Ok(())
    }
}

/// Makes a vacant piece travel. Returns its size and its copy.
fn set_out<P: Paging>(piece: &mut Piece<P>) -> (u64, Option<Saved<P::Frame>>) {
    piece.place = Place::Travelling;
    (piece.id.size, piece.copy.take())
}
