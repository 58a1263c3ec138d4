//! A pool on paper, where moves can be tried and taken back.
//!
//! A slide can always join the holes of a *segment*, a stretch of a page with no pinned block. So
//! on paper a segment is only a size and a count of free bytes, and its blocks are read only if some
//! are to leave it.

use alloc::vec::Vec;
use core::cmp::Reverse;

use super::repack::{Plan, Site, Step};
use crate::Pool;
use crate::index::{Class, NONE};

/// A byte from the driver counts as this many moved. It costs more time than that, but a plan
/// that reshapes the pages serves later steps too, and moves recur.
const DRIVER_WEIGHT: u64 = 4;

/// What changes about a segment on paper.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Room {
    /// 0 once it is released.
    pub(super) size: u64,
    pub(super) free: u64,
    /// The largest hole, as far as it is known without a slide.
    pub(super) hole: u64,
}

#[derive(Debug)]
pub(super) struct Segment {
    site: Site,
    /// Whether it is a whole page that could be released.
    pub(super) whole: bool,
    small: bool,
    /// Whether its own blocks are among `items` yet.
    read: bool,
    /// Every item that has ever been in it.
    members: Vec<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Item {
    block: u32,
    pub(super) size: u64,
    /// The room that it needs elsewhere, with its alignment.
    pub(super) span: u64,
    segment: usize,
}

enum Undo {
    Room(usize, Room),
    Item(usize, usize),
}

#[derive(Clone, Copy)]
pub(super) struct Mark {
    undo: usize,
    pub(super) steps: usize,
    totals: Totals,
}

#[derive(Clone, Copy)]
pub(super) struct Totals {
    pub(super) reserved: u64,
    pub(super) moved: u64,
    pub(super) added: u64,
}

pub(super) struct Paper<'a> {
    pub(super) pool: &'a Pool,
    pub(super) segments: Vec<Segment>,
    pub(super) rooms: Vec<Room>,
    pub(super) items: Vec<Item>,
    pub(super) steps: Vec<Step>,
    undo: Vec<Undo>,
    pub(super) totals: Totals,
    pub(super) visits: u64,
    most_visits: u64,
}

impl<'a> Paper<'a> {
    pub(super) fn new(pool: &'a Pool, most_visits: u64) -> Self {
        let totals = Totals { reserved: pool.reserved, moved: 0, added: 0 };
        let (segments, rooms, items, steps, undo) = Default::default();
        let mut paper =
            Self { pool, segments, rooms, items, steps, undo, totals, visits: 0, most_visits };
        let ranges = &pool.ranges;
        let mut largest = alloc::vec![0; ranges.pages.len()];
        // The holes further down the bins are too small to matter.
        let most = 8 * ranges.page_count();
        for hole in [Class::Large, Class::Small]
            .into_iter()
            .flat_map(|c| ranges.holes_by_size(c).take(most))
        {
            let hole = ranges.block(hole);
            largest[hole.page as usize] = hole.size.max(largest[hole.page as usize]);
            paper.visits += 1;
        }
        for (page, record) in ranges.all_pages().filter(|(_, page)| page.is_open()) {
            let mut site = Site { page, after: NONE };
            if record.pinned == 0 {
                let room =
                    Room { size: record.size, free: record.free, hole: largest[page as usize] };
                paper.add_segment(site, !pool.is_arena(page), room);
                continue;
            }
            let mut room = Room::default();
            for (index, block) in ranges.blocks_of(page) {
                paper.visits += 1;
                if block.is_pinned() {
                    paper.add_segment(site, false, core::mem::take(&mut room));
                    site.after = index;
                } else {
                    let free = if block.is_hole() { block.size } else { 0 };
                    room = Room {
                        size: room.size + block.size,
                        free: room.free + free,
                        hole: room.hole.max(free),
                    };
                }
            }
            paper.add_segment(site, false, room);
        }
        paper
    }

    fn add_segment(&mut self, site: Site, whole: bool, room: Room) {
        if room.size > 0 {
            let small = self.pool.ranges.page(site.page).home == Class::Small;
            self.segments.push(Segment { site, whole, small, read: false, members: Vec::new() });
            self.rooms.push(room);
        }
    }

