//! The table of pieces, and the memory that holds nothing.
//!
//! Every change goes through [`Pieces::change`], which takes back the memory that the piece no longer
//! needs, and puts the piece in the one queue that its state calls for.

use std::collections::BTreeSet;
use std::ops::Index;

use hashbrown::HashMap;
use restow_storage::paging::{FrameSide, Paging, PieceId};
use slab::Slab;

use crate::frames::SpareFrames;
use crate::host::HostMemory;
use crate::piece::{Piece, Place, QUEUES, Queue, SUMS, Saved, Sum};

/// A row of the table.
pub(crate) type Row = usize;

/// A piece's place in a queue. Those that a launch waits for come first, and then the oldest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket {
    pub(crate) can_wait: bool,
    turn: u64,
    pub(crate) row: Row,
}

pub(crate) struct Pieces<P: Paging> {
    /// Each piece, with the turn that it has from when its wishes last changed.
    table: Slab<(Piece<P>, u64)>,
    rows: HashMap<PieceId, Row>,
    /// The pieces in each queue, and the sum of their sizes.
    queues: [(BTreeSet<Ticket>, u64); QUEUES],
    turns: u64,
    sums: [u64; SUMS],
    pub(crate) travelling: usize,
    pub(crate) host: HostMemory,
    pub(crate) spares: SpareFrames<P::Frame>,
}

impl<P: Paging> Pieces<P> {
    pub(crate) fn new() -> Self {
        let (table, rows, queues, turns, sums, travelling, host) = Default::default();
        Self { table, rows, queues, turns, sums, travelling, host, spares: SpareFrames::new() }
    }

    pub(crate) fn get(&self, id: PieceId) -> Option<&Piece<P>> {
        Some(&self[*self.rows.get(&id)?])
    }

    /// Changes a piece that may have no row yet, and returns its row.
    pub(crate) fn change_by_id(
        &mut self,
        (id, back_end): (PieceId, &P),
        change: impl FnOnce(&mut Piece<P>),
    ) -> Row {
        let is_new = !self.rows.contains_key(&id);
        let insert = || self.table.insert((Piece::new(id, Place::Vacant), 0));
        let row = *self.rows.entry(id).or_insert_with(insert);
        self.change(row, |piece| {
            if is_new && back_end.is_backed(id) {
                piece.place = Place::Backed(FrameSide::Device);
            }
            change(piece);
        });
        row
    }

    /// Changes a piece. One that ends up vacant with no allocation in it is forgotten.
    pub(crate) fn change<R>(&mut self, row: Row, change: impl FnOnce(&mut Piece<P>) -> R) -> R {
        let (old_entry, piece) = (self.entry(row), &mut self.table[row].0);
        let wishes = |piece: &Piece<P>| (piece.owners > 0, piece.is_wanted(), piece.packed_by > 0);
        let (old_wishes, old_shares) = (wishes(piece), piece.shares());
        self.travelling -= usize::from(piece.place == Place::Travelling);
        let result = change(piece);
        self.travelling += usize::from(piece.place == Place::Travelling);
        piece.is_urgent &= piece.wanted_by > 0 && !piece.is_settled();
        self.take_needless_memory(row);

        let (piece, turn) = &mut self.table[row];
        if piece.place != Place::Travelling {
            piece.had_changed = piece.copy.as_ref().map(|copy| copy.had_changed);
        }
        if wishes(piece) != old_wishes {
            self.turns += 1;
            *turn = self.turns;
        }
        for (sum, (old, new)) in
            self.sums.iter_mut().zip(old_shares.into_iter().zip(piece.shares()))
        {
            *sum = *sum - old + new;
        }
        let (size, is_gone) = (piece.id.size, piece.place == Place::Vacant && piece.owners == 0);
        let entry = self.entry(row);
        if entry != old_entry {
            if let Some((queue, ticket)) = old_entry {
                let (tickets, bytes) = &mut self.queues[queue as usize];
                tickets.remove(&ticket);
                *bytes -= size;
            }
            if let Some((queue, ticket)) = entry {
                let (tickets, bytes) = &mut self.queues[queue as usize];
                tickets.insert(ticket);
                *bytes += size;
            }
        }
        if is_gone {
            self.rows.remove(&self.table.remove(row).0.id);
        }
        result
    }

    fn entry(&self, row: Row) -> Option<(Queue, Ticket)> {
        let (piece, turn) = &self.table[row];
        Some((piece.queue()?, Ticket { can_wait: !piece.is_urgent, turn: *turn, row }))
    }

    fn take_needless_memory(&mut self, row: Row) {
        let piece = &mut self.table[row].0;
        if piece.copy.is_some() {
            let is_needless = piece.has_needless_frame();
            let frame = piece.copy.as_mut().and_then(|it| it.on_device.take_if(|_| is_needless));
            frame.into_iter().for_each(|frame| self.spares.add(frame));
            let is_empty = |copy: &Saved<_>| copy.on_device.is_none() && copy.on_host.is_empty();
            let copy = piece.copy.take_if(|copy| piece.keepers == 0 || is_empty(copy));
            self.take_back(copy);
        }
    }

    /// Makes the memory of a copy spare.
    pub(crate) fn take_back(&mut self, copy: Option<Saved<P::Frame>>) {
        if let Some(Saved { on_host, on_device, .. }) = copy {
            self.host.give(on_host);
            on_device.into_iter().for_each(|frame| self.spares.add(frame));
        }
    }

    /// Frees the host memory of pieces whose bytes are on the device too, until this much is free.
    pub(crate) fn drop_host_copies(&mut self, free_bytes: u64) {
        let is_twice = |piece: &Piece<P>| {
            let is_backed = matches!(piece.place, Place::Backed(_));
            piece.copy.as_ref().is_some_and(|copy| is_backed || copy.on_device.is_some())
        };
        for row in self.rows_where(is_twice) {
            if self.host.free_bytes < free_bytes {
                let take = |copy: &mut Saved<_>| std::mem::take(&mut copy.on_host);
                let ranges = self.change(row, |piece| piece.copy.as_mut().map(take));
                self.host.give(ranges.into_iter().flatten());
            }
        }
    }

    /// The pieces of a queue, in order.
    pub(crate) fn queue(&self, queue: Queue) -> impl Iterator<Item = Ticket> {
        self.queues[queue as usize].0.iter().copied()
    }

    pub(crate) fn is_in(&self, queue: Queue, row: Row) -> bool {
        self.table.get(row).is_some_and(|(piece, _)| piece.queue() == Some(queue))
    }

    pub(crate) fn bytes_in(&self, queue: Queue) -> u64 {
        self.queues[queue as usize].1
    }

    pub(crate) fn sum(&self, sum: Sum) -> u64 {
        self.sums[sum as usize]
    }

    pub(crate) fn rows_where(&self, is_wanted: impl Fn(&Piece<P>) -> bool) -> Vec<Row> {
        self.table.iter().filter(|(_, (piece, _))| is_wanted(piece)).map(|(row, _)| row).collect()
    }
}

impl<P: Paging> Index<Row> for Pieces<P> {
    type Output = Piece<P>;

    fn index(&self, row: Row) -> &Piece<P> {
        &self.table[row].0
    }
}
