//! The journal of a replay under a pager.
//!
//! A pager moves pieces, and a journal speaks of allocations. So memory backs a piece's range only while
//! the piece has any, and an allocation is on the device while all of its pieces are.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::mpsc::{Receiver, channel};

use restow::Manager;
use restow::storage::Storage;
use restow::storage::paging::PieceId;

use super::pager::ReplayPager;
use crate::line::{Place, Record};
use crate::{Allocation, Event, Recorder};

/// A piece's span, and its offset there.
type Home = (u64, u64);

struct Piece {
    size: u64,
    /// Known once an allocation has lain in the piece.
    id: Option<PieceId>,
    is_backed: bool,
    /// The indices of the allocations that lie in it.
    owners: BTreeSet<usize>,
}

struct Placed {
    id: u64,
    place: Place,
    /// If it is stitched, the place in a span and the size of each part.
    parts: Vec<(Place, u64)>,
    pieces: Vec<Home>,
    is_on_device: bool,
    has_host_copy: bool,
}

impl Placed {
    /// Each part's place in its span, its place in the view, and its size.
    fn lent(&self) -> impl Iterator<Item = (Place, Place, u64)> {
        self.parts.iter().scan(self.place, |shown, &(home, size)| {
            let place = *shown;
            shown.offset += size;
            Some((home, place, size))
        })
    }

    fn lend_to_view(&self, recording: &Recorder) {
        self.lent()
            .for_each(|(home, shown, size)| recording.write(Record::Lend(home, shown, size)));
    }

    fn return_to_spans(&self, recording: &Recorder) {
        self.lent()
            .for_each(|(home, shown, size)| recording.write(Record::Lend(shown, home, size)));
    }
}

pub(super) struct PagedJournal {
    recording: Recorder,
    /// The manager's records of pieces and places, which know nothing of the pager.
    from_manager: Receiver<Record<'static>>,
    pieces: BTreeMap<Home, Piece>,
    allocations: HashMap<usize, Placed>,
    /// The parts that have been lent to a view for the manager's next allocation.
    lent: Vec<(Place, u64)>,
    /// The place and the parts of the manager's newest allocation.
    newest: (Option<Place>, Vec<(Place, u64)>),
    /// The pager's count of steps when its pieces were last looked at.
    followed: Option<u64>,
}

impl PagedJournal {
    pub(super) fn start<S: Storage>(manager: &Manager<S>, recording: Recorder) -> Self {
        let (sender, from_manager) = channel();
        manager.set_event_hook(move |event| {
            let record = match Record::of(event, |_| 0, &mut Vec::new()) {
                Some(Record::Allocate { id, size, place, .. }) => {
                    Record::Allocate { id, size, place, label: None }
                }
                Some(Record::Back(place, size)) => Record::Back(place, size),
                Some(Record::Unback(place, size)) => Record::Unback(place, size),
                Some(Record::Lend(from, to, size)) => Record::Lend(from, to, size),
                _ => return,
            };
            // Nobody listens once the replay is over.
            _ = sender.send(record);
        });
        let (pieces, allocations, lent, newest, followed) = Default::default();
        Self { recording, from_manager, pieces, allocations, lent, newest, followed }
    }

    /// The pieces that a range of a span touches, in order.
    fn pieces_in(&self, place: Place, size: u64) -> Vec<Home> {
        let before_the_end = self.pieces.range((place.page, 0)..(place.page, place.offset + size));
        let touched = before_the_end.rev().take_while(|(home, it)| home.1 + it.size > place.offset);
        let mut homes: Vec<_> = touched.map(|(&home, _)| home).collect();
        homes.reverse();
        homes
    }

    fn follow_the_manager(&mut self) {
        while let Ok(record) = self.from_manager.try_recv() {
            match record {
                Record::Back(Place { page, offset }, size) => {
                    let piece = Piece { size, id: None, is_backed: false, owners: BTreeSet::new() };
                    self.pieces.insert((page, offset), piece);
                }
                Record::Unback(Place { page, offset }, _) => {
                    let removed = self.pieces.remove(&(page, offset));
                    if removed.is_some_and(|piece| piece.is_backed) {
                        self.recording.write(record);
                    }
                }
                // What is lent from a view is going back to its span.
                Record::Lend(from, _, size) if !self.pieces_in(from, size).is_empty() => {
                    self.lent.push((from, size));
                }
                Record::Allocate { place, .. } => {
                    self.newest = (place, std::mem::take(&mut self.lent))
                }
                _ => {}
            }
        }
    }