    pub(super) fn mark(&self) -> Mark {
        Mark { undo: self.undo.len(), steps: self.steps.len(), totals: self.totals }
    }

    pub(super) fn rewind(&mut self, mark: Mark) {
        for undo in self.undo.drain(mark.undo..).rev() {
            match undo {
                Undo::Room(segment, room) => self.rooms[segment] = room,
                Undo::Item(item, segment) => self.items[item].segment = segment,
            }
        }
        self.steps.truncate(mark.steps);
        self.totals = mark.totals;
    }

    pub(super) fn room_mut(&mut self, segment: usize) -> &mut Room {
        self.undo.push(Undo::Room(segment, self.rooms[segment]));
        &mut self.rooms[segment]
    }

    pub(super) fn used(&self, segment: usize) -> u64 {
        self.rooms[segment].size.saturating_sub(self.rooms[segment].free)
    }

    pub(super) fn is_tired(&self) -> bool {
        self.visits > self.most_visits
    }

    pub(super) fn cost(&self) -> u64 {
        self.totals.moved.saturating_add(self.totals.added.saturating_mul(DRIVER_WEIGHT))
    }

    pub(super) fn plan(&self) -> Plan {
        let sites = self.segments.iter().map(|segment| segment.site).collect();
        Plan {
            sites,
            steps: self.steps.clone(),
            moved: self.totals.moved,
            added: self.totals.added,
            cost: self.cost(),
        }
    }

    /// The items now in a segment, largest first.
    pub(super) fn contents(&mut self, segment: usize) -> Vec<usize> {
        let Segment { site, read, members, .. } = &mut self.segments[segment];
        if !core::mem::replace(read, true) {
            for (block, record) in self.pool.blocks_at(*site).filter(|(_, block)| !block.is_hole())
            {
                let span = self.pool.ranges.span(record.size, record.align());
                members.push(self.items.len());
                self.items.push(Item { block, size: record.size, span, segment });
            }
        }
        members.sort_by_key(|&item| (Reverse(self.items[item].size), item));
        members.dedup();
        self.visits += members.len() as u64;
        members.iter().copied().filter(|&item| self.items[item].segment == segment).collect()
    }

    /// The segment that suits an item best: one where no slide is needed, of its class, and tight.
    pub(super) fn home_for(&mut self, item: usize, avoid: usize) -> Option<usize> {
        let Item { span, segment: from, .. } = self.items[item];
        let small = self.pool.class_of(span) == Class::Small;
        self.visits += 1 + self.rooms.len() as u64 / 8;
        (self.rooms.iter().enumerate())
            .filter(|&(to, room)| room.free >= span && to != from && to != avoid)
            .min_by_key(|&(to, room)| {
                (room.hole < span, self.segments[to].small != small, room.free)
            })
            .map(|(to, _)| to)
    }

    pub(super) fn transfer(&mut self, item: usize, to: usize) {
        let Item { block, size, span, segment: from } = self.items[item];
        if self.rooms[to].hole < span {
            self.slide(to, span);
        }
        let target = self.room_mut(to);
        (target.free, target.hole) = (target.free - span, target.hole - span);
        let source = self.room_mut(from);
        (source.free, source.hole) = (source.free + size, source.hole.max(size));
        self.undo.push(Undo::Item(item, from));
        self.items[item].segment = to;
        self.segments[to].members.push(item);
        self.steps.push(Step::Move { block, to });
        self.totals.moved += size;
    }

    /// Counts the slide that opens `need` bytes, as if the holes were spread evenly.
    pub(super) fn slide(&mut self, segment: usize, need: u64) {
        let share = need as f64 / self.rooms[segment].free as f64;
        self.totals.moved += (self.used(segment) as f64 * share) as u64;
        self.room_mut(segment).hole = need;
    }

    /// A new, empty page.
    pub(super) fn add_page(&mut self, size: u64) -> usize {
        let segment = self.rooms.len();
        let (site, members) = (Site { page: NONE, after: NONE }, Vec::new());
        self.segments.push(Segment { site, whole: true, small: false, read: true, members });
        self.rooms.push(Room::default());
        *self.room_mut(segment) = Room { size, free: size, hole: size };
        self.steps.push(Step::Add { segment, size });
        self.totals.reserved += size;
        self.totals.added += size;
        segment
    }
}
