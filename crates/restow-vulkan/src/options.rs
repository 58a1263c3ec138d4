//! A storage's options, and the memory types and limits that follow from them on a device.

use std::sync::Arc;

use ash::vk::{self, BufferUsageFlags as Usage};
use restow_storage::{ArenaLimits, Limits, Memory, StorageError};

use crate::arena::{ArenaSource, SPARSE};
use crate::buffer::Buffer;
use crate::{SharedQueue, VulkanDevice, memory_type, require};

/// The most that any device asks of a descriptor's offset or has as its non-coherent atom. Using
/// it everywhere gives a workload the same placements on every device.
const ALIGNMENT: u64 = 256;

/// NVIDIA's PCI vendor id. Its driver rounds allocations up to 64 KiB, and those of over 2 MiB that are
/// dedicated to a buffer up to 2 MiB. No query says so. Pages are dedicated all the same, since the
/// driver makes such memory twenty times faster.
const NVIDIA: u32 = 0x10de;

pub(crate) const KINDS: [Memory; 4] =
    [Memory::Device, Memory::Upload, Memory::Readback, Memory::Uniform];

/// The choices that a [`VulkanStorage`](crate::VulkanStorage) leaves open.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct StorageOptions {
    usage: Usage,
    types: Vec<(Memory, u32)>,
    hide_device_memory: bool,
    sparse_queue: Option<SharedQueue>,
    spill_queues: Option<[SharedQueue; 2]>,
    arena_size: Option<u64>,
}

impl StorageOptions {
    /// Memory types chosen by intent, and no arenas.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds to every buffer's usage. They always have transfer, storage, uniform and indirect
    /// usage, and an address if the device has addresses. Add only flags whose features and
    /// extensions are enabled. Asking for addresses that the [`DeviceDesc`](crate::DeviceDesc) does
    /// not claim makes [`VulkanStorage::new`](crate::VulkanStorage::new) fail.
    pub fn usage(mut self, usage: vk::BufferUsageFlags) -> Self {
        self.usage |= usage;
        self
    }

    /// Uses the memory type with this index for `memory`. If that is device memory and sparse
    /// buffers cannot have the type, the storage has no arena.
    pub fn memory_type(mut self, memory: Memory, index: u32) -> Self {
        self.types.push((memory, index));
        self
    }

    /// Whether [`Memory::Device`] may be mapped where the host can see it, as by default. If not,
    /// an integrated or software device is driven as a discrete card is, through staging.
    pub fn map_device_memory(mut self, allowed: bool) -> Self {
        self.hide_device_memory = !allowed;
        self
    }

    /// Offers arenas, bound on this queue. Drivers may run a bind after the queue's earlier work,
    /// so an idle queue is best. Its family need not be in the [`DeviceDesc`](crate::DeviceDesc).
    pub fn sparse_queue(mut self, queue: &SharedQueue) -> Self {
        self.sparse_queue = Some(queue.clone());
        self
    }

    /// The queues that a manager which spills fetches and copies out on. Those of a family that only copies
    /// are best. Their families must be in the [`DeviceDesc`](crate::DeviceDesc).
    pub fn spill_queues(mut self, fetch: &SharedQueue, copy_out: &SharedQueue) -> Self {
        self.spill_queues = Some([fetch.clone(), copy_out.clone()]);
        self
    }

    /// The address range of each arena, within the device's limits. The default is the size of the
    /// heap, or half of the sparse address space if that is less.
    pub fn arena_size(mut self, size: u64) -> Self {
        self.arena_size = Some(size);
        self
    }
}

/// What options come to on a device.
#[derive(Debug)]
pub(crate) struct Setup {
    pub(crate) usage: Usage,
    /// The memory type of each of [`KINDS`].
    pub(crate) types: [u32; KINDS.len()],
    pub(crate) limits: Limits,
    pub(crate) arenas: Option<ArenaSource>,
    pub(crate) spill_queues: Option<[SharedQueue; 2]>,
}

