//! The manager's records of the device: allocations, pools, pages, clocks and counts.
//!
//! Each file here defines one record. [`Core`] holds them all, and has the few updates that must touch
//! several at once. Nothing here calls the driver for memory, waits or chooses what to move.

mod busy;
mod events;
mod generations;
mod operations;
mod packed;
mod pages;
mod pools;
mod stamps;
mod streams;
mod table;
mod tallies;

use alloc::boxed::Box;
use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::ops::Range;

use restow_handle::Spares;
use restow_pools::BlockId;
use restow_residency::{Key, Residency};
use restow_storage::{CopyList, CopyQueue, Memory, Storage, StorageRange};

use crate::error::Result;
use crate::pool_kind::Cap;
use crate::{Config, Error, Event, Layout, PoolKind};
pub(crate) use busy::Busy;
use busy::Entry;
use events::Events;
use generations::Generations;
pub(crate) use operations::Kept;
use operations::Operations;
use packed::Packed;
pub(crate) use pages::{Backed, Page};
use pages::{Pages, Spans};
use pools::Pools;
pub(crate) use stamps::{Point, Stamps, StreamId};
pub(crate) use streams::{Recorded, Role, Status, Streams, wait};
use table::Table;
pub(crate) use table::{Extras, Ordering, Record, Slot, flag};
use tallies::Tallies;
pub(crate) use tallies::{Tally, TallyId};

/// The bytes of the budget that the promise leaves to the compact layout, and to each arena.
pub(crate) const RESERVE: u64 = 8 << 20;

/// A block of a pool, and the stamps of the work that may still touch it.
#[derive(Debug)]
pub(crate) struct Placed {
    pub(crate) pool: PoolKind,
    pub(crate) block: BlockId,
    pub(crate) stamps: Stamps,
}

/// A manager that spills makes its policy once more allocations than this are live, even if all fit.
/// Otherwise the first request that has to spill would tell the policy of them all.
const TRACKED_FROM: u64 = 1 << 15;
/// Each request then tells it of this many older ones.
const TRACKED_AT_ONCE: u32 = 8;
/// The policy ends after this many requests in a row with nothing parked: tens of steps of a large model.
const QUIET_REQUESTS: u32 = 1 << 16;

pub(crate) struct Core<S: Storage> {
    pub(crate) storage: S,
    pub(crate) config: Config,
    pub(crate) table: Table,
    pub(crate) spare_handles: Spares,
    pub(crate) pools: Pools,
    pub(crate) pages: Pages<S::Buffer>,
    pub(crate) streams: Streams<S::Timeline>,
    pub(crate) busy: Busy,
    pub(crate) spans: Spans,
    pub(crate) generations: Generations,
    pub(crate) events: Events,
    pub(crate) tallies: Tallies,
    pub(crate) operations: Operations,
    pub(crate) packed: Packed,
    /// The slots whose blocks may have headroom. Some may have been freed since.
    pub(crate) headroom: BTreeSet<Slot>,
    /// Made when an allocation first has to leave, so that a workload which fits pays nothing for it.
    pub(crate) policy: Option<Box<Residency>>,
    /// The rows of the table that a new policy has yet to hear of.
    rows_to_track: Option<Range<u32>>,
    /// How many requests in a row have found nothing parked.
    quiet_requests: u32,
    /// Whether the policy has been given a hint, which only it remembers.
    pub(crate) has_hints: bool,
    /// Whether copies were submitted on a call's queue that no blocking call has waited for.
    pub(crate) copies_unawaited: bool,
    /// How many captures are being recorded, and how many of those forbid new pages.
    pub(crate) recordings: u32,
    pub(crate) pages_forbidden: u32,
}

impl<S: Storage> Core<S> {
    pub(crate) fn new(storage: S, config: Config) -> Result<Self> {
        let mut pools = Pools::default();
        pools.make(PoolKind::Device, &config, storage.limits())?;
        Ok(Self {
            table: Table::new(),
            spare_handles: Spares::default(),
            pools,
            pages: Pages::new(config.budget, config.staging_cap),
            streams: Streams::new(config.timeout),
            busy: Busy::new(config.layout == Layout::Stable && !config.poison),
            spans: Spans::default(),
            generations: Generations::default(),
            events: Events::default(),
            tallies: Tallies::default(),
            operations: Operations::default(),
            packed: Packed::default(),
            headroom: BTreeSet::new(),
            policy: None,
            rows_to_track: None,
            quiet_requests: 0,
            has_hints: false,
            copies_unawaited: false,
            recordings: 0,
            pages_forbidden: 0,
            storage,
            config,
        })
    }

