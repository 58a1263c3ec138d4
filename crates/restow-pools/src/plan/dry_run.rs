//! A model of a pool, in which moves can be tried and taken back.
//!
//! A slide can always join the holes of a *segment*, a stretch of a page with no pinned block. So
//! here a segment is only a size and a count of free bytes, and its blocks are read only if some
//! are to leave it.

use alloc::vec::Vec;
use core::iter::successors;
use core::ops::Range;

use super::homes::Homes;
use super::segment::{SegmentId, Site};
use crate::backing::Backing;
use crate::job::Work;
use crate::space::{BlockRow, Class, PageRow, Space};

/// A byte from the driver counts as this many moved. It costs more time than that, but a plan
/// that reshapes the pages serves later steps too, and moves recur.
const DRIVER_WEIGHT: u64 = 4;
/// How many of the largest holes are read for each page. Those further down are too small to matter.
const HOLES_PER_PAGE: usize = 8;
/// Most runs look at no more blocks than this, and so their lists never have to grow.
const USUAL_ITEMS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ItemId(usize);

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Move {
        block: BlockRow,
        to: SegmentId,
    },
    /// Makes the page of a segment that has none yet.
    Add {
        segment: SegmentId,
        size: u64,
    },
    Release {
        segment: SegmentId,
    },
    /// Joins enough of a segment's holes.
    Gather {
        segment: SegmentId,
        size: u64,
    },
}

/// The steps of a dry run that reached its goal.
#[derive(Debug)]
pub(crate) struct Plan {
    /// By segment. `None` for a page that the plan adds.
    pub(super) sites: Vec<Option<Site>>,
    pub(super) steps: Vec<Step>,
    pub(super) totals: Totals,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Totals {
    pub(super) reserved: u64,
    /// An estimate, where slides are part of it.
    pub(super) moved: u64,
    /// The bytes got from the driver.
    pub(super) added: u64,
}

impl Totals {
    pub(super) fn cost(self) -> u64 {
        self.moved.saturating_add(self.added.saturating_mul(DRIVER_WEIGHT))
    }
}

/// What changes about a segment.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Room {
    /// 0 once it is released.
    pub(super) size: u64,
    free: u64,
    /// The bytes of the blocks that have left. They are not offered to others, as it is being emptied.
    vacated: u64,
    /// The largest hole, as far as it is known without a slide.
    hole: u64,
}

impl Room {
    pub(super) fn unused(self) -> u64 {
        self.free + self.vacated
    }
}

#[derive(Debug)]
struct Segment {
    site: Option<Site>,
    /// Whether it is a whole page that could be released.
    is_whole_page: bool,
    class: Class,
    /// The items that began in it, once they have been read.
    own: Option<Range<usize>>,
    /// The latest of the items that have ever come to it, as an index in [`DryRun::arrivals`].
    last_arrival: Option<usize>,
}

/// A block.
#[derive(Clone, Copy, Debug)]
pub(super) struct Item {
    block: BlockRow,
    pub(super) size: u64,
    /// The room that it needs elsewhere, with its alignment.
    pub(super) span: u64,
    segment: SegmentId,
}

enum Undo {
    Room(SegmentId, Room),
    Item(ItemId, SegmentId),
}

/// A moment to rewind to.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    undo: usize,
    steps: usize,
    totals: Totals,
}

pub(super) struct DryRun<'a> {
    space: &'a Space,
    segments: Vec<Segment>,
    rooms: Vec<Room>,
    homes: Homes,
    items: Vec<Item>,
    /// Each item that came to a segment, with the one that came to that segment before it.
    arrivals: Vec<(ItemId, Option<usize>)>,
    steps: Vec<Step>,
    undo: Vec<Undo>,
    pub(super) totals: Totals,
    pub(super) visits: u64,
    most: Work,
}

impl<'a> DryRun<'a> {
    pub(super) fn new(space: &'a Space, backing: &Backing, most: Work) -> Self {
        let totals = Totals { reserved: backing.reserved, moved: 0, added: 0 };
        let (homes, items) = (Homes::default(), Vec::with_capacity(USUAL_ITEMS));
        let (steps, undo) = (Vec::with_capacity(USUAL_ITEMS), Vec::with_capacity(3 * USUAL_ITEMS));
        let pages = space.index.page_count() + 8;
        let (segments, rooms) = (Vec::with_capacity(pages), Vec::with_capacity(pages));
        let arrivals = Vec::with_capacity(USUAL_ITEMS);
        let mut run = Self {
            space,
            segments,
            rooms,
            homes,
            items,
            arrivals,
            steps,
            undo,
            totals,
            visits: 0,
            most,
        };
        let mut largest = alloc::vec![0; space.index.page_rows()];
        for class in Class::OPEN {
            let holes = space.index.holes_by_size(class);
            for hole in holes.take(HOLES_PER_PAGE * space.index.page_count()) {
                let hole = space.block(hole);
                largest[hole.page.row()] = hole.size.max(largest[hole.page.row()]);
                run.visits += 1;
            }
        }
        for (page, record) in space.index.all_pages().filter(|(_, page)| page.is_open()) {
            if record.pinned == 0 {
                let (size, free, hole) = (record.size, record.free, largest[page.row()]);
                let room = Room { size, free, vacated: 0, hole };
                run.add_segment(Site { page, after: BlockRow::NONE }, backing.is_whole(page), room);
            } else {
                run.add_segments_between_pins(page);
            }
        }
        run.homes = run.rooms.iter().map(|room| room.free).collect();
        run
    }