impl Setup {
    pub(crate) fn new(
        device: &VulkanDevice,
        options: &StorageOptions,
    ) -> Result<Self, StorageError> {
        device.alive()?;
        let facts = device.facts();
        // The memory would lack the flag that such a buffer must be bound to
        // (VUID-vkBindBufferMemory-bufferDeviceAddress-03339).
        let addressed = options.usage.contains(Usage::SHADER_DEVICE_ADDRESS);
        require(facts.addresses || !addressed, "the usage has addresses, but not the DeviceDesc")?;
        let usage = options.usage
            | Usage::TRANSFER_SRC
            | Usage::TRANSFER_DST
            | Usage::STORAGE_BUFFER
            | Usage::UNIFORM_BUFFER
            | Usage::INDIRECT_BUFFER;
        // Buffers of one usage and one set of flags all take the same types and alignment.
        let needs = Buffer::new(device, ALIGNMENT, usage, vk::BufferCreateFlags::empty())?.needs;
        let mut types = [0; KINDS.len()];
        for (index, memory) in types.iter_mut().zip(KINDS) {
            *index = type_for(device, options, memory, needs.memory_type_bits)?;
        }

        let kind = facts.memory_type(types[0]);
        let heap = facts.heap_size(types[0]);
        let largest = heap.min(facts.max_allocation_size).min(facts.max_buffer_size);
        let granule = needs.alignment.max(ALIGNMENT);
        let mut limits = Limits::new(ALIGNMENT, largest - largest % granule);
        if facts.properties.vendor_id == NVIDIA {
            limits.round_pages(64 << 10, 2 << 20);
        }
        limits.max_driver_allocations = facts.max_allocations;
        limits.max_binding_size = facts.properties.limits.max_storage_buffer_range.into();
        limits.copy_alignment = facts.copy_alignment;
        limits.plain_readback = true;
        limits.capacity = Some(heap);
        limits.maps_device_memory = !options.hide_device_memory
            && kind.property_flags.contains(vk::MemoryPropertyFlags::HOST_VISIBLE);

        let queue = options.sparse_queue.as_ref();
        let arenas =
            queue.map(|queue| arenas(device, options, queue, usage, heap)).transpose()?.flatten();
        limits.arena = arenas.as_ref().map(|source| source.limits);
        Ok(Self { usage, types, limits, arenas, spill_queues: options.spill_queues.clone() })
    }
}

fn type_for(
    device: &VulkanDevice,
    options: &StorageOptions,
    memory: Memory,
    allowed: u32,
) -> Result<u32, StorageError> {
    let properties = &device.facts().memory;
    let kind = device.properties().device_type;
    match options.types.iter().rfind(|(kind, _)| *kind == memory) {
        Some(&(_, index)) => {
            let only = 1u32.checked_shl(index).unwrap_or(0) & allowed;
            memory_type::choose(properties, kind, only, memory)
                .ok_or(StorageError::Invalid("the memory type asked for does not suit its use"))
        }
        None => memory_type::choose(properties, kind, allowed, memory)
            .ok_or(StorageError::Unsupported("a memory type for buffers of this usage")),
    }
}

fn arenas(
    device: &VulkanDevice,
    options: &StorageOptions,
    queue: &SharedQueue,
    usage: Usage,
    heap: u64,
) -> Result<Option<ArenaSource>, StorageError> {
    device.same_as(queue.device())?;
    if !device.facts().sparse {
        return Err(StorageError::Unsupported("an arena without sparse residency"));
    }
    let binds = queue.flags().contains(vk::QueueFlags::SPARSE_BINDING);
    require(binds, "the sparse queue cannot bind sparse memory")?;
    let needs = Buffer::new(device, ALIGNMENT, usage, SPARSE)?.needs;
    // The type suits plain pages, or this would not be reached. Sparse buffers may allow fewer.
    let Ok(memory_type) = type_for(device, options, Memory::Device, needs.memory_type_bits) else {
        return Ok(None);
    };
    let block_size = needs.alignment.max(ALIGNMENT);
    let space = device.properties().limits.sparse_address_space_size;
    let size = options.arena_size.unwrap_or(heap.min(space / 2));
    let size = size.min(space).min(device.facts().max_buffer_size);
    require(size >= block_size, "an arena is smaller than its block")?;
    let limits = ArenaLimits::new(block_size, size - size % block_size);
    Ok(Some(ArenaSource { queue: Arc::new(queue.clone()), limits, memory_type }))
}