    #[inline]
    pub(crate) fn check_device(&self) -> Result<()> {
        if self.streams.lost { Err(Error::DeviceLost) } else { Ok(()) }
    }

    #[inline]
    pub(crate) fn spills(&self) -> bool {
        self.config.spill.is_some()
    }

    /// Makes sure that the policy exists and knows every allocation. Those that it is told of here count as
    /// used in the order of their making.
    pub(crate) fn start_tracking(&mut self) {
        if self.rows_to_track.take().is_some() || self.policy.is_none() {
            self.policy.get_or_insert_default();
            self.quiet_requests = 0;
            let untracked = self.table.live().filter(|(_, record)| !record.has(flag::TRACKED));
            let mut slots: Vec<_> = untracked.map(|(slot, record)| (record.id, slot)).collect();
            slots.sort_unstable();
            slots.into_iter().for_each(|(_, slot)| self.track(slot));
        }
    }

    /// Whether the policy must hear of each new allocation.
    #[inline]
    pub(crate) fn tracks_allocations(&self) -> bool {
        self.policy.is_some() || (self.tallies.live().count > TRACKED_FROM && self.spills())
    }

    /// Tells the policy of a new allocation, and of a few older ones if it has yet to hear of them.
    #[inline]
    pub(crate) fn track_new(&mut self, slot: Slot) {
        if self.policy.is_none() && self.tracks_allocations() {
            let rows = 0..self.tallies.live().count as u32;
            (self.policy, self.rows_to_track) = (Some(Box::default()), Some(rows));
        }
        self.track(slot);
        for _ in 0..TRACKED_AT_ONCE {
            match self.rows_to_track.as_mut().map(Iterator::next) {
                Some(Some(row)) => self.track(Slot(row)),
                Some(None) => self.start_tracking(),
                None => break,
            }
        }
        if self.policy.is_some() {
            let is_quiet = self.tallies.parked() == 0;
            self.quiet_requests = if is_quiet { self.quiet_requests + 1 } else { 0 };
            if self.quiet_requests == QUIET_REQUESTS {
                self.stop_tracking();
            }
        }
    }

    /// Ends the policy if the workload fits and nothing depends on it, so that operations are free again.
    pub(crate) fn stop_tracking(&mut self) {
        self.quiet_requests = 0;
        let is_needed =
            self.tallies.parked() > 0 || self.has_hints || self.tallies.live().count > TRACKED_FROM;
        if !is_needed && self.policy.take().is_some() {
            self.rows_to_track = None;
            let slots: Vec<_> = self.table.live().map(|(slot, _)| slot).collect();
            slots.into_iter().for_each(|slot| self.table.record_mut(slot).flags &= !flag::TRACKED);
        }
    }

    /// Tells the policy of an allocation that could leave, if there is a policy and it has not heard.
    fn track(&mut self, slot: Slot) {
        let Some(policy) = &mut self.policy else { return };
        let is_due =
            |record: &&Record| record.can_leave() && !record.has(flag::TRACKED | flag::PACKED_COPY);
        if let Some(record) = self.table.live_record(slot).filter(is_due) {
            let size = record.size.next_multiple_of(self.storage.limits().alignment);
            policy.add(Key(slot.0), size, self.packed.standing(slot, record));
            self.table.record_mut(slot).flags |= flag::TRACKED;
        }
    }

    /// Tells the policy where an allocation's bytes now are.
    pub(crate) fn tell_standing(&mut self, slot: Slot) {
        let record = self.table.record(slot);
        let standing = self.packed.standing(slot, record);
        if !self.packed.is_empty() {
            self.packed.recount(slot, record.size, standing);
        }
        if let Some(policy) = &mut self.policy {
            policy.set_standing(Key(slot.0), standing);
        }
    }

    /// Whether an allocation is parked, and its bytes exist only packed.
    pub(crate) fn is_packed(&self, slot: Slot) -> bool {
        self.table.record(slot).is_parked() && self.packed.form(slot).has_bytes()
    }

