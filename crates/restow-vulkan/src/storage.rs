//! Pages: one `VkBuffer` each, on memory of its own, in a shared block, or sparse.
//!
//! Nothing is cached: memory goes back to the driver with the last page or mapping that holds it.

use std::collections::BTreeMap;
use std::sync::Arc;

use ash::vk;
use restow_storage::{
    Backing, CopyList, Leases, Limits, Memory, Page, PageId, PageRequest, Storage, StorageError,
    StorageRange,
};

use crate::arena::Arena;
use crate::blocks::{Blocks, Slot};
use crate::buffer::Buffer;
use crate::device::require;
use crate::mapping::{NOT_MAPPABLE, Place};
use crate::memory::DriverMemory;
use crate::options::{KINDS, Setup};
use crate::uses::Uses;
use crate::{StorageOptions, VulkanDevice, VulkanMapping, VulkanMappingMut, VulkanTimeline};

const NO_PAGE: StorageError = StorageError::Invalid("no such page");

/// restow's [`Storage`] on a Vulkan device.
///
/// An arena cannot be mapped, whatever [`Limits::maps_device_memory`] says of other pages. On
/// non-coherent memory, mappings conflict as soon as they touch the same atom (at most 256 bytes).
///
/// Releasing or shrinking under a copy that restow submitted, or mapping bytes that it writes, waits
/// for that copy. Dropping it waits for all that restow has submitted to the device, and then frees
/// every page. If that work has not ended after 10 s, the pages are leaked instead.
#[derive(Debug)]
pub struct VulkanStorage {
    pages: BTreeMap<PageId, Entry>,
    blocks: [Blocks; KINDS.len()],
    leases: Leases,
    pub(crate) uses: Uses,
    /// The last id given to a page or a block.
    last_id: u64,
    setup: Setup,
    device: VulkanDevice,
}

#[derive(Debug)]
pub(crate) struct Entry {
    /// First, so that it is destroyed before its memory is freed.
    pub(crate) buffer: Buffer,
    pub(crate) memory: Memory,
    body: Body,
}

#[derive(Debug)]
enum Body {
    Plain { size: u64, place: Arc<Place>, slot: Option<Slot> },
    Sparse(Arena),
}

impl Entry {
    fn size(&self) -> u64 {
        match &self.body {
            Body::Plain { size, .. } => *size,
            Body::Sparse(arena) => arena.size(),
        }
    }
}

impl VulkanStorage {
    /// A storage with no pages. Allocates no memory.
    ///
    /// # Errors
    /// [`StorageError::Invalid`] or [`StorageError::Unsupported`] for options that the device
    /// cannot meet, or the driver's failure.
    pub fn new(device: &VulkanDevice, options: &StorageOptions) -> Result<Self, StorageError> {
        Ok(Self {
            setup: Setup::new(device, options)?,
            pages: BTreeMap::new(),
            blocks: Default::default(),
            leases: Leases::new(),
            uses: Uses::default(),
            last_id: 0,
            device: device.clone(),
        })
    }

    /// Its device.
    pub fn device(&self) -> &VulkanDevice {
        &self.device
    }

    /// The index of the memory type that pages of `memory` get, if it knows that kind.
    pub fn memory_type(&self, memory: Memory) -> Option<u32> {
        kind(memory).ok().map(|kind| self.setup.types[kind])
    }

    pub(crate) fn entry(&self, page: PageId) -> Result<&Entry, StorageError> {
        self.pages.get(&page).ok_or(NO_PAGE)
    }

    /// Checks that `list` may be run on `device`.
    pub(crate) fn check(&self, device: &VulkanDevice, list: &CopyList) -> Result<(), StorageError> {
        device.same_as(&self.device)?;
        device.alive()?;
        list.check(&self.setup.limits, |page| self.pages.get(&page).map(Entry::size))?;
        self.leases.check(list)
    }

    fn place(&self, range: StorageRange) -> Result<&Arc<Place>, StorageError> {
        self.device.alive()?;
        let entry = self.entry(range.page)?;
        require(range.end() <= entry.size(), "a mapping leaves its page")?;
        let allowed = entry.memory != Memory::Device || self.setup.limits.maps_device_memory;
        match &entry.body {
            Body::Plain { place, .. } if allowed => match self.uses.drain_writers(range) {
                true => self.device.alive().map(|()| place),
                false => Err(StorageError::TimedOut),
            },
            _ => Err(NOT_MAPPABLE),
        }
    }

    fn arena(&mut self, page: PageId) -> Result<(vk::Buffer, &mut Arena), StorageError> {
        self.device.alive()?;
        self.setup.arenas.as_ref().ok_or(NO_ARENAS)?;
        match self.pages.get_mut(&page).ok_or(NO_PAGE)? {
            Entry { buffer, body: Body::Sparse(arena), .. } => Ok((buffer.raw, arena)),
            _ => Err(StorageError::Invalid("the page is not an arena")),
        }
    }
}

const NO_ARENAS: StorageError =
    StorageError::Unsupported("an arena without sparse residency and a sparse queue");

