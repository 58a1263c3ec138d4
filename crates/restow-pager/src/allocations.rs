//! The table of allocations, which also finds the allocation that an address lies in.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::{Index, IndexMut, Range};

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

#[derive(Debug)]
pub(crate) struct Allocation<E> {
    pub(crate) addresses: Range<u64>,
    pub(crate) pieces: Vec<Row>,
    /// Whether it should be on the device. If so, it counts in its pieces' `wanted_by`.
    pub(crate) is_wanted: bool,
    /// Whether its addresses are mapped and its pieces will stay, so that work may be launched on it.
    pub(crate) is_open: bool,
    /// Whether it may never leave.
    pub(crate) is_kept: bool,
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

#[derive(Debug)]
pub(crate) struct Allocations<E> {
    table: Slab<Allocation<E>>,
    /// The end and the name of each live allocation, by its start.
    by_address: BTreeMap<u64, (u64, AllocationId)>,
    /// The lowest and highest addresses so far. Most words of a launch lie outside them.
    bounds: Range<u64>,
}

impl<E> Allocations<E> {
    pub(crate) fn new() -> Self {
        #[allow(clippy::reversed_empty_ranges, reason = "the first allocation replaces both ends")]
        let bounds = u64::MAX..0;
        Self { table: Slab::new(), by_address: BTreeMap::new(), bounds }
    }

    pub(crate) fn add(&mut self, addresses: Range<u64>, pieces: Vec<Row>) -> AllocationId {
        let (start, end) = (addresses.start, addresses.end);
        self.bounds = self.bounds.start.min(start)..self.bounds.end.max(end);
        let id = AllocationId(self.table.insert(Allocation {
            addresses,
            pieces,
            is_wanted: false,
            is_open: false,
            is_kept: false,
            launches: 0,
            is_freed: false,
            stamps: Stamps::default(),
        }) as u32);
        self.by_address.insert(start, (end, id));
        id
    }

    /// Keeps an allocation from being found by address. A newer one may lie there already.
    pub(crate) fn unlist(&mut self, id: AllocationId) {
        let start = self[id].addresses.start;
        if self.by_address.get(&start).is_some_and(|&(_, listed)| listed == id) {
            self.by_address.remove(&start);
        }
    }

    pub(crate) fn remove(&mut self, id: AllocationId) {
        self.table.remove(id.0 as usize);
    }

    #[inline]
    pub(crate) fn at(&self, address: u64) -> Option<AllocationId> {
        let (_, &(end, id)) = self
            .bounds
            .contains(&address)
            .then(|| self.by_address.range(..=address).next_back())??;
        (address < end).then_some(id)
    }

    pub(crate) fn ids(&self) -> Vec<AllocationId> {
        self.by_address.values().map(|&(_, id)| id).collect()
    }
}

impl<E> Index<AllocationId> for Allocations<E> {
    type Output = Allocation<E>;

    fn index(&self, id: AllocationId) -> &Allocation<E> {
        &self.table[id.0 as usize]
    }
}

impl<E> IndexMut<AllocationId> for Allocations<E> {
    fn index_mut(&mut self, id: AllocationId) -> &mut Allocation<E> {
        &mut self.table[id.0 as usize]
    }
}