    /// Makes the reserved `row` the packed copy of `owner`. Its `size` bytes are being written to `placed`.
    pub(crate) fn add_packed_copy(
        &mut self,
        owner: Slot,
        (row, size): (Slot, u64),
        placed: Placed,
    ) {
        let record = self.table.record_mut(owner);
        record.flags |= flag::MEASURED;
        let Placed { pool, block, stamps } = placed;
        let (block, flags) = (Some(block), flag::PACKED_COPY);
        *self.table.record_mut(row) =
            Record { size, block, pool, flags, bindings: 0, keepers: 0, ..*record };
        self.table.replace_stamps(row, stamps);
        self.packed.change(owner, |form| (form.copy, form.size) = (Some(row), Some(size)));
        self.packed.owners.insert(row, owner);
        self.packed.tally.add(self.padded(size));
        let (Record { id, kind, .. }, (page, offset)) =
            (*self.table.record(row), self.position_of(row));
        self.events.emit(kind, || Event::Packed { id, size, page, offset });
        self.tell_standing(owner);
    }

    /// Frees the packed copy of an allocation, and says whether it had one.
    pub(crate) fn drop_packed_copy(&mut self, owner: Slot) -> bool {
        let Some(row) = self.packed.form(owner).copy else { return false };
        let Record { id, size, block, pool, kind, flags, .. } = *self.table.record(row);
        self.packed.change(owner, |form| form.copy = None);
        self.packed.owners.remove(&row);
        self.packed.tally.remove(self.padded(size));
        self.events.emit(kind, || Event::PackedFreed { id });
        if flags & flag::MOVING != 0 {
            self.table.record_mut(row).flags |= flag::FREED | flag::CANCELLED;
        } else if let Some(block) = block {
            let stamps = self.table.remove(row).unwrap_or_default().stamps;
            self.free_block(Placed { pool, block, stamps });
        }
        self.tell_standing(owner);
        true
    }

    /// Counts an allocation in the tallies of its pool, its stream and its label.
    pub(crate) fn count(&mut self, slot: Slot) {
        let Record { size, kind, .. } = *self.table.record(slot);
        self.tallies.add(kind, size);
        self.tallies.for_stream(self.table.ordering(slot).tally, |tally| tally.add(size));
        self.table.label(slot).map(|it| self.tallies.labels[kind.cap() as usize].add(it, size));
    }

    /// Undoes [`count`](Self::count).
    pub(crate) fn uncount(&mut self, slot: Slot) {
        let Record { size, kind, .. } = *self.table.record(slot);
        self.tallies.remove(kind, size);
        self.tallies.for_stream(self.table.ordering(slot).tally, |tally| tally.remove(size));
        self.table
            .label(slot)
            .inspect(|it| self.tallies.labels[kind.cap() as usize].remove(it, size));
    }

    /// Whether no freed range or page still waits for device work.
    #[inline]
    pub(crate) fn is_settled(&self) -> bool {
        self.busy.is_empty() && self.pages.retiring.is_empty()
    }

    pub(crate) fn padded(&self, size: u64) -> u64 {
        size.next_multiple_of(self.storage.limits().alignment)
    }

    /// The driver's estimate of how much more a pool may take, where that limits the pool.
    pub(crate) fn estimate_for(&self, pool: PoolKind) -> u64 {
        let applies = pool.memory() == Memory::Device && !self.config.lazy;
        applies.then(|| self.storage.headroom()).flatten().unwrap_or(u64::MAX)
    }

    /// How many more bytes of device memory the budget and the driver's estimate allow.
    pub(crate) fn room_on_device(&self) -> u64 {
        self.pages.account(PoolKind::Device).room().min(self.estimate_for(PoolKind::Device))
    }

    /// How many more bytes could be parked under the host's cap.
    pub(crate) fn room_on_host(&self) -> u64 {
        let cap = self.pages.account(PoolKind::Host).cap;
        cap.map_or(u64::MAX, |cap| cap.saturating_sub(self.tallies.parked()))
    }

    /// The largest page that allocations may share, so that the host has room to empty any such page.
    pub(crate) fn largest_shared_page(&self) -> u64 {
        self.room_on_host() / 3
    }

    /// Whether the bytes on the device leave the cap of `pool` room for `size` more.
    pub(crate) fn could_fit(&self, pool: PoolKind, size: u64) -> bool {
        let needed = (self.tallies.live().bytes - self.tallies.parked()).saturating_add(size);
        self.pages.account(pool).cap.is_none_or(|cap| needed <= cap)
    }

