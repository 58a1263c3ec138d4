//! Pages: one `VkBuffer` each, on memory of its own, in a shared block, or sparse.
//!
//! Nothing is cached: memory goes back to the driver with the last page or mapping that holds it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ash::vk;
use restow_storage::packing::PackJob;
use restow_storage::parts::{Allocated, SharedBlocks, Touch, UnfinishedCopies};
use restow_storage::{
    CopyList, Leases, Limits, Memory, Page, PageId, PageRequest, QueueLock, SpillQueues, Storage,
    StorageError, StorageRange, Wait,
};

use crate::arena::Arena;
use crate::buffer::Buffer;
use crate::mapping::{NOT_MAPPABLE, Place};
use crate::memory::DriverMemory;
use crate::options::{KINDS, Setup};
use crate::timeline::PATIENCE;
use crate::{
    SharedQueue, StorageOptions, VulkanDevice, VulkanMapping, VulkanMappingMut, VulkanTimeline,
    require,
};

const NO_PAGE: StorageError = StorageError::Invalid("no such page");

/// restow's [`Storage`] on a Vulkan device.
///
/// An arena cannot be mapped, whatever [`Limits::maps_device_memory`] says of other pages. On
/// non-coherent memory, mappings conflict as soon as they touch the same atom (at most 256 bytes).
///
/// Releasing or shrinking under a copy that restow submitted, or mapping bytes that it uses, waits
/// for that copy. Those waits and an arena's binds end after [`Storage::set_timeout`], or else 10 s.
/// Bytes that a recorded copy reads are mapped for writing through a copy on the host.
///
/// Dropping it waits for all that restow has submitted to the device, and then frees every page. If
/// that work has not ended after 10 s, the pages are leaked instead.
#[derive(Debug)]
pub struct VulkanStorage {
    pages: BTreeMap<PageId, Entry>,
    /// Released pages that work may still have been using. They go with the storage.
    in_doubt: Vec<Entry>,
    blocks: SharedBlocks<DriverMemory>,
    leases: Leases,
    submitted: UnfinishedCopies<VulkanTimeline>,
    /// What recorded copies read of mappable pages. They cannot be waited for, since their command
    /// buffer may never be submitted. The recorder's caller promises to leave their targets unmapped.
    recorded_reads: UnfinishedCopies<VulkanTimeline>,
    last_id: u64,
    timeout: Duration,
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
    Plain { size: u64, place: Arc<Place> },
    Sparse(Arena),
    Adopted { size: u64 },
}

