//! Driver allocations that small pages share, since the driver gives no less than 2 MiB.
//!
//! A block goes back to the driver with its last page. A released page's place is not given out again
//! while a mapping still holds it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use restow_storage::Backing;

use crate::memory::DriverMemory;

/// Where a plain page's bytes are. The page and its mappings hold it.
#[derive(Debug)]
pub(crate) struct Place {
    memory: Arc<DriverMemory>,
    pub(crate) backing: Backing,
}

impl Place {
    /// The start of a driver allocation.
    pub(crate) fn new(memory: DriverMemory, id: u64) -> Arc<Self> {
        let backing = Backing { id, size: memory.size(), offset: 0 };
        Arc::new(Self { memory: Arc::new(memory), backing })
    }

    pub(crate) fn address(&self) -> u64 {
        self.memory.address() + self.backing.offset
    }
}

/// The shared blocks of one kind of memory, oldest first.
#[derive(Debug, Default)]
pub(crate) struct Blocks(BTreeMap<u64, Block>);

#[derive(Debug)]
struct Block {
    memory: Arc<DriverMemory>,
    size: u64,
    /// The size and the place at each offset that is taken.
    taken: BTreeMap<u64, (u64, Weak<Place>)>,
    pages: usize,
    /// No gap is larger than this, so that a search passes a full block in one step.
    largest_gap: u64,
}

impl Blocks {
    /// The first gap of `size` bytes in a block that is held already.
    pub(crate) fn find(&mut self, size: u64) -> Option<Arc<Place>> {
        self.0.iter_mut().find_map(|(&id, block)| {
            let offset = block.gap(size)?;
            let backing = Backing { id, size: block.size, offset };
            let place = Arc::new(Place { memory: block.memory.clone(), backing });
            block.taken.insert(offset, (size, Arc::downgrade(&place)));
            block.pages += 1;
            Some(place)
        })
    }

    /// Shares the rest of a new driver allocation, whose first page has `size` bytes.
    pub(crate) fn add(&mut self, first: &Arc<Place>, size: u64) {
        let block = Block {
            memory: first.memory.clone(),
            size: first.backing.size,
            taken: BTreeMap::from([(0, (size, Arc::downgrade(first)))]),
            pages: 1,
            largest_gap: first.backing.size - size,
        };
        self.0.insert(first.backing.id, block);
    }

    /// Notes that a page is gone. Ignores one that shared no block.
    pub(crate) fn release(&mut self, place: &Place) {
        let Some(block) = self.0.get_mut(&place.backing.id) else { return };
        block.pages -= 1;
        block.largest_gap = block.size;
        if block.pages == 0 {
            self.0.remove(&place.backing.id);
        }
    }
}

impl Block {
    fn gap(&mut self, size: u64) -> Option<u64> {
        if size > self.largest_gap {
            return None;
        }
        self.taken.retain(|_, (_, place)| place.strong_count() > 0);
        let ranges = self.taken.iter().map(|(&start, &(size, _))| (start, start + size));
        let (mut free_from, mut largest) = (0, 0);
        for (start, end) in ranges.chain([(self.size, self.size)]) {
            if start - free_from >= size {
                return Some(free_from);
            }
            (largest, free_from) = (largest.max(start - free_from), end);
        }
        // A place that only a mapping holds becomes a gap without notice.
        if self.taken.len() == self.pages {
            self.largest_gap = largest;
        }
        None
    }
}