    /// The size and the stamps of each freed range and retiring page under the same cap as `pool`.
    pub(crate) fn pending_frees(&mut self, pool: PoolKind) -> Vec<(u64, Stamps)> {
        let cap_of = |entry: &Entry| self.pages.get(entry.range.page).pool.cap();
        let freed = self.busy.all().filter(move |entry| cap_of(entry) == pool.cap());
        let freed = freed.map(|entry| (entry.range.size, &entry.stamps));
        freed.chain(self.pages.retiring_beside(pool)).map(|(size, it)| (size, it.clone())).collect()
    }

    /// An allocation's block, if it has one.
    pub(crate) fn block(&self, slot: Slot) -> Result<BlockId> {
        self.range(slot).map(|_| self.table.record(slot).block.expect("it has a range"))
    }

    /// The padded range of an allocation's block, in its pool's terms.
    #[inline]
    pub(crate) fn range(&self, slot: Slot) -> Result<StorageRange> {
        let record = self.table.record(slot);
        match (self.pools.get(record.pool), record.block) {
            (Some(pool), Some(block)) => Ok(pool.range(block)),
            _ => Err(if record.is_parked() { Error::Parked } else { Error::Empty }),
        }
    }

    /// The number of a range's driver allocation, and its offset there.
    pub(crate) fn position(&self, range: StorageRange) -> (u64, u64) {
        let page = self.pages.get(range.page);
        (page.number, page.base + range.offset)
    }

    /// The same for an allocation, or zeros if it has no block.
    pub(crate) fn position_of(&self, slot: Slot) -> (u64, u64) {
        self.range(slot).map_or((0, 0), |range| self.position(range))
    }

    /// Whether an open batch uses an allocation, or has recorded a move of it.
    pub(crate) fn is_in_open_batch(&self, slot: Slot) -> bool {
        self.table.record(slot).has(flag::MOVING) || self.streams.any_open(self.table.stamps(slot))
    }

    /// Changes an allocation's bindings or guard, and keeps the count of the bytes that those fix.
    pub(crate) fn set_fixed(&mut self, slot: Slot, change: impl FnOnce(&mut Record)) {
        let record = self.table.record_mut(slot);
        let fixed = &mut self.tallies.fixed[record.kind.cap() as usize];
        *fixed -= if record.is_fixed() { record.size } else { 0 };
        change(record);
        *fixed += if record.is_fixed() { record.size } else { 0 };
    }

    /// Marks an allocation as guarded or not, to match the page that it lies in.
    pub(crate) fn follow_page_guard(&mut self, slot: Slot) {
        let is_guarded = self.range(slot).is_ok_and(|range| self.pages.get(range.page).guards > 0);
        if is_guarded != self.table.record(slot).has(flag::GUARDED) {
            self.set_fixed(slot, |record| record.flags ^= flag::GUARDED);
            self.table.record_mut(slot).expose();
        }
    }

    /// Remembers a range that has just lost its owner, if work may still touch it.
    #[inline]
    pub(crate) fn note_freed(&mut self, range: StorageRange, mut stamps: Stamps) {
        stamps.retain(|point| self.streams.status(point) != Status::Passed);
        let moves =
            |page| matches!(self.pages.get(page).pool, PoolKind::Device | PoolKind::Persistent);
        self.busy.insert(range, stamps, self.config.poison && moves(range.page));
    }

    /// Returns a block to its pool, and remembers its stamps.
    ///
    /// The stamps of a stitched block go back to its parts in the span. Its view gathers them too,
    /// and is unmapped only after they have passed.
    #[inline]
    pub(crate) fn free_block(&mut self, Placed { pool, block, stamps }: Placed) {
        let pool = self.pools.of(pool);
        let (range, parts) = (pool.range(block), pool.stitched_from(block));
        pool.free(block);
        let Some(parts) = parts else { return self.note_freed(range, stamps) };
        self.spans.view_stamps.entry(range.page).or_default().inherit(&stamps);
        parts.into_iter().for_each(|part| self.note_freed(part, stamps.clone()));
    }

    /// Returns to their pools the held ranges whose stamps are `chosen`. The ranges keep their stamps.
    pub(crate) fn let_go(&mut self, chosen: impl Fn(&Streams<S::Timeline>, &Stamps) -> bool) {
        for (page, block) in self.busy.let_go(|stamps| chosen(&self.streams, stamps)) {
            self.pools.of(self.pages.get(page).pool).unpin(block);
        }
    }