    /// Writes what has happened to the pieces since the last call: first all that have left.
    pub(super) fn follow(&mut self, pager: &dyn ReplayPager) {
        self.follow_the_manager();
        if self.followed.replace(pager.steps()) == self.followed {
            return;
        }
        let has_changed =
            |piece: &Piece| piece.id.is_some_and(|id| pager.is_backed(id)) != piece.is_backed;
        let changed = self.pieces.iter().filter(|(_, piece)| has_changed(piece));
        let mut changed: Vec<_> = changed.map(|(&home, piece)| (!piece.is_backed, home)).collect();
        changed.sort_unstable();
        for (is_backed, home @ (page, offset)) in changed {
            let piece = self.pieces.get_mut(&home).expect("it was just listed");
            piece.is_backed = is_backed;
            let (place, size, owners) = (Place { page, offset }, piece.size, piece.owners.clone());
            if is_backed {
                self.recording.write(Record::Back(place, size));
                owners.into_iter().for_each(|index| self.fetch_if_whole(index));
            } else {
                owners.into_iter().for_each(|index| self.evict(index));
                self.recording.write(Record::Unback(place, size));
            }
        }
    }

    fn evict(&mut self, index: usize) {
        let placed = self.allocations.get_mut(&index).expect("an owner is live");
        if std::mem::take(&mut placed.is_on_device) {
            if !std::mem::replace(&mut placed.has_host_copy, true) {
                self.recording.write(Record::CopyToHost(placed.id));
            }
            self.recording.write(Record::Evict(placed.id));
            placed.return_to_spans(&self.recording);
        }
    }

    fn fetch_if_whole(&mut self, index: usize) {
        let placed = self.allocations.get_mut(&index).expect("an owner is live");
        if placed.pieces.iter().all(|home| self.pieces[home].is_backed) {
            placed.is_on_device = true;
            placed.lend_to_view(&self.recording);
            self.recording.write(Record::Fetch(placed.id, placed.place));
        }
    }

    /// Writes the manager's newest allocation, which the pager has brought. `ids` are its pieces.
    pub(super) fn allocate(
        &mut self,
        allocation: Allocation<'_>,
        ids: &[PieceId],
        pager: &dyn ReplayPager,
    ) {
        let Allocation { index, id, size, label, .. } = allocation;
        let (place, mut parts) = std::mem::take(&mut self.newest);
        let place = place.expect("the manager has told of the allocation");
        // Padding may reach into a piece that the pager does not bring.
        let mut left = size;
        parts.retain_mut(|(_, size)| {
            *size = left.min(*size);
            left -= *size;
            *size > 0
        });
        let whole = [(place, size)];
        let in_spans = if parts.is_empty() && size > 0 { &whole[..] } else { &parts };
        let pieces: Vec<_> =
            in_spans.iter().flat_map(|&(at, size)| self.pieces_in(at, size)).collect();
        for (home, &id) in pieces.iter().zip(ids) {
            if self.pieces.get_mut(home).is_some_and(|piece| piece.id.replace(id).is_none()) {
                self.followed = None;
            }
        }
        self.follow(pager);
        for home in &pieces {
            self.pieces.entry(*home).and_modify(|piece| _ = piece.owners.insert(index));
        }
        let placed = Placed { id, place, parts, pieces, is_on_device: true, has_host_copy: false };
        placed.lend_to_view(&self.recording);
        self.recording.write(Record::Allocate { id, size, place: Some(place), label });
        self.allocations.insert(index, placed);
    }

    /// Writes any other event of the trace.
    pub(super) fn write(&mut self, event: Event<'_>) {
        self.recording.write(event.record());
        match event {
            Event::Free(Allocation { index, .. }) => {
                let placed = self.allocations.remove(&index).expect("a trace is consistent");
                for home in &placed.pieces {
                    self.pieces.entry(*home).and_modify(|piece| _ = piece.owners.remove(&index));
                }
                if placed.is_on_device {
                    placed.return_to_spans(&self.recording);
                }
            }
            Event::Operation(operation) => operation.writes().for_each(|written| {
                self.allocations.entry(written.index).and_modify(|it| it.has_host_copy = false);
            }),
            _ => {}
        }
    }
}
