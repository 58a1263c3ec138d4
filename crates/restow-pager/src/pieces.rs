//! The table of pieces: where each one's bytes are, and what should happen to it next.
//!
//! A piece may hold parts of several allocations. It is *wanted* while any of those should be on the
//! device, and *idle* while it holds none. Every change goes through [`Pieces::change`], which puts the
//! piece in the one queue that its state calls for.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::ops::{Index, Range};

use hashbrown::HashMap;
use restow_storage::paging::{FrameSide, PieceId};
use slab::Slab;

use crate::stamps::Stamps;

/// A row of the table.
pub(crate) type Row = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Backed(FrameSide),
    Vacant,
    /// Vacant, and a [trip](crate::trips) has its frame.
    Travelling,
}

/// The bytes that a piece had when it last left.
#[derive(Debug)]
pub(crate) struct HostCopy {
    pub(crate) ranges: Vec<Range<u64>>,
    pub(crate) prints: Vec<u128>,
    /// Whether those bytes differed from the copy before.
    pub(crate) had_changed: bool,
}

#[derive(Debug)]
pub(crate) struct Piece<E> {
    pub(crate) id: PieceId,
    pub(crate) place: Place,
    /// How many allocations lie in it, and how many of those should be on the device.
    pub(crate) owners: u32,
    pub(crate) wanted_by: u32,
    /// Whether a launch is waiting for it.
    pub(crate) is_urgent: bool,
    /// Whether it must leave its host frame, even though it is wanted.
    pub(crate) must_leave: bool,
    pub(crate) copy: Option<HostCopy>,
    /// The last uses of the allocations that have been evicted from it or freed.
    pub(crate) stamps: Stamps<E>,
    /// When it joined its queue.
    turn: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queue {
    /// Backed, and to be evicted as soon as its uses have finished.
    Leaving,
    /// Backed with device memory that may be taken when another piece needs it.
    Idle,
    /// Vacant, and a launch waits for it.
    Urgent,
    /// Vacant, and to be fetched ahead of need.
    Early,
}

impl<E> Piece<E> {
    fn queue(&self) -> Option<Queue> {
        match self.place {
            Place::Backed(FrameSide::Device) if self.owners == 0 => Some(Queue::Idle),
            Place::Backed(_) if self.wanted_by == 0 || self.must_leave => Some(Queue::Leaving),
            Place::Vacant if self.wanted_by > 0 && self.is_urgent => Some(Queue::Urgent),
            Place::Vacant if self.wanted_by > 0 => Some(Queue::Early),
            _ => None,
        }
    }

    /// Whether work may be launched on it.
    pub(crate) fn is_settled(&self) -> bool {
        matches!(self.place, Place::Backed(_)) && !self.must_leave
    }

    pub(crate) fn is_served_from_host(&self) -> bool {
        self.place == Place::Backed(FrameSide::Host) && !self.must_leave
    }

    /// Whether it will probably have to be copied out when it leaves.
    pub(crate) fn seems_dirty(&self) -> bool {
        self.copy.as_ref().is_none_or(|copy| copy.had_changed)
    }

    /// What it adds to the bytes that are wanted on the device, and to those that lie only on the host.
    fn shares(&self) -> [u64; 2] {
        let is_on_host = self.wanted_by == 0 || self.is_served_from_host();
        [!is_on_host, is_on_host && self.owners > 0].map(|counts| self.id.size * u64::from(counts))
    }
}

#[derive(Debug)]
pub(crate) struct Pieces<E> {
    table: Slab<Piece<E>>,
    rows: HashMap<PieceId, Row>,
    /// The turn and the row of each piece in a queue, and the sum of their sizes.
    queues: [(BTreeSet<(u64, Row)>, u64); 4],
    turns: u64,
    /// The bytes that are on the device or on their way there.
    pub(crate) wanted_bytes: u64,
    /// The bytes of pieces with allocations in them that are not.
    pub(crate) away_bytes: u64,
}

impl<E> Pieces<E> {
    pub(crate) fn new() -> Self {
        let (table, rows, queues) = Default::default();
        Self { table, rows, queues, turns: 0, wanted_bytes: 0, away_bytes: 0 }
    }

    /// The row of a piece. A new row is vacant and idle, and lasts only if its first change ends that.
    pub(crate) fn row_of(&mut self, id: PieceId) -> Row {
        *self.rows.entry(id).or_insert_with(|| {
            self.table.insert(Piece {
                id,
                place: Place::Vacant,
                owners: 0,
                wanted_by: 0,
                is_urgent: false,
                must_leave: false,
                copy: None,
                stamps: Stamps::default(),
                turn: 0,
            })
        })
    }

    /// Changes a piece. A piece that ends up vacant and idle is forgotten, and must have no copy then.
    pub(crate) fn change<R>(&mut self, row: Row, change: impl FnOnce(&mut Piece<E>) -> R) -> R {
        let piece = &mut self.table[row];
        let (old_queue, [was_wanted, was_away]) = (piece.queue(), piece.shares());
        let result = change(piece);
        piece.is_urgent &= piece.wanted_by > 0 && !piece.is_settled();
        let (queue, [is_wanted, is_away]) = (piece.queue(), piece.shares());
        self.wanted_bytes = self.wanted_bytes - was_wanted + is_wanted;
        self.away_bytes = self.away_bytes - was_away + is_away;
        if queue != old_queue {
            if let Some((rows, bytes)) = old_queue.map(|it| &mut self.queues[it as usize]) {
                rows.remove(&(piece.turn, row));
                *bytes -= piece.id.size;
            }
            if let Some((rows, bytes)) = queue.map(|it| &mut self.queues[it as usize]) {
                self.turns += 1;
                piece.turn = self.turns;
                rows.insert((piece.turn, row));
                *bytes += piece.id.size;
            }
        }
        if piece.place == Place::Vacant && piece.owners == 0 {
            debug_assert!(piece.copy.is_none(), "a forgotten piece would leak its copy");
            self.rows.remove(&self.table.remove(row).id);
        }
        result
    }

    /// The stamps of a piece, which have no bearing on its queue.
    pub(crate) fn stamps_mut(&mut self, row: Row) -> &mut Stamps<E> {
        &mut self.table[row].stamps
    }

    /// The pieces of a queue, those that have waited longest first.
    pub(crate) fn queue(&self, queue: Queue) -> impl Iterator<Item = Row> {
        self.queues[queue as usize].0.iter().map(|&(_, row)| row)
    }

    pub(crate) fn bytes_in(&self, queue: Queue) -> u64 {
        self.queues[queue as usize].1
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Row, &Piece<E>)> {
        self.table.iter()
    }
}

impl<E> Index<Row> for Pieces<E> {
    type Output = Piece<E>;

    fn index(&self, row: Row) -> &Piece<E> {
        &self.table[row]
    }
}