    fn add_segments_between_pins(&mut self, page: PageRow) {
        let (mut site, mut room) = (Site { page, after: BlockRow::NONE }, Room::default());
        for (id, block) in self.space.index.blocks_of(page) {
            self.visits += 1;
            if block.is_pinned() {
                self.add_segment(site, false, core::mem::take(&mut room));
                site.after = id;
            } else {
                let free = if block.is_hole() { block.size } else { 0 };
                room.size += block.size;
                room.free += free;
                room.hole = room.hole.max(free);
            }
        }
        self.add_segment(site, false, room);
    }

    #[inline]
    fn add_segment(&mut self, site: Site, is_whole_page: bool, room: Room) {
        if room.size > 0 {
            let class = self.space.page(site.page).class;
            self.segments.push(Segment {
                site: Some(site),
                is_whole_page,
                class,
                own: None,
                last_arrival: None,
            });
            self.rooms.push(room);
        }
    }

    pub(super) fn room(&self, segment: SegmentId) -> Room {
        self.rooms[segment.0]
    }

    pub(super) fn item(&self, item: ItemId) -> Item {
        self.items[item.0]
    }

    /// The segments of at least `size` bytes, those with the most free bytes first.
    pub(super) fn roomiest(&mut self, size: u64) -> Vec<SegmentId> {
        self.visits += self.rooms.len() as u64;
        let mut segments: Vec<_> = self.homes.with_at_least(0).rev().collect();
        segments.retain(|&segment| self.room(segment).size >= size);
        segments
    }

    /// The whole pages with free bytes. The sparsest come first, as they cost the least to empty for
    /// what they return.
    pub(super) fn sparsest_pages(&mut self) -> Vec<SegmentId> {
        self.visits += self.rooms.len() as u64;
        // By density, size and number, as one integer, which sorts faster than a tuple.
        let mut keys = Vec::with_capacity(self.rooms.len());
        for (page, (&Room { size, free, .. }, segment)) in
            self.rooms.iter().zip(&self.segments).enumerate()
        {
            if free > 0 && segment.is_whole_page {
                let density = (size.saturating_sub(free) as f64 / size as f64 * 65536.0) as u32;
                keys.push(u128::from(density) << 96 | u128::from(size) << 32 | page as u128);
            }
        }
        keys.sort_unstable();
        keys.iter().map(|&key| SegmentId(key as u32 as usize)).collect()
    }

    pub(super) fn mark(&self) -> Mark {
        Mark { undo: self.undo.len(), steps: self.steps.len(), totals: self.totals }
    }

    pub(super) fn rewind(&mut self, mark: Mark) {
        for undo in self.undo.drain(mark.undo..).rev() {
            match undo {
                Undo::Room(segment, room) => {
                    if core::mem::replace(&mut self.rooms[segment.0], room).free != room.free {
                        self.homes.set(segment, room.free);
                    }
                }
                Undo::Item(item, segment) => self.items[item.0].segment = segment,
            }
        }
        self.steps.truncate(mark.steps);
        self.totals = mark.totals;
    }

    fn set_room(&mut self, segment: SegmentId, room: Room) {
        let before = core::mem::replace(&mut self.rooms[segment.0], room);
        self.undo.push(Undo::Room(segment, before));
        if before.free != room.free {
            self.homes.set(segment, room.free);
        }
    }

    pub(super) fn is_out_of_time(&self) -> bool {
        self.visits > self.most.visits
    }

    pub(super) fn moves_too_much(&self) -> bool {
        self.totals.moved > self.most.moved_bytes
    }

    pub(super) fn plan(&self) -> Plan {
        let sites = self.segments.iter().map(|segment| segment.site).collect();
        Plan { sites, steps: self.steps.clone(), totals: self.totals }
    }

