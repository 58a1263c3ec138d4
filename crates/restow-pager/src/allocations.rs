//! The table of allocations, which also finds the allocation that an address lies in.

use std::collections::BTreeMap;
use std::ops::Range;

use restow_residency::Key;
use slab::Slab;

use crate::pieces::Row;
use crate::stamps::Stamps;

/// Names an allocation from [`Pager::add`](crate::Pager::add) until it is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AllocationId(u32);

impl AllocationId {
    pub(crate) fn key(self) -> Key {
        Key(self.0)
    }

    pub(crate) fn of(key: Key) -> Self {
        Self(key.0)
    }
}

/// The owner's name for a group of allocations that sleep and wake together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(pub u32);

/// When an allocation must be on the device, besides while a launch names it. Each is firmer than the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stay {
    /// At no other time.
    WhileNamed,
    /// Unless it is asleep.
    WhileAwake,
    /// The same, and every launch wakes it, because work may use it without naming it.
    ForEveryLaunch,
    /// For as long as it exists.
    Always,
}

/// The forms in which an allocation should be on the device. With neither, it should be on the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Wish {
    pub(crate) plain: bool,
    pub(crate) packed: bool,
}

#[derive(Debug)]
pub(crate) struct Allocation<E> {
    pub(crate) addresses: Range<u64>,
    pub(crate) pieces: Vec<Row>,
    /// How many allocations came before it.
    pub(crate) serial: u64,
    pub(crate) tag: Option<Tag>,
    pub(crate) stay: Stay,
    /// Its pieces count these two.
    pub(crate) wish: Wish,
    pub(crate) keeps_bytes: bool,
    /// Whether it stayed packed on the device when it last stopped being plain.
    pub(crate) left_packed: bool,
    pub(crate) is_asleep: bool,
    /// Whether its addresses are mapped and its pieces will stay, so that work may be launched on it.
    pub(crate) is_open: bool,
    /// How many unfinished calls name it. It stays in the table until none does.
    pub(crate) launches: u32,
    pub(crate) is_freed: bool,
    pub(crate) stamps: Stamps<E>,
}

impl<E> Allocation<E> {
    pub(crate) fn size(&self) -> u64 {
        self.addresses.end - self.addresses.start
    }
}

/// A pager's allocations, by their addresses.
#[derive(Debug)]
pub struct Allocations<E> {
    table: Slab<Allocation<E>>,
    /// The end and the name of each live allocation, by its start.
    by_address: BTreeMap<u64, (u64, AllocationId)>,
    /// The lowest and highest addresses so far. Most words of a launch lie outside them.
    bounds: Range<u64>,
    count: u64,
}

impl<E> Allocations<E> {
    pub(crate) fn new() -> Self {
        #[allow(clippy::reversed_empty_ranges, reason = "the first allocation replaces both ends")]
        let bounds = u64::MAX..0;
        Self { table: Slab::new(), by_address: BTreeMap::new(), bounds, count: 0 }
    }

    pub(crate) fn add(&mut self, addresses: Range<u64>, pieces: Vec<Row>) -> AllocationId {
        let (start, end) = (addresses.start, addresses.end);
        self.bounds = self.bounds.start.min(start)..self.bounds.end.max(end);
        let id = AllocationId(self.table.insert(Allocation {
            addresses,
            pieces,
            serial: self.count,
            tag: None,
            stay: Stay::WhileNamed,
            wish: Wish::default(),
            keeps_bytes: false,
            left_packed: false,
            is_asleep: false,
            is_open: false,
            launches: 0,
            is_freed: false,
            stamps: Stamps::default(),
        }) as u32);
        self.by_address.insert(start, (end, id));
        self.count += 1;
        id
    }

    /// Keeps an allocation from being found by address. A newer one may lie there already.
    pub(crate) fn unlist(&mut self, id: AllocationId) {
        let start = self.get(id).addresses.start;
        if self.by_address.get(&start).is_some_and(|&(_, listed)| listed == id) {
            self.by_address.remove(&start);
        }
    }

    pub(crate) fn remove(&mut self, id: AllocationId) {
        self.table.remove(id.0 as usize);
    }

    /// The allocation that an address lies in.
    #[inline]
    pub fn at(&self, address: u64) -> Option<AllocationId> {
        let (_, &(end, id)) = self
            .bounds
            .contains(&address)
            .then(|| self.by_address.range(..=address).next_back())??;
        (address < end).then_some(id)
    }

    /// The addresses of an allocation.
    pub fn addresses(&self, id: AllocationId) -> Range<u64> {
        self.get(id).addresses.clone()
    }

    /// Every allocation that has not been removed, oldest first.
    pub fn all(&self) -> Vec<AllocationId> {
        let live = self.table.iter().filter(|(_, it)| !it.is_freed);
        let mut ids: Vec<_> = live.map(|(row, _)| AllocationId(row as u32)).collect();
        ids.sort_unstable_by_key(|&id| self.get(id).serial);
        ids
    }

    /// The allocations that want a piece plain. It looks at them all.
    pub(crate) fn wanting(&self, piece: Row) -> Vec<AllocationId> {
        let wanting =
            self.table.iter().filter(|(_, it)| it.wish.plain && it.pieces.contains(&piece));
        wanting.map(|(row, _)| AllocationId(row as u32)).collect()
    }

    pub(crate) fn get(&self, id: AllocationId) -> &Allocation<E> {
        &self.table[id.0 as usize]
    }

    pub(crate) fn get_mut(&mut self, id: AllocationId) -> &mut Allocation<E> {
        &mut self.table[id.0 as usize]
    }
}
