//! All that a pager knows, under one lock that is never held across a slow call of the back end. It is
//! told of allocations, launches and sleep, and decides where each allocation should be.

use std::ops::Range;

use restow_storage::paging::Paging;

use crate::allocations::{Allocation, AllocationId, Stay, Tag, Wish};
use crate::chooser::Chooser;
use crate::piece::{Queue, Sum};
use crate::stamps::Stamp;
use crate::table::Table;

/// Allocations of up to this size leave only to sleep. They share their pieces with many others, so
/// evicting one would free nothing, and tables of pointers are mostly among them.
const LARGEST_KEPT: u64 = 1 << 20;
/// Operands return from host frames only for a launch that leaves this fraction of the limit unused.
const RETURN_MARGIN_FRACTION: u64 = 8;

/// Why allocations are needed on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Work on the device uses them, and the policy should learn from that.
    Work,
    /// They only have to be mapped for a moment.
    Mapping,
}

/// What becomes of the bytes of allocations that go to sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// They go to the host.
    Keep,
    /// They may be anything after waking.
    Discard,
}

/// One call that needs some allocations on the device. They stay there until it is finished.
#[derive(Debug)]
#[must_use = "the allocations stay on the device until this is finished"]
pub struct Launch {
    pub(crate) operands: Vec<AllocationId>,
    /// So many of the first operands are known to be open.
    opened: usize,
    purpose: Purpose,
    pub(crate) is_ready: bool,
}

/// A pager's figures, in bytes. A piece counts by its plain size, unless the figure says otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Figures {
    /// The device memory that is held.
    pub on_device: u64,
    /// The part of that which holds packed pieces, or soon will.
    pub packed: u64,
    /// The pieces with allocations in them that are on the host, or on their way there.
    pub on_host: u64,
    /// The pieces with allocations in them, wherever they are.
    pub live: u64,
    /// Those of them that have no memory behind their addresses now.
    pub vacant: u64,
    /// All that has been copied to the host.
    pub saved: u64,
    /// All that has been copied back.
    pub fetched: u64,
    /// What those copies came to on the link, where some were packed.
    pub crossed: u64,
}

pub(crate) struct Ledger<P: Paging> {
    pub(crate) table: Table<P>,
    pub(crate) chooser: Chooser,
    /// The most device memory to hold.
    pub(crate) limit: u64,
    /// Whether every launch is told of. Until then, only what sleeps may leave.
    pub(crate) is_started: bool,
    pub(crate) evicts_all: bool,
    /// The launches that are ready and not finished, and the end of the last that put work on a stream.
    pub(crate) running: u32,
    pub(crate) last_work: Option<P::Event>,
    pub(crate) frees: u64,
    /// The sizes of the allocations that the policy may not choose.
    staying_bytes: u64,
    /// The allocations that stay [for every launch](Stay::ForEveryLaunch), and may not be open.
    due_at_next_launch: Vec<AllocationId>,
    /// The host memory that pieces are waiting for, and whether it will never come.
    pub(crate) lacking_host_bytes: u64,
    pub(crate) is_host_full: bool,
    /// Whether any bytes are on the link.
    pub(crate) is_crossing: bool,
    /// Only the figures of traffic are kept up here.
    pub(crate) traffic: Figures,
}

impl<P: Paging> Ledger<P> {
    pub(crate) fn new(back_end: &P) -> Self {
        Self {
            table: Table::new(back_end),
            chooser: Chooser::new(),
            limit: u64::MAX,
            is_started: false,
            evicts_all: false,
            running: 0,
            last_work: None,
            frees: 0,
            staying_bytes: 0,
            due_at_next_launch: Vec::new(),
            lacking_host_bytes: 0,
            is_host_full: false,
            is_crossing: false,
            traffic: Figures::default(),
        }
    }

    pub(crate) fn start(&mut self, back_end: &P) {
        for id in back_end.start() {
            self.table.pieces.change_by_id((id, back_end), |piece| piece.unfinished_free = None);
        }
        self.is_started = true;
        self.table.allocations.all().into_iter().for_each(|id| self.offer_to_policy(id));
    }

    fn offer_to_policy(&mut self, id: AllocationId) {
        let allocation = self.table.allocations.get(id);
        if self.is_started && allocation.stay == Stay::WhileNamed && !allocation.is_asleep {
            self.chooser.follow(&self.table, id);
        }
    }

    pub(crate) fn make_room(&mut self) {
        if self.is_started {
            self.chooser.make_room(&mut self.table, self.limit);
        }
    }

    pub(crate) fn add(&mut self, back_end: &P, addresses: Range<u64>) -> AllocationId {
        let id = self.table.add(back_end, addresses);
        let allocation = self.table.allocations.get_mut(id);
        if allocation.size() <= LARGEST_KEPT && !self.evicts_all {
            allocation.stay = Stay::WhileAwake;
            self.staying_bytes += allocation.size();
        }
        self.offer_to_policy(id);
        id
    }