    /// The items now in a segment, largest first.
    pub(super) fn contents(&mut self, segment: SegmentId) -> Vec<ItemId> {
        let Self { space, segments, items, arrivals, .. } = self;
        let Segment { site, own, last_arrival, .. } = &mut segments[segment.0];
        let own = own.get_or_insert_with(|| {
            let first = items.len();
            let blocks = site.iter().flat_map(|site| site.blocks(space));
            blocks.filter(|(_, block)| !block.is_hole()).for_each(|(block, record)| {
                let span = space.index.span(record.size, record.align());
                items.push(Item { block, size: record.size, span, segment });
            });
            first..items.len()
        });
        // By falling size and then by number, as one integer, which sorts faster than a tuple.
        let key = |item: usize| u128::from(!items[item].size) << 64 | item as u128;
        let mut keys: Vec<_> = own.clone().map(key).collect();
        keys.extend(
            successors(*last_arrival, |&at| arrivals[at].1).map(|at| key(arrivals[at].0.0)),
        );
        keys.sort_unstable();
        keys.dedup();
        self.visits += keys.len() as u64;
        let mut members: Vec<_> = keys.iter().map(|&key| ItemId(key as usize)).collect();
        members.retain(|item| items[item.0].segment == segment);
        members
    }

    /// Whether at least `bytes` of the blocks that began in a segment are too large for every other.
    /// That settles most attempts to empty it, far sooner than a search for each block's home.
    pub(super) fn is_stuck(&mut self, segment: SegmentId, bytes: u64) -> bool {
        let Some(site) = self.segments[segment.0].site else { return bytes == 0 };
        let (largest, mut stuck) = (self.homes.most_free_beside(segment), 0);
        for (_, block) in site.blocks(self.space) {
            self.visits += 1;
            stuck += if block.is_hole() || block.size <= largest { 0 } else { block.size };
            if stuck >= bytes {
                return true;
            }
        }
        false
    }

    /// The other segment that suits an item best: one where no slide is needed, of its class, and tight.
    pub(super) fn home_for(&mut self, item: ItemId) -> Option<SegmentId> {
        let Item { span, segment: from, .. } = self.item(item);
        let (class, mut best, mut least_cost) = (self.space.class_of(span), None, u8::MAX);
        for to in self.homes.with_at_least(span) {
            let is_other_class = self.segments[to.0].class != class;
            // No segment of another class can beat one that has nothing worse against it.
            if is_other_class && least_cost <= 1 {
                continue;
            }
            let cost = 2 * u8::from(self.rooms[to.0].hole < span) + u8::from(is_other_class);
            if cost < least_cost && to != from {
                (best, least_cost) = (Some(to), cost);
                if cost == 0 {
                    break;
                }
            }
        }
        self.visits += 1 + self.rooms.len() as u64 / 16;
        best
    }

    pub(super) fn transfer(&mut self, item: ItemId, to: SegmentId) {
        let Item { block, size, span, segment: from } = self.item(item);
        if self.room(to).hole < span {
            self.slide(to, span);
        }
        let (source, target) = (self.room(from), self.room(to));
        self.set_room(to, Room { free: target.free - span, hole: target.hole - span, ..target });
        self.set_room(from, Room { vacated: source.vacated + size, ..source });
        self.undo.push(Undo::Item(item, from));
        self.items[item.0].segment = to;
        let earlier = self.segments[to.0].last_arrival.replace(self.arrivals.len());
        self.arrivals.push((item, earlier));
        self.steps.push(Step::Move { block, to });
        self.totals.moved += size;
    }

    /// Joins `size` of a segment's free bytes.
    pub(super) fn gather(&mut self, segment: SegmentId, size: u64) {
        self.slide(segment, size);
        self.steps.push(Step::Gather { segment, size });
    }

    /// Counts the slide that opens `need` bytes, as if the holes were spread evenly.
    fn slide(&mut self, segment: SegmentId, need: u64) {
        let room = self.room(segment);
        let used = room.size.saturating_sub(room.unused());
        self.totals.moved += (used as f64 * need as f64 / room.unused() as f64) as u64;
        self.set_room(segment, Room { hole: need, ..room });
    }

    pub(super) fn add_page(&mut self, size: u64) -> SegmentId {
        let segment = SegmentId(self.rooms.len());
        let class = Class::Large;
        self.segments.push(Segment {
            site: None,
            is_whole_page: true,
            class,
            own: None,
            last_arrival: None,
        });
        self.rooms.push(Room::default());
        self.homes.add(segment);
        self.set_room(segment, Room { size, free: size, vacated: 0, hole: size });
        self.steps.push(Step::Add { segment, size });
        self.totals.reserved += size;
        self.totals.added += size;
        segment
    }

    /// Releases a page that has no items.
    pub(super) fn release(&mut self, segment: SegmentId) {
        self.totals.reserved -= self.room(segment).size;
        self.set_room(segment, Room::default());
        self.steps.push(Step::Release { segment });
    }
}