fn kind(memory: Memory) -> Result<usize, StorageError> {
    let position = KINDS.iter().position(|&kind| kind == memory);
    position.ok_or(StorageError::Unsupported("this kind of memory"))
}

impl Storage for VulkanStorage {
    type Buffer = vk::Buffer;
    type Timeline = VulkanTimeline;
    type Mapping = VulkanMapping;
    type MappingMut = VulkanMappingMut;

    fn limits(&self) -> &Limits {
        &self.setup.limits
    }

    fn allocate(&mut self, request: &PageRequest) -> Result<Page, StorageError> {
        let (device, Setup { limits, usage, types, .. }) = (&self.device, &self.setup);
        device.alive()?;
        request.check(limits)?;
        let kind = kind(request.memory)?;
        let mut buffer = Buffer::new(device, request.size, *usage, Default::default())?;
        let needs = buffer.needs;
        let take = |size, dedicated_to| {
            if size > request.room {
                return Err(StorageError::OutOfMemory);
            }
            DriverMemory::new(device, size, types[kind], dedicated_to)
        };

        let (id, block_id) = (PageId(self.last_id + 1), self.last_id + 2);
        let block_size = limits.min_page_size;
        let slot_size = needs.size.next_multiple_of(needs.alignment.max(limits.alignment));
        let blocks = &mut self.blocks[kind];
        // A page over half a block would only strand the rest of a new one.
        let shares = request.may_share
            && !buffer.needs_dedicated
            && (blocks.has_room(slot_size)
                || slot_size <= block_size / 2 && block_size <= request.room);
        let new_block = || Ok((block_id, take(block_size, vk::Buffer::null())?));
        let (slot, place, backing) = if shares {
            let (slot, place, backing) = blocks.place(&mut buffer, slot_size, new_block)?;
            (Some(slot), place, backing)
        } else {
            let memory = Arc::new(take(needs.size, buffer.raw)?);
            buffer.bind(&memory, 0)?;
            (None, Place { memory, offset: 0 }, Backing { id: id.0, size: needs.size, offset: 0 })
        };
        self.last_id = id.0.max(backing.id);
        let body = Body::Plain { size: request.size, place: Arc::new(place), slot };
        self.pages.insert(id, Entry { buffer, memory: request.memory, body });
        Ok(Page::shared(id, backing))
    }

    fn release(&mut self, page: PageId) {
        let Some(entry) = self.pages.remove(&page) else { return };
        // Work on a lost device lets go of its memory only when it has been waited for.
        let quiet = (!self.device.is_lost() || self.device.0.timelines.drain())
            && self.uses.drain(page, 0)
            && !matches!(&entry.body, Body::Sparse(arena) if !arena.is_quiet());
        if !quiet {
            return std::mem::forget(entry);
        }
        let Entry { buffer, memory, body } = entry;
        drop(buffer);
        if let (Body::Plain { place, slot: Some(slot), .. }, Ok(kind)) = (body, kind(memory)) {
            self.blocks[kind].release(slot, place);
        }
    }

    fn buffer(&self, page: PageId) -> Option<vk::Buffer> {
        Some(self.pages.get(&page)?.buffer.raw)
    }

    fn device_address(&self, page: PageId) -> Option<u64> {
        self.pages.get(&page)?.buffer.address
    }

    fn headroom(&self) -> Option<u64> {
        let heap = self.device.facts().memory_type(self.setup.types[0]).heap_index;
        self.device.headroom(heap as usize)
    }

    fn map(&mut self, range: StorageRange) -> Result<VulkanMapping, StorageError> {
        VulkanMapping::new(self.place(range)?, range, |range| self.leases.read(range))
    }

    fn map_mut(&mut self, range: StorageRange) -> Result<VulkanMappingMut, StorageError> {
        VulkanMappingMut::new(self.place(range)?, range, &self.leases)
    }

    fn create_arena(&mut self) -> Result<Page, StorageError> {
        let source = self.setup.arenas.as_ref().ok_or(NO_ARENAS)?;
        let (buffer, arena) = Arena::new(source, self.setup.usage)?;
        self.last_id += 1;
        let id = PageId(self.last_id);
        self.pages.insert(id, Entry { buffer, memory: Memory::Device, body: Body::Sparse(arena) });
        Ok(Page::new(id, 0))
    }

    fn grow(&mut self, arena: PageId, pieces: &[u64]) -> Result<(), StorageError> {
        let limit = self.setup.limits.max_page_size;
        let (buffer, arena) = self.arena(arena)?;
        match pieces.iter().find(|&&size| size > limit) {
            Some(&size) => Err(StorageError::BufferTooBig { size, limit }),
            None => arena.grow(buffer, pieces),
        }
    }

    fn shrink(&mut self, arena: PageId, size: u64) -> Result<(), StorageError> {
        if !self.uses.drain(arena, size) {
            return Err(StorageError::TimedOut);
        }
        let (buffer, arena) = self.arena(arena)?;
        arena.shrink(buffer, size)
    }
}

impl Drop for VulkanStorage {
    fn drop(&mut self) {
        if !self.pages.is_empty() && !self.device.0.timelines.drain() {
            std::mem::forget(std::mem::take(&mut self.pages));
        }
    }
}