impl Entry {
    fn size(&self) -> u64 {
        match &self.body {
            Body::Plain { size, .. } | Body::Adopted { size } => *size,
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
        let setup = Setup::new(device, options)?;
        Ok(Self {
            pages: BTreeMap::new(),
            in_doubt: Vec::new(),
            timeout: PATIENCE,
            blocks: SharedBlocks::new(setup.limits.min_page_size),
            leases: Leases::new(),
            submitted: UnfinishedCopies::default(),
            recorded_reads: UnfinishedCopies::default(),
            last_id: 0,
            setup,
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

    /// Makes a page of a buffer that another runtime owns, so that copies can name it. `make` allocates
    /// the buffer, which counts as one of the device's allocations. Releasing the page destroys nothing.
    ///
    /// # Safety
    /// The buffer is of this device and is bound. It has `size` bytes or more, the sharing mode of this
    /// storage's own buffers, transfer usage, and an address if the device has addresses. It outlives the page.
    ///
    /// # Errors
    /// [`StorageError::OutOfMemory`] at the limit on allocations, in which case `make` is not called.
    /// Else that of `make`.
    pub unsafe fn adopt(
        &mut self,
        size: u64,
        make: impl FnOnce() -> Result<vk::Buffer, StorageError>,
    ) -> Result<PageId, StorageError> {
        self.device.alive()?;
        let buffer = Buffer::adopt(&self.device, make)?;
        self.last_id += 1;
        let (id, body) = (PageId(self.last_id), Body::Adopted { size });
        self.pages.insert(id, Entry { buffer, memory: Memory::Device, body });
        Ok(id)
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

    /// Checks that `jobs` may be run on `device`.
    pub(crate) fn check_jobs(
        &self,
        device: &VulkanDevice,
        jobs: &[PackJob],
    ) -> Result<(), StorageError> {
        device.same_as(&self.device)?;
        device.alive()?;
        let on_device = |page| self.pages.get(&page).filter(|entry| entry.memory == Memory::Device);
        jobs.iter().try_for_each(|job| job.check(|page| on_device(page).map(Entry::size)))?;
        self.leases.check_touches(jobs.iter().flat_map(PackJob::touches))
    }

    /// Notes reads and writes that will have run once `until` has passed.
    pub(crate) fn note_submitted(
        &self,
        touches: impl Iterator<Item = Touch>,
        until: &Wait<VulkanTimeline>,
    ) {
        self.submitted.note(touches, until);
    }

    /// Notes a list that will have run, or been given up, once `until` has passed.
    pub(crate) fn note_recorded(&self, list: &CopyList, until: &Wait<VulkanTimeline>) {
        let mappable = |page| self.entry(page).is_ok_and(|entry| self.mappable(entry).is_some());
        let reads = list.copies().iter().map(|copy| Touch { range: copy.source, writes: false });
        self.recorded_reads.note(reads.filter(|read| mappable(read.range.page)), until);
    }

    /// Waits for the submitted copies that conflict with `touch`. False if some may still be running.
    fn wait_for_copies(&self, touch: Touch) -> bool {
        let points = self.submitted.points_before(touch);
        points.iter().all(|point| point.timeline.drain_to(point.value, self.timeout))
    }

    /// Waits for the submitted copies that touch `page` from `offset` on, before those bytes are freed.
    fn wait_before_freeing(&self, page: PageId, offset: u64) -> bool {
        let range = StorageRange::new(page, offset, u64::MAX);
        self.wait_for_copies(Touch { range, writes: true })
    }

    /// Whether a recorded copy may yet read a byte of `range`.
    fn is_read_by_a_recording(&self, range: StorageRange) -> bool {
        let points = self.recorded_reads.points_before(Touch { range, writes: true });
        points.iter().any(|point| !point.timeline.passed(point.value))
    }

    fn mappable<'a>(&self, entry: &'a Entry) -> Option<&'a Arc<Place>> {
        let allowed = entry.memory != Memory::Device || self.setup.limits.maps_device_memory;
        match &entry.body {
            Body::Plain { place, .. } if allowed => Some(place),
            _ => None,
        }
    }

    /// Checks that `range` lies in a page that can be mapped, and waits for the submitted copies
    /// that conflict with mapping it.
    fn place(&self, range: StorageRange, writes: bool) -> Result<&Arc<Place>, StorageError> {
        self.device.alive()?;
        let entry = self.entry(range.page)?;
        require(range.end() <= entry.size(), "a mapping leaves its page")?;
        let place = self.mappable(entry).ok_or(NOT_MAPPABLE)?;
        let quiet = self.wait_for_copies(Touch { range, writes });
        self.device.alive()?;
        if quiet { Ok(place) } else { Err(StorageError::TimedOut) }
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
        let mut padded = *request;
        padded.may_share &= !buffer.needs_dedicated;
        padded.size = needs.size;
        if padded.may_share {
            padded.size = needs.size.next_multiple_of(needs.alignment.max(limits.alignment));
        }

        self.last_id += 1;
        let id = PageId(self.last_id);
        let place = self.blocks.place(id, &padded, |size| {
            let is_dedicated = size == padded.size;
            let (size, owner) =
                if is_dedicated { (needs.size, buffer.raw) } else { (size, vk::Buffer::null()) };
            let counted =
                if request.memory.may_lie_on_device() { limits.driver_size(size) } else { size };
            if counted > request.room {
                return Err(StorageError::OutOfMemory);
            }
            let memory = DriverMemory::new(device, size, types[kind], owner)?;
            Ok(Allocated { memory, size: counted, is_dedicated })
        })?;
        if let Err(error) = buffer.bind(place.memory(), place.backing().offset) {
            self.blocks.release(place);
            return Err(error);
        }
        let page = Page::shared(id, place.backing());
        let body = Body::Plain { size: request.size, place };
        self.pages.insert(id, Entry { buffer, memory: request.memory, body });
        Ok(page)
    }

    fn release(&mut self, page: PageId) {
        let Some(entry) = self.pages.remove(&page) else { return };
        self.recorded_reads.forget_page(page);
        // After a loss, callers release pages that they have not seen work finish with. Work on a lost
        // device lets go of its memory only when it has been waited for, and if the device may be
        // alive after all, the runtime's own work may still be running.
        let quiet = (!self.device.is_lost()
            || !self.device.is_only_said_lost() && self.device.0.timelines.drain(PATIENCE))
            && self.wait_before_freeing(page, 0)
            && !matches!(&entry.body, Body::Sparse(arena) if !arena.is_quiet(self.timeout));
        if !quiet {
            return self.in_doubt.push(entry);
        }
        drop(entry.buffer);
        if let Body::Plain { place, .. } = entry.body {
            self.blocks.release(place);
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

    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>> {
        Some(self.setup.arenas.as_ref()?.queue.clone())
    }

    fn binds_after(&self, timeline: &VulkanTimeline) -> bool {
        let Some(arenas) = &self.setup.arenas else { return false };
        arenas.queue.with(|queue| timeline.was_submitted_to(queue)) == Ok(true)
    }

    fn spill_queues(&self) -> Result<Option<SpillQueues<Self>>, StorageError> {
        let queues = self.setup.spill_queues.as_ref().map(SharedQueue::for_spilling).transpose()?;
        Ok(queues.map(|queues| queues.map(|queue| Box::new(queue) as _)))
    }

    fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    fn map(&mut self, range: StorageRange) -> Result<VulkanMapping, StorageError> {
        let place = self.place(range, false)?;
        // SAFETY: `place` checked the range and waited for its writers, and these are the pages' leases.
        unsafe { VulkanMapping::new(place, range, |range| self.leases.read(range)) }
    }

    fn map_mut(&mut self, range: StorageRange) -> Result<VulkanMappingMut, StorageError> {
        let (place, may_be_read) = (self.place(range, true)?, self.is_read_by_a_recording(range));
        // SAFETY: as in `map`, and `place` also waited for the submitted copies that read the range.
        unsafe { VulkanMappingMut::new(place, range, &self.leases, may_be_read) }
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
        let (limit, timeout) = (self.setup.limits.max_page_size, self.timeout);
        let (buffer, arena) = self.arena(arena)?;
        match pieces.iter().find(|&&size| size > limit) {
            Some(&size) => Err(StorageError::BufferTooBig { size, limit }),
            None => arena.grow(buffer, pieces, timeout),
        }
    }

    fn shrink(&mut self, arena: PageId, size: u64) -> Result<(), StorageError> {
        let timeout = self.timeout;
        self.device.alive()?;
        if !self.wait_before_freeing(arena, size) {
            return Err(StorageError::TimedOut);
        }
        let (buffer, arena) = self.arena(arena)?;
        arena.shrink(buffer, size, timeout)
    }
}

impl Drop for VulkanStorage {
    fn drop(&mut self) {
        let holds_pages = !self.pages.is_empty() || !self.in_doubt.is_empty();
        if holds_pages && !self.device.0.timelines.drain(PATIENCE) {
            std::mem::forget((std::mem::take(&mut self.pages), std::mem::take(&mut self.in_doubt)));
        }
    }
}
