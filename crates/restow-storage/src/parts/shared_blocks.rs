//! Places pages in driver allocations. Small pages may share one allocation, which is called a *block*.
//!
//! A page and each of its mappings hold the page's [`Place`], and each place holds its driver
//! allocation. So memory goes back to the driver with the last page or mapping in it, and the range of
//! a released page is given to another page only once no mapping is left.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;

use hashbrown::HashMap;

use super::holes::Holes;
use crate::{Backing, Memory, PageId, PageRequest, StorageError};

/// A new driver allocation, whose memory is freed by dropping `M`.
#[derive(Debug)]
pub struct Allocated<M> {
    /// The back end's own value for the allocation.
    pub memory: M,
    /// The bytes that the driver took for it, after any rounding.
    pub size: u64,
    /// Whether only the page that it was made for may use it.
    pub is_dedicated: bool,
}

/// Where a page's bytes are.
#[derive(Debug)]
pub struct Place<M> {
    memory: Arc<M>,
    backing: Backing,
    kind: Memory,
    size: u64,
}

impl<M> Place<M> {
    /// The driver allocation.
    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// The name and size of the driver allocation, and the page's offset in it.
    pub fn backing(&self) -> Backing {
        self.backing
    }
}

#[derive(Debug)]
struct Block<M> {
    memory: Arc<M>,
    size: u64,
    pages: usize,
}

/// The blocks of one storage, and their free ranges.
#[derive(Debug)]
pub struct SharedBlocks<M> {
    block_size: u64,
    /// By [`Backing::id`].
    blocks: BTreeMap<u64, Block<M>>,
    holes: HashMap<Memory, Holes>,
    /// The places of released pages that a mapping still held.
    still_held: Vec<Arc<Place<M>>>,
}

impl<M> SharedBlocks<M> {
    /// Has no blocks yet. New blocks will have `block_size` bytes.
    pub fn new(block_size: u64) -> Self {
        let (blocks, holes, still_held) = Default::default();
        Self { block_size, blocks, holes, still_held }
    }

    /// Places the new page `id` in the tightest hole, if it may share and a hole fits. Otherwise calls
    /// `allocate` with the size of a block, or with the request's own size.
    ///
    /// A page's offset is a sum of the sizes of requests, so it is aligned as they all are.
    ///
    /// # Errors
    /// Those of `allocate`, which must refuse to take more than the request's `room`.
    pub fn place(
        &mut self,
        id: PageId,
        request: &PageRequest,
        allocate: impl FnOnce(u64) -> Result<Allocated<M>, StorageError>,
    ) -> Result<Arc<Place<M>>, StorageError> {
        let &PageRequest { size, memory: kind, room, .. } = request;
        let shares = request.may_share && size < self.block_size;
        if shares && let Some(place) = self.place_in_hole(kind, size) {
            return Ok(place);
        }
        // A page over half a block would only strand the rest of a new block.
        let starts_block = shares && size <= self.block_size / 2 && self.block_size <= room;
        let allocated = allocate(if starts_block { self.block_size } else { size })?;
        let memory = Arc::new(allocated.memory);
        let backing = Backing { id: id.0, size: allocated.size, offset: 0 };
        if shares && !allocated.is_dedicated {
            self.blocks
                .insert(id.0, Block { memory: memory.clone(), size: backing.size, pages: 1 });
            self.holes.entry(kind).or_default().give(id.0, size, backing.size - size);
        }
        Ok(Arc::new(Place { memory, backing, kind, size }))
    }

    /// Takes back the place of a page that is released.
    pub fn release(&mut self, mut place: Arc<Place<M>>) {
        let id = place.backing.id;
        let Some(block) = self.blocks.get_mut(&id) else { return };
        let holes = self.holes.entry(place.kind).or_default();
        block.pages -= 1;
        if block.pages == 0 {
            self.blocks.remove(&id);
            holes.forget(id);
            self.still_held.retain(|held| held.backing.id != id);
        } else if Arc::get_mut(&mut place).is_some() {
            holes.give(id, place.backing.offset, place.size);
        } else {
            self.still_held.push(place);
        }
    }

    fn place_in_hole(&mut self, kind: Memory, size: u64) -> Option<Arc<Place<M>>> {
        for place in self.still_held.extract_if(.., |place| Arc::get_mut(place).is_some()) {
            let Backing { id, offset, .. } = place.backing;
            self.holes.entry(place.kind).or_default().give(id, offset, place.size);
        }
        let holes = self.holes.get_mut(&kind)?;
        let (id, offset) = holes.find(size)?;
        holes.take(id, offset, size);
        let block = self.blocks.get_mut(&id).expect("a block's holes are forgotten with the block");
        block.pages += 1;
        let backing = Backing { id, size: block.size, offset };
        Some(Arc::new(Place { memory: block.memory.clone(), backing, kind, size }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Places pages in blocks of 100 bytes. Each driver allocation is a clone of `driver`.
    struct Rig {
        blocks: SharedBlocks<Arc<()>>,
        driver: Arc<()>,
        last_id: u64,
    }

    impl Rig {
        fn new() -> Self {
            Self { blocks: SharedBlocks::new(100), driver: Arc::default(), last_id: 0 }
        }

        fn place(&mut self, size: u64, kind: Memory, room: u64) -> Arc<Place<Arc<()>>> {
            self.last_id += 1;
            let request = PageRequest { may_share: true, room, ..PageRequest::new(size, kind) };
            let allocate =
                |size| Ok(Allocated { memory: self.driver.clone(), size, is_dedicated: false });
            self.blocks.place(PageId(self.last_id), &request, allocate).unwrap()
        }
    }

    #[test]
    fn only_small_pages_of_one_kind_share_and_only_where_a_block_fits_the_room() {
        let mut rig = Rig::new();
        for (size, kind, room, (id, driver_size, offset)) in [
            (10, Memory::Device, 99, (1, 10, 0)),
            (51, Memory::Device, 100, (2, 51, 0)),
            (10, Memory::Device, 100, (3, 100, 0)),
            (10, Memory::Upload, 100, (4, 100, 0)),
            (90, Memory::Device, 0, (3, 100, 10)),
        ] {
            let expected = Backing { id, size: driver_size, offset };
            assert_eq!(rig.place(size, kind, room).backing(), expected);
        }
    }

    #[test]
    fn a_mapping_keeps_its_range_from_other_pages_and_its_block_from_the_driver() {
        let mut rig = Rig::new();
        let [first, second] = [(); 2].map(|()| rig.place(20, Memory::Device, 100));
        let mapping = first.clone();
        rig.blocks.release(first);
        let third = rig.place(20, Memory::Device, 100);
        assert_eq!(third.backing().offset, 40);
        drop(mapping);
        let fourth = rig.place(20, Memory::Device, 100);
        assert_eq!(fourth.backing().offset, 0);

        let mapping = second.clone();
        [second, third, fourth].into_iter().for_each(|place| rig.blocks.release(place));
        assert_eq!(Arc::strong_count(&rig.driver), 2);
        drop(mapping);
        assert_eq!(Arc::strong_count(&rig.driver), 1);
    }
}