    pub(crate) fn remove(&mut self, id: AllocationId) {
        let allocation = self.table.allocations.get(id);
        self.staying_bytes -= allocation.size() * u64::from(allocation.stay > Stay::WhileNamed);
        if allocation.stay >= Stay::ForEveryLaunch {
            self.due_at_next_launch.retain(|&it| it != id);
        }
        self.chooser.forget(id);
        self.frees += 1;
        self.table.free(id, (!self.is_started).then_some(self.frees));
    }

    pub(crate) fn keep(&mut self, id: AllocationId, stay: Stay) {
        let allocation = self.table.allocations.get_mut(id);
        if stay <= allocation.stay {
            return;
        }
        self.staying_bytes += allocation.size() * u64::from(allocation.stay == Stay::WhileNamed);
        allocation.stay = stay;
        self.chooser.forget(id);
        self.due_at_next_launch.extend((stay == Stay::ForEveryLaunch).then_some(id));
        if stay == Stay::Always {
            self.wake(id);
        }
        if !self.table.allocations.get(id).is_asleep {
            self.chooser.keep_plain(&mut self.table, id);
            self.chooser.early.push(id);
        }
    }

    /// Notes that all work that was launched before so many frees has finished.
    pub(crate) fn note_finished(&mut self, frees: u64) {
        let pieces = &mut self.table.pieces;
        for row in pieces.rows_where(|piece| piece.unfinished_free.is_some_and(|it| it <= frees)) {
            pieces.change(row, |piece| piece.unfinished_free = None);
        }
    }

    pub(crate) fn tagged(&self, tag: Option<Tag>) -> Vec<AllocationId> {
        let mut ids = self.table.allocations.all();
        ids.retain(|&id| tag.is_none() || self.table.allocations.get(id).tag == tag);
        ids
    }

    /// False if a call is using the allocation just now.
    pub(crate) fn sleep(&mut self, id: AllocationId, contents: Contents) -> bool {
        let allocation = self.table.allocations.get_mut(id);
        if allocation.stay == Stay::Always || allocation.launches > 0 {
            return allocation.stay == Stay::Always;
        }
        if !std::mem::replace(&mut allocation.is_asleep, true) {
            self.due_at_next_launch.extend((allocation.stay == Stay::ForEveryLaunch).then_some(id));
            self.chooser.forget(id);
            self.table.set_wish(id, Wish::default(), true);
        }
        if contents == Contents::Discard {
            self.table.set_keeps_bytes(id, false);
        }
        true
    }

    /// Ends an allocation's sleep, and leaves it where it is.
    fn wake(&mut self, id: AllocationId) {
        if std::mem::take(&mut self.table.allocations.get_mut(id).is_asleep) {
            self.table.set_keeps_bytes(id, true);
            self.offer_to_policy(id);
        }
    }

    /// Wakes some allocations, and begins to bring back those that there is room for.
    pub(crate) fn begin_waking(&mut self, tag: Option<Tag>) -> Launch {
        let mut ids = self.table.allocations.all();
        ids.retain(|&id| {
            let allocation = self.table.allocations.get(id);
            allocation.is_asleep && allocation.tag.zip(tag).is_none_or(|(own, tag)| own == tag)
        });
        let used = self.table.pieces.sum(Sum::Plain) + self.table.pieces.sum(Sum::Packed);
        let mut room = if self.is_started { self.limit.saturating_sub(used) } else { u64::MAX };
        ids.sort_by_key(|&id| self.table.allocations.get(id).stay == Stay::WhileNamed);
        ids.retain(|&id| {
            self.wake(id);
            let absent = self.table.pieces_of(id).filter(|piece| !piece.is_wanted());
            let bytes: u64 = absent.map(|piece| piece.id.size).sum();
            let comes = bytes <= room || self.table.allocations.get(id).stay > Stay::WhileNamed;
            if comes {
                room = room.saturating_sub(bytes);
                self.chooser.keep_plain(&mut self.table, id);
            }
            comes
        });
        self.begin(ids, Purpose::Mapping)
    }

    /// The allocations that the next launch must name, whatever it shows.
    pub(crate) fn due_at_next_launch(&mut self) -> &[AllocationId] {
        let allocations = &self.table.allocations;
        self.due_at_next_launch.retain(|&id| !allocations.get(id).is_open);
        &self.due_at_next_launch
    }