    /// Submits `list` on the queue whose clock is `stream`, to run after `after`. Returns its end.
    pub(crate) fn submit(
        &mut self,
        (queue, stream): (&mut dyn CopyQueue<S>, StreamId),
        list: &CopyList,
        after: impl Iterator<Item = Point>,
    ) -> Result<Point> {
        let waits = self.streams.waits(after, Some(stream))?;
        let value = self.streams.note(queue.submit(&self.storage, list, &waits))?;
        Ok(self.streams.copied(stream, value))
    }

    /// Notes that an allocation has a new place, as of the present generation.
    pub(crate) fn note_new_place(&mut self, slot: Slot) {
        let record = self.table.record_mut(slot);
        record.generation = self.generations.current();
        self.generations.log(record.id);
    }

    /// Counts a move that has taken effect in the present generation.
    pub(crate) fn note_moved(&mut self, slot: Slot, target: StorageRange) {
        let ((page, offset), record) = (self.position(target), *self.table.record(slot));
        let Record { id, size, kind, .. } = record;
        self.tallies.moves += 1;
        self.tallies.moved_bytes = self.tallies.moved_bytes.saturating_add(size);
        if record.has(flag::PACKED_COPY) {
            self.events.emit(kind, || Event::Packed { id, size, page, offset });
        } else {
            self.note_new_place(slot);
            self.events.emit(kind, || Event::Moved { id, page, offset });
        }
    }

    /// Walks every allocation and every pool.
    pub(crate) fn check_invariants(&mut self) {
        self.pools.all().for_each(|(_, pool)| pool.check_invariants());
        self.table.check_invariants();
        self.operations.check_invariants(&self.table);
        let (mut live, mut fixed) = (0, 0);
        for (slot, record) in self.table.live() {
            live += if record.kind.cap() == Cap::Budget { record.size } else { 0 };
            fixed += if record.is_fixed() { record.size } else { 0 };
            if let Ok(range) = self.range(slot) {
                let page = self.pages.get(range.page);
                assert!(range.size >= record.size && page.pool == record.pool);
                assert_eq!(record.has(flag::GUARDED), page.guards > 0);
                let parts = self.pools.get(record.pool).zip(record.block);
                let parts = parts.and_then(|(pool, block)| pool.stitched_from(block));
                let mut ranges = parts.into_iter().flatten().chain([range]);
                assert!(
                    ranges.all(|range| self.busy.within(range).next().is_none()),
                    "a live range is also freed"
                );
            }
        }
        assert_eq!(live, self.tallies.live().bytes);
        let mut packed = 0;
        for (&row, &owner) in &self.packed.owners {
            let (copy, range) = (self.table.record(row), self.range(row).expect("it has a block"));
            assert_eq!(self.packed.form(owner).copy, Some(row));
            assert_eq!(self.table.live_record(owner).map(|it| it.id), Some(copy.id));
            packed += self.padded(copy.size);
            assert!(self.busy.within(range).next().is_none(), "a packed copy is also freed");
        }
        assert_eq!(packed, self.packed.tally.bytes);
        assert_eq!(fixed, self.tallies.fixed.iter().sum());
        let held: u64 = self.pages.budgeted().iter().map(|(_, size)| size).sum();
        assert_eq!(held, self.pages.account(PoolKind::Device).reserved);
        assert!(self.pages.in_budgeted_pools() <= held, "the pools have more than is held");
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use restow_storage::sim::SimStorage;

    use super::flag::TRACKED;
    use crate::{Config, Layout, Manager};

    #[test]
    fn among_many_allocations_the_policy_hears_of_a_few_at_each_request() {
        let manager =
            Manager::new(SimStorage::new(), Config::new().layout(Layout::Arena).spill(u64::MAX))
                .unwrap();
        let tracked = || manager.current().core.table.live().filter(|it| it.1.has(TRACKED)).count();
        // No request then has to leave the short path for want of a hole.
        drop(manager.reserve(1 << 30));
        let (mut live, mut before) = (Vec::new(), 0);
        for _ in 0..100 {
            live.extend((0..500).map(|_| manager.reserve(1 << 10).unwrap()));
            assert!(tracked() <= before + 9 * 500 && (live.len() > 30_000 || tracked() == 0));
            before = tracked();
        }
        assert_eq!(before, live.len());
    }
}