    pub(crate) fn begin(&mut self, operands: Vec<AllocationId>, purpose: Purpose) -> Launch {
        operands.iter().for_each(|&id| self.table.allocations.get_mut(id).launches += 1);
        if self.evicts_all && self.is_started && purpose == Purpose::Work {
            self.evict_all_others();
        }
        let bytes: u64 = operands.iter().map(|&id| self.table.allocations.get(id).size()).sum();
        let fits = bytes + self.staying_bytes <= self.limit - self.limit / RETURN_MARGIN_FRACTION;
        if fits && purpose == Purpose::Work {
            operands.iter().for_each(|&id| self.return_from_host_frames(id, &operands));
        }
        let mut needs_room = false;
        for &id in &operands {
            if !self.table.allocations.get(id).is_open {
                self.wake(id);
                self.chooser.want(&mut self.table, id);
                if !fits || !self.is_started {
                    self.chooser.keep_plain(&mut self.table, id);
                }
                self.table.change_pieces(id, |piece| piece.is_urgent = true);
                needs_room = true;
            }
        }
        if purpose == Purpose::Work {
            self.chooser.note_launch(&self.table, &operands);
        }
        if needs_room {
            self.make_room();
        }
        let mut launch = Launch { operands, opened: 0, purpose, is_ready: false };
        self.next_to_open(&mut launch);
        launch
    }

    /// The first operand that is not open. If there is none, the launch may now be ready.
    pub(crate) fn next_to_open(&mut self, launch: &mut Launch) -> Option<AllocationId> {
        let is_open = |&&id: &&_| self.table.allocations.get(id).is_open;
        launch.opened += launch.operands[launch.opened..].iter().take_while(is_open).count();
        let next = launch.operands.get(launch.opened).copied();
        if next.is_none() && !launch.is_ready && !(self.evicts_all && self.is_moving()) {
            launch.is_ready = true;
            self.running += 1;
        }
        next
    }

    pub(crate) fn finish(&mut self, back_end: &P, launch: Launch, end: Option<Stamp<P::Event>>) {
        self.running -= u32::from(launch.is_ready);
        for id in launch.operands {
            let allocation = self.table.allocations.get_mut(id);
            end.iter().for_each(|stamp| allocation.stamps.add(stamp));
            allocation.stamps.prune(|event| back_end.has_passed(event) == Ok(true));
            // With no policy to evict it later, what found no room goes back to sleep.
            let has_no_room = !allocation.is_open && !self.is_started;
            self.table.release(id);
            if has_no_room {
                self.sleep(id, Contents::Keep);
            }
        }
        if let Some(end) = end {
            self.last_work = Some(end.event);
        }
        if launch.purpose == Purpose::Work && self.is_started && !self.evicts_all {
            self.chooser.plan_ahead(&mut self.table, self.limit);
        }
    }

    /// Whether a trip is under way, or a piece is waiting to give up memory.
    pub(crate) fn is_moving(&self) -> bool {
        let pieces = &self.table.pieces;
        let is_on_its_way = pieces.travelling > 0 || pieces.bytes_in(Queue::Sending) > 0;
        pieces.bytes_in(Queue::Leaving) > 0 || (is_on_its_way && !self.is_host_full)
    }

    pub(crate) fn figures(&self, on_device: u64) -> Figures {
        let [packed, on_host, live, vacant] =
            [Sum::Packed, Sum::Away, Sum::Live, Sum::Vacant].map(|sum| self.table.pieces.sum(sum));
        Figures { on_device, packed, on_host, live, vacant, ..self.traffic }
    }

    fn evict_all_others(&mut self) {
        for id in self.table.allocations.all() {
            let allocation = self.table.allocations.get(id);
            if allocation.launches == 0 && allocation.stay == Stay::WhileNamed {
                self.chooser.send_away(&mut self.table, id);
            }
        }
    }

    /// Makes the pieces of an allocation leave their host frames, and evicts their other owners for that.
    /// A piece stays if one of its owners must, or is named by any call but the one with these `operands`.
    pub(crate) fn return_from_host_frames(&mut self, id: AllocationId, operands: &[AllocationId]) {
        let (allocations, pieces) = (&self.table.allocations, &self.table.pieces);
        let may_leave = |id: &AllocationId| {
            let Allocation { stay, launches, .. } = allocations.get(*id);
            *stay == Stay::WhileNamed && *launches == u32::from(operands.contains(id))
        };
        let (mut rows, mut owners) = (Vec::new(), Vec::new());
        for &row in &allocations.get(id).pieces {
            if pieces[row].is_served_from_host() && may_leave(&id) {
                let is_alone = pieces[row].wanted_by == u32::from(allocations.get(id).wish.plain);
                let wanting = if is_alone { vec![id] } else { allocations.wanting(row) };
                if wanting.iter().all(may_leave) {
                    rows.push(row);
                    owners.extend(wanting);
                }
            }
        }
        owners.into_iter().for_each(|owner| self.chooser.send_away(&mut self.table, owner));
        for row in rows {
            self.table.pieces.change(row, |piece| piece.must_leave = true);
        }
    }
}
